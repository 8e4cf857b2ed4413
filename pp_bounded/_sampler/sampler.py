"""The sampler: a first state from a placement, and one step from a state."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from . import boundary, correction, integrator, low_rank, wall, warmup
from .adaptation import MIN_WINDOW, eased
from .backend import Density, Noise
from .correction import Point
from .low_rank import LowRank
from .metric import block_mask
from .options import ADAPTIVE, Options
from .region import Placement, Region
from .scale import Array, Namespace, norm
from .state import MEANS, Averages, ChainState, Clock
from .transition import Dynamics, Info, Pace, Transition, repeated
from .warmup import AdaptState, Outcome

State = TypeVar("State", bound=ChainState)


class Adapted(NamedTuple):
    """The parts of a state that the warm-up changes."""

    adapt_state: AdaptState
    metric: Any
    window: Any


@dataclass(frozen=True)
class Sampler:
    """How a chain moves and adapts. Where it does so is a ``Placement``'s to say.

    Attributes:
        wall: A boundary's name, ``ADAPTIVE``, or None.
        correction: ``"full"``, ``"batch"`` or ``"none"``.
        num_steps: For each Metropolis test, or None if the warm-up chooses them.
        target_acceptance: None if the step is not adapted.
        own_target: Whether the user gave it.
        blocks: The sites in each dense block of the metric, if it has blocks.
    """

    wall: str | None
    correction: str
    num_steps: int | None
    target_acceptance: float | None
    own_target: bool
    adapts_metric: bool
    blocks: tuple[Any, ...] = ()

    @classmethod
    def of(cls, options: Options) -> "Sampler":
        given = options.dense_mass if isinstance(options.dense_mass, list | tuple) else ()
        return cls(
            options.wall,
            "full" if options.correction == "auto" else options.correction,
            options.fixed_steps,
            options.target_acceptance if options.adapts_step else None,
            options.target_accept_prob is not None,
            options.adapts_metric,
            tuple(block if isinstance(block, str) else tuple(block) for block in given),
        )

    @property
    def bounded(self) -> bool:
        """Whether there is a wall that may cut the posterior."""
        return self.wall not in (None, ADAPTIVE)

    def target(self, xp: Namespace, dynamics: Dynamics, pace: Pace, *, together: bool) -> Array:
        """The acceptance to aim for, or None if the step is not adapted."""
        if self.target_acceptance is None or self.own_target or not dynamics.halved:
            return self.target_acceptance
        # A halved step costs four whole ones or more, and chains that walk together wait for it.
        target = 0.93 if together else self.target_acceptance
        return eased(xp, target, pace.step_size, pace.frequency)

    def progress(self, step_size: float, averages: Averages) -> dict[str, str]:
        """What a progress bar shows, from values on the host."""
        shown = {"step size": f"{step_size:.2e}", "acc. prob": f"{averages.mean('acceptance'):.2f}"}
        return shown | ({"wall": f"{averages.mean('contact'):.0%}"} if self.bounded else {})

    def dynamics(self, density: Density, placement: Placement) -> Dynamics:
        subsampled, metric = density.plate is not None, placement.metric
        fitted = self.target_acceptance is not None and self.num_steps is None and not subsampled
        isotropic = metric is None or metric.factor.ndim == placement.region.shape.factor.ndim == 0
        return Dynamics(
            boundary.choose(
                self.wall, isotropic=isotropic and not self.adapts_metric, fitted=fitted
            ),
            correction.choose(self.correction, subsampled=subsampled),
            self.num_steps,
            fitted,
            halved=fitted and not self.bounded,
        )

    def init(self, density: Density, placement: Placement, clock: Clock, key: Any) -> ChainState:
        """The first state. ``key`` chooses its batch, if the model is subsampled."""
        xp, region, offset = density.backend.xp, placement.region, placement.offset
        metric = region.shape if placement.metric is None else placement.metric
        distance, radius = norm(xp, offset), region.radius
        if self.wall == ADAPTIVE:
            radius = wall.first_radius(xp, radius, distance, clock.num_warmup)
            region = region._replace(radius=xp.full_like(radius, xp.inf))
        dynamics = self.dynamics(density, placement)
        point = dynamics.correction.settle(density, region, offset, key)
        zero = xp.zeros_like(offset[0])
        none, potential = xp.astype(zero, xp.int32), xp.sum(point.terms) * density.temperature
        pressure = xp.zeros_like(offset) if self.bounded else None
        return ChainState(
            potential_energy=potential,
            energy=potential,
            accept_prob=zero,
            diverging=zero > 0,
            num_gradients=none,
            num_reflections=none,
            distance=distance / radius,
            point=point,
            region=region,
            adaptive_radius=radius if self.wall == ADAPTIVE else None,
            fit=placement.fit,
            metric=metric,
            adapt_state=warmup.begin(xp, region, metric, placement.step_size, self.num_steps),
            window=warmup.begin_window(xp, region, metric) if self.adapts_metric else None,
            averages=Averages(none, xp.stack([zero] * len(MEANS)), pressure),
            clock=clock,
            data_changed=zero > 0,
            dynamics=dynamics,
            adapts=self.target_acceptance is not None or not self.num_steps or self.adapts_metric,
        )

    def step(self, density: Density, state: State, clock: Clock, noise: Noise) -> State:
        """Advance one chain.

        The clock comes apart from the state so that, under ``vmap``, branches on it stay branches.
        """
        backend, xp = density.backend, density.backend.xp
        dynamics, region, metric, start = state.dynamics, state.region, state.metric, state.point
        warming, radius = clock.done < clock.num_warmup, state.adaptive_radius
        if isinstance(metric, LowRank):
            metric = low_rank.skipping(backend, metric)

        def admits(offset: Array) -> Array:
            return True if radius is None else ~warming | (norm(xp, offset) <= radius)

        def trajectory(noise: Noise) -> integrator.Trajectory:
            return dynamics.trajectory(xp, state.adapt_state.pace, noise.jitter)

        def move(point: Point, noise: Noise) -> tuple[Point, Info]:
            plan = trajectory(noise)
            if dynamics.fitted and state.adapts:
                plan = plan._replace(summit=xp.where(warming, xp.sum(point.terms), -xp.inf))
            return Transition(dynamics, density, region, metric, admits)(plan, point, noise)

        if dynamics.fitted:
            point, info = repeated(backend, move, start, noise, state.adapt_state.repeats)
        else:
            point, info = move(start, noise)
        last = clock.done + 1 == clock.num_warmup

        def learned(before: Adapted) -> Adapted:
            settled = warmup.num_settled(xp, clock.done + 1, clock.num_warmup, start.offset.dtype)
            outcome = Outcome(trajectory(noise), info, start, point, last, settled)
            return self._learned(density, state, clock, outcome, before)

        if radius is not None:
            passed = xp.where(info.verdict.accepted, norm(xp, info.end), 0)
            reached = xp.maximum(passed, norm(xp, point.offset))
            state = replace(state, adaptive_radius=wall.moved_out(xp, radius, reached, warming))
        state = _recorded(density, state, clock, point, info)
        if not state.adapts:
            return state
        adapted = backend.when(
            warming, learned, Adapted(state.adapt_state, state.metric, state.window)
        )
        if state.window is not None:
            # The last fifth of the warm-up must be long enough to find the step for the new metric.
            ready = (adapted.window.count >= MIN_WINDOW) & (clock.num_warmup >= 5 * MIN_WINDOW)
            ends = warming & warmup.ends_window(xp, clock.done + 1, clock.num_warmup)[1] & ready
            adapted = backend.when(ends, partial(self._renewed, density, region), adapted)
        return replace(state, **adapted._asdict())

    def _learned(
        self, density: Density, state: ChainState, clock: Clock, outcome: Outcome, before: Adapted
    ) -> Adapted:
        """After a transition of the warm-up."""
        backend, xp = density.backend, density.backend.xp
        (adapt_state, metric, window), region, point = before, state.region, outcome.point
        adapt_state = warmup.adapt(
            xp,
            adapt_state,
            region,
            metric,
            outcome,
            target=self.target(xp, state.dynamics, adapt_state.pace, together=False),
            fitted=state.dynamics.fitted,
            reflects=self.wall == "reflect",
            draw_cost=backend.draw_cost(point.offset.shape[0], point.terms.shape[0]),
        )
        if window is not None:
            gradient = state.dynamics.correction.gradient_at(density, region, point)
            remaining = warmup.until_window_ends(xp, clock.done + 1, clock.num_warmup)
            window = warmup.observe(backend, window, region, metric, point, gradient, remaining)
            dropped, _ = warmup.ends_window(xp, clock.done + 1, clock.num_warmup)
            window = window._replace(count=xp.where(dropped, 0, window.count))
        return Adapted(adapt_state, metric, window)

    def _renewed(self, density: Density, region: Region, before: Adapted) -> Adapted:
        """At a window's end: its metric, and new searches and a new window under that."""
        backend, xp, (adapt_state, metric, window) = density.backend, density.backend.xp, before
        blocks = block_mask(self.blocks, density.slices)
        blocks = None if blocks is None else backend.asarray(blocks, region.center)
        metric = warmup.next_metric(xp, window, region, metric, blocks, bounded=self.bounded)
        adapts_step = self.target_acceptance is not None
        adapt_state = warmup.restart(
            xp, adapt_state, region, before.metric, metric, adapts_step=adapts_step
        )
        return Adapted(adapt_state, metric, window._replace(count=0 * window.count))


def _recorded(density: Density, state: State, clock: Clock, point: Point, info: Info) -> State:
    """The state at ``point``, with the transition that led there in its statistics."""
    xp, shape = density.backend.xp, state.region.shape
    squared_distance = xp.sum(point.offset**2)
    distance = xp.clip(xp.sqrt(squared_distance) / state.radius, max=1)
    values = {
        "acceptance": info.verdict.probability,
        "diverging": info.verdict.diverging,
        "contact": info.contacts > 0,
        "near_wall": distance > wall.NEAR,
        "squared_distance": squared_distance,
        "squared_jump": xp.sum((point.offset - state.point.offset) ** 2),
    }
    restart = clock.stale | (clock.done == clock.num_warmup)
    count = xp.where(restart, 1, state.averages.count + 1)
    spread = shape.times(point.offset) / state.fit.sigma if shape.dense else point.offset

    # MCMC keeps the last draw of each group of `thinning`, counted from the end of the run.
    carried = ~clock.stale & (clock.remaining % clock.thinning != 0)
    contacts = xp.astype(xp.clip(info.contacts, max=1e6), xp.int32)
    potential = xp.sum(point.terms) * density.temperature
    return replace(
        state,
        potential_energy=potential,
        energy=potential + info.kinetic_energy * density.temperature,
        accept_prob=info.verdict.probability,
        diverging=(carried & state.diverging) | info.verdict.diverging,
        num_gradients=carried * state.num_gradients + info.num_gradients,
        num_reflections=carried * state.num_reflections + contacts,
        distance=distance,
        point=point,
        averages=state.averages.add(xp, count, values, spread),
        clock=clock._replace(
            done=clock.done + 1, remaining=clock.remaining - 1, stale=xp.zeros_like(clock.stale)
        ),
    )
