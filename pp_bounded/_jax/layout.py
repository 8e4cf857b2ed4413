"""The map between a pytree of parameters and one flat vector, and checks of users' pytrees."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._refusals import checked_sites, not_real


@dataclass(frozen=True)
class Layout:
    """Leaves in JAX's order, which for a dict is NumPyro's: sorted by name."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype

    @classmethod
    def of(cls, values: Any, chain_axes: int = 0) -> "Layout":
        leaves, tree = jax.tree.flatten(values)
        shapes = tuple(jnp.shape(leaf)[chain_axes:] for leaf in leaves)
        return cls(tree, shapes, jnp.result_type(float, *leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each leaf, as ArviZ gives them."""
        numbered = jax.tree.unflatten(self.tree, range(len(self.shapes)))
        if hasattr(numbered, "_asdict"):
            numbered = numbered._asdict()
        if not isinstance(numbered, dict):
            return tuple(f"Param:{i}" for i in range(len(self.shapes)))
        paths = sorted(jax.tree.leaves_with_path(numbered), key=lambda pair: pair[1])
        return tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths)

    @property
    def slices(self) -> dict[str, slice]:
        ends = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        return dict(zip(self.names, map(slice, ends, ends[1:]), strict=False))

    def flatten(self, values: Any) -> jax.Array:
        leaves = self.tree.flatten_up_to(values)
        return jnp.concatenate([jnp.ravel(jnp.asarray(leaf, self.dtype)) for leaf in leaves])

    def split(self, vector: Any) -> dict[str, Any]:
        """Name → part of ``vector``, which may have leading axes."""
        # One split, whose gradient is one concatenation. Each slice's would be a padded vector.
        split: Any = jnp.split if isinstance(vector, jax.Array) else np.split
        parts = split(vector, [part.start for part in self.slices.values()][1:], axis=-1)
        return {
            name: part.reshape(vector.shape[:-1] + shape)
            for name, part, shape in zip(self.names, parts, self.shapes, strict=True)
        }

    def unflatten(self, vector: Any) -> Any:
        return jax.tree.unflatten(self.tree, list(self.split(vector).values()))


def named_leaves(draws: Any) -> dict[str, Any]:
    """Any pytree as name → array."""
    return dict(zip(Layout.of(draws).names, jax.tree.leaves(draws), strict=True))


def as_array(argument: str, value: Any) -> Any:
    """``value`` as an array of real numbers, or an error that names the argument."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise not_real(argument, array.dtype)
    return array


def check_sites(
    argument: str, values: Any, shapes: Mapping[str, tuple[int, ...]], hint: str
) -> dict[str, Any]:
    """``values`` as site → array, if it has exactly these names and shapes."""
    return checked_sites(argument, values, shapes, hint, as_array)
