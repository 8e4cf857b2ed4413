"""The worker's side of ``run_jobs``: what a process keeps between jobs, and how it runs one."""

import importlib.util
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

# A worker with other values of these would give other draws, in silence.
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)

# One job at a time in a process: NumPyro's and Pyro's handler stacks are shared by its threads.
_TURN = threading.RLock()


class Order(NamedTuple):
    """Which shared data a job needs, a file that may hold it, and the caller's circumstances."""

    token: str
    file: str | None
    version: str
    jax_settings: dict[str, Any]

    @classmethod
    def of(cls, token: str, file: str | None) -> "Order":
        jax = sys.modules.get("jax")
        settings = {name: getattr(jax.config, name) for name in _JAX_SETTINGS} if jax else {}
        return cls(token, file, version("pp-bounded"), settings)


@dataclass
class _Parcel:
    payload: bytes
    file: str | None

    @cached_property
    def shared(self) -> Any:
        shared, self.payload = cloudpickle.loads(self.payload), b""
        return shared


_PARCELS: dict[str, _Parcel] = {}


def receive(token: str, payload: bytes, file: str | None = None) -> None:
    _PARCELS.setdefault(token, _Parcel(payload, file))


def forget(token: str) -> None:
    _PARCELS.pop(token, None)


def run(order: Order, task: bytes, payload: bytes | None = None) -> bytes | None:
    """The job's result and warnings; or None, to ask for the shared data."""
    if order.version != version("pp-bounded"):
        raise ValueError(
            f"A worker has pp_bounded {version('pp-bounded')}, but the caller has {order.version}. "
            "Install the same release on every machine."
        )
    with _TURN:
        parcel = _PARCELS.get(order.token) or _fetched(order, payload)
        if parcel is None:
            return None
        with _jax_set_to(order.jax_settings), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function, job = cloudpickle.loads(task)
            result = function(parcel.shared, job)
            notices = [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
            return cloudpickle.dumps((result, notices))


def _fetched(order: Order, payload: bytes | None) -> _Parcel | None:
    # A pool cannot be told that a call has ended, but that call's file is then gone.
    for token, parcel in list(_PARCELS.items()):
        if parcel.file and not Path(parcel.file).exists():
            forget(token)
    if payload is None and order.file and Path(order.file).exists():
        payload = Path(order.file).read_bytes()
    if payload is not None:
        receive(order.token, payload, order.file)
    return _PARCELS.get(order.token)


@contextmanager
def _jax_set_to(settings: dict[str, Any]) -> Iterator[None]:
    if not settings or importlib.util.find_spec("jax") is None:
        yield
        return
    config = importlib.import_module("jax").config
    before = {name: getattr(config, name) for name in settings}
    changed = [name for name in settings if settings[name] != before[name]]
    for name in changed:
        config.update(name, settings[name])
    try:
        yield
    finally:
        for name in changed:
            config.update(name, before[name])
