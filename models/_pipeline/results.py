"""The records of a run's draws, joined into inference data in memory or in a checkpoint."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded._io import netcdf
from pp_bounded._io.inference_data import with_weights
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded._mixture.weights import stacking
from pp_bounded._run.checkpoint import RESULT, Checkpoint
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays
from pp_bounded.models._serving.draws import Groups, frozen_group, predictions_group

from .calibration import UNTEMPERED, calibrated
from .chain import Job, Record
from .selection import NoGainWarning, mixture_losses

_ROWS = Labels(dims={OBSERVED_SITE: ["input"], "tempered": ["calibration", "input"]})


class Sampled(NamedTuple):
    """A mode's frozen arrays, and for each of its chains the draws' records and its own groups."""

    frozen: Arrays
    chains: list[tuple[list[Record], Groups]]
    trained: bool


def draw_file(chain: int, draw: int) -> str:
    return f"chain-{chain}-draw-{draw}.nc"


def light(record: Record) -> Record:
    """With stand-ins for the weights, which take no memory."""
    weights = record.get("posterior", {})
    blank = {name: _blank(value.shape, value.dtype) for name, value in weights.items()}
    return record | ({"posterior": blank} if blank else {})


def _blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def check_weights(weights: Any, count: int, *, held_out: bool) -> None:
    if isinstance(weights, str):
        valid = weights in ("equal", "stacking")
    else:
        array = np.asarray(weights, float)
        valid = array.shape == (count,) and bool((np.isfinite(array) & (array > 0)).all())
    if not valid:
        raise ValueError(
            f'For nets, mode_weights must be "equal", "stacking" or {count} positive numbers, one '
            f"for each mode, not {weights!r}."
        )
    if isinstance(weights, str) and weights == "stacking" and not held_out:
        raise ValueError('mode_weights="stacking" needs data to predict. Give it as held_out.')


def joined(job: Job, found: list[Sampled | None], weighting: Any, *, blank: bool = False) -> Groups:
    """It empties the records. If ``blank``, the posterior has only the shapes of the weights."""
    modes = [mode for mode in found if mode]
    records = [draws for mode in modes for draws, _ in mode.chains]
    each, model = len(modes[0].chains), job.model
    shares = _shares(found, weighting)

    def section(name: str) -> Arrays:
        parts, shape = (
            [draw[name] for draws in records for draw in draws],
            (len(records), job.count),
        )
        arrays = {}
        for key in [key for key in parts[0] if all(key in part for part in parts)]:
            values = [np.asarray(part.pop(key)) for part in parts]
            whole = _blank((len(parts), *values[0].shape), values[0].dtype)
            whole = whole if blank and name == "posterior" else np.stack(values)
            arrays[key] = whole.reshape(*shape, *values[0].shape)
        return arrays

    groups = {
        name: xr.concat([own[name] for mode in modes for _, own in mode.chains], "chain")
        for name in modes[0].chains[0][1]
    }
    region = groups.get("region", xr.Dataset())
    marks = {"fine_tuned": 1} if job.fine_tuning.epochs else {}
    marks["exact"] = 0 if marks else region.attrs.get("exact", 0)
    if job.keep_weights:
        axis = {"class_axis": model._observed.class_axis} if model._observed.class_axis else {}
        groups["posterior"] = (
            Labels().dataset(section("posterior"), DRAWS).assign_attrs(marks | axis)
        )
    if modes[0].frozen:
        chains = [(mode.frozen, draws) for mode in modes for draws, _ in mode.chains]
        groups["frozen"] = frozen_group(
            [[own | draw.get("frozen", {}) for draw in draws] for own, draws in chains]
        )
    if job.inputs is not None:
        groups["predictions"] = predictions_group(section("predictions"), xr.Dataset(attrs=marks))
    for name in ("training_fit", "cycles", "held_out"):
        if all(name in draw for draws in records for draw in draws):
            groups[name] = _ROWS.dataset(section(name), DRAWS)
    if "cycles" in groups:
        region = _region_of_cycles(groups["cycles"], warn=job.validation is None)
    groups["region"] = region.assign_attrs(
        preset=job.preset.name,
        exact=region.attrs.get("exact", 0),
        beta=float(region["beta"].mean()) if "beta" in region else region.attrs.get("beta", np.inf),
        mode_weights=weighting if isinstance(weighting, str) else "given",
        effective_modes=float(1 / np.sum(shares**2)),
        trained_modes=sum(mode.trained for mode in modes),
        merged_modes=0,
        lost_modes=len(found) - len(modes),
    )
    labels = np.arange(len(modes)).repeat(each), shares.repeat(each) / each
    for name, group in groups.items():
        groups[name] = with_weights(group.assign_coords(chain=np.arange(len(records))), *labels)
    y = {OBSERVED_SITE: model._library.numpy(job.data.y)}
    groups["observed_data"] = Labels(dims={OBSERVED_SITE: ["data"]}).dataset(y, ())
    return calibrated(groups) if "tempered" in groups.get("held_out", ()) else groups


def write(folder: Checkpoint, job: Job, found: list[Sampled | None], weighting: Any) -> None:
    """The result's file, into which the weights go one draw at a time."""
    groups = joined(job, found, weighting, blank=True)
    chains = [(n, c) for n, mode in enumerate(found) if mode for c in range(len(mode.chains))]

    def blocks() -> Iterator[netcdf.Block]:
        yield from netcdf.blocks_of({n: group for n, group in groups.items() if n != "posterior"})
        length = groups["posterior"].sizes["draw"] if "posterior" in groups else 0
        for number, draw in np.ndindex(len(chains), length):
            mode, chain = chains[number]
            record = folder.inner(f"mode-{mode + 1}").read_arrays(draw_file(chain, draw))[0]
            for name, values in record["posterior"].items():
                yield netcdf.Block("posterior", name, number, draw, values[None, None])

    folder.write(RESULT, groups, {}, blocks())


def _shares(found: list[Sampled | None], weighting: Any) -> np.ndarray:
    """Of the modes that are left."""
    if not isinstance(weighting, str):
        shares = np.array([share for share, mode in zip(weighting, found, strict=True) if mode])
        return shares / shares.sum()
    modes = [mode for mode in found if mode]
    if weighting == "equal":
        return np.full(len(modes), 1 / len(modes))

    def plain(scores: Arrays) -> np.ndarray:
        return scores["tempered"][UNTEMPERED] if "tempered" in scores else scores[OBSERVED_SITE]

    scores = [[plain(d["held_out"]) for draws, _ in mode.chains for d in draws] for mode in modes]
    return stacking(np.stack([-mixture_losses(np.stack(each)) for each in scores]))


def _region_of_cycles(cycles: xr.Dataset, *, warn: bool) -> xr.Dataset:
    """Each chain's last β and temperature, and the share of its cycles that were kept."""
    region = cycles[["beta", "temperature"]].isel(draw=-1, drop=True)
    region["acceptance"] = cycles["accepted"].isel(draw=slice(1, None)).mean("draw")
    if warn and not region["acceptance"].any():
        warnings.warn(
            "No cycle came back to fit the training data as well as the checkpoint does, so every "
            "draw is the checkpoint. Give held_out, lower beta, or raise cycle_epochs.",
            NoGainWarning,
            stacklevel=4,
        )
    steps = {"steps_per_cycle": int(cycles["steps"].max())} if "steps" in cycles else {}
    temperature = float(region["temperature"].mean())
    return region.assign_attrs(cycles=cycles.sizes["draw"] - 1, temperature=temperature, **steps)
