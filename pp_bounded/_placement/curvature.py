"""The Laplace scale at a point: from the full Hessian, its diagonal, or the Fisher diagonal."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pp_bounded._sampler.backend import Backend, Density, Derivatives
from pp_bounded._sampler.scale import Array, Namespace, Scale, as_dense, eigh

from .faults import Curvature, first_of

FULL_HESSIAN = 1000
"""Up to this many parameters, second derivatives are exact and ``"auto"`` takes all of them."""


class Laplace(NamedTuple):
    """A usable scale, whatever the status.

    ``conditional`` is the paper's H_ii^−½, or zero where H_ii is not finite. ``flat`` is large
    where the curvature is singular.
    """

    scale: Scale
    status: Array
    conditional: Array
    flat: Array


def is_cheap(density: Density) -> bool:
    """Whether one Hessian-vector product per parameter is affordable."""
    size = max(part.stop for part in density.slices.values())
    return size <= FULL_HESSIAN and size * density.num_chunks <= 20 * FULL_HESSIAN


def simulable(structure: Any) -> bool:
    """Whether all of a model's likelihood is in observations that can be drawn from it."""
    return bool(structure) and not (structure.factors or structure.enumeration or structure.undrawn)


def choose(density: Density, requested: str) -> str:
    """The method that ``requested`` stands for on this model."""
    if requested == "fisher" and not simulable(density.structure):
        raise ValueError(
            'curvature="fisher" simulates the observations, which a potential_fn or a factor '
            'or discrete site does not allow. Use "diagonal" or "auto".'
        )
    if requested != "auto":
        return requested
    return "full" if is_cheap(density) else "fisher" if simulable(density.structure) else "diagonal"


def differenced(
    backend: Backend, gradient: Callable[[Array], Array], position: Array, vector: Array
) -> Array:
    """H v from differences of the gradient, for a density that has no second derivative.

    Each pass sets the next one's step to a tenth of the density's width along v, which is far
    above rounding and still local. The first pass may see no curvature, or overflow.
    """
    xp = backend.xp
    reach = xp.max(xp.abs(vector))
    ulp = xp.finfo(position.dtype).eps * xp.sum(xp.abs(position * vector)) / xp.sum(vector**2)

    def refine(_: Any, last: tuple[Array, Array]) -> tuple[Array, Array]:
        step = last[0]
        ends = backend.map(gradient, position + xp.stack([step * vector, -step * vector]))
        product = (ends[0] - ends[1]) / (2 * step)
        bend = xp.abs(xp.sum(product * vector))
        wanted = xp.minimum(0.1 / xp.sqrt(bend), 30 * step)
        return xp.maximum(xp.where(xp.isfinite(bend), wanted, step / 100), 100 * ulp), product

    return backend.repeat(3, refine, (xp.maximum(0.01 / reach, 100 * ulp), vector))[1]


def _from_diagonal(xp: Namespace, diagonal: Array) -> Laplace:
    usable = xp.isfinite(diagonal) & (diagonal > 0)
    sigma = 1 / xp.sqrt(xp.where(usable, diagonal, 1))
    status = first_of(xp, [(xp.all(usable), Curvature.USABLE)], Curvature.SINGULAR)
    conditional = xp.where(xp.isfinite(diagonal), sigma, 0)
    return Laplace(Scale(sigma), status, conditional, xp.astype(~usable, sigma.dtype))


def full(derivatives: Derivatives, position: Array, frame: Scale) -> Laplace:
    """From the Hessian, taken in the coordinates of an earlier dense estimate.

    Each round in such a frame recovers digits that float32 loses to strong correlations.
    """
    backend = derivatives.density.backend
    xp = backend.xp
    eps = xp.finfo(position.dtype).eps
    product = partial(derivatives.hessian_times, position)
    hessian = backend.map(product, frame.factor.T) @ frame.factor
    diagonal = xp.sum(frame.inverse * (hessian @ frame.inverse), axis=0)
    fallback = _from_diagonal(xp, xp.abs(diagonal))

    finite = xp.isfinite(hessian)
    hessian = xp.where(finite, hessian, 0)
    units = _from_diagonal(xp, xp.abs(xp.linalg.diagonal(hessian))).scale.factor
    values, axes = eigh(xp, hessian * units * units[:, None])
    resolution = 8 * eps * xp.clip(values[-1], min=1)
    roots = xp.sqrt(xp.maximum(xp.abs(values), resolution))
    scale = Scale(
        frame.factor @ (units[:, None] * axes / roots), (axes * roots).T / units @ frame.inverse
    )

    # A marginal this much wider than its conditional is rounding that an earlier frame magnified.
    widening = scale.sd(xp) / fallback.scale.factor
    singular = fallback.status == int(Curvature.SINGULAR)
    lost = singular | ~xp.all(finite) | (xp.max(widening) > 0.02 / eps)
    cases = [
        (lost, Curvature.SINGULAR),
        (values[0] < -4 * resolution, Curvature.INDEFINITE),
        (values[0] < resolution, Curvature.SINGULAR),
    ]
    status = first_of(xp, cases, Curvature.USABLE)
    # At a kink or a saddle the Hessian's inverse means nothing; fall back on its diagonal.
    conditional = as_dense(xp, Scale(fallback.conditional), position)
    scale = backend.select(status == int(Curvature.INDEFINITE), conditional, scale)
    return Laplace(scale, status, fallback.conditional, xp.where(singular, fallback.flat, widening))


def _probed_diagonal(derivatives: Derivatives, position: Array, part: str, count: int) -> Array:
    """Hutchinson's estimate, floored at its own standard error."""
    backend = derivatives.density.backend
    xp = backend.xp

    def add(number: Any, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        estimate = derivatives.probe(position, number, part=part)
        return sums[0] + estimate, sums[1] + estimate**2

    zeros = xp.zeros_like(position)
    mean, square = (total / count for total in backend.repeat(count, add, (zeros, zeros)))
    return xp.maximum(xp.abs(mean), xp.sqrt(xp.abs(square - mean**2) / count))


def _exact_diagonal(backend: Backend, product: Callable[..., Array], position: Array) -> Array:
    xp = backend.xp
    places = xp.arange(position.shape[0], device=getattr(position, "device", None))
    return backend.map(
        lambda i: product(position, xp.astype(places == i, position.dtype))[i], places
    )


def _prior_precision(derivatives: Derivatives, position: Array) -> Array:
    if position.shape[0] <= FULL_HESSIAN:
        return _exact_diagonal(derivatives.density.backend, derivatives.prior_times, position)
    return _probed_diagonal(derivatives, position, "prior", 16)


def _num_probes(density: Density) -> int:
    """64 passes over the data; of mini-batches, one epoch's worth within limits."""
    plate = density.plate
    return 64 if plate is None else min(max(plate.size // plate.batch_size, 64), 256)


def diagonal(derivatives: Derivatives, position: Array) -> Laplace:
    """The paper's: the Hessian's diagonal, floored at the prior's."""
    density = derivatives.density
    xp = density.backend.xp
    if is_cheap(density):
        values = xp.abs(_exact_diagonal(density.backend, derivatives.hessian_times, position))
    else:
        values = _probed_diagonal(derivatives, position, "all", _num_probes(density))
    return _from_diagonal(xp, xp.maximum(values, _prior_precision(derivatives, position)))


def fisher(derivatives: Derivatives, position: Array) -> Laplace:
    """The diagonal of the Fisher information, which is never negative, plus the prior's precision.

    The scores of simulated observations are independent with mean zero, so the square of their
    sum estimates the sum of their squares: one gradient per probe, however many rows there are.
    """
    backend, count = derivatives.density.backend, _num_probes(derivatives.density)
    xp = backend.xp

    def add(number: Any, total: Array) -> Array:
        return total + derivatives.score(position, number) ** 2

    information = backend.repeat(count, add, xp.zeros_like(position)) / count
    return _from_diagonal(xp, information + xp.abs(_prior_precision(derivatives, position)))
