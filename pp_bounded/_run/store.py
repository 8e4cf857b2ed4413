"""Where kept draws go while their chains run: into memory, or to a checkpoint as they come."""

import os
import time
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._io.atomic import DamagedFile

from .checkpoint import REDO, Checkpoint

Record = dict[str, dict[str, Any]]
"""Section → name → array: one draw, or many along leading axes."""

SAVE_SECONDS = 30.0
"""The time between a chain's checkpoints, unless writing them would take over ``SAVE_SHARE``."""

SAVE_SHARE = 0.05

CHAIN_FILES = ("chain-*.nc", "chain-*.draws")

_BUFFER_BYTES = 2**20


def joined(records: Sequence[Record], axis: int) -> Record:
    return {
        section: {name: np.concatenate([r[section][name] for r in records], axis) for name in part}
        for section, part in records[0].items()
    }


class DrawFile:
    """Draws as records of one size, which only grow at the end.

    The file vouches for nothing. A ``mark``, stored elsewhere and later, says how many records
    count and what their checksum is.
    """

    def __init__(self, path: Path, mark: Mapping[str, Any] | None = None) -> None:
        self._path, self._buffer = path, bytearray()
        self._fields: list[Any] = mark["fields"] if mark else []
        self._size: int = mark["size"] if mark else 0
        self._crc: int = mark["crc32"] if mark else 0
        with path.open("a+b") as file:
            file.seek(0)
            crc = 0
            for start in range(0, self._size, _BUFFER_BYTES):
                crc = zlib.crc32(file.read(min(_BUFFER_BYTES, self._size - start)), crc)
            if crc != self._crc or file.tell() != self._size:
                raise DamagedFile(f"{path} is damaged: its checksum does not match. {REDO}")
            file.truncate(self._size)

    def append(self, record: Record) -> None:
        if not self._fields:
            self._fields = [
                [section, name, _stored_type(np.asarray(value).dtype), list(np.shape(value))]
                for section, part in record.items()
                for name, value in part.items()
            ]
        for section, name, dtype, _ in self._fields:
            self._buffer += np.asarray(np.asarray(record[section][name]), dtype).tobytes()
        if len(self._buffer) >= _BUFFER_BYTES:
            self._flush(sync=False)

    def mark(self) -> dict[str, Any]:
        """Put every record on the disk, and describe the file as it then is."""
        self._flush(sync=True)
        return {"fields": self._fields, "size": self._size, "crc32": self._crc}

    @property
    def layout(self) -> np.dtype:
        return np.dtype([("", dtype, tuple(shape)) for *_, dtype, shape in self._fields])

    def read(self, draws: slice) -> Record:
        layout, record = self.layout, dict[str, dict[str, Any]]()
        count, offset = draws.stop - draws.start, draws.start * layout.itemsize
        rows = np.fromfile(self._path, layout, count, offset=offset)
        for column, (section, name, *_) in zip(layout.names or (), self._fields, strict=True):
            record.setdefault(section, {})[name] = rows[column]
        return record

    def _flush(self, *, sync: bool) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._size)
            file.write(self._buffer)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        self._size, self._crc = self._size + len(self._buffer), zlib.crc32(self._buffer, self._crc)
        self._buffer = bytearray()


def _stored_type(dtype: np.dtype) -> str:
    """With its byte order. NumPy alone does not know bfloat16, which float32 holds exactly."""
    return (dtype if dtype.kind in "biufc" else np.dtype("f4")).str


class Saved(NamedTuple):
    """A chain as it was after ``done`` transitions."""

    done: int
    arrays: dict[str, np.ndarray]
    header: dict[str, Any]


def _from_format_1(saved: Saved, like: Mapping[str, Any]) -> Saved:
    """That format's sampler named two parts of its state otherwise, and lacked some.

    Those begin as in a new chain, but for the ``energy``.
    """

    def renamed(path: str) -> str:
        new = path.replace(".pace.", ".adapt_state.").replace(".tally.", ".averages.")
        return new if new in like else path

    arrays = {renamed(path): array for path, array in saved.arrays.items()}
    for path, array in saved.arrays.items():
        if (energy := path.replace(".potential_energy", ".energy")) in like:
            arrays.setdefault(energy, array)
    if any(".pace." in path for path in saved.arrays):
        added = (".memory.", ".repeats", ".window.rows.", ".metric.axes", ".metric.lengths")
        arrays |= {p: np.asarray(a) for p, a in like.items() if any(part in p for part in added)}
    weak = [renamed(path) for path in saved.header.get("weak", ())]
    return Saved(saved.done, arrays, saved.header | {"weak": weak})


class Journal:
    """One chain's checkpoints. The draws reach the disk before the state that counts them."""

    def __init__(self, checkpoint: Checkpoint, chain: int, like: Mapping[str, Any]) -> None:
        """``like`` has the names and shapes of the arrays that this chain is going to save."""
        self._checkpoint, self._name = checkpoint, f"chain-{chain}.nc"
        path = checkpoint.folder / f"chain-{chain}.draws"
        self.saved = self._read(path, like)
        self.draws = DrawFile(path, self.saved.header["draws"] if self.saved else None)
        self._next = time.monotonic() + SAVE_SECONDS

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, done: int, arrays: Mapping[str, Any], **header: Any) -> None:
        began = time.monotonic()
        mark = self.draws.mark()
        self._checkpoint.write_arrays(
            self._name, {"state": arrays}, done=done, draws=mark, **header
        )
        now = time.monotonic()
        self._next = now + max(SAVE_SECONDS, (now - began) * (1 / SAVE_SHARE - 1))

    def _read(self, draws: Path, like: Mapping[str, Any]) -> Saved | None:
        state = self._checkpoint.folder / self._name
        if not (state.exists() and draws.exists()):
            state.unlink(missing_ok=True)
            return None
        arrays, header = self._checkpoint.read_arrays(self._name)
        saved = _from_format_1(Saved(header["done"], arrays["state"], header), like)
        found, wanted = ({k: np.shape(v) for k, v in a.items()} for a in (saved.arrays, like))
        if found == wanted:
            return saved
        for path in (draws, state):
            path.replace(path.with_name(f"earlier-{path.name}"))
        warnings.warn(
            f"{state} holds the state of another release's sampler, so this one chain begins "
            f"again. Its files are kept as earlier-{state.stem}.*; all other work stands.",
            stacklevel=2,
        )
        return None


class Draws:
    """The draws of a few chains, laid out (chain, draw, …), in memory or else in a checkpoint."""

    def __init__(self, shape: tuple[int, int], checkpoint: Checkpoint | None) -> None:
        self.shape, self.checkpoint = shape, checkpoint
        self._arrays: Record = {}
        self._files: list[DrawFile] = []

    def journal(self, like: Mapping[str, Any]) -> Journal:
        """Begin, or go on with, the next chain of a checkpoint."""
        assert self.checkpoint is not None
        journal = Journal(self.checkpoint, len(self._files), like)
        self._files.append(journal.draws)
        return journal

    def put(self, chain: int, draw: int, record: Record) -> None:
        if self.checkpoint:
            self._files[chain].append(record)
            return
        for section, part in record.items():
            arrays = self._arrays.setdefault(section, {})
            for name, value in part.items():
                if name not in arrays:
                    arrays[name] = np.empty(self.shape + value.shape, value.dtype)
                arrays[name][chain, draw] = value

    @property
    def bytes_per_draw(self) -> int:
        """Of one chain in a checkpoint."""
        return self._files[0].layout.itemsize

    def read(self, draws: slice) -> Record:
        if not self.checkpoint:
            return {s: {k: v[:, draws] for k, v in p.items()} for s, p in self._arrays.items()}
        chains = [file.read(draws) for file in self._files]
        return {
            section: {name: np.stack([chain[section][name] for chain in chains]) for name in part}
            for section, part in chains[0].items()
        }
