"""Any pytree of arrays as NumPy arrays by leaf path, and back to the last bit."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._run.driver import Codec


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(tree: Any) -> Any:
    """The tree with its random keys as plain integers."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(without_keys(tree))
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def weak_paths(tree: Any) -> list[str]:
    """The leaves that take the precision of what they meet, as Python's numbers do."""
    return [path for path, leaf in by_path(tree).items() if jax.typeof(leaf).weak_type]


def restored(like: Any, arrays: Mapping[str, np.ndarray], weak: Sequence[str]) -> Any:
    """A tree of the form of ``like``, with these values."""

    def leaf_at(path: Any, leaf: Any) -> jax.Array:
        name = jax.tree_util.keystr(path)
        array = arrays[name]
        if _is_key(leaf):
            return jax.random.wrap_key_data(jnp.array(array), impl=jax.random.key_impl(leaf))
        if name not in weak:
            return jnp.array(array)
        if not array.ndim:
            return jnp.asarray(array.item())
        return jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)

    return jax.tree.map_with_path(leaf_at, like)


CODEC = Codec(
    snapshot=lambda tree: (by_path(tree), {"weak": weak_paths(tree)}),
    restored=lambda like, saved: restored(like, saved.arrays, saved.header["weak"]),
    ready=jax.block_until_ready,
)
