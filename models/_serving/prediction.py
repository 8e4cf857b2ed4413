"""Each draw by itself: its predictions, which stream over draws and inputs, or its net."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._uncertainty import NOVELTY_GROUP
from pp_bounded.models._net.data import Inputs, windows
from pp_bounded.models._net.mode import CALIBRATION, Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from .detector import Detector
from .draws import NO_NOISE, NetDraws, predictions_group
from .features import in_order
from .predictor import blocks_of, mixed, run_block, shared_frozen

BATCH_SIZE = 128
# A small net's draws come in blocks, or the calls would cost more than the net. Frozen layers run
# once for a block, so above them it is larger.
_WEIGHTS_PER_BLOCK, _ABOVE_FROZEN = 2**17, 2**26


def predict(
    model: BaseModel[Any],
    draws: InferenceData | Mode | Sequence[Any],
    x: Any,
    *,
    batch_size: int = BATCH_SIZE,
    progress_bar: bool = True,
) -> InferenceData:
    """What each draw of the weights predicts at each input.

    Args:
        model: From :func:`as_model`, in either back end.
        draws: Inference data with the weights in ``posterior`` and, if the chains do not share
            the model's frozen arrays, theirs in ``frozen``. Or a mode, or a list of modes.
        x: The inputs, one in each row: an array, or a tuple or dict of arrays. In torch also a
            data set, or a loader, whose shuffling is undone.
        batch_size: How many inputs pass through the net at once.
        progress_bar: Whether to show one.

    Returns:
        New inference data: the given groups, and ``predictions`` with a classifier's ``probs``
        (chain, draw, input, class) or a regression's ``mu`` and ``sigma`` (chain, draw, input).
        A checkpoint has no ``sigma`` until :func:`best_draws` or :func:`sample_net` fits one.
        After :func:`fit_novelty` it also has ``novelty``, which ``evaluation.novelty`` reads.

    Raises:
        MemoryError: At the start, if the result cannot fit in memory.

    Example:
        >>> import jax
        >>> from pp_bounded.models import MLP, as_model
        >>> model = as_model(MLP([4, 3], key=jax.random.key(0)))
        >>> idata = predict(model, model.mode, np.ones((5, 4)), progress_bar=False)
        >>> dict(idata["predictions"]["probs"].sizes)
        {'chain': 1, 'draw': 1, 'input': 5, 'class': 3}
    """
    batch_size, given = whole("batch_size", batch_size), NetDraws.of(model, draws)
    inputs, detector = inputs_to_predict(model, x), Detector.read(model, given.groups)
    results, scores = streamed(given, detector, inputs, batch_size, progress_bar)
    if given.lacks_noise and results.pop("sigma", None) is not None:
        warnings.warn(NO_NOISE, stacklevel=2)
    groups = {name: group for name, group in given.groups.items() if name != NOVELTY_GROUP}
    if detector is not None:
        on_host = detector._replace(tables=model._library.on_host(detector.tables))
        groups |= detector.results(on_host.calibrated(np, *scores))
    return assemble(groups | {"predictions": predictions_group(results, given.posterior)})


def streamed(
    draws: NetDraws, detector: Detector | None, inputs: Any, batch_size: int, progress_bar: bool
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Each draw's results, (chain, draw, input, …), and the detector's ``log_scores``."""
    model, library, count = draws.model, draws.model._library, draws.shape[0] * draws.shape[1]
    layout, frozen, run = layout_of(model, inputs), shared_frozen(draws), model._jit(run_block)
    check_fits(
        count * sum(value.nbytes for value in layout.values()),
        f"Predictions of {count:,} draws at {inputs.rows:,} inputs",
        "Thin the draws, as in idata.isel(draw=slice(None, None, 10)), or predict a part of the "
        "inputs at a time.",
    )
    results = {name: np.empty(draws.shape + v.shape, v.dtype) for name, v in layout.items()}
    room = _ABOVE_FROZEN if model._has_frozen_layers else _WEIGHTS_PER_BLOCK
    width = sum(values[0].size for values in layout.values())
    size = min(room // model._num_weights, _ABOVE_FROZEN // (batch_size * width))
    batch_size = batch_size if in_order(inputs) else 1
    batches = list(windows(inputs.rows, batch_size, overlap=library.fixed_shapes))
    layers, watchers, tables = detector or (None, (), {})
    watched, seen = [], [list[Any]() for _ in batches]
    style = {"desc": "predict", "unit_scale": True, "disable": not progress_bar}
    with tqdm(total=count * inputs.rows, **style) as bar:
        for indices, block in blocks_of(draws, watchers, max(size, 1)):
            watched += [block.watcher] if block.watcher else []
            for (rows, new), by_watcher in zip(batches, seen, strict=True):
                found, features = run(layers, block, frozen, inputs.take(rows))
                by_watcher += [features] if block.watcher else []
                for name, values in library.on_host(found).items() if indices else ():
                    _check_finite(name, values, [f"Chain {chain}" for chain, _ in indices], rows)
                    results[name][*np.transpose(indices), rows] = values
                bar.update(min(len(indices) * new, bar.total - bar.n))
    if layers is None:
        return results, []
    detector, parts = Detector(layers, tuple(watched), tables), []
    shares = draws.shares.ravel()
    for (rows, new), by_watcher in zip(batches, seen, strict=True):
        flat = {name: np.concatenate(values[:, :, rows]) for name, values in results.items()}
        fields = model._reals(mixed(np, shares, flat))
        found = model._jit(_log_scores)(detector, inputs.take(rows), fields, by_watcher)
        parts.append([library.numpy(values)[-new:] for values in found])
        _check_finite("novelty", parts[-1][0][None], ["A mode"], rows)
    return results, [np.concatenate(column) for column in zip(*parts, strict=True)]


def _log_scores(
    model: BaseModel[Any], detector: Detector, inputs: Inputs, fields: Arrays, seen: list[Any]
) -> tuple[Any, Any]:
    return detector.log_scores(model, inputs, fields["mean"], fields["total"], seen)


def inputs_to_predict(model: BaseModel[Any], x: Any) -> Any:
    inputs = model._read(x, None).inputs
    layout = {} if isinstance(inputs, Inputs) else layout_of(model, inputs)
    # An output for each token needs all the rows padded to one length.
    return inputs.in_memory() if any(values.ndim > 2 for values in layout.values()) else inputs


def layout_of(model: BaseModel[Any], inputs: Any) -> dict[str, np.ndarray]:
    """One draw's results, as arrays that take no memory."""
    first = model._dry_run(lambda: model._summary(*model.mode, inputs.take(slice(2))))
    return {
        name: np.broadcast_to(np.zeros((), value.dtype), (inputs.rows, *value.shape[1:]))
        for name, value in first.items()
    }


def _check_finite(name: str, values: np.ndarray, sources: list[str], rows: slice) -> None:
    if not (finite := np.isfinite(values)).all():
        raise FloatingPointError(
            f"{sources[np.argwhere(~finite)[0, 0]]} predicts NaN or infinite {name} among inputs "
            f"{rows.start} to {rows.stop - 1}. Drop a chain that blew up, and scale x as in "
            "training."
        )


class Nets(Sequence[Any]):
    """The draws, chain after chain, each made into a net when it is asked for.

    Attributes:
        shares: Each one's share in the mixture.
        temperature: The calibration, which no net holds. The mixture divides a classifier's logits
            by it, and multiplies a regression's noise.
    """

    def __init__(self, draws: NetDraws) -> None:
        self._draws, self._indices = draws, list[Any](np.ndindex(draws.shape))
        self.shares = draws.shares.ravel()
        self.temperature = float(draws.posterior.attrs.get(CALIBRATION, 1))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return [self[one] for one in range(len(self))[number]]
        model, mode = self._draws.model, self._draws.mode_at(self._indices[number])
        return model._network.net_with(model._arrays(*map(model._like_own, mode)))

    def __repr__(self) -> str:
        return f"Nets({len(self):,} draws, temperature={self.temperature:.3g})"


def as_nets(model: BaseModel[Any], draws: InferenceData | Mode | Sequence[Any]) -> Nets:
    """The draws as a sequence of ordinary nets of your own class, in evaluation mode.

    Each has its own frozen layers and BatchNorm statistics. For a JAX net that is a function, each
    is that function's parameters. The arguments are those of :func:`predict`.

    Example:
        >>> import jax
        >>> from pp_bounded.models import MLP, as_model
        >>> model = as_model(MLP([4, 3], key=jax.random.key(0)))
        >>> [type(net).__name__ for net in as_nets(model, [model.mode, model.mode])]
        ['MLP', 'MLP']
    """
    return Nets(NetDraws.of(model, draws))
