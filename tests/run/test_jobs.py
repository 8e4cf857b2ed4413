import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cloudpickle
import pytest
from clusters import loopback
from distributed import Client

from pp_bounded._run import dask, worker
from pp_bounded._run.jobs import Workers, run_jobs
from pp_bounded.experiments import _cluster

JOBS = {f"job {number}": number for number in range(6)}


@pytest.fixture(scope="module", autouse=True)
def _sent_by_value():
    """Workers cannot import this file. These jobs need no JAX, which would only slow them."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "_JAX_SETTINGS", ())
        yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def client():
    with loopback(2) as client:
        yield client


@pytest.fixture(scope="module", params=["dask", "processes"])
def executor(request, client):
    if request.param == "dask":
        yield client.get_executor(pure=False)
        return
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


def count_jobs(shared, job):
    shared["seen"].append(job)
    time.sleep(0.1)
    return os.getpid(), len(shared["seen"]), shared["offset"] + job


def test_in_process_the_jobs_run_in_order_and_only_when_asked_for():
    shared = {"seen": [], "offset": 10}
    results = run_jobs(count_jobs, shared, JOBS)
    assert next(results) == ("job 0", (os.getpid(), 1, 10))
    assert shared["seen"] == [0]


def test_a_worker_keeps_one_copy_of_the_data_for_all_its_rounds_of_jobs(executor):
    sent, submit = [], executor.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "submit", lambda *a: sent.append(a) or submit(*a))
        with Workers(executor, {"seen": [], "offset": 10, "data": bytes(10**6)}) as workers:
            rounds = [dict(workers.run(count_jobs, JOBS)) for _ in range(2)]
    assert len(cloudpickle.dumps(sent)) < 10**5
    assert {name: value for name, (*_, value) in rounds[1].items()} == {
        name: 10 + job for name, job in JOBS.items()
    }
    counts = {}
    for pid, count, _ in [*rounds[0].values(), *rounds[1].values()]:
        counts.setdefault(pid, []).append(count)
    assert os.getpid() not in counts
    assert all(sorted(seen) == list(range(1, len(seen) + 1)) for seen in counts.values())


def test_a_jobs_warnings_and_errors_reach_the_caller(executor):
    with pytest.warns(RuntimeWarning, match="careful"):
        list(
            run_jobs(
                lambda *a: warnings.warn(*a, 1), "careful", {0: RuntimeWarning}, executor=executor
            )
        )
    with pytest.raises(ZeroDivisionError):
        list(run_jobs(lambda shared, job: shared / job, 1, JOBS, executor=executor))


def test_the_jobs_survive_the_killing_of_their_worker(client, tmp_path):
    def die_once(folder, job):
        if job == 3 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return job**2

    before = set(client.run(os.getpid).values())
    results = dict(run_jobs(die_once, tmp_path, JOBS, executor=client))
    assert results == {name: job**2 for name, job in JOBS.items()}
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1


def test_the_cluster_forgets_the_data_even_of_a_caller_that_vanished(client):
    def held():
        return sum(client.run(lambda: len(worker._PARCELS)).values())

    with Client(client.scheduler.address, set_as_default=False) as other:
        delivery = dask.delivered(other, "token", b"data")
        delivery.__enter__()
    assert held() == 2
    while other.id in client.cluster.scheduler.clients:
        time.sleep(0.05)
    assert dict(run_jobs(max, 3, {"a": 4}, executor=client)) == {"a": 4}
    assert held() == 0


def test_a_worker_that_cannot_see_the_callers_files_is_sent_the_data():
    class Remote(ThreadPoolExecutor):
        def submit(self, function, order, *rest):
            return super().submit(function, order._replace(file=order.file + "-remote"), *rest)

    with Remote(1) as remote:
        assert dict(run_jobs(max, 3, {"a": 1, "b": 5}, executor=remote)) == {"a": 3, "b": 5}
    assert not worker._PARCELS


def test_threads_take_turns():
    def overlap(running, job):
        running.append(job)
        time.sleep(0.02)
        return [running.pop(), *running]

    with ThreadPoolExecutor(3) as threads:
        results = dict(run_jobs(overlap, [], JOBS, executor=threads))
    assert results == {name: [job] for name, job in JOBS.items()}


def test_what_cannot_be_run_is_named():
    with pytest.raises(TypeError, match=r"Client\(address\)"):
        list(run_jobs(max, 0, JOBS, executor="tcp://127.0.0.1:1"))
    with ThreadPoolExecutor(1) as threads, pytest.raises(TypeError, match=r"be sent.*lock"):
        list(run_jobs(max, threading.Lock(), JOBS, executor=threads))
    with pytest.raises(ValueError, match=r"the caller has 0\.0\."):
        worker.run(worker.Order("token", None, "0.0", {}), b"")


def test_the_scheduler_option_connects_or_says_why_not(client, monkeypatch):
    with _cluster.executor_at(None) as executor:
        assert executor is None
    with _cluster.executor_at(client.scheduler.address) as executor:
        assert executor.submit(os.getpid).result() in client.run(os.getpid).values()

    monkeypatch.setattr(_cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="No Dask scheduler answers"):
            _cluster.executor_at(address).__enter__()
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(ImportError, match=r"\.\[cluster\]"):
            _cluster.executor_at(address).__enter__()
