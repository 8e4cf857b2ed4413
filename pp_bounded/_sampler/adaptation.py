"""Warm-up rules for the step size, the trajectory length and the metric."""

import math
from typing import NamedTuple

from .scale import Array, Namespace, Scale, dot, eigh, norm
from .transition import MAX_STEPS

WINDOW_ENDS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 17, 32)
"""When the metric's windows end, in fortieths of the warm-up. The first one's draws are dropped,
and after the last only the step size and the trajectory length adapt."""

MAX_REPEATS, MAX_STEPS_PER_DRAW = 16, 128

MIN_WINDOW = 10
"""A window with fewer draws runs on into the next."""


class Search(NamedTuple):
    """A stochastic search for a logarithm, with the running average that is its answer."""

    value: Array
    average: Array
    memory: Array
    origin: Array


def begin_search(xp: Namespace, start: Array) -> Search:
    value = xp.log(start)
    return Search(value, value, xp.zeros_like(value), value)


def _moved(search: Search, value: Array, memory: Array, count: Array) -> Search:
    share = count**-0.75
    return Search(value, search.average + share * (value - search.average), memory, search.origin)


def adapt_step(
    xp: Namespace, search: Search, shortfall: Array, count: Array, longest: Array
) -> Search:
    """Dual averaging (Hoffman and Gelman, 2014) on target minus actual acceptance, with a cap.

    The gain is half of theirs: one Metropolis test is noisier than a NUTS tree's mean acceptance.
    """
    gain = 10 * xp.sqrt(count)
    error = search.memory + (shortfall - search.memory) / (count + 10)
    # Holding the error at the cap, and not only the step, lets the search leave it at once.
    error = xp.maximum(error, (search.origin + math.log(2) - xp.log(longest)) / gain)
    lowest = math.log(xp.finfo(error.dtype).smallest_normal) / 2
    value = xp.clip(search.origin + math.log(2) - gain * error, min=lowest, max=-lowest)
    return _moved(search, value, error, count)


def eased(xp: Namespace, target: float, step_size: Array, frequency: Array) -> Array:
    """The ``target`` acceptance, or less at a step far shorter than the spring and the metric.

    What still fails there is a jump of the density, which no step would mend.
    """
    return target * xp.clip(10 * step_size * xp.clip(xp.asarray(frequency), min=1), max=1)


class Slowest(NamedTuple):
    """The direction in which the draws spread most, in the metric's coordinates, and their mean."""

    direction: Array
    mean: Array


def wanted_response(xp: Namespace, ease: Array) -> Array:
    """The response to aim for, if the step is the share ``ease`` of the longest that may be taken.

    A response is the share of its first velocity that shows in a trajectory's Δx/t, against a free
    flight's. It falls from one as trajectories turn back; a test for a U-turn would be met again in
    every later oscillation. At 0.64 a Gaussian's successive draws are uncorrelated. A target that
    needs short steps is far from Gaussian, and gains from trajectories half as long again.
    """
    return xp.clip(1.2 * ease - 0.08, min=0.28, max=0.64)


def response_signal(
    xp: Namespace, launch: Array, speed: Array, origin: Array, direction: Array, wanted: Array
) -> Array:
    """On average, the response less the one that is ``wanted``.

    ``launch`` is the first velocity. ``speed`` is Δx, and ``origin`` the start's distance from the
    mean, over what a free flight covers at unit speed. Judged over all directions at once,
    trajectories would stop where the many fast ones turn.
    """
    unit = direction / norm(xp, direction)
    first = dot(xp, launch, unit)
    # The origin is independent of the launch, and at the right length cancels most of the noise.
    along = dot(xp, speed, unit) + xp.clip(dot(xp, origin, unit), min=-3, max=3)
    # In many dimensions the mean over them has no noise at all, and is a lower limit.
    size = launch.shape[0]
    bulk = dot(xp, speed, launch) / dot(xp, launch, launch)
    push = 3 * size / (size + 300) * xp.clip(bulk - wanted, min=0, max=0.5)
    return xp.clip((along - wanted * first) * first, min=-4, max=4) + push


def adapt_duration(
    xp: Namespace, search: Search, signal: Array, count: Array, shortest: Array, step_size: Array
) -> Search:
    value = search.value + 0.5 * signal / xp.sqrt(count + 4)
    value = xp.minimum(xp.maximum(value, xp.log(shortest)), xp.log(MAX_STEPS * step_size))
    return _moved(search, value, search.memory, count)


def adapt_direction(xp: Namespace, direction: Array, deviation: Array, count: Array) -> Array:
    """A step of the power iteration on the draws' covariance (Weng et al., 2003)."""
    share = 3 / (count + 10)
    pull = deviation * dot(xp, deviation, direction) / norm(xp, direction)
    new = (1 - share) * direction + share * pull
    length = norm(xp, new)
    return xp.where((length > 0) & xp.isfinite(length), new, direction)


class Spring(NamedTuple):
    """Running sums of ‖Δg‖² and Δx·Δg over moves. Their ratio is the mean curvature, ω²."""

    pull: Array
    bend: Array
    frequency: Array

    def add(self, xp: Namespace, move: Array, change: Array, count: Array) -> "Spring":
        kept = 1 - 3 / (count + 2)
        pull = kept * self.pull + dot(xp, change, change)
        bend = kept * self.bend + xp.abs(dot(xp, move, change))
        moved = xp.any(move != 0) & xp.isfinite(pull + bend)
        frequency = xp.sqrt(pull / xp.where(bend > 0, bend, 1))
        new = (pull, bend, frequency)
        return Spring(*(xp.where(moved, a, b) for a, b in zip(new, self, strict=True)))


class WallForce(NamedTuple):
    """Running sums of g·n and x·n at the wall, whose normal is n.

    Their ratio is ω² for the spring about the centre that pushes as hard there as the target does.
    ``share`` is that over the ``Spring``'s ω². A skewed target has much less than one.
    """

    force: Array
    reach: Array
    share: Array

    def add(
        self, xp: Namespace, force: Array, reach: Array, met: Array, frequency: Array, count: Array
    ) -> "WallForce":
        kept, met = 1 - 3 / (count + 2), met & xp.isfinite(force)
        force = kept * self.force + xp.where(met, force, 0)
        reach = kept * self.reach + xp.where(met, reach, 0)
        spring = reach * frequency**2
        share = xp.clip(force, min=0) / xp.where(spring > 0, spring, 1)
        return WallForce(force, reach, xp.where(spring > 0, share, self.share))


class Memory(NamedTuple):
    """Running moments of a few quantities, and of their squared change in one transition."""

    moments: "Moments"
    jumps: Array

    def add(self, before: Array, after: Array, count: Array) -> "Memory":
        jumps = (count > 1) * self.jumps + (after - before) ** 2
        return Memory(self.moments.add(after, count), jumps)

    def repeats(self, xp: Namespace, num_steps: Array, draw_cost: float) -> Array:
        """The number of transitions for each draw that gives most effective draws for its cost.

        After r of them a correlation ρ is ρʳ, and a draw is worth (1 − ρʳ)/(1 + ρʳ).
        """
        squares = self.moments.squares
        renewed = xp.where(squares > 0, self.jumps / xp.where(squares > 0, 2 * squares, 1), 1)
        correlation = xp.clip(1 - xp.min(renewed), min=0, max=0.999)
        counts = xp.arange(
            1, MAX_REPEATS + 1, dtype=squares.dtype, device=getattr(squares, "device", None)
        )
        left, steps = correlation**counts, counts * num_steps
        gain = (1 - left) / (1 + left) / (draw_cost + steps)
        best = xp.argmax(xp.where(steps <= MAX_STEPS_PER_DRAW, gain, 0))
        return xp.astype(best, squares.dtype) + 1


class Moments(NamedTuple):
    """Welford's running mean and sum of squares (or of outer products)."""

    mean: Array
    squares: Array

    def add(self, value: Array, count: Array) -> "Moments":
        """Take in the ``count``-th value. A count of one forgets the earlier ones."""
        change = value - self.mean
        product = change[:, None] * change if self.squares.ndim == 2 else change**2
        squares = (count > 1) * self.squares + (count - 1) / count * product
        return Moments(self.mean + change / count, squares)


def adapt_metric(
    xp: Namespace, metric: Scale, draws: Array, slopes: Array, count: Array, blocks: Array | None
) -> Scale:
    """The metric Σ with Σ·Cov(gradient)·Σ = Cov(draws), from a window's sums of squares.

    On a Gaussian that is the covariance, even from a chain that has seen only a corner of it or is
    held in by a wall. The sums are in the old metric's coordinates, so where they say nothing the
    old metric stays. ``blocks`` is one where a dense metric may be non-zero.
    """
    trust = count / (count + 2)
    if not metric.dense:
        known = (draws > 0) & xp.isfinite(draws + slopes)
        # On an even slope, such as one side of a Laplace density, the width is at least the draws'.
        even = xp.clip(draws / count, min=1) ** 2
        ratio = xp.where(slopes > 0, draws / xp.where(slopes > 0, slopes, 1), even)
        ratio = xp.where(known, ratio, 1)
        return Scale(metric.factor * xp.clip(ratio, min=1e-12, max=1e12) ** (trust / 4))

    size = draws.shape[0]
    identity = xp.eye(size, dtype=draws.dtype, device=getattr(draws, "device", None))
    moved, pulled = xp.linalg.diagonal(draws), xp.linalg.diagonal(slopes)
    known = xp.all((moved > 0) & (pulled > 0) & xp.isfinite(moved + pulled))
    # First the widths, then the correlations: each problem is well conditioned alone.
    widths = adapt_metric(xp, Scale(xp.ones_like(moved)), moved, pulled, count, None).factor
    metric = Scale(metric.factor * widths, metric.inverse / widths[:, None])
    mask = 1 if blocks is None else blocks
    draws = xp.where(known, draws * mask / widths[:, None] / widths, identity)
    slopes = xp.where(known, slopes * mask * widths[:, None] * widths, identity)
    level = xp.sqrt(xp.linalg.trace(draws)) * xp.sqrt(xp.linalg.trace(slopes)) / size
    ridge = identity * size / (count + size)
    draws, slopes = draws / level + ridge, slopes / level + ridge

    # With G = LLᵀ and LᵀXL = VΛVᵀ, the geometric mean of X and G⁻¹ has the root L⁻ᵀVΛ^¼.
    values, frame = eigh(xp, slopes)
    root, inverse_root = frame * xp.sqrt(values), frame / xp.sqrt(values)
    values, axes = eigh(xp, root.T @ draws @ root)
    lengths = xp.clip(values, min=1e-12) ** 0.25
    change, inverse = inverse_root @ axes * lengths, root @ axes / lengths
    if blocks is not None:
        # Turned back, so that each coordinate still belongs to its block in the next window.
        change, inverse = change @ (frame @ axes).T, inverse @ (frame @ axes).T
    return Scale(metric.factor @ change, inverse.T @ metric.inverse)
