"""From what a NumPyro user gives, alone or in a Gibbs block, to a chain's first state."""

from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_uniform
from numpyro.util import is_prng_key

from pp_bounded._placement import curvature
from pp_bounded._placement import start as _start
from pp_bounded._placement.fit import Curvature, Search
from pp_bounded._placement.mode_search import Mode, find_mode
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.scale import Scale, from_covariance
from pp_bounded._sampler.state import Clock

from . import host, sites
from .backend import JAX
from .binding import Binder
from .checks import Findings, examine
from .density import Density
from .derivatives import Derivatives
from .state import BoundedMALAState

_ATTEMPTS = 100
# More chains than this search faster side by side, in one compiled program.
_HOST_CHAINS = 32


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
    if density.structure is not None:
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


def _locate(options: Options, derivatives: Any, given: Given, center: Any, start: Any) -> Mode:
    if given.joint is None:
        return _start.locate(options, derivatives, start, center, given.scales)
    mode = _block_of_joint_mode(options, derivatives.density, given, derivatives.key)
    if center is not None:
        failed = mode.search == Search.NO_MODE
        status = jnp.where(failed, jnp.int32(Curvature.SINGULAR), mode.curvature)
        mode = mode._replace(position=center, search=jnp.int32(Search.GIVEN), curvature=status)
    return _start.salvage(options, JAX, mode, start, measured=given.scales is None)


class _Origin(NamedTuple):
    """The keys of the chain, the mode search and the first batch, and two flat vectors."""

    keys: tuple[jax.Array, jax.Array, jax.Array]
    center: Any
    start: Any


def _origin(strategy: Any, density: Density, given: Given, key: jax.Array, initial: Any) -> _Origin:
    key, start_key, mode_key, batch_key = jax.random.split(key, 4)
    center = None if given.center is None else _unconstrained(density, given.center)
    if initial is not None:
        flatten = partial(_unconstrained, density) if given.in_gibbs else density.layout.flatten
        start = flatten(initial)
    elif center is not None and strategy is None:
        start = center
    else:
        start = _draw_start(density, strategy, start_key)
    return _Origin((key, mode_key, batch_key), center, start)


def _first_state(
    options: Options,
    strategy: Any,
    binder: Binder | None,
    density: Density,
    given: Given,
    clock: Clock,
    key: jax.Array,
    initial: Any,
) -> tuple[Start, Findings]:
    """With a ``binder``, only what runs the model is compiled, and NumPy does the rest."""
    stage = (lambda _, function: function) if binder is None else binder.jit
    origin = stage("origin", partial(_origin, strategy))(density, given, key, initial)
    (key, mode_key, batch_key), center, start = origin
    derivatives: Any = Derivatives(density, mode_key)
    if binder is not None:
        derivatives = host.HostDerivatives(host.HostDensity(density, binder), mode_key)
        center, start = jax.device_get((center, start))
    xp = derivatives.density.backend.xp

    mode = _locate(options, derivatives, given, center, start)
    region = _start.region_around(xp, options, mode)
    chosen = initial is not None or strategy is not None
    offset, outside = _start.first_offset(
        xp, options, region, start, chosen=chosen, centered=center is not None
    )
    if given.in_gibbs:
        # Gibbs draws starts from the prior, so it may hand over one that is outside.
        offset, outside = xp.where(outside, 0, offset), xp.zeros_like(outside)

    chain = _start.first_state(
        options, derivatives.density, mode, region, offset, given.metric, clock, batch_key
    )
    state = BoundedMALAState(**vars(chain), z=density.layout.unflatten(chain.position), rng_key=key)
    seen = (mode, center, start, chain.position, chain.point, outside)
    look = stage("examine", partial(examine, tests_all_data=chain.rules.tests_all_data))
    return Start(state, mode.scale), look(density, *seen)


def first_states(
    options: Options,
    strategy: Any,
    binder: Binder,
    density: Density,
    given: Given,
    clock: Clock,
    keys: jax.Array,
    initial: Any,
) -> tuple[Start, Findings]:
    """The first state for a key or a batch of keys, and what must be checked before it is used."""
    chains = () if is_prng_key(keys) else keys.shape[:1]
    inputs = (density, given, clock, keys, initial)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs))
    if traced or given.joint is not None or not host.suits(density) or sum(chains) > _HOST_CHAINS:
        begin = partial(_first_state, options, strategy, None)
        if chains:
            begin = jax.vmap(begin, in_axes=(None, None, None, 0, 0))
        return binder.jit(("start", chains), begin)(*inputs)

    def on_host(key: jax.Array, initial: Any) -> tuple[Start, Findings]:
        with np.errstate(all="ignore"):
            return _first_state(options, strategy, binder, density, given, clock, key, initial)

    def stack(*leaves: Any) -> Any:
        return (jnp if isinstance(leaves[0], jax.Array) else np).stack(leaves)

    if not chains:
        start, findings = on_host(keys, initial)
    else:
        each = [on_host(k, jax.tree.map(itemgetter(n), initial)) for n, k in enumerate(keys)]
        start = jax.tree.map(stack, *(start for start, _ in each))
        findings = jax.tree.map(stack, *jax.device_get([findings for _, findings in each]))
    return host.to_device(start, density.layout.dtype), findings
