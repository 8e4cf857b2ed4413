"""Files that appear whole or not at all, and files that end in a checksum of themselves.

The checksum is the same in every format version, so that any release can tell a damaged file from
a newer one, and does so before a parser sees it.
"""

import hashlib
import io
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from pp_bounded._arguments import PathLike, check_writable, taken

_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}\.part")
_LOCK = ".writer.lock"
_DAY = 24 * 3600

_CHECKSUM = re.compile(rb"\npp_bounded sha256 ([0-9a-f]{64})\n")
_CHECKSUM_BYTES = 84
_READ_BYTES = 2**20


class DamagedFile(ValueError):
    """A file is not what was written."""


class _Draft(io.FileIO):
    """Keeps a failed write's error for later: HDF5 cannot close a file once it has seen one.

    What is written from then on stays in memory, since HDF5 crashes if it reads back other bytes.
    """

    error: OSError | None = None
    _unwritten: tuple[tuple[int, bytes], ...] = ()

    def readinto(self, buffer: Any) -> int:
        start, room = self.tell(), memoryview(buffer).cast("B")
        count = super().readinto(room) or 0
        if not self.error:
            return count
        room[count:] = bytes(len(room) - count)
        for place, data in self._unwritten:
            low, high = max(place, start), min(place + len(data), start + len(room))
            if low < high:
                room[low - start : high - start] = data[low - place : high - place]
        return len(room)

    def write(self, data: Any) -> int:
        start = self.tell()
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        if self.error:
            self._unwritten += ((start, bytes(whole)),)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return size or 0


@contextmanager
def writing(path: PathLike, *, overwrite: bool = True) -> Iterator[Path]:
    """A path to write to. Its file takes the name ``path`` once it is complete and on the disk.

    The draft has the same name, in a hidden folder that is locked for as long as its writer lives.
    """
    check_writable(path, overwrite)
    # Through a link, so that the file is replaced and not the link.
    path = Path(os.path.realpath(path))
    remove_abandoned_drafts(path.parent)
    folder = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        folder.mkdir()
        with ExitStack() as held:
            # A file system without locks can still be written to.
            with suppress(OSError, NotImplementedError):
                held.enter_context(FileLock(folder / _LOCK))
            yield folder / path.name
            with (folder / path.name).open("r+b") as file:
                os.fsync(file.fileno())
            _rename(folder / path.name, path, overwrite)
    except FileExistsError:
        raise taken(path) from None
    except OSError as error:
        if error.errno is None:
            raise
        text = f"{path} could not be written, and is as it was: {os.strerror(error.errno)}."
        raise OSError(error.errno, text) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_drafts(folder: Path, *, exclusive: bool = False) -> None:
    """Delete what killed writers have left. ``exclusive`` says that nobody else writes here."""
    for draft in folder.glob(".*.part"):
        with suppress(OSError, NotImplementedError):
            if not _DRAFT.fullmatch(draft.name):
                continue
            old = exclusive or time.time() - draft.stat().st_mtime > _DAY
            # A writer that has not begun its file may be about to take its lock.
            if old or any(entry.name != _LOCK for entry in draft.iterdir()):
                FileLock(draft / _LOCK).acquire(timeout=0).lock.release()
                shutil.rmtree(draft)


@contextmanager
def checksummed(path: PathLike, *, overwrite: bool) -> Iterator[io.FileIO]:
    """As :func:`writing`, but an open file, to which its checksum is appended."""
    with writing(path, overwrite=overwrite) as draft, _Draft(draft, "x+") as file:
        try:
            yield file
            if not file.error:
                size = file.seek(0, os.SEEK_END)
                file.write(f"\npp_bounded sha256 {_digest(file, size)}\n".encode())
        finally:
            if file.error:
                raise file.error


def verify_checksum(path: PathLike) -> None:
    """Refuse a file that :func:`checksummed` did not write, or that has changed since."""
    with io.FileIO(path) as file:
        size = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
        file.seek(max(size, 0))
        checksum = _CHECKSUM.fullmatch(file.read(_CHECKSUM_BYTES))
        if checksum is None:
            raise DamagedFile(
                f"{path} is damaged, or was not saved by pp_bounded: it does not end in a "
                "checksum. If a copy was cut short, copy it again. For other netCDF files, use "
                "arviz.from_netcdf."
            )
        if _digest(file, size) != checksum[1].decode():
            raise DamagedFile(
                f"{path} is damaged, or was edited after it was saved: its checksum does not "
                "match. Restore it from a copy."
            )


def _digest(file: io.FileIO, size: int) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, size, _READ_BYTES):
        digest.update(file.read(min(_READ_BYTES, size - start)))
    return digest.hexdigest()


def _rename(part: Path, path: Path, overwrite: bool) -> None:
    if overwrite:
        part.replace(path)
    else:
        try:
            # Unlike a rename, a link fails if another process took the name meanwhile.
            os.link(part, path)
        except OSError:
            check_writable(path, overwrite)
            part.replace(path)
    # The new name must reach the disk too. Not every system can open a folder for that.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
