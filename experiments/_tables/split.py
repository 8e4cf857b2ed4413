"""Which rows are held out: random ones, whole groups or the latest; and whether that flatters."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from .columns import Target, Values, is_named_as_id

_MOST_HELD_OUT = 2000
_LEAST_GROUPS = 10
# Correlations under this flatter a score too little to speak of.
_NOTABLE = 0.2


def split_rows(
    target: Target, share: float, seed: int, group: Values | None, time: Values | None
) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the held-out ones, by position. Every class keeps a training row.

    A group, or else a moment in time, is never parted. With both, the latest groups to begin are
    held out.
    """
    table, count = target.cells.table, len(target.y)
    if time is not None and (missing := time.by_row.isna() | (time.kind == "text")).any():
        problem = "is no date or number, which --time needs in every row."
        raise table.fault(missing.idxmax(), table.place(time.name), problem)
    units = np.arange(count)
    if (joined := group or time) is not None:
        # A row without a group is one of its own.
        codes = pd.factorize(joined.by_row.where(joined.by_row != ""))[0]
        units = np.unique(np.where(codes < 0, count + units, codes), return_inverse=True)[1]
    sizes = np.bincount(units)
    order = np.random.default_rng(seed).permutation(len(sizes))
    if time is not None:
        starts = time.by_row.groupby(units).min().to_numpy()
        order = order[np.argsort(-starts[order], kind="stable")]

    # Of each class, the unit that would be held out last stays.
    ranks = pd.Series(np.argsort(order)[units])
    staying = ranks.groupby(target.y).max() if target.task == "classification" else [ranks.max()]
    wanted = min(max(round(share * count), 1), _MOST_HELD_OUT)
    free = np.delete(order, np.unique(staying))
    chosen = free[np.cumsum(sizes[free]) - sizes[free] < wanted]
    is_held_out = np.isin(units, chosen)
    if not is_held_out.any():
        what = "row" if joined is None else f"value of {joined.name!r}"
        raise ValueError(f"No {what} can be held out: the fit needs each one, or has no other.")
    if time is not None and not np.array_equal(chosen, order[: len(chosen)]):
        table.notes.append("Some of the latest rows are fitted, since their class has no others.")
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def signs_of_dependence(target: Target, inputs: Sequence[Values]) -> Iterator[str]:
    """Why rows held out at random may be easier to predict than new ones will be."""
    if target.task == "classification":
        y = pd.get_dummies(target.y).to_numpy(float)
    else:
        y = pd.Series(target.y).rank().to_numpy()[:, None]
    y = (y - y.mean(axis=0)) / np.sqrt(y.var(axis=0).sum())

    dates = [v.name for v in inputs if v.kind == "date" and _is_sorted(v.by_row.dropna())]
    # A table that is sorted by its target has alike neighbours too, but no course in time.
    runs = 1 + np.any(y[1:] != y[:-1], axis=1).sum()
    by_target = runs == y.shape[1] or (y.shape[1] == 1 and _is_sorted(pd.Series(y[:, 0])))
    if dates or (not by_target and _are_alike(y[1:], y[:-1])):
        reason = f"they follow {dates[0]!r}" if dates else "neighbours have alike targets"
        yield (
            f"The rows look ordered: {reason}. Rows held out at random flatter a forecast of later "
            "ones; for that give --time COLUMN."
        )
    for values in inputs:
        codes, distinct = pd.factorize(values.by_row)
        if not _LEAST_GROUPS <= len(distinct) <= len(y) / 2 or values.kind == "date":
            continue
        # Rows are paired at random within a group, since the file may be sorted by its target.
        order = np.lexsort([np.random.default_rng(0).random(len(codes)), codes])
        paired = np.diff(codes[order]) == 0
        # A measurement repeats too, but its equal values do not stand in scattered blocks.
        in_blocks = np.count_nonzero(np.diff(codes)) < len(distinct)
        names_groups = values.kind == "text" or (in_blocks and not (values.by_row % 1).any())
        is_alike = _are_alike(y[order][1:][paired], y[order][:-1][paired])
        if is_named_as_id(values.name) or (names_groups and is_alike):
            yield (
                f"The rows look grouped by {values.name!r}. Rows held out at random flatter "
                f"predictions for new groups; for those give --group {values.name!r}."
            )


def _is_sorted(values: pd.Series) -> bool:
    is_monotonic = values.is_monotonic_increasing or values.is_monotonic_decreasing
    return is_monotonic and values.nunique() >= _LEAST_GROUPS


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether pairs of standardised targets correlate notably, and far beyond chance."""
    correlation = np.sum(first * second) / len(first)
    return bool(correlation > max(_NOTABLE, 3.5 / np.sqrt(len(first))))
