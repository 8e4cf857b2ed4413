"""Two reasons why chains cannot mix that no longer run would mend. Both are measured."""

import numpy as np

from pp_bounded._placement.descent import lbfgs
from pp_bounded._sampler.scale import Scale

from .lockstep import Batched

MOST_ROUNDING = 0.25
"""Past this error in the log density, a Metropolis test is mostly noise."""

_FAR, _SHORT = 1e4, 2**-7


class TooCoarse(Exception):
    """Chains have met rounding errors that a wider type of number would mend."""


def _errors(
    density: Batched,
    positions: np.ndarray,
    scale: Scale,
    generator: np.random.Generator,
    length: float,
) -> np.ndarray:
    """Of the change in the potential over a move from each, beside the integral of its gradient.

    A smooth density differs from that only by the quadrature's error, which is taken off.
    """
    directions = generator.normal(size=positions.shape)
    moves = scale.times(directions / np.linalg.norm(directions, axis=1, keepdims=True)) * length
    ends = [density.at(positions + share * moves) for share in (0, 0.5, 1)]
    first, middle, last = (np.sum(gradient * moves, axis=1) for _, gradient in ends)
    simpson, trapezoid = (first + 4 * middle + last) / 6, (first + 2 * middle + last) / 4
    return np.abs(ends[2][0] - ends[0][0] - simpson) - 3 * np.abs(simpson - trapezoid)


def rounding(
    density: Batched,
    positions: np.ndarray,
    scale: Scale,
    generator: np.random.Generator,
    length: float = 0.5,
) -> float:
    """The typical error of a change in the potential, over a move of so many sds."""
    if (np.spacing(np.abs(positions[0]).astype(density.dtype)) > scale.sd(np)).any():
        return np.inf
    positions = np.resize(positions, (max(len(positions), 16), positions.shape[1]))
    errors = _errors(density, positions, scale, generator, length)
    errors = errors[np.isfinite(errors)]
    return max(float(np.quantile(errors, 0.7)), 0.0) if errors.size else 0.0


def jumps(
    density: Batched,
    positions: np.ndarray,
    scale: Scale,
    generator: np.random.Generator,
    error: float,
) -> bool:
    """Whether this ``error`` is from the model's own jumps, as at a changepoint, and not rounding.

    Between those the density follows its gradient. Between rounding's steps it does not.
    """
    return error > MOST_ROUNDING and rounding(density, positions, scale, generator, _SHORT) < 2**-10


def check_precision(density: Batched, positions: np.ndarray, scale: Scale, diverged: bool) -> None:
    """Raise ``TooCoarse`` if rounding rules at the worst of these, and the density can be widened.

    That may be so in a tail alone, as where a dispersion grows large. Chains stay on the false
    peaks there, so it is the worst place that counts. A jump is not met in every direction.
    Trajectories that ``diverged`` may have met far more rounding than there is at any draw.
    """
    if not density.widens:
        return
    generator, most = np.random.default_rng(0), MOST_ROUNDING / (16 if diverged else 1)
    errors = np.nan_to_num(_errors(density, positions, scale, generator, _SHORT), posinf=0)
    if errors.max() > most:
        worst = positions[[errors.argmax()]]
        if rounding(density, worst, scale, generator, _SHORT) > most:
            raise TooCoarse


def runaway(
    density: Batched, positions: np.ndarray, travel: np.ndarray, scale: Scale, noise: float
) -> np.ndarray:
    """Which parameters can go ten thousand times as far as the chains have, at no cost.

    ``travel`` is the way that each chain has come. The descent from so far out ends where the
    chains are, unless the posterior is improper. Chains that have run into rounding's ``noise`` can
    go no further, but they may lie along a ridge that is as many times as long as it is wide.
    """
    rows = np.arange(density.width) % len(positions)
    positions, travel = positions[rows], travel[rows]
    potential, gradient = density.at(positions)
    if noise > MOST_ROUNDING / 10:
        return np.isfinite(noise) & (positions.std(axis=0) * gradient.std(axis=0) > 10 * _FAR)
    end = lbfgs(density, positions + _FAR * travel, scale, 100)
    level = np.quantile(potential, 0.75) + np.log(_FAR)
    far = np.abs(end.position - positions) > _FAR / 3 * np.sqrt(np.mean(travel**2, axis=0)) + 1
    return np.mean(far & (end.energy.terms.sum(axis=1, keepdims=True) < level), axis=0) > 0.2
