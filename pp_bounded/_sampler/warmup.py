"""The warm-up's state, and how one transition's outcome changes it."""

from typing import NamedTuple

from pp_bounded._placement.region import Region, confine, longest_step

from . import adaptation, energy
from .adaptation import Moments, Search, Slowest, Spring, WallForce
from .harmonic import WIDEST_TURN
from .options import Options
from .scale import Array, Namespace, Scale, dot
from .transition import Course, Info, Point, Rules

_JITTER = 0.25


class Pace(NamedTuple):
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


def first_pace(xp: Namespace, options: Options, region: Region, metric: Scale) -> Pace:
    longest = longest_step(xp, region, metric)
    if options.step_size is not None:
        step_size = xp.full_like(longest, options.step_size)
    else:
        # The step that a Gaussian accepts from its mode, where every chain starts.
        step_size = xp.clip(longest, max=region.center.shape[0] ** -0.25)
    # Without a warm-up to find better: the length that suits a Gaussian of the metric's width.
    duration = xp.minimum(xp.clip(longest, max=1.6), 4 * step_size)
    slowest = None
    if not options.fixed_steps:
        slowest = Slowest(xp.full_like(region.center, 1e-6), xp.zeros_like(region.center))
    step_search = adaptation.begin_search(xp, step_size)
    duration_search = adaptation.begin_search(xp, duration)
    zero = xp.zeros_like(step_size)
    forces = Spring(zero, zero, zero + 1), WallForce(zero, zero, zero + 1)
    return Pace(step_size, duration, longest, step_search, duration_search, slowest, *forces, zero)


def begin_window(xp: Namespace, region: Region, metric: Scale) -> Window:
    moments = Moments(xp.zeros_like(region.center), xp.zeros_like(metric.factor))
    return Window(moments, moments, xp.zeros_like(region.radius))


def course(xp: Namespace, options: Options, rules: Rules, pace: Pace, uniform: Array) -> Course:
    """The next trajectory. An adapted length varies at random, so that it cannot resonate."""
    most = adaptation.MAX_STEPS
    if options.fixed_steps:
        return Course(pace.step_size, options.fixed_steps)
    if not rules.fitted:
        steps = xp.floor(pace.duration / pace.step_size + uniform)
        return Course(pace.step_size, xp.clip(steps, min=1, max=most))
    time = pace.duration * (1 + _JITTER * (2 * uniform - 1))
    steps = xp.clip(xp.ceil(time / pace.step_size), min=1, max=most)
    step_size = xp.minimum(time / steps, pace.step_size)
    return Course(step_size, steps, pace.spring.frequency, pace.wall.share)


class Outcome(NamedTuple):
    """A transition from ``start`` to ``point``. ``last`` marks the warm-up's last."""

    course: Course
    info: Info
    start: Point
    point: Point
    last: Array


def adapt_pace(
    xp: Namespace,
    options: Options,
    rules: Rules,
    region: Region,
    metric: Scale,
    pace: Pace,
    outcome: Outcome,
) -> Pace:
    """Learn from one transition. After the last one, the searches' averages are used."""
    course, info, start, point, last = outcome
    count, probability, longest = pace.count + 1, info.verdict.probability, pace.longest_step
    pace = pace._replace(count=count)

    def answer(search: Search) -> Array:
        return xp.exp(xp.where(last, search.average, search.value))

    def whitened(offset: Array) -> Array:
        return metric.solve(region.shape.times(offset))

    move = xp.where(probability > 0, whitened(info.end - start.offset), 0)
    if rules.fitted:
        change = metric.transpose_times(point.gradient - start.gradient)
        spring = pace.spring.add(xp, xp.where(info.verdict.accepted, move, 0), change, count)
        pace = pace._replace(spring=spring)
        longest = xp.minimum(longest, WIDEST_TURN / spring.frequency)
    if rules.fitted and rules.boundary == "reflect":
        normal = metric.transpose_times(region.shape.transpose_solve(point.offset))
        force = dot(xp, metric.transpose_times(point.gradient), normal)
        reach, met = dot(xp, point.offset, point.offset), info.contacts > 0
        pace = pace._replace(wall=pace.wall.add(xp, force, reach, met, spring.frequency, count))
    if options.adapts_step:
        shortfall = options.target_acceptance - probability
        search = adaptation.adapt_step(xp, pace.step_search, shortfall, count, longest)
        pace = pace._replace(step_search=search, step_size=answer(search))
    if pace.slowest is not None:
        direction, mean = pace.slowest
        step, deviation = xp.exp(pace.step_search.average), whitened(start.offset - mean)
        reach = energy.reach(xp, course.step_size, course.num_steps)
        wanted = adaptation.wanted_response(xp, step / longest if rules.fitted else 0 * step)
        signal = adaptation.response_signal(
            xp, info.launch, move / reach, deviation / reach, direction, wanted
        )
        search = adaptation.adapt_duration(
            xp,
            pace.duration_search,
            xp.where((probability > 0) & xp.isfinite(signal), signal, 0),
            count,
            step / 2.5 if rules.fitted else step,
            step,
        )
        slowest = Slowest(
            adaptation.adapt_direction(xp, direction, deviation, count),
            mean + 2 / (count + 10) * (start.offset - mean),
        )
        pace = pace._replace(duration_search=search, duration=answer(search), slowest=slowest)
    return pace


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


def close_window(
    xp: Namespace,
    options: Options,
    window: Window,
    region: Region,
    metric: Scale,
    pace: Pace,
    blocks: Array | None,
) -> tuple[Scale, Pace]:
    """The new metric, and a pace whose searches begin again under it."""
    metric = adaptation.adapt_metric(
        xp, metric, window.draws.squares, window.slopes.squares, window.count, blocks
    )
    if options.bounded:
        metric = confine(xp, region, metric)
    step_size = xp.exp(pace.step_search.average) if options.adapts_step else pace.step_size
    duration = xp.exp(pace.duration_search.average)
    return metric, pace._replace(
        step_size=step_size,
        duration=duration,
        longest_step=longest_step(xp, region, metric),
        step_search=adaptation.begin_search(xp, step_size),
        duration_search=adaptation.begin_search(xp, duration),
        count=xp.zeros_like(pace.count),
    )
