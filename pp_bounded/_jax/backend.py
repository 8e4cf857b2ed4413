"""Control flow that JAX can trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._sampler.backend import Backend, T


class _Traced(Backend):
    def while_loop(self, running: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
        return jax.lax.while_loop(running, advance, state)

    def repeat(self, count: int, advance: Callable[[Any, T], T], state: T) -> T:
        return jax.lax.fori_loop(0, count, advance, state)

    def map(self, function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
        return jax.lax.map(function, rows)

    def cond(self, flag: Any, yes: Callable[[], T], no: Callable[[], T]) -> T:
        return jax.lax.cond(flag, yes, no)

    def select(self, flag: Any, yes: T, no: T) -> T:
        return jax.tree.map(lambda a, b: jnp.where(flag, a, b), yes, no)

    def put(self, array: jax.Array, row: Any, value: jax.Array) -> jax.Array:
        return array.at[row].set(value)

    def asarray(self, values: Any, like: jax.Array) -> jax.Array:
        return jnp.asarray(values, like.dtype)


JAX = _Traced(jnp)
