"""Data sets, the papers' studies and the ``pp-bounded`` command."""

from ._data import load_fashion_mnist, load_mnist

__all__ = ["load_fashion_mnist", "load_mnist"]
