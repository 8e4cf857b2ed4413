"""Flax and Equinox nets."""
