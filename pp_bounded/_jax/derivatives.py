"""Second derivatives, simulated scores and Adam, for the search for a mode and its curvature.

For a small model, compiling L-BFGS and the linear algebra takes far longer than running them. So
there is also a density whose evaluations are compiled, while NumPy does the search around them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._ensemble.lockstep import NUMPY
from pp_bounded._placement.curvature import differenced
from pp_bounded._placement.descent import ADAM_RATE, adam_steps
from pp_bounded._sampler.backend import Energy

from . import sites
from .binding import Binder
from .convolution import loop_safe
from .density import Density, Potential


def _product(
    density: Density, potential: Potential, position: jax.Array, vector: jax.Array
) -> jax.Array:
    gradient = density.grad(potential)
    try:
        if density.target.forward:
            return jax.jvp(gradient, (position,), (vector.astype(position.dtype),))[1]
        # Reverse over reverse, because custom_vjp functions such as odeint have no forward mode.
        return jax.grad(lambda x: jnp.sum(gradient(x) * vector))(position)
    except (NotImplementedError, RuntimeError, TypeError, ValueError):
        # A callback or a solver's adjoint has one derivative only. Any other fault shows again.
        return differenced(density.backend, gradient, position, vector)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Derivatives:
    """See ``pp_bounded._sampler.backend.Derivatives``."""

    density: Density
    key: jax.Array

    def hessian_times(self, position: jax.Array, vector: jax.Array) -> jax.Array:
        return self.density.over_data(lambda part: _product(self.density, part, position, vector))

    def prior_times(self, position: jax.Array, vector: jax.Array) -> jax.Array:
        if self.density.structure is None:
            return jnp.zeros_like(position)
        prior = self.density.potential(self.density.batch(self.key), "prior")
        return _product(self.density, prior, position, vector)

    def probe(self, position: jax.Array, number: jax.Array, part: str) -> jax.Array:
        signs_key, batch_key = jax.random.split(jax.random.fold_in(self.key, number))
        signs = jax.random.rademacher(signs_key, position.shape, position.dtype)
        if part == "prior":
            return signs * self.prior_times(position, signs)
        potential = self.density.potential(self.density.batch(batch_key))
        return signs * _product(self.density, potential, position, signs)

    def score(self, position: jax.Array, number: jax.Array) -> jax.Array:
        density, structure = self.density, self.density.structure
        assert structure is not None

        def simulated(position: jax.Array) -> jax.Array:
            key = jax.random.fold_in(self.key, number)
            batch_key, *keys = jax.random.split(key, len(structure.observed) + 1)
            rows = density.batch(batch_key)
            trace, total = density.trace(position, rows), jnp.zeros((), position.dtype)
            for name, site_key in zip(structure.observed, keys, strict=True):
                site = trace[name]
                # Observations may broadcast against their distribution; each needs its own draw.
                expanded = site["fn"].expand(jnp.shape(sites.log_prob(site)))
                value = jax.lax.stop_gradient(expanded.sample(site_key))
                total += jnp.sum(jnp.sqrt(density.weight(site, rows)) * expanded.log_prob(value))
            return total

        return density.grad(loop_safe(simulated))(position)

    def approach(self, start: jax.Array) -> jax.Array:
        # Only here, because few models need it and it is slow to import.
        import optax

        density, key = self.density, jax.random.fold_in(self.key, 1)
        assert density.plate is not None
        steps = adam_steps(density.plate)
        optimiser = optax.adam(optax.cosine_decay_schedule(ADAM_RATE, steps))

        def advance(step: jax.Array, carry: tuple[jax.Array, optax.OptState]) -> optax.OptState:
            position, moments = carry
            rows = density.batch(jax.random.fold_in(key, step))
            gradient = density.estimate(position, rows).gradient
            gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
            update, moments = optimiser.update(gradient, moments)
            return position + update, moments

        return jax.lax.fori_loop(0, steps, advance, (start, optimiser.init(start)))[0]


_LARGEST = 10**5


def suits(density: Density) -> bool:
    """Whether a call and a copy for each evaluation cost next to nothing."""
    return density.plate is None and density.layout.size <= _LARGEST


@dataclass(frozen=True)
class _Density:
    """A ``Density`` that is not subsampled, on NumPy's arrays."""

    compiled: Density
    binder: Binder
    backend = NUMPY

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiled, name)

    def energy(self, position: np.ndarray) -> Energy:
        position = position.astype(self.compiled.layout.dtype)
        return jax.device_get(self.binder.jit("energy", Density.energy)(self.compiled, position))

    def estimate(self, position: np.ndarray, rows: None) -> Energy:
        return self.energy(position)

    def terms(self, position: np.ndarray) -> np.ndarray:
        return self.energy(position).terms


@dataclass(frozen=True)
class _Derivatives:
    """``Derivatives``, on NumPy's arrays."""

    density: _Density
    key: jax.Array

    def __getattr__(self, name: str) -> Callable[..., np.ndarray]:
        compiled, binder = self.density.compiled, self.density.binder

        def call(*arguments: Any, **fixed: str) -> np.ndarray:
            function = partial(getattr(Derivatives, name), **fixed)
            method = binder.jit((name, *fixed.values()), function)
            return np.asarray(method(Derivatives(compiled, self.key), *arguments))

        return call


def density_for(density: Density, binder: Binder | None) -> Any:
    """On NumPy's arrays if there is a ``binder``."""
    return density if binder is None else _Density(density, binder)


def derivatives_for(density: Density, binder: Binder | None, key: jax.Array) -> Any:
    if binder is None:
        return Derivatives(density, key)
    return _Derivatives(_Density(density, binder), key)


def to_device(tree: Any, dtype: np.dtype) -> Any:
    """Copies of NumPy's results, in the types that compiled code would have given them."""

    def put(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf
        kinds: dict[str, Any] = {"f": dtype, "i": np.int32, "b": np.bool_}
        return jax.device_put(np.array(leaf, kinds[np.asarray(leaf).dtype.kind]))

    return jax.tree.map(put, tree)
