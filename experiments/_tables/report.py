"""``pp-bounded report``: a saved run's page. The user's names go into its text, never a figure."""

import argparse
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import binom

from pp_bounded import evaluation as ev
from pp_bounded.experiments._page import Page
from pp_bounded.experiments._study import write_text

from .columns import Column
from .held_out import coverage_by_part, how_held_out, mixing_fault, scores_table
from .run import HeldOut, TableModel, check_output
from .text import listed

_LEAST_ESS = 20
_CONFLICT = {
    "compatible": "The training data are not surprising under the prior.",
    "wide": "The prior allows more than the data show, which the data usually overcome.",
    "misplaced": "The training data are unusual under the prior, as a very strong relation can be. "
    "If the calibration is poor too, try another --prior-scale.",
}


def run(args: argparse.Namespace) -> None:
    model, held_out = TableModel.read(args.run), HeldOut.read(args.run)
    out = args.out or args.run / "report.html"
    check_output(out, args.overwrite, *args.run.glob("*.nc"))
    write_text(out, _page(model, held_out).html())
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
    scores = scores_table(held_out, about["false_alarm"])
    result.table(
        pd.DataFrame(scores, columns=["Score", "Held out", "For comparison"]).set_index("Score"),
        "± is one standard error. A lower negative log likelihood is better.",
    )
    result.heading("Calibration")
    if about["task"] == "regression":
        _add_regression(result, held_out)
    else:
        _add_classification(result, held_out, estimator.classes_)
    _add_distances(result, held_out["distance"].values, model.distance.threshold)
    _add_sampler(result, estimator)
    result.heading("How the table was read")
    result.bullets(about["notes"])
    columns = [(c.name, c.kind, c.gaps, _details(c)) for c in model.columns]
    result.table(
        pd.DataFrame(columns, columns=["Column", "Read as", "Gaps", "Details"]).set_index("Column"),
        "A gap among numbers or dates gets a typical value; among texts it is a category.",
    )
    return result


def _findings(saved: HeldOut, estimator: Any) -> list[str]:
    held_out, count = saved.scores, saved.scores.sizes["input"]
    gain = (held_out["baseline"] - held_out["nll"]).values
    if count > 1 and gain.mean() > 2 * gain.std(ddof=1) / np.sqrt(count):
        skill = "The inputs help: the fit beats a forecast that ignores them."
    else:
        skill = "The held-out rows do not show that the fit beats a forecast without the inputs."

    where = ", overall and in each fifth of the predictions" * ("mean" in held_out)
    coverage = " ".join(filter(None, coverage_by_part(held_out)["fault"])) or (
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
    prior = f"{_CONFLICT[conflict['verdict']]} (p = {conflict['p_value']:.2g})"
    return [skill, coverage, mixing, f"The wall {wall}.", prior]


def _add_regression(result: Page, held_out: xr.Dataset) -> None:
    left, right = result.panels(
        "Left: how often central intervals hold the target; a calibrated model stays in the band "
        "95% of the time. Right: up to 200 predictions, with their regions.",
        columns=2,
    )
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
    result.table(
        coverage_by_part(held_out).drop(columns="fault"),
        "A calibrated model's coverage stays in the range by chance 95% of the time.",
    )


def _add_classification(result: Page, held_out: xr.Dataset, labels: np.ndarray) -> None:
    left, right = result.panels(
        "Left: accuracy against the top label's probability. Right: the errors that remain when "
        "only the surest rows are answered.",
        columns=2,
    )
    probs, y = held_out["probs"].values, held_out["y"].values
    predicted = probs.argmax(axis=1)
    ev.plot_reliability(probs[None, None], y, ax=left)
    curve = ev.risk_coverage(-probs.max(axis=1), predicted != y)
    right.plot(curve["coverage"], curve["risk"], drawstyle="steps-pre")
    right.set(xlabel="share of rows answered", ylabel="error rate", xlim=(0, 1))
    rows = {"Rows": y, "Found": y[y == predicted], "Predicted": predicted}
    counts = {name: np.bincount(codes, minlength=len(labels)) for name, codes in rows.items()}
    result.table(
        pd.DataFrame(counts | {"Expected rows": probs.sum(axis=0)}, pd.Index(labels, name="Label")),
        "Found counts the label's rows that got it as their prediction, and Predicted all the "
        "rows that did. Expected rows sums its probabilities.",
    )


def _add_distances(result: Page, distances: np.ndarray, threshold: float) -> None:
    result.heading("Rows unlike the training data")
    ax = result.panels(
        "The held-out rows' distance from the training rows. The threshold was set without them.",
        height=2.6,
    )
    most = 3 * max(threshold, 1)
    ax.hist(np.minimum(distances, most), bins=40, color="0.6")
    ax.axvline(threshold, color="C3", label="flagged beyond this")
    clipped = f"; the last bar holds all above {most:.3g}" * bool(distances.max() > most)
    ax.set(xlabel=f"distance{clipped}", ylabel="rows")
    ax.legend()


def _add_sampler(result: Page, estimator: Any) -> None:
    result.heading("The sampler")
    region, stats = estimator._groups["region"], estimator._groups["sample_stats"]
    sizes = " → ".join(map(str, estimator._net.sizes))
    result.paragraph(
        f"A {estimator._net.activation} net of sizes {sizes}, with {stats.sizes['draw']:,} draws "
        f"around each of {stats.sizes['chain']} modes, inside walls with "
        f"β = {region.attrs['beta']:.2g}."
    )
    columns = {
        "Distance": region["travel"] / region["radius"],
        "Met the wall": region["contact"],
        "R-hat": region["r_hat"],
    }
    result.table(
        pd.DataFrame(columns, pd.RangeIndex(1, region.sizes["chain"] + 1, name="Mode")),
        "Distance is from the mode, as a share of the wall's radius. R-hat compares the "
        "predictions of a chain's two halves, and is near 1 once it has mixed.",
    )
    ax = result.panels("One line for each chain. A trend means too short a warm-up.", height=2.6)
    ax.plot(stats["lp"].values.T, linewidth=1)
    ax.set(xlabel="draw", ylabel="log density")


def _details(column: Column) -> str:
    if column.kind == "text":
        rare = len(column.categories) - column.indicators
        shared = f"; the {rare:,} rarest are treated alike" * bool(rare)
        return listed(column.categories, 8) + shared
    if column.kind == "date":
        return f"typically {date(1899, 12, 30) + timedelta(days=column.fill)}"
    return f"typically {column.fill:.6g} {column.unit}"
