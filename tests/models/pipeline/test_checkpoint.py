"""Resuming sample_net with its default preset."""

import errno
import os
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
from pp_bounded._run import checkpoint
from pp_bounded.models import GaussianPrior, load
from pp_bounded.models._pipeline.training import Training

pytestmark = pytest.mark.usefixtures("quick_compilation")

CHILD = """
import sys, resumable
resumable.net(resumable.net_model(), checkpoint=sys.argv[1])
"""


@pytest.fixture(scope="module")
def model():
    return resumable.net_model()


@pytest.fixture(scope="module")
def unbroken():
    return resumable.plain_net()


def at_draw(patch, number, action):
    """List the draws that are stored, and act before this one is."""
    write, seen = checkpoint.Checkpoint.write_arrays, []

    def counted(folder, name, *arguments):
        if "draw" in name:
            seen.append(name)
            if len(seen) == number:
                action()
        write(folder, name, *arguments)

    patch.setattr(checkpoint.Checkpoint, "write_arrays", counted)
    return seen


@pytest.fixture(scope="module")
def interrupted(model, tmp_path_factory):
    """Ctrl-C with one mode finished, and the other at the last draw of its second chain."""
    folder = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch:
        at_draw(patch, 12, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt, match="Repeat the call"):
            resumable.net(model, checkpoint=folder)
    return folder


@pytest.fixture
def folder(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_after_ctrl_c_no_draw_or_training_is_repeated(model, unbroken, folder, monkeypatch):
    run, trainings = Training.run, []
    monkeypatch.setattr(Training, "run", lambda *given: trainings.append(1) or run(*given))
    seen = at_draw(monkeypatch, 0, None)
    assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert (seen, trainings) == (["chain-1-draw-2.nc"], [1])
    names = {path.relative_to(folder).as_posix() for path in contents(folder)}
    assert names == {"run.nc", "result.nc", "mode-1/trained.nc", "mode-2/trained.nc"}

    monkeypatch.setattr(Training, "run", None)
    again = resumable.net(model, checkpoint=folder)
    assert not again["posterior"]["output.kernel"].variable._in_memory
    assert_same(load(folder / "result.nc"), again)


def test_a_run_that_is_killed_twice_gives_the_same_draws(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    environment = os.environ | {
        "PYTHONPATH": str(Path(resumable.__file__).parent),
        "JAX_COMPILATION_CACHE_DIR": os.getenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    # During a chain, and while the result is written.
    for sign in ("mode-1/chain-1-draw-0.nc", ".result.nc.*"):
        with subprocess.Popen([sys.executable, "-c", CHILD, folder], env=environment) as child:
            while child.poll() is None and not any(folder.glob(sign)):
                time.sleep(0.01)
            child.kill()
        assert child.returncode == -signal.SIGKILL
    assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert not list(folder.rglob("*.part"))


def test_a_full_disk_keeps_what_was_done(model, unbroken, folder, monkeypatch):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    seen = at_draw(
        monkeypatch, 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    )
    try:
        with pytest.raises(OSError, match=r"draw-2.nc.*is kept in .* once there is room"):
            resumable.net(model, checkpoint=folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before
    assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert seen == ["chain-1-draw-2.nc"] * 2


def test_draws_that_cannot_fit_on_the_disk_are_refused_at_the_start(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Training, "run", None)
    with pytest.raises(OSError, match="make room") as caught:
        resumable.net(model, checkpoint=tmp_path, cycles=10**15)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"y": np.r_[1 - Y[:1], Y[1:]]}, "data"),
        ({"x": X[::-1]}, "data"),
        ({"cycles": 3}, r"the preset's cycles \(it has 2, not 3\)"),
        ({"epochs": 4}, "epochs"),
        ({"temperature": 0.5}, "the preset's temperature"),
        ({"predict_at": X[:2]}, "predict_at"),
        ({"held_out": (X, Y)}, "held_out"),
        ({"prior": GaussianPrior(1.01)}, "the prior"),
    ],
)
def test_other_data_or_settings_are_refused_by_name(model, interrupted, change, named):
    before = contents(interrupted)
    if "prior" in change:
        model, change = model.replace(**change), {}
    with pytest.raises(ValueError, match=f"another run. This call differs in {named}"):
        resumable.net(model, checkpoint=interrupted, **change)
    assert contents(interrupted) == before


@pytest.mark.parametrize("name", ["run.nc", "mode-2/trained.nc", "mode-2/chain-0-draw-1.nc"])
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


def test_a_deleted_file_costs_only_the_rest_of_its_chain(model, unbroken, folder, monkeypatch):
    (folder / "mode-1/chain-0-draw-1.nc").unlink()
    seen = at_draw(monkeypatch, 0, None)
    assert_same(resumable.net(model, checkpoint=folder), unbroken)
    assert len(seen) == 3


def test_going_on_under_another_release_of_jax_is_said(model, unbroken, folder, monkeypatch):
    installed = checkpoint.version
    monkeypatch.setattr(checkpoint, "version", lambda n: "99.0" if n == "jax" else installed(n))
    with pytest.warns(UserWarning, match=r"begun under jax \S+ \(now 99.0\)"):
        assert_same(resumable.net(model, checkpoint=folder), unbroken)
