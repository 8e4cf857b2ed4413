from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from clusters import loopback
from scipy.stats import norm

from pp_bounded import evaluation as ev
from pp_bounded.experiments import _page
from pp_bounded.experiments._cli import main
from pp_bounded.experiments._conflict import command, fits
from pp_bounded.experiments._conflict.fits import PRESETS, Preset
from pp_bounded.experiments._conflict.report import coverage, verdicts


class Tiny(Preset):
    """A linear net, whose posterior every sampler finds, in one case."""

    @property
    def cases(self):
        return {"poster": replace(super().cases["narrow"], methods=("auto", "vi"))}


TINY = Tiny(
    small_hidden=(),
    num_rows=200,
    teacher_steps=6000,
    small_vi_steps=10,
    repeats=1,
    num_draws=40,
    num_prior_draws=199,
    grid_size=6,
)


def run(*words):
    return main(["conflict", *map(str, words)])


def test_the_study_writes_its_report_and_a_rerun_makes_only_the_missing_fit(
    tmp_path, monkeypatch, capsys, quick_compilation
):
    # The figures are built, but turning them into pixels is slow and tested with the page.
    monkeypatch.setattr(_page, "_image", lambda _, caption: caption)
    monkeypatch.setitem(PRESETS, "quick", TINY)
    assert run("--out", tmp_path) == 0
    scores = pd.read_csv(tmp_path / "scores.csv")
    sampled = scores.set_index("method").loc["auto"]
    assert (sampled.verdict_zero, sampled.verdict_teacher) == ("misplaced", "compatible")
    # The prior is worth 100, and the data 5,000, so the offset of 5 falls about 0.1 short.
    assert sampled.rmse_zero == pytest.approx(5 * 100 / 5100, rel=0.3)
    assert sampled.coverage_zero < 0.92 < sampled.coverage_union
    assert "Holds (misplaced)" in (tmp_path / "report.html").read_text()

    saved = xr.load_datatree(tmp_path / "poster-vi-0-zero.nc")
    (tmp_path / "poster-vi-0-zero.nc").unlink()

    def remake(_, job):
        saved.attrs["remade"] = job[0].name
        return saved

    monkeypatch.setattr(command, "fit", remake)
    with loopback(1, processes=False) as client:
        assert run("--out", tmp_path, "--scheduler", client.scheduler.address) == 0
    made = [xr.load_datatree(path).attrs.get("remade") for path in tmp_path.glob("poster-*.nc")]
    assert list(filter(None, made)) == ["poster-vi-0-zero"]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "scores.csv"), scores)
    assert run("--out", tmp_path, "--seed", 1) == 2
    assert "another seed" in capsys.readouterr().err


def test_the_full_preset_has_the_posters_sizes():
    full = PRESETS["full"]
    poster = full.cases["poster"]
    assert (poster.num_rows, full.batch_size, full.hidden) == (30_000, 1000, (100, 100))
    assert poster.prior_sd == 1


def test_the_features_are_standardised():
    values = fits.features(np.linspace(-10, 10, 100_001)).astype(float)
    np.testing.assert_allclose([values.mean(0), values.std(0) - 1], 0, atol=1e-3)


def test_coverage_is_the_noises_mass_in_a_region_with_a_gap():
    union = ev.ihdr([ev.hdr(np.full((1, 1, 1), mean), sigma=0.01) for mean in (-0.1, 0.1)])
    exact = 2 * (norm.cdf(1.196) - norm.cdf(0.804))
    assert coverage(union, np.zeros(1)) == pytest.approx(exact, abs=1e-4)


def test_a_claim_holds_if_it_does_in_every_repeat():
    scores = {"verdict_zero": "wide", "rmse_ratio": [1, 2], "variance_ratio": 2, "widening": 1.05}
    expected = ["Does not hold (wide)", "Sometimes (1–2)", "Holds (2)", "Does not hold (1.05)"]
    assert verdicts(pd.DataFrame(scores)).tolist() == expected
