"""Inference data longer than memory, made and written a window of draws at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._mixture.join import PRIOR_GROUPS, Groups
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded._run.store import Draws, Record

from .netcdf import Block, blocks_of

WINDOW_BYTES = 2**25


def growing(groups: Mapping[str, xr.Dataset]) -> Groups:
    return {k: v for k, v in groups.items() if "draw" in v.dims and k not in PRIOR_GROUPS}


def outline(groups: Groups, num_draws: int) -> Groups:
    """The groups at this length, with draws that take no memory and are yet to be filled in."""
    result = dict(groups)
    for name, group in growing(groups).items():
        variables = dict(group.data_vars.variables)
        for label, array in group.data_vars.items():
            if "draw" in array.dims:
                shape = [num_draws if dim == "draw" else n for dim, n in array.sizes.items()]
                blank = np.broadcast_to(np.zeros((), array.dtype), shape)
                variables[label] = xr.Variable(array.dims, blank, array.attrs)
        coords = {label: coord.variable for label, coord in group.coords.items()}
        if group.sizes["draw"] != num_draws:
            coords["draw"] = xr.Variable("draw", np.arange(num_draws))
        result[name] = xr.Dataset(variables, coords, group.attrs)
    return result


def export_draws(
    draws: Draws,
    name: str,
    export: Callable[[Record, slice], tuple[Groups, Any]],
    derived_bytes: int = 0,
) -> tuple[Groups, Any]:
    """The groups that ``export`` makes of the draws, and its log mean likelihoods if it has any.

    Draws in a checkpoint are exported a window at a time into its file ``name``, and no groups are
    returned. ``derived_bytes`` is about what ``export`` adds to each draw.
    """
    chains, length = draws.shape
    if draws.checkpoint is None:
        return export(draws.read(slice(0, length)), slice(0, length))
    score = None

    def part(window: slice) -> Groups:
        nonlocal score
        groups, own = export(draws.read(window), window)
        if own is not None:
            own = own + np.log((window.stop - window.start) / length)
            score = own if score is None else np.logaddexp(score, own)
        return groups

    write_windows(
        draws.checkpoint, name, length, chains * (draws.bytes_per_draw + derived_bytes), part
    )
    return {}, score


def write_windows(
    checkpoint: Checkpoint,
    name: str,
    num_draws: int,
    bytes_per_draw: int,
    part: Callable[[slice], Groups],
) -> None:
    """Write the groups of consecutive windows as one. What has no draws is the first window's.

    The windows depend on sizes alone, so that a resumed run has the same ones.
    """
    step = max(1, WINDOW_BYTES // max(1, bytes_per_draw))
    head = part(slice(0, min(step, num_draws)))
    later = ((0, d, part(slice(d, min(d + step, num_draws)))) for d in range(step, num_draws, step))
    write_filled(checkpoint, name, outline(head, num_draws), itertools.chain([(0, 0, head)], later))


def write_filled(
    checkpoint: Checkpoint, name: str, whole: Groups, parts: Iterable[tuple[int, int, Groups]]
) -> None:
    """Write an :func:`outline`, filled with groups that each begin at some chain and draw."""

    def blocks() -> Iterator[Block]:
        yield from blocks_of({k: v for k, v in whole.items() if k not in growing(whole)})
        for chain, draw, groups in parts:
            yield from blocks_of(growing(groups), chain, draw)

    checkpoint.write(name, whole, {}, blocks())
