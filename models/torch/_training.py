"""The training loop for torch."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.optim import Optimizer

from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.likelihoods import initial_noise
from pp_bounded.models._net.mode import NOISE_SITE, Arrays, Mode
from pp_bounded.models._pipeline import training
from pp_bounded.models._pipeline.recipes import SGD, SQUARES_DECAY
from pp_bounded.models._pipeline.training import BATCHES_FOR_STATISTICS, Descent, Steps, Training
from pp_bounded.models._serving.draws import NetDraws
from pp_bounded.pyro._density import Rows
from pp_bounded.pyro._noise import new_seed, seeded

from ._density import NetDensity
from ._library import TORCH
from ._model import NetModel

MakeOptimizer = Callable[[list[Tensor]], Optimizer]


def train(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    seed: int,
    sample_weight: Any = None,
    start: Any = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: MakeOptimizer | None = None,
    progress_bar: bool = True,
) -> Mode:
    """Find a mode of the model's posterior by stochastic gradient descent on its sampled layers.

    The loss and the other arguments are those of ``pp_bounded.models.train``. BatchNorm learns only
    if every layer starts afresh.

    Args:
        x: The inputs, or a data set or loader with the targets.
        seed: Draws the initial weights and the order of the rows.
        start: A mode to go on from. By default the sampled layers are initialised anew.
        batch_size: By default the model's, the loader's, or else 64.
        optimizer: A function from parameters to a torch optimiser, in place of Adam.
    """
    NetModel._require(model)
    options = Training(epochs, batch_size, learning_rate, optimizer, progress_bar)
    with seeded(seed):
        data = model._labelled(x, y, "The training data", sample_weight)
    return options.run(TorchDescent, model, data, seed, start)


def fine_tune(
    model: NetModel,
    draws: InferenceData,
    x: Any,
    y: Any = None,
    *,
    seed: int,
    sample_weight: Any = None,
    num_draws: int = 5,
    epochs: float = 1,
    learning_rate: float | None = None,
    optimizer: MakeOptimizer | None = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Train evenly spaced draws further, as ``pp_bounded.models.fine_tune`` does.

    Frozen layers and BatchNorm's statistics stay as they are.
    """
    NetModel._require(model)
    options = Training(epochs, None, learning_rate, optimizer, progress_bar)
    checked = NetDraws.of(model, draws)
    with seeded(seed):
        data = model._labelled(x, y, "The training data", sample_weight)
        return training.fine_tune(
            checked, data, num_draws, options, TorchDescent, lambda _: new_seed()
        )


@contextmanager
def _own_gradients() -> Iterator[None]:
    """Gradients only inside the density, whatever the caller's mode."""
    with torch.inference_mode(False), torch.no_grad(), pyro.validation_enabled(False):
        yield


class TorchDescent(Descent):
    steps_per_call, trains_every_layer_afresh = 1, False

    @_own_gradients()
    def __init__(
        self, model: NetModel, data: Data, seed: int, start: Mode | None, steps: Steps
    ) -> None:
        self._model = model = model.replace(batch_size=steps.batch_size)
        network, self._data = model._network, data
        every_layer = len(model._moments) == len(network.sites)
        self._normalize = start is None and every_layer and bool(network.norms)
        # Initialisers draw from the global generator. The batches then go on with a copy of it.
        with seeded(seed):
            weights, frozen = start or model._checked_mode(_afresh(model), "start")
            trained = (self._normalize and model._normalizing()) or model
            self._density = NetDensity(trained, data, frozen, 1.0)
            self._position = self._density.unconstrain(weights)
            self._generator = torch.Generator().set_state(torch.get_rng_state())
        self._optimizer, self._schedule = _optimizer(self._position, steps)
        self._batches = self._shuffled_batches()
        self._first_batch = next(self._batches)

    @_own_gradients()
    def loss(self) -> float:
        return self._loss_on(self._first_batch)

    @_own_gradients()
    def advance(self, count: int) -> float:
        total = 0.0
        for _ in range(count):
            loss: Any = self._optimizer.step(partial(self._loss_on, next(self._batches)))
            total += loss
            if self._schedule:
                self._schedule.step()
        return total / count

    def position(self) -> Arrays:
        return self._density.layout.split(TORCH.numpy(self._position).copy())

    @_own_gradients()
    def mode(self) -> Mode:
        weights = self._density.constrain(self._position.detach())
        if not self._normalize:
            return Mode(weights, self._density.frozen)
        count = min(BATCHES_FOR_STATISTICS, math.ceil(self._data.size / len(self._first_batch)))
        batches = np.stack([*itertools.islice(self._shuffled_batches(), count)])
        mode = Mode(weights, self._model.frozen)
        return Mode(weights, self._model._statistics(mode, self._data.inputs, batches))

    def _loss_on(self, rows: Tensor) -> float:
        terms, gradient = self._density.estimate(self._position, Rows(rows))
        self._position.grad = gradient.div_(self._data.size)
        return float(terms.sum()) / self._data.size

    def _shuffled_batches(self) -> Iterator[Tensor]:
        """Shuffled epochs end to end, so that every batch is full and no row is dropped."""
        rows, count = torch.empty(0, dtype=torch.int64, device="cpu"), self._model.batch_size or 1
        while True:
            if len(rows) < count:
                order = torch.randperm(self._data.size, generator=self._generator, device="cpu")
                rows = torch.cat([rows, order])
            yield rows[:count]
            rows = rows[count:]


def _optimizer(position: Tensor, steps: Steps) -> tuple[Optimizer, Any]:
    """The optimiser, and the schedule of its rate if it has one."""
    choice = steps.optimizer
    if choice is None:
        adam = torch.optim.Adam([position], steps.rate, betas=(0.9, SQUARES_DECAY))
        return adam, torch.optim.lr_scheduler.LambdaLR(
            adam, lambda step: float(training.share_of_rate(np, step, steps.total))
        )
    if isinstance(choice, SGD):
        return torch.optim.SGD([position], choice.rate, choice.momentum), None
    made = choice([position]) if callable(choice) else None
    if not isinstance(made, Optimizer):
        raise TypeError(
            "optimizer must be a function from parameters to an optimiser, such as "
            f"functools.partial(torch.optim.SGD, lr=1e-3), not {type(choice).__name__}."
        )
    return made, None


def _afresh(model: NetModel) -> Arrays:
    values = model._network.fresh_values()
    if model._learns_noise:
        values[NOISE_SITE] = initial_noise(TORCH, model.sigma)
    return {name: values[name] for name in model.weights}
