"""Data sets, the papers' studies and the ``pp-bounded`` command."""
