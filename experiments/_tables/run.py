"""The folder that ``pp-bounded fit`` leaves.

``predict`` reads two files, which hold none of the user's rows and so can be shared. What the
report needs of the held-out rows is in a third.
"""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from pp_bounded._io import netcdf
from pp_bounded.models import load

from .columns import Column
from .distance import Distance

MODEL, TABLE, HELD_OUT, CHECKPOINT = "model.nc", "table.nc", "held-out.nc", "checkpoint"
_KIND = "table run"


@dataclass(frozen=True)
class TableModel:
    """All that ``predict`` needs. ``about`` has the target's name, the task and the flag's rate."""

    estimator: Any
    columns: list[Column]
    distance: Distance
    about: dict[str, Any]

    def write(self, folder: Path) -> None:
        """All but the estimator, which is saved as soon as it is fitted."""
        header = {"columns": [asdict(column) for column in self.columns], "about": self.about}
        _write(folder / TABLE, {"distance": self.distance.to_group()}, header)

    @classmethod
    def read(cls, folder: Path) -> "TableModel":
        groups, header = _read(folder / TABLE)
        columns = [Column(**column) for column in header["columns"]]
        distance = Distance.from_group(groups["distance"])
        return cls(load(folder / MODEL), columns, distance, header["about"])


@dataclass(frozen=True)
class HeldOut:
    """The held-out rows' scores, and the facts about the fit that the report states."""

    scores: xr.Dataset
    about: dict[str, Any]

    def write(self, folder: Path) -> None:
        _write(folder / HELD_OUT, {"held_out": self.scores}, {"about": self.about})

    @classmethod
    def read(cls, folder: Path) -> "HeldOut":
        groups, header = _read(folder / TABLE)
        if "held_out" not in groups:
            if not (folder / HELD_OUT).exists():
                raise FileNotFoundError(
                    f"{folder} has no {HELD_OUT}, which the report needs. Repeat `pp-bounded fit`."
                )
            groups, header = _read(folder / HELD_OUT)
        return cls(groups["held_out"], header["about"])


def check_output(path: Path, overwrite: bool, *inputs: Path) -> None:
    """Refuse, before any work, a file that cannot be written or that should not be."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(
            f"Cannot write {path}. Give as --out a file in a folder that you can write to."
        )
    if path.exists() and any(path.samefile(other) for other in inputs if other.exists()):
        raise FileExistsError(f"{path} is one of this command's inputs. Give another --out.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Give another --out, or --overwrite.")


def _write(path: Path, groups: dict[str, xr.Dataset], header: dict[str, Any]) -> None:
    netcdf.write(path, groups, {"kind": _KIND, **header}, overwrite=True)


def _read(path: Path) -> netcdf.Contents:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent} is not a finished run: it has no {path.name}. Give the folder that "
            "`pp-bounded fit` wrote. If that was interrupted, repeat its command."
        )
    _, header = contents = netcdf.read_whole(path)
    if header["kind"] != _KIND:
        raise ValueError(f"{path} was not written by `pp-bounded fit`. Fit again.")
    return contents
