"""Highest density regions."""
