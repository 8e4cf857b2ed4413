"""The union of the members' regions, and whether they differ beyond Monte Carlo error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import chdtrc, ndtr

from pp_bounded.evaluation._convergence import mean_error
from pp_bounded.evaluation._draws import (
    SAMPLE_DIMS,
    check_share,
    draw_weights,
    sample_coords,
    weighted_mean,
)
from pp_bounded.evaluation._hdr.density import is_distribution
from pp_bounded.evaluation._hdr.dispatch import hdr, read_values
from pp_bounded.evaluation._hdr.intervals import covered
from pp_bounded.evaluation._hdr.regions import HDR, LabelSet
from pp_bounded.evaluation._predictions import read_probs

from .credal_set import check_same_inputs, members_of

_FALSE_ALARM = 0.001
# Fewer values than this are taken as given, like a mixture's components, and not as a sample.
_LEAST_DRAWS = 20
# Each member's draws and, if they are the means of Gaussians, their sds.
_Members = Sequence[tuple[xr.DataArray, np.ndarray | None]]


def ihdr(members: Any, prob: float = 0.95, **options: Any) -> Any:
    """The union of the members' highest density regions; its gaps stay gaps.

    It holds at least `prob` under every member, and so under every mixture of them.

    Args:
        members: a :class:`CredalSet`, or a list or name → member mapping of anything that
            :func:`hdr` takes or returns.
        prob: the mass inside each member's region.
        options: passed to :func:`hdr` for each member.

    >>> from scipy.stats import norm
    >>> ihdr({"low": norm(0), "high": norm(5)})
    HDR(95% of ['low', 'high']: [-1.96, 1.96] ∪ [3.04, 6.96])
    """
    check_share(prob)
    regions: dict[str, Any] = {}
    sampled = []
    reading = {name: value for name, value in options.items() if name != "bounds"}
    for name, member in members_of(members).items():
        if not isinstance(member, HDR | LabelSet):
            given, member = member, hdr(member, prob, **options)
            if not is_distribution(given):
                sampled.append(read_values(given, **reading))
        elif member.prob != prob or options:
            raise ValueError(
                f"Member {name!r} is a finished region with prob={member.prob}. "
                "Pass that prob and no other option, or pass its draws."
            )
        regions[name] = member
    all_sampled = len(sampled) == len(regions)
    if all(isinstance(region, LabelSet) for region in regions.values()):
        check_same_inputs({name: region.included for name, region in regions.items()})
        return LabelSet._union(regions, all_sampled and _labels_agree(sampled))
    if any(isinstance(region, LabelSet) for region in regions.values()):
        raise ValueError("Some members give labels and others intervals; supply one kind.")
    check_same_inputs({name: region._inputs for name, region in regions.items()})
    common = covered([region._batch for region in regions.values()], times=len(regions))
    return HDR._union(regions, all_sampled and _values_agree(sampled, common))


def _is_sample(draws: xr.DataArray) -> bool:
    return draws.shape[1] >= 4 and draws.shape[0] * draws.shape[1] >= _LEAST_DRAWS


def mean_and_error(draws: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    mean = weighted_mean(draws.values, draw_weights(draws))
    return mean, mean_error(draws) if _is_sample(draws) else np.zeros_like(mean)


def means_differ(mean: np.ndarray, error: np.ndarray, num_tests: int = 1) -> np.ndarray:
    """Cochran's test that the members, along the first axis, estimate one and the same value."""
    if len(mean) == 1:
        return np.zeros(mean.shape[1:], bool)
    precision = np.maximum(error, 1e-12 * np.abs(mean).max(0) + 1e-100) ** -2.0
    pooled = np.sum(precision * mean, 0) / precision.sum(0)
    misfit = np.sum(precision * (mean - pooled) ** 2, 0)
    return np.asarray(chdtrc(len(mean) - 1, misfit) < _FALSE_ALARM / num_tests)


def _labels_agree(members: _Members) -> np.ndarray:
    """For each input, whether draws of class probabilities could share their mean."""
    mean, error = np.stack([mean_and_error(read_probs(draws)) for draws, _ in members], 1)
    return np.asarray(~means_differ(mean, error, mean.shape[-1]).any(-1))


def _values_agree(members: _Members, common: np.ndarray) -> np.ndarray:
    """For each input, whether the members could share their mean and their masses in the tails.

    The tails are those of the regions' `common` intervals. Unlike that of an end, the error of a
    mass is free of the distribution's shape.
    """
    mean, error = np.stack([mean_and_error(draws) for draws, _ in members], 1)
    agree = np.isfinite(common[:, 0, 0]) & ~means_differ(mean, error).ravel()
    for ends in common.swapaxes(0, 1):
        if (at := np.flatnonzero(agree & np.isfinite(ends[:, 0]))).size:
            masses = [_masses(draws, sd, at, ends[at]) for draws, sd in members]
            agree[at] = ~_masses_differ(masses).reshape(3, -1).any(0)
    return agree


def _masses(
    draws: xr.DataArray, sd: np.ndarray | None, at: np.ndarray, ends: np.ndarray
) -> xr.DataArray:
    """Each draw's mass below, above and outside an interval, at some of the flattened inputs."""
    shape, (lower, upper) = (*draws.shape[:2], -1), ends.T
    values = draws.values.reshape(shape).take(at, -1)
    if sd is None:
        below, above = values < lower, values > upper
    else:
        sd = sd.reshape(shape).take(at, -1)
        below, above = ndtr((lower - values) / sd), ndtr((values - upper) / sd)
    masses = np.concatenate([below, above, below + above], -1)
    return xr.DataArray(masses, sample_coords(draws), (*SAMPLE_DIMS, "mass"))


def _masses_differ(members: Sequence[xr.DataArray]) -> np.ndarray:
    """A member may have no draw in a tail, so errors are at least those of the pooled variance."""
    weighed = [(one.values, draw_weights(one)) for one in members]
    mass = np.array([weighted_mean(values, weights) for values, weights in weighed])
    squares = [np.einsum("cd,cdi,cdi->i", weights, values, values) for values, weights in weighed]
    variance = np.mean(squares - mass**2, axis=0).clip(0)
    shares = [np.sum(draw_weights(one) ** 2) * _is_sample(one) for one in members]
    error = np.sqrt(np.outer(shares, variance))
    # Autocorrelation is costly to measure, and can only acquit.
    if (suspect := means_differ(mass, error)).any():
        measured = [mean_and_error(one[..., suspect])[1] for one in members]
        error[:, suspect] = np.maximum(error[:, suspect], measured)
    return means_differ(mass, error)
