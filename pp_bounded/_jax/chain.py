"""The chain as NumPyro sees it: with a key, named sites, and data that may change between runs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._sampler.correction import Point
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import ChainState, Clock

from .backend import JAX
from .caller import current_call
from .density import Density
from .noise import Noise


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundedMALAState(ChainState):
    """``z`` is the position in the unconstrained space, by site."""

    z: Any
    rng_key: jax.Array

    def _replace(self, *, rng_key: jax.Array) -> "BoundedMALAState":
        """Begin a new run. ``MCMC`` calls this, and nothing else, before it continues a chain."""
        call, clock = current_call(), self.clock
        clock = clock._replace(
            remaining=jnp.full_like(clock.remaining, call.length),
            thinning=jnp.full_like(clock.thinning, call.thinning),
            stale=jnp.ones_like(clock.stale),
        )
        return replace(self, rng_key=rng_key, clock=clock)


def refresh(density: Density, state: BoundedMALAState) -> BoundedMALAState:
    """Recompute what the state caches, for data that may have changed."""
    settle = state.dynamics.correction.settle
    point = settle(density, state.region, state.point.offset, state.rng_key)
    energy = jnp.sum(point.terms) * density.temperature
    return replace(state, point=point._replace(slack=state.point.slack), potential_energy=energy)


def _resume(density: Density, state: BoundedMALAState, stale: jax.Array) -> tuple[Point, jax.Array]:
    """The point to go on from, and whether the data is no longer what the region was built on."""

    def recompute() -> tuple[Point, jax.Array]:
        point = refresh(density, state).point
        if density.plate is not None and not state.dynamics.correction.sees_all_data:
            return point, state.data_changed
        old = state.point.terms
        rounding = 1e3 * jnp.finfo(old.dtype).eps * (1 + jnp.linalg.norm(old))
        changed = ~(jnp.linalg.norm(point.terms - old) <= rounding)
        # On the same data, keep the old values to the last bit, as an unbroken run would.
        return JAX.select(changed, point, state.point), state.data_changed | changed

    return jax.lax.cond(stale, recompute, lambda: (state.point, state.data_changed))


def _step(
    sampler: Sampler, density: Density, state: BoundedMALAState, clock: Clock
) -> BoundedMALAState:
    layout = density.layout
    key, noise = Noise.draw(state.rng_key, layout.size, layout.dtype)
    point, data_changed = _resume(density, state, clock.stale)
    state = replace(state, point=point, data_changed=data_changed, rng_key=key)
    state = sampler.step(density, state, clock, noise)
    return replace(state, z=layout.unflatten(state.position))


def step(sampler: Sampler, density: Density, state: BoundedMALAState) -> BoundedMALAState:
    """Advance one chain, or a batch of them."""
    advance, clock = partial(_step, sampler, density), state.clock
    if state.distance.ndim:
        advance, clock = jax.vmap(advance, in_axes=(0, None)), jax.tree.map(lambda a: a[0], clock)
    return advance(state, clock)


def steps(
    sampler: Sampler, density: Density, state: BoundedMALAState, count: jax.Array
) -> BoundedMALAState:
    """A number of steps that need not be known when they are compiled."""
    return jax.lax.fori_loop(0, count, lambda _, state: step(sampler, density, state), state)
