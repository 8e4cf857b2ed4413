"""The benchmark's page. Its text describes the method; every outcome is computed."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from pp_bounded.experiments._folder import StudyFolder
from pp_bounded.experiments._page import Page

from . import figures
from .distortions import CONDITIONS
from .plan import CLOTHES, KNOWN_CLASSES
from .results import (
    CONTROLS,
    FURTHER_KINDS,
    HELD_OUT_KINDS,
    KINDS,
    LABELS,
    LEVEL_WEIGHTS,
    NOVELTIES,
    OURS,
    REFERENCE,
    RIVALS,
    SEARCHED_KINDS,
    UNKNOWN_CLASS,
    Results,
    aucs,
    over_seeds,
    paired_differences,
    read_results,
    summary,
)

_MISSING = "–"
_BACKBONES = {"cnn": "CNN", CLOTHES: "CNN on clothes", "resnet18": "ResNet18"}
# Column of the summary → its heading and its decimals.
_AUCS = {
    "near": ("Near OOD", 3),
    "searched": ("Searched", 3),
    "held_out": ("Held out", 3),
    "further": ("Further changes", 3),
    "fashion": ("Fashion", 3),
    UNKNOWN_CLASS: ("Unknown classes", 3),
}
_FIT = {"accuracy": ("Accuracy", 4), "nll": ("NLL", 4), "ece": ("ECE", 4)}
# From the plain net to our whole recipe, one change at a time.
_STEPS = (
    ("the score itself", "map_novelty", "map"),
    ("the other modes", "ensemble_novelty", "map_novelty"),
    ("the chain", OURS, "ensemble_novelty"),
)


def write_report(folder: Path) -> Path:
    """Write ``report.html`` from the cells that the folder holds so far, and return its path."""
    results = read_results(folder)
    study = StudyFolder(folder, "benchmark", results.settings)
    return study.write_text("report.html", report(results).html())


def report(results: Results) -> Page:
    page = Page("Telling strange images from ordinary ones")
    backbones = {str(name): rows for name, rows in results.table.groupby("backbone", sort=False)}
    page.bullets(
        (f"{_BACKBONES[name]}.", verdict(summary(rows))) for name, rows in backbones.items()
    )
    page.paragraph(
        "This is the lbMALA paper's benchmark. Nets learn from undistorted MNIST digits, and each "
        "method scores how strange an image looks. An AUC is the chance that a strange test image "
        "scores higher than a clean one: 0.5 is a guess, and 1 is perfect. A ± is Student's 95% "
        "interval over the seeds."
    )
    page.paragraph(
        "Near OOD is the mean AUC of the twelve distortions. Settings were chosen on validation "
        f"digits under {' and '.join(SEARCHED_KINDS)} (searched), so "
        f"{' and '.join(HELD_OUT_KINDS)} (held out) and the further changes are the real test. The "
        f"CNN on clothes learns {KNOWN_CLASSES} classes of Fashion-MNIST; the rest are strange."
    )
    if results.gallery is not None:
        page.figure(
            figures.gallery(results.gallery),
            "Test digits at each severity. Plain is enlarged, thresholded and shrunk like the "
            "others, but not distorted.",
        )
    for backbone, rows in backbones.items():
        _add_scores(page, rows, _BACKBONES[backbone])
        if backbone != CLOTHES:
            _add_details(page, results, rows, backbone, _BACKBONES[backbone])
    _add_method(page, results)
    return page


def verdict(scores: pd.DataFrame) -> str:
    """Who won, by how much and why, from one backbone's summary."""
    column = _main_column(scores)
    means = over_seeds(scores[column])["mean"].droplevel("backbone")

    def gap(method: str, other: str) -> pd.Series:
        return paired_differences(scores[column], other).xs(method, level="method").iloc[0]

    def over(method: str, other: str) -> str:
        return _estimate(gap(method, other), 3, "+")

    # By the paired difference, since methods that ran in other seeds had other luck.
    others = means.index.drop(REFERENCE, errors="ignore")
    gains = (
        {REFERENCE: 0.0} | {m: gap(m, REFERENCE)["mean"] for m in others}
        if REFERENCE in means
        else means
    )
    best = str(pd.Series(gains).idxmax())
    text = [f"The best mean AUC is {means[best]:.3f}, by {_quoted(best)}."]
    if REFERENCE in means and best != REFERENCE:
        text.append(f"Against the deep ensemble's entropy that is {over(best, REFERENCE)}.")
    ours = next((name for name in NOVELTIES if name in means), None)
    if ours and (present := [name for name in RIVALS if name in means]):
        rival = str(means[present].idxmax())
        text.append(
            f"{_quoted(ours)} stands at {over(ours, rival)} against the best feature-space "
            f"detector, {_quoted(rival)}."
        )
    steps = [f"{over(*pair)} from {what}" for what, *pair in _STEPS if {*pair} <= {*means.index}]
    if steps:
        text.append(f"Against a single net's entropy, novelty gets {'; '.join(steps)}.")
    if scores.index.unique("seed").size > 1 and any(
        "±" not in sentence for sentence in text[1:] + steps
    ):
        text.append("A figure without ± comes from one seed.")
    return " ".join(text)


def _main_column(scores: pd.DataFrame) -> str:
    return "near" if scores["near"].notna().any() else UNKNOWN_CLASS


def _quoted(method: str) -> str:
    return f"“{LABELS[method]}”"


def _estimate(row: pd.Series, decimals: int, sign: str) -> str:
    if np.isnan(row["mean"]):
        return _MISSING
    mean, half = f"{row['mean']:{sign}.{decimals}f}".replace("-", "−"), row["upper"] - row["mean"]
    return mean if np.isnan(half) else f"{mean}\xa0±\xa0{half:.{decimals}f}"


def _label(method: str) -> str:
    return LABELS[method] + (" (control)" if method in CONTROLS else "")


def _table(
    page: Page,
    scores: pd.DataFrame,
    columns: Mapping[str, tuple[str, int]],
    caption: str,
    reduce: Callable[[pd.Series], pd.DataFrame] = over_seeds,
) -> None:
    sign = "" if reduce is over_seeds else "+"
    cells = pd.DataFrame(
        {
            heading: reduce(scores[column]).apply(_estimate, axis=1, args=(decimals, sign))
            for column, (heading, decimals) in columns.items()
            if scores[column].notna().any()
        }
    )
    rows = (
        [_label(method), *row] for (_, method), *row in cells.itertuples() if {*row} != {_MISSING}
    )
    page.table(["Method", *cells], rows, caption)


def _can_pair(scores: pd.DataFrame) -> bool:
    methods = set(scores.index.unique("method")) - {"ink"}
    return REFERENCE in methods and len(methods) > 1


def _add_scores(page: Page, rows: pd.DataFrame, name: str) -> None:
    scores = summary(rows)
    seeds = scores.groupby("method", sort=False).size()
    page.heading(f"{name}: results")
    if seeds.max() == 1:
        page.paragraph("One seed ran, so there are no intervals, and small gaps mean little.")
    else:
        fewer = "; ".join(f"{LABELS[str(m)]}: {n}" for m, n in seeds[seeds < seeds.max()].items())
        rest = f" These have fewer, so compare them by their paired differences. {fewer}."
        page.paragraph(f"Means over {seeds.max()} seeds.{rest * bool(fewer)}")
    _table(
        page,
        scores,
        {"rank": ("Rank", 1)} | _AUCS,
        "The score is the predictive entropy, unless the name gives another. The feature-space "
        "detectors average over the ensemble's nets. The amount of ink needs no net: it shows how "
        "easy the task is.",
    )
    if _can_pair(scores):
        caption = "The method's AUC minus the deep ensemble's by entropy, in the same seed."
        _table(page, scores, _AUCS, caption, paired_differences)
    column = _main_column(scores)
    if len(theirs := rows[rows["score"] == "mutual_information"]):
        caption = f"{_AUCS[column][0]}, by the score that several draws allow."
        _table(page, summary(theirs), {column: ("Mutual information", 3)}, caption)
    fitted = scores.drop(
        index=[*NOVELTIES, "max_softmax", "energy"], level="method", errors="ignore"
    )
    if fitted["nll"].notna().any():
        _table(page, fitted, _FIT, "On the clean test images.")


def _add_details(
    page: Page, results: Results, rows: pd.DataFrame, backbone: str, name: str
) -> None:
    page.heading(f"{name}: each distortion")
    if _can_pair(summary(rows)):
        page.figure(
            figures.differences(results, backbone),
            "Paired by seed, so that the luck of the modes that the methods share cancels.",
        )
    page.figure(
        figures.severity(results, backbone),
        "Means over the seeds. Novelty is black, and controls are grey.",
    )
    means = aucs(rows).groupby(["method", "kind", "level"])["value"].mean()
    page.table(
        ["Method", "plain", *KINDS],
        (
            [
                _label(method),
                *(
                    ", ".join(f"{value:.3f}" for value in means[method, kind])
                    for kind in (CONDITIONS[0].kind, *KINDS)
                ),
            ]
            for method in rows["method"].unique()
        ),
        "Mean AUCs, from the mildest severity to the strongest. Plain should be near 0.5.",
    )
    further = {kind: (kind, 3) for kind in FURTHER_KINDS}
    _table(page, summary(rows), further, "AUCs under the further changes, which set nothing.")
    if entropies := figures.entropies(results, backbone):
        page.figure(
            figures.histograms(entropies),
            "Histograms of the test digits' entropies, over all seeds. Each panel has its own "
            f"height. Entropies under {figures.LEAST_ENTROPY:g} are drawn there.",
        )
    page.heading(f"{name}: ranks, far OOD and times")
    weights = ", ".join(f"{weight:.3f}" for weight in LEVEL_WEIGHTS.values())
    page.figure(
        figures.ranks(results, backbone),
        "All methods and controls are ranked by AUC in each distortion, in the seeds that ran "
        "them all. The kinds count "
        f"alike, and the severities have the weights {weights}, the mildest first. A rank "
        "ignores how small a gap is.",
    )
    page.figure(figures.far_ood(results, backbone), "Clothes against clean digits.")
    page.figure(
        figures.times(results, backbone),
        "CPU time, as a mean over the seeds. Training includes the shared modes that a method "
        "uses. The first seed includes compilation.",
    )


def _add_method(page: Page, results: Results) -> None:
    page.heading("Budgets")
    budgets = results.settings["budgets"]
    names = dict.fromkeys(name for budget in budgets.values() for name in budget)
    page.table(
        ["Setting", *(_BACKBONES.get(backbone, backbone) for backbone in budgets)],
        (
            [name.replace("_", " "), *(budget.get(name, _MISSING) for budget in budgets.values())]
            for name in names
        ),
        f"The {results.settings['preset']} preset. Results under different budgets cannot be "
        "compared.",
    )
    if tuned := results.settings.get("tuned"):
        page.table(
            ["Method", "Settings"],
            (
                [LABELS[method], ", ".join(f"{name} = {value}" for name, value in chosen.items())]
                for method, chosen in tuned.items()
            ),
            "Chosen on validation digits, by pp-bounded benchmark --search.",
        )
