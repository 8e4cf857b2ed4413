"""Credal sets, and the bounds that they give."""
