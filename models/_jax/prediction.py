"""Predictions that stream over draws and inputs, so that only the result grows with either."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded.models._pipeline.draws import checked_groups, predictions_group

from .checks import checked_rows
from .likelihoods import checked_targets, summarize
from .model import Mode, NetModel, check_model
from .network import Arrays

BATCH_SIZE = 128
# A small net's draws go to the device in blocks, or the calls would cost more than the net.
_WEIGHTS_PER_BLOCK = 2**17
_DRAWS_PER_BLOCK = 64


def predict(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Mode],
    x: Any,
    *,
    batch_size: int = BATCH_SIZE,
    progress_bar: bool = True,
) -> InferenceData:
    """What each draw of the weights predicts at each input.

    Args:
        model: From :func:`as_model`.
        draws: Inference data with the weights in ``posterior`` and, if the chains do not share
            the model's frozen part, theirs in ``frozen``. Or a mode, or a list of modes.
        x: The inputs, one in each row.
        batch_size: How many inputs pass through the net at once.
        progress_bar: Whether to show one.

    Returns:
        New inference data: the given groups, and ``predictions`` with a classifier's ``probs``
        (chain, draw, input, class) or a regression's ``mu`` and ``sigma`` (chain, draw, input).

    Raises:
        MemoryError: At the start, if the result cannot fit in memory.

    Example:
        >>> from pp_bounded.models import MLP, as_model
        >>> model = as_model(MLP([4, 3], key=jax.random.key(0)))
        >>> idata = predict(model, model.mode, np.ones((5, 4)), progress_bar=False)
        >>> dict(idata["predictions"]["probs"].sizes)
        {'chain': 1, 'draw': 1, 'input': 5, 'class': 3}
    """
    check_model(model)
    whole("batch_size", batch_size)
    x = checked_rows(x, "x")
    groups = checked_groups(model, draws)
    posterior, frozen_group = groups["posterior"], groups.get("frozen")
    num_chains, num_draws = posterior.sizes["chain"], posterior.sizes["draw"]
    results = allocate(model, x, num_chains, num_draws)

    num_weights = sum(value.size for value in model.weights.values())
    block = min(num_draws, _DRAWS_PER_BLOCK, max(1, _WEIGHTS_PER_BLOCK // num_weights))
    if frozen_group is not None and "draw" in frozen_group.dims:
        block = 1
    total = num_chains * num_draws
    with tqdm(total=total, desc="predict", unit="draw", disable=not progress_bar) as bar:
        for chain, (kept, new) in itertools.product(range(num_chains), _windows(num_draws, block)):
            weights = _read(posterior, model.weights, chain, kept)
            frozen = model.frozen
            if frozen_group is not None:
                frozen = _read(frozen_group, frozen, chain, kept.start)
            views = {name: result[chain, kept] for name, result in results.items()}
            _fill(views, model, weights, frozen, x, batch_size, f"Chain {chain}")
            bar.update(new)
    return assemble(groups | {"predictions": predictions_group(results, posterior)})


def predict_draw(
    model: NetModel, weights: Arrays, frozen: Arrays, x: Any, batch_size: int = BATCH_SIZE
) -> dict[str, np.ndarray]:
    """One draw's ``probs``, or ``mu`` and ``sigma``, at inputs that the caller has checked."""
    results = {name: np.empty(s.shape, s.dtype) for name, s in _layout(model, x).items()}
    views = {name: result[None] for name, result in results.items()}
    block = {name: weights[name][None] for name in model.weights}
    _fill(views, model, block, frozen, x, batch_size, "A draw")
    return results


def log_likelihood_of_draw(
    model: NetModel, weights: Arrays, frozen: Arrays, x: jax.Array, y: jax.Array
) -> np.ndarray:
    """One draw's log likelihood of each row of data that the caller has checked."""
    result = np.empty(len(x), np.float32)
    for rows, _ in _windows(len(x), BATCH_SIZE):
        result[rows] = model._jit(_log_likelihood)(weights, frozen, x[rows], y[rows])
    return result


def bytes_per_draw(model: NetModel, x: Any) -> int:
    return sum(s.size * s.dtype.itemsize for s in _layout(model, x).values())


def allocate(model: NetModel, x: Any, num_chains: int, num_draws: int) -> dict[str, np.ndarray]:
    """Empty results, laid out (chain, draw, input, …), or a ``MemoryError``."""
    layout = _layout(model, x)
    check_fits(
        num_chains * num_draws * bytes_per_draw(model, x),
        f"Predictions of {num_chains * num_draws:,} draws at {len(x):,} inputs",
        "Thin the draws, as in idata.isel(draw=slice(None, None, 10)), or predict a part of the "
        "inputs at a time.",
    )
    return {k: np.empty((num_chains, num_draws, *s.shape), s.dtype) for k, s in layout.items()}


def _summaries(model: NetModel, block: Arrays, frozen: Arrays, x: jax.Array) -> Arrays:
    # One draw after another: vmap over nets is slower on a CPU, and multiplies the memory.
    return jax.lax.map(lambda weights: summarize(model._targets(weights, frozen, x)), block)


def _log_likelihood(model: NetModel, weights: Arrays, frozen: Arrays, x: Any, y: Any) -> jax.Array:
    targets = model._targets(weights, frozen, x)
    return targets.log_prob(checked_targets(targets, y)).reshape(len(x), -1).sum(axis=1)


def _layout(model: NetModel, x: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and type of each of one draw's results."""
    block = {k: jax.ShapeDtypeStruct((1, *v.shape), v.dtype) for k, v in model.weights.items()}
    shapes = model._jit(_summaries).eval_shape(block, model.frozen, x[:1])
    return {k: jax.ShapeDtypeStruct((len(x), *s.shape[2:]), s.dtype) for k, s in shapes.items()}


def _windows(length: int, size: int) -> Iterator[tuple[slice, int]]:
    """Slices that cover ``length``, each with its number of new items.

    The last overlaps the one before, because a shorter one would be compiled anew.
    """
    size = min(size, length)
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(stop - size, stop), stop - start


def _read(group: xr.Dataset, names: Iterable[str], chain: int, draw: int | slice) -> Arrays:
    """Index before reading, so that a group that is still in its file stays there."""
    arrays = {}
    for name in names:
        part = group.variables[name].isel(chain=chain, draw=draw, missing_dims="ignore")
        arrays[name] = part.transpose("draw", ..., missing_dims="ignore").values
    return arrays


def _fill(
    results: dict[str, np.ndarray],
    model: NetModel,
    block: Arrays,
    frozen: Arrays,
    x: Any,
    batch_size: int,
    source: str,
) -> None:
    """Write a block of draws' predictions into ``results``, laid out (draw, input, …)."""
    block, frozen = jax.device_put((block, frozen))
    for rows, _ in _windows(len(x), batch_size):
        for name, values in model._jit(_summaries)(block, frozen, x[rows]).items():
            results[name][:, rows] = values
            if not np.isfinite(results[name][:, rows]).all():
                raise FloatingPointError(
                    f"{source} predicts NaN or infinite {name} among inputs {rows.start} to "
                    f"{rows.stop - 1}. Drop a chain that blew up, and scale x as in training."
                )
