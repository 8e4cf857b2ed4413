"""The parts of a checkpoint that need no sampler."""

import signal
import subprocess
import sys
import tracemalloc
import warnings
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pp_bounded._io import netcdf, windows
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded._jax import leaves
from pp_bounded._mixture import jobs
from pp_bounded._mixture.join import ModeRun, combine
from pp_bounded._mixture.weights import log_predictive
from pp_bounded._placement.region import Region
from pp_bounded._run import store
from pp_bounded._run.checkpoint import FINISHED, Checkpoint, opened
from pp_bounded._run.fingerprint import Fingerprint, differences
from pp_bounded._run.interrupt import deferred_interrupt
from pp_bounded._run.store import DrawFile, Draws
from pp_bounded._sampler.scale import Scale


def call(folder, size=1, dims=None, name="call"):
    return opened(folder, name, Fingerprint({"size": size}, {}, {"dims": dims}))


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="is no checkpoint"), call(tmp_path):
        pass
    with pytest.raises(NotADirectoryError, match="is a file"), call(tmp_path / "notes.txt"):
        pass
    with pytest.raises(TypeError, match="a folder's path"), call(True):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with call(tmp_path), pytest.raises(BlockingIOError, match="Another run"), call(tmp_path):
        pass


def test_settings_bind_once_there_is_work_and_labels_once_it_is_exported(tmp_path):
    with call(tmp_path, size=2):
        pass
    with call(tmp_path) as run, run.job("a") as job:
        job.write_arrays("trained.nc", {})
    with pytest.raises(ValueError, match="differs in function"), call(tmp_path, name="other"):
        pass
    with call(tmp_path, dims="mended") as run, run.job("a") as job:
        job.read_arrays("trained.nc")
        job.write_arrays(FINISHED, {})
    with pytest.raises(ValueError, match=r"dims \(it has 'mended'"), call(tmp_path):
        pass


def test_going_on_under_another_release_is_reported(tmp_path, monkeypatch):
    with call(tmp_path) as run, run.job("a") as job:
        job.write_arrays("trained.nc", {})
    with warnings.catch_warnings(action="error"), call(tmp_path):
        pass
    later = {"jax": "99.0"}
    monkeypatch.setattr("pp_bounded._run.checkpoint.version", lambda n: later.get(n, version(n)))
    with (
        pytest.warns(UserWarning, match=rf"under jax {jax.__version__} \(now 99.0\)\."),
        call(tmp_path),
    ):
        pass


def test_a_file_or_a_folder_of_another_run_is_refused(tmp_path):
    with call(tmp_path / "one") as one, call(tmp_path / "two") as two:
        Checkpoint(one.folder, two.token).write_arrays("stray.nc", {})
        with pytest.raises(ValueError, match=r"stray.nc belongs to another run"):
            one.read("stray.nc")
        for seen_by_a_worker in (two.folder, tmp_path / "nowhere"):
            with pytest.raises(FileNotFoundError, match="all the machines share"):
                Checkpoint(seen_by_a_worker, one.token).job("a").__enter__()


def changes(old, new, part="settings"):
    both = (
        Fingerprint({"a": v}, {}, {}) if part == "settings" else Fingerprint({}, {"a": v}, {})
        for v in (old, new)
    )
    return differences(*(one.described() for one in both), part)


@pytest.mark.parametrize(
    ("value", "same", "other"),
    [
        (np.eye(3, k=1), np.asfortranarray(np.eye(3, k=1)), np.eye(3, k=-1)),
        (np.ones(4, "f4"), jnp.ones(4), np.ones((2, 2), "f4")),
        (np.nan, float("nan"), np.inf),
        (pd.DataFrame({"a": ["x"]}), pd.DataFrame({"a": ["x"]}), pd.DataFrame({"a": ["y"]})),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 5], mask=[0, 1]), np.ma.array([1, 2])),
        ({"a": 1, "b": (2,)}, {"b": [2], "a": 1.0}, {"a": 1, "b": (3,)}),
        (partial(max, 1), partial(max, 1), partial(min, 1)),
    ],
)
def test_a_fingerprint_depends_on_values_alone(value, same, other):
    assert not changes(value, same)
    assert changes(value, other)


def test_probes_allow_for_rounding_and_a_later_release_may_add_settings():
    terms = np.linspace(-1, 1, 1000)
    assert not changes({"y": terms, "z": np.inf}, {"y": terms * (1 + 1e-6), "z": np.inf}, "probes")
    assert changes({"y": terms}, {"y": np.r_[terms[:-1], 1.01]}, "probes")
    old, new = (Fingerprint(s, {}, {}).described() for s in ({"a": 1}, {"a": 1, "new": 2}))
    assert not differences(old, new, "settings")


def test_draws_after_the_last_mark_are_dropped_and_a_cut_is_noticed(tmp_path):
    def record(number):
        return {"kept": {"a/b": np.full((2, 1), number, "f4"), "odd": np.bool_(number % 2)}}

    file = DrawFile(tmp_path / "draws")
    file.append(record(0))
    mark = file.mark()
    file.append(record(7))
    file.mark()
    file = DrawFile(tmp_path / "draws", mark)
    file.append(record(1))
    mark, found = file.mark(), file.read(slice(0, 2))["kept"]
    assert found["a/b"].tolist() == [[[0], [0]], [[1], [1]]]
    assert found["odd"].tolist() == [False, True]
    (tmp_path / "draws").write_bytes((tmp_path / "draws").read_bytes()[:-1])
    with pytest.raises(ValueError, match="draws is damaged"):
        DrawFile(tmp_path / "draws", mark)


KILLER = """
import os, random, signal, sys, time
import numpy as np
from pp_bounded._run.checkpoint import opened
from pp_bounded._run.store import Journal
from pp_bounded._run.fingerprint import Fingerprint

def walk(folder, length, ready=None):
    with opened(folder, "walk", Fingerprint({}, {}, {})) as run, run.job("job") as job:
        state = {"x": np.uint32(1)}
        journal = Journal(job, 0, state)
        done, state = journal.saved[:2] if journal.saved else (0, state)
        if ready:
            os.write(ready, b".")
        for done in range(done + 1, length or done + 2):
            state = {"x": np.uint32(int(state["x"]) * 48271 % (2**31 - 1))}
            journal.draws.append({"kept": state})
            journal.save(done, state)
        return journal.draws.read(slice(0, done))["kept"]["x"].tolist()

walk(sys.argv[1], 0)
chance, (waiting, ready) = random.Random(0), os.pipe()
for _ in range(15):
    if not (child := os.fork()):
        walk(sys.argv[1], 10**6, ready)
    os.read(waiting, 1)
    time.sleep(chance.uniform(0, 0.15))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
print(*walk(sys.argv[1], 0))
"""


def test_a_chain_that_does_nothing_but_save_survives_kills_at_random_moments(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", KILLER, tmp_path], capture_output=True, timeout=300
    )
    draws = list(map(int, done.stdout.split()))
    assert len(draws) > 2, done.stderr.decode()
    assert draws == [pow(48271, n + 1, 2**31 - 1) for n in range(len(draws))]
    assert not list(tmp_path.rglob("*.part"))


def test_any_pytree_comes_back_with_its_keys_and_weak_types():
    tree = {"key": jax.random.key(3), "b": (jnp.full(2, 1.5), jnp.asarray(2), jnp.ones(0), None)}
    arrays = {name: np.asarray(leaf) for name, leaf in leaves.by_path(tree).items()}
    like = {"key": jax.random.key(0), "b": (0, 0, 0, None)}
    found = leaves.restored(like, arrays, leaves.weak_paths(tree))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, tree)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, found, tree))


def test_the_first_ctrl_c_waits_and_the_second_does_not():
    reached = []

    def work(presses):
        with deferred_interrupt() as pressed:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            reached.append((presses, pressed.is_set()))

    for presses in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            work(presses)
    assert reached == [(1, True)]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def stream(folder, length, width=2**14):
    """Two modes' draws from the store to the result, in which draw d of mode m is all m + d."""

    def export(kept, window):
        group = Labels().dataset(kept["posterior"], DRAWS)
        region = xr.Dataset({"radius": ("chain", [np.inf])})
        stats = Labels().dataset({"lp": kept["posterior"]["w"][..., 0]}, DRAWS)
        score = log_predictive(kept["posterior"]["w"][..., :1])
        return {"posterior": group, "sample_stats": stats, "region": region}, score

    with call(folder) as checkpoint:
        runs = []
        for mode in range(2):
            with checkpoint.job(jobs.mode_folder(mode)) as job:
                draws = Draws((1, length), job)
                journal = draws.journal({})
                for draw in range(length):
                    draws.put(0, draw, {"posterior": {"w": np.full(width, mode + draw, "f4")}})
                journal.save(length, {})
                _, score = windows.export_draws(draws, jobs.MODE_DRAWS, export)
            assert score == pytest.approx(log_predictive(mode + np.arange(length)[None, :, None]))
            region = Region(np.zeros(1), Scale(np.ones(1)), np.inf)
            runs.append(ModeRun({}, region, np.ones(1), [mode], np.zeros((1, 1, 1))))
        jobs.write_mixture(checkpoint, runs, partial(combine, weighting="equal", requested=2))
        return jobs.read_mixture(checkpoint)["posterior"]["w"]


def test_memory_stays_flat_with_the_length_of_a_run(tmp_path, monkeypatch):
    for module, name in ((windows, "WINDOW_BYTES"), (netcdf, "BLOCK_BYTES")):
        monkeypatch.setattr(module, name, store._BUFFER_BYTES)
    stream(tmp_path / "imports", 1, 1)
    peaks = []
    for length in (40, 200):
        tracemalloc.start()
        draws = stream(tmp_path / str(length), length)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        np.testing.assert_array_equal(draws[..., -1], np.arange(2)[:, None] + np.arange(length))
    assert peaks[1] - peaks[0] < 0.1 * draws.nbytes
