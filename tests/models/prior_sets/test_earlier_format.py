"""Checkpoints of earlier formats. Those of format 1 were stopped during their second prior."""

import json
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
from pp_bounded.models import MLP, GaussianPrior, as_model, fit_priors

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).with_name("saved")
CALLS = {"vi": {}, "chain": {"method": "bounded_mala", "num_warmup": 100}}


def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)


def fit(name, folder, names=("own", "shifted"), **changes):
    priors = {"own": {}, "shifted": {"mean": dist.Normal(8, 1)}}
    priors = {name: priors[name] for name in names}
    options = {"num_samples": 300, "prior_predictive": False, "posterior_predictive": False}
    return fit_priors(
        priors, np.full(3, 4.0), model=model, key=jax.random.key(0), checkpoint=folder,
        progress_bar=False, **options | CALLS.get(name, {}) | changes,
    )  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_keeps_the_finished_member_and_ends_the_other(name, tmp_path):
    folder = shutil.copytree(SAVED / f"format-1-{name}", tmp_path / "run")
    then = xr.load_dataset(folder / "prior-1" / "result.nc", group="posterior")
    with pytest.warns(
        UserWarning, match={"vi": "prior-2 unfinished", "chain": "draws are kept"}[name]
    ):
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


def stored_draws(chain, site):
    """From the records of formats 1 and 2, which the file of the chain's state describes."""
    with xr.open_dataset(chain) as state:
        mark = json.loads(state.attrs["pp_bounded_header"])["draws"]
    fields = [
        (f"{group}/{name}", kind, tuple(shape)) for group, name, kind, shape in mark["fields"]
    ]
    records = np.frombuffer(chain.with_suffix(".draws").read_bytes()[: mark["size"]], fields)
    return records[f"posterior/{site}"]


@pytest.mark.filterwarnings("ignore:The checkpoint .* was begun under")
@pytest.mark.parametrize(
    ("name", "call", "counts", "attempt"),
    [
        ("thinned", {"thinning": 2}, [150, 20], "prior-1"),
        ("nuts", {"method": "nuts"}, [30], "prior-1-longer-1"),
    ],
)
def test_an_unfinished_member_keeps_its_draws_and_goes_on(name, call, counts, attempt, tmp_path):
    folder = shutil.copytree(SAVED / f"format-2-stopped-{name}", tmp_path / "run")
    (folder / "prior-1").rename(folder / attempt)
    with pytest.warns(UserWarning, match="draws are kept"):
        credal = fit(name, folder, ["shifted"], **call)
    draws = credal["shifted"]["posterior"]["mean"].values
    for chain, count in enumerate(counts):
        then = stored_draws(folder / attempt / f"chain-{chain}.nc", "mean")
        np.testing.assert_array_equal(draws[chain, :count], then)
    assert not credal.unconverged
    # The posterior is N(5, sd 0.5), and converged draws are worth 400 independent ones.
    assert draws.mean() == pytest.approx(5, abs=0.1)
    again = fit(name, folder, ["shifted"], **call)
    np.testing.assert_array_equal(again["shifted"]["posterior"]["mean"], draws)


def fit_net(folder, slope=1):
    x = np.linspace(-1, 1, 8, dtype="f4")[:, None]
    net = as_model(MLP([1, 2, 1], key=jax.random.key(0)), likelihood="gaussian", sigma=0.5)
    return fit_priors(
        {"usual": GaussianPrior(1.0)}, x, slope * x[:, 0], model=net, key=jax.random.key(0),
        num_warmup=10, num_samples=12, thinning=2, options={"modes": 2}, checkpoint=folder,
        prior_predictive=False, posterior_predictive=False, progress_bar=False,
    )  # fmt: skip


@pytest.mark.filterwarnings("ignore:The checkpoint .* was begun under")
def test_an_unfinished_net_keeps_its_modes_and_draws(tmp_path):
    folder = shutil.copytree(SAVED / "format-2-stopped-net", tmp_path / "run")
    then = SAVED / "format-2-stopped-net/prior-1/net"
    with pytest.raises(ValueError, match="is of another run"):
        fit_net(folder, slope=2)
    with pytest.warns(UserWarning, match="3 draws are kept"):
        credal = fit_net(folder)
    draws = credal["usual"]["posterior"]["output.kernel"].values
    finished = xr.load_dataset(then / "mode-1/draws.nc", group="posterior")["output.kernel"]
    assert draws.shape[:2] == (2, 6)
    np.testing.assert_array_equal(draws[:1], finished)
    begun = stored_draws(then / "mode-2/chain-0.nc", "output.kernel")
    np.testing.assert_array_equal(draws[1, :3], begun)
