"""The prior-to-posterior divergence check of Nott et al.

A prior conflicts with the data if they move it further than data drawn from it would.
"""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy.linalg import eigh

from pp_bounded.evaluation._conformal import least_scores
from pp_bounded.evaluation._draws import as_numbers, check_share, draw_weights
from pp_bounded.evaluation._gaussian import (
    Gaussian,
    Source,
    choose_sites,
    moments,
    read_prior,
    read_source,
    site_draws,
)

from .check import SITE_PREFIX, ConflictCheck, binomial_error, table_of
from .surprise import upper_p_values


def divergence(
    posterior: Any,
    prior: Any = None,
    *,
    order: float = 1.0,
    dense: bool = False,
    var_name: str | Sequence[str] | None = None,
) -> float:
    """The Rényi divergence of the posterior from the prior, in nats; order 1 is KL(post ‖ prior).

    It is exact for :class:`Gaussian` arguments. Draws stand for the Gaussian with their moments.

    Args:
        posterior, prior: inference data, draws, a site → draws mapping or a :class:`Gaussian`.
            The prior defaults to the posterior's `prior` group.
        order: positive. Above 1 the divergence is infinite if the posterior is too wide.
        dense: keep the draws' correlations; needs more draws than dimensions.
        var_name: the sites to take; by default those that a Gaussian names, or else all.

    >>> divergence(Gaussian(2.0, 1.0), Gaussian(0.0, 1.0))
    2.0
    """
    if not 0 < order < np.inf:
        raise ValueError(f"order must be positive and finite, but is {order}; 1 gives KL.")
    sources = [read_source(posterior, "posterior"), read_prior(posterior, prior)]
    sites = choose_sites(sources, var_name)
    per_site = [np.array(moments(sources, site)) for site in sites]
    for site, rows in zip(sites, per_site, strict=True):
        if rows[[1, 3]].min() <= 0:
            raise ValueError(
                f"Some draws of {site!r} never vary, so they have no density. "
                "Check that the chain moved, or leave the site out with var_name."
            )
    mean, variance, prior_mean, prior_variance = np.concatenate(per_site, axis=1)
    if dense:
        pairs = zip(sources, (variance, prior_variance), strict=True)
        ratio, basis = eigh(*(_covariance(one, sites, own, sources[0]) for one, own in pairs))
        shift = basis.T @ (mean - prior_mean)
    else:
        ratio, shift = variance / prior_variance, (mean - prior_mean) / np.sqrt(prior_variance)
    # In these coordinates the prior is N(0, I) and the posterior is N(shift, diag(ratio)).
    if order == 1:
        return float(0.5 * np.sum(shift**2 + ratio - 1 - np.log(ratio)))
    excess = (order - 1) * (1 - ratio)
    if excess.min() <= -1:
        return np.inf
    terms = order * shift**2 / (1 + excess) - np.log1p(excess) / (order - 1) - np.log(ratio)
    return float(0.5 * terms.sum())


def _covariance(
    source: Source, sites: list[str], variance: np.ndarray, first: Source
) -> np.ndarray:
    if isinstance(source, Gaussian):
        return np.diag(variance)
    arrays = [site_draws(source, site, first) for site in sites]
    weights = draw_weights(arrays[0]).ravel()
    if len(weights) <= len(variance) + 1:
        raise ValueError(
            f"Too few draws for dense=True: {len(weights)} in {len(variance)} dimensions. "
            "Supply more, or use dense=False."
        )
    flat = np.hstack([array.values.reshape(len(weights), -1) for array in arrays])
    covariance = np.atleast_2d(np.cov(flat.T, aweights=weights))
    if np.linalg.eigvalsh(covariance / np.outer(variance**0.5, variance**0.5))[0] < 1e-10:
        raise ValueError(
            "The draws' covariance is singular. Leave deterministic sites out with var_name."
        )
    return covariance


def divergence_conflict(
    posterior: Any,
    refits: Iterable[Any],
    prior: Any = None,
    *,
    false_alarm: float = 0.05,
    **options: Any,
) -> ConflictCheck:
    """How often data drawn from the prior move it at least as far as the real data did.

    Args:
        posterior: the fit to the real data: anything that :func:`divergence` takes, or the
            divergence itself.
        refits: the same for each data set drawn from the prior predictive, fitted in the same way.
            A generator keeps one fit in memory at a time. n refits resolve p down to 1/(n + 1).
        prior: as for :func:`divergence`; one prior serves all the fits.
        false_alarm: the p-value at or under which the verdict is "misplaced".
        options: passed to :func:`divergence`.

    >>> divergence_conflict(9.5, np.linspace(0, 5, 99)).p_value
    0.01
    """
    check_share(false_alarm, "false_alarm")
    if isinstance(posterior, Real) or getattr(posterior, "shape", None) == ():
        if prior is not None or options:
            raise ValueError("The divergences are already numbers; leave out prior and options.")
        if not hasattr(refits, "__array__"):
            refits = list(refits)
        observed, values = float(as_numbers(posterior, "posterior")), refits
    else:
        prior = read_prior(posterior, prior)
        observed = divergence(posterior, prior, **options)
        values = [divergence(refit, prior, **options) for refit in refits]
        if not np.isfinite([observed, *values]).all():
            raise ValueError("Some divergences of this order are infinite; use order ≤ 1.")
    reference = as_numbers(values, "refits").ravel().astype(float)
    if len(reference) < least_scores(false_alarm):
        raise ValueError(
            f"Too few refits: {len(reference)} can never give p ≤ {false_alarm}. "
            f"Supply at least {least_scores(false_alarm)}, or raise false_alarm."
        )
    return refitted_conflict(np.append(observed, reference), {}, false_alarm)


def refitted_conflict(
    divergences: np.ndarray, by_site: Mapping[str, np.ndarray], false_alarm: float
) -> ConflictCheck:
    """The divergence check with a score for each site; large scores count against the prior.

    Each array has the real data's value first, and then the refits'. A divergence alone would
    drown one site's conflict in what the data teach about the others, if there are any.
    """
    rows = {SITE_PREFIX + site: scores for site, scores in by_site.items() if len(by_site) > 1}
    rows["divergence"] = divergences
    values = as_numbers(list(rows.values()), "The refits' scores").astype(float)
    single, adjusted = upper_p_values(values)
    p_value, of_site = float(adjusted.min()), dict(zip(by_site, adjusted, strict=False))
    return ConflictCheck(
        p_value,
        binomial_error(p_value, values.shape[1] - 1),
        list(rows)[adjusted.argmin()],
        "misplaced" if p_value <= false_alarm else "compatible",
        table_of(list(rows), values[:, 0], single, values[:, 1:]),
        tuple(s for s in sorted(of_site, key=of_site.__getitem__) if of_site[s] <= false_alarm),
    )
