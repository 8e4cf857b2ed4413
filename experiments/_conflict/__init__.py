"""``pp-bounded conflict``."""
