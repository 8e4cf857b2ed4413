"""The ``--scheduler`` option: run a command's jobs on a Dask cluster."""

import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager

_CONNECT_SECONDS = 10


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    """The executor of the scheduler at ``address``; None, for this process, without one."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise ImportError(
            "--scheduler needs Dask. In a clone of pp_bounded: pip install '.[cluster]'"
        ) from error
    remedy = "Give the address that `dask scheduler` printed, such as tcp://HOST:8786."
    if not address.strip():
        raise ValueError(f"--scheduler is empty. {remedy}")
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"No Dask scheduler answers at {address!r}. {remedy}") from error
    try:
        if not client.nthreads():
            print(f"Waiting for a worker. Start one with: dask worker {address}", file=sys.stderr)
        yield client.get_executor(pure=False)
    except KilledWorker as error:
        raise ChildProcessError(
            "One job killed several workers, most likely for want of memory. See their logs, give "
            "each more memory, and run again."
        ) from error
    except CancelledError as error:
        raise ConnectionError(
            f"The scheduler at {address} was lost, or cancelled the jobs. Run again."
        ) from error
    finally:
        client.close()
