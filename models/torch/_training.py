"""MAP training and fine-tuning, on the log density that the sampler sees."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm.auto import tqdm

from pp_bounded._arguments import positive, whole
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._net.mode import NOISE_SITE, Arrays, Mode
from pp_bounded.models._pipeline import recipes
from pp_bounded.models._pipeline.tuned_draws import tuned_draws
from pp_bounded.pyro._backend import to_numpy
from pp_bounded.pyro._density import Rows
from pp_bounded.pyro._noise import new_seed, seeded

from ._data import Data
from ._density import NetDensity
from ._likelihoods import initial_noise
from ._model import NetModel, check_model
from ._prediction import checked_groups

MakeOptimizer = Callable[[list[Tensor]], Optimizer]

_BATCHES_FOR_STATISTICS = 100


def _batches(size: int, batch_size: int) -> Iterator[Tensor]:
    """Shuffled epochs end to end, so that every batch is full and no row is dropped."""
    rows = torch.empty(0, dtype=torch.int64, device="cpu")
    while True:
        if len(rows) < batch_size:
            rows = torch.cat([rows, torch.randperm(size, device="cpu")])
        yield rows[:batch_size]
        rows = rows[batch_size:]


def _optimizer(
    position: Tensor, steps: int, learning_rate: float | None, optimizer: Any
) -> tuple[Optimizer, Any]:
    """The optimiser, and the schedule of its rate if it has one."""
    if optimizer is None:
        rate = recipes.LEARNING_RATE if learning_rate is None else learning_rate
        positive("learning_rate", rate)
        adam = torch.optim.Adam([position], rate, betas=(0.9, recipes.SQUARES_DECAY))

        def share(step: int) -> float:
            rise = min(1.0, (step + 1) / (recipes.WARMUP_SHARE * steps))
            return rise * (1 + math.cos(math.pi * step / steps)) / 2

        return adam, torch.optim.lr_scheduler.LambdaLR(adam, share)
    if learning_rate is not None:
        raise ValueError(
            "Give learning_rate or optimizer, not both: an optimizer has its own rate."
        )
    if isinstance(optimizer, recipes.SGD):
        return torch.optim.SGD([position], optimizer.rate, optimizer.momentum), None
    made = optimizer([position]) if callable(optimizer) else None
    if not isinstance(made, Optimizer):
        raise TypeError(
            "optimizer must be a function from parameters to an optimiser, such as "
            f"functools.partial(torch.optim.SGD, lr=1e-3), not {type(optimizer).__name__}."
        )
    return made, None


def _descend(
    density: NetDensity, position: Tensor, steps: int, optimizers: tuple[Optimizer, Any], bar: Any
) -> None:
    """Move ``position``, in place."""
    size, (optimizer, schedule) = density.data.size, optimizers
    batches = _batches(size, density.model.batch_size or size)

    def loss_on(rows: Tensor) -> float:
        terms, gradient = density.estimate(position, Rows(rows))
        position.grad = gradient.div_(size)
        return float(terms.sum()) / size

    probe = next(batches)
    if not math.isfinite(first := loss_on(probe)):
        raise FloatingPointError(
            f"The loss is {first} before the first step. Standardise x and y, and check that the "
            "likelihood gets valid parameters from any output of the net."
        )
    for step in range(steps):
        loss: Any = optimizer.step(partial(loss_on, next(batches)))
        if not math.isfinite(loss):
            raise recipes.diverged(first, loss, step + 1)
        if schedule:
            schedule.step()
        bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
        bar.update()
    # Adam's steps are bounded, so its divergence stays finite. The same batch shows it.
    if not (last := loss_on(probe)) <= first + 10 * max(1.0, abs(first)):
        raise recipes.diverged(first, last, steps)


def _afresh(model: NetModel) -> Arrays:
    values = model._network.fresh_values()
    if model._learns_noise:
        values[NOISE_SITE] = initial_noise(model.sigma).to(model._like)
    return {name: values[name] for name in model.weights}


def _statistics(model: NetModel, mode: Mode, data: Data) -> Arrays:
    """Unlike running averages, these owe nothing to earlier weights, however short the run."""
    network, batch_size = model._network.averaging(), model.batch_size or data.size
    frozen, batches = (
        {n: v.clone() for n, v in mode.frozen.items()},
        _batches(data.size, batch_size),
    )
    for _ in range(min(_BATCHES_FOR_STATISTICS, math.ceil(data.size / batch_size))):
        network(frozen | mode.weights, data.take(next(batches)))
    return frozen


def train(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    seed: int,
    start: Any = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: MakeOptimizer | None = None,
    progress_bar: bool = True,
) -> Mode:
    """Find a mode of the model's posterior by stochastic gradient descent on its sampled layers.

    The loss is the sampler's potential energy over the number of rows, so the prior is the only
    regulariser and dropout stays off. BatchNorm learns only if every layer starts afresh.

    Args:
        model: From :func:`as_model`.
        x: The inputs, or a data set or loader with the targets.
        y: The targets.
        seed: Draws the initial weights and the order of the rows.
        start: A mode to go on from. By default the sampled layers are initialised anew.
        epochs: Passes over the data, or a fraction of one. By default, enough for 2,500 steps.
        batch_size: By default the model's, the loader's, or else 64.
        learning_rate: Adam's peak rate, by default 0.005, after a rise and before a cosine.
        optimizer: A function from parameters to a torch optimiser, in place of Adam.
        progress_bar: Whether to show one.

    Raises:
        FloatingPointError: If training diverges.
    """
    check_model(model)
    with seeded(seed), torch.inference_mode(False), torch.no_grad(), pyro.validation_enabled(False):
        data = model._labelled(x, y, "The training data")
        if batch_size is None:
            batch_size = model.batch_size or data.batch_size or recipes.BATCH_SIZE
        batch_size = min(whole("batch_size", batch_size), data.size)
        epochs = recipes.default_epochs(data.size, batch_size) if epochs is None else epochs
        steps = math.ceil(positive("epochs", epochs) * data.size / batch_size)

        trained = model = model.replace(batch_size=batch_size)
        network = model._network
        normalizes = start is None and network.norms and len(model._moments) == len(network.sites)
        weights, frozen = model._checked_mode(_afresh(model) if start is None else start, "start")
        if normalizes:
            trained = dataclasses.replace(model, _network=network.averaging())
            frozen = {name: value.clone() for name, value in frozen.items()}
        density = NetDensity(trained, data, frozen, 1.0)
        position = density.unconstrain(weights)
        optimizers = _optimizer(position, steps, learning_rate, optimizer)
        with tqdm(total=steps, desc="train", unit="step", disable=not progress_bar) as bar:
            _descend(density, position, steps, optimizers, bar)
        mode = Mode(density.constrain(position.detach()), frozen)
        if normalizes:
            mode = Mode(mode.weights, _statistics(model, Mode(mode.weights, model.frozen), data))
    return mode


def fine_tune(
    model: NetModel,
    draws: InferenceData,
    x: Any,
    y: Any = None,
    *,
    seed: int,
    num_draws: int = 5,
    epochs: float = 1,
    learning_rate: float | None = None,
    optimizer: MakeOptimizer | None = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Choose ``num_draws`` evenly spaced draws of each chain, and train each further.

    The result is an ensemble, no longer posterior draws, and its ``posterior`` is marked with
    ``fine_tuned`` = 1. The other arguments are those of :func:`train`, with a rate of 0.001 by
    default. Frozen layers and BatchNorm's statistics stay as they are.
    """
    groups = checked_groups(model, draws)
    options: dict[str, Any] = {"learning_rate": learning_rate, "optimizer": optimizer}
    if learning_rate is None and optimizer is None:
        options = dict(recipes.PRESETS["default"].fine_tuning)
    options |= {"epochs": epochs, "progress_bar": progress_bar}
    with seeded(seed):
        data = model._labelled(x, y, "The training data")

        def tune(number: int, start: Mode) -> Mode:
            mode = train(model, data, seed=new_seed(), start=start, **options)
            return mode._replace(weights=to_numpy(mode.weights))

        return tuned_draws(model, groups, num_draws, tune)
