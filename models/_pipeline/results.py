"""The records of a run's draws, joined into inference data in memory or in a checkpoint."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded._io import netcdf
from pp_bounded._io.inference_data import DRAWS, Groups, Labels, with_weights
from pp_bounded._mixture.weights import mode_weights
from pp_bounded._run.checkpoint import RESULT, Checkpoint
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays
from pp_bounded.models._serving.draws import frozen_group, predictions_group

from .calibration import UNTEMPERED, calibrated
from .chain import Job, Record
from .selection import NoGainWarning, mixture_losses

_ROWS = Labels(dims={OBSERVED_SITE: ["input"], "tempered": ["calibration", "input"]})


class Drawn(NamedTuple):
    """A chain's records, its ``weights`` unless those are in files, and its own groups."""

    records: list[Record]
    weights: Arrays
    groups: Groups


class Sampled(NamedTuple):
    """A mode's frozen arrays, and its chains."""

    frozen: Arrays
    chains: list[Drawn]
    trained: bool


def draw_file(chain: int, draw: int) -> str:
    return f"chain-{chain}-draw-{draw}.nc"


def room_for(job: Job) -> Arrays:
    """For a chain's weights. It takes memory only as it is filled."""
    weights = job.model._library.on_host(job.model.weights) if job.keep_weights else {}
    return {name: np.empty((job.count, *w.shape), w.dtype) for name, w in weights.items()}


def joined(job: Job, found: list[Sampled | None], weighting: Any) -> Groups:
    """It empties the chains. If their weights are in files, the posterior has only their shapes."""
    modes = [mode for mode in found if mode]
    chains = [chain for mode in modes for chain in mode.chains]
    records, each, model = [chain.records for chain in chains], len(modes[0].chains), job.model
    stacks = isinstance(weighting, str) and weighting == "stacking"
    scores = [*map(_held_out_densities, modes)] if stacks else []
    shares = mode_weights(weighting, scores, [[n] for n, mode in enumerate(found) if mode])

    def section(name: str) -> Arrays:
        keys = [k for k in records[0][0][name] if all(k in d[name] for c in records for d in c)]
        return {k: np.array([[draw[name].pop(k) for draw in c] for c in records]) for k in keys}

    def posterior(name: str, like: np.ndarray) -> np.ndarray:
        if name not in chains[0].weights:
            return np.broadcast_to(like, (len(chains), job.count, *like.shape))
        parts = [chain.weights.pop(name) for chain in chains]
        return np.stack(parts) if len(parts) > 1 else parts[0][None]

    groups = {
        n: xr.concat([chain.groups[n] for chain in chains], "chain") for n in chains[0].groups
    }
    region = groups.get("region", xr.Dataset())
    marks = {"fine_tuned": 1} if job.fine_tuning.epochs else {}
    marks["exact"] = 0 if marks else region.attrs.get("exact", 0)
    if job.keep_weights:
        axis = {"class_axis": model._observed.class_axis} if model._observed.class_axis else {}
        weights = {n: posterior(n, w) for n, w in model._library.on_host(model.weights).items()}
        groups["posterior"] = Labels().dataset(weights, DRAWS).assign_attrs(marks | axis)
    if modes[0].frozen:
        pairs = [(mode.frozen, chain.records) for mode in modes for chain in mode.chains]
        groups["frozen"] = frozen_group(
            [[own | draw.get("frozen", {}) for draw in draws] for own, draws in pairs]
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
    groups = joined(job, found, weighting)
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


def _held_out_densities(mode: Sampled) -> np.ndarray:
    """Of each row, under the mixture of this mode's draws."""
    scores = [draw["held_out"] for chain in mode.chains for draw in chain.records]
    plain = [s["tempered"][UNTEMPERED] if "tempered" in s else s[OBSERVED_SITE] for s in scores]
    return -mixture_losses(np.stack(plain))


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
