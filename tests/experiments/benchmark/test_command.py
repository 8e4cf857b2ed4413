import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import tiny_benchmark
import xarray as xr

from pp_bounded.experiments import _study
from pp_bounded.experiments._benchmark import command, fits, plan
from pp_bounded.experiments._benchmark.detectors import DETECTORS
from pp_bounded.experiments._benchmark.plan import BASELINES, LABELS, PRESETS
from pp_bounded.experiments._benchmark.scores import summary
from pp_bounded.experiments._cli import main
from pp_bounded.experiments._page import Page

pytestmark = pytest.mark.usefixtures("quick_compilation")


def stamps(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*.nc")}


@pytest.fixture(scope="module")
def tiny():
    with pytest.MonkeyPatch.context() as patch:
        tiny_benchmark.install(patch)
        patch.setattr(command, "report", lambda *_: Page(""))
        yield
    plan.model_of.cache_clear()


@pytest.fixture(scope="module")
def resumed(tiny, tmp_path_factory):
    """A folder whose first run was killed, and the files that this left."""
    folder = tmp_path_factory.mktemp("benchmark")
    words = ["benchmark", "--out", str(folder)]
    with subprocess.Popen([sys.executable, tiny_benchmark.__file__, *words]) as process:
        while not (folder / "fit-cnn-0-gram.nc").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    left = stamps(folder)
    assert main(words) == 0
    return folder, left


def test_a_killed_run_keeps_its_results_and_the_next_makes_the_rest(resumed):
    folder, left = resumed
    assert "fit-cnn-0-gram.nc" in left
    assert "fit-cnn-0-ink.nc" not in left
    assert left.items() <= stamps(folder).items()
    made = pd.read_csv(folder / "scores.csv").groupby("seed")["method"].agg(set)
    assert made.tolist() == [set(LABELS), set(LABELS) - set(BASELINES)]


def test_what_the_killed_run_made_is_what_another_makes_through_an_executor(resumed, monkeypatch):
    file = resumed[0] / "fit-cnn-0-gram.nc"
    before = xr.load_dataset(file, group="gram")
    file.unlink()
    (resumed[0] / "mode-cnn-0-0-of-20-epochs.nc").unlink()
    with ThreadPoolExecutor(1) as executor:
        monkeypatch.setattr(_study, "executor_at", lambda address: nullcontext(executor))
        assert main(["benchmark", "--out", str(resumed[0])]) == 0
    xr.testing.assert_allclose(before, xr.load_dataset(file, group="gram"), rtol=1e-3)


def test_every_method_learns_the_strokes_and_the_csv_holds_its_figures(resumed):
    table = pd.read_csv(resumed[0] / "scores.csv")
    every = summary(table)
    assert every[["Near OOD", "Further changes", "Fashion"]].notna().all(axis=None)
    scores = every.dropna(subset="nll")
    assert set(scores.index.unique(0)) == {m for m in LABELS if "novelty" not in m} - {
        "ink",
        *DETECTORS,
    }
    # Laplace draws lie on the distant shell. Guessing gets 15 of the 20 right once in 50 times.
    distant = scores.index.get_level_values("method").isin(["laplace", "laplace_equal"])
    assert (scores["accuracy"] >= np.where(distant, 0.75, 0.9)).all()
    assert table.query("method == 'map_novelty' and kind == 'noise'")["value"].min() > 0.9
    ink = table.query("method == 'ink' and kind == 'thickening'")
    assert (ink["value"] == 1).all()


def test_the_controls_score_the_maps_own_logits(resumed):
    odds, entropy = (
        xr.load_dataset(resumed[0] / f"fit-cnn-0-{name}.nc", group=name)["values"].values
        for name in ("max_softmax", "map")
    )
    doubt = 1 / (1 + np.exp(-odds.astype(float)))
    expected = -doubt * np.log(doubt) - (1 - doubt) * np.log1p(-doubt)
    np.testing.assert_allclose(entropy, expected, rtol=1e-3, atol=1e-7)


def test_the_search_scores_validation_digits_under_two_distortions(tiny, tmp_path, monkeypatch):
    seen = []

    def recorded(sources, fit):
        seen.append(fit.images)
        return fits.cells_of(sources, fit)

    monkeypatch.setattr(command, "TRIALS", [("ensemble", {}), ("knn", {"k": 10})])
    monkeypatch.setattr(command, "TRAINING_DIGITS", 128)
    monkeypatch.setattr(command, "_SEARCHED_DIGITS", 4)
    monkeypatch.setattr(command, "cells_of", recorded)
    assert main(["benchmark", "--search", "--out", str(tmp_path)]) == 0
    table = pd.read_csv(tmp_path / "search.csv")
    assert table["score"].tolist() == ["novelty", "entropy", "mutual_information", "knn"]
    assert table["settings"].iloc[-1] == "k=10"
    assert table["auc"].between(0, 1).all()
    assert set(seen[0].images["kind"].values) == {"clean", "thickening", "fracture"}
    np.testing.assert_array_equal(seen[0].inputs[:4], tiny_benchmark.strokes("train").x[152:156])


def test_the_paper_preset_has_the_papers_epochs_and_rates():
    budget = PRESETS["paper"]["resnet18"]
    assert (budget.sgd_rate, budget.training_images) == (1e-3, 54_000)
    assert budget.modes_of("ensemble") == [(20, number) for number in range(5)]
    assert budget.modes_of("lbmala_paper") == budget.modes_of("swag") == [(10, 0)]
    assert budget.options_of("lbmala_paper") == {
        "num_warmup": 1000, "num_samples": 400, "num_draws": 5, "fine_tune_epochs": 10,
    }  # fmt: skip


def test_a_backbone_that_the_preset_lacks_is_refused_before_anything_is_made(tmp_path, capsys):
    assert main(["benchmark", "--backbone", "resnet18", "--out", str(tmp_path / "new")]) == 2
    assert "has no resnet18" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
