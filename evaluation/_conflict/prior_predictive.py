"""The prior-predictive check of Evans and Moshonov.

Its p-value is the prior-predictive probability of a statistic whose density is no higher than that
of the observed one. The real data set is pooled with the simulated ones and all are scored by one
rule, so without conflict its rank is uniform, however rough the density estimate.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded.evaluation._draws import (
    as_draws,
    as_numbers,
    check_share,
    draw_weights,
    find_group,
    find_variable,
    groups_of,
    read_draws,
    template_of,
)

from .statistics import Statistic, summarise
from .surprise import jackknife_error, p_values

_MEANING = {
    "compatible": "No sign of conflict; the least usual statistic is",
    "wide": "The prior is wider than the data, but not in the wrong place; seen in",
    "misplaced": "The prior is in the wrong place; seen in",
}


@dataclass(frozen=True, eq=False)
class ConflictCheck:
    """The result of :func:`prior_conflict` and :func:`divergence_conflict`.

    Attributes:
        p_value: adjusted for the number of statistics; at least 1/(draws + 1).
        mcse: its Monte Carlo standard error.
        statistic: the one behind the verdict.
        verdict: "compatible", "wide" or "misplaced".
        table: each statistic's `observed` value, unadjusted `p_value` and `reference` draws.
    """

    p_value: float
    mcse: float
    statistic: str
    verdict: str
    table: xr.Dataset

    def __repr__(self) -> str:
        row, count = self.table.sel(statistic=self.statistic), self.table.sizes["statistic"]
        low, high = np.quantile(row["reference"], [0.025, 0.975])
        return (
            f"p = {self.p_value:.3g} ± {self.mcse:.1g}"
            + (f", adjusted for {count} statistics" if count > 1 else "")
            + f". {_MEANING[self.verdict]} {self.statistic!r}: observed "
            f"{float(row['observed']):.4g}, where the prior expects {low:.4g} to {high:.4g}."
        )


def binomial_error(p_value: float, num_draws: float) -> float:
    """The standard error of a simulated p-value; it stays positive at p = 1."""
    return float(np.sqrt(p_value * max(1 - p_value, 1 / num_draws) / num_draws))


def prior_conflict(
    idata: Any,
    statistic: Any = None,
    *,
    y: Any = None,
    x: Any = None,
    var_name: str | None = None,
    false_alarm: float = 0.05,
) -> ConflictCheck:
    """Whether the data are surprising under the prior, and in what respect.

    Args:
        idata: inference data with `prior_predictive` and `observed_data`, or independent
            prior-predictive draws laid out (chain, draw, row, ...).
        statistic: "mean", "spread", "association", "frequencies", a function from one data set
            to a number, or a list or name → function mapping of several. By default, all the
            built-in ones that suit the data.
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
    sites = _read_sites(idata, y, var_name)
    weights = draw_weights(next(iter(sites.values()))[0]).ravel()
    num_draws = 1 / np.sum(weights**2)
    need = max(19, np.ceil(1 / false_alarm - 1 - 1e-9))
    if num_draws < need - 1e-6:
        raise ValueError(
            f"Too few prior-predictive draws: {num_draws:.0f}. Supply at least {need:.0f}, laid "
            "out (chain, draw, row, ...); a thousand or more give a steady p-value."
        )
    statistics: list[Statistic] = []
    for site, (draws, observed) in sites.items():
        sets = np.concatenate([observed[None], draws.values.reshape(-1, *observed.shape)])
        inputs = _read_inputs(x, groups, len(np.atleast_1d(observed)))
        found = summarise(sets, inputs, statistic, "probs" in groups.get("predictions", ()))
        prefix = f"{site}: " if len(sites) > 1 else ""
        statistics += [one._replace(name=prefix + one.name) for one in found]

    values = np.array([one.values for one in statistics])
    # The real data set, first, counts as one draw.
    share = np.append(1 / num_draws, weights)
    scored = np.array([_on_natural_scale(one) for one in statistics])
    single, adjusted = p_values(scored, share)
    p_value = float(adjusted.min())
    error = max(binomial_error(p_value, num_draws), jackknife_error(scored, share))
    chosen, verdict = _judge(statistics, adjusted, false_alarm)
    table = xr.Dataset(
        {
            "observed": ("statistic", values[:, 0]),
            "p_value": ("statistic", single),
            "reference": (("statistic", "draw"), values[:, 1:]),
        },
        coords={"statistic": [one.name for one in statistics], "weight": ("draw", weights)},
    )
    return ConflictCheck(p_value, error, statistics[chosen].name, verdict, table)


def _read_sites(
    idata: Any, y: Any, var_name: str | None
) -> dict[str, tuple[xr.DataArray, np.ndarray]]:
    """Site → (simulated data sets, the real one)."""
    groups = groups_of(idata)
    if y is not None:
        group = None if groups is None else "prior_predictive"
        pairs = {"y": (read_draws(idata, var_name, group), y)}
    elif groups is None:
        raise ValueError("Pass the observations as y, or inference data with 'observed_data'.")
    else:
        simulated, real = (find_group(groups, g) for g in ("prior_predictive", "observed_data"))
        names = [var_name] if var_name else [str(name) for name in real if name in simulated]
        if not names:
            raise ValueError(
                f"prior_predictive has {list(simulated)} and observed_data {list(real)}. "
                "Supply the same site in both."
            )
        pairs = {
            name: (as_draws(find_variable(simulated, name)), find_variable(real, name))
            for name in names
        }
    sites = {}
    for name, (draws, data) in pairs.items():
        one = template_of(draws)
        if isinstance(data, xr.DataArray) and set(data.dims) == set(one.dims):
            data = data.transpose(*one.dims)
        observed = as_numbers(data, f"The observed {name!r}")
        # ArviZ stores a scalar observation with shape (1,).
        if observed.shape != one.shape and not observed.size == one.size == 1:
            raise ValueError(
                f"The observed {name!r} has shape {observed.shape}, but each simulated data set "
                f"{one.shape}. Draw the prior predictive at the observed inputs."
            )
        sites[name] = (draws, observed)
    return sites


def _read_inputs(x: Any, groups: dict[str, xr.Dataset], num_rows: int) -> np.ndarray | None:
    if x is not None:
        if np.shape(x)[:1] != (num_rows,):
            raise ValueError(f"x has shape {np.shape(x)}; supply {num_rows} rows, as y has.")
        columns = [x]
    else:
        columns = [
            array.values
            for array in groups.get("constant_data", xr.Dataset()).values()
            if array.shape[:1] == (num_rows,) and array.dtype.kind in "biuf"
        ]
    flat = [as_numbers(column, "x").reshape(num_rows, -1) for column in columns]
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
