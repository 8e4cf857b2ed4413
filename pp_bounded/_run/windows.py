"""Inference data longer than memory, made and written a window of draws at a time."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import xarray as xr

from pp_bounded._io.inference_data import PRIOR_GROUPS, Groups
from pp_bounded._io.netcdf import Block, blocks_of

from .checkpoint import Checkpoint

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
    whole = outline(head, num_draws)

    def blocks() -> Iterator[Block]:
        yield from blocks_of({k: v for k, v in whole.items() if k not in growing(whole)})
        yield from blocks_of(growing(head))
        for draw in range(step, num_draws, step):
            yield from blocks_of(growing(part(slice(draw, min(draw + step, num_draws)))), 0, draw)

    checkpoint.write(name, whole, {}, blocks())
