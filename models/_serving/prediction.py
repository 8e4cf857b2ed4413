"""Predictions that stream over draws and inputs, so that only the result grows with either."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.evaluation._uncertainty import NOVELTY_GROUP
from pp_bounded.models._net.data import Inputs, windows
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from .detector import Detector, placed
from .draws import NetDraws, predictions_group
from .predictor import mixed

BATCH_SIZE = 128
_DRAWS_PER_BLOCK = 64


def predict(
    model: BaseModel[Any], given: Any, x: Any, batch_size: int, progress_bar: bool
) -> InferenceData:
    batch_size, draws = whole("batch_size", batch_size), NetDraws.of(model, given)
    inputs, detector = inputs_to_predict(model, x), Detector.read(model, draws.groups)
    results = each_draw(draws, inputs, batch_size, progress_bar)
    groups = {name: group for name, group in draws.groups.items() if name != NOVELTY_GROUP}
    if detector is not None:
        groups |= detector.results(
            _novelty(detector, draws, results, inputs, batch_size, progress_bar)
        )
    return assemble(groups | {"predictions": predictions_group(results, draws.posterior)})


def each_draw(
    draws: NetDraws, inputs: Any, batch_size: int, progress_bar: bool
) -> dict[str, np.ndarray]:
    """``probs``, or ``mu`` and ``sigma``, laid out (chain, draw, input, …)."""
    model, count = draws.model, draws.shape[0] * draws.shape[1]
    layout = layout_of(model, inputs)
    check_fits(
        count * sum(value.nbytes for value in layout.values()),
        f"Predictions of {count:,} draws at {inputs.rows:,} inputs",
        "Thin the draws, as in idata.isel(draw=slice(None, None, 10)), or predict a part of the "
        "inputs at a time.",
    )
    results = {name: np.empty(draws.shape + v.shape, v.dtype) for name, v in layout.items()}
    block_size = min(_DRAWS_PER_BLOCK, max(1, model._weights_per_block // model._num_weights))
    overlap = model._library.fixed_shapes
    style = {"desc": "predict", "unit_scale": True, "disable": not progress_bar}
    with tqdm(total=count * inputs.rows, **style) as bar:
        for indices in draws.sharing_frozen():
            frozen = model._like_own(draws.frozen_at(indices[0]))
            for part, new_draws in windows(len(indices), block_size, overlap=overlap):
                block, (chains, numbers) = (
                    draws.weights_at(indices[part]),
                    np.transpose(indices[part]),
                )
                for rows, new_rows, found in _batches(model, block, frozen, inputs, batch_size):
                    _check_finite(found, [f"Chain {chain}" for chain in chains], rows)
                    for name, values in found.items():
                        results[name][chains, numbers, rows] = values
                    bar.update(new_draws * new_rows)
    return results


def mixed_at(model: BaseModel[Any], shares: np.ndarray, results: Arrays, rows: slice) -> list[Any]:
    """The mixture's mean and total uncertainty at some inputs, in the back end's arrays."""
    outputs = {name: values[:, :, rows] for name, values in results.items()}
    mean, total, *_ = mixed(np, shares, outputs)
    return list(placed(model, {"mean": mean, "total": total}).values())


def first_frozen(draws: NetDraws) -> Arrays:
    return draws.model._like_own(draws.frozen_at((0, 0)))


def _novelty(
    detector: Detector,
    draws: NetDraws,
    results: dict[str, np.ndarray],
    inputs: Any,
    batch_size: int,
    progress_bar: bool,
) -> dict[str, np.ndarray]:
    model, frozen, parts = draws.model, first_frozen(draws), []
    shares = draw_weights(draws.posterior)
    batches = list(windows(inputs.rows, batch_size, overlap=model._library.fixed_shapes))
    for rows, new in tqdm(batches, desc="novelty", unit="batch", disable=not progress_bar):
        found = detector.score(
            model, frozen, inputs.take(rows), *mixed_at(model, shares, results, rows)
        )
        parts.append(
            {name: values[-new:] for name, values in model._library.on_host(found).items()}
        )
        _check_finite({"novelty": parts[-1]["novelty"][None]}, ["A mode"], rows)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def inputs_to_predict(model: BaseModel[Any], x: Any) -> Any:
    inputs = model._read(x, None).inputs
    # An output for each token needs all the rows padded to one length.
    if not isinstance(inputs, Inputs) and any(
        v.ndim > 2 for v in layout_of(model, inputs).values()
    ):
        return inputs.in_memory()
    return inputs


def layout_of(model: BaseModel[Any], inputs: Any) -> dict[str, np.ndarray]:
    """One draw's results, as arrays that take no memory."""
    block, first = _alone(model.weights), inputs.take(slice(1))
    return {
        name: np.broadcast_to(np.zeros((), value.dtype), (inputs.rows, *value.shape[2:]))
        for name, value in model._dry_run(
            lambda: model._summaries(block, model.frozen, first)
        ).items()
    }


def predict_mode(
    model: BaseModel[Any], mode: Mode, inputs: Any, batch_size: int = BATCH_SIZE
) -> dict[str, np.ndarray]:
    """One draw's ``probs``, or ``mu`` and ``sigma``, at inputs that the caller has checked."""
    results: dict[str, np.ndarray] = {}
    block = _alone({name: mode.weights[name] for name in model.weights})
    for rows, _, found in _batches(model, block, mode.frozen, inputs, batch_size):
        _check_finite(found, ["A draw"], rows)
        for name, (values,) in found.items():
            if name not in results:
                results[name] = np.empty((inputs.rows, *values.shape[1:]), values.dtype)
            results[name][rows] = values
    return results


def _alone(weights: Arrays) -> Arrays:
    return {name: value[None] for name, value in weights.items()}


def _batches(
    model: BaseModel[Any], block: Arrays, frozen: Arrays, inputs: Any, batch_size: int
) -> Iterator[tuple[slice, int, dict[str, np.ndarray]]]:
    """Each batch's rows, how many of them are new, and what the block's draws predict there."""
    block, summaries = model._like_own(block), model._jit(type(model)._summaries)
    for rows, new in windows(inputs.rows, batch_size, overlap=model._library.fixed_shapes):
        yield rows, new, model._library.on_host(summaries(block, frozen, inputs.take(rows)))


def _check_finite(found: dict[str, np.ndarray], sources: list[str], rows: slice) -> None:
    for name, values in found.items():
        if not (finite := np.isfinite(values)).all():
            raise FloatingPointError(
                f"{sources[np.argwhere(~finite)[0, 0]]} predicts NaN or infinite {name} among "
                f"inputs {rows.start} to {rows.stop - 1}. Drop a chain that blew up, and scale x "
                "as in training."
            )
