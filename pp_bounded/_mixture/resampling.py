"""A weighted mixture as draws of equal weight."""

import numpy as np
import xarray as xr

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import PRIOR_GROUPS, InferenceData, assemble, groups_of


def resample(idata: InferenceData, *, seed: int, num_draws: int | None = None) -> InferenceData:
    """The draws as one chain of equal weights, for ArviZ, which ignores a net's ``chain_weight``.

    Draws are chosen systematically and shuffled, so R-hat and effective sample sizes of the result
    mean nothing. Each draw's mode goes into ``sample_stats``. Groups that have one entry per chain,
    such as ``region``, are left out.

    Args:
        idata: Inference data. Chains without a ``chain_weight`` coordinate count alike.
        seed: For the choice of draws.
        num_draws: By default the most that need no repeats, and at least one chain's length.
    """
    groups = groups_of(idata)
    drawn = {n: g for n, g in groups.items() if "draw" in g.dims and n not in PRIOR_GROUPS}
    reference = drawn.get("posterior", drawn.get("predictions", next(iter(drawn.values()))))
    chains, length = reference.sizes["chain"], reference.sizes["draw"]
    weights = np.asarray(reference.coords.get("chain_weight", np.ones(chains)))
    weights = weights / weights.sum()
    count = (
        int(length / weights.max() + 1e-6) if num_draws is None else whole("num_draws", num_draws)
    )

    rng = np.random.default_rng(seed)
    edges = np.cumsum(np.repeat(weights / length, length))
    chosen = np.searchsorted(edges, (np.arange(count) + rng.random()) / count * edges[-1])
    chain, draw = (xr.DataArray(a, dims="pick") for a in np.divmod(rng.permutation(chosen), length))

    def picked(group: xr.Dataset) -> xr.Dataset:
        group = group.isel(chain=chain, draw=draw).drop_vars(
            ["chain", "draw", *{"mode", "chain_weight"}.intersection(group.coords)]
        )
        group = group.rename(pick="draw").assign_coords(draw=np.arange(count))
        return group.expand_dims(chain=[0]).transpose("chain", "draw", ...)

    result = {
        name: group
        for name, group in groups.items()
        if "chain" not in group.dims or name in PRIOR_GROUPS
    }
    result |= {name: picked(g) for name, g in drawn.items() if g.sizes["draw"] == length}
    if "mode" in reference.coords:
        mode = (("chain", "draw"), reference["mode"].values[chain.values][None])
        result["sample_stats"] = result.get("sample_stats", xr.Dataset()).assign(mode=mode)
    return assemble(result)
