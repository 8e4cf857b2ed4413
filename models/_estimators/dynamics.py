"""How a table's net is trained and sampled: pure functions, compiled once for many tables.

The chain is underdamped Langevin dynamics on mini-batches, reflected at the wall. It has no
Metropolis test, which would need all the rows at every step. Each weight's step is divided by the
running root mean square of its gradient, and that estimate jumps to meet any sudden large
gradient. So a kick is bounded, and a chain cannot blow up however little noise the table has.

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

from pp_bounded._sampler import flight
from pp_bounded._sampler.scale import Scale

from .net import PRIOR_MEANS, TableNet

# The share of the velocity that outlasts each block of steps; the rest is drawn afresh.
_PERSISTENCE = 0.96
_MEMORY_STEPS = 1000
_LARGEST_KICK = 5.5


class Problem(NamedTuple):
    """A table and its prior, padded to a size that other tables share.

    Attributes:
        row_weights: What a row counts for in a batch. Zero for padding.
        rounding: The variance that rounding has added to each target.
        prior_sds: For each weight. Zero for padding, which neither moves nor counts.
        class_mask: Added to the logits, to rule out the padding's classes.
        batch_noise: The variance of a batch's gradient, over that of all the rows' gradient.
    """

    x: Any
    y: Any
    row_weights: Any
    rounding: Any
    prior_sds: Any
    class_mask: Any
    batch_noise: Any


class State(NamedTuple):
    particle: flight.Particle
    squared_gradient: Any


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


def _fly(particle: flight.Particle, time: Any, radius: Any, metric: Scale) -> flight.Particle:
    """Few steps meet the wall, and aiming at it would add a quarter to the time of each."""
    ball = Scale(1.0)

    def reflected() -> flight.Particle:
        start = particle._replace(slack=radius**2 - particle.offset @ particle.offset)
        leg = jax.lax.while_loop(
            lambda leg: leg.leaves & (leg.particle.contacts - start.contacts < flight.MAX_BOUNCES),
            lambda leg: flight.bounce(jnp, leg, ball, metric),
            flight.first_leg(jnp, start, time, radius, ball, metric),
        )
        return flight.land(leg._replace(time=jnp.where(leg.leaves, 0, leg.time)))

    free = flight.fly_freely(particle, time, ball, metric)
    return jax.lax.cond(free.offset @ free.offset > radius**2, reflected, lambda: free)


@partial(jax.jit, static_argnums=0)
def advance(
    net: TableNet,
    problem: Problem,
    center: Any,
    radius: Any,
    step_size: Any,
    state: State,
    batches: Any,
    noise: Any,
) -> tuple[State, Any]:
    """The state after ``batches``, (block, step, row), and the mean potential on the way.

    ``noise`` is standard normal, (block, weight).
    """

    def step(state: State, rows: Any) -> tuple[State, Any]:
        particle, squares = state
        value, gradient = potential(net, problem, center + particle.offset, rows)
        squares += (gradient**2 - squares) / _MEMORY_STEPS
        squares = jnp.maximum(squares, (gradient / _LARGEST_KICK) ** 2)
        # At equilibrium the gradient's variance is the curvature, of which the prior gives 1.
        metric = (problem.prior_sds > 0) * jax.lax.rsqrt(squares / problem.batch_noise + 1)
        kicked = particle._replace(velocity=particle.velocity - step_size * metric * gradient)
        return State(_fly(kicked, step_size, radius, Scale(metric)), squares), value

    def block(state: State, inputs: Any) -> tuple[State, Any]:
        rows, fresh = inputs
        velocity = _PERSISTENCE * state.particle.velocity + math.sqrt(1 - _PERSISTENCE**2) * fresh
        state = state._replace(particle=state.particle._replace(velocity=velocity))
        return jax.lax.scan(step, state, rows)

    state, values = jax.lax.scan(block, state, (batches, noise))
    return state, values.mean()
