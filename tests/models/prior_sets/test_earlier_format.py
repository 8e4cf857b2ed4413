"""Checkpoints of format 1 go on as they began. Each was stopped during its second prior."""

import shutil
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

from pp_bounded.models import fit_priors

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).with_name("saved")
CALLS = {"vi": {}, "chain": {"method": "bounded_mala", "num_warmup": 100}}


def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)


def fit(name, folder):
    priors = {"own": {}, "shifted": {"mean": dist.Normal(8, 1)}}
    options = {"num_samples": 300, "prior_predictive": False, "posterior_predictive": False}
    return fit_priors(
        priors, np.full(3, 4.0), model=model, key=jax.random.key(0), checkpoint=folder,
        progress_bar=False, **options, **CALLS[name],
    )  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_keeps_the_finished_member_and_ends_the_other(name, tmp_path):
    folder = shutil.copytree(SAVED / f"format-1-{name}", tmp_path / "run")
    then = xr.load_dataset(folder / "prior-1" / "result.nc", group="posterior")
    credal = fit(name, folder)
    np.testing.assert_array_equal(credal["own"]["posterior"]["mean"], then["mean"])
    draws = credal["shifted"]["posterior"]["mean"].values
    # The posterior is N(5, sd 0.5), and these draws are worth at least 100 independent ones.
    assert draws.shape == (1, 300)
    assert draws.mean() == pytest.approx(5, abs=0.2)
    assert draws.std() == pytest.approx(0.5, rel=0.3)
