"""Where a run's draws go as they come, which is memory or a checkpoint, and its saved state."""

import dataclasses
import os
import signal
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pp_bounded._io.atomic import DamagedFile

from .checkpoint import Checkpoint

SAVE_SECONDS = 30.0
"""The time between a run's checkpoints, unless writing them would take over ``SAVE_SHARE``."""

SAVE_SHARE = 0.05

STATE = "state.nc"

_BUFFER_BYTES = 2**20


class Draws:
    """One mode's draws, as rows of ``length`` numbers for each of ``width`` chains in lockstep.

    A chain of the result is several of those end to end, after any ``earlier`` draws of its own.
    A file vouches for nothing: a ``mark``, stored elsewhere and later, says how many rows count
    and what their checksum is.
    """

    def __init__(
        self, shape: tuple[int, int], dtype: np.dtype, path: Path | None, mark: Sequence[int]
    ) -> None:
        self._shape, self._dtype, self._path = shape, dtype.newbyteorder("<"), path
        self._rows = np.empty((0, *shape), dtype)
        self.made, self._crc = mark
        self.earlier: dict[int, np.ndarray] = {}
        if path is None:
            return
        size, crc = self.made * shape[0] * shape[1] * dtype.itemsize, 0
        with path.open("a+b") as file:
            file.seek(0)
            for start in range(0, size, _BUFFER_BYTES):
                crc = zlib.crc32(file.read(min(_BUFFER_BYTES, size - start)), crc)
            if crc != self._crc or file.tell() != size:
                raise DamagedFile(
                    f"{path} is damaged: its checksum does not match. Delete it to have those "
                    "draws made again."
                )
            file.truncate(size)

    def reserve(self, count: int) -> None:
        """Make room for so many rows in all."""
        if self._path is None and count > len(self._rows):
            rows, self._rows = self._rows, np.empty((count, *self._shape), self._rows.dtype)
            self._rows[: self.made] = rows[: self.made]

    def append(self, rows: np.ndarray) -> None:
        if self._path is None:
            self._rows[self.made : self.made + len(rows)] = rows
        else:
            with self._path.open("ab") as file:
                file.write(written := rows.astype(self._dtype).tobytes())
                file.flush()
                os.fsync(file.fileno())
            self._crc = zlib.crc32(written, self._crc)
        self.made += len(rows)

    @property
    def mark(self) -> tuple[int, int]:
        return self.made, self._crc

    def needed(self, num_chains: int, length: int) -> int:
        """The rows that give each of so many chains this length."""
        lacking = length - min(len(self.earlier.get(chain, ())) for chain in range(num_chains))
        return max(-(-lacking * num_chains // self._shape[0]), 1)

    def read(
        self, num_chains: int, length: int, chain: int, places: np.ndarray, columns: Any = np.s_[:]
    ) -> np.ndarray:
        """These ``places`` of one chain, when there are so many of this length."""
        rows = self._rows
        if self._path is not None:
            rows = np.memmap(self._path, self._dtype, "r", shape=(self.made, *self._shape))
        earlier = self.earlier.get(chain, self._rows[:0, 0])
        old, first = places < len(earlier), chain * self._shape[0] // num_chains
        lanes, new = self._shape[0] // num_chains, max(length - len(earlier), 1)
        later = np.maximum(places - len(earlier), 0)
        lane = later * lanes // new
        row = later + -lane * new // lanes
        if isinstance(columns, slice) or 8 * len(columns) > self._shape[1]:
            found = np.asarray(rows[row, first + lane][:, columns])
        else:
            found = np.asarray(rows[row[:, None], first + lane[:, None], columns])
        found[old] = earlier[places[old]][:, columns]
        return found


class Journal:
    """Saves a nest of arrays, lists and the named tuples or dataclasses of these ``kinds``."""

    def __init__(self, checkpoint: Checkpoint, kinds: Iterable[type]) -> None:
        self._checkpoint, self._kinds = checkpoint, {kind.__name__: kind for kind in kinds}
        self._next = time.monotonic() + SAVE_SECONDS

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, state: Any) -> None:
        began, arrays = time.monotonic(), dict[str, np.ndarray]()
        self._checkpoint.write_arrays(STATE, {"state": arrays}, nest=_described(state, arrays))
        now = time.monotonic()
        self._next = now + max(SAVE_SECONDS, (now - began) * (1 / SAVE_SHARE - 1))

    def read(self) -> Any:
        if not self._checkpoint.has(STATE):
            return None
        arrays, header = self._checkpoint.read_arrays(STATE)
        return self._restored(header["nest"], arrays["state"])

    def _restored(self, nest: Any, arrays: Mapping[str, np.ndarray]) -> Any:
        if isinstance(nest, list):
            return [self._restored(part, arrays) for part in nest]
        if not isinstance(nest, dict):
            return nest
        if "array" in nest:
            return arrays[nest["array"]][()]
        fields = {name: self._restored(part, arrays) for name, part in nest["fields"].items()}
        return self._kinds[nest["kind"]](**fields)


def _described(nest: Any, arrays: dict[str, np.ndarray]) -> Any:
    """As JSON, with the arrays put aside."""
    if isinstance(nest, np.ndarray | np.generic | float):
        arrays[name := str(len(arrays))] = np.asarray(nest)
        return {"array": name}
    if dataclasses.is_dataclass(nest) or hasattr(nest, "_asdict"):
        fields = nest._asdict() if isinstance(nest, tuple) else vars(nest)  # type: ignore[attr-defined]
        described = {name: _described(part, arrays) for name, part in fields.items()}
        return {"kind": type(nest).__name__, "fields": described}
    return [_described(part, arrays) for part in nest] if isinstance(nest, list | tuple) else nest


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """An event that Ctrl-C sets; the interrupt is raised on leaving. A second one is not held."""
    pressed = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def hold(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    signal.signal(signal.SIGINT, hold)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed.is_set():
        raise KeyboardInterrupt
