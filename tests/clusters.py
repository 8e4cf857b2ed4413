"""A real Dask cluster on loopback, for the tests of jobs."""

from contextlib import contextmanager

from distributed import Client, LocalCluster


@contextmanager
def loopback(workers, processes=True):
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    options |= {"processes": processes, "protocol": "tcp://"}
    # Without a dashboard the scheduler still serves HTTP, by default on every interface.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
