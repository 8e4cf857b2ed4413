"""Inference data in which a few draws stand in their fine-tuned form, for either back end."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded.models._net.mode import Mode

# These describe the old draws one by one.
_OUTDATED = (
    "predictions",
    "held_out",
    "posterior_predictive",
    "log_likelihood",
    "log_prior",
    "unconstrained_posterior",
)


def tuned_draws(
    model: Any, groups: dict[str, xr.Dataset], num_draws: int, tune: Callable[[int, Mode], Mode]
) -> InferenceData:
    """Keep ``num_draws`` evenly spaced draws of each chain, each as ``tune`` returns it."""
    posterior, length = groups["posterior"], groups["posterior"].sizes["draw"]
    if whole("num_draws", num_draws) > length:
        raise ValueError(f"num_draws is {num_draws}, but each chain has only {length} draws.")
    chosen = np.arange(1, num_draws + 1) * length // num_draws - 1
    tuned = posterior[list(model.weights)].isel(draw=chosen).transpose("chain", "draw", ...)
    tuned = tuned.copy(deep=True).assign_attrs(exact=0, fine_tuned=1)
    frozen = groups.get("frozen")
    if frozen is not None and "draw" in frozen.dims:
        frozen = frozen.isel(draw=chosen)
    parts = []
    for number, (chain, draw) in enumerate(np.ndindex(tuned.sizes["chain"], num_draws)):
        start = Mode(
            {name: tuned[name].values[chain, draw] for name in model.weights},
            model.frozen if frozen is None else _values_at(frozen, chain, draw),
        )
        mode = tune(number, start)
        for name, value in mode.weights.items():
            tuned[name].values[chain, draw] = value
        parts.append(mode.frozen)

    groups = {name: group for name, group in groups.items() if name not in _OUTDATED}
    if model._learns_statistics:
        frozen = _by_draw(parts, tuned)
    return assemble(groups | {"posterior": tuned} | ({} if frozen is None else {"frozen": frozen}))


def _values_at(group: xr.Dataset, chain: int, draw: int) -> dict[str, Any]:
    one = group.isel(chain=chain, draw=draw, missing_dims="ignore")
    return {str(name): array.values for name, array in one.data_vars.items()}


def _by_draw(parts: list[dict[str, Any]], like: xr.Dataset) -> xr.Dataset:
    """The ``frozen`` group for draws that each have BatchNorm statistics of their own."""
    shape = (like.sizes["chain"], like.sizes["draw"])
    values = {
        n: np.stack([part[n] for part in parts]).reshape(shape + v.shape)
        for n, v in parts[0].items()
    }
    coords = {k: v.variable for k, v in like.coords.items() if set(v.dims) <= set(DRAWS)}
    return Labels().dataset(values, DRAWS).assign_coords(coords)
