"""MAP training on the density that the sampler sees, and fine-tuning of draws.

Each array library has one loop, behind :class:`Descent`. All else is here.
"""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import positive, whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import CALIBRATION, Arrays, Mode
from pp_bounded.models._serving.draws import NetDraws, by_draw, draw_coords
from pp_bounded.models._serving.features import above_frozen_layers

from .recipes import BATCH_SIZE, LEARNING_RATE, PRESETS, SGD, WARMUP_SHARE, default_epochs

BATCHES_FOR_STATISTICS = 100

# These describe the old draws one by one.
_OUTDATED = (
    "predictions",
    "held_out",
    "novelty",
    "novelty_detector",
    "training_fit",
    "posterior_predictive",
    "log_likelihood",
    "log_prior",
    "unconstrained_posterior",
)


class Steps(NamedTuple):
    """``optimizer`` is None for Adam, whose peak ``rate`` follows :func:`share_of_rate`."""

    total: int
    batch_size: int
    rate: float
    optimizer: Any


class Descent(ABC):
    """One run of stochastic gradient descent, from ``start`` or else from fresh weights."""

    steps_per_call: ClassVar[int]
    trains_every_layer_afresh: ClassVar[bool]

    @abstractmethod
    def __init__(self, model: Any, data: Data, seed: Any, start: Mode | None, steps: Steps) -> None:
        """``seed`` is a JAX key, or an integer for torch."""

    @abstractmethod
    def loss(self) -> float:
        """At the present weights, always on the same batch."""

    @abstractmethod
    def advance(self, count: int) -> float:
        """Take so many steps, and give their mean loss."""

    @abstractmethod
    def position(self) -> Arrays:
        """A copy on the host of all that is trained, in the unconstrained space."""

    @abstractmethod
    def mode(self) -> Mode:
        """The present weights, with BatchNorm's statistics at them if training updates those."""


@dataclass(frozen=True)
class Training:
    """The arguments of ``train`` that say how to train."""

    epochs: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    optimizer: Any = None
    progress_bar: bool = True

    def run(
        self,
        begin: Callable[..., Descent],
        model: Any,
        data: Data,
        seed: Any,
        start: Any,
        visit: Callable[[Arrays], None] | None = None,
        visits: int = 1,
    ) -> Mode:
        """``visit`` sees the position at ``visits`` evenly spaced steps, the last included."""
        steps = self._steps(model, data)
        start = None if start is None else model._checked_mode(start, "start")
        # Anything but a plain descent, such as dropout's, may change what frozen layers give.
        plain = isinstance(begin, type) and issubclass(begin, Descent)
        fixed = plain and (start or not begin.trains_every_layer_afresh)  # type: ignore[attr-defined]
        if fixed and steps.total * steps.batch_size > 2 * data.size:
            frozen = (start or model.mode).frozen
            model, data = above_frozen_layers(model, frozen, data, steps.batch_size)
        descent = begin(model, data, seed, start, steps)
        is_untuned = self.epochs is None and self.learning_rate is None and self.optimizer is None
        origin = descent.position() if is_untuned else {}
        if not math.isfinite(first := descent.loss()):
            raise FloatingPointError(
                f"The loss is {first} before the first step. Standardise x and y, and check that "
                "the likelihood gets valid parameters from any output of the net."
            )
        seen = {math.ceil(steps.total * (i + 1) / visits) for i in range(visits)}
        stops = sorted({*range(0, steps.total, descent.steps_per_call), *seen})
        with tqdm(
            total=steps.total, desc="train", unit="step", disable=not self.progress_bar
        ) as bar:
            for done, stop in itertools.pairwise(stops):
                if not math.isfinite(loss := descent.advance(stop - done)):
                    raise _diverged(first, loss, stop)
                if visit and stop in seen:
                    visit(descent.position())
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                bar.update(stop - done)
        # Adam's steps are bounded, so its divergence stays finite. The same batch shows it.
        if not (last := descent.loss()) <= first + 10 * max(1.0, abs(first)):
            raise _diverged(first, last, steps.total)
        if is_untuned:
            _warn_if_still_moving(origin, descent.position(), reach=steps.rate * steps.total / 2)
        return descent.mode()

    def _steps(self, model: Any, data: Data) -> Steps:
        batch_size = batch_size_of(model, data) if self.batch_size is None else self.batch_size
        batch_size = min(whole("batch_size", batch_size), data.size)
        epochs = default_epochs(data.size, batch_size) if self.epochs is None else self.epochs
        count = math.ceil(positive("epochs", epochs) * data.size / batch_size)
        if self.learning_rate is None:
            rate = self.optimizer.rate if isinstance(self.optimizer, SGD) else LEARNING_RATE
        elif self.optimizer is None:
            rate = positive("learning_rate", self.learning_rate)
        else:
            raise ValueError(
                "Give learning_rate or optimizer, not both: an optimizer has its own rate."
            )
        return Steps(count, batch_size, rate, self.optimizer)


def batch_size_of(model: Any, data: Data) -> int:
    return model.batch_size or data.batch_size or BATCH_SIZE


def share_of_rate(xp: Any, step: Any, num_steps: Any) -> Any:
    """Adam's schedule: a short rise, and a cosine down to zero."""
    rise = xp.minimum(1.0, (step + 1) / (WARMUP_SHARE * num_steps))
    return rise * (1 + xp.cos(xp.pi * step / num_steps)) / 2


def fine_tune(
    draws: NetDraws,
    data: Data,
    num_draws: int,
    training: Training,
    begin: type[Descent],
    seed_of: Callable[[int], Any],
) -> InferenceData:
    """Keep evenly spaced draws of each chain, each trained under the seed for its number."""
    model, (chains, length) = draws.model, draws.shape
    if whole("num_draws", num_draws) > length:
        raise ValueError(f"num_draws is {num_draws}, but each chain has only {length} draws.")
    if training.learning_rate is None and training.optimizer is None:
        training = replace(training, **PRESETS["steady"].fine_tuning)
    chosen = np.arange(1, num_draws + 1) * length // num_draws - 1
    tuned = draws.posterior[list(model.weights)].isel(draw=chosen).transpose("chain", "draw", ...)
    tuned = tuned.copy(deep=True).assign_attrs(exact=0, fine_tuned=1)
    tuned.attrs.pop(CALIBRATION, None)
    statistics = []
    for number, (chain, draw) in enumerate(np.ndindex(chains, num_draws)):
        weights = {name: tuned[name].values[chain, draw] for name in model.weights}
        start = Mode(weights, draws.frozen_at((chain, int(chosen[draw]))))
        mode = training.run(begin, model, data, seed_of(number), start)
        for name, value in model._library.on_host(mode.weights).items():
            tuned[name].values[chain, draw] = value
        statistics += [mode.frozen] if model._learns_statistics else []

    groups = {name: group for name, group in draws.groups.items() if name not in _OUTDATED}
    if statistics:
        groups["frozen"] = by_draw(statistics, chains).assign_coords(draw_coords(tuned))
    elif "frozen" in groups:
        groups["frozen"] = groups["frozen"].isel(draw=chosen, missing_dims="ignore")
    return assemble(groups | {"posterior": tuned})


def _diverged(first_loss: float, loss: float, step: int) -> FloatingPointError:
    return FloatingPointError(
        f"Training diverged: the loss went from {first_loss:.4g} to {loss:.4g} by step {step}. "
        "Lower the learning rate, or standardise x and y."
    )


def _warn_if_still_moving(start: Arrays, end: Arrays, reach: float) -> None:
    """Adam moves a weight by about the rate at each step, and less when batches disagree."""
    for name, value in end.items():
        if np.abs(value - start[name]).max() > 0.6 * reach:
            warnings.warn(
                f"Training may have stopped short of the mode: {name!r} moved about as far as the "
                "default settings allow. Standardise x and y, or raise learning_rate or epochs.",
                stacklevel=4,
            )
            return
