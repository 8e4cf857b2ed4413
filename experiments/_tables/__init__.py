"""``pp-bounded fit``, ``predict`` and ``report``."""
