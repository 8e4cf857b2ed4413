"""A net's host: one mode's chains on the layers that they move, and what is measured of a draw."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pp_bounded._placement.placement import Placement
from pp_bounded._run.driver import Chain
from pp_bounded._run.schedule import Schedule
from pp_bounded._sampler.sampler import Sampler
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._serving.features import above_frozen_layers
from pp_bounded.models._serving.prediction import predict_mode

from .calibration import Fit, Scorer, mixture_nll
from .cycles import Cycles
from .modes import some_rows
from .placing import Placer
from .search import Verdict

# For a Markov chain, which may keep many draws; and for cycles, which are steered by them.
_WATCHED_ROWS = (128, 1024)
_BATCHES_FOR_STATISTICS = 32
# Without held-out data, a cycle fails if it fits a training target this many nats worse than its
# mode does.
_MOST_EXCESS_LOSS = 0.5
# Losses far under this are all alike: the training rows have been learned by heart.
_SLIGHT_LOSS = 0.002


@dataclass(frozen=True)
class ModeHost:
    """A ``Host``, which leaves to ``base`` all that it does not define.

    ``rebound(base, model, data, frozen)`` is ``base`` with another density over the same weights.
    """

    base: Any
    walk: Placer | Cycles
    rebound: Callable[[Any, BaseModel[Any], Data, Arrays], Any]
    validation: Data | None
    inputs: Any
    frozen: Arrays

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base":
            raise AttributeError(name)
        return getattr(self.base, name)

    def for_mode(self, number: int, **keywords: Any) -> "ModeHost":
        frozen = keywords.get("frozen", self.frozen)
        return replace(self, base=self.base.for_mode(number, **keywords), frozen=frozen)

    def position(self, state: Any) -> np.ndarray:
        return self.base.to_numpy(state.position)

    def values(self, state: Any) -> Arrays:
        draws = self.base.constrain(self.position(state)[None])
        return {name: draws[name][0] for name in self.walk.model.weights}

    @property
    def normalizes(self) -> bool:
        return isinstance(self.walk, Cycles) and self.walk.normalizes

    def draw(self, state: Any) -> Mode:
        model, data = self.walk.model, self.walk.data
        mode = Mode(model._like_own(self.values(state)), self.frozen)
        if not (self.normalizes and state.point.offset.any()):
            return mode
        size = min(model.batch_size or data.size, data.size)
        count = min(data.size // size, _BATCHES_FOR_STATISTICS)
        batches = some_rows(data, count * size).reshape(count, size)
        return Mode(mode.weights, model._statistics(mode, data.inputs, batches))

    @contextmanager
    def chain(
        self, sampler: Sampler, placement: Placement, schedule: Schedule, number: int, count: int
    ) -> Iterator[Chain]:
        (model, data), host = self._training, self.base
        model = (self.normalizes and model._normalizing()) or model
        if model is not self.walk.model:
            host = self.rebound(host, model, data, self.frozen)
        with host.chain(sampler, placement, schedule, number, count) as chain:
            if isinstance(self.walk, Cycles):
                chain = self.walk.supervised(chain, self.base, self._judge(chain.state))
            yield chain

    @cached_property
    def _training(self) -> tuple[BaseModel[Any], Data]:
        model, data = self.walk.model, self.walk.data
        return above_frozen_layers(model, self.frozen, data, model.batch_size or data.size)

    @cached_property
    def watched(self) -> Scorer:
        """Some of the training rows, the same for every mode."""
        model, data = self._training
        rows = np.sort(some_rows(data, _WATCHED_ROWS[isinstance(self.walk, Cycles)]))
        return Scorer.of(model, self.frozen, data.take(model._library.array(rows)))

    @cached_property
    def held_out(self) -> Scorer:
        assert self.validation is not None
        return Scorer.of(self.walk.model, self.frozen, self.validation)

    @cached_property
    def _to_predict(self) -> tuple[BaseModel[Any], Data]:
        model, data = self.walk.model, Data(self.inputs)
        return above_frozen_layers(model, self.frozen, data, model.batch_size or data.size)

    def predictions(self, mode: Mode) -> dict[str, np.ndarray]:
        if mode.frozen is not self.frozen:
            return predict_mode(self.walk.model, mode, self.inputs)
        model, data = self._to_predict
        return predict_mode(model, mode, data.inputs)

    def _judge(self, start: Any) -> Callable[[Any], Verdict]:
        """With held-out data, a draw is scored with its mode, and fails if it does harm."""
        mode, targets = self.draw(start), self._targets_in_a_row
        own_loss = -float(self.watched.plain(mode).mean()) / targets
        if not math.isfinite(own_loss):
            raise FloatingPointError(f"Its training loss is {own_loss}. Train it again.")
        own = None if self.validation is None else self.held_out.tempered(mode)[None]

        def judge(state: Any) -> Verdict:
            draw = self.draw(state)
            loss = -float(self.watched.plain(draw).mean()) / targets
            # For Gaussian noise the exponential is the ratio of the squared errors.
            misfit = (
                (loss + _SLIGHT_LOSS) / (own_loss + _SLIGHT_LOSS)
                if self.walk.model._likelihood.classifies
                else math.exp(min(2 * (loss - own_loss), 20))
            )
            if own is None:
                return Verdict(loss <= own_loss + _MOST_EXCESS_LOSS, misfit)
            together = _calibrated_losses(np.concatenate([own, self.held_out.tempered(draw)[None]]))
            if not np.isfinite(together).all():
                return Verdict(False, misfit, math.inf, 0.0)
            harm = together - _calibrated_losses(own)
            error = harm.std() / math.sqrt(len(harm))
            return Verdict(harm.mean() <= 2 * error, misfit, together.mean(), error)

        return judge

    @property
    def _targets_in_a_row(self) -> float:
        model, data = self.walk.model, self.watched.data
        y = model._library.numpy(data.y)
        soft = model.likelihood == "categorical" and y.dtype.kind == "f"
        counted = 1 if data.weights is None else (model._library.numpy(data.weights) > 0).mean()
        return float(counted * math.prod(y.shape[1 : -1 if soft else None]))


def _calibrated_losses(scores: np.ndarray) -> np.ndarray:
    """Of each row, under an even mixture of draws at its best temperature."""
    return mixture_nll(scores[:, Fit.of(scores).at, :, None])
