"""``pp-bounded benchmark``."""
