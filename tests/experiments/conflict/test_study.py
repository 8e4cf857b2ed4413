import argparse
import threading

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from clusters import loopback
from scipy.stats import norm

from pp_bounded import evaluation as ev
from pp_bounded.experiments._conflict.command import add_arguments, run
from pp_bounded.experiments._conflict.findings import findings
from pp_bounded.experiments._conflict.fits import Fitter, features
from pp_bounded.experiments._conflict.plan import PRESETS, Preset, cases
from pp_bounded.experiments._conflict.scores import coverage
from pp_bounded.experiments._page import Page

# One shape of data and one chain, so that there is little to compile.
TINY = Preset(
    "quick",
    hidden=(),
    num_rows=200,
    few_rows=200,
    teacher_steps=30_000,
    short_steps=10,
    long_steps=30,
    few_rows_steps=10,
    repeats=1,
    long_repeats=1,
    num_warmup=5,
    num_samples=10,
    num_chains=1,
    langevin_steps=1,
    num_draws=10,
    num_prior_draws=199,
    grid_size=6,
)


def command(*words):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    run(parser.parse_args(map(str, words)))


def test_the_study_writes_its_report_and_a_rerun_makes_only_the_missing_fit(
    tmp_path, monkeypatch, quick_compilation
):
    fit, chains = Fitter.fit, []

    def sample_once(self, run, data, earlier):
        """Each run of the sampler compiles anew, so the first stands in for all four."""
        if earlier is not None and not chains:
            chains.append(fit(self, run, data, earlier))
        return fit(self, run, data, None) if earlier is None else chains[0]

    monkeypatch.setattr(Fitter, "fit", sample_once)
    # The figures are built, but turning them into pixels is slow and tested with the page.
    monkeypatch.setattr(Page, "figure", lambda page, _, caption: page.paragraph(caption))
    monkeypatch.setitem(PRESETS, "quick", TINY)
    command("--out", tmp_path)
    page, scores = (tmp_path / "report.html").read_text(), pd.read_csv(tmp_path / "scores.csv")
    assert all(f"Figure {number}." in page for number in (1, 2, 3, 4))
    assert list(scores.case) == list(cases(TINY))
    rows = scores.set_index("case")
    assert rows.verdict_zero["narrow-mala"] == "misplaced"
    assert rows.verdict_teacher["narrow-mala"] == "compatible"
    # Ten steps cannot carry a random start to an offset of 100, nor the teacher away from it.
    assert rows.rmse_zero["start"] < 1 < 90 < rows.rmse_zero["poster"]
    with xr.open_datatree(tmp_path / "data.nc") as data:
        assert float(data["rows"]["y"].mean()) == pytest.approx(100, abs=0.3)

    made, saved = [], xr.open_datatree(tmp_path / "long-zero-0.nc").load()
    saved.close()
    (tmp_path / "long-zero-0.nc").unlink()
    monkeypatch.setattr(Fitter, "fit", lambda self, run, *_: made.append(run.name) or saved)
    monkeypatch.setattr("pp_bounded.experiments._conflict.report.report", lambda _: Page(""))
    command("--out", tmp_path)
    assert made == ["long-zero-0"]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "scores.csv"), scores)

    # The worker is a thread here, so that it has the same stand-ins and compiles nothing.
    for name in ("few-zero-0", "few-mala-zero-0"):
        (tmp_path / f"{name}.nc").rename(tmp_path / f"{name}.old")

    def recall(self, run, data, earlier):
        made.append((run.name, threading.current_thread() is threading.main_thread()))
        with xr.open_datatree(tmp_path / f"{run.name}.old") as tree:
            return tree.load()

    monkeypatch.setattr(Fitter, "fit", recall)
    with loopback(1, processes=False) as client:
        command("--out", tmp_path, "--scheduler", client.scheduler.address)
    assert made[1:] == [("few-zero-0", False), ("few-mala-zero-0", False)]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "scores.csv"), scores)
    with pytest.raises(ValueError, match="another seed"):
        command("--out", tmp_path, "--seed", 1)


def test_the_full_preset_has_the_posters_sizes():
    full = PRESETS["full"]
    poster = cases(full)["poster"]
    assert (poster.num_rows, full.batch_size, full.hidden) == (30_000, 1000, (100, 100))
    assert (poster.prior_sd, poster.kl_scale) == (1, "batches")


def test_the_features_are_standardised():
    values = features(np.linspace(-10, 10, 100_001)).astype(float)
    np.testing.assert_allclose([values.mean(0), values.std(0) - 1], 0, atol=1e-3)


def test_coverage_is_the_noises_mass_in_a_region_with_a_gap():
    union = ev.ihdr([ev.hdr(np.full((1, 1, 1), mean), sigma=0.01) for mean in (-0.1, 0.1)])
    exact = 2 * (norm.cdf(1.196) - norm.cdf(0.804))
    assert coverage(union, np.zeros(1)) == pytest.approx(exact, abs=1e-4)


def verdicts(**changes):
    """Claim → verdict for two repeats of each case, in which the priors make no difference."""
    neutral = {"rmse": 0.1, "coverage": 0.95, "p_value": 0.5, "unmoved": 0.1}
    neutral |= {"verdict": "compatible", "statistic": "mean"}
    scores = pd.DataFrame(
        {
            f"{name}_{prior}": value
            for name, value in neutral.items()
            for prior in ("zero", "teacher")
        }
        | dict.fromkeys(["median_variance_ratio", "mean_variance_ratio", "widening"], 1.0)
        | dict.fromkeys(["r_hat_zero", "r_hat_teacher"], 1.0 if case.after else np.nan)
        | {"case": name, "title": case.title, "prior_sd": case.prior_sd, "coverage_union": 0.99}
        for name, case in cases(Preset()).items()
        for _ in range(2)
    )
    for case, columns in changes.items():
        for column, values in columns.items():
            scores.loc[scores.case == case, column] = values
    return {finding.claim: finding.verdict for finding in findings(scores)}


LOST = {"coverage_zero": 0.8, "p_value_zero": 0.001}


@pytest.mark.parametrize(
    ("claim", "changes", "verdict"),
    [
        ("wrong place", {"poster": {"verdict_zero": "wide"}}, "Does not hold."),
        ("wrong place", {"poster": {"verdict_zero": "misplaced"}}, "Holds."),
        ("zero fits worse", {"narrow": {"rmse_zero": 0.2}}, "Does not hold in the poster"),
        ("zero fits worse", {"poster": {"rmse_zero": 0.2}}, "Holds in the poster"),
        ("zero fits worse", {"poster": {"rmse_zero": [0.2, 0.1]}}, "Holds in some repeats"),
        ("median within", {"poster": {"mean_variance_ratio": 3.0}}, "Holds"),
        ("mean within", {"poster": {"mean_variance_ratio": 3.0}}, "Does not hold"),
        ("owe little", {"poster": {"unmoved_teacher": 0.9}}, "Does not hold"),
        ("seems to fit", {"start": {"rmse_teacher": 0.05}}, "Holds"),
        ("long run", {"long": {"rmse_zero": 0.01}}, "Does not hold"),
        ("long run", {"long": {"rmse_zero": 0.01, "rmse_teacher": 0.01}}, "Holds"),
        ("union covers", {}, "Not tested"),
        ("union covers", {"narrow": LOST}, "Holds."),
        ("union covers", {"narrow": LOST | {"p_value_zero": 0.2}}, "Does not hold"),
        ("union covers", {"narrow": LOST | {"coverage_union": 0.94}}, "Does not hold"),
        ("agrees with VI", {"narrow": {"rmse_zero": 0.2}}, "Holds in some cases"),
    ],
)
def test_verdicts_follow_the_scores(claim, changes, verdict):
    (found,) = (value for text, value in verdicts(**changes).items() if claim in text)
    assert found.startswith(verdict)
