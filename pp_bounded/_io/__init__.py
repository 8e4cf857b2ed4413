"""Inference data, and the files that hold it."""
