"""The Laplace approximation that a region is built on: a centre, a scale, and how each fared."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pp_bounded._fit import Curvature, Search
from pp_bounded._jax import curvature, optimise
from pp_bounded._jax.curvature import Laplace
from pp_bounded._jax.density import Density
from pp_bounded._scale import Scale, as_dense


class Mode(NamedTuple):
    """``blame`` is large for the parameters behind a failure.

    ``funnel`` says that the density is a million times narrower here than on the way here.
    """

    position: jax.Array
    scale: Scale
    search: jax.Array
    curvature: jax.Array
    blame: jax.Array
    funnel: jax.Array


def choose_curvature(density: Density, requested: str) -> str:
    """The method that ``requested`` stands for on this model."""
    structure = density.target.structure
    simulable = structure is not None and structure.simulable
    if requested == "fisher" and not simulable:
        raise ValueError(
            'curvature="fisher" simulates the observations, which a potential_fn or a factor '
            'site does not allow. Use "diagonal" or "auto".'
        )
    if requested != "auto":
        return requested
    return "full" if curvature.is_cheap(density) else "fisher" if simulable else "diagonal"


class _Round(NamedTuple):
    position: jax.Array
    laplace: Laplace
    gradient: jax.Array
    fall: jax.Array
    number: jax.Array

    @property
    def slope(self) -> jax.Array:
        """The Newton step back to the mode, in standard deviations."""
        return self.laplace.scale.transpose_times(self.gradient)


def find_mode(
    density: Density, start: jax.Array, key: jax.Array, method: str | Scale, *, search: bool
) -> Mode:
    """Descend from ``start`` if asked to, and take the curvature there.

    Descent and curvature alternate, each estimate preconditioning the next round. ``method``
    names a kind of curvature or is the scale itself.
    """
    ones, given = jnp.ones_like(start), isinstance(method, Scale)
    costly = density.num_chunks > 1 and not curvature.is_cheap(density)
    if search and costly:
        start = optimise.adam(density, start, jax.random.fold_in(key, 1))
    budget = 20 if costly else 500
    dense = not given and method == "full"
    rounds = 5 if dense else 2 if search and not costly else 1

    def advance(last: _Round) -> _Round:
        position, gradient, fall = last.position, last.gradient, last.fall
        if search:
            descent = optimise.lbfgs(density.energy, position, last.laplace.scale, budget)
            position, gradient, fall = (
                descent.position,
                descent.energy.gradient,
                fall + descent.fall,
            )
        if given:
            laplace = last.laplace
        elif dense:
            frame = last.laplace.scale
            laplace = curvature.without_indefinite(curvature.full(density, position, frame))
        else:
            estimate = curvature.fisher if method == "fisher" else curvature.diagonal
            laplace = estimate(density, position, key)
        return _Round(position, laplace, gradient, fall, last.number + 1)

    def running(last: _Round) -> jax.Array:
        settled = (jnp.sum(last.slope**2) < 1e-4) & (last.laplace.status == Curvature.USABLE)
        if dense:
            # Strong correlations need a second look, in the frame of the first.
            inexact = jnp.max(last.laplace.flat) ** 2 * jnp.finfo(start.dtype).eps > 1e-4
            settled &= (last.number > 1) | ~inexact
        return (last.number == 0) | ((last.number < rounds) & ~settled)

    frame = method if isinstance(method, Scale) else Scale(ones)
    frame = as_dense(jnp, frame, ones) if dense else frame
    blank = Laplace(frame, jnp.int32(Curvature.USABLE), frame.sd(jnp), 0 * ones)
    first = _Round(start, blank, 0 * ones, 0 * ones[0], jnp.int32(0))
    last = jax.lax.while_loop(running, advance, first) if rounds > 1 else advance(first)
    laplace = last.laplace
    if search:
        return _judge(density, start, last, measured=not given)
    status = jnp.int32(Search.GIVEN)
    return Mode(start, laplace.scale, status, laplace.status, laplace.flat, jnp.bool_(False))


def _judge(density: Density, start: jax.Array, last: _Round, *, measured: bool) -> Mode:
    """Tell a mode from a search that needed longer, and both from one that can never end."""
    position, laplace, slope = last.position, last.laplace, last.slope
    distance = jnp.linalg.norm(slope)
    close = distance**2 < 0.01 * max(1, position.size / 100)

    # In a funnel the search narrows some widths to the spacing of floating-point numbers, or at
    # least until the curvature here predicts a far greater fall from the start than there was.
    widths, eps = laplace.conditional, jnp.finfo(position.dtype).eps
    funnel = jnp.abs(position - start) > 1e6 * widths * jnp.sqrt(1 + last.fall)
    funnel &= measured & ~(close & (widths == 0))
    collapsed = (funnel & ~close) | (measured & (widths > 0) & (widths < 16 * eps * abs(position)))
    # A slope that never ends has no curvature, and one more step along it is no worse. One that
    # flattens out looks like a very wide mode, but one sd up its other side is a cliff.
    sigma = laplace.scale.sd(jnp)
    onward = -laplace.scale.times(slope / jnp.where(distance > 0, distance, 1))
    widest = (jnp.arange(sigma.size) == jnp.argmax(sigma)) / sigma
    across = laplace.scale.times(laplace.scale.transpose_times(widest))
    terms = jax.lax.map(density.terms, position + jnp.stack([0 * onward, onward, across, -across]))
    rise = jnp.sum(terms[1:] - terms[0], axis=1)
    endless = ~close & (laplace.status == Curvature.SINGULAR) & (rise[0] < 0.01)
    cliff = jnp.max(jnp.where(jnp.isfinite(rise[1:]), rise[1:], 0)) > 1e3
    flattening = close & measured & (laplace.status == Curvature.USABLE) & cliff

    status = jnp.select(
        [
            jnp.any(collapsed) | endless | flattening,
            close & (laplace.status != Curvature.INDEFINITE),
        ],
        [Search.NO_MODE, Search.CONVERGED],
        Search.UNFINISHED,
    ).astype(jnp.int32)
    blame = jnp.abs(jnp.where(endless, onward, across)) / sigma
    blame = jnp.where(jnp.any(collapsed), collapsed, blame)
    blame = jnp.where(status == Search.NO_MODE, blame, laplace.flat)
    return Mode(position, laplace.scale, status, laplace.status, blame, jnp.any(funnel))
