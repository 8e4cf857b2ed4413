"""The training loop for JAX, with optax."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import potential_energy

from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.likelihoods import initial_noise
from pp_bounded.models._net.mode import NOISE_SITE, PLATE, Arrays, Mode
from pp_bounded.models._pipeline import training
from pp_bounded.models._pipeline.recipes import SGD
from pp_bounded.models._pipeline.training import BATCHES_FOR_STATISTICS, Descent, Steps, Training
from pp_bounded.models._serving.draws import NetDraws

from .checks import check_key
from .library import JAX
from .model import NetModel
from .stochastic import adam, shuffled_batches


def train(
    model: NetModel,
    x: Any,
    y: Any = None,
    *,
    key: jax.Array,
    sample_weight: Any = None,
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
        x: The inputs, one in each row: an array, or a tuple or dict of arrays.
        y: Their targets, unless the dict holds them.
        key: Draws the initial weights and the order of the rows.
        sample_weight: How much each row counts. Only the ratios matter.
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
    NetModel._require(model)
    check_key(key)
    options = Training(epochs, batch_size, learning_rate, optimizer, progress_bar)
    data = model._labelled(x, y, "The training data", sample_weight)
    return options.run(OptaxDescent, model, data, key, start)


def fine_tune(
    model: NetModel,
    draws: InferenceData,
    x: Any,
    y: Any = None,
    *,
    key: jax.Array,
    sample_weight: Any = None,
    num_draws: int = 5,
    epochs: float = 1,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Choose ``num_draws`` evenly spaced draws of each chain, and train each further.

    The result is an ensemble, no longer posterior draws, and its ``posterior`` is marked with
    ``fine_tuned`` = 1. Groups computed from the old draws are dropped; those that describe the
    chains stay. The other arguments are those of :func:`train`, with a rate of 0.001 by default.
    """
    NetModel._require(model)
    check_key(key)
    options = Training(epochs, None, learning_rate, optimizer, progress_bar)
    checked, data = (
        NetDraws.of(model, draws),
        model._labelled(x, y, "The training data", sample_weight),
    )
    keys = partial(jax.random.fold_in, key)
    return training.fine_tune(checked, data, num_draws, options, OptaxDescent, keys)


class OptaxDescent(Descent):
    """``masks(count)`` gives factors for some of the net's arrays, for each of ``count`` steps."""

    steps_per_call, trains_every_layer_afresh = 25, True

    def __init__(
        self,
        model: NetModel,
        data: Data,
        seed: jax.Array,
        start: Mode | None,
        steps: Steps,
        masks: Callable[[int], Arrays] = lambda count: {},
    ) -> None:
        optimizer = steps.optimizer
        if not isinstance(optimizer, optax.GradientTransformation | SGD | None):
            raise TypeError(f"optimizer must be like optax.sgd(1e-3), not {optimizer!r}.")
        # The rate is an argument of the compiled program, and so no part of its identity.
        self._optimizer = optimizer._replace(rate=0.0) if isinstance(optimizer, SGD) else optimizer
        self._model, self._data, self._steps, self._masks = model, data, steps, masks

        start_key, order_key = jax.random.split(seed)
        if start is None:
            trained = model._jit(_initial_weights)(start_key, model._values)
            if model._learns_noise:
                trained[NOISE_SITE] = jnp.asarray(initial_noise(JAX, model.sigma), float)
            self._fixed = {n: value for n, value in model.frozen.items() if n not in trained}
        else:
            trained, self._fixed = dict(start.weights), start.frozen
        if model._learns_noise:
            trained[NOISE_SITE] = biject_to(model.sigma.support).inv(trained[NOISE_SITE])
        network = model._network
        self._normalize = network.normalize is not None and set(network.sites) <= set(trained)
        self._batches = shuffled_batches(order_key, data.size, steps.batch_size)
        self._first_batch = next(shuffled_batches(order_key, data.size, steps.batch_size))
        self._state = trained, _optimizer(self._optimizer, steps.rate, steps.total).init(trained)

    def loss(self) -> float:
        return self._after([self._first_batch])[1]

    def advance(self, count: int) -> float:
        self._state, loss = self._after(list(itertools.islice(self._batches, count)))
        return loss

    def position(self) -> Arrays:
        return JAX.on_host(self._state[0])

    def mode(self) -> Mode:
        values = self._fixed | self._state[0]
        if self._normalize:
            values |= statistics_at(self._model, values, self._data, self._batches)
        return constrained(self._model, values)

    def _after(self, batches: list[np.ndarray]) -> tuple[Any, float]:
        # The number of steps is a value, not a shape, so that a short last call compiles nothing.
        rows = np.resize(batches, (self.steps_per_call, self._steps.batch_size))
        compiled = self._model._jit(_take_steps, static_argnames=("optimizer", "normalize"))
        state, loss = compiled(
            self._state, self._fixed, self._data, (rows, self._masks(len(rows))), len(batches),
            self._steps.rate, self._steps.total, optimizer=self._optimizer,
            normalize=self._normalize,
        )  # fmt: skip
        return state, float(loss)


def statistics_at(
    model: NetModel, values: Arrays, data: Data, batches: Iterator[np.ndarray]
) -> Arrays:
    """BatchNorm's statistics at these weights, averaged over the next batches."""
    first = next(batches)
    count = min(BATCHES_FOR_STATISTICS, math.ceil(data.size / len(first)))
    rows = np.stack([first, *itertools.islice(batches, count - 1)])
    return model._statistics(Mode(values, {}), data.inputs, rows)


def constrained(model: NetModel, values: Arrays) -> Mode:
    """All of a net's arrays as a mode, with learned noise taken out of the unconstrained space."""
    if model._learns_noise:
        values = values | {NOISE_SITE: biject_to(model.sigma.support)(values[NOISE_SITE])}
    return Mode(*({name: values[name] for name in part} for part in model.mode))


def _optimizer(choice: Any, rate: Any, num_steps: Any) -> optax.GradientTransformation:
    if isinstance(choice, SGD):
        return optax.sgd(rate, momentum=choice.momentum)
    return choice or adam(rate, num_steps)


# The compiled programs. The model is their first argument, for NetModel._jit.


def _initial_weights(model: NetModel, key: jax.Array, present: Arrays) -> Arrays:
    return model._network.initial_weights(key, present)


def _take_steps(
    model: NetModel,
    state: Any,
    fixed: Arrays,
    data: Data,
    batches: tuple[jax.Array, Arrays],
    count: int,
    rate: float,
    num_steps: int,
    *,
    optimizer: optax.GradientTransformation | SGD | None,
    normalize: bool,
) -> tuple[Any, jax.Array]:
    update = optax.with_extra_args_support(_optimizer(optimizer, rate, num_steps)).update
    network = model._network.on_batch_statistics() if normalize else model._network

    def loss_of(rows: jax.Array, masks: Arrays, trained: Arrays) -> jax.Array:
        sampled = {name: trained[name] for name in model.weights}
        frozen = {name: (fixed | trained)[name] for name in model.frozen}
        run = handlers.substitute(model._run, data={PLATE: rows} if len(rows) < data.size else {})
        options = {"network": replace(network, factors=masks)}
        return potential_energy(run, (data, frozen, len(rows)), options, sampled) / data.size

    def step(i: jax.Array, carry: Any) -> Any:
        (trained, moments), total = carry
        loss_fn = partial(loss_of, *jax.tree.map(lambda steps: steps[i], batches))
        loss, grad = jax.value_and_grad(loss_fn)(trained)
        # The extra arguments are those of optax's line searches.
        updates, moments = update(grad, moments, trained, value=loss, grad=grad, value_fn=loss_fn)
        return (optax.apply_updates(trained, updates), moments), total + loss

    state, total = jax.lax.fori_loop(0, count, step, (state, jnp.zeros(())))
    return state, total / count
