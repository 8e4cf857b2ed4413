"""Data that is spread over several devices."""

from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding


def compiler_sharded(tree: Any) -> Any:
    """Sharded arrays as they lie, but with the compiler left to place what is made from them.

    ``jax.make_mesh`` gives explicit axes, under which a model would have to name the sharding of
    every mini-batch and contraction itself.
    """

    def is_explicit(leaf: Any) -> bool:
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        sharding = leaf.sharding if concrete else None
        return isinstance(sharding, NamedSharding) and AxisType.Explicit in sharding.mesh.axis_types

    def relabelled(leaf: Any) -> Any:
        if not is_explicit(leaf):
            return leaf
        mesh, spec = leaf.sharding.mesh, leaf.sharding.spec
        automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        return jax.device_put(leaf, NamedSharding(automatic, spec))

    # Rebuilding a tree sorts its dicts, so only where it is needed.
    return jax.tree.map(relabelled, tree) if any(map(is_explicit, jax.tree.leaves(tree))) else tree


def rows_sharded_like(array: jax.Array, other: Any) -> jax.Array:
    sharding = getattr(other, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return array
    return jax.device_put(array, NamedSharding(sharding.mesh, jax.P(*sharding.spec[:1])))
