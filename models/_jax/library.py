"""JAX and NumPyro as a ``Library``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import NamedSharding
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from pp_bounded._jax import backend
from pp_bounded.models._net.library import Library, refuse_site
from pp_bounded.models._net.mode import PLATE

# The generator needs several times the memory of the values that it draws at once.
_NOISE_BLOCK = 2**20


class _NoSites(Messenger):
    def process_message(self, msg: Any) -> None:
        refuse_site(msg)


class _Scored(dist.Independent):
    def __init__(self, base: dist.Distribution, score: Callable[[Any], Any]) -> None:
        super().__init__(base, len(base.batch_shape) - 1, validate_args=False)
        self._score = score

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    def log_prob(self, value: Any) -> Any:
        return self._score(value)

    def expand(self, batch_shape: Any) -> Any:
        # Independent's own would return a plain one.
        return dist.Distribution.expand(self, batch_shape)


def _known(array: Any) -> np.ndarray | None:
    return None if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _in_support(predicted: dist.Distribution, y: np.ndarray) -> np.ndarray | None:
    support: Any = predicted.support
    bounds = map(_known, jax.tree.leaves(support))
    if support is constraints.real or any(bound is None or bound.ndim for bound in bounds):
        return None
    with jax.ensure_compile_time_eval():
        return np.asarray(support(y))


def _normal(seed: Any, like: dict[str, Any]) -> dict[str, Any]:
    """Drawn as one vector, because each call would be compiled by itself."""
    ends = np.cumsum([value.size for value in like.values()])
    key, size = jax.random.key(seed), int(ends[-1])
    if size <= _NOISE_BLOCK:
        noise = jax.random.normal(key, (size,))
    else:
        keys = jax.random.split(key, math.ceil(size / _NOISE_BLOCK))
        noise = jax.lax.map(partial(jax.random.normal, shape=(_NOISE_BLOCK,)), keys).ravel()
    parts = jnp.split(noise, ends)[:-1]
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def _rows_sharded_like(array: jax.Array, other: Any) -> jax.Array:
    sharding = getattr(other, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return array
    return jax.device_put(array, NamedSharding(sharding.mesh, jax.P(*sharding.spec[:1])))


JAX = Library(
    name="NumPyro",
    xp=jnp,
    dist=dist,
    categorical=(dist.CategoricalLogits, dist.CategoricalProbs),
    bernoulli=(dist.BernoulliLogits, dist.BernoulliProbs),
    array=lambda values: values if isinstance(values, jax.Array) else np.asarray(values),
    known=_known,
    biject_to=dist.biject_to,
    sigmoid=jax.nn.sigmoid,
    log_softmax=jax.nn.log_softmax,
    sample=numpyro.sample,
    plate=lambda size, batch_size: numpyro.plate(PLATE, size, subsample_size=batch_size),
    scale=lambda scale: numpyro.handlers.scale(scale=scale),
    scored=_Scored,
    in_support=_in_support,
    without_sites=_NoSites,
    map=jax.lax.map,
    normal=_normal,
    value_and_gradient=lambda function, at: jax.value_and_grad(function)(at),
    backend=lambda _: backend.JAX,
    spread_like=_rows_sharded_like,
    unwraps_dicts=False,
    fixed_shapes=True,
)
