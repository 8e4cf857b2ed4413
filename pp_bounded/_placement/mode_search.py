"""The Laplace approximation that a region is built on: a centre, a scale, and how each fared."""

from typing import NamedTuple

from pp_bounded._sampler.backend import Density, Derivatives
from pp_bounded._sampler.scale import Array, Namespace, Scale, as_dense, norm

from .curvature import Laplace, diagonal, fisher, full, is_cheap
from .descent import lbfgs
from .faults import Curvature, Search, code, first_of


class Mode(NamedTuple):
    """``blame`` is large for the parameters behind a failure.

    ``astray`` says that this is no place to start a chain: the bottom of a funnel, or the end of an
    unfinished search that is on its way down one or is still many sds from any mode.
    """

    position: Array
    scale: Scale
    search: Array
    curvature: Array
    blame: Array
    astray: Array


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
    """Tell a mode from a search that needed longer, and both from one that can never end."""
    backend, xp = density.backend, density.backend.xp
    position, laplace, slope = last.position, last.laplace, last.slope
    distance = norm(xp, slope)
    close = distance**2 < 0.01 * max(1, position.shape[0] / 100)

    # In a funnel the search narrows some widths to the spacing of floating-point numbers, or at
    # least until the curvature here predicts a far greater fall from the start than there was.
    widths, eps = laplace.conditional, xp.finfo(position.dtype).eps
    excess = xp.abs(position - start) / xp.sqrt(1 + last.fall)
    funnel = (excess > 1e6 * widths) & measured & ~(close & (widths == 0))
    collapsed = (funnel & ~close) | ((widths > 0) & (widths < 16 * eps * abs(position)) & measured)
    # A slope that never ends has no curvature, and one more step along it is no worse. One that
    # flattens out looks like a very wide mode, but one sd up its other side is a cliff.
    sigma = laplace.scale.sd(xp)
    onward = -laplace.scale.times(slope / xp.where(distance > 0, distance, 1))
    places = xp.arange(sigma.shape[0], device=getattr(sigma, "device", None))
    widest = xp.where(places == xp.argmax(sigma), 1 / sigma, 0)
    across = laplace.scale.times(laplace.scale.transpose_times(widest))
    terms = backend.map(density.terms, position + xp.stack([0 * onward, onward, across, -across]))
    rise = xp.sum(terms[1:] - terms[0], axis=1)
    endless = ~close & (laplace.status == int(Curvature.SINGULAR)) & (rise[0] < 0.01)
    cliff = xp.max(xp.where(xp.isfinite(rise[1:]), rise[1:], 0)) > 1e3
    flattening = close & measured & (laplace.status == int(Curvature.USABLE)) & cliff

    lost = xp.any(collapsed) | endless | flattening
    converged = close & (laplace.status != int(Curvature.INDEFINITE))
    status = first_of(
        xp, [(lost, Search.NO_MODE), (converged, Search.CONVERGED)], Search.UNFINISHED
    )
    blame = xp.abs(xp.where(endless, onward, across)) / sigma
    blame = xp.where(xp.any(collapsed), xp.astype(collapsed, blame.dtype), blame)
    blame = xp.where(lost, blame, laplace.flat)
    astray = xp.any(excess > 100 * widths)
    if laplace.scale.dense:
        astray = astray | (distance**2 > 100 * position.shape[0])
    # Rounding can make a fit exact, and the search then falls until the curvature overflows.
    overflowed = ~xp.all(widths > 0) & measured
    astray = xp.any(funnel) | (astray & measured & ~close) | overflowed
    return Mode(position, laplace.scale, status, laplace.status, blame, astray)
