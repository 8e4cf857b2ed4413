"""The warm-up's state, and how one transition's outcome changes it."""

from typing import NamedTuple

from pp_bounded._placement.region import Region, confine, longest_step

from . import adaptation, energy, harmonic
from .adaptation import Moments, Search, Slowest, Spring, WallForce
from .backend import Noise
from .correction import Point
from .harmonic import WIDEST_TURN
from .scale import Array, Namespace, Scale, dot
from .transition import Dynamics, Info, Trajectory

_JITTER = 0.25


class AdaptState(NamedTuple):
    """The step size and trajectory length in use, and the searches for them.

    Fitted steps divide a trajectory evenly, and ``step_size`` is the longest that they may be.
    ``slowest`` is there if the length is adapted.
    """

    step_size: Array
    duration: Array
    longest_step: Array
    step_search: Search
    duration_search: Search
    slowest: Slowest | None
    spring: Spring
    wall: WallForce
    count: Array


class Window(NamedTuple):
    """Moments of the draws and gradients since the metric last changed, in its coordinates."""

    draws: Moments
    slopes: Moments
    count: Array


def begin(
    xp: Namespace, region: Region, metric: Scale, step_size: Array | None, num_steps: int | None
) -> AdaptState:
    longest = longest_step(xp, region, metric)
    if step_size is not None:
        step_size = xp.zeros_like(longest) + step_size
    else:
        # The step that a Gaussian accepts from its mode, where every chain starts.
        step_size = xp.clip(longest, max=region.center.shape[0] ** -0.25)
    # Without a warm-up to find better: the length that suits a Gaussian of the metric's width.
    duration = xp.minimum(xp.clip(longest, max=1.6), 4 * step_size)
    slowest = None
    if not num_steps:
        slowest = Slowest(xp.full_like(region.center, 1e-6), xp.zeros_like(region.center))
    step_search = adaptation.begin_search(xp, step_size)
    duration_search = adaptation.begin_search(xp, duration)
    zero = xp.zeros_like(step_size)
    forces = Spring(zero, zero, zero + 1), WallForce(zero, zero, zero + 1)
    return AdaptState(
        step_size, duration, longest, step_search, duration_search, slowest, *forces, zero
    )


def begin_window(xp: Namespace, region: Region, metric: Scale) -> Window:
    moments = Moments(xp.zeros_like(region.center), xp.zeros_like(metric.factor))
    return Window(moments, moments, xp.zeros_like(region.radius))


def trajectory(
    xp: Namespace, dynamics: Dynamics, state: AdaptState, num_steps: int | None, noise: Noise
) -> Trajectory:
    """The next trajectory. An adapted length varies at random, so that it cannot resonate."""
    most, step_size = adaptation.MAX_STEPS, state.step_size
    if not dynamics.fitted:
        steps = num_steps or xp.clip(
            xp.floor(state.duration / step_size + noise.jitter), min=1, max=most
        )
        return Trajectory(step_size, steps, harmonic.leapfrog(step_size))
    time = state.duration * (1 + _JITTER * (2 * noise.jitter - 1))
    steps = xp.clip(xp.ceil(time / step_size), min=1, max=most)
    step_size = xp.minimum(time / steps, step_size)
    step = harmonic.fitted(xp, step_size, state.spring.frequency, state.wall.share)
    return Trajectory(step_size, steps, step)


class Outcome(NamedTuple):
    """A transition from ``start`` to ``point``. ``last`` marks the warm-up's last."""

    trajectory: Trajectory
    info: Info
    start: Point
    point: Point
    last: Array


def adapt(
    xp: Namespace,
    state: AdaptState,
    region: Region,
    metric: Scale,
    outcome: Outcome,
    *,
    target: float | None,
    fitted: bool,
    reflects: bool,
) -> AdaptState:
    """Learn from one transition. After the last one, the searches' averages are used.

    ``target`` is the acceptance to aim for, or None if the step is not adapted.
    """
    taken, info, start, point, last = outcome
    count, probability, longest = state.count + 1, info.verdict.probability, state.longest_step
    state = state._replace(count=count)

    def answer(search: Search) -> Array:
        return xp.exp(xp.where(last, search.average, search.value))

    def whitened(offset: Array) -> Array:
        return metric.solve(region.shape.times(offset))

    move = xp.where(probability > 0, whitened(info.end - start.offset), 0)
    if fitted:
        change = metric.transpose_times(point.gradient - start.gradient)
        spring = state.spring.add(xp, xp.where(info.moved, move, 0), change, count)
        state = state._replace(spring=spring)
        longest = xp.minimum(longest, WIDEST_TURN / spring.frequency)
    if fitted and reflects:
        normal = metric.transpose_times(region.shape.transpose_solve(point.offset))
        force = dot(xp, metric.transpose_times(point.gradient), normal)
        reach, met = dot(xp, point.offset, point.offset), info.contacts > 0
        state = state._replace(wall=state.wall.add(xp, force, reach, met, spring.frequency, count))
    if target is not None:
        shortfall = target - probability
        search = adaptation.adapt_step(xp, state.step_search, shortfall, count, longest)
        state = state._replace(step_search=search, step_size=answer(search))
    if state.slowest is not None:
        direction, mean = state.slowest
        step, deviation = xp.exp(state.step_search.average), whitened(start.offset - mean)
        reach = energy.reach(xp, taken.step_size, taken.num_steps)
        wanted = adaptation.wanted_response(xp, step / longest if fitted else 0 * step)
        signal = adaptation.response_signal(
            xp, info.launch, move / reach, deviation / reach, direction, wanted
        )
        search = adaptation.adapt_duration(
            xp,
            state.duration_search,
            xp.where((probability > 0) & xp.isfinite(signal), signal, 0),
            count,
            step / 2.5 if fitted else step,
            step,
        )
        slowest = Slowest(
            adaptation.adapt_direction(xp, direction, deviation, count),
            mean + 2 / (count + 10) * (start.offset - mean),
        )
        state = state._replace(duration_search=search, duration=answer(search), slowest=slowest)
    return state


def observe(
    window: Window, region: Region, metric: Scale, offset: Array, gradient: Array
) -> Window:
    count = window.count + 1
    return Window(
        window.draws.add(metric.solve(region.shape.times(offset)), count),
        window.slopes.add(metric.transpose_times(gradient), count),
        count,
    )


def ends_window(xp: Namespace, done: Array, num_warmup: Array) -> tuple[Array, Array]:
    """Whether, after ``done`` transitions, the first window ends, and whether a later one does."""
    first, *later = (done == num_warmup * end // 20 for end in adaptation.WINDOW_ENDS)
    return first, xp.any(xp.stack(later))


def next_metric(
    xp: Namespace,
    window: Window,
    region: Region,
    metric: Scale,
    blocks: Array | None,
    *,
    bounded: bool,
) -> Scale:
    metric = adaptation.adapt_metric(
        xp, metric, window.draws.squares, window.slopes.squares, window.count, blocks
    )
    return confine(xp, region, metric) if bounded else metric


def restart(
    xp: Namespace, state: AdaptState, region: Region, metric: Scale, *, adapts_step: bool
) -> AdaptState:
    """Begin the searches again, under a new metric."""
    step_size = xp.exp(state.step_search.average) if adapts_step else state.step_size
    duration = xp.exp(state.duration_search.average)
    return state._replace(
        step_size=step_size,
        duration=duration,
        longest_step=longest_step(xp, region, metric),
        step_search=adaptation.begin_search(xp, step_size),
        duration_search=adaptation.begin_search(xp, duration),
        count=xp.zeros_like(state.count),
    )
