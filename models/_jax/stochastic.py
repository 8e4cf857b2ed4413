"""The order of the rows, and Adam's schedule: what training and VI have in common."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pp_bounded.models._pipeline.recipes import SQUARES_DECAY
from pp_bounded.models._pipeline.training import share_of_rate


def generator_of(key: jax.Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), "uint32")))


def shuffled_batches(key: jax.Array, num_rows: int, batch_size: int) -> Iterator[np.ndarray]:
    """Shuffled epochs end to end, so that every batch is full and no row is dropped."""
    generator, rows = generator_of(key), np.empty(0, np.int32)
    while True:
        if len(rows) < batch_size:
            rows = np.concatenate([rows, generator.permutation(num_rows)], dtype=np.int32)
        yield rows[:batch_size]
        rows = rows[batch_size:]


def adam(rate: Any, num_steps: Any) -> optax.GradientTransformation:
    """Unlike optax's schedules this takes traced settings, so a new rate compiles nothing."""
    return optax.adam(lambda step: rate * share_of_rate(jnp, step, num_steps), b2=SQUARES_DECAY)
