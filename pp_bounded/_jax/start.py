"""From a density to a chain's first state: the mode, the region, the metric and the start."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_uniform

from pp_bounded import _warmup
from pp_bounded._fit import DENSE_METRIC, Curvature, Search
from pp_bounded._jax import sites
from pp_bounded._jax.checks import Findings, examine
from pp_bounded._jax.density import Density
from pp_bounded._jax.mode import Mode, choose_curvature, find_mode
from pp_bounded._jax.state import BoundedMALAState, Clock, Fit
from pp_bounded._jax.transition import Rules, settle
from pp_bounded._metric import block_mask
from pp_bounded._options import Options
from pp_bounded._region import Region, confine, typical_distance
from pp_bounded._scale import Scale, as_dense, from_covariance
from pp_bounded._tally import MEANS, Tally

_ATTEMPTS = 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Given:
    """What the user fixed, checked for names and shapes.

    ``center`` is in the model's own space. In a Gibbs block, ``joint`` is the density in which the
    other blocks' continuous sites are free too, and ``joint_start`` their values and this block's.
    """

    center: Any
    scales: Any
    metric: Any
    joint: Density | None = None
    joint_start: Any = None
    in_gibbs: bool = field(default=False, metadata={"static": True})


class Start(NamedTuple):
    """A first state, and the whole Laplace scale, of which the state keeps only σ."""

    state: BoundedMALAState
    laplace: Scale


def _unconstrained(density: Density, values: Any) -> jax.Array:
    if density.target.structure is not None:
        values = sites.unconstrain(density.target.function, density.arguments, values)
    return density.layout.flatten(values)


def _draw_start(density: Density, strategy: Any, key: jax.Array) -> jax.Array:
    """The first of the strategy's points at which the density is finite."""

    def attempt(carry: Any) -> Any:
        model_key, batch_key = jax.random.split(jax.random.fold_in(key, carry[0]))
        model = sites.filled(density.target.function, model_key, strategy or init_to_uniform)
        values = sites.unconstrained_values(sites.run(model, density.arguments))
        position = density.layout.flatten(values)
        finite = jnp.isfinite(density.potential(density.batch(batch_key))(position))
        return carry[0] + 1, position, finite

    blank = jnp.zeros(density.layout.size, density.layout.dtype)
    return jax.lax.while_loop(
        lambda carry: (carry[0] < _ATTEMPTS) & ~carry[2], attempt, (0, blank, False)
    )[1]


def _block_of_joint_mode(options: Options, density: Density, given: Given, key: jax.Array) -> Mode:
    """A Gibbs block's part of the joint mode, with marginal scales.

    The mode given the other blocks' first values would put the region in an arbitrary place.
    """
    joint = given.joint
    assert joint is not None
    method = choose_curvature(joint, options.curvature if given.scales is None else "auto")
    mode = find_mode(joint, _unconstrained(joint, given.joint_start), key, method, search=True)
    parts = [joint.layout.slices[name] for name in density.layout.names]
    own = np.concatenate([np.arange(part.start, part.stop) for part in parts])
    factor = mode.scale.factor[own]
    scale = from_covariance(jnp, factor @ factor.T) if mode.scale.dense else Scale(factor)
    if given.scales is not None:
        scale = Scale(given.scales.astype(factor.dtype))
        mode = mode._replace(curvature=jnp.int32(Curvature.USABLE))
    return mode._replace(position=mode.position[own], scale=scale, blame=mode.blame[own])


def _locate(
    options: Options, density: Density, given: Given, center: Any, start: jax.Array, key: jax.Array
) -> Mode:
    """The mode; where that failed, the start and unit scales, for a region that needs neither."""
    if given.joint is not None:
        mode = _block_of_joint_mode(options, density, given, key)
        if center is not None:
            failed = mode.search == Search.NO_MODE
            status = jnp.where(failed, jnp.int32(Curvature.SINGULAR), mode.curvature)
            mode = mode._replace(position=center, search=jnp.int32(Search.GIVEN), curvature=status)
    else:
        method: str | Scale
        if given.scales is None:
            method = choose_curvature(density, options.curvature)
        else:
            method = Scale(given.scales.astype(start.dtype))
        origin = start if center is None else center
        mode = find_mode(density, origin, key, method, search=center is None)

    lost = mode.search == Search.NO_MODE
    if not options.bounded:
        # The bottom of a funnel is a mode, but no warm-up would climb out of it.
        lost |= mode.funnel
        mode = mode._replace(search=jnp.where(lost, jnp.int32(Search.NO_MODE), mode.search))
    if given.scales is None:
        unit = Scale(jnp.ones_like(start))
        unit = as_dense(jnp, unit, start) if mode.scale.dense else unit
        unusable = lost | (mode.curvature == Curvature.SINGULAR)
        mode = mode._replace(
            scale=jax.tree.map(lambda a, b: jnp.where(unusable, a, b), unit, mode.scale)
        )
    return mode._replace(position=jnp.where(lost, start, mode.position))


def _region(options: Options, mode: Mode) -> Region:
    one = jnp.ones((), mode.position.dtype)
    region = Region(mode.position, mode.scale if options.ellipsoid else Scale(one), one)
    if options.radius is not None:
        return region._replace(radius=options.radius * one)
    if options.ellipsoid:
        return region._replace(radius=options.beta * mode.position.size**0.5 * one)
    return region._replace(radius=options.beta * jnp.linalg.norm(mode.scale.sd(jnp)))


def _first_metric(
    options: Options, density: Density, given: Any, laplace: Scale, region: Region
) -> Scale:
    like, metric = region.center, laplace
    if given is not None:
        given = given.astype(like.dtype)
        metric = from_covariance(jnp, given) if given.ndim == 2 else Scale(jnp.sqrt(given))
    if options.dense_mass is not None:
        dense = bool(options.dense_mass)
    else:
        dense = metric.dense and (
            given is not None or options.ellipsoid or like.size <= DENSE_METRIC
        )

    if dense:
        metric = as_dense(jnp, metric, like)
        if (blocks := block_mask(options.dense_mass, density.layout.slices)) is not None:
            metric = from_covariance(jnp, metric.factor @ metric.factor.T * blocks)
    elif metric.dense or options.adapts_metric:
        metric = Scale(metric.sd(jnp) * jnp.ones_like(like))
    if given is None and options.bounded and not options.ellipsoid:
        return confine(jnp, region, metric)
    return metric


def first_state(
    options: Options,
    strategy: Any,
    density: Density,
    given: Given,
    clock: Clock,
    key: jax.Array,
    initial: Any,
) -> tuple[Start, Findings]:
    """A chain's first state, and what the caller must check before it is used."""
    key, start_key, mode_key, batch_key = jax.random.split(key, 4)
    layout = density.layout
    center = None if given.center is None else _unconstrained(density, given.center)
    if initial is not None:
        start = _unconstrained(density, initial) if given.in_gibbs else layout.flatten(initial)
    elif center is not None and strategy is None:
        start = center
    else:
        start = _draw_start(density, strategy, start_key)
    mode = _locate(options, density, given, center, start, mode_key)
    region = _region(options, mode)

    # Where the search places the wall, the user's start is the search's, and the chain's is the
    # centre. Gibbs draws starts from the prior, so it may hand over one that is outside.
    offset = region.offset(start)
    outside = jnp.linalg.norm(offset) > region.radius
    chosen = initial is not None or strategy is not None
    if not chosen or (options.bounded and center is None):
        offset, outside = jnp.zeros_like(offset), jnp.zeros_like(outside)
    elif given.in_gibbs:
        offset, outside = jnp.where(outside, 0, offset), jnp.zeros_like(outside)

    metric = _first_metric(options, density, given.metric, mode.scale, region)
    if options.ellipsoid:
        isotropic = (
            given.metric is None and options.dense_mass is None and not options.adapts_metric
        )
    else:
        isotropic = metric.factor.ndim == 0
    correction = "full" if options.correction == "auto" else options.correction
    rules = Rules(options.boundary if options.bounded else None, isotropic, correction)
    point = settle(rules, density, region, offset, batch_key)

    zero, none = jnp.zeros((), layout.dtype), jnp.int32(0)
    annulus = typical_distance(jnp, region, mode.scale)
    state = BoundedMALAState(
        z=layout.unflatten(region.position(offset)),
        rng_key=key,
        potential_energy=jnp.sum(point.terms) * options.temperature,
        accept_prob=zero,
        diverging=jnp.bool_(False),
        num_gradients=none,
        num_reflections=none,
        distance=jnp.linalg.norm(offset) / region.radius,
        point=point,
        region=region,
        fit=Fit(mode.scale.sd(jnp), annulus, mode.search, mode.curvature),
        metric=metric,
        pace=_warmup.first_pace(jnp, options, region, metric),
        window=_warmup.begin_window(jnp, region, metric) if options.adapts_metric else None,
        tally=Tally(
            none,
            jnp.zeros(len(MEANS), layout.dtype),
            jnp.zeros_like(offset) if options.bounded else None,
        ),
        clock=clock,
        data_changed=jnp.bool_(False),
        rules=rules,
    )
    findings = examine(density, mode, center, start, region.position(offset), point, outside)
    return Start(state, mode.scale), findings
