"""A model's arguments as a pytree, so that data is an input of compiled code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Constant:
    """A value that compiled code may depend on: compared by value if hashable, else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self.mutable = False
        except TypeError:
            self.mutable = True
        self._key = (type(value), id(value) if self.mutable else value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Frame:
    """Everything but the arrays, whose places among the leaves are marked with None."""

    tree: Any
    leaves: tuple[Constant | None, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arguments:
    """Positional and keyword arguments, split into arrays and the rest."""

    arrays: tuple[Any, ...]
    frame: _Frame

    @classmethod
    def of(
        cls, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, *, traceable: bool = True
    ) -> "Arguments":
        """Split them. For a model that needs concrete arrays, ``traceable`` is False."""

        def is_input(leaf: Any) -> bool:
            numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
            concrete = isinstance(leaf, jax.Array) or numeric
            return isinstance(leaf, jax.core.Tracer) or (traceable and concrete)

        leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs or {})))
        if any(isinstance(leaf, np.ma.MaskedArray) for leaf in leaves) and traceable:
            return cls.of(args, kwargs, traceable=False)
        frame = _Frame(tree, tuple(None if is_input(leaf) else Constant(leaf) for leaf in leaves))
        return cls(tuple(leaf for leaf in leaves if is_input(leaf)), frame)

    def unpack(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # JAX arrays, because a NumPy array cannot be indexed by a traced mini-batch.
        arrays = (jnp.asarray(array) for array in self.arrays)
        leaves = [next(arrays) if leaf is None else leaf.value for leaf in self.frame.leaves]
        return jax.tree.unflatten(self.frame.tree, leaves)

    @property
    def mutable(self) -> bool:
        """Whether a constant, such as a DataFrame, could change without changing the signature."""
        return any(leaf and leaf.mutable for leaf in self.frame.leaves)

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for two sets of arguments that compile to the same program."""
        return self.frame, tuple((a.shape, str(a.dtype)) for a in self.arrays)
