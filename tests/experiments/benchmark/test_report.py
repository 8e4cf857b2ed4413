"""The page, from made-up cells whose AUCs are known: Φ(shift / √2)."""

import re
from html import unescape

import numpy as np
import pytest
import xarray as xr
from scipy.special import ndtr, ndtri

from pp_bounded.experiments._benchmark import figures
from pp_bounded.experiments._benchmark.distortions import CONDITIONS
from pp_bounded.experiments._benchmark.report import verdict, write_report
from pp_bounded.experiments._benchmark.results import (
    FURTHER_KINDS,
    LABELS,
    OURS,
    Results,
    cell_name,
    summary,
    tidy,
)
from pp_bounded.experiments._folder import StudyFolder

KINDS = ["clean", *(c.kind for c in CONDITIONS), *FURTHER_KINDS, "fashion"]
LEVELS = np.array([0, *(c.level for c in CONDITIONS), *[0] * 6])
COORDS = {"kind": ("condition", KINDS), "level": ("condition", LEVELS)}
SETTINGS = {"preset": "<tiny>", "budgets": {"cnn": {"training_epochs": 7}}}
GALLERY = xr.DataArray(
    np.arange(19, dtype="uint8")[:, None, None, None] * np.ones((2, 28, 28), "uint8"),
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


def test_the_page_holds_its_seven_figures_and_needs_no_other_file(html):
    sources = re.findall(r'(?:src|href)="([^"]{22})', html)
    assert sources == ["data:image/png;base64,"] * 7


def test_the_tables_give_the_known_aucs_and_their_paired_difference(html):
    scores, gaps, other, fit, each, *_ = rows_of(html, "Our chain")
    ours, theirs = (near(0.6) + near(0.61)) / 2, (near(0.3) + near(0.31)) / 2
    assert float(scores[1].split()[0]) == pytest.approx(ours, abs=0.002)
    assert float(gaps[0].split()[0]) == pytest.approx(ours - theirs, abs=0.002)
    assert (other[0], fit[1].split()[0]) == (scores[1], "0.0400")
    assert each[0] == "0.500"


def test_the_ink_control_has_an_auc_but_no_accuracy(html):
    scores, *_ = rows_of(html, "Amount of ink (control)")
    assert float(scores[1].split()[0]) == pytest.approx(near(0.1), abs=0.002)
    assert len(rows_of(html, "Amount of ink")) == len(rows_of(html, "Our chain")) - 2
    assert not re.search(r"\bnan\b", re.sub("<img.*?>", "", html))


def test_the_page_states_the_weights_and_the_budgets(html):
    assert "0.500, 0.333, 0.167" in html
    assert rows_of(html, "training epochs") == [["7"]]
    assert "The &lt;tiny&gt; preset" in html


def test_the_verdict_names_the_winner_and_splits_our_difference_into_its_causes():
    slopes = {"map": 0.1, "ensemble": 0.2, "map_novelty": 0.5, "ensemble_novelty": 0.7, OURS: 0.6}
    slopes |= {"knn": 0.3, "gram": 0.9}
    text = verdict(summary(tidy([cell(name, 0, slope) for name, slope in slopes.items()])))
    assert "by “Gram matrices”" in text
    pairs = [(0.9, 0.2), (0.6, 0.9), (0.5, 0.1), (0.7, 0.5), (0.6, 0.7)]
    found = [float(number) for number in re.findall(r"-?0\.\d+", text.replace("−", "-"))]
    assert found == pytest.approx([near(0.9), *(near(a) - near(b) for a, b in pairs)], abs=0.002)


def test_a_method_does_not_win_by_having_run_only_in_a_lucky_seed():
    cells = [cell("ensemble", 0, 0.9), cell("ensemble", 1, 0.1), cell("swag", 0, 0.8)]
    assert "by “Deep ensemble”" in verdict(summary(tidy(cells)))


def test_the_severity_figure_draws_each_methods_mean(cells):
    line = figures.severity(results_of(cells), "cnn").axes[0].lines[0]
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
    assert "The best mean AUC is" in html
