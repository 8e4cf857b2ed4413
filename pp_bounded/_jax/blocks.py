"""Loops that fill a block of fixed size, so that one compiled program serves any count."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def filled(
    step: Callable[[Any, jax.Array], tuple[Any, Any]], carry: Any, like: Any, size: int, count: Any
) -> tuple[Any, Any]:
    """The last carry, and ``size`` rows of which the first ``count`` are the outputs of ``step``.

    ``step`` takes the carry and the row's number. Its output has the shapes and types of ``like``.
    """

    def advance(row: jax.Array, both: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, output = step(both[0], row)
        return carry, jax.tree.map(lambda rows, one: rows.at[row].set(one), both[1], output)

    blank = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), like)
    return jax.lax.fori_loop(0, count, advance, (carry, blank))


def mapped(function: Callable[[Any, Any], Any], shared: Any, block: Any, count: Any) -> Any:
    """``function(shared, row)`` for the first ``count`` rows of a block."""

    def at(row: Any) -> Any:
        return function(shared, jax.tree.map(lambda leaf: leaf[row], block))

    size = len(jax.tree.leaves(block)[0])
    return filled(lambda _, row: (None, at(row)), None, jax.eval_shape(at, 0), size, count)[1]


def padded(rows: Any, size: int) -> Any:
    """A block of ``size`` that begins with these rows."""
    return rows[np.minimum(np.arange(size), len(rows) - 1)]
