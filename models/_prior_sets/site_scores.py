"""The conflict of priors that are narrower than the data, from the model's derivatives.

Such a prior hardly moves, however wrong it is, and the move is lost in Monte Carlo error. The same
score comes precisely from the slope of the rest of the model, which pulls against it.
"""

from contextlib import suppress

import numpy as np
import xarray as xr

from pp_bounded._io.inference_data import Labels, storable

from .problem import Problem

_DRAWS = 32
_MOST_WORK = 5e7  # sites times parameters times terms of the density
_MOST_ENTRIES = 3e5  # of all the parts' Hessians
# With more of its prior's variance gone, a parameter's draws tell its conflict better.
_MOST_CONTRACTION = 0.7
# A curvature whose sd over the draws is more than this share of its mean is no Gaussian's.
_MOST_UNEVENNESS = 0.6


def site_scores(problem: Problem, posterior: xr.Dataset) -> xr.Dataset:
    """Each parameter's score ``z``, with room for the ``estimate`` and ``sd`` of the data alone.

    It is NaN where the method does not apply, as in a large model.
    """
    host, slices = problem.host, problem.host.density.slices
    chosen = np.linspace(0, posterior.sizes["draw"] - 1, max(_DRAWS // posterior.sizes["chain"], 1))
    draws = {name: posterior[storable(name)][:, chosen.astype(int)].values for name in slices}
    by_site = {name: np.full((3, *values.shape[2:]), np.nan) for name, values in draws.items()}
    size = host.density.layout.size
    small = (
        len(slices) * size * problem.structure.num_terms <= _MOST_WORK
        and len(slices) * size**2 <= _MOST_ENTRIES
    )
    if small and not problem.structure.enumeration:
        free = draws | (dict(host.unconstrain(draws)) if host.constrained else {})
        count = posterior.sizes["chain"] * len(chosen)
        positions = np.hstack([free[n].reshape(count, -1) for n in slices if free[n].size])
        part, real = np.empty(size, int), np.empty(size, bool)
        for number, (name, own) in enumerate(slices.items()):
            part[own], real[own] = number + 1, name not in host.constrained
        # The sampler needs only first derivatives, so a model may have no others.
        with suppress(TypeError, RuntimeError), np.errstate(all="ignore"):
            gradient, hessian = problem.simulator.derivatives(positions)
            scores = _scores(gradient.astype(float), hessian.astype(float), part, real)
            for name in (name for name in slices if free[name].shape == draws[name].shape):
                by_site[name][0] = scores[slices[name]].reshape(draws[name].shape[2:])
    (labels := Labels()).adopt(posterior)
    return labels.dataset(by_site, ("moment",)).assign_coords(moment=["z", "estimate", "sd"])


def _scores(
    gradient: np.ndarray, hessian: np.ndarray, part: np.ndarray, real: np.ndarray
) -> np.ndarray:
    """With g the slope of all but a parameter's own prior, H its curvature and P the posterior's,
    the score is E g and its variance is H − H P⁻¹ H.
    """
    scores = np.full(len(part), np.nan)
    if not (np.isfinite(gradient).all() and np.isfinite(hessian).all()):
        return scores
    slope, precision = gradient.mean(0), hessian.mean(0).sum(0)
    for at, own in enumerate(part):
        others = np.arange(len(slope)) != own
        rows, prior = hessian[:, others, at].sum(1), hessian[:, own, at, at]
        if any(one.std() >= _MOST_UNEVENNESS * one.mean() for one in (rows[:, at], prior)):
            continue
        # Scales are held fixed, as in Rao's test: a conflict inflates them, and would hide in them.
        moving = np.flatnonzero(real | (np.arange(len(part)) == at))
        block, row = precision[np.ix_(moving, moving)], rows.mean(0)[moving]
        unit = np.sqrt(np.abs(np.diag(block))) + 1e-300
        values, vectors = np.linalg.eigh(block / np.outer(unit, unit))
        if values[0] < 1e-6:
            continue
        covariance = (vectors / values) @ vectors.T / np.outer(unit, unit)
        # A Newton step from the draws' mean takes out their Monte Carlo error.
        step = covariance @ slope.sum(0)[moving]
        score = row @ step - slope[others, at].sum()
        information = rows[:, at].mean() - row @ covariance @ row
        if 1e-4 * rows[:, at].mean() < information < _MOST_CONTRACTION * prior.mean():
            scores[at] = score / np.sqrt(information)
    return scores
