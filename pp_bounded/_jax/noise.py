"""The random numbers of one transition."""

from typing import Any, NamedTuple

import jax
import numpy as np


class Noise(NamedTuple):
    """Independent streams for one transition over ``size`` parameters."""

    keys: jax.Array
    size: int
    dtype: np.dtype

    @classmethod
    def draw(cls, key: jax.Array, size: int, dtype: np.dtype) -> tuple[jax.Array, "Noise"]:
        """The key for the next transition, and this one's noise."""
        keys = jax.random.split(key, 5)
        return keys[0], cls(keys[1:], size, dtype)

    def normal(self, step: Any) -> jax.Array:
        return jax.random.normal(jax.random.fold_in(self.keys[0], step), (self.size,), self.dtype)

    def batch_key(self, step: Any) -> jax.Array:
        return jax.random.fold_in(self.keys[1], step)

    def uniform(self) -> jax.Array:
        """For the Metropolis test."""
        return jax.random.uniform(self.keys[2], (), self.dtype)

    def jitter(self) -> jax.Array:
        """For rounding the number of steps."""
        return jax.random.uniform(self.keys[3], (), self.dtype)
