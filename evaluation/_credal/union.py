"""The union of the members' regions, and whether they differ beyond Monte Carlo error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import chdtrc, ndtri

from pp_bounded.evaluation._convergence import mean_error
from pp_bounded.evaluation._draws import check_share, draw_weights, weighted_mean, weighted_variance
from pp_bounded.evaluation._hdr.density import is_distribution
from pp_bounded.evaluation._hdr.dispatch import hdr, read_values
from pp_bounded.evaluation._hdr.regions import HDR, LabelSet
from pp_bounded.evaluation._predictions import read_probs

from .credal_set import check_same_inputs, members_of

_FALSE_ALARM = 0.001
# Fewer values than this are taken as given, like a mixture's components, and not as a sample.
_LEAST_DRAWS = 20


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
    if all(isinstance(region, LabelSet) for region in regions.values()):
        check_same_inputs({name: region.included for name, region in regions.items()})
        union = LabelSet._union(regions)
        if len(sampled) < len(regions):
            return union
        return union._agreeing(_labels_agree([read_probs(draws) for draws, _ in sampled]))
    if any(isinstance(region, LabelSet) for region in regions.values()):
        raise ValueError("Some members give labels and others intervals; supply one kind.")
    check_same_inputs({name: region._inputs for name, region in regions.items()})
    joined = HDR._union(regions)
    if len(sampled) < len(regions):
        return joined
    count, width = np.asarray(joined.count), np.asarray(joined.width)
    gap = np.minimum(count * _chance_gap(sampled, width / count, prob), width / 2)
    return joined._agreeing(np.asarray(joined.disagreement) * width < gap)


def mean_and_error(draws: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    mean = weighted_mean(draws.values, draw_weights(draws))
    sampled = (
        draws.sizes["draw"] >= 4 and draws.sizes["chain"] * draws.sizes["draw"] >= _LEAST_DRAWS
    )
    return mean, mean_error(draws) if sampled else np.zeros_like(mean)


def means_differ(mean: np.ndarray, error: np.ndarray, num_tests: int = 1) -> np.ndarray:
    """Cochran's test that the members, along the first axis, estimate one and the same value."""
    if len(mean) == 1:
        return np.zeros(mean.shape[1:], bool)
    precision = np.maximum(error, 1e-12 * np.abs(mean).max(0) + 1e-100) ** -2.0
    pooled = np.sum(precision * mean, 0) / precision.sum(0)
    misfit = np.sum(precision * (mean - pooled) ** 2, 0)
    return np.asarray(chdtrc(len(mean) - 1, misfit) < _FALSE_ALARM / num_tests)


def _labels_agree(members: Sequence[xr.DataArray]) -> np.ndarray:
    """For each input, whether draws of class probabilities could share their mean."""
    mean, error = np.array([mean_and_error(draws) for draws in members]).swapaxes(0, 1)
    return np.asarray(~means_differ(mean, error, mean.shape[-1]).any(-1))


def _chance_gap(
    members: Sequence[tuple[xr.DataArray, np.ndarray | None]], width: np.ndarray, prob: float
) -> np.ndarray:
    """The length of an interval that chance alone could leave out of some member's.

    Each member is its draws and, if they are the means of Gaussians, their sds. `width` is that
    of one interval. The result is zero at inputs where the members' means differ.
    """
    tail = (1 - prob) / 2
    z = -ndtri(tail)
    figures = []
    whole: np.ndarray | bool = True
    for draws, sd in members:
        mean, error = mean_and_error(draws)
        if sd is not None:
            at_end, whole = 1.3 * np.hypot(error, z * mean_and_error(draws.copy(data=sd))[1]), False
        else:
            # A Gaussian's quantile, with no credit for draws that are better than independent.
            weights = draw_weights(draws)
            variance = np.maximum(weighted_variance(draws.values, weights), 1e-300)
            share = np.maximum(error**2 / variance, np.sum(weights**2))
            density = np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi) * 2 * z / np.maximum(width, 1e-300)
            at_end = np.sqrt(tail * (1 - tail) * share) / density
            whole = whole & np.all(draws.values == np.rint(draws.values), axis=(0, 1))
        figures.append((mean, error, at_end))
    means, errors, at_ends = np.array(figures).swapaxes(0, 1)
    # At each of the two ends the members span a range; allow for its mean and three of its sds.
    count = len(members)
    ranges = 4 * ndtri((count - 0.375) / (count + 0.25)) + 3.7
    # An end of a region of counts moves by whole steps.
    gap = ranges * np.max(at_ends, axis=0) + 2 * np.asarray(whole)
    return np.where(means_differ(means, errors), 0.0, gap)
