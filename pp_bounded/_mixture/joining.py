"""Whether chains from another basin have become like a mode's own, so that the two are one."""

from typing import NamedTuple

import numpy as np

from .gaussians import Gaussian

_AXES = 3


class Trial(NamedTuple):
    """Some transitions of free chains, as (transition, chain, …)."""

    positions: np.ndarray
    potential: np.ndarray

    @property
    def moved(self) -> bool:
        """Whether most of the chains did."""
        return bool(np.mean(np.ptp(self.potential, axis=0) > 0) > 0.5)


class Home:
    """What is typical of a mode's chains. Its ``gaussian`` gives the units."""

    def __init__(self, trial: Trial, gaussian: Gaussian) -> None:
        self._gaussian, self._potential = gaussian, trial.potential
        self._draws = self._whitened(trial.positions)
        half = np.array_split(self._draws, 2)[0]
        self._axes = np.linalg.svd(half - half.mean(axis=0), full_matrices=False)[2][:_AXES]

    def _whitened(self, positions: np.ndarray) -> np.ndarray:
        """Chain by chain, so that the two halves of the rows are independent."""
        center, scale, _ = self._gaussian
        return scale.solve(positions.swapaxes(0, 1).reshape(-1, center.size) - center)

    def has_taken(self, guests: Trial, origin: np.ndarray) -> bool:
        """Whether most of their second half is typical here, when they began at ``origin``.

        It must be so in its potential, along the way that it came, and in its distance from the
        nearest draw. Only the last tells two rings or two bananas apart. It is measured along the
        way and the widest axes, since noise in all the others would drown it.
        """
        positions, potential = (part[len(part) // 2 :] for part in guests)
        way = self._whitened(origin[None, None])
        axes = np.vstack([way / (np.linalg.norm(way) or 1), self._axes]).T
        own, theirs = self._draws @ axes, self._whitened(positions) @ axes
        known, others = np.array_split(own, 2)
        gaps = [np.linalg.norm(x[:, None] - known, axis=2).min(axis=1) for x in (others, theirs)]
        return (
            _mostly_within(potential, self._potential, 0.1, 0.9)
            and _mostly_within(theirs[:, 0], own[:, 0], 0.1, 0.9)
            and _mostly_within(gaps[1], np.append(gaps[0], 0), 0, 0.9)
        )


def _mostly_within(values: np.ndarray, usual: np.ndarray, *levels: float) -> bool:
    low, high = np.quantile(usual, levels)
    return bool(np.mean((low <= values) & (values <= high)) >= 0.5)
