"""Dividing the space among the modes, so that the mixture counts each point once.

Any division is right, since each mode's chains are kept to its cell and the cells are weighed. A
good one has its borders in the valleys, so that no cell holds mass that its chains cannot reach.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pp_bounded._sampler.region import Region

from .search import Gaussian, log_volume

_DEGREES = 8


def holds(region: Region, positions: np.ndarray) -> np.ndarray:
    """With room for rounding, since a draw may lie on the wall."""
    return np.linalg.norm(region.offset(positions), axis=-1) <= region.radius * (1 + 1e-5)


@dataclass(frozen=True)
class Cell:
    """The points where one of the Gaussians that are marked as its ``own`` stands highest.

    Each is given a Student's tails, and counts only inside its fixed wall, if it has one.
    """

    gaussians: Sequence[Gaussian]
    walls: Sequence[Region | None]
    own: np.ndarray

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        standing = np.empty((len(self.gaussians), len(positions)))
        for row, (center, scale, _), wall in zip(standing, self.gaussians, self.walls, strict=True):
            squared = np.sum(scale.solve(positions - center) ** 2, axis=1)
            row[:] = -(_DEGREES + center.size) / 2 * np.log1p(squared / _DEGREES) - log_volume(
                scale
            )
            if wall is not None:
                row[~holds(wall, positions)] = -np.inf
        return self.own[standing.argmax(axis=0)] & np.isfinite(standing).any(axis=0)
