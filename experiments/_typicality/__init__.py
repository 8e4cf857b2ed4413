"""``pp-bounded typicality``."""
