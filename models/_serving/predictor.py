"""A mixture of nets as one function of new inputs. Each back end wraps it in its own kind."""

import importlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded._arguments import one_of
from pp_bounded._io.inference_data import Groups, InferenceData
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._conformal import Conformal
from pp_bounded.evaluation._ood import SCORES, Threshold
from pp_bounded.models._net.data import Inputs, inputs_of, is_array, windows
from pp_bounded.models._net.mode import Arrays, Mode, check_finite
from pp_bounded.models._net.model import BaseModel

from .detector import GROUP, Detector, Layers, Watcher
from .draws import NO_NOISE, NOISE_UNKNOWN, Index, NetDraws

_NO_DETECTOR = (
    "These draws cannot score novelty. Give what fit_novelty(model, idata, x_train) returns."
)
_NEED_NOISE = ("total", "aleatoric")


@dataclass(frozen=True)
class Prediction:
    """The mixture's prediction, with a row for each input. It unpacks as its first five fields.

    A field is None if the predictor lacks the noise, threshold, novelty or rule that it needs.

    Attributes:
        mean: The class probabilities, or a regression's mean.
        total: The predictive entropy in nats, or a regression's variance.
        aleatoric: The part of it that each draw has by itself.
        epistemic: The part that comes from the draws' disagreement.
        flagged: Whether the input's score is above the threshold, or is NaN.
        novelty: How strange the input is, as ``evaluation.novelty`` gives it.
        label_sets: Whether each class is in the input's conformal set.
        lower: The lower end of a regression's conformal interval.
        upper: Its upper end.
    """

    mean: Any
    total: Any
    aleatoric: Any
    epistemic: Any
    flagged: Any = None
    novelty: Any = None
    label_sets: Any = None
    lower: Any = None
    upper: Any = None

    @classmethod
    def _of(cls, fields: Arrays) -> "Prediction":
        return cls(**dict.fromkeys(_NEED_NOISE) | fields)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.mean, self.total, self.aleatoric, self.epistemic, self.flagged))


class Interval(NamedTuple):
    """The ends of each input's conformal interval."""

    lower: Any
    upper: Any


class Block(NamedTuple):
    """Stacked ``draws`` with some ``frozen`` arrays of their own. The last may have a watcher."""

    draws: Arrays
    frozen: Arrays
    watcher: Watcher | None


def blocks_of(
    draws: NetDraws, watchers: Sequence[Watcher], size: int
) -> Iterator[tuple[list[Index], Block]]:
    """Blocks of at most ``size`` draws, each with their indices, and read when it is asked for.

    A watcher shares the pass of the draw that it watches. If that has been dropped since, the
    watcher's block has no indices.
    """
    model, (chains, length), waiting = draws.model, draws.shape, list(watchers)
    own = [name for name, dim in draws.differing.items() if dim == "draw" or length == 1]
    of_chain = [name for name in draws.differing if name not in own]
    indices: list[Index] = []
    for chain in range(chains):
        indices += [(chain, draw) for draw in range(length)]
        last = draws.weights_at(indices[-1:], list(draws.differing)) if waiting else {}
        found = [at for at, one in enumerate(waiting) if _are_equal(one.net, last)]
        if not (found or of_chain or chain == chains - 1):
            continue
        watcher = waiting.pop(found[0])._replace(net={}) if found else None
        frozen = model._like_own(draws.frozen_at(indices[0], of_chain))
        for part, _ in windows(len(indices), size, overlap=model._library.fixed_shapes):
            stacked = model._like_own(draws.weights_at(indices[part], own))
            yield (
                indices[part],
                Block(stacked, frozen, watcher if part.stop == len(indices) else None),
            )
        indices = []
    for watcher in waiting:
        stacked = model._like_own({name: value[None] for name, value in watcher.net.items()})
        yield [], Block(stacked, {}, watcher._replace(net={}))


def _are_equal(net: Arrays, stacked: Arrays) -> bool:
    return net.keys() == stacked.keys() and all(np.array_equal(net[n], stacked[n][0]) for n in net)


def shared_frozen(draws: NetDraws) -> Arrays:
    frozen = draws.frozen_at((0, 0))
    return draws.model._like_own({n: v for n, v in frozen.items() if n not in draws.differing})


def run_block(
    model: BaseModel[Any], layers: Layers | None, block: Block, frozen: Arrays, inputs: Inputs
) -> tuple[Arrays, Any]:
    """What each draw predicts, (draw, input, …), and what the block's watcher has seen."""
    arguments = block.draws, frozen | block.frozen, inputs
    if block.watcher is None or layers is None:
        return model._summaries(*arguments)[0], None
    outputs, leverages, directions = block.watcher.features(model, layers, *arguments)
    return outputs, (leverages, block.watcher.to_nearest_class(model._library.xp, directions))


def mixed(xp: Any, shares: Any, outputs: Arrays) -> Arrays:
    """A prediction's first four fields, from each draw's ``probs``, or ``mu`` and ``sigma``."""

    def average(values: Any) -> Any:
        return (shares.reshape(-1, *[1] * (values.ndim - 1)) * values).sum(0)

    def entropy(probs: Any) -> Any:
        return -(probs * xp.log(probs.clip(min=1e-37))).sum(-1)

    if "probs" in outputs:
        mean = average(outputs["probs"])
        # In float32 the shares sum to just over one, and a sure input's entropy is negative.
        mean = mean / mean.sum(-1, keepdims=True)
        total = entropy(mean)
        aleatoric = xp.minimum(average(entropy(outputs["probs"])), total)
        epistemic = total - aleatoric
    else:
        mean, aleatoric = average(outputs["mu"]), average(outputs["sigma"] ** 2)
        epistemic = average((outputs["mu"] - mean) ** 2)
        total = aleatoric + epistemic
    return {"mean": mean, "total": total, "aleatoric": aleatoric, "epistemic": epistemic}


class Rules(NamedTuple):
    """What a predictor decides by, besides the draws."""

    threshold: Threshold | None = None
    score: str | None = None
    conformal: Conformal | None = None
    lacks_noise: bool = False

    @classmethod
    def of(cls, threshold: Any, score: str | None, conformal: Any) -> "Rules":
        """A threshold applies to its own score, or else to the one that the user names."""
        if not isinstance(conformal, Conformal | None):
            raise TypeError(
                f"conformal must come from evaluation.conformal, not be {type(conformal).__name__}."
            )
        if score is not None:
            one_of("score", score, SCORES)
        if threshold is None:
            if score not in (None, "total"):
                raise ValueError("score says what a threshold applies to. Give threshold too.")
            return cls(conformal=conformal)
        if not isinstance(threshold, Threshold):
            raise TypeError(
                "threshold must come from evaluation.ood_threshold, not be "
                f"{type(threshold).__name__}."
            )
        if score is None and threshold.score is None:
            raise ValueError(
                "The threshold was set on plain numbers, so it does not know its score. Set it on "
                "predictions or on a part of their entropy, as in ood_threshold(entropy(idata)"
                f".total), or say with score= which of {SCORES} the numbers were."
            )
        if score is not None and threshold.score not in (None, score):
            raise ValueError(
                f"The threshold was set on the {threshold.score} score, not the {score}. "
                "Drop score."
            )
        return cls(threshold, score or threshold.score, conformal)

    def check(self, groups: Groups) -> None:
        if self.score == "novelty" and GROUP not in groups:
            raise ValueError(f"The threshold is one of novelty. {_NO_DETECTOR}")
        needs_noise = self.conformal is not None or self.score in _NEED_NOISE
        if needs_noise and NOISE_UNKNOWN in groups.get("posterior", xr.Dataset()).attrs:
            raise ValueError(f"The threshold or the conformal rule needs the noise. {NO_NOISE}")


class Contents(NamedTuple):
    """All of a predictor's arrays. ``shares`` are the blocks' draws', and ``limit`` the rule's."""

    blocks: list[Block]
    frozen: Arrays
    tables: Arrays
    shares: Any
    limit: Any


class Predictor:
    """What the back ends' predictors share. Calling one gives a :class:`Prediction`."""

    _model: BaseModel[Any]
    _layers: Layers | None
    _rules: Rules
    _contents: Contents

    @staticmethod
    def of(draws: NetDraws, rules: Rules) -> Any:
        """With the draws in the back end's arrays."""
        rules.check(draws.groups)
        if draws.lacks_noise:
            warnings.warn(NO_NOISE, stacklevel=3)
            rules = rules._replace(lacks_noise=True)
        model, count = draws.model, math.prod(draws.shape)
        size = count * sum(value.nbytes for value in model.weights.values())
        size += sum(model.frozen[name].nbytes for name in draws.differing) * count
        remedy = "Give fewer draws, as in idata.isel(draw=slice(None, None, 10))."
        # The host joins them, and the device then takes them over.
        check_fits(2 * size, "A copy of the draws", remedy)
        check_fits(size, "A copy of the draws", remedy, device=model._like.device)
        layers, watchers, tables = Detector.read(model, draws.groups) or (None, (), {})
        weights, blocks, shares = draws.shares, [], []
        for indices, block in blocks_of(draws, watchers, count):
            check_finite(model._library, block.draws | block.frozen, model._network.sites, "A draw")
            blocks.append(block)
            shares += [weights[index] for index in indices] or [0.0]
        limit = np.array(rules.conformal.limit if rules.conformal else 0.0)
        rest = model._reals({"shares": np.array(shares), "limit": limit})
        contents = Contents(blocks, shared_frozen(draws), tables, **rest)
        return back_end(model._library.name == "Pyro").NetPredictor(model, layers, rules, contents)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def threshold(self) -> Threshold | None:
        """Above it, an input is flagged."""
        return self._rules.threshold

    def novelty(self, *args: Any, **kwargs: Any) -> Any:
        """The prediction's ``novelty`` alone."""
        if self._layers is None:
            raise ValueError(_NO_DETECTOR)
        return self(*args, **kwargs).novelty

    def label_sets(self, *args: Any, **kwargs: Any) -> Any:
        """The prediction's ``label_sets`` alone."""
        self._check_rule("classification")
        return self(*args, **kwargs).label_sets

    def intervals(self, *args: Any, **kwargs: Any) -> Interval:
        """The prediction's ``lower`` and ``upper`` alone."""
        self._check_rule("regression")
        prediction = self(*args, **kwargs)
        return Interval(prediction.lower, prediction.upper)

    def __repr__(self) -> str:
        draws = np.count_nonzero(self._model._library.numpy(self._contents.shares))
        return f"Predictor({draws:,} draws, threshold={self.threshold})"

    def _check_rule(self, task: str) -> None:
        if self._rules.conformal is None:
            raise ValueError(
                "The predictor has no conformal rule. Give as_predictor or save one as conformal=, "
                "from evaluation.conformal."
            )
        self._rules.conformal._check_task(task)

    def _inputs(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs:
        """From a call's arguments: one batch in any form, or the net's own."""
        library, signature = self._model._library, self._model._network.signature
        if bool(args) != bool(kwargs):
            return inputs_of(library, signature, args[0] if len(args) == 1 else args or kwargs)[0]
        inputs = Inputs(args, dict(kwargs))
        if not (inputs.arrays and all(map(is_array, inputs.arrays))):
            raise TypeError("A predictor takes the net's inputs as arrays, with a row for each.")
        return inputs.map(library.array)

    def _fields(self, inputs: Inputs) -> Arrays:
        """Those of the prediction that are not None."""
        model, xp = self._model, self._model._library.xp
        threshold, score, rule, lacks_noise = self._rules
        blocks, frozen, tables, shares, limit = self._contents
        parts = [run_block(model, self._layers, block, frozen, inputs) for block in blocks]
        outputs = {name: xp.concat([part[name] for part, _ in parts]) for name in parts[0][0]}
        fields = mixed(xp, shares, outputs)
        if self._layers is not None:
            detector = Detector(self._layers, tuple(b.watcher for b in blocks if b.watcher), tables)
            seen = [found for _, found in parts if found is not None]
            scores = detector.log_scores(model, inputs, fields["mean"], fields["total"], seen)
            fields["novelty"] = detector.calibrated(xp, *scores)["novelty"]
        if threshold is not None:
            summed = fields[str(score)].reshape(inputs.rows, -1)
            if threshold.num_outputs is not None:
                threshold._check_outputs(summed.shape[1])
            fields["flagged"] = ~(summed.sum(1) <= threshold.value)
        if rule is not None and "probs" in outputs:
            rule._check_task("classification")
            fields["label_sets"] = rule._holds(xp, fields["mean"], limit)
        elif rule is not None:
            rule._check_task("regression")
            fields["lower"], fields["upper"] = rule._ends(fields["mean"], xp.sqrt(fields["total"]))
        return {
            name: one for name, one in fields.items() if not (lacks_noise and name in _NEED_NOISE)
        }


def back_end(is_torch: bool) -> Any:
    """Its module for prediction, imported on use so that neither needs the other."""
    name = "torch._prediction" if is_torch else "_jax.model"
    return importlib.import_module(f"pp_bounded.models.{name}")


def as_predictor(
    model: BaseModel[Any],
    draws: InferenceData | Mode | Sequence[Any],
    *,
    threshold: Threshold | None = None,
    score: str | None = None,
    conformal: Conformal | None = None,
) -> Any:
    """The mixture as one function from the net's own arguments to a ``Prediction``.

    In JAX it is compiled, and works under ``jax.jit``, ``vmap`` and ``grad``. In torch it is a
    module. Its method ``export(*example)`` gives a program that needs nothing of this package.

    Args:
        model: From :func:`as_model`.
        draws: As for :func:`predict`. After :func:`fit_novelty`, predictions have a ``novelty``.
        threshold: From ``evaluation.ood_threshold``, for ``flagged``.
        score: For a threshold that was set on plain numbers, what they were: ``"novelty"``, or the
            ``"total"``, ``"aleatoric"`` or ``"epistemic"`` part of the entropy or variance.
        conformal: From ``evaluation.conformal``, for ``label_sets``, or ``lower`` and ``upper``.
    """
    return Predictor.of(NetDraws.of(model, draws), Rules.of(threshold, score, conformal))
