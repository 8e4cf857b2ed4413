"""The Laplace approximation that a region is built on: a centre, a scale, and how each fared."""

from typing import NamedTuple

from pp_bounded._sampler.backend import Density, Derivatives
from pp_bounded._sampler.scale import Array, Namespace, Scale, as_dense

from .curvature import Laplace, diagonal, fisher, full, is_cheap
from .descent import lbfgs
from .faults import Curvature, Search, code, first_of


class Mode(NamedTuple):
    """``blame`` is large for the parameters behind a failure.

    ``astray`` says that an unfinished search is on its way down a funnel, or still many sds from
    any mode, so that its end is no place to start a chain.
    """

    position: Array
    scale: Scale
    search: Array
    curvature: Array
    blame: Array
    astray: Array

    @property
    def singular(self) -> Array:
        return self.curvature == int(Curvature.SINGULAR)


class _Round(NamedTuple):
    position: Array
    laplace: Laplace
    gradient: Array
    fall: Array
    number: Array

    @property
    def slope(self) -> Array:
        """The Newton step back to the mode, in standard deviations."""
        return self.laplace.scale.transpose_times(self.gradient)


def _first_frame(xp: Namespace, start: Array, method: str | Scale) -> Scale:
    if isinstance(method, Scale):
        return method
    unit = Scale(xp.ones_like(start))
    return as_dense(xp, unit, start) if method == "full" else unit


def no_mode(xp: Namespace, start: Array, method: str | Scale) -> Mode:
    """What is known before any search, in the shapes that a search gives."""
    zeros = xp.zeros_like(start)
    codes = code(xp, Search.NO_MODE, zeros[0]), code(xp, Curvature.USABLE, zeros[0])
    return Mode(start, _first_frame(xp, start, method), *codes, zeros, zeros[0] > 0)


def find_mode(derivatives: Derivatives, start: Array, method: str | Scale, *, search: bool) -> Mode:
    """Descend from ``start`` if asked to, and take the curvature there.

    Descent and curvature alternate, each estimate preconditioning the next round. ``method``
    names a kind of curvature or is the scale itself.
    """
    density = derivatives.density
    backend, xp = density.backend, density.backend.xp
    ones, given = xp.ones_like(start), isinstance(method, Scale)
    costly = density.num_chunks > 1 and not is_cheap(density)
    if search and costly:
        start = derivatives.approach(start)
    budget = 20 if costly else 500
    dense = not given and method == "full"
    # A small model's Hessian costs less than descending for long without it.
    first_budget = min(20 + 3 * start.shape[0], budget) if dense else budget
    rounds = 6 if dense else 2 if search and not costly else 1

    def advance(last: _Round) -> _Round:
        position, gradient, fall = last.position, last.gradient, last.fall
        if search:
            allowed = xp.where(last.number == 0, first_budget, budget)
            descent = lbfgs(density, position, last.laplace.scale, allowed)
            position, gradient = descent.position, descent.energy.gradient
            fall = fall + descent.fall
        if given:
            laplace = last.laplace
        elif dense:
            laplace = full(derivatives, position, last.laplace.scale)
        else:
            estimate = fisher if method == "fisher" else diagonal
            laplace = estimate(derivatives, position)
        return _Round(position, laplace, gradient, fall, last.number + 1)

    def running(last: _Round) -> Array:
        settled = (xp.sum(last.slope**2) < 1e-4) & (last.laplace.status == int(Curvature.USABLE))
        if dense:
            # Strong correlations need a second look, in the frame of the first.
            inexact = xp.max(last.laplace.flat) ** 2 * xp.finfo(start.dtype).eps > 1e-4
            settled = settled & ((last.number > 1) | ~inexact)
        return (last.number == 0) | ((last.number < rounds) & ~settled)

    frame, zero = _first_frame(xp, start, method), 0 * ones[0]
    blank = Laplace(frame, code(xp, Curvature.USABLE, zero), frame.sd(xp), 0 * ones)
    first = _Round(start, blank, 0 * ones, zero, code(xp, 0, zero))
    last = backend.while_loop(running, advance, first) if rounds > 1 else advance(first)
    if search:
        return _judge(density, start, last, measured=not given)
    scale, status, _, flat = last.laplace
    return Mode(start, scale, code(xp, Search.GIVEN, zero), status, flat, zero > 0)


def _judge(density: Density, start: Array, last: _Round, *, measured: bool) -> Mode:
    """Tell a mode from a search that needed longer, and both from one that can never end.

    Such a one ends where some direction has no width left, or where one has no end.
    """
    backend, xp = density.backend, density.backend.xp
    position, (scale, curvature, widths, flat) = last.position, last.laplace
    size, distance = position.shape[0], xp.sum(last.slope**2)
    close = distance < 0.01 * max(1, size / 100)

    # Down a funnel, widths shrink to the spacing of floating-point numbers, or to far less than
    # those of a Gaussian with the same fall from the start.
    implied = xp.abs(position - start) / xp.sqrt(1 + last.fall)
    least = xp.maximum(16 * xp.finfo(position.dtype).eps * xp.abs(position), implied / 1e6)
    collapsed = ~(widths > least) & measured

    # A slope that flattens out looks like a very wide mode, but only one of its sides rises.
    sigma = scale.sd(xp)
    places = xp.arange(size, device=getattr(sigma, "device", None))
    across = scale.times(scale.transpose_times(xp.where(places == xp.argmax(sigma), 1 / sigma, 0)))
    terms = backend.map(density.terms, position + xp.stack([0 * across, across, -across]))
    rise = xp.sum(terms[1:] - terms[0], axis=1)
    one_sided = close & xp.any(rise < 0.01) & ~xp.all(rise < 1) & measured

    converged = close & (curvature != int(Curvature.INDEFINITE))
    cases = [(xp.any(collapsed) | one_sided, Search.NO_MODE), (converged, Search.CONVERGED)]
    blame = xp.where(one_sided, xp.abs(across) / sigma, flat)
    blame = xp.where(xp.any(collapsed), xp.astype(collapsed, blame.dtype), blame)
    far = xp.any(implied > 100 * widths) | ((distance > 100 * size) & scale.dense)
    status = first_of(xp, cases, Search.UNFINISHED)
    return Mode(position, scale, status, curvature, blame, far & ~close & measured)
