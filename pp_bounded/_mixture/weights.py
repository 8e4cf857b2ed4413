"""Which modes of a mixture are one, and their weights."""

from typing import Any

import numpy as np
import scipy

WEIGHTINGS = ("mass", "equal", "evidence", "stacking")

MOST_WEIGHT_ERROR = 0.025
"""It is the error of an even chance, from 400 effective draws."""


class ModeWarning(UserWarning):
    """A mode was left out of a mixture."""


def alike_in_width(a_sigma: np.ndarray, b_sigma: np.ndarray) -> bool:
    """Whether one is less than about e times as wide as the other, all round."""
    return bool(abs(np.log(a_sigma / b_sigma).sum()) <= a_sigma.size + 2)


def coincide(a: np.ndarray, a_sigma: np.ndarray, b: np.ndarray, b_sigma: np.ndarray) -> bool:
    """Whether two centres lie within half a standard deviation of each other, in all.

    Above 100 parameters that allowance grows as √d, as the search's tolerance does. A peak and its
    wide base do not coincide.
    """
    allowance = 0.5 * max(1, a.size / 100) ** 0.5
    near = np.linalg.norm((a - b) / np.minimum(a_sigma, b_sigma)) < allowance
    return bool(near) and alike_in_width(a_sigma, b_sigma)


def log_mass_inside(variances: np.ndarray, radius: float) -> float:
    """log P(‖x‖ ≤ radius) for a centred Gaussian with these principal variances.

    For unequal variances it is Barndorff-Nielsen's saddlepoint approximation, whose relative error
    stays at a few percent even where the mass is too small for a float.
    """
    if np.isinf(radius):
        return 0.0
    relative = np.asarray(variances, float) / radius**2
    if np.ptp(relative) < 1e-3 * relative.max():
        exact = scipy.stats.chi2.logcdf(1 / relative.mean(), relative.size)
        if exact > -600:
            return float(exact)

    # The tilt t, below 1 / (2·max), under which E‖x‖² = radius².
    def excess(tilt: float) -> float:
        return float(np.sum(relative / (1 - 2 * tilt * relative)) - 1)

    tilt = scipy.optimize.brentq(
        excess, -relative.size, (1 - relative.max() / 2) / (2 * relative.max())
    )
    tilted = relative / (1 - 2 * tilt * relative)
    spread = np.sqrt(2 * np.sum(tilted**2))
    if abs(tilt * spread) < 1e-3:
        # At the mean the formula is 0/0, with this limit.
        return float(scipy.stats.norm.logcdf(8 * np.sum(tilted**3) / (6 * spread**3)))
    root = np.sign(tilt) * np.sqrt(2 * tilt + np.sum(np.log1p(-2 * tilt * relative)))
    return float(scipy.stats.norm.logcdf(root + np.log(tilt * spread / root) / root))


def log_evidence(
    factor: Any, dense: bool, ellipsoid: bool, radius: float, potential: float
) -> float:
    """The Laplace approximation to the posterior's mass inside a region.

    ``factor`` is the Laplace scale, and ``potential`` is −log π at the centre.
    """
    factor = np.asarray(factor, float)
    if dense:
        log_volume, widths = np.linalg.slogdet(factor)[1], np.linalg.svdvals(factor)
    else:
        log_volume, widths = np.log(factor).sum(), factor
    variances = np.ones_like(widths) if ellipsoid else widths**2
    gaussian = log_volume + widths.size / 2 * np.log(2 * np.pi)
    return float(gaussian + log_mass_inside(variances, radius) - potential)


def log_predictive(pointwise: np.ndarray) -> np.ndarray:
    """The log of each observation's mean likelihood, from (chain, draw, observation) logs."""
    count = pointwise.shape[0] * pointwise.shape[1]
    return scipy.special.logsumexp(pointwise.reshape(count, -1).astype(float), axis=0) - np.log(
        count
    )


def stacking(log_density: np.ndarray) -> np.ndarray:
    """The weights under which the mixture best predicts held-out data (Yao et al., 2018).

    ``log_density`` is each mode's log predictive density, as (mode, observation).
    """
    best = log_density.max(axis=0)
    if not np.isfinite(best).all():
        raise ValueError(
            "Some held-out observations are NaN or impossible under every mode. Check held_out."
        )
    density = np.exp(log_density - best)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixed = weights @ density + 1e-300
        return -np.mean(np.log(mixed)), -np.mean(density / mixed, axis=1)

    count = len(density)
    weights = scipy.optimize.minimize(
        loss,
        np.full(count, 1 / count),
        jac=True,
        method="SLSQP",
        bounds=[(1e-12, 1)] * count,
        constraints=scipy.optimize.LinearConstraint(np.ones(count), 1, 1),
        options={"ftol": 1e-12},
    ).x
    return weights / weights.sum()


def check_weighting(
    weights: Any, count: int, *, held_out: bool, names: tuple[str, ...] = WEIGHTINGS
) -> None:
    if isinstance(weights, str):
        valid = weights in names
    else:
        array = np.asarray(weights, float)
        valid = array.shape == (count,) and bool((np.isfinite(array) & (array > 0)).all())
    if not valid:
        raise ValueError(
            f"mode_weights must be one of {names} or {count} positive numbers, one for each mode, "
            f"not {weights!r}."
        )
    if isinstance(weights, str) and weights == "stacking" and not held_out:
        raise ValueError('mode_weights="stacking" needs data to predict. Give it as held_out.')


def mode_weights(weighting: Any, scores: list[Any], members: list[list[int]]) -> np.ndarray:
    """Weights that sum to one, from each distinct mode's score.

    A score is a log mass with its error, a log evidence, or the held-out log densities. ``members``
    lists the requested modes that each distinct one stands for, whose given weights it collects.
    """
    if not isinstance(weighting, str):
        weights = np.array([np.asarray(weighting, float)[each].sum() for each in members])
        return weights / weights.sum()
    if weighting == "mass" and len(scores) > 1:
        return scipy.special.softmax(np.array(scores)[:, 0])
    if weighting == "evidence":
        return scipy.special.softmax(np.array(scores))
    if weighting == "stacking":
        return stacking(np.stack(scores))
    return np.full(len(members), 1 / len(members))


def lightest(weights: np.ndarray, total: float) -> np.ndarray:
    """Which are the lightest modes, that together weigh less than this."""
    order = np.argsort(weights)
    return (np.cumsum(weights[order]) < total)[np.argsort(order)]


def weight_errors(weights: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The standard errors of weights whose logs had these independent errors before normalising."""
    jacobian = np.diag(weights) - np.outer(weights, weights)
    return np.sqrt(jacobian**2 @ errors**2)
