"""The page, from made-up cells whose AUCs are known: Φ(shift / √2)."""

import re

import numpy as np
import pytest
import xarray as xr
from scipy.special import ndtr, ndtri

from pp_bounded.experiments._benchmark.distortions import CONDITIONS
from pp_bounded.experiments._benchmark.images import CHANGES
from pp_bounded.experiments._benchmark.plan import PRESETS
from pp_bounded.experiments._benchmark.report import report

KINDS = ["clean", *(c.kind for c in CONDITIONS), *CHANGES, "fashion"]
LEVELS = np.array([0, *(c.level for c in CONDITIONS), *[0] * 6])
COORDS = {"kind": ("condition", KINDS), "level": ("condition", LEVELS)}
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


def tables_of(page):
    """Each table's rows, by their first cell."""
    tables = (part for part in page._parts if isinstance(part, str) and "<table" in part)
    cells = ([re.findall("<td>(.*)</td>", row) for row in table.split("<tr")] for table in tables)
    return [{row[0]: row[1:] for row in rows if row} for rows in cells]


def axes_of(page):
    return [part[0].axes for part in page._parts if not isinstance(part, str)]


@pytest.fixture(scope="module")
def page():
    both = ("entropy", "mutual_information")
    cells = [
        *(cell("ensemble", seed, 0.3 + 0.01 * seed, both) for seed in range(2)),
        *(cell("bounded_mala", seed, 0.6 + 0.01 * seed, both, nll=0.04) for seed in range(2)),
        *(cell("ink", seed, 0.1, ["ink"]) for seed in range(2)),
    ]
    return report(cells, GALLERY, PRESETS["quick"])


def test_the_page_holds_its_four_figures_and_needs_no_other_file(page):
    html = page.html()
    assert re.findall(r'(?:src|href)="([^"]{22})', html) == ["data:image/png;base64,"] * 4
    assert not re.search(r"\bnan\b", re.sub("<img.*?>", "", html), re.IGNORECASE)


def test_the_tables_give_the_known_aucs_and_their_paired_difference(page):
    gaps, scores, other, fit, each, budgets = tables_of(page)
    ours, theirs = (near(0.6) + near(0.61)) / 2, (near(0.3) + near(0.31)) / 2
    assert float(scores["Our chain"][0].split()[0]) == pytest.approx(ours, abs=0.002)
    assert float(gaps["Our chain"][0].split()[0]) == pytest.approx(ours - theirs, abs=0.002)
    assert other["Our chain"] == scores["Our chain"]
    assert (fit["Our chain"][1].split()[0], each["Our chain"][0]) == ("0.040", "0.500")
    assert budgets["training_images"] == ["4096"]


def test_the_ink_control_has_an_auc_but_no_accuracy(page):
    _, scores, _, fit, *_ = tables_of(page)
    assert float(scores["Amount of ink"][0].split()[0]) == pytest.approx(near(0.1), abs=0.002)
    assert "Amount of ink" not in fit


def test_a_method_does_not_come_first_by_having_run_only_in_a_lucky_seed():
    cells = [cell("ensemble", 0, 0.9), cell("ensemble", 1, 0.1), cell("swag", 0, 0.8)]
    gaps, scores, *_ = tables_of(report(cells, GALLERY, PRESETS["quick"]))
    assert list(gaps) == list(scores) == ["Deep ensemble", "SWAG"]
    assert "±" not in scores["SWAG"][0]


def test_the_severity_figure_draws_each_methods_mean(page):
    line = axes_of(page)[2][0].lines[0]
    expected = ndtr(np.outer([0.6, 0.61], [1, 2, 3]) / 2**0.5).mean(axis=0)
    assert line.get_label() == "Our chain"
    np.testing.assert_allclose(line.get_ydata(), expected, atol=0.002)


def test_the_gallery_puts_each_condition_under_its_kind(page):
    shown = {
        ax.get_title(): np.unique(ax.images[0].get_array()).tolist() for ax in axes_of(page)[0]
    }
    assert (shown["clean"], shown["swelling"]) == ([0], [8, 9, 10])


def test_entropies_of_zero_stay_in_the_histograms():
    one = cell("map", 0, 0.1)
    one["values"] *= np.arange(200) > 50
    clean = axes_of(report([one], GALLERY, PRESETS["quick"]))[-1][0].patches[0]
    assert clean.get_data().values.sum() == 200
