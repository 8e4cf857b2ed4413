"""Where the modes come from: the net's own weights if they are trained, and otherwise training."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pp_bounded._arguments import whole
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.likelihoods import initial_noise
from pp_bounded.models._net.mode import NOISE_SITE, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._serving.prediction import BATCH_SIZE, layout_of, predict_mode

from .training import Descent, Training

_MOST_ROWS, _MOST_VALUES = 4096, 2**22
_TRIAL_ROWS, _TRIAL_STEPS, _TRIAL_RATE = 512, 100, 0.01
_LEAST_SKILL = 0.01
# Gentle enough to keep what pretrained layers know.
_PRETRAINED_RATE = 1e-4
_PRETRAINED_DEPTH, _PRETRAINED_WEIGHTS, _PRETRAINED_BULK = 10, 500_000, 1.25


class Modes(NamedTuple):
    """``given`` has each trained mode, or None for one that is to be trained from ``start``."""

    given: list[Mode | None]
    start: Mode | None = None
    learning_rate: float | None = None

    @classmethod
    def of(cls, model: BaseModel[Any], modes: Any) -> "Modes":
        """From the user's number, mode or list of modes."""
        if isinstance(modes, Mode | Mapping) or hasattr(modes, "state_dict"):
            modes = [modes]
        if not isinstance(modes, list | tuple):
            return cls([None] * whole("modes (unless it gives trained weights)", modes))
        if not modes:
            raise ValueError("modes is an empty list. Give a Mode, or the number of nets to train.")
        return cls([model._checked_mode(mode, "A mode") for mode in modes])

    @classmethod
    def by_default(
        cls, model: BaseModel[Any], data: Data, count: int, descent: type[Descent], seed: Any
    ) -> "Modes":
        """The net's own weights, unless they have not learned the data."""
        learned = [n for n in model._network.sites if _shows_training(model, model._values[n])]
        if _is_trained(model, data, descent, seed, shows_training=bool(learned)):
            return cls([model.mode])
        chance = "The net fits the data no better than an untrained one, so"
        if not learned:
            warnings.warn(
                f"{chance} it is trained first, from fresh weights. Ask for that with "
                f"modes={count}, or keep its weights with modes=model.mode.",
                stacklevel=4,
            )
            return cls([None] * count)
        warnings.warn(
            f"{chance} it is trained first. Some layers, such as {learned[0]!r}, look pretrained, "
            "so training goes on from the present weights. If the net is trained already, check "
            "that the inputs are scaled and the classes numbered as they were then.",
            stacklevel=4,
        )
        return cls(
            [None], model.mode, _PRETRAINED_RATE if set(learned) & {*model.weights} else None
        )

    def check_epochs(self, epochs: float | None) -> None:
        if epochs is not None and self.given[0] is not None:
            raise ValueError(
                "epochs is for training, but the net or the modes have trained weights already. "
                "Drop it, or give modes as the number of nets to train afresh."
            )


class _Fit(NamedTuple):
    """A mode's predictions on some rows, laid out (target, label, class) or (target, output).

    ``y`` has the same layout, with a share for each class, and ``weights`` lacks the classes.
    """

    predicted: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, model: BaseModel[Any], mode: Mode, data: Data, rows: np.ndarray) -> "_Fit | None":
        """None if the likelihood has no mean, or the mode no finite prediction."""
        try:
            size = max(value[0].size for value in layout_of(model, data.inputs).values())
        except ValueError:
            return None
        rows = rows[: max(2, _MOST_VALUES // size)]
        # Whole batches only, because a short one would be compiled anew.
        count, size = max(1, len(rows) // BATCH_SIZE), min(len(rows), BATCH_SIZE)
        batches = map(model._library.array, rows[: count * size].reshape(count, size))
        try:
            parts = [cls._of_batch(model, mode, data.take(batch)) for batch in batches]
        except FloatingPointError:
            return None
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def _of_batch(cls, model: BaseModel[Any], mode: Mode, batch: Data) -> "_Fit":
        found, y = predict_mode(model, mode, batch.inputs), model._library.numpy(batch.y)
        weights = np.ones(len(y)) if batch.weights is None else model._library.numpy(batch.weights)
        if "mu" in found:
            weights = np.broadcast_to(weights.T, y.T.shape).T
            return cls(
                *(part.reshape(len(y), -1).astype(float) for part in (found["mu"], y, weights))
            )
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

    def rebalanced(self) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities under the best factor for each class, and those factors."""
        shares, factors, probs = self.mean(self.y), np.ones(self.y.shape[1:]), self.predicted
        for _ in range(max(5, min(200, 2**25 // probs.size))):
            factors *= (shares + 1e-9) / (self.mean(probs) + 1e-9)
            factors /= factors.max(axis=-1, keepdims=True)
            probs = np.maximum(self.predicted, 1e-30) * factors
            probs /= probs.sum(axis=-1, keepdims=True)
        return probs, factors

    def skill(self) -> float:
        """The share of the best constant prediction's loss that the net removes.

        A classifier is rebalanced first, because it may have been trained with class weights.
        """
        own = self.loss(self.predicted if self.y.ndim == 2 else self.rebalanced()[0])
        return 1 - own / max(self.loss(self.mean(self.y)), 1e-30)


def some_rows(data: Data, most: int = _MOST_ROWS) -> np.ndarray:
    return np.random.default_rng(0).permutation(data.size)[:most]


def _shows_training(model: BaseModel[Any], weights: Any) -> bool:
    """Initialisers draw entries independently, which bounds a matrix's largest singular value.

    The bound is sd × (√rows + √columns), by Marchenko and Pastur's law. Training breaks it.
    """
    if weights.ndim < 2:
        return False
    values = model._library.numpy(weights)
    matrix = (
        values.reshape(len(values), -1)
        if len(values) >= 16
        else values.reshape(-1, values.shape[-1])
    )
    matrix = matrix[:256, :256] - matrix[:256, :256].mean()
    bound = matrix.std() * sum(map(math.sqrt, matrix.shape))
    return min(matrix.shape) >= 16 and np.linalg.norm(matrix, 2) > 1.3 * bound


def knows_more_than(model: BaseModel[Any], mode: Mode, data: Data) -> bool:
    """Whether the sampled layers have learned far more than these data could teach them again.

    It is taken to be so for a deep net with far more weights than rows, most of them in matrices
    whose singular values are spread in their bulk too, and not only at the top, more widely than a
    random matrix's. A pretrained ResNet18's are 1.6 times as wide, and MiniLM's 2.2 times.
    """
    depth = sum(len(site.shape) > 1 for site in model._network.sites.values())
    if depth < _PRETRAINED_DEPTH or model._num_weights < max(_PRETRAINED_WEIGHTS, 20 * data.size):
        return False
    spread = 0
    for name in model._moments:
        values = mode.weights[name]
        if values.ndim > 1 and len(matrix := _as_matrix(model._library.numpy(values))) >= 16:
            random = np.random.default_rng(0).standard_normal(matrix.shape, np.float32)
            spread += math.prod(values.shape) * (_bulk(matrix) > _PRETRAINED_BULK * _bulk(random))
    return spread > model._num_weights / 2


def _as_matrix(values: np.ndarray) -> np.ndarray:
    """At most 256 rows, and a few times as many columns, whichever way the kernel is laid out."""
    first = values.reshape(len(values), -1)
    matrix = first if len(values) >= 16 else values.reshape(-1, values.shape[-1])
    return (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[:256, :2048]


def _bulk(matrix: np.ndarray) -> float:
    """The ratio of two squared singular values, a quarter and three quarters of the way down."""
    low, high = np.quantile(np.linalg.eigvalsh(matrix @ matrix.T), [0.25, 0.75])
    return float(high / max(low, 1e-30))


def _is_trained(
    model: BaseModel[Any], data: Data, descent: type[Descent], seed: Any, *, shows_training: bool
) -> bool:
    """Fresh weights often have some skill by luck, so only a clear case goes by skill alone."""
    rows = some_rows(data)
    if (fit := _Fit.of(model, model.mode, data, rows)) is None:
        return shows_training
    if (skill := fit.skill()) < _LEAST_SKILL:
        return False
    if shows_training or skill > 0.8:
        return True
    biases = [model._values[name] for name in model._network.sites if name.endswith("bias")]
    if biases and not any(model._library.numpy(bias).any() for bias in biases):
        return False
    if skill > 0.5 or data.size < 4:
        return True
    # A trained net is one whose skill a short training does not double, on other rows.
    seen, others = np.array_split(rows[: 2 * _TRIAL_ROWS], 2)
    batch_size = min(64, len(seen))
    trial = Training(
        epochs=_TRIAL_STEPS * batch_size / len(seen), batch_size=batch_size,
        learning_rate=_TRIAL_RATE, progress_bar=False,
    )  # fmt: skip
    with suppress(FloatingPointError):
        mode = trial.run(descent, model, data.take(model._library.array(seen)), seed, model.mode)
        before, after = (_Fit.of(model, one, data, others) for one in (model.mode, mode))
        return not (before and after and after.skill() > 2 * max(before.skill(), skill))
    return True


def with_fitted_noise(model: BaseModel[Any], mode: Mode, data: Data) -> Mode:
    """A checkpoint has no noise of its own. Left at its prior's, the wall would hold it there."""
    if not model._learns_noise:
        return mode
    library, sigma = model._library, mode.weights[NOISE_SITE]
    if not np.allclose(
        library.numpy(sigma), initial_noise(library, model.sigma), rtol=1e-6, atol=0
    ):
        return mode
    fit = _Fit.of(model, mode, data, some_rows(data))
    if fit is None or fit.y.ndim > 2:
        return mode
    squares = fit.mean((fit.y - fit.predicted) ** 2)
    squares = (
        squares
        if squares.size == math.prod(sigma.shape)
        else squares.mean().repeat(math.prod(sigma.shape))
    )
    fitted = model._cast(np.sqrt(squares).reshape(sigma.shape), sigma)
    free = library.numpy(library.biject_to(model.sigma.support).inv(fitted))
    possible = np.isfinite(free).all() and model.sigma.support.check(fitted).all()
    return Mode(mode.weights | {NOISE_SITE: fitted}, mode.frozen) if possible else mode


def warn_of_another_loss(model: BaseModel[Any], mode: Mode, data: Data) -> None:
    """At a minimum of our loss, no factor on a class's probability could lower it much."""
    fit = _Fit.of(model, mode, data, some_rows(data)) if model._likelihood.classifies else None
    if fit is None:
        return
    probs, factors = fit.rebalanced()
    loss, least = fit.loss(fit.predicted), fit.loss(probs)
    effective_rows = fit.weights.sum() ** 2 / (fit.weights**2).sum() / fit.y.shape[1]
    # The likelihood-ratio test for those factors.
    p_value = special.chdtrc(factors.size - len(factors), 2 * effective_rows * max(loss - least, 0))
    seen = fit.mean(fit.y) > 0
    weights = np.where(seen, 1 / np.maximum(factors, 1e-9), np.nan)
    weights /= np.nanmin(weights, axis=-1, keepdims=True)
    clear = p_value < 1e-4 and least < 0.9 * loss and np.nanmax(weights) > 2
    if clear and fit.skill() > 0.1:
        shown = np.array2string(weights.squeeze(), precision=1, separator=", ", threshold=20)
        warnings.warn(
            "The net seems to have been trained on another loss: it favours some classes as if "
            f"their weights were {shown} times those given here. Sampling would undo that, and "
            "rare classes would lose recall. Give as_model the class_weight, or sample_net the "
            "sample_weight or loader, that training used.",
            stacklevel=4,
        )
