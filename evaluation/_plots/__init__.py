"""Plots. Each takes and returns axes."""
