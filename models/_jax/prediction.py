"""Prediction with a JAX net: each draw's, or the mixture's as one compiled function."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from pp_bounded._io.inference_data import InferenceData
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._pipeline import prediction
from pp_bounded.models._pipeline.prediction import BATCH_SIZE
from pp_bounded.models._pipeline.predictor import Mixture, Prediction

from .model import NetModel
from .model import as_model as as_model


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
            the model's frozen arrays, theirs in ``frozen``. Or a mode, or a list of modes.
        x: The inputs, one in each row: an array, or a tuple or dict of arrays.
        batch_size: How many inputs pass through the net at once.
        progress_bar: Whether to show one.

    Returns:
        New inference data: the given groups, and ``predictions`` with a classifier's ``probs``
        (chain, draw, input, class) or a regression's ``mu`` and ``sigma`` (chain, draw, input).

    Raises:
        MemoryError: At the start, if the result cannot fit in memory.

    Example:
        >>> from pp_bounded.models import MLP
        >>> model = as_model(MLP([4, 3], key=jax.random.key(0)))
        >>> idata = predict(model, model.mode, np.ones((5, 4)), progress_bar=False)
        >>> dict(idata["predictions"]["probs"].sizes)
        {'chain': 1, 'draw': 1, 'input': 5, 'class': 3}
    """
    NetModel._require(model)
    return prediction.predict(model, draws, x, batch_size, progress_bar)


def as_predictor(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Mode],
    *,
    threshold: Threshold | None = None,
    score: str | None = None,
) -> "Predictor":
    """The mixture as one compiled function, which works under ``jax.jit``, ``vmap`` and ``grad``.

    It takes a batch of inputs and returns a ``Prediction``: the ``mean`` class probabilities or
    regression; the ``total`` entropy or variance with its ``aleatoric`` and ``epistemic`` parts;
    and which inputs are ``flagged``, or None without a threshold.

    Args:
        model: From :func:`as_model`.
        draws: As for :func:`predict`.
        threshold: From ``evaluation.ood_threshold``.
        score: For a threshold that was set on plain numbers, which of the three parts they were.
    """
    NetModel._require(model)
    return Predictor.of(Mixture.given(model, draws, threshold, score))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """It is a pytree. Passed to a jitted function as an argument, its draws are not compiled in."""

    _arrays: tuple[Arrays, Arrays, jax.Array]
    _model: Any = field(metadata={"static": True})
    threshold: Threshold | None = field(metadata={"static": True})
    score: str | None = field(metadata={"static": True})

    @classmethod
    def of(cls, mixture: Mixture) -> "Predictor":
        arrays = mixture.weights, mixture.frozen, mixture.shares
        return cls(arrays, mixture.model, mixture.threshold, mixture.score)

    @property
    def _mixture(self) -> Mixture:
        return Mixture(self._model, *self._arrays, self.threshold, self.score)

    def __call__(self, *args: Any, **kwargs: Any) -> Prediction:
        return self._model._jit(_predict)(self, self._mixture.inputs(args, kwargs))

    def __repr__(self) -> str:
        return repr(self._mixture)


def _predict(model: NetModel, predictor: Predictor, inputs: Inputs) -> Prediction:
    mixture = predictor._mixture
    sets = mixture.weights, mixture.frozen
    return mixture.joined(jax.lax.map(lambda arrays: model._summaries(*arrays, inputs), sets))


def predict_draw(model: NetModel, weights: Arrays, frozen: Arrays, x: Any) -> dict[str, np.ndarray]:
    """One draw's ``probs``, or ``mu`` and ``sigma``, at an array that the caller has checked."""
    return prediction.predict_mode(model, Mode(weights, frozen), Inputs((x,), {}))


def bytes_per_draw(model: NetModel, x: Any) -> int:
    return sum(v.nbytes for v in prediction.layout_of(model, model._read(x, None).inputs).values())
