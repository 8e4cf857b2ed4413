"""A sign of life from compiled work that cannot report how far it is."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

PATIENCE = 8.0
"""Seconds before anything is shown."""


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
