"""What format 1 stored opens, resumes and predicts as it did. saved_runs.py has the calls."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import saved_runs
from saved_runs import X

from pp_bounded import diagnose
from pp_bounded import evaluation as ev
from pp_bounded._io import netcdf
from pp_bounded.models import load, load_predictor

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).with_name("saved")


@pytest.fixture(params=["jax", "torch"])
def library(request):
    if request.param == "torch":
        pytest.importorskip("pyro.infer", reason="needs the pyro extra")
    return request.param


def assert_predicts_as_then(predictor, idata):
    then = idata["predictions"]["probs"].mean(["chain", "draw"])
    np.testing.assert_allclose(predictor(X[:4]).mean, then, atol=1e-6)


def test_a_saved_net_predicts_and_flags_the_same(library):
    path, net = SAVED / f"format-1-{library}.nc", getattr(saved_runs, f"{library}_net")(seed=1)
    predictor, idata = load_predictor(path, net), load(path)
    assert_predicts_as_then(predictor, idata)
    scores = ev.entropy(idata)["epistemic"].values
    clear = abs(scores - predictor.threshold.value) > 1e-7
    flagged = np.asarray(predictor(X[:4]).flagged)
    np.testing.assert_array_equal(flagged[clear], (scores > predictor.threshold.value)[clear])


def test_a_net_that_ends_in_softmax_is_read_as_it_was_sampled():
    pytest.importorskip("pyro.infer", reason="needs the pyro extra")
    path = SAVED / "format-1-torch-softmax.nc"
    assert_predicts_as_then(load_predictor(path, saved_runs.torch_net(1, softmax=True)), load(path))


@pytest.mark.parametrize("binds", [False, True])
def test_earlier_draws_count_as_exact_only_if_their_wall_cut_nothing(binds, tmp_path, monkeypatch):
    saved = Path(__file__).parents[2] / "run/saved/format-2-mixture/result.nc"
    groups, header = netcdf.read_whole(saved)
    groups["region"]["binds"][0], groups["posterior"].attrs["exact"] = binds, 1
    with monkeypatch.context() as patch:
        patch.setattr(netcdf, "FORMAT", 2)
        netcdf.write(path := tmp_path / "run.nc", groups, header, overwrite=False)
    assert load(path)["posterior"].attrs["exact"] == (not binds)


def test_a_credal_sets_members_predict_the_same():
    path = SAVED / "format-1-credal.nc"
    credal = load(path)
    assert list(credal) == ["narrow", "wide"]
    for name, member in credal.items():
        assert_predicts_as_then(load_predictor(path, saved_runs.jax_net(1), member=name), member)


def test_a_half_finished_steady_run_keeps_its_work_and_goes_on(library, tmp_path):
    """It was stopped with one mode finished, and the other trained and at its first draw."""
    folder = shutil.copytree(SAVED / f"format-1-{library}-checkpoint", tmp_path / "run")
    with pytest.warns(UserWarning, match="An earlier release began .*chain-0.draws"):
        _, idata = getattr(saved_runs, f"{library}_run")(checkpoint=folder)
    unbroken = load(SAVED / f"format-1-{library}.nc")
    for group in ("posterior", "predictions"):
        for name, values in unbroken[group].data_vars.items():
            np.testing.assert_array_equal(idata[group][name][0], values[0])
            np.testing.assert_allclose(idata[group][name][1, 0], values[1, 0], atol=1e-5)
    for name, values in unbroken["frozen"].data_vars.items():
        np.testing.assert_array_equal(idata["frozen"][name], values)


def test_half_finished_cycles_keep_their_draws_and_a_finished_run_opens_calibrated(tmp_path):
    """The first was stopped with one mode finished, and the other after one of its two cycles."""
    folder = shutil.copytree(SAVED / "format-2-cycles-checkpoint", tmp_path / "run")
    with pytest.raises(ValueError, match="differs in epochs"):
        saved_runs.cycles_run(checkpoint=folder, epochs=4)
    with pytest.warns(UserWarning, match="Its 2 draws are kept"):
        resumed = saved_runs.cycles_run(checkpoint=folder)
    folder = shutil.copytree(SAVED / "format-2-cycles-finished", tmp_path / "finished")
    finished = saved_runs.cycles_run(checkpoint=folder)
    now, then = (run["posterior"]["output.kernel"].values for run in (resumed, finished))
    np.testing.assert_array_equal(np.vstack(now)[:5], np.vstack(then)[:5])
    assert now.shape == then.shape
    for run in (resumed, finished):
        assert run["held_out"].attrs["nll"] < run["held_out"].attrs["checkpoint_nll"]
        assert "Gain: the held-out NLL is" in str(diagnose(run))
