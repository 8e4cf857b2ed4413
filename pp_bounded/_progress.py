"""Signs of life from work that is usually quick, once it has taken a while."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm.auto import tqdm

PATIENCE = 8.0
"""Seconds before anything is shown."""

T = TypeVar("T")
_SHOWN = ContextVar("shown", default=True)


@contextmanager
def late_bars(*, shown: bool) -> Iterator[None]:
    """Pass a user's ``progress_bar`` on to each :func:`late_bar` within."""
    token = _SHOWN.set(shown)
    try:
        yield
    finally:
        _SHOWN.reset(token)


def late_bar(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, description, total, delay=PATIENCE, leave=False, disable=not _SHOWN.get())


@contextmanager
def heartbeat(description: str, *, shown: bool) -> Iterator[None]:
    """Show the description and the time so far, once the work has taken a while."""
    done = threading.Event()

    def beat() -> None:
        style = {"bar_format": "{desc} [{elapsed}]", "leave": False, "miniters": 0}
        with tqdm(desc=description, delay=PATIENCE, **style) as bar:
            while not done.wait(0.5):
                bar.update(0)

    thread = threading.Thread(target=beat, daemon=True)
    if shown:
        thread.start()
    try:
        yield
    finally:
        done.set()
        if shown:
            thread.join()
