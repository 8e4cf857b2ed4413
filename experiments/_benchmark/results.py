"""What the benchmark saves, and the tables that are made from it.

A *cell* is one (backbone, method, seed), in ``cell-<backbone>-<method>-<seed>.nc``. Its ``values``
(score, condition, input) say how strange each input looks; its attributes hold the rest.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

LABELS = {
    "bounded_mala_novelty": "Our chain, novelty",
    "ensemble_novelty": "Deep ensemble, novelty",
    "map_novelty": "MAP, novelty",
    "gram": "Gram matrices",
    "mahalanobis": "Mahalanobis",
    "knn": "Nearest neighbours",
    "vim": "ViM",
    "bounded_mala": "Our chain",
    "ensemble": "Deep ensemble",
    "map": "MAP",
    "dropout": "MC dropout",
    "swag": "SWAG",
    "multiswag": "MultiSWAG",
    "laplace": "Laplace mixture",
    "laplace_fixed": "Laplace, fixed noise",
    "mala": "Unbounded MALA",
    "lbmala_paper": "lbMALA, the paper's",
    "fine_tuned": "Fine-tuning alone",
    "laplace_equal": "Laplace, equal weights",
    "max_softmax": "MAP, max-softmax",
    "energy": "MAP, energy",
    "ink": "Amount of ink",
}
OURS, REFERENCE = "bounded_mala_novelty", "ensemble"
NOVELTIES = (OURS, "ensemble_novelty", "map_novelty")
RIVALS = ("gram", "mahalanobis", "knn", "vim")
CONTROLS = ("fine_tuned", "laplace_equal", "max_softmax", "energy", "ink")

CLEAN, FASHION, UNKNOWN_CLASS = "clean", "fashion", "unknown_class"
FURTHER_KINDS = ("rotation", "shift", "mirroring", "noise", "occlusion")
SEARCHED_KINDS = ("thickening", "fracture")
HELD_OUT_KINDS = ("thinning", "swelling")
KINDS = ("thinning", "thickening", "swelling", "fracture")
LEVEL_WEIGHTS = {1: 3 / 6, 2: 2 / 6, 3: 1 / 6}
METRICS = ("accuracy", "nll", "ece", "training_seconds", "evaluation_seconds")
_CELL = ["backbone", "method", "seed"]


def cell_name(backbone: str, method: str, seed: int) -> str:
    return f"cell-{backbone}-{method}-{seed}"


@dataclass(frozen=True)
class Results:
    """A folder's finished cells, in the order of ``LABELS``.

    Attributes:
        settings: Its ``settings.json``. ``settings["budgets"]`` describes each backbone's run.
        cells: (backbone, method, seed) → dataset. Along ``condition`` are the coordinates ``kind``
            and ``level``: first ``clean``, and then each kind of strange image at each severity.
        gallery: A few test digits, (condition, input, row, column), as bytes; ``clean`` is first.
            None if only clothes have run.
        table: See :func:`tidy`.
    """

    settings: dict[str, Any]
    cells: dict[tuple[str, str, int], xr.Dataset]
    gallery: xr.DataArray | None
    table: pd.DataFrame


def read_results(folder: Path | str) -> Results:
    folder = Path(folder)
    found = [xr.load_dataset(file, engine="h5netcdf") for file in folder.glob("cell-*.nc")]
    if not found:
        raise ValueError(f"{folder} holds no results. Run pp-bounded benchmark --out {folder}.")
    found.sort(key=lambda cell: (cell.backbone, list(LABELS).index(cell.method), cell.seed))
    gallery = folder / "gallery.nc"
    return Results(
        json.loads((folder / "settings.json").read_text(encoding="utf-8")),
        {(cell.backbone, cell.method, int(cell.seed)): cell for cell in found},
        xr.load_dataset(gallery, engine="h5netcdf")["images"] if gallery.exists() else None,
        tidy(found),
    )


def condition_aucs(cell: xr.Dataset | xr.DataTree) -> dict[str, np.ndarray]:
    """Score → each later condition's AUC against the first: ``ev.ood_auc``, for all at once."""
    values = np.asarray(cell["values"], float)
    wins = stats.mannwhitneyu(values[:, 1:], values[:, :1], axis=-1, method="asymptotic").statistic
    return dict(zip(np.asarray(cell["score"]), wins / values.shape[-1] ** 2, strict=True))


def tidy(cells: Iterable[xr.Dataset]) -> pd.DataFrame:
    """One figure a row: backbone, method, seed, metric, score, kind, level, value.

    The metric ``auc`` tells a condition from the clean digits by a score. The others, those of
    ``METRICS`` that the method has, leave score and kind empty and the level at 0.
    """
    rows = []
    for cell in cells:
        which = [cell.attrs[name] for name in _CELL]
        rows += [
            [*which, name, "", "", 0, cell.attrs[name]] for name in METRICS if name in cell.attrs
        ]
        conditions = list(zip(cell["kind"].values, cell["level"].values, strict=True))[1:]
        for score, found in condition_aucs(cell).items():
            for (kind, level), value in zip(conditions, found, strict=True):
                rows.append([*which, "auc", score, kind, level, value])
    return pd.DataFrame(rows, columns=[*_CELL, "metric", "score", "kind", "level", "value"])


def aucs(table: pd.DataFrame) -> pd.DataFrame:
    """The AUC rows under each method's first score, which for draws is their entropy."""
    rows = table[table["metric"] == "auc"]
    return rows[rows["score"] == rows.groupby("method")["score"].transform("first")]


def weighted_rank(rows: pd.DataFrame) -> pd.Series:
    """By (backbone, method, seed), from :func:`aucs`: 1 is best, and ties share their ranks.

    Methods are ranked in each of the twelve distortions. Kinds count alike, and severities as in
    ``LEVEL_WEIGHTS``. A seed in which not all of its backbone's methods ran has no ranks.
    """
    rows = rows[rows["kind"].isin(KINDS)]
    ran = rows.groupby(["backbone", "seed"])["method"].transform("nunique")
    rows = rows[ran == rows.groupby("backbone")["method"].transform("nunique")]
    ranks = rows.groupby(["backbone", "seed", "kind", "level"])["value"].rank(ascending=False)
    weights, cells = rows["level"].map(LEVEL_WEIGHTS), [rows[name] for name in _CELL]
    return (ranks * weights).groupby(cells).sum() / weights.groupby(cells).sum()


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each (backbone, method, seed), with NaN where a control has no such figure.

    The columns are the mean AUCs ``near`` (all twelve distortions), ``searched``, ``held_out``,
    ``further`` and each kind; ``rank``; and ``METRICS``.
    """
    rows = aucs(table)
    groups = {"near": KINDS, "searched": SEARCHED_KINDS, "held_out": HELD_OUT_KINDS}
    groups |= {"further": FURTHER_KINDS}
    kinds = (*KINDS, "plain", *FURTHER_KINDS, FASHION, UNKNOWN_CLASS)
    columns = {
        name: rows[rows["kind"].isin(chosen)].groupby(_CELL)["value"].mean()
        for name, chosen in (groups | {kind: (kind,) for kind in kinds}).items()
    }
    columns["rank"] = weighted_rank(rows)
    for name in METRICS:
        columns[name] = table[table["metric"] == name].set_index(_CELL)["value"]
    return pd.DataFrame(columns).reindex(pd.MultiIndex.from_frame(rows[_CELL].drop_duplicates()))


def over_seeds(figures: pd.Series, prob: float = 0.95) -> pd.DataFrame:
    """A column of :func:`summary` by (backbone, method): its ``mean``, ``lower`` and ``upper``.

    The interval is Student's, over the seeds. With one seed it is NaN.
    """
    groups = figures.groupby(["backbone", "method"], sort=False)
    mean, count = groups.mean(), groups.count()
    half = stats.t.ppf((1 + prob) / 2, count - 1) * groups.std() / np.sqrt(count)
    return pd.DataFrame({"mean": mean, "lower": mean - half, "upper": mean + half})


def paired_differences(
    figures: pd.Series, other: str = REFERENCE, prob: float = 0.95
) -> pd.DataFrame:
    """As :func:`over_seeds`, for each method's figure minus the other's in the same seed."""
    is_reference = figures.index.get_level_values("method") == other
    reference, others = figures[is_reference].droplevel("method"), figures[~is_reference]
    return over_seeds(others - reference.reindex(others.index.droplevel("method")).to_numpy(), prob)
