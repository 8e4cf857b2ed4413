"""The compiled programs of training. The model is their first argument, for ``NetModel._jit``."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from numpyro import handlers
from numpyro.infer.util import potential_energy

from pp_bounded.models._net.mode import PLATE, Arrays
from pp_bounded.models._pipeline.recipes import SGD

from .model import NetModel
from .stochastic import adam


def optimizer_of(choice: Any, rate: Any, num_steps: Any) -> optax.GradientTransformation:
    if isinstance(choice, SGD):
        return optax.sgd(rate, momentum=choice.momentum)
    return choice or adam(rate, num_steps)


def _loss(
    model: NetModel, normalize: bool, fixed: Arrays, x: Any, y: Any, batch: Any, trained: Arrays
) -> jax.Array:
    rows, masks = batch

    def network(arrays: Arrays, inputs: Any) -> jax.Array:
        arrays = arrays | {name: arrays[name] * mask for name, mask in masks.items()}
        if normalize:
            return model._network.with_batch_statistics(arrays, inputs)[0]
        return model._network(arrays, inputs)

    sampled = {name: trained[name] for name in model.weights}
    frozen = {name: (fixed | trained)[name] for name in model.frozen}
    run = handlers.substitute(model._run, data={PLATE: rows} if len(rows) < len(x) else {})
    return potential_energy(run, (network, frozen, x, y, len(rows)), {}, sampled) / len(x)


def take_steps(
    model: NetModel,
    state: Any,
    fixed: Arrays,
    x: jax.Array,
    y: jax.Array,
    rows: jax.Array,
    masks: Arrays,
    count: int,
    rate: float,
    num_steps: int,
    *,
    optimizer: optax.GradientTransformation | SGD | None,
    normalize: bool,
) -> tuple[Any, jax.Array]:
    """Take ``count`` steps, and give their mean loss."""
    update = optax.with_extra_args_support(optimizer_of(optimizer, rate, num_steps)).update

    def step(i: jax.Array, carry: Any) -> Any:
        (trained, moments), total = carry
        batch = jax.tree.map(lambda steps: steps[i], (rows, masks))
        loss_fn = partial(_loss, model, normalize, fixed, x, y, batch)
        loss, grad = jax.value_and_grad(loss_fn)(trained)
        # The extra arguments are those of optax's line searches.
        updates, moments = update(grad, moments, trained, value=loss, grad=grad, value_fn=loss_fn)
        return (optax.apply_updates(trained, updates), moments), total + loss

    state, total = jax.lax.fori_loop(0, count, step, (state, jnp.zeros(())))
    return state, total / count


def average_statistics(model: NetModel, values: Arrays, x: jax.Array, rows: jax.Array) -> Arrays:
    """Unlike running averages, these owe nothing to earlier weights, however short the run."""
    statistics = jax.lax.map(lambda r: model._network.with_batch_statistics(values, x[r])[1], rows)
    return {name: value.mean(axis=0) for name, value in statistics.items()}
