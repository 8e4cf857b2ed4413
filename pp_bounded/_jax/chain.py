"""One step of a chain: the transition, the warm-up around it, and the bookkeeping."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded import _warmup
from pp_bounded._adaptation import MIN_WINDOW
from pp_bounded._jax.density import Density
from pp_bounded._jax.noise import Noise
from pp_bounded._jax.state import BoundedMALAState, Clock
from pp_bounded._jax.transition import Info, Point, settle, transition
from pp_bounded._metric import block_mask
from pp_bounded._options import Options
from pp_bounded._tally import count_in


def refresh(density: Density, state: BoundedMALAState) -> BoundedMALAState:
    """Recompute what the state caches, for data that may have changed."""
    point = settle(state.rules, density, state.region, state.point.offset, state.rng_key)
    energy = jnp.sum(point.terms) * density.target.temperature
    return replace(state, point=point._replace(slack=state.point.slack), potential_energy=energy)


def _resume(density: Density, state: BoundedMALAState, stale: jax.Array) -> tuple[Point, jax.Array]:
    """The point to go on from, and whether the data is no longer what the region was built on."""

    def recompute() -> tuple[Point, jax.Array]:
        point = refresh(density, state).point
        if density.plate is not None and state.rules.correction != "full":
            return point, state.data_changed
        old = state.point.terms
        rounding = 1e3 * jnp.finfo(old.dtype).eps * (1 + jnp.linalg.norm(old))
        changed = ~(jnp.linalg.norm(point.terms - old) <= rounding)
        # On the same data, keep the old values to the last bit, as an unbroken run would.
        point = jax.tree.map(lambda a, b: jnp.where(changed, a, b), point, state.point)
        return point, state.data_changed | changed

    return jax.lax.cond(stale, recompute, lambda: (state.point, state.data_changed))


def _adapt(
    options: Options, density: Density, state: BoundedMALAState, clock: Clock, info: Info
) -> Any:
    """The pace, metric and window after a warm-up transition."""
    done, region, metric = clock.done + 1, state.region, state.metric
    pace = _warmup.adapt_pace(
        jnp,
        options,
        state.pace,
        info.verdict.probability,
        info.move,
        info.time,
        done == clock.num_warmup,
    )
    if state.window is None:
        return pace, metric, None

    offset, gradient = state.point.offset, state.point.gradient
    if density.plate is not None and state.rules.correction == "full":
        gradient = density.energy(region.position(offset)).gradient
    window = _warmup.observe(state.window, region, metric, offset, gradient)
    first, later = _warmup.ends_window(jnp, done, clock.num_warmup)
    # The last fifth of the warm-up must be long enough to find the step for the new metric.
    ready = (window.count >= MIN_WINDOW) & (clock.num_warmup >= 5 * MIN_WINDOW)
    blocks = block_mask(options.dense_mass, density.layout.slices)

    def close() -> Any:
        closed = _warmup.close_window(jnp, options, window, region, metric, pace, blocks)
        return jax.tree.map(lambda a, b: jnp.where(ready, a, b), closed, (metric, pace))

    new_metric, new_pace = jax.lax.cond(later, close, lambda: (metric, pace))
    count = jnp.where(first | (later & ready), 0, window.count)
    return new_pace, new_metric, window._replace(count=count)


def step(
    options: Options, density: Density, state: BoundedMALAState, clock: Clock
) -> BoundedMALAState:
    """Advance one chain.

    The clock comes apart from the state so that, under ``vmap``, branches on it stay branches.
    """
    layout, region = density.layout, state.region
    key, noise = Noise.draw(state.rng_key, layout.size, layout.dtype)
    start, data_changed = _resume(density, state, clock.stale)
    num_steps = options.fixed_steps or _warmup.steps_for(jnp, state.pace, noise.jitter)
    point, info = transition(
        state.rules, density, region, state.metric, state.step_size, num_steps, noise, start
    )

    squared_distance = jnp.sum(point.offset**2)
    distance = jnp.minimum(jnp.sqrt(squared_distance) / region.radius, 1)
    values = {
        "acceptance": info.verdict.probability,
        "diverging": info.verdict.diverging,
        "contact": info.contacts > 0,
        "distance": distance,
        "squared_distance": squared_distance,
        "squared_jump": jnp.sum((point.offset - start.offset) ** 2),
    }
    restart = clock.stale | (clock.done == clock.num_warmup)
    spread = (
        region.shape.times(point.offset) / state.fit.sigma if region.shape.dense else point.offset
    )
    tally = count_in(jnp, state.tally, jnp.where(restart, 1, state.tally.count + 1), values, spread)

    # MCMC keeps the last draw of each group of `thinning`, counted from the end of the run.
    carried = ~clock.stale & (clock.remaining % clock.thinning != 0)
    contacts = jnp.minimum(info.contacts, 1e6).astype(jnp.int32)
    state = replace(
        state,
        z=layout.unflatten(region.position(point.offset)),
        rng_key=key,
        potential_energy=jnp.sum(point.terms) * density.target.temperature,
        accept_prob=info.verdict.probability,
        diverging=(carried & state.diverging) | info.verdict.diverging,
        num_gradients=carried * state.num_gradients + info.num_gradients,
        num_reflections=carried * state.num_reflections + contacts,
        distance=distance,
        point=point,
        tally=tally,
        clock=clock._replace(
            done=clock.done + 1, remaining=clock.remaining - 1, stale=jnp.zeros_like(clock.stale)
        ),
        data_changed=data_changed,
    )
    if not (options.adapts_step or options.adapts_metric or options.fixed_steps is None):
        return state
    pace, metric, window = jax.lax.cond(
        clock.done < clock.num_warmup,
        lambda: _adapt(options, density, state, clock, info),
        lambda: (state.pace, state.metric, state.window),
    )
    return replace(state, pace=pace, metric=metric, window=window)
