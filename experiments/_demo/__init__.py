"""``pp-bounded demo``."""
