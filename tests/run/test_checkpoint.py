"""The parts of a checkpoint that need no sampler."""

import signal
import subprocess
import sys
import warnings
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from pp_bounded._run.checkpoint import RESULT, Checkpoint, opened
from pp_bounded._run.fingerprint import described, differences
from pp_bounded._run.store import deferred_interrupt


def call(folder, size=1, dims=None, name="call"):
    return opened(folder, name, {"size": size}, {}, {"dims": dims})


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
        job.write_arrays(RESULT, {})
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
        described({"a": v}, {}, {}) if part == "settings" else described({}, {"a": v}, {})
        for v in (old, new)
    )
    return differences(*both, part)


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
    old, new = (described(s, {}, {}) for s in ({"a": 1}, {"a": 1, "new": 2}))
    assert not differences(old, new, "settings")


KILLER = """
import os, random, signal, sys, time
import numpy as np
from pp_bounded._run.checkpoint import opened
from pp_bounded._run.store import Draws, Journal

def walk(folder, length, ready=None):
    with opened(folder, "walk", {}, {}, {}) as run, run.job("job") as job:
        journal = Journal(job, ())
        x, mark = journal.read() or (1, (0, 0))
        draws = Draws((1, 1), np.dtype("f8"), job.folder / "x.draws", mark)
        if ready:
            os.write(ready, b".")
        for _ in range(length or 1):
            x = x * 48271 % (2**31 - 1)
            draws.append(np.full((1, 1, 1), x))
            journal.save([x, draws.mark])
        return draws.read(1, draws.made, 0, np.arange(draws.made)).ravel().astype(int)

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
