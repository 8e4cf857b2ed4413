"""Highest density regions of a known density: tabulate it, then solve for the level."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from .intervals import above, join, pack

_NODES_PER_SD = 3
_MOST_EVEN_NODES = 400
_SPLIT = 20  # parts of a cell, after interpolation


def gaussian_mixture_hdr(
    mu: np.ndarray, sd: np.ndarray, weights: np.ndarray, prob: float, bounds: tuple[float, float]
) -> np.ndarray:
    """A batch of intervals for Σ w N(μ, sd²), laid out (row, component), within `bounds`."""
    # The sds beyond which a component counts as zero. Bounds may leave only its far tail.
    reach = 8.0 if np.isfinite(bounds).any() else -ndtri(1e-5 * (1 - prob))
    step = max(1, min(64, 2**16 // len(weights)))  # rows whose work arrays stay in the cache
    batches = []
    for start in range(0, len(mu), step):
        means, sds = (np.array(part[start : start + step], float, order="C") for part in (mu, sd))
        means, sds, shares = _merged(means, sds, weights)
        low = (means - reach * sds).min(1).clip(*bounds)
        high = (means + reach * sds).max(1).clip(*bounds)
        count = np.ceil((high - low) / sds.min(1) * _NODES_PER_SD).max() + 2
        if count <= _MOST_EVEN_NODES:
            nodes = np.linspace(low, high, int(count), axis=1)
            batches.append(_mixture_level_set(nodes, means, sds, shares, reach, prob))
            continue
        for row in np.stack([means, sds, shares], 1):
            mean, scale, share = row[:, None, row[2] > 0]
            nodes = np.unique(_lattice(mean[0], scale[0], reach).clip(*bounds))[None]
            batches.append(_mixture_level_set(nodes, mean, scale, share, reach, prob))
    return join(batches)


def _merged(
    mu: np.ndarray, sd: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Means, sds and weights after components that are nearly alike have been made one.

    Those within 2% in sd and a quarter of an sd in mean give way to the Gaussian with their
    moments, which moves a region's ends by about 10⁻⁴ sds. Rows are padded with weights of zero.
    """
    origin, unit = mu.min(1, keepdims=True), sd.min(1, keepdims=True)
    place, width = (mu - origin) / unit, sd / unit
    band = (np.log(width) * 50).astype(np.intp)
    num_bands, num_places = band.max() + 1, np.floor(4 * place.max()) + 1
    if num_bands * num_places > 16 * len(weights):
        return mu, sd, np.broadcast_to(weights, mu.shape)
    cells = int(num_bands * num_places)
    cell = (4 * place).astype(np.intp) * num_bands + band + cells * np.arange(len(mu))[:, None]
    mass, first, second = (
        np.bincount(cell.ravel(), (weights * values).ravel())
        for values in (np.ones_like(place), place, place**2 + width**2)
    )
    used = np.flatnonzero(mass)
    mean = first[used] / mass[used]
    spread = np.sqrt(second[used] / mass[used] - mean**2)
    packed = pack(used // cells, len(mu), mean, spread, mass[used])
    packed = np.where(np.isnan(packed), packed[:, :1] * [1, 1, 0], packed)
    return origin + unit * packed[..., 0], unit * packed[..., 1], packed[..., 2]


def _mixture_level_set(
    nodes: np.ndarray,
    mu: np.ndarray,
    sd: np.ndarray,
    weights: np.ndarray,
    reach: float,
    prob: float,
) -> np.ndarray:
    density, slope = np.empty((2, *nodes.shape))
    unit = sd.min(1, keepdims=True)
    # In the narrowest component's sds, single precision is enough for all but the differences.
    places, means = ((part - mu[:, :1]) / unit for part in (nodes, mu))
    if np.abs(places).max() < _MOST_EVEN_NODES:
        places, means = places.astype(np.float32), means.astype(np.float32)
    inverse = (unit / sd).astype(np.float32)
    peak = (weights * inverse).astype(np.float32)
    step = max(64 // len(mu), 2**16 // mu.size, 4)
    for start in range(0, nodes.shape[1], step):
        block = slice(start, start + step)
        first, last = nodes[:, start, None], nodes[:, block][:, -1:]
        near = ((mu + reach * sd > first) & (mu - reach * sd < last)).any(0)
        centers, narrowness, height = (part.compress(near, 1) for part in (means, inverse, peak))
        z = (places[:, block, None] - centers[:, None]).astype(np.float32, copy=False)
        z *= narrowness[:, None]
        # The floor keeps clear of subnormal numbers, on which arithmetic is slow.
        kernel = np.square(z)
        np.exp(np.maximum(np.multiply(kernel, -0.5, out=kernel), -50, out=kernel), out=kernel)
        density[:, block] = np.vecdot(kernel, height[:, None])
        kernel *= z
        slope[:, block] = np.vecdot(kernel, (height * narrowness)[:, None]) / -unit
    # Between modes that are far apart there are no nodes, and nothing to interpolate.
    gap = np.diff(nodes) > sd.max(1, keepdims=True)
    nodes, density = _refine(nodes, density, slope, gap)
    return _level_set(nodes, density, np.diff(nodes) * (density[:, 1:] + density[:, :-1]), prob)


def _lattice(mu: np.ndarray, sd: np.ndarray, reach: float) -> np.ndarray:
    """Nodes at most sd/4 apart around each component, and none in the gaps between far modes.

    Spacings are powers of two, so components that overlap share their nodes.
    """
    spacing = 2.0 ** np.floor(np.log2(sd / 4))
    parts = []
    for step in np.unique(spacing):
        mine = spacing == step
        # A tile is 16 steps and more than 2 sd wide.
        tiles = np.unique(np.floor(mu[mine] / (16 * step)))
        around = np.ceil(reach * sd[mine].max() / (16 * step))
        tiles = np.unique(tiles[:, None] + np.arange(-around, around + 1))
        parts.append(((16 * tiles[:, None] + np.arange(17)) * step).ravel())
    return np.concatenate(parts)


def _refine(
    nodes: np.ndarray, density: np.ndarray, slope: np.ndarray, empty: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split each cell by cubic Hermite interpolation, whose cost is free of the draws."""
    t = np.arange(_SPLIT) / _SPLIT
    width = np.diff(nodes)
    basis = [(1 + 2 * t) * (1 - t) ** 2, t * (1 - t) ** 2, t**2 * (3 - 2 * t), t**2 * (t - 1)]
    ends = [density[:, :-1], slope[:, :-1] * width, density[:, 1:], slope[:, 1:] * width]
    fine = np.maximum((np.stack(ends, -1) * ~empty[..., None]) @ np.array(basis), 0)
    places = nodes[:, :-1, None] + width[..., None] * t
    last = density[:, -1:]
    fine[..., 0] *= ~np.pad(empty, ((0, 0), (1, 0)))[:, :-1]
    return (
        np.hstack([places.reshape(len(nodes), -1), nodes[:, -1:]]),
        np.hstack([fine.reshape(len(nodes), -1), last]),
    )


def is_distribution(data: Any) -> bool:
    return callable(getattr(type(data), "pdf", None))


def distribution_hdr(distribution: Any, prob: float, bounds: tuple[float, float]) -> np.ndarray:
    """A batch of one row for a continuous SciPy distribution, of the old or the new kind."""
    support = np.asarray(distribution.support(), dtype=float)
    if support.shape != (2,) or np.isnan(support).any():
        raise ValueError("Pass one univariate distribution, with valid scalar parameters.")
    quantile = distribution.ppf if hasattr(distribution, "ppf") else distribution.icdf
    low, high = distribution.cdf(np.array(bounds))
    tail = np.geomspace(1e-12, 1e-2, 400)
    shares = np.concatenate([tail, np.linspace(0, 1, 2001)[1:-1], 1 - tail])
    knots = np.append(quantile(low + (high - low) * shares), support).clip(*bounds)
    knots = np.unique(knots[np.isfinite(knots)])
    nodes = np.append(np.linspace(knots[:-1], knots[1:], 8, endpoint=False).T, knots[-1:])
    with np.errstate(divide="ignore"):
        density = np.minimum(distribution.pdf(nodes), 1e150)  # it may be infinite at a bound
    return _level_set(nodes[None], density[None], np.diff(distribution.cdf(nodes))[None], prob)


def _level_set(nodes: np.ndarray, density: np.ndarray, mass: np.ndarray, prob: float) -> np.ndarray:
    """Each row's {density ≥ level}, at the highest level that leaves `prob` of the cells' `mass`.

    Of a cell that the level cuts, the trapezium above the cut is inside. So between two of the
    densities at the nodes, the mass inside is linear in the level's square.
    """
    total = mass.sum(1)
    if not np.all(total > 0):
        raise ValueError("The density has no mass within bounds; widen them.")
    square = density**2
    high = np.maximum(square[:, 1:], square[:, :-1])
    # A level cell counts whole at its own height, and not at all above it.
    drop = np.maximum(np.abs(np.diff(square)), 1e-13 * high + 1e-300)
    high += drop * (square[:, 1:] == square[:, :-1])

    rate, work = mass / total[:, None] / drop, np.empty_like(drop)

    def inside(level: np.ndarray) -> np.ndarray:
        np.subtract(high, level[:, None], out=work)
        return np.vecdot(np.maximum(np.minimum(work, drop, out=work), 0, out=work), rate)

    ranked, rows = np.sort(square), np.arange(len(square))
    below, over = np.zeros_like(rows), np.full_like(rows, square.shape[1] - 1)
    while np.any(over - below > 1):
        middle = (below + over) // 2
        enough = inside(ranked[rows, middle]) >= prob
        below, over = np.where(enough, middle, below), np.where(enough, over, middle)
    least, most = ranked[rows, below], ranked[rows, over]
    halfway, at_most = inside((least + most) / 2), inside(most)
    down = (prob - at_most) / np.maximum(2 * (halfway - at_most), 1e-300)
    level = np.sqrt(most - down.clip(0, 1) * (most - least))
    # Just under the root, so that a plateau at the level belongs to the region.
    row, lower, upper = above(nodes, density, level * (1 - 1e-9))
    return pack(row, len(nodes), lower, upper)
