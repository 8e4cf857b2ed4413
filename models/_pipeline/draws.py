"""A net's weights and frozen parts, and its predictions, as groups of inference data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._io.inference_data import groups_of, with_weights
from pp_bounded.models._net.mode import Arrays, Mode, check_arrays


def stacked(chains: Sequence[Arrays]) -> xr.Dataset:
    """One dict of arrays for each chain, along ``chain``: the form of the ``frozen`` group."""
    variables = {}
    for name, first in chains[0].items():
        dims = ["chain", *(f"{name}_dim_{axis}" for axis in range(np.ndim(first)))]
        variables[name] = (dims, np.stack([chain[name] for chain in chains]))
    return xr.Dataset(variables, coords={"chain": np.arange(len(chains))})


def groups_of_modes(modes: Sequence[Mode]) -> dict[str, xr.Dataset]:
    """An ensemble as an equally weighted mixture, with one chain of one draw in each mode."""
    posterior = stacked([mode.weights for mode in modes]).expand_dims(draw=[0], axis=1)
    groups = {"posterior": posterior.assign_attrs(exact=0)}
    if modes[0].frozen:
        groups["frozen"] = stacked([mode.frozen for mode in modes])
    labels = np.arange(len(modes)), np.full(len(modes), 1 / len(modes))
    return {name: with_weights(group, *labels) for name, group in groups.items()}


def checked_groups(model: Any, draws: Any) -> dict[str, xr.Dataset]:
    """The groups of inference data, or of modes, whose arrays fit the model."""
    if isinstance(draws, Mode):
        draws = [draws]
    if isinstance(draws, list | tuple):
        if not draws:
            raise ValueError("draws is an empty list. Give at least one mode.")
        return groups_of_modes([model._checked_mode(mode, "A mode") for mode in draws])
    if not (isinstance(draws, xr.DataTree) or callable(getattr(draws, "groups", None))):
        raise TypeError(
            f"draws must be inference data, a Mode or a list of them, not {type(draws).__name__}. "
            "Convert an MCMC run with to_inference_data, and weights with Mode(weights, frozen)."
        )

    groups = groups_of(draws)
    posterior = groups.get("posterior", xr.Dataset())
    if not (posterior.sizes.get("chain") and posterior.sizes.get("draw")):
        raise ValueError(
            "The inference data has no draws in a posterior group. Keep the weights when sampling."
        )
    # A model that wraps this one may have further sites, but none of the net's may go unused.
    ours = [str(name) for name in posterior.data_vars if name in model._values]
    check_arrays(_shapes(posterior[ours]), model.weights, "The posterior")
    if "frozen" in groups:
        check_arrays(_shapes(groups["frozen"]), model.frozen, "The frozen group")
        groups["frozen"] = _aligned(groups["frozen"], posterior)
    return groups


def predictions_group(results: dict[str, np.ndarray], like: xr.Dataset) -> xr.Dataset:
    """Label results, with the chain and draw coordinates and the marks of the group ``like``."""
    variables = {}
    for name, values in results.items():
        last = ["class"] if name == "probs" else []
        count = values.ndim - 3 - len(last)
        outputs = ["output"] if count == 1 else [f"output_{axis}" for axis in range(count)]
        variables[name] = (["chain", "draw", "input", *outputs, *last], values)
    coords = {k: v.variable for k, v in like.coords.items() if set(v.dims) <= {"chain", "draw"}}
    attrs = {key: like.attrs[key] for key in ("exact", "fine_tuned") if key in like.attrs}
    group = xr.Dataset(variables, coords, attrs)
    return group.assign_coords(
        {dim: np.arange(size) for dim, size in group.sizes.items() if dim not in group.coords}
    )


def _shapes(group: xr.Dataset) -> Arrays:
    """Stand-ins that have the shape of one draw, so that nothing is read from a file."""
    return {
        str(name): np.broadcast_to(
            0, [n for d, n in array.sizes.items() if d not in ("chain", "draw")]
        )
        for name, array in group.data_vars.items()
    }


def _aligned(frozen: xr.Dataset, posterior: xr.Dataset) -> xr.Dataset:
    """The frozen parts of the posterior's chains, which may be a selection."""
    for dim in ("chain", "draw"):
        if dim in frozen.dims and not np.array_equal(frozen[dim], posterior[dim]):
            if not (dim in frozen.coords and np.isin(posterior[dim], frozen[dim]).all()):
                raise ValueError(
                    f"The frozen group has no entry for some {dim} of the posterior. Take both "
                    "groups from the same run."
                )
            frozen = frozen.sel({dim: posterior[dim].values})
    return frozen
