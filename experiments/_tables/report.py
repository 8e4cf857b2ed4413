"""``pp-bounded report``: a saved run's page. The user's names go into its text, never a figure."""

import argparse
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import binom

from pp_bounded import evaluation as ev
from pp_bounded._io.atomic import writing
from pp_bounded.experiments._page import Page

from .columns import Column
from .held_out import (
    FIFTHS,
    coverage_faults,
    how_held_out,
    mixing_fault,
    parts_by_prediction,
    scores_table,
)
from .options import check_output
from .run import HeldOut, TableModel
from .text import listed

_LEAST_ESS = 20
_CONFLICT = {
    "compatible": "The training data are not surprising under the prior.",
    "wide": "The prior allows more than the data show, which the data usually overcome.",
    "misplaced": "The training data are unusual under the prior, as a very strong relation can be. "
    "If the calibration is poor too, try another --prior-scale.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="the folder that `pp-bounded fit` wrote")
    parser.add_argument("--out", type=Path, metavar="FILE", help="(default: RUN/report.html)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def run(args: argparse.Namespace) -> None:
    model, held_out = TableModel.read(args.run), HeldOut.read(args.run)
    out = args.out or args.run / "report.html"
    check_output(out, args.overwrite, *args.run.glob("*.nc"))
    html = _page(model, held_out).html()
    with writing(out) as draft:
        draft.write_text(html, "utf-8", errors="replace")
    print(f"Report: {out}")


def _page(model: TableModel, saved: HeldOut) -> Page:
    about, held_out, estimator = saved.about, saved.scores, model.estimator
    result = Page(f"{about['target']}, from {about['table']}")
    result.paragraph(
        f"A {about['task']} on {len(model.columns):,} columns, fitted to "
        f"{about['training_rows']:,} rows. Every score is from {held_out.sizes['input']:,} other "
        f"rows, held out {how_held_out(about)}."
    )
    result.bullets(_findings(saved, estimator))
    result.table(
        ["Score", "Held out", "For comparison"],
        scores_table(held_out, about["false_alarm"]),
        "± is one standard error. A lower negative log likelihood is better.",
    )
    result.heading("Calibration")
    if about["task"] == "regression":
        result.figure(
            _regression_figure(held_out),
            "Left: how often central intervals hold the target; a calibrated model stays in the "
            "band 95% of the time. Right: up to 200 predictions, with their regions.",
        )
        result.table(
            ["Fifth", "Predictions", "Rows", "Covered", "By chance", "Mean width"],
            _fifth_rows(held_out),
            "The rows in order of their predictions. Regions should hold their targets equally "
            "often in each fifth. A calibrated model stays in the range by chance 95% of the time.",
        )
    else:
        result.figure(
            _classification_figure(held_out),
            "Left: accuracy against the top label's probability. Right: the errors that remain "
            "when only the surest rows are answered.",
        )
        result.table(
            ["Label", "Rows", "Expected rows", "Found", "Predicted"],
            _label_rows(held_out, estimator.classes_),
            "Expected rows sums the label's probabilities. Found counts its rows that got it as "
            "their prediction, and Predicted all the rows that did.",
        )
    result.heading("Rows unlike the training data")
    result.figure(
        _distance_figure(held_out, model.distance.threshold),
        "The held-out rows' distance from the training rows. The threshold was set without them.",
    )
    result.heading("The sampler")
    _add_sampler(result, estimator)
    result.heading("How the table was read")
    if about["notes"]:
        result.bullets(about["notes"])
    result.table(
        ["Column", "Read as", "Gaps", "Details"],
        [[c.name, c.kind, f"{c.gaps:,}", _details(c)] for c in model.columns],
        "A gap among numbers or dates gets a typical value; among texts it is a category.",
    )
    return result


def _findings(saved: HeldOut, estimator: Any) -> list[tuple[str, str]]:
    held_out, count = saved.scores, saved.scores.sizes["input"]
    gain = (held_out["baseline"] - held_out["nll"]).values
    if count > 1 and gain.mean() > 2 * gain.std(ddof=1) / np.sqrt(count):
        skill = "The inputs help: the fit beats a forecast that ignores them."
    else:
        skill = "The held-out rows do not show that the fit beats a forecast without the inputs."

    where = ", overall and in each fifth of the predictions" * ("mean" in held_out)
    coverage = " ".join(coverage_faults(held_out)) or (
        f"The regions hold {int(held_out['covered'].sum()):,} of {count:,} targets, which agrees "
        f"with their claim{where}."
    )

    ess, r_hat = held_out.attrs["ess"], held_out.attrs["r_hat"]
    mixing = (
        f"A typical prediction rests on {ess:.0f} effective draws, and the halves of a chain have "
        f"an R-hat of {r_hat:.2f}."
    )
    if fault := mixing_fault(estimator):
        mixing += f" {fault}"
    elif ess < _LEAST_ESS or r_hat > 1.2:
        mixing += " That is poor: raise --num-warmup and --num-samples."
    binds = estimator._groups["region"]["binds"].any()
    wall = "binds; the scores include its effect" if binds else "does not bind"
    conflict = saved.about["conflict"]
    return [
        ("Skill.", skill),
        ("Calibration.", coverage),
        ("Mixing.", mixing),
        ("Wall.", f"It {wall}."),
        ("Prior.", f"{_CONFLICT[conflict['verdict']]} (p = {conflict['p_value']:.2g})"),
    ]


def _figure(panels: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, 3.6 if panels > 1 else 2.6), layout="constrained")
    return figure, figure.subplots(1, panels)


def _regression_figure(held_out: xr.Dataset) -> Figure:
    figure, (left, right) = _figure(2)
    count, levels = held_out.sizes["input"], np.linspace(0.01, 0.99, 99)
    left.fill_between(levels, *np.divide(binom.interval(0.95, count, levels), count), color="0.88")
    inside = np.abs(held_out["below"].values[:, None] - 0.5) <= levels / 2
    left.plot(levels, inside.mean(axis=0))
    left.set(xlabel="claimed probability", ylabel="share of targets inside")
    rows = held_out.isel(input=slice(200))
    y, mean = rows["y"], rows["mean"]
    right.vlines(y, rows["lower"], rows["upper"], color="0.8", linewidth=0.8)
    right.plot(y, mean, ".")
    right.axline((float(y[0]), float(y[0])), slope=1, color="0.3", linewidth=0.8)
    right.set(xlabel="target", ylabel="prediction")
    return figure


def _fifth_rows(held_out: xr.Dataset) -> list[list[object]]:
    rows: list[list[object]] = []
    for name, part in zip(FIFTHS, parts_by_prediction(held_out, len(FIFTHS)), strict=True):
        if count := part.sizes["input"]:
            low, high = np.divide(binom.interval(0.95, count, held_out.attrs["prob"]), count)
            span = "{:.4g} to {:.4g}".format(*part["mean"].values[[0, -1]])
            covered, width = float(part["covered"].mean()), float(part["width"].mean())
            rows.append(
                [name, span, count, f"{covered:.0%}", f"{low:.0%} to {high:.0%}", f"{width:.4g}"]
            )
    return rows


def _classification_figure(held_out: xr.Dataset) -> Figure:
    figure, (left, right) = _figure(2)
    probs, y = held_out["probs"].values, held_out["y"].values
    ev.plot_reliability(probs[None, None], y, ax=left)
    curve = ev.risk_coverage(-probs.max(axis=1), probs.argmax(axis=1) != y)
    right.plot(curve["coverage"], curve["risk"], drawstyle="steps-pre")
    right.set(xlabel="share of rows answered", ylabel="error rate", xlim=(0, 1))
    return figure


def _label_rows(held_out: xr.Dataset, labels: np.ndarray) -> list[list[object]]:
    probs, y = held_out["probs"].values, held_out["y"].values
    predicted = probs.argmax(axis=1)
    return [
        [
            label,
            np.sum(y == code),
            f"{probs[:, code].sum():.1f}",
            np.sum((y == code) & (predicted == code)),
            np.sum(predicted == code),
        ]
        for code, label in enumerate(labels)
    ]


def _distance_figure(held_out: xr.Dataset, threshold: float) -> Figure:
    figure, ax = _figure(1)
    distances, most = held_out["distance"].values, 3 * max(threshold, 1)
    ax.hist(np.minimum(distances, most), bins=40, color="0.6")
    ax.axvline(threshold, color="C3", label="flagged beyond this")
    clipped = f"; the last bar holds all above {most:.3g}" * bool(distances.max() > most)
    ax.set(xlabel=f"distance{clipped}", ylabel="rows")
    ax.legend()
    return figure


def _add_sampler(result: Page, estimator: Any) -> None:
    region, stats = estimator._groups["region"], estimator._groups["sample_stats"]
    sizes = " → ".join(map(str, estimator._net.sizes))
    result.paragraph(
        f"A {estimator._net.activation} net of sizes {sizes}, with {stats.sizes['draw']:,} draws "
        f"around each of {stats.sizes['chain']} modes, inside walls with "
        f"β = {region.attrs['beta']:.2g}."
    )
    columns = [
        range(1, region.sizes["chain"] + 1),
        [f"{share:.0%}" for share in (region["travel"] / region["radius"]).values],
        [f"{share:.0%}" for share in region["contact"].values],
        [f"{r_hat:.2f}".replace("nan", "") for r_hat in region["r_hat"].values],
    ]
    result.table(
        ["Mode", "Distance", "Met the wall", "R-hat"],
        zip(*columns, strict=True),
        "Distance is from the mode, as a share of the wall's radius. R-hat compares the "
        "predictions of a chain's two halves, and is near 1 once it has mixed.",
    )
    figure, ax = _figure(1)
    ax.plot(stats["lp"].values.T, linewidth=1)
    ax.set(xlabel="draw", ylabel="log density")
    result.figure(figure, "One line for each chain. A trend means that the warm-up was too short.")


def _details(column: Column) -> str:
    if column.kind == "text":
        rare = len(column.categories) - column.indicators
        shared = f"; the {rare:,} rarest are treated alike" * bool(rare)
        return listed(column.categories, 8) + shared
    if column.kind == "date":
        return f"typically {date(1899, 12, 30) + timedelta(days=column.fill)}"
    return f"typically {column.fill:.6g} {column.unit}"
