"""Dividing the space among the modes, so that the mixture counts each point once.

Any division is right, since each mode's chains are kept to its cell and the cells are weighed. A
good one has its borders in the valleys, so that no cell holds mass that its chains cannot reach.
For that, each mode is stood in for by a Student's t that falls off as the density itself does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from pp_bounded._host import Host
from pp_bounded._placement.cell import Cell
from pp_bounded._placement.region import Region
from pp_bounded._sampler.scale import Scale

_GAUSSIAN = 1e6
_RAYS = 8
_RADII = 2.0 ** np.arange(-3, 6)


class Peak(NamedTuple):
    """One mode's row of a ``Cell``."""

    center: np.ndarray
    whitening: np.ndarray
    height: float
    tail: float
    radius: float
    whitened_radius: float


def peak_of(host: Host, region: Region, scale: Scale, *, bounded: bool) -> Peak:
    """Follow the density out along a few rays, to where a Gaussian's typical draws would lie."""
    center = region.center.astype(float)
    size = center.size
    rays = host.generator().normal(size=(_RAYS, size))
    rays = np.concatenate([rays, -rays]) / np.tile(np.linalg.norm(rays, axis=1), 2)[:, None]
    fall = max(size / 2, 2)
    radii = _RADII * np.sqrt(2 * fall)
    steps = np.stack([scale.times(ray) for ray in rays])
    potential = host.energies(center[None])[0][0]
    rises = np.array([host.energies(center + r * steps)[0] - potential for r in radii])
    rises = np.median(np.clip(np.nan_to_num(rises, nan=np.inf), 1e-9, 1e9), axis=1)
    reach = np.exp(np.interp(np.log(fall), np.log(np.maximum.accumulate(rises)), np.log(radii)))

    def excess(tail: float) -> float:
        return tail / 2 * np.log1p(reach**2 / tail) - fall

    # A density that falls faster than its curvature says is stood in for by a narrower Gaussian.
    factor, tail = max(1, np.sqrt(2 * fall) / reach), _GAUSSIAN
    if excess(_GAUSSIAN) > 0:
        tail = size + 1 if excess(size + 1) > 0 else optimize.brentq(excess, size + 1, _GAUSSIAN)
    whitening = factor * (1 / scale.factor if scale.inverse is None else scale.inverse)
    radius = float(region.radius) if bounded else np.inf
    walls = (np.inf, factor * radius) if np.ndim(region.shape.factor) else (radius, np.inf)
    return Peak(center, whitening, -potential, tail, *walls)


def cells_of(peaks: Sequence[Peak]) -> list[Cell]:
    """Each mode's cell, which holds its centre."""
    count = len(peaks)
    every = Cell(np.ones(count), *map(np.array, zip(*peaks, strict=True)))
    level = every._replace(height=np.zeros(count))
    # falls[k, j] is how far mode j has fallen at the centre of mode k.
    falls, height = -level.standing(np, every.center), every.height - every.height.max()
    others = ~np.eye(count, dtype=bool)
    # A centre on another mode's shoulder is raised until it stands out there.
    for k in np.argsort(-height):
        needed = height - falls[k] + np.minimum(falls[:, k] / 4, 1)
        height[k] = max(height[k], needed[others[k]].max())
    every = every._replace(height=height)
    if (every.standing(np, every.center).argmax(axis=1) != np.arange(count)).any():
        every = level
    return [every._replace(own=own) for own in np.eye(count)]
