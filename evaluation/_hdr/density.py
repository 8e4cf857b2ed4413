"""Highest density regions of a known density: tabulate it, then solve for the level."""

from typing import Any

import numpy as np

from .intervals import above

_REACH = 8.0  # sds beyond which a Gaussian counts as zero; it has 1e-15 of its mass there


def gaussian_mixture_hdr(
    mu: np.ndarray, sd: np.ndarray, weights: np.ndarray, prob: float, bounds: tuple[float, float]
) -> np.ndarray:
    """The (k, 2) intervals of Σ w N(μ, sd²), restricted to `bounds`."""
    mu, sd = mu.astype(float), sd.astype(float)
    nodes = np.unique(_lattice(mu, sd).clip(*bounds))
    density, slope = np.empty((2, len(nodes)))
    step = max(64, 2**17 // len(mu))
    for start in range(0, len(nodes), step):
        block = slice(start, start + step)
        near = (mu + _REACH * sd > nodes[start]) & (mu - _REACH * sd < nodes[block][-1])
        z = (nodes[block, None] - mu[near]) / sd[near]
        kernel = np.exp(-0.5 * z * z) * (np.abs(z) < _REACH)
        peak = weights[near] / sd[near]
        density[block], slope[block] = kernel @ peak, (kernel * z) @ (-peak / sd[near])
    nodes, density = _refine(nodes, density, slope)
    return _level_set(nodes, density, np.diff(nodes) * (density[1:] + density[:-1]), prob)


def _lattice(mu: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Nodes at most sd/4 apart around each component, and none in the gaps between far modes.

    Spacings are powers of two, so components that overlap share their nodes.
    """
    spacing = 2.0 ** np.floor(np.log2(sd / 4))
    parts = []
    for step in np.unique(spacing):
        mine = spacing == step
        # A tile is 16 steps and more than 2 sd wide.
        tiles = np.unique(np.floor(mu[mine] / (16 * step)))
        reach = np.ceil(_REACH * sd[mine].max() / (16 * step))
        tiles = np.unique(tiles[:, None] + np.arange(-reach, reach + 1))
        parts.append(((16 * tiles[:, None] + np.arange(17)) * step).ravel())
    return np.concatenate(parts)


def _refine(
    nodes: np.ndarray, density: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split each cell in 16 by cubic Hermite interpolation, whose cost is free of the draws."""
    t = np.arange(16) / 16
    width = np.diff(nodes)
    basis = [(1 + 2 * t) * (1 - t) ** 2, t * (1 - t) ** 2, t**2 * (3 - 2 * t), t**2 * (t - 1)]
    ends = [density[:-1], slope[:-1] * width, density[1:], slope[1:] * width]
    fine = np.maximum(np.transpose(ends) @ np.array(basis), 0)
    return np.append(nodes[:-1, None] + width[:, None] * t, nodes[-1]), np.append(fine, density[-1])


def is_distribution(data: Any) -> bool:
    return callable(getattr(type(data), "pdf", None))


def distribution_hdr(distribution: Any, prob: float, bounds: tuple[float, float]) -> np.ndarray:
    """The (k, 2) intervals of a continuous SciPy distribution, of the old or the new kind."""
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
    return _level_set(nodes, density, np.diff(distribution.cdf(nodes)), prob)


def _level_set(nodes: np.ndarray, density: np.ndarray, mass: np.ndarray, prob: float) -> np.ndarray:
    """{density ≥ level} for the highest level that leaves a share `prob` of the cells' `mass`."""
    from scipy.optimize import brentq

    if not mass.sum() > 0:
        raise ValueError("The density has no mass within bounds; widen them.")
    held = (mass > 0) & (np.maximum(density[1:], density[:-1]) > 0)
    low = np.minimum(density[1:], density[:-1])[held]
    high = np.maximum(density[1:], density[:-1])[held]
    mass = mass[held] / mass[held].sum()

    def surplus(log_level: float) -> float:
        level = np.exp(log_level)
        cut = (low < level) & (level < high)
        # Of a cell that the level cuts, the trapezium above the cut is inside.
        share = (high[cut] - level) / (high[cut] - low[cut])
        share *= (high[cut] + level) / (high[cut] + low[cut])
        return mass @ (low >= level) + mass[cut] @ share - prob

    log_level = brentq(surplus, np.log(high.min()) - 40, np.log(high.max()) + 1e-9, xtol=1e-11)
    # Just under the root, so that a plateau at the level belongs to the region.
    _, lower, upper = above(nodes[None], density[None], np.exp([log_level - 1e-9]))
    return np.stack([lower, upper], -1)
