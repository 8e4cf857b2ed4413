"""Data sets, the papers' studies and the ``pp-bounded`` command."""

from ._data import LabeledImages, load_fashion_mnist, load_mnist

__all__ = ["LabeledImages", "load_fashion_mnist", "load_mnist"]
