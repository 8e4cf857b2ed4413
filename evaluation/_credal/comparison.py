"""Every quantity under every prior, in one table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pp_bounded.evaluation._conflict.prior_predictive import prior_conflict
from pp_bounded.evaluation._conflict.sites import can_check_sites, check_sites
from pp_bounded.evaluation._draws import as_dataset, as_draws, element_names, groups_of
from pp_bounded.evaluation._hdr.dispatch import check_layout

from .credal_set import members_of
from .union import ihdr, mean_and_error

UNION = "union"
_MOST_QUANTITIES = 500


def compare_priors(
    members: Any,
    prob: float = 0.95,
    *,
    var_name: str | Sequence[str] | None = None,
    group: str = "posterior",
) -> pd.DataFrame:
    """A table with a row for each `quantity` under each `prior`, and one for their union.

    The columns are the `mean`, its Monte Carlo error `mcse`, the highest density `region`, that
    region's `lower` and `upper` end, and a `verdict`. A prior's verdict is that of
    :func:`prior_conflict`, with the sites at fault. The union's says whether the priors differ by
    more than Monte Carlo error.

    Args:
        members: a :class:`CredalSet`, or a list or mapping of inference data or draws.
        prob: the mass of each region.
        var_name: the variables to show; by default all those of `group`.
        group: where the variables are, such as "predictions".

    >>> rng = np.random.default_rng(0)
    >>> table = compare_priors({"low": rng.normal(0, 1, 4000), "high": rng.normal(9, 1, 4000)})
    >>> table.loc[("draws", "union"), "verdict"]
    'priors differ'
    """
    return compared(members, prob, var_name, group)[0]


def compared(
    members: Any, prob: float, var_name: str | Sequence[str] | None, group: str
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """The table, and the (k, 2) intervals of each of its rows."""
    members = members_of(members)
    if UNION in members:
        raise ValueError(f"The table needs the name {UNION!r} itself. Rename that member.")
    variables = _variables(members, var_name, group)
    verdicts = {name: _verdict(member) for name, member in members.items()}
    rows, intervals = [], []
    for by_prior in variables:
        union, quantities = ihdr(by_prior, prob), element_names(next(iter(by_prior.values())))
        means = {prior: np.reshape(mean_and_error(d), (2, -1)) for prior, d in by_prior.items()}
        for at, quantity in enumerate(quantities):
            verdicts[UNION] = "priors agree" if union._agree.values.flat[at] else "priors differ"
            for prior, region in {**union.members, UNION: union}.items():
                ends = region._batch[at][np.isfinite(region._batch[at, :, 0])]
                mean, error = means[prior][:, at] if prior in means else (np.nan, np.nan)
                figures = (mean, error, _written(ends), ends[0, 0], ends[-1, 1])
                rows.append((quantity, prior, *figures, verdicts[prior]))
                intervals.append(ends)
    columns = ["quantity", "prior", "mean", "mcse", "region", "lower", "upper", "verdict"]
    return pd.DataFrame(rows, columns=columns).set_index(columns[:2]), intervals


def _variables(
    members: dict[str, Any], var_name: str | Sequence[str] | None, group: str
) -> list[dict[str, xr.DataArray]]:
    """For each variable, its draws under the priors that have it."""
    found: dict[str, dict[str, Any]] = {}
    for prior, member in members.items():
        check_layout(member)
        dataset = as_dataset(member, group)
        arrays = {"draws": member} if dataset is None else dict(dataset.data_vars)
        for name, draws in arrays.items():
            if dataset is None or ("draw" in draws.dims and draws.size):
                found.setdefault(str(name), {})[prior] = draws
    names = list(
        found if var_name is None else [var_name] if isinstance(var_name, str) else var_name
    )
    if not names or not set(names) <= set(found):
        raise ValueError(f"var_name must name some of {list(found)}, but is {var_name!r}.")
    # The name "probs" would make label sets of the draws.
    chosen = [
        {
            p: as_draws(d).rename("probability" if name == "probs" else name)
            for p, d in found[name].items()
        }
        for name in names
    ]
    if (count := sum(next(iter(one.values()))[0, 0].size for one in chosen)) > _MOST_QUANTITIES:
        raise ValueError(
            f"The table would have {count:,} quantities, and takes at most {_MOST_QUANTITIES}. "
            'Choose some with var_name or, for a net, compare group="predictions".'
        )
    return chosen


def _verdict(member: Any) -> str:
    groups = groups_of(member) or {}
    text = "not checked"
    if {"prior_predictive", "observed_data"} <= set(groups) or (
        can_check_sites(groups) and check_sites(groups)
    ):
        check = prior_conflict(member, None if "observed_data" in groups else "sites")
        text = check.verdict + (f": {', '.join(check.sites)}" if check.sites else "")
        text += f" (not checked: {', '.join(check.skipped)})" if check.skipped else ""
    converged = "posterior" not in groups or groups["posterior"].attrs.get("converged", 1)
    return text if converged else f"{text} (not converged)"


def _written(ends: np.ndarray) -> str:
    """To the second digit of the longest interval's length."""
    length = np.diff(ends).max() or np.abs(ends).max() or 1.0
    decimals = 0 if np.all(ends == np.rint(ends)) else max(0, 1 - int(np.floor(np.log10(length))))
    return " ∪ ".join(f"[{low:.{decimals}f}, {high:.{decimals}f}]" for low, high in ends)
