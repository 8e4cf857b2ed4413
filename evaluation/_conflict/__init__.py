"""Checks of prior-data conflict."""
