"""One step of a chain: the transition, the warm-up around it, and the bookkeeping."""

from dataclasses import replace
from typing import Any, TypeVar

from . import warmup
from .adaptation import MIN_WINDOW
from .averages import count_in
from .backend import Density, Noise
from .metric import block_mask
from .options import Options
from .state import ChainState, Clock
from .transition import transition
from .warmup import Outcome

State = TypeVar("State", bound=ChainState)


def _adapt(
    options: Options, density: Density, state: ChainState, clock: Clock, outcome: Outcome
) -> Any:
    """The pace, metric and window after a warm-up transition."""
    backend, xp = density.backend, density.backend.xp
    done, region, metric = clock.done + 1, state.region, state.metric
    pace = warmup.adapt_pace(xp, options, state.rules, region, metric, state.pace, outcome)
    if state.window is None:
        return pace, metric, None

    offset, gradient = state.point.offset, state.point.gradient
    if state.rules.tests_all_data:
        gradient = density.energy(region.position(offset)).gradient
    window = warmup.observe(state.window, region, metric, offset, gradient)
    first, later = warmup.ends_window(xp, done, clock.num_warmup)
    # The last fifth of the warm-up must be long enough to find the step for the new metric.
    ready = (window.count >= MIN_WINDOW) & (clock.num_warmup >= 5 * MIN_WINDOW)

    def close() -> Any:
        blocks = block_mask(options.dense_mass, density.slices)
        blocks = None if blocks is None else backend.asarray(blocks, offset)
        closed = warmup.close_window(xp, options, window, region, metric, pace, blocks)
        return backend.select(ready, closed, (metric, pace))

    new_metric, new_pace = backend.cond(later, close, lambda: (metric, pace))
    count = xp.where(first | (later & ready), 0, window.count)
    return new_pace, new_metric, window._replace(count=count)


def step(options: Options, density: Density, state: State, clock: Clock, noise: Noise) -> State:
    """Advance one chain.

    The clock comes apart from the state so that, under ``vmap``, branches on it stay branches.
    """
    backend, xp = density.backend, density.backend.xp
    region, start = state.region, state.point
    course = warmup.course(xp, options, state.rules, state.pace, noise.jitter)
    point, info = transition(state.rules, density, region, state.metric, course, noise, start)

    squared_distance = xp.sum(point.offset**2)
    distance = xp.clip(xp.sqrt(squared_distance) / region.radius, max=1)
    values = {
        "acceptance": info.verdict.probability,
        "diverging": info.verdict.diverging,
        "contact": info.contacts > 0,
        "distance": distance,
        "squared_distance": squared_distance,
        "squared_jump": xp.sum((point.offset - start.offset) ** 2),
    }
    restart = clock.stale | (clock.done == clock.num_warmup)
    spread = (
        region.shape.times(point.offset) / state.fit.sigma if region.shape.dense else point.offset
    )
    tally = count_in(xp, state.tally, xp.where(restart, 1, state.tally.count + 1), values, spread)

    # MCMC keeps the last draw of each group of `thinning`, counted from the end of the run.
    carried = ~clock.stale & (clock.remaining % clock.thinning != 0)
    contacts = xp.astype(xp.clip(info.contacts, max=1e6), xp.int32)
    state = replace(
        state,
        potential_energy=xp.sum(point.terms) * density.temperature,
        accept_prob=info.verdict.probability,
        diverging=(carried & state.diverging) | info.verdict.diverging,
        num_gradients=carried * state.num_gradients + info.num_gradients,
        num_reflections=carried * state.num_reflections + contacts,
        distance=distance,
        point=point,
        tally=tally,
        clock=clock._replace(
            done=clock.done + 1, remaining=clock.remaining - 1, stale=xp.zeros_like(clock.stale)
        ),
    )
    if not (options.adapts_step or options.adapts_metric or options.fixed_steps is None):
        return state
    outcome = Outcome(course, info, start, point, clock.done + 1 == clock.num_warmup)
    pace, metric, window = backend.cond(
        clock.done < clock.num_warmup,
        lambda: _adapt(options, density, state, clock, outcome),
        lambda: (state.pace, state.metric, state.window),
    )
    return replace(state, pace=pace, metric=metric, window=window)
