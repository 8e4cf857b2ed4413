"""The Laplace scale at a point: from the full Hessian, its diagonal, or the Fisher diagonal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pp_bounded._fit import FULL_HESSIAN, Curvature
from pp_bounded._jax import sites
from pp_bounded._jax.convolution import loop_safe
from pp_bounded._jax.density import Density, Potential
from pp_bounded._scale import Scale, as_dense

Product = Callable[[jax.Array], jax.Array]


class Laplace(NamedTuple):
    """A usable scale, whatever the status.

    ``conditional`` is the paper's H_ii^−½, or zero where H_ii is not finite. ``flat`` is large
    where the curvature is singular.
    """

    scale: Scale
    status: jax.Array
    conditional: jax.Array
    flat: jax.Array


def is_cheap(density: Density) -> bool:
    """Whether one Hessian-vector product per parameter is affordable."""
    size = density.layout.size
    return size <= FULL_HESSIAN and size * density.num_chunks <= 20 * FULL_HESSIAN


def _product(potential: Potential, position: jax.Array, vector: jax.Array) -> jax.Array:
    # Reverse over reverse, because custom_vjp functions such as odeint have no forward mode.
    return jax.grad(lambda x: jnp.sum(jax.grad(potential)(x) * vector))(position)


def _hessian_times(density: Density, position: jax.Array) -> Product:
    return lambda vector: density.over_data(lambda part: _product(part, position, vector))


def _from_diagonal(diagonal: jax.Array) -> Laplace:
    usable = jnp.isfinite(diagonal) & (diagonal > 0)
    sigma = jax.lax.rsqrt(jnp.where(usable, diagonal, 1))
    status = jnp.where(jnp.all(usable), Curvature.USABLE, Curvature.SINGULAR).astype(jnp.int32)
    conditional = jnp.where(jnp.isfinite(diagonal), sigma, 0)
    return Laplace(Scale(sigma), status, conditional, (~usable).astype(sigma.dtype))


def full(density: Density, position: jax.Array, frame: Scale) -> Laplace:
    """From the Hessian, taken in the coordinates of an earlier dense estimate.

    Each round in such a frame recovers digits that float32 loses to strong correlations.
    """
    eps = jnp.finfo(position.dtype).eps
    hessian = jax.lax.map(_hessian_times(density, position), frame.factor.T) @ frame.factor
    diagonal = jnp.sum(frame.inverse * (hessian @ frame.inverse), axis=0)
    fallback = _from_diagonal(jnp.abs(diagonal))

    finite = jnp.isfinite(hessian)
    hessian = jnp.where(finite, hessian, 0)
    units = _from_diagonal(jnp.abs(jnp.diag(hessian))).scale.factor
    values, axes = jnp.linalg.eigh(hessian * units * units[:, None])
    resolution = 8 * eps * jnp.maximum(values[-1], 1)
    roots = jnp.sqrt(jnp.maximum(jnp.abs(values), resolution))
    scale = Scale(
        frame.factor @ (units[:, None] * axes / roots), (axes * roots).T / units @ frame.inverse
    )

    # A marginal this much wider than its conditional is rounding that an earlier frame magnified.
    widening = scale.sd(jnp) / fallback.scale.factor
    lost = (fallback.status == Curvature.SINGULAR) | ~jnp.all(finite)
    lost |= jnp.max(widening) > 0.02 / eps
    indefinite = values[0] < -4 * resolution
    status = jnp.select(
        [lost, indefinite, values[0] < resolution],
        [Curvature.SINGULAR, Curvature.INDEFINITE, Curvature.SINGULAR],
        Curvature.USABLE,
    ).astype(jnp.int32)
    flat = jnp.where(fallback.status == Curvature.SINGULAR, fallback.flat, widening)
    return Laplace(scale, status, fallback.conditional, flat)


def without_indefinite(laplace: Laplace) -> Laplace:
    """At a kink or a saddle the Hessian's inverse means nothing; fall back on its diagonal."""
    diagonal = as_dense(jnp, Scale(laplace.conditional), laplace.conditional)
    indefinite = laplace.status == Curvature.INDEFINITE
    scale = jax.tree.map(lambda a, b: jnp.where(indefinite, a, b), diagonal, laplace.scale)
    return laplace._replace(scale=scale)


def _probed_diagonal(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    like: jax.Array,
    key: jax.Array,
    count: int,
) -> jax.Array:
    """Hutchinson's estimate from ``product(vector, key)``, floored at its own standard error."""

    def add(number: jax.Array, sums: jax.Array) -> jax.Array:
        signs_key, batch_key = jax.random.split(jax.random.fold_in(key, number))
        signs = jax.random.rademacher(signs_key, like.shape, like.dtype)
        estimate = signs * product(signs, batch_key)
        return sums + jnp.stack([estimate, estimate**2])

    mean, square = jax.lax.fori_loop(0, count, add, jnp.zeros((2, like.size), like.dtype)) / count
    return jnp.maximum(jnp.abs(mean), jnp.sqrt(jnp.abs(square - mean**2) / count))


def _exact_diagonal(product: Product, like: jax.Array) -> jax.Array:
    places = jnp.arange(like.size)
    return jax.lax.map(lambda i: product((places == i).astype(like.dtype))[i], places)


def _prior_precision(density: Density, position: jax.Array, key: jax.Array) -> jax.Array:
    if density.target.structure is None:
        return jnp.zeros_like(position)
    prior = density.potential(density.batch(key), "prior")
    if position.size <= FULL_HESSIAN:
        return _exact_diagonal(lambda vector: _product(prior, position, vector), position)
    return _probed_diagonal(lambda vector, _: _product(prior, position, vector), position, key, 16)


def _num_probes(density: Density) -> int:
    """64 passes over the data; of mini-batches, one epoch's worth within limits."""
    plate = density.plate
    return 64 if plate is None else min(max(plate.size // plate.batch_size, 64), 256)


def diagonal(density: Density, position: jax.Array, key: jax.Array) -> Laplace:
    """The paper's: the Hessian's diagonal, floored at the prior's."""

    def on_batch(vector: jax.Array, key: jax.Array) -> jax.Array:
        return _product(density.potential(density.batch(key)), position, vector)

    if is_cheap(density):
        values = jnp.abs(_exact_diagonal(_hessian_times(density, position), position))
    else:
        values = _probed_diagonal(on_batch, position, key, _num_probes(density))
    return _from_diagonal(jnp.maximum(values, _prior_precision(density, position, key)))


def fisher(density: Density, position: jax.Array, key: jax.Array) -> Laplace:
    """The diagonal of the Fisher information, which is never negative, plus the prior's precision.

    The scores of simulated observations are independent with mean zero, so the square of their
    sum estimates the sum of their squares: one gradient per probe, however many rows there are.
    """
    structure = density.target.structure
    assert structure is not None

    def simulated(position: jax.Array, key: jax.Array) -> jax.Array:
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

    def add(number: jax.Array, total: jax.Array) -> jax.Array:
        probe_key = jax.random.fold_in(key, number)
        return total + jax.grad(loop_safe(lambda x: simulated(x, probe_key)))(position) ** 2

    count = _num_probes(density)
    information = jax.lax.fori_loop(0, count, add, jnp.zeros_like(position)) / count
    return _from_diagonal(information + jnp.abs(_prior_precision(density, position, key)))
