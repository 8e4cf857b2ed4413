"""The tables that are made from the benchmark's cells."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from .distortions import AMOUNTS
from .images import CHANGES, FASHION, UNKNOWN_CLASS
from .plan import LABELS

REFERENCE = "ensemble"
SEARCHED_KINDS, HELD_OUT_KINDS = ("thickening", "fracture"), ("thinning", "swelling")
MEANS = {
    "Near OOD": tuple(AMOUNTS),
    "Searched": SEARCHED_KINDS,
    "Held out": HELD_OUT_KINDS,
    "Further changes": tuple(CHANGES),
    "Fashion": (FASHION,),
    "Unknown classes": (UNKNOWN_CLASS,),
}
"""Each mean AUC, and the kinds of strange image that it is over."""
LEVEL_WEIGHTS = {1: 3 / 6, 2: 2 / 6, 3: 1 / 6}
METRICS = ("accuracy", "nll", "ece", "training_seconds", "evaluation_seconds")
_CELL = ["method", "seed"]


def tidy(cells: Iterable[xr.Dataset]) -> pd.DataFrame:
    """One figure a row: backbone, method, seed, metric, score, kind, level, value.

    The metric ``auc`` tells a condition from the clean images by a score. The others, those of
    ``METRICS`` that the method has, leave score and kind empty and the level at 0.
    """
    rows, order = [], list(LABELS)
    for cell in sorted(cells, key=lambda one: (one.backbone, order.index(one.method), one.seed)):
        which, values = [cell.backbone, cell.method, cell.seed], cell["values"].values.astype(float)
        rows += [[*which, n, "", "", 0, cell.attrs[n]] for n in METRICS if n in cell.attrs]
        # As ``ev.ood_auc``, but for all the scores and conditions at once.
        wins = stats.mannwhitneyu(values[:, 1:], values[:, :1], axis=-1, method="asymptotic")
        scores, kinds, levels = (cell[name].values for name in ("score", "kind", "level"))
        for (score, at), value in np.ndenumerate(wins.statistic / values.shape[-1] ** 2):
            rows.append([*which, "auc", scores[score], kinds[at + 1], levels[at + 1], value])
    columns = ["backbone", *_CELL, "metric", "score", "kind", "level", "value"]
    return pd.DataFrame(rows, columns=columns)


def aucs(table: pd.DataFrame) -> pd.DataFrame:
    """The AUC rows under each method's first score, which for draws is their entropy."""
    rows = table[table["metric"] == "auc"]
    return rows[rows["score"] == rows.groupby("method")["score"].transform("first")]


def weighted_rank(rows: pd.DataFrame) -> pd.Series:
    """By method and seed, from one backbone's :func:`aucs`: 1 is best, and ties share their ranks.

    Methods are ranked in each of the twelve distortions. Kinds count alike, and severities as in
    ``LEVEL_WEIGHTS``. A seed in which not all the methods ran has no ranks.
    """
    rows = rows[rows["kind"].isin(AMOUNTS)]
    rows = rows[rows.groupby("seed")["method"].transform("nunique") == rows["method"].nunique()]
    ranks = rows.groupby(["seed", "kind", "level"])["value"].rank(ascending=False)
    weights, cells = rows["level"].map(LEVEL_WEIGHTS), [rows[name] for name in _CELL]
    return (ranks * weights).groupby(cells).sum() / weights.groupby(cells).sum()


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """One backbone's ``MEANS``, ``rank`` and ``METRICS``, by method and seed."""
    rows = aucs(table)
    columns = {
        name: rows[rows["kind"].isin(kinds)].groupby(_CELL)["value"].mean()
        for name, kinds in MEANS.items()
    }
    columns["rank"] = weighted_rank(rows)
    columns |= {name: table[table["metric"] == name].set_index(_CELL)["value"] for name in METRICS}
    cells = pd.MultiIndex.from_frame(rows[_CELL].drop_duplicates())
    return pd.DataFrame(columns).reindex(cells).dropna(axis=1, how="all")


def over_seeds(figures: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each method's means, and half the width of Student's 95% intervals, which one seed lacks."""
    groups = figures.groupby("method", sort=False)
    return groups.mean(), groups.sem() * stats.t.ppf(0.975, groups.count() - 1)


def gains(figures: pd.DataFrame) -> pd.DataFrame:
    """Each figure minus the ensemble's in the same seed, since other seeds had other luck."""
    return figures.sub(figures.loc[REFERENCE], level="seed")
