"""The warm-up's state, and how one transition's outcome changes it."""

from typing import NamedTuple

from pp_bounded import _adaptation
from pp_bounded._adaptation import Moments, Search
from pp_bounded._options import Options
from pp_bounded._region import Region, confine, longest_step
from pp_bounded._scale import Array, Namespace, Scale

_HANDOVER = 20


class Pace(NamedTuple):
    """The step size and trajectory length in use, and the searches for them.

    If the length is adapted, ``slowest`` holds the direction along which it is judged, and the
    next such direction, which is being learnt.
    """

    step_size: Array
    duration: Array
    longest_step: Array
    step_search: Search
    duration_search: Search
    slowest: Array | None
    count: Array


class Window(NamedTuple):
    """Moments of the draws and gradients since the metric last changed, in its coordinates."""

    draws: Moments
    slopes: Moments
    count: Array


def begin_pace(
    xp: Namespace, step_size: Array, duration: Array, longest: Array, slowest: Array | None
) -> Pace:
    step_search = _adaptation.begin_search(xp, step_size)
    duration_search = _adaptation.begin_search(xp, duration)
    return Pace(step_size, duration, longest, step_search, duration_search, slowest, 0 * step_size)


def first_pace(xp: Namespace, options: Options, region: Region, metric: Scale) -> Pace:
    longest = longest_step(xp, region, metric)
    if options.step_size is not None:
        step_size = xp.full_like(longest, options.step_size)
    else:
        # The step that a Gaussian accepts from its mode, where every chain starts.
        step_size = xp.clip(longest, max=region.center.shape[0] ** -0.25)
    # Without a warm-up to find better: the length that suits a Gaussian of the metric's width.
    duration = xp.minimum(xp.clip(longest, max=2), 4 * step_size)
    slowest = None if options.fixed_steps else xp.stack([xp.full_like(region.center, 1e-6)] * 2)
    return begin_pace(xp, step_size, duration, longest, slowest)


def begin_window(xp: Namespace, region: Region, metric: Scale) -> Window:
    moments = Moments(xp.zeros_like(region.center), xp.zeros_like(metric.factor))
    return Window(moments, moments, xp.zeros_like(region.radius))


def steps_for(xp: Namespace, pace: Pace, uniform: Array) -> Array:
    """The trajectory length in steps, rounded at random so that it cannot resonate."""
    return xp.clip(
        xp.floor(pace.duration / pace.step_size + uniform), min=1, max=_adaptation.MAX_STEPS
    )


def adapt_pace(
    xp: Namespace,
    options: Options,
    pace: Pace,
    probability: Array,
    move: Array,
    time: Array,
    last: Array,
) -> Pace:
    """Learn from one transition. After the ``last`` one, the searches' averages are used.

    ``move`` is the proposed Δx in the metric's coordinates, and ``time`` how long it took.
    """

    def answer(search: Search) -> Array:
        return xp.exp(xp.where(last, search.average, search.value))

    pace = pace._replace(count=pace.count + 1)
    if options.adapts_step:
        shortfall = options.target_acceptance - probability
        search = _adaptation.adapt_step(
            xp, pace.step_search, shortfall, pace.count, pace.longest_step
        )
        pace = pace._replace(step_search=search, step_size=answer(search))
    if pace.slowest is not None:
        move = xp.where(probability > 0, move, 0)
        judging, learning = pace.slowest[0, :], pace.slowest[1, :]
        # Successive moves are correlated, so in many dimensions a direction learnt from the
        # latest ones would make the next look long. It is handed over now and then instead.
        learning = _adaptation.adapt_direction(xp, learning, move, pace.count)
        phase = pace.count % _HANDOVER
        slowest = xp.stack([xp.where(phase == 0, learning, judging), learning])
        telling = (probability > 0) & ((phase == 0) | (phase > 3) | (pace.count < _HANDOVER))
        typical_step = xp.exp(pace.step_search.average)
        search = _adaptation.adapt_duration(
            xp, pace.duration_search, move / time, judging, telling, pace.count, typical_step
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
    first, *later = (done == num_warmup * end // 20 for end in _adaptation.WINDOW_ENDS)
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
    metric = _adaptation.adapt_metric(
        xp, metric, window.draws.squares, window.slopes.squares, window.count, blocks
    )
    if options.bounded:
        metric = confine(xp, region, metric)
    step_size = xp.exp(pace.step_search.average) if options.adapts_step else pace.step_size
    duration = xp.exp(pace.duration_search.average)
    longest = longest_step(xp, region, metric)
    return metric, begin_pace(xp, step_size, duration, longest, pace.slowest)
