"""Dividing the space among the modes, so that the mixture counts each point once.

Each mode's chains are kept to its cell, and the cells are weighed. Any division is right in which
no cell holds mass that its chains cannot reach, as one does if it cuts off the arm of another mode.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pp_bounded._sampler.region import Region
from pp_bounded._sampler.scale import Array, Namespace, Scale, as_dense

from .gaussians import Gaussian, log_volume

MOST_UNREACHED = 0.03
"""The share of a mode's mass that its cell may leave out, which is near the error of that mass."""

_NOTABLE = 0.005
"""Less of the whole posterior may be left out of any mode."""

_DEGREES, _TRIES = 8, 32

_CAUTION = 4
"""Ground that two modes' chains both reach has the same mass by the count of either. A border is
moved only where one's count is so many times the other's."""


def holds(region: Region, positions: np.ndarray) -> np.ndarray:
    """With room for rounding, since a draw may lie on the wall."""
    return np.linalg.norm(region.offset(positions), axis=-1) <= region.radius * (1 + 1e-5)


class Peak(NamedTuple):
    """A Student's t, whose log density is ``top`` at its centre."""

    center: Array
    scale: Scale
    top: Array

    def height(self, xp: Namespace, positions: Array) -> Array:
        squared = xp.sum(self.scale.solve(positions - self.center) ** 2, axis=1)
        return self.top - (_DEGREES + self.center.size) / 2 * xp.log1p(squared / _DEGREES)


class Landmark(NamedTuple):
    """A Gaussian with a Student's tails, raised by its ``evidence``, and inside any ``wall``."""

    owner: int
    gaussian: Gaussian
    wall: Region | None

    def height(self, positions: np.ndarray) -> np.ndarray:
        height = self.peak.height(np, positions)
        if self.wall is not None:
            height[~holds(self.wall, positions)] = -np.inf
        return height

    @property
    def peak(self) -> Peak:
        center, scale, lift = self.gaussian
        return Peak(center, scale, lift - log_volume(scale))


class Visits(NamedTuple):
    """Points that chains reached, with their mode, its weight, and the share of it that each is.

    The ``held_out`` ones are those of half of the chains.
    """

    positions: np.ndarray
    modes: np.ndarray
    weights: np.ndarray
    shares: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, mode: int, weight: float, draws: np.ndarray) -> "Visits":
        """From (chain, draw, parameter)."""
        ones = np.ones(count := draws[..., 0].size)
        positions, held_out = draws.reshape(count, -1), np.arange(count) >= count / 2
        return cls(positions, np.full(count, mode), weight * ones, ones / count, held_out)

    def only(self, rows: np.ndarray) -> "Visits":
        return Visits(*(part[rows] for part in self))

    def half(self, *, held_out: bool) -> "Visits":
        return self._replace(shares=2 * self.shares).only(self.held_out == held_out)

    def weight(self, mode: int) -> float:
        return self.weights[np.argmax(self.modes == mode)]

    def gains(self, mode: int, owners: np.ndarray, caution: float) -> np.ndarray:
        """What it is worth to give each to this mode, from the ``owners`` that they have."""
        loss = caution * np.maximum(self.weights / self.weight(mode), 1) * (owners == self.modes)
        return self.shares * np.where(self.modes == mode, owners != mode, -loss)


def highest(landmarks: Sequence[Landmark], positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The owner of the highest at each point, which is −1 outside all the walls, and its height."""
    heights = np.stack([one.height(positions) for one in landmarks])
    height, owners = heights.max(axis=0), np.array([one.owner for one in landmarks])
    return np.where(np.isfinite(height), owners[heights.argmax(axis=0)], -1), height


@dataclass(frozen=True)
class Cell:
    """The points where one of the ``owner``'s landmarks stands highest, or for None all."""

    landmarks: Sequence[Landmark]
    owner: int | None

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        if self.owner is None:
            return np.ones(len(positions), bool)
        return highest(self.landmarks, positions)[0] == self.owner

    def peaks(self) -> list[tuple[Peak, bool]]:
        """For compiled code, all of one form and as many as a power of two, and which are its own.

        No walk within a wall is compiled.
        """
        found = [(one.peak, self.owner in (one.owner, None)) for one in self.landmarks]
        if any(peak.scale.dense for peak, _ in found):
            found = [(p._replace(scale=as_dense(np, p.scale, p.center)), own) for p, own in found]
        return (2 * found)[: 2 ** (len(found) - 1).bit_length()]


def further(
    landmarks: Sequence[Landmark],
    visits: Visits,
    fit: Callable[[np.ndarray, Scale], Gaussian],
    generator: np.random.Generator,
) -> list[Landmark]:
    """More landmarks, which give the visits to the modes that made them.

    Each is fitted among some that lie in another cell, and is raised until it wins back the most.
    """
    (positions, modes, _, shares, _), found = visits, []
    owners, height = highest(landmarks, positions)
    for _ in range(_TRIES):
        if (lost := np.flatnonzero(owners != modes)).size < 3:
            break
        mode = int(modes[one := generator.choice(lost)])
        _, (_, scale, _), wall = next(own for own in landmarks if own.owner == mode)
        kin = positions[lost[modes[lost] == mode]]
        nearest = np.argsort(Gaussian(positions[one], scale, 0).distance(kin))
        center = kin[nearest[: round(len(kin) ** generator.random())]].mean(axis=0)
        new = Landmark(mode, fit(center, scale)._replace(evidence=0), wall)
        short, gains = height - new.height(positions), visits.gains(mode, owners, _CAUTION)
        at_stake = np.flatnonzero(gains * np.isfinite(short))
        order = at_stake[np.argsort(short[at_stake])]
        if (total := np.cumsum(gains[order])).max(initial=0) > max(0.002, 2.5 * shares[one]):
            # Halfway from the last visit that it should take to the first that it should not.
            lift = short[order[total.argmax() :][:2]].mean() + 1e-6
            owners[short < lift], height = mode, height + np.fmax(lift - short, 0)
            found.append(new._replace(gaussian=new.gaussian._replace(evidence=lift)))
    return found


def regained(landmarks: Sequence[Landmark], more: Sequence[Landmark], visits: Visits) -> float:
    """The largest share of a mode's visits that it wins back by those of ``more`` that help it."""
    (owners, height), won = highest(landmarks, visits.positions), defaultdict[int, float](float)
    for one in more:
        taken = (own := one.height(visits.positions)) > height
        if (gain := visits.gains(one.owner, owners, 1)[taken].sum()) > 0:
            owners[taken], height[taken] = one.owner, own[taken]
            won[one.owner] += gain
    notable = (share for mode, share in won.items() if share * visits.weight(mode) > _NOTABLE)
    return float(max(notable, default=0))
