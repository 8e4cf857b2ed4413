"""Prediction with a JAX net: each draw's, or the mixture's as one compiled function."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from pp_bounded._io.inference_data import InferenceData
from pp_bounded.evaluation._conformal import Conformal
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._serving import novelty, prediction
from pp_bounded.models._serving.detector import Detector
from pp_bounded.models._serving.prediction import BATCH_SIZE
from pp_bounded.models._serving.predictor import Interval, Mixture, Prediction

from . import layer_inputs  # noqa: F401  (It registers how to find a JAX net's layers.)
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
        After :func:`fit_novelty` it also has ``novelty``, which ``evaluation.novelty`` reads.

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


def fit_novelty(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Mode],
    x: Any,
    *,
    held_out: Any = None,
    batch_size: int = BATCH_SIZE,
    progress_bar: bool = True,
) -> InferenceData:
    """Learn what each layer of the net ordinarily meets, so as to notice strange inputs.

    It needs no targets and no strange examples. :func:`predict` and :func:`as_predictor` then also
    score each input's novelty, and :func:`save` keeps what they need.

    Args:
        model: From :func:`as_model`.
        draws: As for :func:`predict`. The last draw of each mode is watched.
        x: The training inputs. About 5,000 rows of them are used.
        held_out: Ordinary inputs that the net was not trained on, which set the score's scale.
            Without them, a part of ``x`` does. New inputs then score somewhat higher than the
            scale says, since a net is surer of its training data.
        batch_size: How many inputs pass through the net at once.
        progress_bar: Whether to show one.

    Returns:
        New inference data: the given groups, and ``novelty_detector``.

    Example:
        >>> from pp_bounded import evaluation as ev
        >>> from pp_bounded.models import MLP
        >>> model = as_model(MLP([4, 8, 3], key=jax.random.key(0)))
        >>> x = np.random.default_rng(0).normal(size=(300, 4))
        >>> idata = fit_novelty(model, model.mode, x[:200], held_out=x[200:], progress_bar=False)
        >>> predictions = predict(model, idata, np.array([x[0], 50 * x[0]]), progress_bar=False)
        >>> (ev.novelty(predictions) > 5).values.tolist()
        [False, True]
    """
    NetModel._require(model)
    return novelty.fit_novelty(model, draws, x, held_out, batch_size, progress_bar)


def as_predictor(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Mode],
    *,
    threshold: Threshold | None = None,
    score: str | None = None,
    conformal: Conformal | None = None,
) -> "Predictor":
    """The mixture as one compiled function, which works under ``jax.jit``, ``vmap`` and ``grad``.

    It takes a batch of inputs and returns a ``Prediction``: the ``mean`` class probabilities or
    regression; the ``total`` entropy or variance with its ``aleatoric`` and ``epistemic`` parts;
    and which inputs are ``flagged``, or None without a threshold. After :func:`fit_novelty`, its
    method ``novelty`` takes the same batch and gives each input's score.

    Args:
        model: From :func:`as_model`.
        draws: As for :func:`predict`.
        threshold: From ``evaluation.ood_threshold``.
        score: For a threshold that was set on plain numbers, which of the three parts they were,
            or ``"novelty"``.
        conformal: From ``evaluation.conformal``, for the method ``label_sets`` or ``intervals``.
    """
    NetModel._require(model)
    return Predictor.of(Mixture.given(model, draws, threshold, score, conformal))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """It is a pytree. Passed to a jitted function as an argument, its draws are not compiled in."""

    _arrays: tuple[Arrays, Arrays, jax.Array, Detector | None]
    _model: Any = field(metadata={"static": True})
    threshold: Threshold | None = field(metadata={"static": True})
    score: str | None = field(metadata={"static": True})
    conformal: Conformal | None = field(metadata={"static": True})

    @classmethod
    def of(cls, mixture: Mixture) -> "Predictor":
        arrays = mixture.weights, mixture.frozen, mixture.shares, mixture.detector
        return cls(arrays, mixture.model, mixture.threshold, mixture.score, mixture.conformal)

    @property
    def _mixture(self) -> Mixture:
        return Mixture(self._model, *self._arrays, self.threshold, self.score, self.conformal)

    def __call__(self, *args: Any, **kwargs: Any) -> Prediction:
        return self._model._jit(_predict)(self, self._mixture.inputs(args, kwargs))

    def label_sets(self, *args: Any, **kwargs: Any) -> Any:
        """Whether each class is in each input's conformal set."""
        return self._mixture.label_sets(self(*args, **kwargs))

    def intervals(self, *args: Any, **kwargs: Any) -> Interval:
        """Each input's conformal interval."""
        return self._mixture.intervals(self(*args, **kwargs))

    def novelty(self, *args: Any, **kwargs: Any) -> jax.Array:
        """How strange each input is, as ``evaluation.novelty`` gives it."""
        return self._model._jit(_novelty)(self, self._mixture.inputs(args, kwargs))

    def __repr__(self) -> str:
        return repr(self._mixture)


def _predict(model: NetModel, predictor: Predictor, inputs: Inputs) -> Prediction:
    return predictor._mixture.predict(inputs, _outputs(predictor._mixture, inputs))


def _novelty(model: NetModel, predictor: Predictor, inputs: Inputs) -> jax.Array:
    return predictor._mixture.novelty(inputs, _outputs(predictor._mixture, inputs))


def _outputs(mixture: Mixture, inputs: Inputs) -> Arrays:
    sets = mixture.weights, mixture.frozen
    return jax.lax.map(lambda pair: mixture.model._summaries(pair[0], pair[1], inputs), sets)


def predict_draw(model: NetModel, weights: Arrays, frozen: Arrays, x: Any) -> dict[str, np.ndarray]:
    """One draw's ``probs``, or ``mu`` and ``sigma``, at an array that the caller has checked."""
    return prediction.predict_mode(model, Mode(weights, frozen), Inputs((x,), {}))


def bytes_per_draw(model: NetModel, x: Any) -> int:
    return sum(v.nbytes for v in prediction.layout_of(model, model._read(x, None).inputs).values())
