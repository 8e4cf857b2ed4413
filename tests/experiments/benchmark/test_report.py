"""The page, from made-up cells whose AUCs are known: Φ(shift / √2)."""

import re
from html import unescape

import numpy as np
import pytest
import xarray as xr
from scipy.special import ndtr, ndtri

from pp_bounded.experiments._benchmark import figures
from pp_bounded.experiments._benchmark.distortions import CONDITIONS
from pp_bounded.experiments._benchmark.report import (
    _add_each_score,
    _with_best_reference,
    findings,
    write_report,
)
from pp_bounded.experiments._benchmark.results import LABELS, Results, cell_name, summary, tidy
from pp_bounded.experiments._folder import StudyFolder
from pp_bounded.experiments._page import Page

KINDS = ["clean", *(c.kind for c in CONDITIONS), "fashion"]
LEVELS = np.array([0, *(c.level for c in CONDITIONS), 0])
COORDS = {"kind": ("condition", KINDS), "level": ("condition", LEVELS)}
SETTINGS = {"preset": "<tiny>", "budgets": {"cnn": {"training_epochs": 7}}}
GALLERY = xr.DataArray(
    np.arange(14, dtype="uint8")[:, None, None, None] * np.ones((2, 28, 28), "uint8"),
    dims=["condition", "input", "row", "column"],
    coords={name: (dim, values[:-1]) for name, (dim, values) in COORDS.items()},
)
QUANTILES = ndtri((np.arange(200) + 0.5) / 200)


def cell(method, seed, slope, scores=("entropy",), backbone="cnn", **metrics):
    shifts = slope * LEVELS + 4.0 * (np.array(KINDS) == "fashion")
    values = np.exp(QUANTILES + shifts[:, None] - 7)
    if method != "ink":
        times = {"training_seconds": 30.0, "evaluation_seconds": 2.0}
        metrics = {"accuracy": 0.99, "nll": 0.03, "ece": 0.004} | times | metrics
    return xr.Dataset(
        {"values": (("score", "condition", "input"), [values] * len(scores))},
        coords={"score": list(scores), **COORDS},
        attrs={"backbone": backbone, "method": method, "seed": seed, **metrics},
    )


def near(slope):
    return ndtr(slope * np.arange(1, 4) / 2**0.5).mean()


def results_of(cells):
    named = {(one.backbone, one.method, one.seed): one for one in cells}
    return Results(SETTINGS, named, GALLERY, tidy(cells))


def page_of(path, cells):
    folder = StudyFolder(path, "benchmark", SETTINGS)
    folder.result("gallery", lambda: xr.DataTree(GALLERY.to_dataset(name="images")))
    for one in cells:
        folder.result(cell_name(one.backbone, one.method, one.seed), xr.DataTree(one).copy)
    return write_report(path).read_text(encoding="utf-8")


def rows_of(html, label):
    rows = [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr>(.*?)</tr>", html)]
    return [[unescape(text) for text in row[1:]] for row in rows if row and label in row[0]]


@pytest.fixture(scope="module")
def cells():
    both = ("entropy", "mutual_information")
    return [
        *(cell("ensemble", seed, 0.3 + 0.01 * seed, both) for seed in range(2)),
        *(cell("bounded_mala", seed, 0.6 + 0.01 * seed, both, nll=0.04) for seed in range(2)),
        *(cell("ink", seed, 0.1, ["ink"]) for seed in range(2)),
    ]


@pytest.fixture(scope="module")
def html(cells, tmp_path_factory):
    return page_of(tmp_path_factory.mktemp("benchmark"), cells)


def test_the_page_holds_its_eight_figures_and_needs_no_other_file(html):
    sources = re.findall(r'(?:src|href)="([^"]{22})', html)
    assert sources == ["data:image/png;base64,"] * 8


def test_the_tables_give_the_known_aucs_and_their_paired_difference(html):
    scores, _, gaps, each, *_ = rows_of(html, "lbMALA, ours")
    ours, theirs = (near(0.6) + near(0.61)) / 2, (near(0.3) + near(0.31)) / 2
    assert float(scores[1].split()[0]) == pytest.approx(ours, abs=0.002)
    assert float(gaps[0].split()[0]) == pytest.approx(ours - theirs, abs=0.002)
    assert each[0] == "0.500"


def test_the_ink_control_has_an_auc_but_no_accuracy(html):
    scores, gaps, *_ = rows_of(html, "Amount of ink (control)")
    assert float(scores[1].split()[0]) == pytest.approx(near(0.1), abs=0.002)
    assert gaps[-2:] == ["–"] * 2
    assert not re.search(r"\bnan\b", re.sub("<img.*?>", "", html))


def test_the_page_states_the_weights_the_budgets_and_the_other_scores(html):
    assert "0.500, 0.333, 0.167" in html
    assert rows_of(html, "training epochs") == [["7"]]
    assert "The &lt;tiny&gt; preset" in html
    assert "mutual information as the score" in html


def test_a_score_that_only_hurts_the_ensemble_is_no_gain_over_its_best():
    both = ("entropy", "fragility")
    ensemble, page = cell("ensemble", 0, 0.5, both), Page("")
    ensemble["values"][1] = cell("ensemble", 0, 0.1)["values"].values[0]
    rows = tidy([ensemble, cell("bounded_mala", 0, 0.5, both)])
    assert findings(summary(_with_best_reference(rows), "fragility"))[1][1] == "missed"
    _add_each_score(page, rows)
    (gain, over_best) = rows_of(page.html(), "fragility")[0][2:]
    assert float(gain) == pytest.approx(near(0.5) - near(0.1), abs=0.002)
    assert float(over_best) == 0


def test_the_verdicts_follow_the_results(cells):
    def verdicts(cells):
        return [verdict for _, verdict, _ in findings(summary(tidy(cells)))]

    assert verdicts(cells) == ["met", "met", "met", "met", "missed"]
    worse = [cell("bounded_mala", s, 0.2 + 0.01 * s, accuracy=0.98 + 0.015 * s) for s in range(2)]
    expected = ["missed", "missed", "missed", "missed, within the noise", "met"]
    assert verdicts(cells[:2] + worse) == expected


def test_the_severity_figure_draws_each_methods_mean(cells):
    line = figures.severity(results_of(cells), "cnn").axes[0].lines[1]
    expected = ndtr(np.outer([0.6, 0.61], [1, 2, 3]) / 2**0.5).mean(axis=0)
    assert line.get_label() == LABELS["bounded_mala"]
    np.testing.assert_allclose(line.get_ydata(), expected, atol=0.002)


def test_the_gallery_puts_each_condition_under_its_kind():
    axes = figures.gallery(GALLERY).axes
    shown = {ax.get_title(): np.unique(ax.images[0].get_array()).tolist() for ax in axes}
    assert shown["clean"] == [0]
    assert shown["swelling"] == [8, 9, 10]


def test_entropies_of_zero_stay_in_the_histograms(cells):
    values = cells[0]["values"].sel(score="entropy") * (np.arange(200) > 50)
    clean = figures.histograms({"map": values}).axes[0].patches[0]
    assert clean.get_data().values.sum() == pytest.approx(1)


def test_a_run_that_has_only_begun_gets_a_page_without_intervals(tmp_path, monkeypatch):
    monkeypatch.setattr(figures.Figure, "savefig", lambda *_, **__: None)
    html = page_of(tmp_path, [cell("map", 0, 0.3)])
    assert "One seed ran" in html
    assert "\xa0±" not in html
    assert "Verdict" not in html
