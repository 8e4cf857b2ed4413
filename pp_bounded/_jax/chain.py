"""The chain as NumPyro sees it: with a key, named sites, and data that may change between runs."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pp_bounded._sampler import chain
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.state import Clock
from pp_bounded._sampler.transition import Point, settle

from .backend import JAX
from .density import Density
from .noise import Noise
from .state import BoundedMALAState


def refresh(density: Density, state: BoundedMALAState) -> BoundedMALAState:
    """Recompute what the state caches, for data that may have changed."""
    point = settle(state.rules, density, state.region, state.point.offset, state.rng_key)
    energy = jnp.sum(point.terms) * density.temperature
    return replace(state, point=point._replace(slack=state.point.slack), potential_energy=energy)


def _resume(density: Density, state: BoundedMALAState, stale: jax.Array) -> tuple[Point, jax.Array]:
    """The point to go on from, and whether the data is no longer what the region was built on."""

    def recompute() -> tuple[Point, jax.Array]:
        point = refresh(density, state).point
        if state.rules.subsampled and not state.rules.tests_all_data:
            return point, state.data_changed
        old = state.point.terms
        rounding = 1e3 * jnp.finfo(old.dtype).eps * (1 + jnp.linalg.norm(old))
        changed = ~(jnp.linalg.norm(point.terms - old) <= rounding)
        # On the same data, keep the old values to the last bit, as an unbroken run would.
        return JAX.select(changed, point, state.point), state.data_changed | changed

    return jax.lax.cond(stale, recompute, lambda: (state.point, state.data_changed))


def step(
    options: Options, density: Density, state: BoundedMALAState, clock: Clock
) -> BoundedMALAState:
    layout = density.layout
    key, noise = Noise.draw(state.rng_key, layout.size, layout.dtype)
    point, data_changed = _resume(density, state, clock.stale)
    state = replace(state, point=point, data_changed=data_changed, rng_key=key)
    state = chain.step(options, density, state, clock, noise)
    return replace(state, z=layout.unflatten(state.position))
