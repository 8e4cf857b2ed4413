"""The folder that ``pp-bounded fit`` leaves, and that ``predict`` and ``report`` read."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from pp_bounded._io import netcdf
from pp_bounded.models._pipeline.storage import load

from .columns import Column
from .distance import Distance

MODEL, TABLE, CHECKPOINT = "model.nc", "table.nc", "checkpoint"
_KIND = "table run"
# Raise it when an older release would misread a run, and keep reading the earlier ones.
_FORMAT = 1


@dataclass(frozen=True)
class Run:
    """All of a run but its estimator. ``about`` holds the facts that the report states."""

    folder: Path
    columns: list[Column]
    distance: Distance
    held_out: xr.Dataset
    about: dict[str, Any]

    def estimator(self) -> Any:
        return load(self.folder / MODEL)

    def write(self) -> None:
        columns = [asdict(column) for column in self.columns]
        header = {"kind": _KIND, "run_format": _FORMAT, "columns": columns, "about": self.about}
        groups = {"distance": self.distance.to_group(), "held_out": self.held_out}
        netcdf.write(self.folder / TABLE, groups, header, overwrite=False)

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not (folder / TABLE).is_file():
            raise FileNotFoundError(
                f"{folder} is not a finished run: it has no {TABLE}. Give the folder that "
                "`pp-bounded fit` wrote. If that was interrupted, repeat its command."
            )
        groups, header = netcdf.read_whole(folder / TABLE)
        if header["kind"] != _KIND:
            raise ValueError(f"{folder / TABLE} was not written by `pp-bounded fit`. Fit again.")
        if header["run_format"] > _FORMAT:
            raise ValueError(
                f"{folder} has a newer format: format {header['run_format']}, and this release "
                f"reads runs up to {_FORMAT}. Upgrade pp_bounded."
            )
        columns = [Column(**column) for column in header["columns"]]
        distance = Distance.from_group(groups["distance"])
        return cls(folder, columns, distance, groups["held_out"], header["about"])


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Under another name first, so that a failure leaves an earlier file as it was."""
    path = path.resolve()
    part = path.with_name(f".{path.name[:40]}.{os.getpid()}.part")
    try:
        write(part)
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
