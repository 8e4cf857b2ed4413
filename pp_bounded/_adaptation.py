"""Warm-up rules for the step size, the trajectory length and the metric."""

import math
from typing import NamedTuple

from pp_bounded._scale import Array, Namespace, Scale, stretch

MAX_STEPS = 256
"""The most steps that ``num_steps="auto"`` takes per Metropolis test."""

WINDOW_ENDS = (1, 2, 4, 8, 16)
"""When the metric's windows end, in twentieths of the warm-up. The first one's draws are dropped,
and after the last only the step size and the trajectory length adapt."""

MIN_WINDOW = 10
"""A window with fewer draws runs on into the next."""

# (Δx/t)² is about 0.74 in free flight and falls as trajectories turn back. On a Gaussian it has
# this value near t = 2σ, where successive draws are uncorrelated. A test for a U-turn would not
# do: it is met again in every later oscillation.
_SQUARED_SPEED = 0.55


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


def adapt_duration(
    xp: Namespace,
    search: Search,
    velocity: Array,
    direction: Array,
    telling: Array,
    count: Array,
    step_size: Array,
) -> Search:
    """Lengthen trajectories while they still lead away from their start.

    ``velocity`` is Δx/t in the metric's coordinates, and ``direction`` the slowest known.
    """
    along = xp.sum(velocity * direction) / xp.linalg.vector_norm(direction)
    # One direction is a noisy witness. In many dimensions their mean is not, and is a lower limit.
    size = velocity.shape[0]
    push = 3 * size / (size + 100) * xp.clip(xp.mean(velocity**2) - _SQUARED_SPEED, min=0, max=0.5)
    signal = xp.where(telling, xp.clip(along**2, max=4) - _SQUARED_SPEED + push, 0)
    value = search.value + signal / xp.sqrt(count + 4)
    shortest = xp.log(step_size)
    value = xp.minimum(xp.maximum(value, shortest), shortest + math.log(MAX_STEPS))
    return _moved(search, value, search.memory, count)


def adapt_direction(xp: Namespace, direction: Array, move: Array, count: Array) -> Array:
    """A power iteration towards the longest moves (Weng et al., 2003), which are the slowest.

    Judged over all directions at once, trajectories would stop where the many fast ones turn.
    """
    length = xp.linalg.vector_norm(direction)
    share = 2 / (count + 10)
    new = (1 - share) * direction + share * move * xp.sum(move * direction) / length
    return xp.where(xp.linalg.vector_norm(new) > 0, new, direction)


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
        known = (draws > 0) & (slopes > 0) & xp.isfinite(draws + slopes)
        ratio = xp.where(known, draws, 1) / xp.where(known, slopes, 1)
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

    # Σ = G^−½ (G^½ X G^½)^½ G^−½, the geometric mean of X and G⁻¹.
    values, axes = xp.linalg.eigh(slopes)
    root, inverse_root = (axes * xp.sqrt(values)) @ axes.T, (axes / xp.sqrt(values)) @ axes.T
    values, axes = xp.linalg.eigh(root @ draws @ root)
    covariance = inverse_root @ (axes * xp.sqrt(xp.abs(values))) @ axes.T @ inverse_root
    values, axes = xp.linalg.eigh(covariance)
    return stretch(xp, metric, axes, xp.sqrt(xp.clip(values, min=1e-6)))
