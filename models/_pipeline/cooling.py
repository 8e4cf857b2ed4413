"""The sampler of the default recipe: out to the wall under the prior alone, then cool on the data.

Each array's prior is a Gaussian with the mean and the spread that its entries have at the mode.
Without the likelihood, Langevin dynamics under it has an exact solution for any length of time,

    θ ← mean + ρ (θ − mean) + √(1 − ρ²) spread ξ,

which in many dimensions ends √(2 − 2ρ) spreads from its start, as a root mean square. So one such
flight reaches a wall at β with ρ = 1 − β²/2. The chain then cools inside the wall. Short flights,
which fade out, alternate with Adam's steps on the data, whose rate falls to zero.

There is no Metropolis test, and the end of a cycle is no draw from a posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._placement.placement import Placement
from pp_bounded._sampler.backend import Density, Energy, Noise
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.scale import Array, norm
from pp_bounded._sampler.state import ChainState, Clock
from pp_bounded.models._net.library import Adam

from .recipes import SQUARES_DECAY, WARMUP_SHARE

STEPS = 25
"""Gradients in a transition. The wall and the prior cost a few passes over the weights for each."""

# At a temperature of one and β = 1, the short flights of a cycle last this long in all. They end
# at this share of the cycle, so that the rest can settle.
_HEAT, _HOT_SHARE = 0.5, 0.8


class Cooling(NamedTuple):
    """The settings of the present cycle, and what the chain has learned.

    Attributes:
        step_size: Adam's peak rate, in units of the metric.
        beta: How far out the cycle begins.
        heat: How long its short flights last in all.
        mean: Of the prior.
        spread: Of the prior. It is zero for learned noise, which only the data moves.
        first: Adam's running mean of the gradients.
        second: And of their squares.
        history: A row for each finished cycle, which is the caller's to fill in.
    """

    step_size: Array
    beta: Array
    heat: Array
    mean: Array
    spread: Array
    first: Array
    second: Array
    history: Array


@dataclass(frozen=True)
class _Unevaluated:
    """No cycle uses the gradient at the mode, and compiling it would double a short run's time."""

    density: Density

    def __getattr__(self, name: str) -> Any:
        return getattr(self.density, name)

    def estimate(self, position: Array, rows: Any) -> Energy:
        backend = self.density.backend
        terms = backend.asarray(np.zeros(self.density.num_sums), position)
        return Energy(terms, backend.xp.zeros_like(position))


@dataclass(frozen=True)
class CoolingSampler(Sampler):
    """A cycle has ``clock.thinning`` transitions, after the warm-up."""

    adam: Callable[..., Adam] | None = None
    history_shape: tuple[int, ...] = ()

    def init(self, density: Density, placement: Placement, clock: Clock, key: Any) -> ChainState:
        unevaluated: Any = _Unevaluated(density)
        state, xp = super().init(unevaluated, placement, clock, key), density.backend.xp
        center, spread = state.region.center, placement.scale.factor
        parts = [center[part] for part in density.slices.values()]
        means = xp.concat([xp.zeros_like(part) + xp.mean(part) for part in parts])
        zero, zeros = xp.zeros_like(state.distance), xp.zeros_like(center)
        cooling: Any = Cooling(
            zero, zero, zero, means, spread, zeros, zeros,
            density.backend.asarray(np.zeros(self.history_shape), center),
        )  # fmt: skip
        return replace(
            state, adapt_state=cooling, averages=state.averages._replace(pressure=None), window=None
        )

    def step(self, density: Density, state: Any, clock: Clock, noise: Noise) -> Any:
        xp, region, cooling = density.backend.xp, state.region, state.adapt_state
        number = xp.astype((clock.done - clock.num_warmup) % clock.thinning, region.center.dtype)
        position = _flown(xp, cooling, state.position, number, clock.thinning, noise)
        at, terms = self._descended(density, state, position, number, clock.thinning, noise)

        offset = region.offset(at.position)
        distance = norm(xp, offset)
        outside = distance > region.radius
        shrink = xp.where(outside, region.radius / distance, 1.0)
        offset = offset * xp.where(cooling.spread > 0, shrink, 1.0)
        potential = xp.sum(terms)
        return replace(
            state,
            potential_energy=potential,
            energy=potential,
            num_gradients=state.num_gradients + STEPS,
            num_reflections=state.num_reflections + xp.astype(outside, xp.int32),
            distance=shrink * distance / region.radius,
            point=state.point._replace(offset=offset, terms=terms),
            adapt_state=cooling._replace(first=at.first, second=at.second),
            clock=clock._replace(done=clock.done + 1, remaining=clock.remaining - 1),
        )

    def _descended(
        self, density: Density, state: Any, position: Array, number: Array, length: Any, noise: Any
    ) -> tuple[Adam, Array]:
        """After a transition's steps. Also the potential on its last batch."""
        xp, cooling = density.backend.xp, state.adapt_state

        def descend(step: Any, carried: tuple[Adam, Array]) -> tuple[Adam, Array]:
            at, count = carried[0], number * STEPS + step + 1
            terms, gradient = density.estimate(at.position, density.batch(noise.batch_key(step)))
            done = count / (length * STEPS)
            rate = cooling.step_size * xp.clip(done / WARMUP_SHARE, max=1) * (1 - done)
            rate = rate * xp.sqrt(1 - SQUARES_DECAY**count) / (1 - 0.9**count)
            assert self.adam is not None
            return self.adam(at, gradient, rate, state.metric.factor, SQUARES_DECAY), terms

        start = Adam(position, cooling.first, cooling.second)
        return density.backend.repeat(STEPS, descend, (start, state.point.terms))

    def progress(self, step_size: float, averages: Any) -> dict[str, str]:
        return {"cycles": f"{int(averages.count)}"}


def _flown(
    xp: Any, cooling: Cooling, position: Array, number: Array, length: Any, noise: Noise
) -> Array:
    """The flight with which the transition of this ``number`` in its cycle begins."""
    fading = xp.clip(1 - number / (_HOT_SHARE * length), min=0) * 2 / (_HOT_SHARE * length)
    to_the_wall = xp.clip(1 - cooling.beta**2 / 2, min=0)
    kept = xp.where(number > 0, xp.exp(-_HEAT * cooling.heat * fading), to_the_wall)
    fresh = xp.sqrt(1 - kept**2) * cooling.spread * noise.normal(xp.astype(number, xp.int32))
    flown = cooling.mean + kept * (position - cooling.mean) + fresh
    return xp.where(cooling.spread > 0, flown, position)
