"""The benchmark's page. Its text describes the method; every outcome is computed."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from pp_bounded.experiments._folder import StudyFolder
from pp_bounded.experiments._page import Page

from . import figures
from .distortions import CONDITIONS
from .figures import OURS
from .results import (
    CONTROLS,
    HELD_OUT_KINDS,
    KINDS,
    LABELS,
    LEVEL_WEIGHTS,
    REFERENCE,
    SEARCHED_KINDS,
    Results,
    aucs,
    over_seeds,
    paired_differences,
    read_results,
    summary,
)

TARGET_GAIN = 0.03
_HEADLINE = "entropy"
_MISSING = "–"
_BACKBONES = {"cnn": "CNN", "resnet18": "ResNet18"}
_MEANINGS = {
    "fragility": "The spread of the draws' logits, over the lead of the likeliest class. ",
    "mutual_information": "The predictive entropy minus the draws' own mean entropy. ",
}
# Column of the summary → its heading and its decimals.
_AUCS = {"near": ("Near OOD", 3), "searched": ("Searched", 3), "held_out": ("Held out", 3)}
_FASHION = {"fashion": ("Fashion", 3)}
_FIT = {"accuracy": ("Accuracy", 4), "nll": ("NLL", 4)}
_RANK = {"rank": ("Rank", 1)}


def write_report(folder: Path) -> Path:
    """Write ``report.html`` from the cells that the folder holds so far, and return its path."""
    results = read_results(folder)
    study = StudyFolder(folder, "benchmark", results.settings)
    return study.write_text("report.html", report(results).html())


def report(results: Results) -> Page:
    page = Page("Telling distorted digits from clean ones")
    page.paragraph(
        "The lbMALA paper's benchmark. Nets learn from undistorted MNIST digits, and each method "
        "scores how strange an image looks. An AUC is the chance that a distorted test digit "
        "scores higher than a clean one: 0.5 is a guess, and 1 is perfect."
    )
    page.paragraph(
        "Near OOD is the mean AUC of the twelve distortions. Settings were chosen on validation "
        f"digits under {' and '.join(SEARCHED_KINDS)} (searched), so "
        f"{' and '.join(HELD_OUT_KINDS)} (held out) are the real test. A ± is Student's "
        "95% interval over the seeds."
    )
    page.figure(
        figures.gallery(results.gallery),
        "Test digits at each severity. Plain is enlarged, thresholded and shrunk like the others, "
        "but not distorted.",
    )
    for backbone, rows in results.table.groupby("backbone", sort=False):
        name = _BACKBONES.get(str(backbone), str(backbone))
        _add_scores(page, results, rows, str(backbone), name)
        _add_details(page, results, rows, str(backbone), name)
        _add_other_scores(page, results, rows, str(backbone), name)
    _add_method(page, results)
    return page


def findings(scores: pd.DataFrame) -> list[tuple[str, str, str]]:
    """Our recipe against its targets, from one backbone's summary: target, verdict, evidence."""

    def gap(column: str) -> pd.Series:
        return paired_differences(scores[column]).xs(OURS, level="method").iloc[0]

    ranks = over_seeds(scores["rank"])["mean"].droplevel("backbone")
    place, best = int(ranks.rank(method="min")[OURS]), str(ranks.idxmin())
    evidence = f"place {place} of {len(ranks)}, at {ranks[OURS]:.1f}"
    if place > 1:
        evidence += f"; first is {LABELS[best]}, at {ranks[best]:.1f}"
    rows = [("First in weighted rank", "met" if place == 1 else "missed", evidence)]
    targets = [
        (f"Near-OOD AUC {TARGET_GAIN} above the ensemble's", "near", 1, TARGET_GAIN),
        ("The same on the held-out kinds alone", "held_out", 1, TARGET_GAIN),
        ("Accuracy no lower than the ensemble's", "accuracy", 1, 0),
        ("NLL no higher than the ensemble's", "nll", -1, 0),
    ]
    for target, column, sign, needed in targets:
        found = gap(column)
        verdict = "met" if sign * found["mean"] >= needed else "missed"
        if found["lower"] < needed < found["upper"]:
            verdict += ", within the noise"
        rows.append((target, verdict, _estimate(found, 4, "+")))
    return rows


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
        }
    )
    rows = (
        [_label(method), *row] for (_, method), *row in cells.itertuples() if {*row} != {_MISSING}
    )
    page.table(["Method", *cells], rows, caption)


def _can_pair(scores: pd.DataFrame) -> bool:
    methods = set(scores.index.unique("method")) - {"ink"}
    return REFERENCE in methods and len(methods) > 1


def _with_best_reference(rows: pd.DataFrame) -> pd.DataFrame:
    """Leave the ensemble one score, so that no target is met by choosing one that hurts it."""
    theirs = (rows["method"] == REFERENCE) & (rows["metric"] == "auc")
    near = rows[theirs & rows["kind"].isin(KINDS)].groupby("score")["value"].mean()
    return rows if near.empty else rows[~theirs | (rows["score"] == near.idxmax())]


def _add_findings(page: Page, scores: pd.DataFrame, score: str) -> None:
    if {OURS, REFERENCE} <= set(scores.index.unique("method")):
        page.table(
            [f"Target for {LABELS[OURS]}", "Verdict", "Evidence"],
            findings(scores),
            f"Scored by {score}. A verdict follows the mean over the seeds; it is within "
            "the noise if the interval holds the target.",
        )


def _add_each_score(page: Page, rows: pd.DataFrame) -> None:
    """A score that merely hurts the ensemble would flatter ours, so its best counts too."""
    held = [set(rows["score"][rows["method"] == method]) for method in (OURS, REFERENCE)]
    shared = [score for score in rows["score"].unique() if score and score in held[0] & held[1]]
    if len(shared) < 2:
        return
    near = pd.DataFrame({score: summary(rows, score)["near"] for score in shared})
    theirs = near.index.get_level_values("method") == REFERENCE
    best = str(near[theirs].mean().idxmax())
    lines = []
    for score in shared:
        means = over_seeds(near[score]).droplevel("backbone")
        gaps = [
            paired_differences(near[score].mask(theirs, near[other])).xs(OURS, level="method")
            for other in (score, best)
        ]
        lines.append(
            [
                score.replace("_", " "),
                *(_estimate(means.loc[method], 3, "") for method in (OURS, REFERENCE)),
                *(_estimate(gap.iloc[0], 3, "+") for gap in gaps),
            ]
        )
    page.table(
        ["Score", LABELS[OURS], LABELS[REFERENCE], "Difference", "From the ensemble's best"],
        lines,
        f"Near-OOD AUC under each score. The ensemble's best is {best.replace('_', ' ')}. The "
        "other scores have sections of their own below.",
    )


def _add_scores(page: Page, results: Results, rows: pd.DataFrame, backbone: str, name: str) -> None:
    scores = summary(rows)
    seeds = scores.groupby("method", sort=False).size()
    page.heading(f"{name}: results")
    if seeds.max() == 1:
        page.paragraph("One seed ran, so there are no intervals, and small gaps mean little.")
    elif seeds.min() == seeds.max():
        page.paragraph(f"Means over {seeds.max()} seeds.")
    else:
        page.paragraph(
            f"The run is unfinished: methods have from {seeds.min()} to {seeds.max()} seeds, so "
            "their means and ranks cannot be compared yet."
        )
    _add_findings(page, scores, _HEADLINE)
    _add_each_score(page, rows)
    _table(
        page,
        scores,
        _RANK | _AUCS | _FASHION,
        "The weighted rank, and AUCs. The score is the predictive entropy, unless a control's name "
        "gives another. The amount of ink needs no net: it shows how easy the task is.",
    )
    _table(page, scores, _FIT | {"ece": ("ECE", 4)}, "On the clean test digits.")
    if _can_pair(scores):
        page.heading(f"{name}: differences from the ensemble")
        page.figure(
            figures.differences(results, backbone),
            "Paired by seed, so that the luck of the modes that the methods share cancels.",
        )
        caption = "The method's figure minus the ensemble's. For NLL, lower is better."
        _table(page, scores, _AUCS | _FASHION | _FIT, caption, paired_differences)


def _add_details(
    page: Page, results: Results, rows: pd.DataFrame, backbone: str, name: str
) -> None:
    page.heading(f"{name}: each distortion")
    page.figure(
        figures.severity(results, backbone), "Means over the seeds. Dashed lines are controls."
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
        "All methods and controls are ranked by AUC in each distortion and seed. The kinds count "
        f"alike, and the severities have the weights {weights}, the mildest first. A rank "
        "ignores how small a gap is.",
    )
    page.figure(figures.far_ood(results, backbone), "Clothes against clean digits.")
    page.figure(
        figures.times(results, backbone),
        "CPU time, as a mean over the seeds. Training includes the shared modes that a method "
        "uses. The first seed includes compilation.",
    )


def _add_other_scores(
    page: Page, results: Results, rows: pd.DataFrame, backbone: str, name: str
) -> None:
    holders = rows[rows["metric"] == "auc"].groupby("score", sort=False)["method"].unique()
    for score, methods in holders.items():
        if score == _HEADLINE or len(methods) < 2:
            continue
        scores, words = summary(rows, str(score)), str(score).replace("_", " ")
        page.heading(f"{name}: {words} as the score")
        page.paragraph(_MEANINGS.get(str(score), "") + "The paper uses entropy instead.")
        fair = summary(_with_best_reference(rows), str(score))
        _add_findings(page, fair, f"{words} (the ensemble has its own best near-OOD score)")
        others = [LABELS[method] for method in rows["method"].unique() if method not in methods]
        caption = f" These have none, and keep their own score: {'; '.join(others)}." * bool(others)
        _table(page, scores, _RANK | _AUCS | _FASHION, f"AUCs of the {words}.{caption}")
        if _can_pair(scores):
            caption = "The same, minus the ensemble's in the same seed."
            _table(page, scores, _AUCS | _FASHION, caption, paired_differences)
        page.figure(figures.severity(results, backbone, str(score)), f"AUCs of the {words}.")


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
