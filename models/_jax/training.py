"""MAP training with optax, on the log density that the samplers see."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.distributions import biject_to
from tqdm.auto import tqdm

from pp_bounded._arguments import positive, whole
from pp_bounded.models._pipeline.recipes import (
    BATCH_SIZE,
    LEARNING_RATE,
    SGD,
    default_epochs,
    diverged,
)

from .checks import check_key, checked_data
from .likelihoods import initial_noise
from .model import NOISE_SITE, Mode, NetModel, check_model
from .network import Arrays
from .stochastic import shuffled_batches
from .training_steps import average_statistics, optimizer_of, take_steps

_STEPS_PER_CALL = 25
_BATCHES_FOR_STATISTICS = 100


def train(
    model: NetModel,
    x: Any,
    y: Any,
    *,
    key: jax.Array,
    start: Mode | Arrays | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    progress_bar: bool = True,
) -> Mode:
    """Find a mode of the model's posterior by stochastic gradient descent.

    The loss is the sampler's potential energy over the number of rows, so the prior is the only
    regulariser and dropout stays off. While every layer is trained, an NNX module's BatchNorm uses
    each batch's statistics, and their averages at the final weights go into the mode.

    Args:
        model: From :func:`as_model`. Calls with the same model, shapes and ``optimizer`` object
            share one compiled program.
        x: The inputs, one in each row.
        y: Their targets.
        key: Draws the initial weights and the order of the rows.
        start: A mode, or its weights, to go on from; unsampled layers then stay as they are. By
            default all layers start afresh and are trained, the unsampled ones without a prior.
        epochs: Passes over the data, or a fraction of one. By default, enough for 2,500 steps.
        batch_size: By default the model's, or else 64.
        learning_rate: Adam's peak rate, by default 0.005. It rises over the first twentieth of
            the steps, and falls to zero along a cosine.
        optimizer: An optax optimiser, in place of Adam and its schedule.
        progress_bar: Whether to show one.

    Raises:
        FloatingPointError: If training diverges.

    Example:
        >>> from pp_bounded.models import MLP, as_model
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 50)
        >>> model = as_model(MLP([1, 1], key=key), likelihood="gaussian", sigma=0.01)
        >>> mode = train(model, x, 2 * x, key=key, progress_bar=False)
        >>> round(mode.weights["output.kernel"].item(), 2)
        2.0
    """
    return descend(
        model, x, y, key=key, start=start, epochs=epochs, batch_size=batch_size,
        learning_rate=learning_rate, optimizer=optimizer, progress_bar=progress_bar,
    )  # fmt: skip


def descend(
    model: NetModel,
    x: Any,
    y: Any,
    *,
    key: jax.Array,
    start: Mode | Arrays | None,
    epochs: float | None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | SGD | None = None,
    progress_bar: bool,
    masks: Callable[[int], Arrays] = lambda count: {},
    visit: Callable[[Arrays], None] | None = None,
    visits: int = 1,
) -> Mode:
    """:func:`train`, with two hooks.

    ``masks(count)`` gives factors for some of the net's arrays, one for each of ``count`` steps.
    ``visit`` sees the unconstrained weights at ``visits`` evenly spaced steps, the last included.
    """
    check_model(model)
    check_key(key)
    if y is None:
        raise ValueError("Training needs the targets y.")
    x, y = checked_data(x, y)
    if batch_size is None:
        batch_size = model.batch_size or BATCH_SIZE
    whole("batch_size", batch_size)
    batch_size = min(batch_size, len(x))
    is_untuned = epochs is None and learning_rate is None and optimizer is None
    if epochs is None:
        epochs = default_epochs(len(x), batch_size)
    positive("epochs", epochs)
    rate = _checked_rate(learning_rate, optimizer)
    if isinstance(optimizer, SGD):
        # The rate is an argument of the compiled program, and so no part of its identity.
        rate, optimizer = optimizer.rate, optimizer._replace(rate=0.0)
    x, y = jnp.asarray(x), jnp.asarray(y)
    model._check(x, y)

    start_key, order_key = jax.random.split(key)
    trained, fixed = _starting_point(model, start_key, start)
    normalize = model._network.normalize is not None and set(model._network.sites) <= set(trained)
    num_steps = math.ceil(epochs * len(x) / batch_size)
    batches = shuffled_batches(order_key, len(x), batch_size)
    compiled = model._jit(take_steps, static_argnames=("optimizer", "normalize"))

    def advance(state: Any, rows: np.ndarray) -> tuple[Any, float]:
        # The number of steps is a value, not a shape, so that a short last call compiles nothing.
        padded = np.resize(rows, (_STEPS_PER_CALL, batch_size))
        arguments = (state, fixed, x, y, padded, masks(len(padded)), len(rows), rate, num_steps)
        state, loss = compiled(*arguments, optimizer=optimizer, normalize=normalize)
        return state, float(loss)

    state = (trained, optimizer_of(optimizer, rate, num_steps).init(trained))
    probe = next(shuffled_batches(order_key, len(x), batch_size))[None]
    first_loss = advance(state, probe)[1]
    if not math.isfinite(first_loss):
        raise FloatingPointError(
            f"The loss is {first_loss} before the first step. Standardise x and y, and check that "
            "the likelihood gets valid parameters from any output of the net."
        )
    with tqdm(total=num_steps, desc="train", unit="step", disable=not progress_bar) as bar:
        seen = {math.ceil(num_steps * (i + 1) / visits) for i in range(visits)}
        for done, stop in itertools.pairwise(
            sorted({*range(0, num_steps, _STEPS_PER_CALL), *seen})
        ):
            count = stop - done
            state, loss = advance(state, np.stack(list(itertools.islice(batches, count))))
            if not math.isfinite(loss):
                raise diverged(first_loss, loss, stop)
            if visit and stop in seen:
                visit(state[0])
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            bar.update(count)
    # Adam's steps are bounded, so its divergence stays finite. The same batch shows it.
    last_loss = advance(state, probe)[1]
    if not last_loss <= first_loss + 10 * max(1.0, abs(first_loss)):
        raise diverged(first_loss, last_loss, num_steps)

    if is_untuned:
        _warn_if_still_moving(trained, state[0], reach=rate * num_steps / 2)

    values = fixed | state[0]
    if normalize:
        values |= statistics_at(model, values, x, batches)
    return constrained(model, values)


def statistics_at(
    model: NetModel, values: Arrays, x: jax.Array, batches: Iterator[np.ndarray]
) -> Arrays:
    """BatchNorm's statistics at these weights, averaged over the next batches."""
    first = next(batches)
    count = min(_BATCHES_FOR_STATISTICS, math.ceil(len(x) / len(first)))
    rows = np.stack([first, *itertools.islice(batches, count - 1)])
    return model._jit(average_statistics)(values, x, rows)


def constrained(model: NetModel, values: Arrays) -> Mode:
    """All of a net's arrays as a mode, with learned noise taken out of the unconstrained space."""
    if model._learns_noise:
        values = values | {NOISE_SITE: _noise_transform(model)(values[NOISE_SITE])}
    return Mode(*({name: values[name] for name in part} for part in model.mode))


def _checked_rate(learning_rate: float | None, optimizer: Any) -> float:
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation | SGD):
        raise TypeError(f"optimizer must be like optax.sgd(1e-3), not {optimizer!r}.")
    if learning_rate is None:
        return LEARNING_RATE
    if optimizer is not None:
        raise ValueError(
            "Give learning_rate or optimizer, not both: an optimizer has its own rate."
        )
    positive("learning_rate", learning_rate)
    return float(learning_rate)


def _warn_if_still_moving(start: Arrays, end: Arrays, reach: float) -> None:
    """Adam moves a weight by about the rate at each step, and less when batches disagree."""
    for name, value in end.items():
        if np.abs(np.asarray(value) - np.asarray(start[name])).max() > 0.6 * reach:
            warnings.warn(
                f"Training may have stopped short of the mode: {name!r} moved about as far as the "
                "default settings allow. Standardise x and y, or raise learning_rate or epochs.",
                stacklevel=3,
            )
            return


def _noise_transform(model: NetModel) -> Any:
    prior: Any = model.sigma
    return biject_to(prior.support)


def _starting_point(
    model: NetModel, key: jax.Array, start: Mode | Arrays | None
) -> tuple[Arrays, Arrays]:
    """What is trained, in the unconstrained space, and what is not."""
    if start is None:
        trained = model._jit(_initial_weights)(key, model._values)
        fixed = {name: value for name, value in model.frozen.items() if name not in trained}
    else:
        trained, fixed = model._checked_mode(start, "start")
    if model._learns_noise:
        trained[NOISE_SITE] = _noise_transform(model).inv(trained[NOISE_SITE])
    return trained, fixed


def _initial_weights(model: NetModel, key: jax.Array, present: Arrays) -> Arrays:
    weights = model._network.initial_weights(key, present)
    prior: Any = model.sigma
    return weights | ({NOISE_SITE: initial_noise(prior)} if model._learns_noise else {})
