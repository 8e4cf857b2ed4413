"""Checkpoints of earlier formats. Those of format 1 were stopped during their second prior."""

import shutil
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import groups_of
from pp_bounded.models import fit_priors

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).with_name("saved")
CALLS = {"vi": {}, "chain": {"method": "bounded_mala", "num_warmup": 100}}


def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)


def fit(name, folder, **changes):
    priors = {"own": {}, "shifted": {"mean": dist.Normal(8, 1)}}
    options = {"num_samples": 300, "prior_predictive": False, "posterior_predictive": False}
    return fit_priors(
        priors, np.full(3, 4.0), model=model, key=jax.random.key(0), checkpoint=folder,
        progress_bar=False, **options | CALLS.get(name, {}) | changes,
    )  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_keeps_the_finished_member_and_ends_the_other(name, tmp_path):
    folder = shutil.copytree(SAVED / f"format-1-{name}", tmp_path / "run")
    then = xr.load_dataset(folder / "prior-1" / "result.nc", group="posterior")
    with pytest.warns(UserWarning, match="prior-2 unfinished"):
        credal = fit(name, folder)
    np.testing.assert_array_equal(credal["own"]["posterior"]["mean"], then["mean"])
    draws = credal["shifted"]["posterior"]["mean"].values
    # The posterior is N(5, sd 0.5), and these draws are worth at least 100 independent ones.
    assert ("variational" in credal["shifted"]) == (name == "vi")
    assert draws.mean() == pytest.approx(5, abs=0.2)
    assert draws.std() == pytest.approx(0.5, rel=0.3)


@pytest.mark.filterwarnings("ignore:The checkpoint .* was begun under")
def test_format_2_opens_with_the_last_attempt_at_each_prior(tmp_path, monkeypatch):
    monkeypatch.delattr("pp_bounded.models._prior_sets.fitting.Fitting._member")
    folder = shutil.copytree(SAVED / "format-2", tmp_path / "run")
    credal = fit("default", folder, num_samples=150, prior_predictive=100)
    for number, member in enumerate(credal.values(), 1):
        last = sorted(folder.glob(f"prior-{number}*"))[-1]
        with xr.open_datatree(last / "result.nc") as then:
            for name in then.children:
                xr.testing.assert_equal(groups_of(member)[name], then[name].to_dataset())
    assert ev.prior_conflict(credal["shifted"]).sites == ("mean",)
