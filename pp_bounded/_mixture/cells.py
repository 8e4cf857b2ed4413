"""Dividing the space among the modes, so that the mixture counts each point once.

Each mode's chains are kept to its cell, and the cells are weighed. That is right if no cell holds
mass that its chains cannot reach, so a point is given to the mode whose free chains visit it most.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pp_bounded._sampler.region import Region
from pp_bounded._sampler.scale import Scale

from .search import Gaussian, log_volume

_DEGREES, _TRIES = 8, 32


def holds(region: Region, positions: np.ndarray) -> np.ndarray:
    """With room for rounding, since a draw may lie on the wall."""
    return np.linalg.norm(region.offset(positions), axis=-1) <= region.radius * (1 + 1e-5)


def _standing(gaussian: Gaussian, wall: Region | None, positions: np.ndarray) -> np.ndarray:
    """Its log density with a Student's tails, less a constant, inside the wall if there is one."""
    center, scale, _ = gaussian
    squared = np.sum(scale.solve(positions - center) ** 2, axis=1)
    height = -(_DEGREES + center.size) / 2 * np.log1p(squared / _DEGREES) - log_volume(scale)
    return height if wall is None else np.where(holds(wall, positions), height, -np.inf)


@dataclass(frozen=True)
class Division:
    """A point belongs to the ``owner`` of whichever of the Gaussians stands highest there."""

    gaussians: Sequence[Gaussian]
    walls: Sequence[Region | None]
    owners: np.ndarray

    def highest(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's owner, which is −1 outside all the walls, and that one's height there."""
        pairs = zip(self.gaussians, self.walls, strict=True)
        standing = np.stack([_standing(gaussian, wall, positions) for gaussian, wall in pairs])
        height = standing.max(axis=0)
        return np.where(np.isfinite(height), self.owners[standing.argmax(axis=0)], -1), height

    def landmarks(
        self,
        draws: np.ndarray,
        labels: np.ndarray,
        fit: Callable[[np.ndarray, Scale], Gaussian],
        generator: np.random.Generator,
    ) -> Iterator[tuple[int, Gaussian]]:
        """More Gaussians, with their owners, that give ``draws`` to the modes that made them.

        Each is fitted among some draws that lie in another cell, such as on a banana's arm, and is
        kept if it wins back clearly more than it takes, by McNemar's test.
        """
        owners, height = self.highest(draws)
        for _ in range(_TRIES):
            if (lost := np.flatnonzero(owners != labels)).size < 4:
                return
            owner = labels[one := generator.choice(lost)]
            first, kin = np.argmax(self.owners == owner), draws[lost[labels[lost] == owner]]
            scale, wall = self.gaussians[first].scale, self.walls[first]
            nearest = np.argsort(Gaussian(draws[one], scale, 0).distance(kin))
            new = fit(kin[nearest[: round(len(kin) ** generator.random())]].mean(axis=0), scale)
            taken = (standing := _standing(new, wall, draws)) > height
            won = np.count_nonzero(taken & (labels == owner) & (owners != owner))
            spoilt = np.count_nonzero(taken & (labels != owner) & (owners == labels))
            if won - spoilt >= 2 * max(won + spoilt, 1) ** 0.5:
                owners[taken], height[taken] = owner, standing[taken]
                yield int(owner), new


@dataclass(frozen=True)
class Cell:
    """Tells which points belong to one mode."""

    division: Division
    owner: int

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return self.division.highest(positions)[0] == self.owner
