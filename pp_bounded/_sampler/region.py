"""The region to which the posterior is restricted, a placement in it, and how a metric fits it."""

from typing import NamedTuple

from .low_rank import LowRank
from .scale import Array, Namespace, Scale, eigh, stretch


class Region(NamedTuple):
    """The points ``center + shape.times(offset)`` with ‖offset‖ ≤ radius.

    ``shape`` is the identity for the ball and the Laplace scale for the ellipsoid, so in terms of
    the offset every region is a ball.
    """

    center: Array
    shape: Scale
    radius: Array

    def position(self, offset: Array) -> Array:
        return self.center + self.shape.times(offset)

    def offset(self, position: Array) -> Array:
        return self.shape.solve(position - self.center)


class Fit(NamedTuple):
    """What is reported of the Gaussian behind a region: its sds, and how far out its draws lie.

    ``search`` and ``curvature`` are ``Search`` and ``Curvature`` codes.
    """

    sigma: Array
    annulus: Array
    search: Array
    curvature: Array


class Faults(NamedTuple):
    """What may be wrong with a placement. Compiled code cannot raise, so it is kept for later.

    ``center`` and ``start`` are as the user gave them. The flags are set only where the region
    rests on what failed, and ``blame`` is large for the parameters behind that.
    """

    center: Array | None
    start: Array
    no_mode: Array
    singular: Array
    blame: Array
    outside: Array


class Placement(NamedTuple):
    """A region, the Gaussian ``scale`` behind it, and a chain's first metric, step and offset.

    Without a ``metric`` the region's shape serves as one, and without a ``step_size`` the sampler
    chooses it. ``faults`` is what the host must look at before a chain starts here.
    """

    region: Region
    scale: Scale
    fit: Fit
    metric: Scale | None
    step_size: Array | None
    offset: Array
    faults: Faults | None = None


def _relative(region: Region, metric: Scale) -> Array:
    """The metric in units of the offset: a matrix, or its diagonal when that is all of it."""
    shape = region.shape
    if shape.inverse is not None:
        return shape.inverse @ metric.factor if metric.dense else shape.inverse * metric.factor
    return (metric.factor.T / shape.factor).T if metric.dense else metric.factor / shape.factor


def _squared_speeds(xp: Namespace, region: Region, metric: Scale) -> Array:
    """How fast a unit velocity along each axis of the metric moves the offset, squared."""
    squares = _relative(region, metric) ** 2
    if squares.ndim == 2:
        return xp.sum(squares, axis=0)
    return xp.broadcast_to(squares, region.center.shape)


def typical_distance(xp: Namespace, region: Region, scale: Scale) -> Array:
    """The root mean square of ‖offset‖ under a Gaussian of this scale: its annulus."""
    if isinstance(scale, LowRank):
        scale = Scale(scale.sd(xp))
    return xp.sqrt(xp.sum(_squared_speeds(xp, region, scale)))


def longest_step(xp: Namespace, region: Region, metric: Scale) -> Array:
    """The step that flies about a quarter of the way round the wall.

    Where the wall alone shapes the target every proposal is accepted, and adaptation would
    lengthen the step for ever.
    """
    return 1.5 * region.radius / typical_distance(xp, region, metric)


def confine(xp: Namespace, region: Region, metric: Scale) -> Scale:
    """Narrow the metric so that it is in no direction wider than the region.

    A width s becomes s / √(1 + s²/R²). Otherwise one very wide direction would set the step.
    """
    if isinstance(metric, LowRank):
        factor = confine(xp, region, Scale(metric.factor)).factor
        widths = xp.sum((metric.axes * factor / region.shape.factor / region.radius) ** 2, axis=1)
        lengths = metric.lengths / xp.sqrt(1 + widths * xp.clip(metric.lengths**2 - 1, min=0))
        return LowRank(factor, metric.axes, lengths)
    if not metric.dense:
        widths = _squared_speeds(xp, region, metric) / region.radius**2
        return Scale(metric.factor / xp.sqrt(1 + widths))
    relative = _relative(region, metric) / region.radius
    widths, axes = eigh(xp, relative.T @ relative)
    return stretch(xp, metric, axes, 1 / xp.sqrt(1 + xp.abs(widths)))
