"""The result of a conflict check, and its verdict in words."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

SITE_PREFIX = "site "
"""What the name of a site's row in a check's table begins with."""

_MEANING = {
    "compatible": "No sign of conflict; the least usual statistic is",
    "wide": "The prior is wider than the data, but not in the wrong place; seen in",
    "misplaced": "The prior is in the wrong place; seen in",
}


@dataclass(frozen=True, eq=False)
class ConflictCheck:
    """The result of :func:`prior_conflict` and :func:`divergence_conflict`.

    Attributes:
        p_value: adjusted for the number of statistics and sites.
        mcse: its Monte Carlo standard error.
        statistic: the row of `table` behind the verdict.
        verdict: "compatible", "wide" or "misplaced".
        table: each statistic's `observed` value, unadjusted `p_value` and `reference` draws. A
            site's row, such as "site slope", has what the data say and draws from the prior.
        sites: the sites at fault, worst first. For a net they are layers.
        site_table: for each `site`, its least usual `quantity` with that one's score `z`, the
            prior's central 95% (`prior_low`, `prior_high`), the `posterior` mean, and what the
            data say alone (`data`, `data_sd`), which is NaN if the fit does not tell. None if the
            sites were not checked.
        skipped: each site that could not be checked, with the reason.
    """

    p_value: float
    mcse: float
    statistic: str
    verdict: str
    table: xr.Dataset
    sites: tuple[str, ...] = ()
    site_table: xr.Dataset | None = None
    skipped: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        notes = (f"Not checked: {name!r}, {reason}." for name, reason in self.skipped.items())
        return "\n  ".join([self._finding(), *notes])

    def _finding(self) -> str:
        row, count = self.table.sel(statistic=self.statistic), self.table.sizes["statistic"]
        head = f"p = {self.p_value:.3g} ± {self.mcse:.1g}"
        head += f", adjusted for {count} statistics" if count > 1 else ""
        if self.sites and self.site_table is not None:
            lines = [_describe(self.site_table.sel(site=site)) for site in self.sites]
            where = ", ".join(map(repr, self.sites))
            return "\n  ".join([f"{head}. The prior of {where} is in the wrong place.", *lines])
        low, high = np.quantile(row["reference"], [0.025, 0.975])
        return (
            f"{head}. {_MEANING[self.verdict]} {self.statistic!r}: observed "
            f"{float(row['observed']):.4g}, where the prior expects {low:.4g} to {high:.4g}."
        )


def _describe(row: xr.Dataset) -> str:
    low, high, data, sd, posterior = (
        float(row[name]) for name in ("prior_low", "prior_high", "data", "data_sd", "posterior")
    )

    def number(value: float, spread: float) -> str:
        """To the second digit of the spread."""
        decimals = 1 - int(np.floor(np.log10(max(spread, 1e-300))))
        return f"{round(value, decimals):.{max(decimals, 0)}f}" if decimals < 8 else f"{value:.3g}"

    spread = (high - low) / 4
    expected = f"{number(low, spread)} to {number(high, spread)}"
    if np.isfinite(data):
        found = f"the data say {number(data, sd)} ± {number(sd, sd)}"
    else:
        found = (
            f"the data pull it {'up' if row['z'] > 0 else 'down'}, to {number(posterior, spread)}"
        )
    return f"{row['quantity'].item()}: the prior expected {expected}; {found}."


def binomial_error(p_value: float, num_draws: float) -> float:
    """The standard error of a simulated p-value; it stays positive at p = 1."""
    return float(np.sqrt(p_value * max(1 - p_value, 1 / num_draws) / num_draws))


def table_of(
    names: list[str], observed: np.ndarray, p_values: np.ndarray, reference: np.ndarray
) -> xr.Dataset:
    return xr.Dataset(
        {
            "observed": ("statistic", observed),
            "p_value": ("statistic", p_values),
            "reference": (("statistic", "draw"), reference),
        },
        coords={"statistic": names},
    )
