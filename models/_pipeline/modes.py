"""Where the modes come from: the net's own weights, others that are given, or training."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pp_bounded._arguments import whole
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.likelihoods import summarize
from pp_bounded.models._net.mode import NOISE_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from .calibration import Scorer
from .selection import best
from .training import LEARNING_RATE, Training, some_rows

_MOST_ROWS, _MOST_VALUES = 2048, 2**22
_TRIAL_STEPS = 50
_LEAST_NOISE_SHARE = 1 / 3
# Of the targets' sd. Small nets that fitted closer were twice and 20 times as far off on new rows.
_SUSPECT_FIT, _BY_HEART = 0.1, 0.02


class Modes(NamedTuple):
    """``given`` has each trained mode, or None for one that is to be trained from ``start``."""

    given: list[Mode | None]
    start: Mode | None = None

    @classmethod
    def of(cls, model: BaseModel[Any], data: Data, modes: Any, epochs: float | None) -> "Modes":
        """From the user's number, mode or list of modes. None is the net's own weights."""
        if modes is None and not _beats_a_constant(model, data):
            warnings.warn(
                "The net fits the data no better than a constant, so training goes on from its "
                "weights first. If it is trained already, check that the inputs are scaled and the "
                "classes numbered as they were then. To train fresh nets, give modes=5.",
                stacklevel=3,
            )
            return cls([None], model.mode)
        if modes is None or isinstance(modes, Mode | Mapping) or hasattr(modes, "state_dict"):
            modes = [model.mode if modes is None else modes]
        if not isinstance(modes, list | tuple):
            return cls([None] * whole("modes (unless it gives trained weights)", modes))
        if not modes:
            raise ValueError("modes is an empty list. Give a Mode, or the number of nets to train.")
        if epochs is not None:
            raise ValueError(
                "epochs is for training, but the net or the modes have trained weights already. "
                "Drop it, or give modes as the number of nets to train afresh."
            )
        return cls([model._checked_mode(mode, "A mode") for mode in modes])

    @property
    def are_fresh(self) -> bool:
        """Whether they can know nothing but what the data at hand teach."""
        return self.given[0] is None and self.start is None

    def trained(
        self, model: BaseModel[Any], data: Data, training: Training, generator: np.random.Generator
    ) -> Mode:
        """One more mode. A start may be pretrained, so a short trial finds a rate that suits it."""
        if self.start is not None and training.optimizer is None:
            watched = Scorer.of(model, None, data.part(some_rows(data, 512)))
            epochs = _TRIAL_STEPS * model._batch_size(data) / data.size
            rates, losses = [LEARNING_RATE / 10**power for power in (2, 1, 0)], []
            for rate in rates:
                trial = replace(training, epochs=epochs, learning_rate=rate, progress_bar=False)
                losses.append(-watched.plain(trial.run(model, data, generator, self.start)))
            training = replace(training, learning_rate=rates[best(losses)])
        return training.run(model, data, generator, self.start)


class _Fit(NamedTuple):
    """A mode's predictions on some rows, laid out (target, label, class) or (target, output).

    ``y`` has the same layout, with a share for each class, and ``weights`` lacks the classes.
    """

    predicted: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, model: BaseModel[Any], mode: Mode, data: Data) -> "_Fit | None":
        """None if the likelihood has no mean."""
        try:
            first = model._dry_run(lambda: _with_targets(model, mode, data.take(slice(2))))
        except ValueError:
            return None
        most = 2 * _MOST_VALUES // max(math.prod(value.shape) for value in first.values())
        rows = data.part(some_rows(data, min(_MOST_ROWS, max(2, most))))
        found = Scorer.of(model, None, rows).by_batch(_with_targets, mode)
        y = found["y"]
        weights = found.get("weights", np.ones(len(y)))
        if "mu" in found:
            parts = found["mu"], y, np.broadcast_to(weights.T, y.T.shape).T
            return cls(*(part.reshape(len(y), -1).astype(float) for part in parts))
        probs = found["probs"].astype(float)
        if y.shape != probs.shape:
            # One-hot for a class number, (1 − y, y) for a share of yes, and zeros if it is ignored.
            y = np.maximum(1 - abs(y[..., None] - np.arange(probs.shape[-1])), 0)
        weights = np.broadcast_to(weights.T, y.shape[-2::-1]).T
        labels = y.shape[1] if model.likelihood == "bernoulli" and y.ndim == 3 else 1
        shape = (-1, labels, y.shape[-1])
        return cls(probs.reshape(shape), y.reshape(shape), weights.reshape(shape[:2]))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Over the targets."""
        weights = self.weights.reshape(self.weights.shape + (1,) * (values.ndim - 2))
        return (weights * values).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-30)

    def loss(self, predicted: np.ndarray) -> float:
        if self.y.ndim == 2:
            return float(self.mean((self.y - predicted) ** 2).sum())
        return float(-self.mean(special.xlogy(self.y, np.maximum(predicted, 1e-30))).sum())

    def rebalanced(self) -> np.ndarray:
        """The probabilities under the best factor for each class."""
        shares, probs = self.mean(self.y), np.maximum(self.predicted, 1e-30)
        for _ in range(20):
            probs = probs * (shares + 1e-9) / (self.mean(probs) + 1e-9)
            probs /= probs.sum(axis=-1, keepdims=True)
        return probs


def _with_targets(model: BaseModel[Any], mode: Mode, batch: Data) -> Arrays:
    found = summarize(model._library, model._targets(*mode, batch.inputs)) | {"y": batch.y}
    return found if batch.weights is None else found | {"weights": batch.weights}


def _beats_a_constant(model: BaseModel[Any], data: Data) -> bool:
    """A classifier may have been trained with class weights, so it may also win rebalanced.

    Fresh weights then do a little better than a constant by luck, so that takes a wider margin.
    """
    if (fit := _Fit.of(model, model.mode, data)) is None:
        return True
    constant = fit.loss(fit.mean(fit.y))
    return fit.loss(fit.predicted) < 0.99 * constant or (
        fit.y.ndim > 2 and fit.loss(fit.rebalanced()) < 0.8 * constant
    )


def with_noise(model: BaseModel[Any], mode: Mode, data: Data) -> Mode:
    """A mode that has none gets that of its residuals."""
    return with_fitted_noise(model, mode, data) if model._lacks_noise(mode) else mode


def check_not_by_heart(model: BaseModel[Any], mode: Mode, data: Data, *, keeps_noise: bool) -> None:
    """A net with a weight for each target can fit their noise too, and then shows too little.

    The cycles keep that noise, whereas a Markov chain only starts from it.
    """
    if model.likelihood != "gaussian" or not model._learns_noise:
        return
    sigma, y = map(model._library.numpy, (mode.weights[NOISE_SITE], data.y))
    weights = sum(math.prod(site.shape) for site in model._network.sites.values())
    if weights < y.size or not (sigma < _SUSPECT_FIT * y.std(axis=0)).any():
        return
    text = (
        f"The net may have learned its {data.size:,} rows by heart: its {weights:,} weights fit "
        f"them to within {sigma.min():.2g}, so its intervals would be too narrow on new rows. Give "
        "held_out under the default preset, or give as_model the noise's sd as sigma."
    )
    if keeps_noise and (sigma < _BY_HEART * y.std(axis=0)).any():
        raise ValueError(text)
    warnings.warn(text, stacklevel=2)


def with_fitted_noise(
    model: BaseModel[Any], mode: Mode, data: Data, *, held_out: bool = False
) -> Mode:
    """With learned noise at the size of the residuals, if its prior allows that.

    A net may fit its training rows all but exactly, and each target to its own degree. So rows
    that are ``held_out`` give the noise its proportions, and a least size. Above that it keeps its
    own, since draws that fit closely account for the rest by disagreeing.
    """
    fit = _Fit.of(model, mode, data) if model._learns_noise else None
    if fit is None or fit.y.ndim > 2:
        return mode
    library, sigma = model._library, mode.weights[NOISE_SITE]
    squares = fit.mean((fit.y - fit.predicted) ** 2)
    if squares.size != math.prod(sigma.shape):
        squares = squares.mean().repeat(math.prod(sigma.shape))
    sds = np.sqrt(squares).reshape(sigma.shape)
    if held_out and sds.all():
        sds = sds * max(np.exp(np.log(library.numpy(sigma) / sds).mean()), _LEAST_NOISE_SHARE)
    fitted = model._cast(sds, sigma)
    free = library.numpy(library.biject_to(model.sigma.support).inv(fitted))
    possible = np.isfinite(free).all() and model.sigma.support.check(fitted).all()
    return Mode(mode.weights | {NOISE_SITE: fitted}, mode.frozen) if possible else mode
