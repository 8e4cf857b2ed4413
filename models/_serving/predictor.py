"""A mixture of nets as one function of new inputs. Each back end wraps it in its own kind."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._arguments import one_of
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._conformal import Conformal
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.evaluation._ood import SCORES, Threshold
from pp_bounded.models._net.data import Inputs, inputs_of, is_array
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.model import BaseModel, check_finite

from .detector import GROUP, Detector
from .draws import Groups, NetDraws

_NO_DETECTOR = (
    "These draws cannot score novelty. Give what fit_novelty(model, idata, x_train) returns."
)


class Prediction(NamedTuple):
    """The mixture's prediction, with a row for each input.

    Attributes:
        mean: The class probabilities, or a regression's mean.
        total: The predictive entropy in nats, or a regression's variance.
        aleatoric: The part of it that each draw has by itself.
        epistemic: The part that comes from the draws' disagreement.
        flagged: Whether the input's score is above the threshold, or is NaN. None if there is no
            threshold.
    """

    mean: Any
    total: Any
    aleatoric: Any
    epistemic: Any
    flagged: Any


class Interval(NamedTuple):
    """The ends of each input's conformal interval."""

    lower: Any
    upper: Any


def mixed(xp: Any, shares: Any, outputs: Arrays) -> Prediction:
    """From each draw's ``probs``, or ``mu`` and ``sigma``, with the axes of ``shares`` first."""

    def average(values: Any) -> Any:
        spread = xp.reshape(shares, (*shares.shape, *[1] * (values.ndim - 2)))
        return xp.sum(spread * values, axis=(0, 1))

    def entropy(probs: Any) -> Any:
        return -xp.sum(probs * xp.log(xp.where(probs > 0, probs, xp.ones_like(probs))), axis=-1)

    if "probs" in outputs:
        mean = average(outputs["probs"])
        # In float32 the shares sum to just over one, and a sure input's entropy is negative.
        mean = mean / xp.sum(mean, axis=-1, keepdims=True)
        total = entropy(mean)
        aleatoric = xp.minimum(average(entropy(outputs["probs"])), total)
        epistemic = total - aleatoric
    else:
        mean, aleatoric = average(outputs["mu"]), average(outputs["sigma"] ** 2)
        epistemic = average((outputs["mu"] - mean) ** 2)
        total = aleatoric + epistemic
    return Prediction(mean, total, aleatoric, epistemic, None)


class Mixture(NamedTuple):
    """A predictor's contents. The draws come in sets that have the same frozen arrays.

    ``weights`` and ``shares`` have the leading axes (set, draw), and ``frozen`` has (set,).
    """

    model: BaseModel[Any]
    weights: Arrays
    frozen: Arrays
    shares: Any
    detector: Detector | None
    threshold: Threshold | None
    score: str | None
    conformal: Conformal | None = None

    @classmethod
    def given(
        cls, model: BaseModel[Any], draws: Any, threshold: Any, score: str | None, conformal: Any
    ) -> "Mixture":
        """From the arguments of ``as_predictor``."""
        rule, score = checked_conformal(conformal), scored_threshold(threshold, score)
        return cls.of(NetDraws.of(model, draws), threshold, score)._replace(conformal=rule)

    @classmethod
    def of(cls, draws: NetDraws, threshold: Threshold | None, score: str | None) -> "Mixture":
        """A copy of the draws, in the back end's arrays."""
        check_can_score(draws.groups, score)
        model, sets, library = draws.model, draws.sharing_frozen(), draws.model._library
        like = next(iter(model.weights.values()))
        size = sum(map(len, sets)) * sum(value.nbytes for value in model.weights.values())
        size += len(sets) * sum(value.nbytes for value in model.frozen.values())
        remedy = "Give fewer draws, as in idata.isel(draw=slice(None, None, 10))."
        # The host joins them, and the device then takes them over.
        check_fits(2 * size, "A copy of the draws", remedy)
        check_fits(size, "A copy of the draws", remedy, device=like.device)

        def joined(parts: Sequence[Arrays]) -> Arrays:
            arrays = {n: np.stack([library.numpy(part[n]) for part in parts]) for n in parts[0]}
            check_finite(library, arrays, model._network.sites, "A draw")
            return model._like_own(arrays)

        weights = joined([draws.weights_at(indices) for indices in sets])
        frozen = joined([draws.frozen_at(indices[0]) for indices in sets])
        shares = model._cast(draw_weights(draws.posterior).reshape(len(sets), -1), like)
        return cls(
            model, weights, frozen, shares, Detector.read(model, draws.groups), threshold, score
        )

    def inputs(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs:
        """From a call's arguments: one batch in any form, or the net's own."""
        library, signature = self.model._library, self.model._network.signature
        if bool(args) != bool(kwargs):
            return inputs_of(library, signature, args[0] if len(args) == 1 else args or kwargs)[0]
        inputs = Inputs(args, dict(kwargs))
        if not (inputs.arrays and all(map(is_array, inputs.arrays))):
            raise TypeError("A predictor takes the net's inputs as arrays, with a row for each.")
        return inputs.map(library.array)

    def predict(self, inputs: Inputs, outputs: Arrays) -> Prediction:
        """Given each draw's ``probs``, or ``mu`` and ``sigma``, laid out (set, draw, input, …)."""
        xp = self.model._library.xp
        prediction = mixed(xp, self.shares, outputs)
        if self.threshold is None:
            return prediction
        if self.score == "novelty":
            scores = self.novelty(inputs, outputs)
        else:
            scores = getattr(prediction, str(self.score))
        self.threshold._check_outputs(math.prod(scores.shape[1:]))
        scores = xp.sum(xp.reshape(scores, (len(scores), -1)), axis=1)
        return prediction._replace(flagged=~(scores <= self.threshold.value))

    def novelty(self, inputs: Inputs, outputs: Arrays) -> Any:
        if self.detector is None:
            raise ValueError(_NO_DETECTOR)
        mean, total, *_ = mixed(self.model._library.xp, self.shares, outputs)
        frozen = {name: values[0] for name, values in self.frozen.items()}
        return self.detector.score(self.model, frozen, inputs, mean, total)["novelty"]

    def label_sets(self, prediction: Prediction) -> Any:
        return self._rule("classification", prediction)._holds(prediction.mean)

    def intervals(self, prediction: Prediction) -> Interval:
        sd = self.model._library.xp.sqrt(prediction.total)
        return Interval(*self._rule("regression", prediction)._ends(prediction.mean, sd))

    def _rule(self, task: str, prediction: Prediction) -> Conformal:
        if self.conformal is None:
            raise ValueError(
                "The predictor has no conformal rule. Give as_predictor or save one as conformal=, "
                "from evaluation.conformal."
            )
        classifies = prediction.mean.ndim > prediction.total.ndim
        self.conformal._check_task("classification" if classifies else "regression")
        self.conformal._check_task(task)
        return self.conformal

    def __repr__(self) -> str:
        return f"Predictor({math.prod(self.shares.shape):,} draws, threshold={self.threshold})"


def check_can_score(groups: Groups, score: str | None) -> None:
    if score == "novelty" and GROUP not in groups:
        raise ValueError(f"The threshold is one of novelty. {_NO_DETECTOR}")


def checked_conformal(rule: Any) -> Conformal | None:
    if not isinstance(rule, Conformal | None):
        raise TypeError(
            f"conformal must come from evaluation.conformal, not be {type(rule).__name__}."
        )
    return rule


def scored_threshold(threshold: Any, score: str | None) -> str | None:
    """The score to which a threshold applies: its own, or else the one that the user names."""
    if score is not None:
        one_of("score", score, SCORES)
    if threshold is None:
        if score not in (None, "total"):
            raise ValueError("score says what a threshold applies to. Give threshold too.")
        return None
    if not isinstance(threshold, Threshold):
        raise TypeError(
            f"threshold must come from evaluation.ood_threshold, not be {type(threshold).__name__}."
        )
    if score is None and threshold.score is None:
        raise ValueError(
            "The threshold was set on plain numbers, so it does not know its score. Set it on "
            "predictions or on a part of their entropy, as in ood_threshold(entropy(idata).total),"
            f" or say with score= which of {SCORES} the numbers were."
        )
    if score is not None and threshold.score not in (None, score):
        raise ValueError(
            f"The threshold was set on the {threshold.score} score, not the {score}. Drop score."
        )
    return score or threshold.score
