"""The warm-up's state, and how one transition's outcome changes it."""

from typing import Any, NamedTuple

from . import adaptation, energy, low_rank
from .adaptation import Memory, Moments, Search, Slowest, Spring, WallForce
from .backend import Backend
from .correction import Point
from .harmonic import WIDEST_TURN
from .integrator import Trajectory
from .low_rank import LowRank, Rows
from .region import Region, confine, longest_step
from .scale import Array, Namespace, Scale, dot, norm
from .transition import Info, Pace


class AdaptState(NamedTuple):
    """The step size and trajectory length in use, and the searches for them.

    Fitted steps divide a trajectory evenly, and ``step_size`` is the longest that they may be.
    ``slowest`` is there if the length is adapted. After the warm-up, a draw is made of ``repeats``
    transitions, a number that comes from the ``memory`` of the slowest direction, the potential
    and a few coordinates.
    """

    step_size: Array
    duration: Array
    longest_step: Array
    step_search: Search
    duration_search: Search
    slowest: Slowest | None
    spring: Spring
    wall: WallForce
    memory: Memory
    repeats: Array
    count: Array

    @property
    def pace(self) -> Pace:
        return Pace(self.step_size, self.duration, self.spring.frequency, self.wall.share)


class Window(NamedTuple):
    """Moments of the draws and gradients since the metric last changed, in its coordinates."""

    draws: Moments
    slopes: Moments
    count: Array
    rows: Rows | None


def _some(vector: Array) -> Array:
    return vector[:: -(-vector.shape[0] // 8)]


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
    blank = xp.concat([xp.stack([zero, zero]), xp.zeros_like(_some(region.center))])
    searches, memory = (step_search, duration_search), Memory(Moments(blank, blank), blank)
    return AdaptState(
        step_size, duration, longest, *searches, slowest, *forces, memory, zero + 1, zero
    )


def begin_window(xp: Namespace, region: Region, metric: Scale) -> Window:
    moments = Moments(xp.zeros_like(region.center), xp.zeros_like(metric.factor))
    rows = low_rank.no_rows(xp, region.center) if isinstance(metric, LowRank) else None
    return Window(moments, moments, xp.zeros_like(region.radius), rows)


class Outcome(NamedTuple):
    """A transition from ``start`` to ``point``.

    ``last`` marks the warm-up's last. ``settled`` counts those since the metric's last window.
    """

    trajectory: Trajectory
    info: Info
    start: Point
    point: Point
    last: Array
    settled: Array


def adapt(
    xp: Namespace,
    state: AdaptState,
    region: Region,
    metric: Scale,
    outcome: Outcome,
    *,
    target: Array,
    fitted: bool,
    reflects: bool,
    draw_cost: float,
) -> AdaptState:
    """Learn from one transition. After the last one, the searches' averages are used.

    ``target`` is the acceptance to aim for, or None if the step is not adapted. ``draw_cost`` is
    what the host spends on each draw, in steps.
    """
    taken, info, start, point, last, settled = outcome
    count, probability, longest = state.count + 1, info.verdict.probability, state.longest_step
    state = state._replace(count=count)

    def answer(search: Search) -> Array:
        return xp.exp(xp.where(last, search.average, search.value))

    def whitened(offset: Array) -> Array:
        return metric.solve(region.shape.times(offset))

    def watched(at: Point, slowest: Array) -> Array:
        offset = whitened(at.offset)
        return xp.concat([xp.stack([dot(xp, offset, slowest), xp.sum(at.terms)]), _some(offset)])

    move = xp.where(probability > 0, whitened(info.end - start.offset), 0)
    if fitted:
        change = metric.transpose_times(point.gradient - start.gradient)
        spring = state.spring.add(
            xp, xp.where(info.moved & (info.halved == 0), move, 0), change, count
        )
        state = state._replace(spring=spring)
        longest = xp.minimum(longest, WIDEST_TURN / spring.frequency)
    if fitted and reflects:
        normal = metric.transpose_times(region.shape.transpose_solve(point.offset))
        force = dot(xp, metric.transpose_times(point.gradient), normal)
        reach, met = dot(xp, point.offset, point.offset), info.contacts > 0
        state = state._replace(wall=state.wall.add(xp, force, reach, met, spring.frequency, count))
    if target is not None:
        # A step that had to be halved was too long, even if the trajectory was then accepted.
        shortfall = target - probability * (1 - info.halved / taken.num_steps)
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
    if fitted and state.slowest is not None:
        unit = state.slowest.direction / norm(xp, state.slowest.direction)
        memory = state.memory.add(
            watched(start, unit), watched(point, unit), xp.clip(settled, min=1)
        )
        repeats = memory.repeats(xp, xp.ceil(state.duration / state.step_size), draw_cost)
        known = last & (settled >= adaptation.MIN_WINDOW)
        state = state._replace(memory=memory, repeats=xp.where(known, repeats, 1))
    return state


def observe(
    backend: Backend,
    window: Window,
    region: Region,
    metric: Scale,
    point: Point,
    gradient: Array,
    remaining: Array,
) -> Window:
    """Take in a draw, after which the window has ``remaining`` more."""
    xp, count, rows = backend.xp, window.count + 1, window.rows
    draw = region.shape.times(point.offset)
    if rows is not None:
        share = xp.clip(rows.draws.shape[0] / (count + remaining), max=1)
        row = xp.astype(window.count * share, xp.int32)
        rows = Rows(backend.put(rows.draws, row, draw), backend.put(rows.gradients, row, gradient))
    return Window(
        window.draws.add(metric.solve(draw), count),
        window.slopes.add(metric.transpose_times(gradient), count),
        count,
        rows,
    )


def num_settled(xp: Namespace, done: Array, num_warmup: Array, dtype: Any) -> Array:
    return xp.astype(done - num_warmup * adaptation.WINDOW_ENDS[-1] // 40, dtype)


def until_window_ends(xp: Namespace, done: Array, num_warmup: Array) -> Array:
    """The transitions still to come in the window that is open after ``done`` of them."""
    left = num_warmup - done
    for end in reversed(adaptation.WINDOW_ENDS):
        ahead = num_warmup * end // 40 - done
        left = xp.where(ahead >= 0, ahead, left)
    return left


def ends_window(xp: Namespace, done: Array, num_warmup: Array) -> tuple[Array, Array]:
    """Whether, after ``done`` transitions, the first window ends, and whether a later one does."""
    first, *later = (done == num_warmup * end // 40 for end in adaptation.WINDOW_ENDS)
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
    squares = window.draws.squares, window.slopes.squares
    new: Any = adaptation.adapt_metric(xp, metric, *squares, window.count, blocks)
    if isinstance(metric, LowRank) and window.rows is not None:
        filled = xp.clip(xp.astype(window.count, xp.int32), max=window.rows.draws.shape[0])
        new = low_rank.estimate(xp, new.factor, window.rows, filled)
    return confine(xp, region, new) if bounded else new


def restart(
    xp: Namespace,
    state: AdaptState,
    region: Region,
    old: Scale,
    metric: Scale,
    *,
    adapts_step: bool,
) -> AdaptState:
    """Begin the searches again, under a new metric."""
    step_size = xp.exp(state.step_search.average) if adapts_step else state.step_size
    duration = xp.exp(state.duration_search.average)
    if (slowest := state.slowest) is not None:
        direction = metric.solve(old.times(slowest.direction))
        state = state._replace(slowest=slowest._replace(direction=direction))
    return state._replace(
        step_size=step_size,
        duration=duration,
        longest_step=longest_step(xp, region, metric),
        step_search=adaptation.begin_search(xp, step_size),
        duration_search=adaptation.begin_search(xp, duration),
        count=xp.zeros_like(state.count),
    )
