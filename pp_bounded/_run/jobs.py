"""Independent jobs on shared data: in this process, or through an ``Executor``."""

import pickle
import secrets
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from . import worker

Name = TypeVar("Name")
Result = TypeVar("Result")


def checked_executor(executor: Any) -> Executor | None:
    """An executor, None, or the executor of a Dask client."""
    dask = sys.modules.get("distributed")
    if dask is not None and isinstance(executor, dask.Client):
        return executor.get_executor(pure=False)
    if executor is None or isinstance(executor, Executor):
        return executor
    raise TypeError(
        f"executor must be a concurrent.futures.Executor or a distributed.Client, not "
        f"{type(executor).__name__}. For a Dask scheduler's address, pass Client(address)."
    )


class Workers:
    """A context for several rounds of jobs on the same ``shared`` object.

    It reaches each worker once and is unpickled there once, so what it caches, compiled code above
    all, serves all that worker's jobs.
    """

    def __init__(self, executor: Executor | None, shared: Any) -> None:
        self._executor, self._shared = checked_executor(executor), shared
        self._exits = ExitStack()
        self._order: worker.Order | None = None
        self._payload = b""
        self._warned: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def run(
        self, function: Callable[[Any, Any], Result], jobs: Mapping[Name, Any]
    ) -> Iterator[tuple[Name, Result]]:
        """See :func:`run_jobs`."""
        executor = self._executor
        if executor is None or not jobs:
            yield from ((name, function(self._shared, job)) for name, job in jobs.items())
            return
        order = self._order = self._order or self._deliver()
        pending: dict[Future[bytes | None], Name] = {}

        def submit(name: Name, *payload: bytes) -> None:
            task = _pickled((function, jobs[name]))
            pending[executor.submit(worker.run, order, task, *payload)] = name

        try:
            for name in jobs:
                submit(name)
            while pending:
                # With a timeout, because on Windows an endless wait is deaf to Ctrl-C.
                done = wait(pending, 1, FIRST_COMPLETED).done
                # Errors last, so that what has finished can be kept.
                for future in sorted(done, key=lambda f: f.cancelled() or bool(f.exception())):
                    name, reply = pending.pop(future), future.result()
                    if reply is None:
                        submit(name, self._payload)
                        continue
                    result, notices = cloudpickle.loads(reply)
                    for text, category, file, line in notices:
                        warnings.warn_explicit(text, category, file, line, registry=self._warned)
                    yield name, result
        finally:
            for future in pending:
                future.cancel()

    def _deliver(self) -> worker.Order:
        token, self._payload = secrets.token_hex(16), _pickled(self._shared)
        self._exits.callback(worker.forget, token)
        dask = sys.modules.get("distributed.cfexecutor")
        if dask is not None and isinstance(self._executor, dask.ClientExecutor):
            from .dask import delivered

            self._exits.enter_context(delivered(self._executor._client, token, self._payload))
            return worker.Order.of(token, None)
        # An Executor cannot address a worker. One that does not see this file asks for the data.
        file = Path(self._exits.enter_context(tempfile.TemporaryDirectory())) / token
        file.write_bytes(self._payload)
        return worker.Order.of(token, str(file))


def run_jobs(
    function: Callable[[Any, Any], Result],
    shared: Any,
    jobs: Mapping[Name, Any],
    *,
    executor: Executor | None = None,
) -> Iterator[tuple[Name, Result]]:
    """Yield each job's name and ``function(shared, job)`` as it finishes.

    Without an executor the jobs run here, in order, each when it is asked for. With one, a job's
    warnings are repeated here, and the first error cancels the jobs that have not begun. A job may
    run twice, if its worker dies.
    """
    with Workers(executor, shared) as workers:
        yield from workers.run(function, jobs)


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"The model or its data cannot be sent to a worker: {error}. Remove that from what "
            "the model closes over, or leave executor out."
        ) from error
