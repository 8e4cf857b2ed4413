"""The random numbers of one transition.

They come from JAX's own generator, Threefry-2x32 with 20 rounds (Salmon et al., 2011), written out
here. On a CPU, ``jax.random`` runs the rounds as a loop with a pass over memory for each, and needs
one such loop per split. Written out, a draw is one fused pass, and counters replace the splits.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from .programs import Rewriter

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)

# A step's velocity is the stream with the step's number. These four lie beyond any step.
_SCALARS, _BATCHES, _WALL, _REPEATS = (np.uint32(2**32 - n) for n in (1, 2, 3, 4))


def threefry(key: jax.Array, stream: Any, index: Any) -> tuple[jax.Array, jax.Array]:
    """Two random words for each counter (stream, index), from a key of two words."""
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = stream + words[0], index + words[1]
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + words[(group + 1) % 3], b + words[(group + 2) % 3] + np.uint32(group + 1)
    return a, b


def derived(key: jax.Array, *numbers: int) -> list[jax.Array]:
    """``fold_in`` of each number, without compiling anything if the key is known."""
    if isinstance(key, jax.core.Tracer) or str(jax.random.key_impl(key)) != "threefry2x32":
        return [jax.random.fold_in(key, number) for number in numbers]
    counters = np.array(numbers, np.uint32)
    words: Any = np.asarray(jax.random.key_data(key))[:, None]
    rows = map(jax.device_put, np.stack(threefry(words, 0 * counters, counters), axis=1))
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return [jax.random.wrap_key_data(row, impl="threefry2x32") if typed else row for row in rows]


def uniform_start(key: Any, attempt: Any, size: int) -> Any:
    """NumPyro's default start, uniform on (−2, 2), from the words of a key in NumPy or JAX."""
    bits, _ = threefry(key[:, None], np.uint32(0) + attempt, np.arange(size, dtype=np.uint32))
    return ((bits >> 9).astype(np.float32) + 0.5) * np.float32(2.0**-21) - 2


def _centred(key: jax.Array, stream: Any, size: int, dtype: np.dtype) -> jax.Array:
    """Uniform on a grid in (−1, 1) that is symmetric and as fine as the type allows."""
    high, low = threefry(key, stream, jax.lax.iota(np.uint32, size))
    if dtype.itemsize == 8:
        return ((high.astype(dtype) - 2**31) * 2**21 + (low >> 11).astype(dtype) + 0.5) * 2.0**-52
    return ((high.astype(np.int32) >> 8).astype(dtype) + 0.5) * 2.0**-23


class Noise(NamedTuple):
    """Independent streams for one transition over ``size`` parameters.

    ``uniform`` is for the Metropolis test and ``jitter`` for rounding the number of steps.
    """

    key: jax.Array
    size: int
    uniform: jax.Array
    jitter: jax.Array

    @classmethod
    def draw(cls, key: jax.Array, size: int, dtype: np.dtype) -> tuple[jax.Array, "Noise"]:
        """The key for the next transition, of the same kind, and this one's noise."""
        data = jax.random.key_data(key)
        words = data if data.size == 2 else jax.random.bits(key, (2,), np.uint32)
        bits, _ = threefry(words, _SCALARS, jax.lax.iota(np.uint32, data.size + 2))
        bits = jax.lax.optimization_barrier(bits)
        uniform, jitter = (bits[:2] >> 8).astype(dtype) * 2.0**-24
        following = bits[2:].reshape(data.shape)
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            following = jax.random.wrap_key_data(following, impl=jax.random.key_impl(key))
        return following, cls(words, size, uniform, jitter)

    def repeat(self, number: jax.Array) -> "Noise":
        counters = 2 * number.astype(np.uint32) + jax.lax.iota(np.uint32, 2)
        key, bits = jax.lax.optimization_barrier(threefry(self.key, _REPEATS, counters))
        scalars = (bits >> 8).astype(self.uniform.dtype) * 2.0**-24
        uniform, jitter = jnp.where(number > 0, scalars, jnp.stack([self.uniform, self.jitter]))
        return Noise(jnp.where(number > 0, key, self.key), self.size, uniform, jitter)

    def normal(self, step: jax.Array) -> jax.Array:
        uniform = _centred(self.key, step.astype(np.uint32), self.size, self.uniform.dtype)
        # Without the barrier XLA would hash again in each sum that reads the velocity.
        return jax.lax.optimization_barrier(2**0.5 * jax.lax.erf_inv(uniform))

    def at_wall(self, contact: jax.Array) -> jax.Array:
        bits, _ = threefry(self.key, _WALL, contact.astype(np.uint32))
        return ((bits >> 9).astype(self.uniform.dtype) + 0.5) * 2.0**-23

    def batch_key(self, step: Any) -> jax.Array:
        words = jnp.stack(threefry(self.key, _BATCHES, jnp.asarray(step, np.uint32)))
        return jax.random.wrap_key_data(words, impl="threefry2x32")


class SharedNoise(NamedTuple):
    """The random numbers of a ``turn`` of chains in lockstep, whose offsets are ``like`` these."""

    key: jax.Array
    turn: Any
    like: jax.Array

    def repeat(self, number: jax.Array) -> "SharedNoise":
        return self._replace(turn=number.astype(np.uint32))

    def _uniform(self, stream: int, size: int) -> jax.Array:
        values = _centred(self.key, 4 * self.turn + np.uint32(stream), size, self.like.dtype)
        return jax.lax.optimization_barrier(values)

    @property
    def uniform(self) -> jax.Array:
        return (self._uniform(0, len(self.like))[:, None] + 1) / 2

    @property
    def jitter(self) -> jax.Array:
        return (self._uniform(1, 1)[0] + 1) / 2

    def normal(self, step: jax.Array) -> jax.Array:
        uniform = self._uniform(2, self.like.size).reshape(self.like.shape)
        return jax.lax.optimization_barrier(2**0.5 * jax.lax.erf_inv(uniform))


def _hashed(key: jax.Array, shape: tuple[int, ...], stream: int = 0) -> jax.Array:
    """MurmurHash3's last step, on a counter."""
    bits = key + (jax.lax.iota(np.uint32, math.prod(shape)) * 2 + stream) * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits.reshape(shape)


def _rough_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    bits = _hashed(key, shape).astype(f"uint{width}")
    return bits << 32 if width == 64 else bits


ROUGH = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: seed.astype(np.uint32)[None],
    split=lambda key, shape: _hashed(key, (*shape, 1), 1),
    random_bits=_rough_bits,
    fold_in=lambda key, data: _hashed(key ^ jnp.asarray(data, np.uint32), (1,), 1),
)
"""A generator for starts, whose law need not be exact. It compiles to next to nothing."""


def _rough_gamma(keys: jax.Array, shape: jax.Array, *, log_space: bool) -> jax.Array:
    """Wilson and Hilferty's cube for a shape that is one higher, times a root of a uniform."""
    words = jax.random.key_data(keys)[..., -1].ravel()
    words = jnp.repeat(words, shape.size // words.size)
    bits = (_hashed(words, shape.shape, stream) for stream in (0, 1))
    first, second = (((word >> 9).astype(shape.dtype) + 0.5) * 2.0**-23 for word in bits)
    variance = 1 / (9 * shape + 9)
    root = 1 - variance + jnp.sqrt(2 * variance) * jax.lax.erf_inv(2 * first - 1)
    logs = jnp.log((shape + 1) * jnp.maximum(root, 0.1) ** 3) + jnp.log(second) / shape
    return logs if log_space else jnp.exp(logs)


def _rough_form(equation: Any) -> Any:
    if equation.primitive.name != "random_gamma":
        return None
    return jax.jit(partial(_rough_gamma, log_space=equation.params["log_space"]))


roughly = Rewriter(_rough_form)
"""Runs a function without the gamma's loop of rejections, which takes seconds to compile."""
