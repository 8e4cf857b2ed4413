"""Getting shared data to the workers of a Dask cluster. Imported only when one is in use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import WorkerPlugin

from .worker import forget, receive

_PREFIX = "pp_bounded "


class _Delivery(WorkerPlugin):
    """The scheduler hands a plugin once to each worker, also to one that starts later.

    Scattered data would die with its workers, and Dask drops its copies between rounds of jobs.
    """

    def __init__(self, token: str, payload: bytes) -> None:
        self.token, self.payload = token, payload

    def setup(self, worker: Any) -> None:
        receive(self.token, self.payload)
        self.payload = b""

    def teardown(self, worker: Any) -> None:
        forget(self.token)


def _abandoned(dask_scheduler: Any) -> list[str]:
    ours = [name for name in dask_scheduler.worker_plugins if name.startswith(_PREFIX)]
    return [name for name in ours if name.split(" ", 2)[2] not in dask_scheduler.clients]


@contextmanager
def delivered(client: Any, token: str, payload: bytes) -> Iterator[None]:
    # A caller that was killed has left its data on the cluster.
    for name in client.run_on_scheduler(_abandoned):
        with suppress(ValueError):
            client.unregister_worker_plugin(name)
    name = f"{_PREFIX}{token} {client.id}"
    client.register_plugin(_Delivery(token, payload), name=name)
    try:
        yield
    finally:
        # The results stand even if a worker is lost during the cleaning up.
        with suppress(OSError, ValueError):
            if client.status == "running":
                client.unregister_worker_plugin(name)
