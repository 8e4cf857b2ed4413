"""A checkpoint's folder: whose it is, who may write in it, and the files of each job."""

import errno
import math
import os
import secrets
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from filelock import FileLock, Timeout

from pp_bounded._arguments import PathLike
from pp_bounded._io import netcdf
from pp_bounded._io.atomic import DamagedFile, remove_abandoned_drafts
from pp_bounded._memory import readable

from .fingerprint import described, differences

RESULT = "result.nc"
REDO = "Delete it to have that part of the work done again."

_RUN, _LOCK = "run.nc", ".lock"
# The distributions on which draws depend, by the module that shows them to be in use.
_LIBRARIES = {
    "pp_bounded": "pp-bounded", "numpy": "numpy", "jax": "jax", "jaxlib": "jaxlib",
    "numpyro": "numpyro", "torch": "torch", "pyro": "pyro-ppl",
}  # fmt: skip


def releases() -> dict[str, str]:
    found = {}
    for module, name in _LIBRARIES.items():
        if module in sys.modules:
            # A module of the user's own may have the name of a library that is not installed.
            with suppress(PackageNotFoundError):
                found[name] = version(name)
    return found


@dataclass(frozen=True)
class Checkpoint:
    """The folder of a run, or of one of its jobs. ``token`` marks the run's files as its own."""

    folder: Path
    token: str

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def inner(self, name: str) -> "Checkpoint":
        return replace(self, folder=self.folder / name)

    @contextmanager
    def job(self, name: str) -> Iterator["Checkpoint"]:
        """A job's own folder. It waits for a worker that an earlier call left at work there."""
        if not self.has(_RUN) or _read_run(self.folder)["token"] != self.token:
            raise FileNotFoundError(
                f"A worker does not see the checkpoint {self.folder}. Choose a folder that all "
                "the machines share, under the same path."
            )
        inner = self.inner(name)
        inner.folder.mkdir(exist_ok=True)
        with FileLock(inner.folder / _LOCK):
            remove_abandoned_drafts(inner.folder, exclusive=True)
            yield inner

    def write(
        self,
        name: str,
        groups: Mapping[str, xr.Dataset],
        header: Mapping[str, Any],
        blocks: Iterable[netcdf.Block] | None = None,
    ) -> None:
        kind = "inference data" if name == RESULT else "checkpoint"
        header = {"kind": kind, "token": self.token, **header}
        netcdf.write(self.folder / name, groups, header, overwrite=True, blocks=blocks)

    def read(self, name: str) -> netcdf.Contents:
        """The groups but the root, still in their file."""
        try:
            contents = netcdf.read(self.folder / name)
        except DamagedFile as error:
            raise DamagedFile(f"{error} Or: {REDO.lower()}") from None
        if contents.header.get("token") != self.token:
            netcdf.close(contents.groups)
            raise ValueError(f"{self.folder / name} belongs to another run. {REDO}")
        contents.groups.pop("/").close()
        return contents

    def write_arrays(
        self, name: str, arrays: Mapping[str, Mapping[str, Any]], **header: Any
    ) -> None:
        """Store section → name → array, end to end by type: netCDF is slow with many variables."""
        layout, by_type = [], dict[str, list[np.ndarray]]()
        for section, part in arrays.items():
            for label, value in part.items():
                array = np.asarray(value)
                layout.append([section, label, array.dtype.name, array.shape])
                by_type.setdefault(array.dtype.name, []).append(array.ravel())
        packed = {kind: (f"{kind}_index", np.concatenate(parts)) for kind, parts in by_type.items()}
        header |= {"sections": list(arrays), "layout": layout}
        self.write(name, {"arrays": xr.Dataset(packed)}, header)

    def read_arrays(self, name: str) -> tuple[dict[str, dict[str, np.ndarray]], dict[str, Any]]:
        groups, header = netcdf.loaded(self.read(name))
        rest = {kind: packed.values for kind, packed in groups["arrays"].items()}
        arrays: dict[str, dict[str, np.ndarray]] = {section: {} for section in header["sections"]}
        for section, label, kind, shape in header["layout"]:
            values, rest[kind] = np.split(rest[kind], [math.prod(shape)])
            arrays[section][label] = values.reshape(shape).astype(kind)
        return arrays, header

    def remove(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def check_room(self, num_bytes: float, what: str) -> None:
        used = sum(path.stat().st_size for path in _files(self.folder))
        free = shutil.disk_usage(self.folder).free
        if num_bytes > used + free:
            raise OSError(
                errno.ENOSPC,
                f"{what} would take {readable(num_bytes)} in {self.folder}, but only "
                f"{readable(used + free)} is to be had there. Raise thinning, or make room.",
            )


@contextmanager
def opened(
    folder: PathLike,
    call: str,
    settings: Mapping[str, Any],
    probes: Mapping[str, Mapping[str, Any]],
    output: Mapping[str, Any],
) -> Iterator[Checkpoint]:
    """Take a new or empty folder, or one that this same call has begun, for the time of a run.

    The call is known by its arguments, under the names that the user knows. The ``settings`` and
    ``probes`` decide the draws, but the latter are arrays that may differ by rounding. ``output``
    decides only how finished draws are reported.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"checkpoint must be a folder's path, not {folder!r}.")
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give a folder as checkpoint.")
    wanted = described({"function": call, **settings}, probes, output) | {"releases": releases()}
    path.mkdir(parents=True, exist_ok=True)
    if not (path / _RUN).exists() and any(_is_visible(entry) for entry in path.iterdir()):
        raise FileExistsError(
            f"{path} holds files, but is no checkpoint: it has no {_RUN}. Give a new or empty "
            "folder."
        )
    try:
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(
            f"Another run is using the checkpoint {path}. Stop it, or give another folder."
        ) from None
    with lock:
        kept = f"What was done is kept in {path}. Repeat the call to go on"
        try:
            yield _claimed(path, wanted)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"{kept}.")
            raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            reason = str(error.strerror).rstrip(".")
            raise OSError(error.errno, f"{reason}. {kept} once there is room.") from error


def _claimed(path: Path, wanted: dict[str, Any]) -> Checkpoint:
    saved = _read_run(path) if (path / _RUN).exists() else None
    work = {file.name for file in _files(path)} - {_RUN}
    # A call that failed before it had anything to keep has no claim on the folder.
    if saved is None or not work:
        checkpoint = Checkpoint(path, secrets.token_hex(8))
        checkpoint.write(_RUN, {}, wanted)
    else:
        checkpoint = Checkpoint(path, saved["token"])
        changed = differences(saved, wanted, "settings") or differences(saved, wanted, "probes")
        relabelled = differences(saved, wanted, "output")
        if changed or (relabelled and RESULT in work):
            raise ValueError(
                f"The checkpoint {path} is of another run. This call differs in "
                f"{', '.join(changed + relabelled)}. Repeat the first call, or give another folder."
            )
        if not checkpoint.has(RESULT):
            _warn_of_other_releases(path, saved.get("releases", {}), wanted["releases"])
        if relabelled:
            # So a wrong label, which shows only after the sampling, costs no draws.
            checkpoint.write(_RUN, {}, wanted | {"releases": saved.get("releases", {})})
    remove_abandoned_drafts(path, exclusive=True)
    return checkpoint


def _warn_of_other_releases(path: Path, then: dict[str, str], now: dict[str, str]) -> None:
    if changed := [f"{n} {v} (now {now[n]})" for n, v in then.items() if now.get(n, v) != v]:
        warnings.warn(
            f"The checkpoint {path} was begun under {', '.join(changed)}. The run goes on and its "
            "draws are valid, but they will differ from an unbroken run's. For the same draws, "
            "install the earlier releases.",
            stacklevel=2,
        )


def saved_settings(folder: Any) -> dict[str, Any]:
    """The settings of the run that has begun its work in this folder, if there is one."""
    if not isinstance(folder, str | os.PathLike):
        return {}
    path = Path(folder).expanduser()
    begun = (path / _RUN).exists() and len(_files(path)) > 1
    return _read_run(path)["settings"] if begun else {}


def _read_run(folder: Path) -> dict[str, Any]:
    contents = netcdf.read_whole(folder / _RUN)
    if "settings" not in contents.header:
        raise FileExistsError(
            f"{folder} is no checkpoint: its {_RUN} is a saved result. Give a new or empty folder."
        )
    return contents.header


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "lost+found"


def _files(folder: Path) -> list[Path]:
    """At any depth, since a job may have a checkpoint of its own."""
    found = [path for path in folder.glob("*") if _is_visible(path)]
    return [file for path in found for file in (_files(path) if path.is_dir() else [path])]
