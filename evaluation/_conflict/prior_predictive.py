"""The prior-predictive check of Evans and Moshonov.

Its p-value is the prior-predictive probability of a statistic whose density is no higher than that
of the observed one. The real data set is pooled with the simulated ones and all are scored by one
rule, so without conflict its rank is uniform, however rough the density estimate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded.evaluation._conformal import least_scores
from pp_bounded.evaluation._draws import (
    as_array,
    as_draws,
    as_numbers,
    check_share,
    draw_weights,
    find_group,
    find_variable,
    groups_of,
    in_order_of,
    read_draws,
    template_of,
    unmasked,
)

from .check import SITE_PREFIX, ConflictCheck, binomial_error, table_of
from .sites import (
    DETERMINISTIC,
    SiteChecks,
    at_least_one,
    can_check_sites,
    check_sites,
    unchecked_sites,
)
from .statistics import Statistic, summarise
from .surprise import jackknife_error, p_values

# The sites' part of the false alarms, when the data's statistics are checked too.
_SITES_SHARE = 0.75
# Beyond this, a simulated value's square overflows.
_LARGEST = 1e150


def weights_name(site: str) -> str:
    """The coordinate of `observed_data` that says how many times each observation counts."""
    return f"{site}_scale"


class _Observed(NamedTuple):
    """An observed site's simulated data sets, its real one, and how often each entry counts."""

    simulated: xr.DataArray
    real: np.ndarray
    weights: np.ndarray


def prior_conflict(
    idata: Any,
    statistic: Any = None,
    *,
    y: Any = None,
    x: Any = None,
    var_name: str | None = None,
    false_alarm: float = 0.05,
) -> ConflictCheck:
    """Whether the data are surprising under the prior, in what respect, and whose prior it is.

    Statistics of the data are compared with those of data sets drawn from the prior. If the
    inference data has `prior` and `posterior` groups, each site is checked as well. Masked
    observations are left out, and scaled ones count as often as their scale says. What a flat or
    overflowing prior leaves unchecked is listed in the result's `skipped`.

    Args:
        idata: inference data with `prior_predictive` and `observed_data`, or independent
            prior-predictive draws laid out (chain, draw, row, ...).
        statistic: "mean", "spread", "association", "frequencies", "sites", a function from one
            data set to a number, or a list or name → function mapping of several. By default,
            all the built-in ones that suit the data; with `y` or `var_name`, all but "sites".
        y: the observations, in place of `observed_data`.
        x: the inputs, one row per observation, in place of `constant_data`.
        var_name: the observed site to check; by default all of them.
        false_alarm: the p-value above which the verdict is "compatible".

    >>> rng = np.random.default_rng(0)
    >>> simulated = rng.normal(size=(1, 999, 1)) + rng.normal(size=(1, 999, 10))
    >>> check = prior_conflict(simulated, y=8 + rng.normal(size=10))
    >>> check.p_value, check.statistic, check.verdict
    (0.001, 'mean', 'misplaced')
    """
    check_share(false_alarm, "false_alarm")
    groups = groups_of(idata) or {}
    asked, others = _without_sites(statistic)
    by_default = statistic is None and y is None and var_name is None and can_check_sites(groups)
    sites = check_sites(groups) if asked or by_default else None
    if asked and sites is None:
        raise ValueError("No continuous site has usable draws in both 'prior' and 'posterior'.")
    skipped = unchecked_sites(groups) if asked or by_default else {}
    if sites is not None and asked and not others:
        if y is not None or x is not None or var_name is not None:
            raise ValueError(
                '"sites" reads only the prior and posterior; leave y, x and var_name out.'
            )
    elif statistic is None and (reason := _why_not_simulated(groups, false_alarm)):
        if sites is None:
            raise ValueError(
                f"Nothing can be checked: not the sites {list(skipped)}, and not the data, since "
                f"{reason}. Give narrower, proper priors."
            )
        skipped |= {str(name): f"since {reason}" for name in groups["observed_data"]}
    else:
        observed = _read_observed(idata, y, var_name)
        level = false_alarm if sites is None else at_least_one(false_alarm, 1 - _SITES_SHARE)
        check = _of_statistics(observed, groups, others, x, false_alarm, level)
        check = check if sites is None else _joined(check, sites, false_alarm)
        return replace(check, skipped=skipped)
    check = _of_sites(sites, groups["prior"].sizes["draw"], false_alarm, false_alarm)
    return replace(check, skipped=skipped)


def _least_draws(false_alarm: float) -> float:
    return least_scores(min(false_alarm, 0.05))


def _finite_sets(groups: dict[str, xr.Dataset]) -> xr.DataArray:
    """Which simulated data sets have not overflowed, and come from draws that have not.

    The real one is like them in that, so its rank among these alone is uniform too.
    """
    simulated, prior = groups["prior_predictive"], groups.get("prior", xr.Dataset())
    real = groups.get("observed_data", xr.Dataset())
    arrays = [_unhidden(v, real[name]) if name in real else v for name, v in simulated.items()]
    if prior.sizes.get("draw") == simulated.sizes["draw"]:
        arrays += [v for v in prior.values() if not v.attrs.get(DETERMINISTIC)]
    finite = xr.ones_like(simulated["draw"], bool)
    for array in (array for array in arrays if array.dtype.kind == "f"):
        bound = min(_LARGEST, float(np.finfo(array.dtype).max))
        finite &= (abs(array) <= bound).all(set(array.dims) - {"draw"})
    return finite


def _why_not_simulated(groups: dict[str, xr.Dataset], false_alarm: float) -> str | None:
    if not {"prior", "observed_data"} <= set(groups):
        return None
    if "prior_predictive" not in groups:
        return "no data were drawn from the prior, which a flat one does not allow"
    finite = _finite_sets(groups)
    if not finite.all() and finite.sum() < _least_draws(false_alarm):
        return "nearly all the data sets drawn from the prior overflow"
    return None


def _without_sites(statistic: Any) -> tuple[bool, Any]:
    """Whether "sites" is among the statistics, and the others."""
    if isinstance(statistic, Mapping):
        others: Any = {name: one for name, one in statistic.items() if one != "sites"}
    elif isinstance(statistic, Sequence):
        statistic = [statistic] if isinstance(statistic, str) else statistic
        others = [one for one in statistic if one != "sites"]
    else:
        return False, statistic
    return len(others) < len(statistic), others


def _of_sites(sites: SiteChecks, num_draws: int, level: float, naming: float) -> ConflictCheck:
    rows = sites.table()
    names = [SITE_PREFIX + site for site in rows["site"].values]
    observed = rows["data"].fillna(rows["posterior"]).values
    table = table_of(names, observed, rows["p_value"].values, sites.prior_draws(num_draws))
    at_fault = sites.at_fault(naming)
    chosen = SITE_PREFIX + at_fault[0] if at_fault else names[0]
    verdict = "misplaced" if sites.p_value <= level else "compatible"
    return ConflictCheck(sites.p_value, sites.mcse, chosen, verdict, table, at_fault, rows)


def _joined(data: ConflictCheck, sites: SiteChecks, false_alarm: float) -> ConflictCheck:
    """One check of two, which share the false alarms.

    If the statistics have found the prior misplaced, the sites have all of them for naming it.
    """
    level = at_least_one(false_alarm, _SITES_SHARE)
    naming = false_alarm if data.verdict == "misplaced" else level
    own = _of_sites(sites, data.table.sizes["draw"], level, naming)
    parts = [(data, 1 / (1 - _SITES_SHARE)), (own, 1 / _SITES_SHARE)]
    least, factor = min(parts, key=lambda part: at_least_one(part[0].p_value, part[1]))
    p_value = at_least_one(least.p_value, factor)
    ranks = {"misplaced": 0, "wide": 1, "compatible": 2}
    first = min(data, own, key=lambda check: ranks[check.verdict])
    return replace(
        own,
        p_value=p_value,
        mcse=least.mcse * factor * (1 - least.p_value) ** (factor - 1),
        statistic=(least if first.verdict == "compatible" else first).statistic,
        verdict=first.verdict,
        table=xr.concat(
            [data.table, own.table.assign_coords(weight=data.table["weight"])], "statistic"
        ),
    )


def _of_statistics(
    sites: dict[str, _Observed],
    groups: dict[str, xr.Dataset],
    statistic: Any,
    x: Any,
    false_alarm: float,
    level: float,
) -> ConflictCheck:
    """The verdict is given at ``level``, which may be only a part of ``false_alarm``."""
    weights = draw_weights(next(iter(sites.values())).simulated).ravel()
    num_draws = 1 / np.sum(weights**2)
    need = _least_draws(false_alarm)
    if num_draws < need - 1e-6:
        raise ValueError(
            f"Too few prior-predictive draws: {num_draws:.0f}. Supply at least {need:.0f}, laid "
            "out (chain, draw, row, ...); a thousand or more give a steady p-value."
        )
    statistics: list[Statistic] = []
    for site, (draws, real, counts) in sites.items():
        sets = np.concatenate([real[None], draws.values.reshape(-1, *real.shape)])
        rows = counts.reshape(len(np.atleast_1d(real)), -1).sum(1) > 0
        if not rows.all():
            sets, counts = sets[:, rows], counts[rows]
        inputs = _read_inputs(x, groups, draws, rows)
        found = summarise(sets, counts, inputs, statistic, "probs" in groups.get("predictions", ()))
        prefix = f"{site}: " if len(sites) > 1 else ""
        statistics += [one._replace(name=prefix + one.name) for one in found]

    values = np.array([one.values for one in statistics])
    # The real data set, first, counts as one draw.
    share = np.append(1 / num_draws, weights)
    scored = np.array([_on_natural_scale(one) for one in statistics])
    single, adjusted = p_values(scored, share)
    p_value = float(adjusted.min())
    error = max(binomial_error(p_value, num_draws), jackknife_error(scored, share))
    chosen, verdict = _judge(statistics, adjusted, level)
    table = table_of([one.name for one in statistics], values[:, 0], single, values[:, 1:])
    table = table.assign_coords(weight=("draw", weights))
    return ConflictCheck(p_value, error, statistics[chosen].name, verdict, table)


def _read_observed(idata: Any, y: Any, var_name: str | None) -> dict[str, _Observed]:
    groups = groups_of(idata)
    if groups is not None:
        simulated = find_group(groups, "prior_predictive")
        if not (finite := _finite_sets(groups)).all() and finite.any():
            simulated = simulated.isel(draw=finite.values)
    if y is not None:
        pairs = {"y": (read_draws(idata if groups is None else simulated, var_name), y)}
    elif groups is None:
        raise ValueError("Pass the observations as y, or inference data with 'observed_data'.")
    else:
        real = find_group(groups, "observed_data")
        names = [var_name] if var_name else [str(name) for name in real if name in simulated]
        if not names:
            raise ValueError(
                f"prior_predictive has {list(simulated)} and observed_data {list(real)}. "
                "Supply the same site in both."
            )
        found = {n: (find_variable(simulated, n), find_variable(real, n)) for n in names}
        pairs = {
            name: (as_draws(_unhidden(draws, data)), data)
            for name, (draws, data) in found.items()
            if data.size
        }
    sites = {}
    for name, (draws, data) in pairs.items():
        one = template_of(draws)
        data, counts = unmasked(in_order_of(one, data))
        scales = getattr(data, "coords", {}).get(weights_name(str(draws.name)), 1.0)
        observed = as_numbers(data, f"The observed {name!r}")
        # ArviZ stores a scalar observation with shape (1,).
        if observed.shape != one.shape and not observed.size == one.size == 1:
            raise ValueError(
                f"The observed {name!r} has shape {observed.shape}, but each simulated data set "
                f"{one.shape}. Draw the prior predictive at the observed inputs."
            )
        sites[name] = _Observed(draws, observed, counts * np.asarray(scales, float))
    return sites


def _unhidden(simulated: xr.DataArray, real: xr.DataArray) -> xr.DataArray:
    """Under a mask the simulated values may be NaN too."""
    real = in_order_of(template_of(simulated), real)
    if real.isnull().any() and all(simulated.sizes.get(dim) == n for dim, n in real.sizes.items()):
        return simulated.where(real.notnull().variable, 0)
    return simulated


def _read_inputs(
    x: Any, groups: dict[str, xr.Dataset], draws: xr.DataArray, rows: np.ndarray
) -> np.ndarray | None:
    """(row, feature) for the rows that are not masked, in the order of the simulated `draws`."""
    num_rows = len(rows)
    if x is not None:
        if np.shape(x)[:1] != (num_rows,):
            raise ValueError(f"x has shape {np.shape(x)}; supply {num_rows} rows, as y has.")
        columns = [x] if as_array(x).size else []
    else:
        columns = [
            array
            for array in groups.get("constant_data", xr.Dataset()).values()
            if array.shape[:1] == (num_rows,) and array.size and array.dtype.kind in "biuf"
        ]
    columns = [as_array(in_order_of(draws, column))[rows] for column in columns]
    flat = [as_numbers(column, "x").reshape(rows.sum(), -1) for column in columns]
    return np.hstack(flat, dtype=float) if flat else None


def _on_natural_scale(statistic: Statistic) -> np.ndarray:
    """A spread is judged by its log: ten times too small is as odd as ten times too large."""
    values = statistic.values
    if statistic.kind != "spread" or not values.any():
        return values
    return np.log(np.maximum(values, values[values > 0].min() / 2))


def _judge(
    statistics: list[Statistic], adjusted: np.ndarray, false_alarm: float
) -> tuple[int, str]:
    order = np.argsort(adjusted, kind="stable")
    conflicting = [int(number) for number in order if adjusted[number] <= false_alarm]
    if not conflicting:
        return int(order[0]), "compatible"
    misplaced = [number for number in conflicting if not _shows_only_width(statistics[number])]
    # A wrong slope changes the spread too, so the spread is named only if nothing else explains it.
    misplaced.sort(key=lambda number: statistics[number].kind in ("spread", "balance"))
    return (misplaced[0], "misplaced") if misplaced else (conflicting[0], "wide")


def _shows_only_width(statistic: Statistic) -> bool:
    """A wide prior gives too much spread, or data sets that are nearly all of one label."""
    observed, reference = statistic.values[0], statistic.values[1:]
    below = np.mean(reference < observed)
    if statistic.kind == "spread":
        return bool(below < 0.5)
    if statistic.kind == "balance":
        return bool(below > 0.5)
    return statistic.kind == "frequency" and bool(0.02 < below < 0.98)
