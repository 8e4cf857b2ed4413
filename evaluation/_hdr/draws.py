"""Highest density regions from draws, for many quantities at once.

One kernel estimate cannot serve modes that are far apart or differ in width. So the sorted draws
are cut into basins at their significant valleys, and each basin gets its own grid and bandwidth.
The estimate only ranks the draws: the level is set so that a share `prob` of them lies inside.
"""

from typing import NamedTuple

import numpy as np
from scipy.constants import golden
from scipy.special import ndtri

from .intervals import above, covered, join, pack

_NODES = 96
_FEW_VALUES = 10
_BANDWIDTH = 1.2  # times the basin's scale and its number of draws to the power -1/9
_VALLEY = 5.5  # standard errors of a block's log width that a valley must be deep


class _Basins(NamedTuple):
    """Stretches [first, last] of the flattened sorted points, and their rows."""

    row: np.ndarray
    first: np.ndarray
    last: np.ndarray


def continuous_hdr(
    draws: np.ndarray, weights: np.ndarray, prob: float, bounds: tuple[float, float]
) -> np.ndarray:
    """A batch of intervals for draws laid out (row, draw)."""
    num_draws = 1 / np.sum(weights**2)
    # More quantiles than this add time and no accuracy.
    size = round(min(num_draws, max(1000, 50 / min(prob, 1 - prob))))
    step = max(1, 2**17 // size)  # rows whose work arrays stay in the cache
    batches = [
        _regions(_quantiles(draws[start : start + step], weights, size), num_draws, prob, bounds)
        for start in range(0, len(draws), step)
    ]
    return covered([join(batches)])


def grid_steps(draws: np.ndarray, epsilon: float) -> np.ndarray:
    """The step between each row's possible values, or 0 where it is too fine to matter.

    It is 1 for whole numbers, whatever their type, or else the spacing of a type that is coarse.
    """
    if draws.dtype.kind != "f":
        return np.ones(len(draws))
    whole = np.all(draws[:, :8] == np.rint(draws[:, :8]), axis=1)
    whole[whole] = np.all(draws[whole] == np.rint(draws[whole]), axis=1)
    low, high = draws.min(1).astype(float), draws.max(1).astype(float)
    nearest = np.maximum(low, -high).clip(0)
    spacing = np.ldexp(epsilon * (nearest > 0), np.frexp(nearest)[1] - 1)
    return np.maximum(whole, spacing * (high - low < 1000 * spacing))


def integer_hdr(draws: np.ndarray, weights: np.ndarray, prob: float) -> np.ndarray:
    """The fewest values that hold `prob` of each row, as runs of consecutive integers.

    Among more values than the root of the number of draws, the commonest are so by chance, and
    hold too little of new draws. There the draws are spread over their steps, and smoothed.
    """
    num_draws, unions, wide = 1 / np.sum(weights**2), {}, []
    for at, row in enumerate(draws):
        values, position = np.unique(row, return_inverse=True)
        if len(values) > max(np.sqrt(num_draws), _FEW_VALUES):
            wide.append(at)
            continue
        mass = np.bincount(position, weights)
        order = np.argsort(-mass, kind="stable")
        kept = values[order[: np.searchsorted(mass[order].cumsum(), prob - 1e-12) + 1]]
        unions[at] = np.stack([kept, kept], -1)
    if wide:
        # Multiples of the golden ratio fill a step evenly, with no need of a seed.
        spread = draws[wide] + (np.arange(1, len(weights) + 1) * golden % 1 - 0.5)
        smoothed = continuous_hdr(spread, weights, prob, (-np.inf, np.inf))
        unions.update(zip(wide, np.rint(smoothed), strict=True))
    half = np.array([-0.5, 0.5])
    return covered([join([unions[at][None] for at in range(len(draws))]) + half]) - half


def _quantiles(draws: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """`size` evenly spaced quantiles of each row: sorted points of equal weight."""
    shares = (np.arange(size) + 0.5) / size
    draws = np.array(draws, order="C")
    if np.ptp(weights) <= 1e-12 * weights.max():
        draws.sort(axis=1)
        return draws.take((shares * len(weights)).astype(int), axis=1).astype(float, copy=False)
    order = np.argsort(draws, axis=1)
    chosen = [row[np.searchsorted(weights[row].cumsum(), shares)] for row in order]
    return np.take_along_axis(draws, np.array(chosen), axis=1).astype(float)


def _regions(
    points: np.ndarray, num_draws: float, prob: float, bounds: tuple[float, float]
) -> np.ndarray:
    num_rows, size = points.shape
    flat, per_point = points.ravel(), num_draws / size
    basins = _find_basins(points, num_draws, prob)
    count = basins.last - basins.first + 1
    edges = _edges(flat, basins, bounds)
    core, scale = _core(flat, basins, prob)
    low = np.maximum(edges[0], core[0] - 6 * scale)
    high = np.minimum(edges[1], core[1] + 6 * scale)
    # An atom has no width; the floors give it a density above every other.
    cell = np.maximum((high - low) / (_NODES - 1), 1e-150)
    bandwidth = np.maximum(_BANDWIDTH * scale * (count * per_point) ** (-1 / 9) / cell, 1.0)

    # Linear binning, with one spare bin per basin for the points off its grid.
    position = (flat - np.repeat(low, count)) / np.repeat(cell, count)
    off = (position < 0) | (position > _NODES - 1 + 1e-9)
    position[off] = _NODES
    left = position.astype(np.intp)
    share = position - left
    left += np.repeat(np.arange(len(count)) * (_NODES + 2), count)
    bins = len(count) * (_NODES + 2)
    moved = np.bincount(left, share, bins)
    binned = (np.bincount(left, minlength=bins) - moved + np.roll(moved, 1)).reshape(len(count), -1)

    height = _log_density(binned[:, :_NODES] * per_point, bandwidth) - np.log(cell)[:, None]
    table = np.pad(height, ((0, 0), (0, 2)), mode="edge").ravel()
    at_points = table[left] + share * np.diff(table)[left]
    at_points[off] = -np.inf
    at_points = at_points.reshape(num_rows, size)
    outside = max(int((1 - prob) * (size + 1) + 1e-9) - 1, 0)
    at_points.partition(outside, axis=1)
    level = np.maximum(at_points[:, outside], -1e300) - 1e-12

    nodes = np.linspace(low, high, _NODES, axis=1)
    basin, lower, upper = above(nodes, height, level[basins.row])
    return pack(basins.row[basin], num_rows, lower, upper)


def _find_basins(points: np.ndarray, num_draws: float, prob: float) -> _Basins:
    """Cut each row at the widest spacing of every valley that noise does not explain.

    The log width of a block of b draws is minus the log density, with standard error 1/√b.
    """
    num_rows, size = points.shape
    per_point = num_draws / size
    wanted = min(np.sqrt(num_draws) / 2, (1 - prob) * num_draws / 4)
    block = max(round(max(wanted, 4) / per_point), 2)
    knots = np.linspace(0, size - 1, (size - 1) // block + 1).round().astype(int)
    depth = np.log(np.maximum(np.diff(points[:, knots]) / np.diff(knots), 1e-300))
    margin = _VALLEY / np.sqrt(block * per_point)

    # A valley's floor is the deepest block of a stretch that ends, on either side, in a block
    # higher by the margin. One sweep with hysteresis finds them all.
    peak, floor = np.full(num_rows, np.inf), np.full(num_rows, -np.inf)
    place = np.zeros(num_rows, dtype=int)
    floors = np.full(depth.shape[::-1], -1)
    for column, here in enumerate(depth.T):
        closed = here < floor - margin
        floors[column, closed] = place[closed]
        floor[closed], peak[closed] = -np.inf, np.inf
        np.minimum(peak, here, out=peak)
        deeper = here > np.maximum(floor, peak + margin)
        floor[deeper], place[deeper] = here[deeper], column
    row, column_of = np.nonzero(floors.T >= 0)
    valley = floors[column_of, row]
    span = np.minimum(knots[valley, None] + np.arange(2 * block + 1), knots[valley + 1, None])
    cut = knots[valley] + np.diff(points[row[:, None], span]).argmax(axis=1) + 1
    first = np.sort(np.concatenate([np.arange(num_rows) * size, row * size + cut]))
    return _Basins(first // size, first, np.append(first[1:], points.size) - 1)


def _edges(flat: np.ndarray, basins: _Basins, bounds: tuple[float, float]) -> np.ndarray:
    """Each basin's ends: its outermost points, or the bound or neighbour that they come up to."""
    row, first, last = basins
    inward = np.minimum(last - first, 8)
    low, high = flat[first], flat[last]
    # A gap of 12 mean spacings has probability e^-12 inside a smooth density.
    reach_low = 12 * (flat[first + inward] - low) / np.maximum(inward, 1)
    reach_high = 12 * (high - flat[last - inward]) / np.maximum(inward, 1)
    edges = np.array([low, high])
    same_row = row[1:] == row[:-1]
    edges[0, np.append(True, ~same_row) & (low - bounds[0] <= reach_low)] = bounds[0]
    edges[1, np.append(~same_row, True) & (bounds[1] - high <= reach_high)] = bounds[1]
    touch = same_row & (low[1:] - high[:-1] <= np.minimum(reach_low[1:], reach_high[:-1]))
    edges[0, 1:][touch] = edges[1, :-1][touch] = ((low[1:] + high[:-1]) / 2)[touch]
    return edges


def _core(flat: np.ndarray, basins: _Basins, prob: float) -> tuple[np.ndarray, np.ndarray]:
    """Roughly each basin's shortest interval of mass `prob`, and the sd of a Gaussian like it."""
    steps = basins.last - basins.first
    inside = np.ceil(prob * steps).astype(int)
    start = basins.first[:, None] + np.outer(steps - inside, np.linspace(0, 1, 17)).astype(int)
    best = (flat[start + inside[:, None]] - flat[start]).argmin(axis=1)
    first = start[np.arange(len(start)), best]
    core = np.array([flat[first], flat[first + inside]])
    return core, (core[1] - core[0]) / (2 * ndtri((1 + prob) / 2))


def _log_density(counts: np.ndarray, bandwidth: np.ndarray) -> np.ndarray:
    """Log draws per cell, by local log-quadratic likelihood, mirrored at the grid's ends.

    With a Gaussian kernel of sd h the fit has a closed form in the kernel estimate f and the
    local mean m and variance v of the offsets: f·(h/√v)·exp(-m²/2v). It is exact for a Gaussian
    at any h, so the bandwidth can be wide and the ends of the region steady.
    """
    counts = counts.copy()
    counts[:, [0, -1]] *= 2  # an end node coincides with its mirror image
    spectrum = np.fft.rfft(np.concatenate([counts, counts[:, -2:0:-1]], axis=1))
    omega = 2 * np.pi * np.fft.rfftfreq(2 * _NODES - 2)
    h2 = bandwidth[:, None] ** 2
    spectrum *= np.exp(-0.5 * h2 * omega**2)
    smooth, slope, bend = (
        np.fft.irfft(spectrum * factor)[:, :_NODES] for factor in (1, 1j * omega, -(omega**2))
    )
    smooth = np.maximum(smooth, 1e-9)
    score = slope / smooth
    # v/h²; the floor keeps a lone draw from becoming a spike.
    spread = np.maximum(1 + h2 * (bend / smooth - score**2), 0.1)
    height = np.log(smooth) - 0.5 * np.log(spread) - 0.5 * np.minimum(h2 * score**2 / spread, 100)

    # Fill a basin's dips unless one is significant, or noise would cut a flat density to pieces.
    filled = np.minimum(
        np.maximum.accumulate(height, axis=1), np.maximum.accumulate(height[:, ::-1], 1)[:, ::-1]
    )
    in_kernel = np.exp(filled) * np.minimum(2 * bandwidth[:, None], _NODES)
    significant = (-np.expm1(height - filled) * np.sqrt(in_kernel)).max(axis=1) > 5
    # The slight tilt breaks the ties of a filled stretch, from the outside in.
    tilt = 1e-7 * np.abs(np.arange(_NODES) - height.argmax(axis=1)[:, None])
    return np.where(significant[:, None], height, filled) - tilt
