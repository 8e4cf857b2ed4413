"""Where a chain runs and how it begins, as a plain value that is handed to the sampler.

Any region is made by :func:`given`. :func:`around` makes those that ``BoundedMALA``'s arguments
describe.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pp_bounded._sampler import low_rank
from pp_bounded._sampler.backend import Backend, Density, Derivatives, Energy
from pp_bounded._sampler.metric import block_mask, given_metric
from pp_bounded._sampler.options import ADAPTIVE, PAPER_BETA, Options
from pp_bounded._sampler.region import Faults, Fit, Placement, Region, confine, typical_distance
from pp_bounded._sampler.scale import Array, Namespace, Scale, as_dense, from_covariance, norm

from .curvature import choose
from .faults import Curvature, Search, code
from .mode_search import Mode, find_mode, no_mode

DENSE_METRIC = 300
"""Up to this many parameters, a full Hessian makes the default metric dense. Beyond, it is
diagonal but for a few axes."""


def given(
    xp: Namespace,
    region: Region,
    scale: Scale,
    *,
    metric: Scale | None = None,
    step_size: Array | None = None,
    sigma: Array | None = None,
) -> Placement:
    """A placement whose chain starts at the centre. ``sigma`` is by default the scale's sds."""
    like, sigma = region.radius, scale.sd(xp) if sigma is None else sigma
    codes = code(xp, Search.GIVEN, like), code(xp, Curvature.USABLE, like)
    fit = Fit(sigma, typical_distance(xp, region, scale), *codes)
    return Placement(region, scale, fit, metric, step_size, xp.zeros_like(region.center))


ATTEMPTS = 100
"""At a random start that ``can_start``."""


def can_start(xp: Namespace, energy: Energy) -> Array:
    """Whether the potential is finite, and the gradient so far from overflow that it has a norm."""
    return xp.isfinite(xp.sum(energy.terms)) & xp.all(xp.abs(energy.gradient) < 1e18)


def start_width(xp: Namespace, attempt: Any) -> Array:
    """Of a random start, as a share of the usual one.

    The last attempts close in on zero, where even the exponential of a raw input is finite.
    """
    return 0.7 ** (xp.maximum(attempt, 60) - 60.0)


class Origin(NamedTuple):
    """The user's ``center`` if any, and the ``start``, as flat unconstrained vectors."""

    center: Array | None
    start: Array


def locate(
    options: Options,
    derivatives: Derivatives,
    origin: Origin,
    scales: Any,
    prior_draw: Callable[[], Array] | None = None,
) -> Mode:
    """Search from the start unless a centre is given; measure unless ``scales`` are.

    If the search finds no mode, the chain will begin where the search did. A start near zero may be
    hopeless for that, in a model of raw units. So it is tried once more from a ``prior_draw``.
    """
    density, (center, start) = derivatives.density, origin
    backend, xp = density.backend, density.backend.xp
    method: str | Scale
    if scales is None:
        method = choose(density, options.curvature)
    else:
        method = Scale(backend.asarray(scales, start))

    def searched(start: Array) -> Mode:
        at = start if center is None else center
        mode = find_mode(derivatives, at, method, search=center is None)
        return salvage(options, backend, mode, start, measured=scales is None)

    if prior_draw is None or options.bounded or center is not None:
        return searched(start)

    def second_start() -> Array:
        drawn = prior_draw()
        potentials = xp.sum(backend.map(density.terms, xp.stack([drawn, start])), axis=1)
        # The draw of a vague prior can be far worse still.
        bearable = xp.abs(potentials[0]) < 1e3 * (xp.abs(potentials[1]) + start.shape[0])
        return xp.where(bearable, drawn, start)

    def running(last: tuple[Array, Mode]) -> Array:
        return (last[0] < 2) & (last[1].search == int(Search.NO_MODE))

    def advance(last: tuple[Array, Mode]) -> tuple[Array, Mode]:
        return last[0] + 1, searched(backend.cond(last[0] > 0, second_start, lambda: start))

    # A loop, so that a traced search is compiled only once.
    first = code(xp, 0, start[0]), no_mode(xp, start, method)
    return backend.while_loop(running, advance, first)[1]


def salvage(
    options: Options, backend: Backend, mode: Mode, start: Array, *, measured: bool
) -> Mode:
    """Where the search failed, the start and unit scales, for a region that needs neither."""
    xp = backend.xp
    lost = mode.search == int(Search.NO_MODE)
    if not options.bounded:
        # The bottom of a funnel is a mode, but no warm-up would climb out of it.
        lost = lost | mode.astray
        mode = mode._replace(search=xp.where(lost, code(xp, Search.NO_MODE, lost), mode.search))
    if measured:
        unit = Scale(xp.ones_like(start))
        unit = as_dense(xp, unit, start) if mode.scale.dense else unit
        unusable = lost | mode.singular
        mode = mode._replace(scale=backend.select(unusable, unit, mode.scale))
    return mode._replace(position=xp.where(lost, start, mode.position))


def around(
    options: Options,
    density: Density,
    mode: Mode,
    origin: Origin | None = None,
    *,
    chosen: bool = False,
) -> Placement:
    """The ball or ellipsoid that ``options`` put around a mode, which was found from ``origin``.

    A start that the user has ``chosen`` is the chain's too, unless the search placed a fixed wall.
    """
    xp = density.backend.xp
    one = xp.ones_like(mode.position[0])
    shape = mode.scale if options.ellipsoid else Scale(one)
    region = Region(mode.position, shape, _radius(xp, options, mode) * one)
    placement = given(
        xp,
        region,
        mode.scale,
        metric=_first_metric(options, density, mode.scale, region),
        step_size=None if options.step_size is None else options.step_size * one,
    )
    center, start = origin or (None, mode.position)
    offset = placement.offset
    if chosen and not (options.bounded and center is None):
        offset = region.offset(start)
    faults = Faults(
        center,
        start,
        no_mode=(mode.search == int(Search.NO_MODE)) & options.bounded,
        singular=mode.singular & options.region_needs_curvature,
        blame=mode.blame,
        outside=(norm(xp, offset) > region.radius) & options.bounded,
    )
    fit = placement.fit._replace(search=mode.search, curvature=mode.curvature)
    return placement._replace(fit=fit, offset=offset, faults=faults)


def _radius(xp: Namespace, options: Options, mode: Mode) -> Array:
    if options.radius is not None:
        return options.radius
    size = mode.position.shape[0]
    annulus = size**0.5 if options.ellipsoid else norm(xp, mode.scale.sd(xp))
    if options.wall != ADAPTIVE:
        return options.beta * annulus
    usable = (mode.search != int(Search.NO_MODE)) & (mode.curvature == int(Curvature.USABLE))
    return xp.where(usable, PAPER_BETA * annulus, xp.inf)


def _first_metric(options: Options, density: Density, laplace: Scale, region: Region) -> Any:
    backend, xp = density.backend, density.backend.xp
    like, metric = region.center, laplace
    own = given_metric(options.inverse_mass_matrix, density.slices)
    if own is not None:
        array = backend.asarray(own, like)
        metric = from_covariance(xp, array) if own.ndim == 2 else Scale(xp.sqrt(array))
    if options.dense_mass is not None:
        dense = bool(options.dense_mass)
    elif options.ellipsoid and own is None and not options.adapts_metric:
        return None
    else:
        dense = metric.dense and (
            own is not None or options.ellipsoid or like.shape[0] <= DENSE_METRIC
        )

    if dense:
        metric = as_dense(xp, metric, like)
        if (blocks := block_mask(options.dense_mass, density.slices)) is not None:
            covariance = metric.factor @ metric.factor.T
            metric = from_covariance(xp, covariance * backend.asarray(blocks, like))
    elif metric.dense or options.adapts_metric:
        metric = Scale(metric.sd(xp) * xp.ones_like(like))
    if own is None and options.bounded and not options.ellipsoid:
        metric = confine(xp, region, metric)
    unasked = options.dense_mass is None and options.adapts_metric and density.plate is None
    if unasked and not dense and DENSE_METRIC < like.shape[0] <= low_rank.LARGEST:
        return low_rank.from_diagonal(xp, metric.factor)
    return metric
