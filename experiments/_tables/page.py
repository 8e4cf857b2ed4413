"""The report of a fitted table. The user's names go into the page's text, never into a figure."""

from datetime import date, timedelta
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import binom, binomtest

from pp_bounded import evaluation as ev
from pp_bounded.experiments._page import Page

from .columns import Column
from .held_out import scores_table
from .run import Run
from .table import listed

_SURPRISE = 0.01
_LEAST_ESS = 20
_CONFLICT = {
    "compatible": "The training data are not surprising under the prior.",
    "wide": "The prior allows more than the data show, which the data usually overcome.",
    "misplaced": "The training data are unusual under the prior, as a very strong relation can be. "
    "If the calibration is poor too, try another --prior-scale.",
}


def page(run: Run) -> Page:
    about, held_out, estimator = run.about, run.held_out, run.estimator()
    result = Page(f"{about['target']}, from {about['table']}")
    result.paragraph(
        f"A {about['task']} on {len(run.columns):,} columns, fitted to {about['training_rows']:,} "
        f"rows. Every score is from {held_out.sizes['input']:,} other rows, held out at random."
    )
    result.bullets(_findings(run, estimator._groups["region"]))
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
            "band 95% of the time. Right: predictions ± 2 sd, for up to 200 rows.",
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
        _distance_figure(held_out, run.distance.threshold),
        "The held-out rows' distance from the training rows. The threshold was set without them.",
    )
    result.heading("The sampler")
    _add_sampler(result, estimator)
    result.heading("How the table was read")
    if about["notes"]:
        result.bullets(about["notes"])
    result.table(
        ["Column", "Read as", "Gaps", "Details"],
        [[c.name, c.kind, f"{c.gaps:,}", _details(c)] for c in run.columns],
        "A gap among numbers or dates gets the median; among texts it is a category.",
    )
    return result


def _findings(run: Run, region: xr.Dataset) -> list[tuple[str, str]]:
    held_out, count = run.held_out, run.held_out.sizes["input"]
    gain = (held_out["baseline"] - held_out["nll"]).values
    if count > 1 and gain.mean() > 2 * gain.std(ddof=1) / np.sqrt(count):
        skill = "The inputs help: the fit beats a forecast that ignores them."
    else:
        skill = "The held-out rows do not show that the fit beats a forecast without the inputs."

    claimed = float(held_out["mass"].mean()) if "mass" in held_out else held_out.attrs["prob"]
    covered = int(held_out["covered"].sum())
    coverage = f"Regions that claim {claimed:.1%} hold {covered:,} of {count:,} targets"
    if binomtest(covered, count, min(claimed, 1.0)).pvalue > _SURPRISE:
        coverage += ", which is within chance."
    else:
        coverage += f", so they are too {'narrow' if covered < claimed * count else 'wide'}."

    ess, r_hat = held_out.attrs["ess"], held_out.attrs["r_hat"]
    mixing = (
        f"A typical prediction rests on {ess:.0f} effective draws, and the halves of a chain have "
        f"an R-hat of {r_hat:.2f}."
    )
    if ess < _LEAST_ESS or r_hat > 1.2:
        mixing += " That is poor: raise --num-warmup and --num-samples."
    if divergences := int(region["divergences"].sum()):
        mixing += f" {divergences:,} proposals diverged and were rejected."
    wall = "binds; the scores include its effect" if region["binds"].any() else "does not bind"
    conflict = run.about["conflict"]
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
    y, mean, sd = (held_out[name].values[:200] for name in ("y", "mean", "sd"))
    right.errorbar(y, mean, 2 * sd, fmt=".", ecolor="0.8", elinewidth=0.8)
    right.axline((y[0], y[0]), slope=1, color="0.3", linewidth=0.8)
    right.set(xlabel="target", ylabel="prediction")
    return figure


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
        f"A {estimator.activation} net of sizes {sizes}, with {stats.sizes['draw']:,} draws around "
        f"each of {stats.sizes['chain']} modes, inside walls with β = {region.attrs['beta']:.2g}."
    )
    rows = []
    for chain in range(region.sizes["chain"]):
        own = {name: float(array[chain]) for name, array in region.items() if array.ndim == 1}
        shares = (own["acceptance"], own["travel"] / own["radius"], own["contact"])
        step = float(stats["step_size"][chain, -1])
        rows.append(
            [chain + 1, f"{step:.2g}", *(f"{s:.0%}" for s in shares), int(own["divergences"])]
        )
    result.table(
        ["Mode", "Step", "Accepted", "Distance", "Met the wall", "Divergences"],
        rows,
        "Distance is from the mode, as a share of the wall's radius.",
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
        return f"median {date(1899, 12, 30) + timedelta(days=column.median)}"
    return f"median {column.median:.6g} {column.unit}"
