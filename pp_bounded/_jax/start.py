"""From what a NumPyro user gives, alone or in a Gibbs block, to a placement and a first state.

Each stage runs in one of two ways. With a ``binder`` only what runs the model is compiled, and
NumPy does the rest: see ``derivatives``. Without one, the stage is being traced as a whole.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_sample
from numpyro.util import is_prng_key

from pp_bounded._placement import curvature, placement
from pp_bounded._placement.faults import Curvature, Search
from pp_bounded._placement.mode_search import Mode, find_mode
from pp_bounded._placement.placement import Origin, Placement
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.scale import Scale, from_covariance
from pp_bounded._sampler.state import Clock

from . import derivatives, sites
from .backend import JAX, full_precision
from .binding import Binder
from .chain import Chain
from .checks import Findings, examine, region_findings, require
from .density import Density
from .derivatives import Derivatives
from .noise import derived, uniform_start
from .programs import is_traced

# More chains than this search faster side by side, in one compiled program.
_EAGER_CHAINS = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Given:
    """What the user fixed, checked for names and shapes.

    ``center`` is in the model's own space. In a Gibbs block, ``joint`` is the density in which the
    other blocks' continuous sites are free too, and ``joint_start`` their values and this block's.
    """

    center: Any
    scales: Any
    joint: Density | None = None
    joint_start: Any = None
    in_gibbs: bool = field(default=False, metadata={"static": True})


class Keys(NamedTuple):
    """For the chain, its start, its mode search and its first batch."""

    chain: jax.Array
    start: jax.Array
    search: jax.Array
    batch: jax.Array

    @classmethod
    def of(cls, key: jax.Array) -> "Keys":
        return cls(*derived(key, 0, 1, 2, 3))


def _compiled(binder: Binder | None, name: Any, function: Callable[..., Any]) -> Any:
    return function if binder is None else binder.jit(name, function)


def _unconstrained(density: Density, values: Any) -> jax.Array:
    if density.structure is not None:
        values = sites.unconstrain(density.target.completed, density.arguments, values)
    return density.layout.flatten(values)


def _proposed(strategy: Any, density: Density, key: jax.Array, attempt: Any) -> tuple[Any, Any]:
    """One of the strategy's points, and a key for the batch on which to try it."""
    model_key, batch_key = jax.random.split(jax.random.fold_in(key, attempt))
    model = sites.filled(density.target.function, model_key, strategy)
    values = sites.unconstrained_values(sites.run(model, density.arguments))
    return density.layout.flatten(values), batch_key


def _drawn_start(strategy: Any, binder: Binder | None, density: Density, key: jax.Array) -> Any:
    """The first of the strategy's points at which the density and its gradient are finite."""
    seen = derivatives.density_for(density, binder)
    xp, propose = seen.backend.xp, _compiled(binder, "propose", partial(_proposed, strategy))

    def attempt(last: Any) -> Any:
        if strategy is None:
            words = xp.asarray(jax.random.key_data(key))[-2:]
            position = uniform_start(words, last[0], blank.size).astype(blank.dtype)
            position = position * placement.start_width(xp, last[0]).astype(blank.dtype)
            batch_key = key
        else:
            position, batch_key = propose(density, key, last[0])
        energy = seen.estimate(xp.asarray(position), seen.batch(batch_key))
        return last[0] + 1, position, placement.can_start(xp, energy)

    blank = np.zeros(density.layout.size, density.layout.dtype)
    return seen.backend.while_loop(
        lambda last: (last[0] < placement.ATTEMPTS) & ~last[2],
        attempt,
        (np.uint32(0), blank, np.False_),
    )[1]


def _prior_draw(binder: Binder | None, density: Density, key: jax.Array) -> Any:
    drawn = _compiled(binder, "prior draw", partial(_proposed, init_to_sample))(density, key, 0)[0]
    return drawn if binder is None else np.asarray(drawn)


def _block_of_joint_mode(options: Options, density: Density, given: Given, key: jax.Array) -> Mode:
    """A Gibbs block's part of the joint mode, with marginal scales.

    The mode given the other blocks' first values would put the region in an arbitrary place.
    """
    joint = given.joint
    assert joint is not None
    method = curvature.choose(joint, options.curvature if given.scales is None else "auto")
    start = _unconstrained(joint, given.joint_start)
    mode = find_mode(Derivatives(joint, key), start, method, search=True)
    parts = [joint.layout.slices[name] for name in density.layout.names]
    own = np.concatenate([np.arange(part.start, part.stop) for part in parts])
    factor = mode.scale.factor[own]
    scale = from_covariance(jnp, factor @ factor.T) if mode.scale.dense else Scale(factor)
    if given.scales is not None:
        scale = Scale(given.scales.astype(factor.dtype))
        mode = mode._replace(curvature=jnp.int32(Curvature.USABLE))
    return mode._replace(position=mode.position[own], scale=scale, blame=mode.blame[own])


def locate(
    options: Options,
    strategy: Any,
    binder: Binder | None,
    density: Density,
    given: Given,
    keys: Keys,
    initial: Any,
) -> tuple[Mode, Origin]:
    unconstrained = _compiled(binder, "unconstrained", _unconstrained)
    center = None if given.center is None else unconstrained(density, given.center)
    if initial is not None:
        flatten = _compiled(binder, "flatten", lambda on, values: on.layout.flatten(values))
        start = (unconstrained if given.in_gibbs else flatten)(density, initial)
    elif center is not None and strategy is None:
        start = center
    else:
        start = _drawn_start(strategy, binder, density, keys.start)
    origin = Origin(center, start) if binder is None else jax.device_get(Origin(center, start))
    if given.joint is None:
        seen = derivatives.derivatives_for(density, binder, keys.search)
        own_start = initial is None and strategy is None
        draw = partial(_prior_draw, binder, density, keys.start) if own_start else None
        return placement.locate(options, seen, origin, given.scales, draw), origin

    mode = _block_of_joint_mode(options, density, given, keys.search)
    if center is not None:
        failed = mode.search == Search.NO_MODE
        status = jnp.where(failed, jnp.int32(Curvature.SINGULAR), mode.curvature)
        mode = mode._replace(position=center, search=jnp.int32(Search.GIVEN), curvature=status)
    return placement.salvage(options, JAX, mode, start, measured=given.scales is None), origin


def init(
    sampler: Sampler,
    binder: Binder | None,
    density: Density,
    placed: Placement,
    clock: Clock,
    keys: Keys,
) -> tuple[Chain, Findings]:
    """The first state, and what must be checked before it is used."""
    chain = sampler.init(derivatives.density_for(density, binder), placed, clock, keys.batch)
    position, every_row = chain.position, chain.dynamics.correction.sees_all_data
    state = Chain(**vars(chain), z=density.layout.unflatten(position), rng_key=keys.chain)
    if binder is not None and not (density.structure and density.structure.stateful):
        # Only a fault needs the sites apart, which would take another compilation.
        given = placed.faults[:2] if placed.faults else ()
        if all(np.isfinite(a).all() for a in jax.tree.leaves((given, position, chain.point[2:]))):
            return state, region_findings(density, placed.faults)
    look = _compiled(binder, ("examine", every_row), partial(examine, every_row=every_row))
    return state, look(density, placed.faults, position, chain.point.gradient)


def _first_state(
    options: Options,
    strategy: Any,
    binder: Binder | None,
    density: Density,
    given: Given,
    clock: Clock,
    key: jax.Array,
    initial: Any,
) -> tuple[Chain, Findings]:
    keys, seen = Keys.of(key), derivatives.density_for(density, binder)
    mode, origin = locate(options, strategy, binder, density, given, keys, initial)
    chosen = initial is not None or strategy is not None
    placed = placement.around(options, seen, mode, origin, chosen=chosen)
    if given.in_gibbs and (faults := placed.faults):
        # Gibbs draws starts from the prior, so it may hand over one that is outside.
        offset = seen.backend.xp.where(faults.outside, 0, placed.offset)
        placed = placed._replace(offset=offset, faults=faults._replace(outside=False))
    return init(Sampler.of(options), binder, density, placed, clock, keys)


def _checked(state: Chain, findings: Findings) -> Chain:
    return replace(state, point=state.point._replace(slack=require(findings, state.point.slack)))


def first_states(
    options: Options,
    strategy: Any,
    binder: Binder,
    density: Density,
    given: Given,
    clock: Clock,
    keys: jax.Array,
    initial: Any,
) -> Chain:
    """All the stages and their checks, for a key or a batch of keys."""
    chains = () if is_prng_key(keys) else keys.shape[:1]
    inputs = (density, given, clock, keys, initial)
    traced = is_traced(inputs)
    if (
        traced
        or given.joint is not None
        or not derivatives.suits(density)
        or sum(chains) > _EAGER_CHAINS
    ):
        begin = partial(_first_state, options, strategy, None)
        if chains:
            begin = jax.vmap(begin, in_axes=(None, None, None, 0, 0))
        with full_precision():
            return _checked(*binder.jit(("start", chains), begin)(*inputs))

    def one(key: jax.Array, initial: Any) -> Chain:
        with full_precision(), np.errstate(all="ignore"):
            found = _first_state(options, strategy, binder, density, given, clock, key, initial)
        return _checked(*found)

    def stack(*leaves: Any) -> Any:
        return (jnp if isinstance(leaves[0], jax.Array) else np).stack(leaves)

    if not chains:
        state = one(keys, initial)
    else:
        each = [one(k, jax.tree.map(itemgetter(n), initial)) for n, k in enumerate(keys)]
        state = jax.tree.map(stack, *each)
    return derivatives.to_device(state, density.layout.dtype)
