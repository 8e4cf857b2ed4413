"""All that is known of earlier formats. A file is brought up to date as it is opened.

Saved results, checkpoints and table runs share one format number. The file itself is not changed.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

FORMAT = 3
"""Raise it when an earlier release would misread a file, and add the steps from the last one."""


class Opened(NamedTuple):
    """A file's place, its groups by path, and its header. A step changes the last two in place.

    The arrays are still in the file, so a step reads only those that it must.
    """

    path: Path
    groups: dict[str, xr.Dataset]
    header: dict[str, Any]


Step = Callable[[Opened], None]
_STEPS: list[tuple[int, tuple[str, ...], Step]] = []


def migrate(file: Opened, number: int) -> None:
    """From the format of that number to the present one."""
    for reads, kinds, step in sorted(_STEPS, key=lambda entry: entry[0]):
        if number <= reads and file.header.get("kind") in kinds:
            step(file)


def _from_format(number: int, *kinds: str) -> Callable[[Step], Step]:
    """Register a step from that format to the next, for files of these kinds."""

    def register(step: Step) -> Step:
        _STEPS.append((number, kinds, step))
        return step

    return register


def not_dates(node: Any, number: int) -> Iterator[str]:
    """The variables of an open netCDF group whose units would be mistaken for those of dates.

    Format 1 wrote a user's "days since …" as it was. Real dates have a calendar too.
    """
    if number == 1:
        for name, variable in node.variables.items():
            if "since" in str(variable.attrs.get("units")) and "calendar" not in variable.attrs:
                yield name
        for group in node.groups.values():
            yield from not_dates(group, number)


# Saved nets.


@_from_format(1, "inference data", "credal set")
def _outputs_were_logits(file: Opened) -> None:
    """Every output was taken for logits, with the classes last, and no padding row was held."""
    file.header["reading"] = {"activation": "none", "class_axis": -1}


@_from_format(2, "inference data", "credal set")
def _novelty_had_no_directions_or_lengths(file: Opened) -> None:
    """The score of the directions is added with no share, and that of the lengths with no trend."""
    for path, group in file.groups.items():
        if path.rpartition("/")[2] == "novelty_detector":
            modes, _, layers, _ = group["gaussians.mean"].shape
            rank = max(array.shape[2] for n, array in group.items() if str(n).startswith("axes."))
            knots = group["tables.knots"].values
            added = {
                "tables.knots": np.insert(knots, 2, np.arange(len(knots)), axis=1),
                "tables.log_shares": np.array([np.log(1 / 3), np.log(2 / 3), -1e4]),
                "tables.lengths": np.zeros(2),
                "tables.trend": np.zeros((2, 3, layers + 3)),
                "gaussians.direction": np.zeros((modes, layers, rank), "f4"),
                "gaussians.spread": np.zeros((modes, layers, rank, rank), "f4"),
                "gaussians.centres": np.zeros((modes, 1, layers * rank), "f4"),
            }
            del group["tables.knots"]
            for name, array in added.items():
                group[name] = [f"{name}_dim_{axis}" for axis in range(array.ndim)], array


# Checkpoints of sample and sample_mixture.


# Checkpoints of sample_net.


def earlier_net_draws(folder: Any, chain: int, count: int) -> Iterator[dict[str, Any]]:
    """Up to ``count`` draws of one chain in a mode's ``Checkpoint``, as group → name → array.

    Until format 2, a finished mode had its groups in one file, and an unfinished chain had records
    of one size, which the file of its state described.
    """
    kept = ("posterior", "frozen", "predictions", "training_fit", "cycles", "held_out")
    state, records = f"chain-{chain}.nc", folder.folder / f"chain-{chain}.draws"
    if folder.has("finished.nc") and folder.has("draws.nc"):
        groups = folder.read("draws.nc").groups
        drawn = {n: groups[n] for n in kept if n in groups and "draw" in groups[n].dims}
        for draw in range(min(count, groups["sample_stats"].sizes["draw"])):
            yield {
                name: {key: array[chain, draw].values for key, array in group.items()}
                for name, group in drawn.items()
            }
        for group in groups.values():
            group.close()
    elif folder.has(state) and records.exists():
        mark = folder.read_arrays(state)[1]["draws"]
        stored = records.read_bytes()[: mark["size"]]
        if zlib.crc32(stored) != mark["crc32"]:
            raise ValueError(f"{records} is damaged. Delete it to have that chain drawn again.")
        layout = np.dtype([("", kind, tuple(shape)) for *_, kind, shape in mark["fields"]])
        rows = np.frombuffer(stored, layout)[:count] if stored else ()
        if len(rows) < count:
            warnings.warn(
                f"An earlier release began {records}. Its {len(rows)} draws are kept, and the rest "
                "come from this release's sampler.",
                stacklevel=2,
            )
        for row in rows:
            record: dict[str, Any] = {}
            for (group, name, *_), value in zip(mark["fields"], row, strict=True):
                record.setdefault(group, {})[name] = np.array(value)
            yield {name: arrays for name, arrays in record.items() if name in kept}


# Checkpoints of fit_priors.


@_from_format(1, "checkpoint")
def _priors_had_another_default(file: Opened) -> None:
    """The default method was VI, and members that were fitted otherwise would seem to disagree."""
    if (settings := file.header.get("settings", {})).get("function") == "fit_priors":
        settings["auto"] = settings["method"]


@_from_format(2, "inference data", "credal set")
def _exact_was_within_the_wall(file: Opened) -> None:
    """Draws were marked exact even where a wall cut the posterior."""
    for path, region in file.groups.items():
        if path.endswith("region") and "binds" in region and region["binds"].any():
            for name in ("posterior", "predictions"):
                if (group := file.groups.get(path.removesuffix("region") + name)) is not None:
                    group.attrs["exact"] = 0


def member_folder(run: Path, name: str) -> str:
    """The folder of a prior's result. Format 2 had one for each longer attempt, of which the last
    counts. Formats 1 and 2 kept unfinished fits in a form that nothing now goes on from.
    """
    finished = sorted(run.glob(f"{name}-longer-*/result.nc"))
    unfinished = [*(run / name).glob("chain-*.nc"), *(run / name).glob("net/*")]
    if unfinished and not (run / name / "result.nc").exists():
        warnings.warn(
            f"An earlier release left the fit in {run / name} unfinished, so it begins again. Its "
            "files stay as they are, and the finished priors are kept.",
            stacklevel=3,
        )
    return finished[-1].parent.name if finished else name


# Estimators and table runs.
