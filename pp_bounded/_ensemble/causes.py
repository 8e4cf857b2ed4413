"""Two reasons why chains cannot mix that no longer run would mend. Both are measured."""

import numpy as np

from pp_bounded._placement.descent import lbfgs
from pp_bounded._sampler.lockstep import Batched
from pp_bounded._sampler.scale import Scale

MOST_ROUNDING = 0.25
"""Past this error in the log density, a Metropolis test is mostly noise."""


def rounding(
    density: Batched, positions: np.ndarray, scale: Scale, generator: np.random.Generator
) -> float:
    """The typical error of a change in the potential, beside the integral of its gradient.

    A smooth density differs from that only by the quadrature's error, which is taken off.
    """
    positions = np.resize(positions, (max(len(positions), 16), positions.shape[1]))
    directions = generator.normal(size=positions.shape)
    moves = scale.times(directions / np.linalg.norm(directions, axis=1, keepdims=True)) / 2
    if (np.spacing(np.abs(positions[0]).astype(density.dtype)) > scale.sd(np)).any():
        return np.inf
    ends = [density.at(positions + share * moves) for share in (0, 0.5, 1)]
    first, middle, last = (np.sum(gradient * moves, axis=1) for _, gradient in ends)
    simpson, trapezoid = (first + 4 * middle + last) / 6, (first + 2 * middle + last) / 4
    errors = np.abs(ends[2][0] - ends[0][0] - simpson) - 3 * np.abs(simpson - trapezoid)
    errors = errors[np.isfinite(errors)]
    return max(float(np.quantile(errors, 0.7)), 0.0) if errors.size else 0.0


def runaway(
    density: Batched, positions: np.ndarray, travel: np.ndarray, scale: Scale, noise: float
) -> np.ndarray:
    """Which parameters can go ten thousand times as far as the chains have, at no cost.

    ``travel`` is the way that each chain has come. The descent from so far out ends where the
    chains are, unless the posterior is improper. Chains that have run into rounding's ``noise``
    are as far out as their precision allows, so the test then goes less far.
    """
    factor = 1e4 if noise < MOST_ROUNDING else 30
    rows = np.arange(density.width) % len(positions)
    positions, travel = positions[rows], travel[rows]
    spread = np.sqrt(np.mean(travel**2, axis=0)) + np.finfo(density.dtype).tiny
    end = lbfgs(density, positions + factor * travel, scale, 100)
    level = np.quantile(density.at(positions)[0], 0.75) + np.log(factor)
    far = np.abs(end.position - positions) > factor / 3 * spread
    return np.mean(far & (end.energy.terms.sum(axis=1, keepdims=True) < level), axis=0) > 0.2
