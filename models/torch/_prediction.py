"""Predictions that stream over draws and inputs, so that only the result grows with either."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._pipeline import draws as _draws
from pp_bounded.pyro._backend import to_numpy
from pp_bounded.pyro._noise import seeded

from ._data import Data, read
from ._likelihoods import log_likelihood
from ._model import NetModel, check_model
from ._replay import summaries

BATCH_SIZE = 128


class Family(NamedTuple):
    """The draws, as (chain, draw), that have the same frozen part."""

    frozen: Arrays
    members: list[tuple[int, int]]


def checked_groups(model: NetModel, draws: Any) -> dict[str, xr.Dataset]:
    """The groups of inference data, or of modes, whose arrays fit the model."""
    check_model(model)
    if isinstance(draws, Mode):
        draws = [draws]
    if isinstance(draws, list | tuple) and draws:
        return _draws.groups_of_modes([to_numpy(model._checked_mode(m, "A mode")) for m in draws])
    return _draws.checked_groups(model, draws)


def values_at(group: xr.Dataset, names: Any, chain: int, draw: int) -> dict[str, np.ndarray]:
    """Index before reading, so that a group that is still in its file stays there."""
    index = {"chain": chain, "draw": draw}
    return {n: group.variables[n].isel(index, missing_dims="ignore").values for n in names}


def families(
    frozen_at: Callable[[int, int], Arrays], shape: tuple[int, int], *, by_draw: bool = False
) -> list[Family]:
    """Chains that began at one checkpoint share its frozen part, and so the work on that."""
    found: list[Family] = []
    for chain, draw in np.ndindex(shape):
        if by_draw or not draw:
            frozen = frozen_at(chain, draw)
            alike = (
                f for f in found if all(np.array_equal(v, f.frozen[n]) for n, v in frozen.items())
            )
            family = next(alike, Family(frozen, []))
            found += [] if family.members else [family]
        family.members.append((chain, draw))
    return found


def families_of(model: NetModel, groups: Mapping[str, xr.Dataset]) -> list[Family]:
    shape = groups["posterior"].sizes["chain"], groups["posterior"].sizes["draw"]
    if "frozen" not in groups:
        return [Family(model.frozen, [(chain, draw) for chain, draw in np.ndindex(shape)])]
    frozen_at = partial(values_at, groups["frozen"], model.frozen)
    return families(frozen_at, shape, by_draw="draw" in groups["frozen"].dims)


def read_inputs(model: NetModel, x: Any) -> Data:
    # A loader draws a seed for its workers, which must not disturb the caller's random numbers.
    with seeded(0):
        return read(x, None, model._network.signature)


@torch.no_grad()
def layout_of(model: NetModel, data: Data) -> dict[str, np.ndarray]:
    """One draw's results, as arrays that take no memory."""
    (found,) = summaries(model, [lambda: model.weights], model.frozen, data.take(slice(1)))
    return {n: np.broadcast_to(v[0], (data.size, *v.shape[1:])) for n, v in to_numpy(found).items()}


@torch.no_grad()
def fill(
    results: Sequence[dict[str, np.ndarray]],
    model: NetModel,
    draws: Sequence[Callable[[], Arrays]],
    frozen: Arrays,
    data: Data,
    rows: slice,
) -> None:
    """Write each draw's predictions at ``rows`` into its ``results``."""
    for result, found in zip(
        results, summaries(model, draws, frozen, data.take(rows)), strict=True
    ):
        for name, values in to_numpy(found).items():
            if not np.isfinite(values).all():
                raise FloatingPointError(
                    f"A draw predicts NaN or infinite {name} among inputs {rows.start} to "
                    f"{rows.start + len(values) - 1}. Drop a chain that blew up, and scale x as in "
                    "training."
                )
            result[name][rows] = values


def predict_draw(model: NetModel, mode: Mode, data: Data) -> dict[str, np.ndarray]:
    result = {name: np.empty(v.shape, v.dtype) for name, v in layout_of(model, data).items()}
    for rows in data.slices(BATCH_SIZE):
        fill([result], model, [lambda: mode.weights], mode.frozen, data, rows)
    return result


@torch.no_grad()
def log_likelihood_of_draw(model: NetModel, mode: Mode, data: Data) -> torch.Tensor:
    assert data.y is not None
    batches = ((data.take(rows), data.y[rows]) for rows in data.slices(BATCH_SIZE))
    return torch.cat([log_likelihood(model._targets(*mode, x), y) for x, y in batches])


def predict(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Any],
    x: Any,
    *,
    batch_size: int = BATCH_SIZE,
    progress_bar: bool = True,
) -> InferenceData:
    """What each draw of the weights predicts at each input. Frozen layers run once for all.

    Args:
        model: From :func:`as_model`.
        draws: Inference data with the weights in ``posterior``, a mode, or a list of modes.
        x: The inputs: tensors, a data set or a loader, whose shuffling is undone.
        batch_size: How many inputs pass through the net at once.
        progress_bar: Whether to show one.

    Returns:
        New inference data: the given groups, and ``predictions`` with a classifier's ``probs``
        (chain, draw, input, class) or a regression's ``mu`` and ``sigma`` (chain, draw, input).

    Raises:
        MemoryError: At the start, if the result cannot fit in memory.
    """
    groups, batch_size = checked_groups(model, draws), whole("batch_size", batch_size)
    data, posterior = read_inputs(model, x), groups["posterior"]
    shape, layout = (posterior.sizes["chain"], posterior.sizes["draw"]), layout_of(model, data)
    count = shape[0] * shape[1]
    check_fits(
        count * sum(value.nbytes for value in layout.values()),
        f"Predictions of {count:,} draws at {data.size:,} inputs",
        "Thin the draws, or predict a part of the inputs at a time.",
    )
    results = {name: np.empty(shape + v.shape, v.dtype) for name, v in layout.items()}

    def weights_at(index: tuple[int, int]) -> Arrays:
        return model._tensors(values_at(posterior, model.weights, *index))

    style = {"desc": "predict", "unit_scale": True, "disable": not progress_bar}
    with tqdm(total=count * data.size, **style) as bar:
        for arrays, members in families_of(model, groups):
            frozen, readers = model._tensors(arrays), [partial(weights_at, i) for i in members]
            views = [{name: result[i] for name, result in results.items()} for i in members]
            for rows in data.slices(batch_size):
                fill(views, model, readers, frozen, data, rows)
                bar.update(len(members) * len(range(data.size)[rows]))
    return assemble(groups | {"predictions": _draws.predictions_group(results, posterior)})
