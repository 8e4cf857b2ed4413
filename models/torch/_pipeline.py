"""Training and sampling a torch net."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._pipeline import distillation, sampling, selection, training
from pp_bounded.models._pipeline.training import Training
from pp_bounded.pyro._noise import seeded

from ._model import NetModel

MakeOptimizer = Callable[[list[Tensor]], Optimizer]


def sample_net(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    seed: int,
    sample_weight: Any = None,
    modes: Any = None,
    preset: str = "cycles",
    epochs: float | None = None,
    chains_per_mode: int = 1,
    fine_tune_epochs: float | None = None,
    mode_weights: str | Sequence[float] = "equal",
    held_out: Any = None,
    predict_at: Any = None,
    keep_weights: bool = True,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    **settings: Any,
) -> InferenceData:
    """Draw other weights around a trained net, or around each of several, inside a wall.

    The presets, the result and the other arguments are those of ``pp_bounded.models.sample_net``.

    Args:
        model: From :func:`as_model`. Without a ``batch_size``, batches have the loader's, or 64.
        x: The training inputs, or a data set or loader with the targets. The cycles read a loader
            anew at each epoch, if it augments its rows.
        y: The targets.
        seed: For all that is random. Torch's global generator is left as it was.
        modes: Also a list of modules or state dicts of the same architecture. A number says how
            many times to :func:`train` the sampled layers afresh.
        held_out: Validation data: ``(x, y)``, a data set or a loader.
        predict_at: Inputs at which to predict while sampling, in any form that ``x`` can have.
        **settings: An ``optimizer`` is a function from parameters to a torch optimiser.

    Raises:
        MemoryError: At the start, if what is to be kept cannot fit in memory.
    """
    NetModel._require(model)
    with seeded(seed):
        return sampling.sample_net(
            model, x, y, [seed], {"seed": seed}, sample_weight=sample_weight, modes=modes,
            preset=preset, epochs=epochs, chains_per_mode=chains_per_mode,
            fine_tune_epochs=fine_tune_epochs, mode_weights=mode_weights, held_out=held_out,
            predict_at=predict_at, keep_weights=keep_weights, executor=executor,
            checkpoint=checkpoint, progress_bar=progress_bar, **settings,
        )  # fmt: skip


def choose_settings(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    held_out: Any,
    seed: int,
    modes: Any = None,
    prior_scales: Sequence[float] | None = None,
    betas: Sequence[float] = selection.BETAS,
    **options: Any,
) -> selection.Choice:
    """Sample for each prior scale and β, as ``pp_bounded.models.choose_settings`` does."""
    NetModel._require(model)
    sample = partial(sample_net, x=x, y=y, seed=seed)
    return selection.choose_settings(sample, model, held_out, modes, prior_scales, betas, options)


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
        return training.train(model, data, options, seed, start)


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
    with seeded(seed):
        data = model._labelled(x, y, "The training data", sample_weight)
        return training.fine_tune(model, draws, data, options, seed, num_draws)


def distill(
    model: NetModel,
    draws: InferenceData | Sequence[Any],
    x: Any,
    *,
    seed: int,
    epochs: float | None = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Train one net to predict what the draws do, as ``pp_bounded.models.distill`` does."""
    NetModel._require(model)
    options = Training(epochs, progress_bar=progress_bar)
    with seeded(seed):
        return distillation.distill(model, draws, x, options, seed)
