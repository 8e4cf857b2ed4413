"""JAX as the sampler's back end: control flow that it can trace, its precision and its devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding

from pp_bounded._sampler.backend import TERMS_PER_SUM, Backend, T


class _Traced(Backend):
    def draw_cost(self, size: int, sums: int) -> float:
        return 100 * min(1024 / max(size, TERMS_PER_SUM * sums), 1)

    def while_loop(self, running: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
        return jax.lax.while_loop(running, advance, state)

    def repeat(self, count: int, advance: Callable[[Any, T], T], state: T) -> T:
        return jax.lax.fori_loop(0, count, advance, state)

    def map(self, function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
        return jax.lax.map(function, rows)

    def cond(self, flag: Any, yes: Callable[[], T], no: Callable[[], T]) -> T:
        return jax.lax.cond(flag, yes, no)

    def when(self, flag: Any, change: Callable[[T], T], value: T) -> T:
        # A loop works in place, where a conditional would copy what it passes through. On a CPU,
        # XLA also compiles a small loop as one function, which is several times quicker.
        return jax.lax.while_loop(
            lambda both: both[0], lambda both: (jnp.asarray(False), change(both[1])), (flag, value)
        )[1]

    def select(self, flag: Any, yes: T, no: T) -> T:
        return jax.tree.map(lambda a, b: jnp.where(flag, a, b), yes, no)

    def put(self, array: jax.Array, row: Any, value: jax.Array) -> jax.Array:
        return array.at[row].set(value)

    def asarray(self, values: Any, like: jax.Array) -> jax.Array:
        return jnp.asarray(values, like.dtype)


JAX = _Traced(jnp)


def full_precision() -> AbstractContextManager[Any]:
    """Matrix products in float32 proper, unless the user has chosen a precision.

    A GPU's default keeps ten bits of each factor. That is noise to an energy test, and a flight
    under it is not reversible.
    """
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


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
