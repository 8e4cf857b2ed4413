"""From a mode to a chain's first state: the region, the metric and the start."""

from typing import Any

from pp_bounded._sampler import warmup
from pp_bounded._sampler.averages import MEANS, Tally
from pp_bounded._sampler.backend import Backend, Density, Derivatives
from pp_bounded._sampler.metric import block_mask
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.scale import Array, Namespace, Scale, as_dense, from_covariance, norm
from pp_bounded._sampler.state import ChainState, Clock, Fit
from pp_bounded._sampler.transition import Rules, settle

from . import curvature
from .fit import DENSE_METRIC, Curvature, Search, code
from .mode_search import Mode, find_mode
from .region import Region, confine, typical_distance


def locate(
    options: Options, derivatives: Derivatives, start: Array, center: Any, scales: Any
) -> Mode:
    """Search from ``start`` unless a ``center`` is given; measure unless ``scales`` are."""
    density = derivatives.density
    method: str | Scale
    if scales is None:
        method = curvature.choose(density, options.curvature)
    else:
        method = Scale(density.backend.asarray(scales, start))
    origin = start if center is None else center
    mode = find_mode(derivatives, origin, method, search=center is None)
    return salvage(options, density.backend, mode, start, measured=scales is None)


def salvage(
    options: Options, backend: Backend, mode: Mode, start: Array, *, measured: bool
) -> Mode:
    """Where the search failed, the start and unit scales, for a region that needs neither."""
    xp = backend.xp
    lost = mode.search == int(Search.NO_MODE)
    if not options.bounded:
        # The bottom of a funnel is a mode, but no warm-up would climb out of it.
        lost = lost | mode.funnel
        mode = mode._replace(search=xp.where(lost, code(xp, Search.NO_MODE, lost), mode.search))
    if measured:
        unit = Scale(xp.ones_like(start))
        unit = as_dense(xp, unit, start) if mode.scale.dense else unit
        unusable = lost | (mode.curvature == int(Curvature.SINGULAR))
        mode = mode._replace(scale=backend.select(unusable, unit, mode.scale))
    return mode._replace(position=xp.where(lost, start, mode.position))


def region_around(xp: Namespace, options: Options, mode: Mode) -> Region:
    one = xp.ones_like(mode.position[0])
    region = Region(mode.position, mode.scale if options.ellipsoid else Scale(one), one)
    if options.radius is not None:
        return region._replace(radius=options.radius * one)
    if options.ellipsoid:
        return region._replace(radius=options.beta * mode.position.shape[0] ** 0.5 * one)
    return region._replace(radius=options.beta * norm(xp, mode.scale.sd(xp)))


def first_offset(
    xp: Namespace, options: Options, region: Region, start: Array, *, chosen: bool, centered: bool
) -> tuple[Array, Array]:
    """Where the chain begins, and whether that is outside the region.

    Where the search places the wall, a start that the user has ``chosen`` is the search's, and the
    chain's is the centre. ``centered`` says that the user gave the centre.
    """
    offset = region.offset(start)
    if not chosen or (options.bounded and not centered):
        offset = xp.zeros_like(offset)
    return offset, norm(xp, offset) > region.radius


def _first_metric(
    options: Options, density: Density, given: Any, laplace: Scale, region: Region
) -> Scale:
    backend, xp = density.backend, density.backend.xp
    like, metric = region.center, laplace
    if given is not None:
        given = backend.asarray(given, like)
        metric = from_covariance(xp, given) if given.ndim == 2 else Scale(xp.sqrt(given))
    if options.dense_mass is not None:
        dense = bool(options.dense_mass)
    else:
        dense = metric.dense and (
            given is not None or options.ellipsoid or like.shape[0] <= DENSE_METRIC
        )

    if dense:
        metric = as_dense(xp, metric, like)
        if (blocks := block_mask(options.dense_mass, density.slices)) is not None:
            covariance = metric.factor @ metric.factor.T
            metric = from_covariance(xp, covariance * backend.asarray(blocks, like))
    elif metric.dense or options.adapts_metric:
        metric = Scale(metric.sd(xp) * xp.ones_like(like))
    if given is None and options.bounded and not options.ellipsoid:
        return confine(xp, region, metric)
    return metric


def first_state(
    options: Options,
    density: Density,
    mode: Mode,
    region: Region,
    offset: Array,
    given_metric: Any,
    clock: Clock,
    batch_key: Any,
) -> ChainState:
    """The state at ``offset``. ``given_metric`` is what ``_metric.given_metric`` returns."""
    xp = density.backend.xp
    metric = _first_metric(options, density, given_metric, mode.scale, region)
    if options.ellipsoid:
        isotropic = (
            given_metric is None and options.dense_mass is None and not options.adapts_metric
        )
    else:
        isotropic = metric.factor.ndim == 0
    rules = Rules.of(options, isotropic=isotropic, subsampled=density.plate is not None)
    point = settle(rules, density, region, offset, batch_key)

    zero = xp.zeros_like(offset[0])
    none = code(xp, 0, zero)
    annulus = typical_distance(xp, region, mode.scale)
    pressure = xp.zeros_like(offset) if options.bounded else None
    return ChainState(
        potential_energy=xp.sum(point.terms) * options.temperature,
        accept_prob=zero,
        diverging=zero > 0,
        num_gradients=none,
        num_reflections=none,
        distance=norm(xp, offset) / region.radius,
        point=point,
        region=region,
        fit=Fit(mode.scale.sd(xp), annulus, mode.search, mode.curvature),
        metric=metric,
        pace=warmup.first_pace(xp, options, region, metric),
        window=warmup.begin_window(xp, region, metric) if options.adapts_metric else None,
        tally=Tally(none, xp.stack([zero] * len(MEANS)), pressure),
        clock=clock,
        data_changed=zero > 0,
        rules=rules,
    )
