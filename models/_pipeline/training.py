"""The one trainer: modes, cycles, fine-tuning and the baselines all descend through it.

Each array library takes the steps in its own :class:`Descent`. All else is here.
"""

import ctypes
import itertools
import math
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import positive, whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.labelled import for_targets, training_rows
from pp_bounded.models._net.mode import CALIBRATION, NOISE_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel, check_model
from pp_bounded.models._serving.draws import NetDraws, draw_coords, groups_of_chains
from pp_bounded.models._serving.features import above_frozen_layers

# Unless told otherwise: Adam, whose rate rises over a share of the steps and then falls along a
# cosine. With the usual decay of 0.999, the first large gradients would damp a short run.
LEARNING_RATE, FINE_TUNING_RATE = 5e-3, 1e-3
TRAINING_STEPS = 2500
SQUARES_DECAY = 0.99
STRETCH = 25
"""The most steps that a back end takes at once."""

_WARMUP_SHARE = 0.05
_BATCHES_FOR_STATISTICS = 50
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

Batch = np.ndarray | Data
"""The numbers of some rows, or rows that have just been read."""


class SGD(NamedTuple):
    """An optimiser that either back end can build."""

    rate: float
    momentum: float


class Objective(NamedTuple):
    """A batch's estimate of the negative log posterior, over the number of rows.

    The owner's ``loss`` stands in for the likelihood. Without ``prior`` the weights have none.
    """

    loss: Callable[[Any, Any], Any] | None = None
    prior: bool = True

    def __call__(
        self, model: BaseModel[Any], trained: Arrays, fixed: Arrays, batch: Data, rows: Any
    ) -> Any:
        """Learned noise is in the unconstrained space."""
        xp, (weights, frozen) = model._library.xp, as_mode(model, fixed | trained)
        if self.loss is None:
            predicted = model._targets(weights, frozen, batch.inputs)
            value = -xp.mean(model._likelihood.of_rows(predicted, batch.y, batch.weights))
        else:
            value = self.loss(model._own_output(weights, frozen, batch.inputs), batch.y)
            if getattr(value, "shape", None) != ():
                raise TypeError("loss(output, y) must return one number, the batch's mean loss.")
        if model._learns_noise and self.loss is None:
            free, sigma = trained[NOISE_SITE], weights[NOISE_SITE]
            stretch = model._library.biject_to(model.sigma.support).log_abs_det_jacobian(
                free, sigma
            )
            value = value - (xp.sum(model.sigma.log_prob(sigma)) + xp.sum(stretch)) / rows
        for name, (mean, sd) in model._moments.items() if self.prior else ():
            deviation = weights[name] - model._cast(mean, weights[name])
            value = value + xp.sum(deviation**2) / (2 * sd**2 * rows)
        return value


@dataclass(eq=False)
class Descent(ABC):
    """An optimiser at work on the ``trained`` arrays, which a caller may also set.

    Adam and ``SGD`` have a rate of one, and each array's steps are multiplied by its entry in
    ``rates``. ``fixed`` has the net's other arrays, the very ones given unless it changed them.
    """

    model: Any
    objective: Objective
    data: Data
    optimizer: Any
    rates: Mapping[str, float]
    generator: np.random.Generator
    trained: Arrays = field(init=False)
    fixed: Arrays = field(init=False)

    @abstractmethod
    def begin(self, trained: Arrays, fixed: Arrays) -> None: ...

    @abstractmethod
    def advance(self, batches: list[Batch], shares: np.ndarray) -> np.ndarray:
        """Take a step on each batch, at that share of the rate, and give the loss before each.

        It may overwrite the arrays that were ``trained`` until then, but not those it began with.
        """


@dataclass(frozen=True)
class Training:
    """How to train. The first five are the arguments of ``train``.

    Attributes:
        loss: From the net's output and the targets to a batch's mean loss, in place of the
            likelihood. Rows that have weights are then drawn by those.
        prior: Whether the weights' prior is part of the loss.
        dropout: Whether the net is in training mode, BatchNorm aside.
        normalize: Whether BatchNorm learns, if every layer is trained. By default it does from
            fresh weights, and otherwise as is the back end's custom.
        rates: Each array's peak rate, or for an ``optimizer`` its share of that one's own. Any
            optimiser then follows the schedule.
        bar: A caller's progress bar, in place of one for this training.
        cuts: Whether to try to run frozen layers only once, which a caller may have tried itself.
    """

    epochs: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    optimizer: Any = None
    progress_bar: bool = True
    loss: Callable[[Any, Any], Any] | None = None
    prior: bool = True
    dropout: bool = False
    normalize: bool | None = None
    rates: Mapping[str, float] | None = None
    bar: Any = None
    cuts: bool = True

    def run(
        self,
        model: BaseModel[Any],
        data: Data,
        generator: np.random.Generator,
        start: Any = None,
        visit: Callable[[Descent, float], None] | None = None,
        visits: int = 1,
    ) -> Mode:
        """Train from the mode ``start``, or else from fresh weights.

        ``visit`` is given the descent and the share of it that is done: at the start, and after
        ``visits`` evenly spaced steps, the last included.
        """
        size, total = self._length(model, data)
        return_freed_memory()
        if start is None:
            trained = model._fresh_weights(generator)
            if model._learns_noise:
                trained[NOISE_SITE] = model._cast(model._first_noise, model._like)
            fixed = {name: value for name, value in model.frozen.items() if name not in trained}
        else:
            trained, fixed = model._checked_mode(start, "start")
        wanted = start is None or (model._learns_statistics and model._changes_buffers)
        normalize = wanted if self.normalize is None else self.normalize
        normalize = normalize and model._network.has_norms and {*model._network.sites} <= {*trained}
        moving, rows = model._in_training(data, dropout=self.dropout, normalize=normalize), data
        if self.cuts and len(trained) == len(model.weights) and total * size > 2 * data.size:
            moving, rows = self.above_frozen_layers(moving, fixed, data, size)

        objective, rates = Objective(self.loss, self.prior), self._rates(trained)
        descent = moving._descent(moving, objective, rows, self.optimizer, rates, generator)
        descent.begin(trained := unconstrained(model, trained), fixed)
        # The start is as large as the net, so it is held only where it will be compared.
        origin = trained if self.epochs is self.learning_rate is self.optimizer is None else None
        del trained
        self._descend(descent, self._batches(rows, size, generator), total, visit, visits)
        if origin:
            _warn_if_still_moving(model, origin, descent.trained, LEARNING_RATE * total / 2)
        mode = as_mode(model, descent.fixed | descent.trained)
        return with_statistics(model, mode, data, size) if normalize else mode

    def above_frozen_layers(
        self, model: BaseModel[Any], frozen: Arrays, data: Data, size: int
    ) -> tuple[BaseModel[Any], Data]:
        """The upper layers alone, unless the rows are read anew or the loss needs the whole net."""
        as_it_is = model._observed.activation in (None, "none") and (
            model.likelihood != "categorical" or data.y.ndim == 1
        )
        if data.fresh or not (self.loss is None or as_it_is):
            return model, data
        return above_frozen_layers(model, frozen, data, size)

    def _length(self, model: BaseModel[Any], data: Data) -> tuple[int, int]:
        """The rows in a batch, and the number of steps."""
        size = model._batch_size(data) if self.batch_size is None else self.batch_size
        size = min(whole("batch_size", size), data.size)
        epochs = default_epochs(data.size, size) if self.epochs is None else self.epochs
        return size, math.ceil(round(positive("epochs", epochs) * data.size / size, 6))

    def _rates(self, trained: Arrays) -> Mapping[str, float]:
        if self.learning_rate is not None and self.optimizer is not None:
            raise ValueError("Give learning_rate or optimizer, not both: that has its own rate.")
        if self.optimizer is not None:
            rate = self.optimizer.rate if isinstance(self.optimizer, SGD) else 1.0
        else:
            rate = LEARNING_RATE if self.learning_rate is None else self.learning_rate
        return self.rates or dict.fromkeys(trained, positive("learning_rate", rate))

    def _batches(self, data: Data, size: int, generator: np.random.Generator) -> Iterator[Batch]:
        rows = shuffled_batches(generator, data.size, size)
        if self.loss is not None and data.weights is not None:
            chances = np.array(data.weights.tolist())
            chances /= chances.sum()
            rows = (generator.choice(data.size, size, p=chances) for _ in itertools.count())
        while data.fresh:
            epoch = data.fresh.read(list(itertools.islice(rows, data.size // size)), generator)
            if (first := next(epoch, None)) is None:
                raise ValueError("A later epoch gave no batches. Give data that can be read again.")
            yield from itertools.chain([first], epoch)
        yield from rows

    def _descend(
        self, descent: Descent, batches: Iterator[Batch], total: int, visit: Any, visits: int
    ) -> None:
        batches = itertools.chain([watched := next(batches)], batches)
        seen = {math.ceil(total * number / visits) for number in range(visits + 1)}
        stops = [stop for a, b in itertools.pairwise(sorted(seen)) for stop in range(a, b, STRETCH)]
        style = {"desc": "train", "unit": "step", "disable": not self.progress_bar}
        with tqdm(total=total, **style) if self.bar is None else nullcontext(self.bar) as bar:
            for done, stop in itertools.pairwise([*stops, total]):
                if visit and done in seen:
                    visit(descent, done / total)
                steps = np.arange(done, stop)
                scheduled = self.optimizer is None or self.rates is not None
                shares = _share_of_rate(steps, total) if scheduled else np.ones(len(steps))
                if not done:
                    return_freed_memory()
                losses = descent.advance(list(itertools.islice(batches, len(steps))), shares)
                if not done and not math.isfinite(first := losses[0]):
                    raise FloatingPointError(
                        f"The loss is {first} before the first step. Standardise x and y, and "
                        "check that any output of the net is valid for the likelihood."
                    )
                if not math.isfinite(loss := losses.mean()):
                    raise _diverged(first, loss, stop)
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                bar.update(len(steps))
        # Adam's steps are bounded, so its divergence stays finite. The same batch shows it.
        (last,) = descent.advance([watched], np.zeros(1))
        if not last <= first + 10 * max(1.0, abs(first)):
            raise _diverged(first, last, total)
        if visit:
            visit(descent, 1.0)


def default_epochs(rows: int, batch_size: int) -> int:
    return math.ceil(TRAINING_STEPS * batch_size / rows)


def shuffled_batches(generator: np.random.Generator, rows: int, size: int) -> Iterator[np.ndarray]:
    """Shuffled epochs end to end, so that every batch is full and no row is dropped."""
    order = np.empty(0, int)
    while True:
        if len(order) < size:
            order = np.concatenate([order, generator.permutation(rows)])
        yield order[:size]
        order = order[size:]


def some_rows(data: Data, most: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(data.size)[:most]


def unconstrained(model: BaseModel[Any], weights: Arrays) -> Arrays:
    if not model._learns_noise:
        return weights
    transform = model._library.biject_to(model.sigma.support)
    return weights | {NOISE_SITE: transform.inv(weights[NOISE_SITE])}


def as_mode(model: BaseModel[Any], arrays: Arrays) -> Mode:
    """From all of a net's arrays, whose learned noise is in the unconstrained space."""
    weights = {name: arrays[name] for name in model.weights}
    if model._learns_noise:
        weights[NOISE_SITE] = model._library.biject_to(model.sigma.support)(weights[NOISE_SITE])
    return Mode(weights, {name: value for name, value in arrays.items() if name not in weights})


def with_statistics(model: BaseModel[Any], mode: Mode, data: Data, size: int) -> Mode:
    """With BatchNorm's statistics at these weights. Running averages would recall earlier ones."""
    rows = some_rows(data, min(data.size // size, _BATCHES_FOR_STATISTICS) * size)
    return Mode(mode.weights, model._statistics(mode, data.inputs, rows.reshape(-1, size)))


def train(
    model: BaseModel[Any],
    x: Any,
    y: Any = None,
    *,
    key: Any = None,
    seed: int | None = None,
    sample_weight: Any = None,
    start: Mode | Arrays | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: Any = None,
    progress_bar: bool = True,
) -> Mode:
    """Find a mode of the model's posterior by stochastic gradient descent.

    The loss is the sampler's potential energy over the number of rows, so the prior is the only
    regulariser and dropout stays off. While every layer is trained, and in torch only from fresh
    weights, BatchNorm uses each batch's statistics. Their final averages go into the mode.

    Args:
        model: From :func:`as_model`. Calls with the same model, shapes and ``optimizer`` object
            share one compiled program.
        x: The inputs, as for :func:`sample_net`.
        y: Their targets.
        key: Draws the initial weights and the order of the rows.
        seed: A number in place of the key.
        sample_weight: How much each row counts. Only the ratios matter.
        start: A mode, or its weights, to go on from; unsampled layers then stay as they are. By
            default the sampled layers start afresh, and in JAX the others too, without a prior.
        epochs: Passes over the data, or a fraction of one. By default, enough for 2,500 steps.
        batch_size: By default the model's, the loader's, or else 64.
        learning_rate: Adam's peak rate, by default 0.005. It rises over the first twentieth of
            the steps, and falls to zero along a cosine.
        optimizer: In place of Adam and its schedule: an optax optimiser, or a function from
            parameters to a torch one.
        progress_bar: Whether to show one.

    Raises:
        FloatingPointError: If training diverges.

    Example:
        >>> from pp_bounded.models import MLP, as_model
        >>> x = np.linspace(-1, 1, 50)
        >>> model = as_model(MLP([1, 1], seed=0), likelihood="gaussian", sigma=0.01)
        >>> mode = train(model, x, 2 * x, seed=0, progress_bar=False)
        >>> round(mode.weights["output.kernel"].item(), 2)
        2.0
    """
    check_model(model)
    training = Training(epochs, batch_size, learning_rate, optimizer, progress_bar)
    with model._seeded(key, seed) as (entropy, _):
        data = training_rows(model, x, y, sample_weight)
        return training.run(for_targets(model, data), data, np.random.default_rng(entropy), start)


def fine_tune(
    model: BaseModel[Any],
    draws: InferenceData,
    x: Any,
    y: Any = None,
    *,
    key: Any = None,
    seed: int | None = None,
    sample_weight: Any = None,
    num_draws: int = 5,
    epochs: float = 1,
    learning_rate: float | None = None,
    optimizer: Any = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Choose ``num_draws`` evenly spaced draws of each chain, and train each further.

    The result is an ensemble, no longer posterior draws, and its ``posterior`` is marked with
    ``fine_tuned`` = 1. Groups computed from the old draws are dropped; those that describe the
    chains stay. The other arguments are those of :func:`train`, with a rate of 0.001 by default.
    """
    given = NetDraws.of(model, draws)
    chains, length = given.shape
    if whole("num_draws", num_draws) > length:
        raise ValueError(f"num_draws is {num_draws}, but each chain has only {length} draws.")
    if learning_rate is None and optimizer is None:
        learning_rate = FINE_TUNING_RATE
    training = Training(epochs, None, learning_rate, optimizer, progress_bar)
    chosen = np.arange(1, num_draws + 1) * length // num_draws - 1
    own_frozen = model._changes_buffers
    with model._seeded(key, seed) as (entropy, _):
        data, generator = training_rows(model, x, y, sample_weight), np.random.default_rng(entropy)

        def tuned(chain: int, draw: int) -> Mode:
            weights, frozen = training.run(model, data, generator, given.mode_at((chain, draw)))
            return Mode(*map(model._library.on_host, (weights, frozen if own_frozen else {})))

        new = groups_of_chains([[tuned(chain, int(n)) for n in chosen] for chain in range(chains)])
    groups = {name: group for name, group in given.groups.items() if name not in _OUTDATED}
    for name in groups.keys() & {"posterior", "frozen"}:
        groups[name] = groups[name].isel(draw=chosen, missing_dims="ignore")
    coords, attrs = draw_coords(groups["posterior"]), dict(given.posterior.attrs)
    attrs.pop(CALIBRATION, None)
    groups |= {n: g.reset_coords(drop=True).assign_coords(coords) for n, g in new.items()}
    groups["posterior"].attrs = attrs | {"exact": 0, "fine_tuned": 1}
    return assemble(groups)


def return_freed_memory() -> None:
    """glibc keeps the blocks of earlier trainings, but seldom reuses them for aligned arrays."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _share_of_rate(steps: np.ndarray, total: int) -> np.ndarray:
    rise = np.minimum(1.0, (steps + 1) / (_WARMUP_SHARE * total))
    return rise * (1 + np.cos(np.pi * steps / total)) / 2


def _diverged(first_loss: float, loss: float, step: int) -> FloatingPointError:
    return FloatingPointError(
        f"Training diverged: the loss went from {first_loss:.4g} to {loss:.4g} by step {step}. "
        "Lower the learning rate, or standardise x and y."
    )


def _warn_if_still_moving(model: BaseModel[Any], start: Arrays, end: Arrays, reach: float) -> None:
    """Adam moves a weight by about the rate at each step, and less when batches disagree."""
    for name, value in end.items():
        moves = model._library.numpy(value) - model._library.numpy(start[name])
        if np.abs(moves).max() > 0.6 * reach:
            warnings.warn(
                f"Training may have stopped short of the mode: {name!r} moved about as far as the "
                "default settings allow. Standardise x and y, or raise learning_rate or epochs.",
                stacklevel=4,
            )
            return
