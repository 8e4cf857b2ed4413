"""How a table's net is trained and sampled: pure functions, compiled once for many tables.

Positions are flat vectors in prior sds. Whatever differs between tables is an argument, the random
numbers included: drawing them here would double the time to compile.
"""

import math
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from pp_bounded._jax.backend import JAX
from pp_bounded._sampler import langevin

from .net import PRIOR_MEANS, TableNet


class Problem(NamedTuple):
    """A table and its prior, padded to a size that other tables share.

    Attributes:
        row_weights: What a row counts for in a batch. Zero for padding.
        rounding: The variance that rounding has added to each target.
        prior_sds: For each weight. Zero for padding, which neither moves nor counts.
        class_mask: Added to the logits, to rule out the padding's classes.
    """

    x: Any
    y: Any
    row_weights: Any
    rounding: Any
    prior_sds: Any
    class_mask: Any


def sites(net: TableNet, vector: Any) -> dict[str, Any]:
    """A flat vector's parts by site. It may have leading axes."""
    ends = accumulate(map(math.prod, net.shapes.values()))
    return {
        name: vector[..., end - math.prod(shape) : end].reshape((*vector.shape[:-1], *shape))
        for (name, shape), end in zip(net.shapes.items(), ends, strict=True)
    }


def _negative_log_likelihood(
    weights: dict[str, Any], net: TableNet, problem: Problem, rows: Any
) -> Any:
    weights = {name: value + PRIOR_MEANS.get(name, 0) for name, value in weights.items()}
    x, y, counts, rounding = (array.at[rows].get(mode="promise_in_bounds") for array in problem[:4])
    output = net.output(jnp, weights, x)
    if net.is_regression:
        # Averaged over the values that round to y, or the noise could collapse onto equal targets.
        mean, sd = output
        each = jnp.log(sd * math.sqrt(2 * math.pi)) + ((y - mean) ** 2 + rounding) / (2 * sd**2)
    else:
        log_probs = jax.nn.log_softmax(output + problem.class_mask[:, None], axis=0)
        each = -jnp.where(jnp.arange(len(output))[:, None] == y, log_probs, 0).sum(axis=0)
    return each @ counts


def potential(net: TableNet, problem: Problem, position: Any, rows: Any) -> tuple[Any, Any]:
    """A batch's estimate of the negative log posterior density, and of its gradient."""
    weights = sites(net, problem.prior_sds * position)
    value, parts = jax.value_and_grad(_negative_log_likelihood)(weights, net, problem, rows)
    gradient = jnp.concatenate([parts[name].ravel() for name in net.shapes])
    return value + position @ position / 2, problem.prior_sds * gradient + position


@partial(jax.jit, static_argnums=0)
def descend(
    net: TableNet, problem: Problem, start: Any, free: Any, batches: Any, rates: Any
) -> tuple[Any, Any]:
    """Adam on the ``free`` weights, a step for each batch. Also gives the mean squared gradient."""
    adam = optax.scale_by_adam(b2=0.99)

    def step(carry: Any, inputs: Any) -> tuple[Any, None]:
        (position, moments), (rows, rate) = carry, inputs
        update, moments = adam.update(potential(net, problem, position, rows)[1], moments)
        return (position - rate * free * update, moments), None

    (position, moments), _ = jax.lax.scan(step, (start, adam.init(start)), (batches, rates))
    return position, moments.nu


@partial(jax.jit, static_argnums=0)
def advance(
    net: TableNet,
    problem: Problem,
    center: Any,
    tuning: langevin.Tuning,
    state: langevin.State,
    batches: Any,
    noise: Any,
) -> tuple[langevin.State, langevin.Info]:
    """The state after ``batches``, (block, step, row), with ``noise`` for each block."""

    def block(state: langevin.State, inputs: Any) -> tuple[langevin.State, langevin.Info]:
        rows, fresh = inputs

        def on_batch(offset: Any, step: Any) -> tuple[Any, Any]:
            return potential(net, problem, center + offset, rows[step])

        return langevin.advance(JAX, on_batch, tuning, state, fresh, len(rows))

    return jax.lax.scan(block, state, (batches, noise))
