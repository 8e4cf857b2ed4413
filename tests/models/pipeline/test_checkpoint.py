"""Resuming sample_net, whose machinery sample_mixture shares."""

import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import resumable
from resumable import X, Y, assert_same

from pp_bounded._io import netcdf
from pp_bounded._jax.host import Host
from pp_bounded._run import checkpoint, store
from pp_bounded.models import GaussianPrior, load
from pp_bounded.models._pipeline.training import Training

pytestmark = pytest.mark.usefixtures("quick_compilation")

CHILD = """
import sys, resumable
from pp_bounded._run import store
store.SAVE_SECONDS, store.SAVE_SHARE = 0, 1
resumable.net(resumable.net_model(), checkpoint=sys.argv[1])
"""


@pytest.fixture(scope="module")
def model():
    return resumable.net_model()


@pytest.fixture(scope="module")
def unbroken():
    return resumable.plain_net()


@pytest.fixture(scope="module", autouse=True)
def _one_probe_for_each_model():
    probe, known = Host.probe, {}

    def cached(host):
        model = host.density.target.function
        if model not in known:
            known[model] = probe(host)
        return known[model]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Host, "probe", cached)
        yield


def at_draw(patch, number, action):
    """Count the draws that are kept, and act while this one is."""
    put, seen = store.Draws.put, []

    def counted(*arguments):
        seen.append(arguments[1:3])
        if len(seen) == number:
            action()
        put(*arguments)

    patch.setattr(store.Draws, "put", counted)
    return seen


@pytest.fixture(scope="module")
def interrupted(model, tmp_path_factory):
    """Ctrl-C with one mode finished, and the other at the second draw of its second chain."""
    folder = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch:
        at_draw(patch, 11, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt, match="Repeat the call"):
            resumable.net(model, checkpoint=folder)
    return folder


@pytest.fixture
def folder(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_after_ctrl_c_no_draw_or_training_is_repeated(model, unbroken, folder, monkeypatch):
    monkeypatch.setattr(Training, "run", None)
    seen = at_draw(monkeypatch, 0, None)
    assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert seen == [(1, 2)]
    names = {path.relative_to(folder).as_posix() for path in contents(folder)}
    assert names == {"run.nc", "result.nc", "mode-1/trained.nc", "mode-2/trained.nc"}

    monkeypatch.setattr(Host, "chain", None)
    again = resumable.net(model, checkpoint=folder)
    assert not again["posterior"]["output.kernel"].variable._in_memory
    assert_same(load(folder / "result.nc"), again)


def test_a_run_that_is_killed_twice_gives_the_same_draws(model, unbroken, tmp_path):
    folder, chance = tmp_path / "run", random.Random(0)
    environment = os.environ | {
        "PYTHONPATH": str(Path(resumable.__file__).parent),
        "JAX_COMPILATION_CACHE_DIR": os.getenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    # During a chain's checkpoints, and during a mode's export.
    for sign in ("mode-1/chain-1.nc", "mode-2/.draws.nc.*"):
        with subprocess.Popen([sys.executable, "-c", CHILD, folder], env=environment) as child:
            while child.poll() is None and not any(folder.glob(sign)):
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.1))
            child.kill()
        assert child.returncode == -signal.SIGKILL
    assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert not list(folder.rglob("*.part"))


def test_a_full_disk_keeps_what_was_done(model, unbroken, folder, monkeypatch):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Room for the last draw, but not for the state that would count it.
    seen = at_draw(
        monkeypatch, 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    )
    try:
        with pytest.raises(OSError, match=r"chain-1.nc.*is kept in .* once there is room"):
            resumable.net(model, checkpoint=folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    changed = [path.name for path, data in contents(folder).items() if before[path] != data]
    assert changed == ["chain-1.draws"]
    assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert seen == [(1, 2), (1, 2)]


def test_draws_that_cannot_fit_on_the_disk_are_refused_at_the_start(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Training, "run", None)
    with pytest.raises(OSError, match="Raise thinning") as caught:
        resumable.net(model, checkpoint=tmp_path, num_samples=10**15)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"y": np.r_[1 - Y[:1], Y[1:]]}, "data"),
        ({"x": X[::-1]}, "data"),
        ({"num_samples": 8}, r"num_samples \(it has 6, not 8\)"),
        ({"epochs": 4}, "epochs"),
        ({"temperature": 0.5}, "temperature"),
        ({"predict_at": X[:2]}, "predict_at"),
        ({"mode_weights": [1, 2]}, "mode_weights"),
        ({"prior": GaussianPrior(1.01)}, "the model"),
    ],
)
def test_other_data_or_settings_are_refused_by_name(model, interrupted, change, named):
    before = contents(interrupted)
    if "prior" in change:
        model, change = model.replace(**change), {}
    with pytest.raises(ValueError, match=f"another run. This call differs in {named}"):
        resumable.net(model, checkpoint=interrupted, **change)
    assert contents(interrupted) == before


@pytest.mark.parametrize(
    "name",
    [
        "run.nc",
        "mode-1/finished.nc",
        "mode-2/trained.nc",
        "mode-2/chain-0.nc",
        "mode-2/chain-0.draws",
    ],
)
def test_a_damaged_file_is_named(model, folder, name):
    data = bytearray((folder / name).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        resumable.net(model, checkpoint=folder)


def test_a_newer_format_is_named(model, interrupted, monkeypatch):
    monkeypatch.setattr(netcdf, "FORMAT", 0)
    with pytest.raises(ValueError, match=r"run.nc has a newer format"):
        resumable.net(model, checkpoint=interrupted)


def test_a_deleted_file_or_another_releases_state_costs_only_its_chain(
    model, unbroken, folder, monkeypatch
):
    (folder / "mode-2/chain-0.draws").unlink()
    token = netcdf.read_whole(folder / "run.nc").header["token"]
    job = checkpoint.Checkpoint(folder / "mode-2", token)
    arrays, header = job.read_arrays("chain-1.nc")
    renamed = {name.replace("point", "place"): array for name, array in arrays["state"].items()}
    job.write_arrays("chain-1.nc", {"state": renamed}, done=header["done"], draws=header["draws"])
    seen = at_draw(monkeypatch, 0, None)
    with pytest.warns(UserWarning, match="another release's sampler"):
        assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert len(seen) == 6
    assert (folder / "mode-2/earlier-chain-1.draws").stat().st_size > 0


def test_going_on_under_another_release_of_jax_is_said(model, unbroken, folder, monkeypatch):
    installed = checkpoint.version
    monkeypatch.setattr(checkpoint, "version", lambda n: "99.0" if n == "jax" else installed(n))
    with pytest.warns(UserWarning, match=r"begun under jax \S+ \(now 99.0\)"):
        assert_same(resumable.net(model, checkpoint=folder), unbroken)
