"""How a table's net is trained and sampled: pure functions, compiled once for many tables.

The chain is underdamped Langevin dynamics on mini-batches, with the core's kick, flight and wall.
It is not the core's transition, whose Metropolis test would need all the rows, and whose metric is
fixed after the warm-up. Here each weight's step is divided by the running root mean square of its
gradient, and that estimate jumps to meet any sudden large gradient. So a kick is bounded, and a
chain cannot blow up however little noise the table has.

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
from pp_bounded._placement.region import Region
from pp_bounded._sampler import boundary
from pp_bounded._sampler.energy import kick, refresh
from pp_bounded._sampler.flight import Particle, fly_freely
from pp_bounded._sampler.harmonic import leapfrog
from pp_bounded._sampler.scale import Scale

from .net import PRIOR_MEANS, TableNet

_WALL = boundary.choose("reflect", isotropic=False, fitted=False)
# The velocity is renewed in part before each block of steps, and 1/e of it outlasts this many.
_MEMORY_BLOCKS = 25
_MEMORY_STEPS = 1000
_LARGEST_KICK = 5.5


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


class Tuning(NamedTuple):
    """What is fixed for one chain.

    Attributes:
        moving: 1 for each weight that is sampled, and otherwise 0.
        gradient_variance: Of a batch's gradient at equilibrium, in units of the curvature.
    """

    center: Any
    radius: Any
    step_size: Any
    moving: Any
    gradient_variance: Any


class State(NamedTuple):
    particle: Particle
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


def _fly(particle: Particle, time: Any, region: Region, metric: Scale) -> Particle:
    """Few steps meet the wall, and aiming at it would add a quarter to the time of each."""

    def reflected() -> Particle:
        start = particle._replace(slack=region.radius**2 - particle.offset @ particle.offset)
        no_noise: Any = None
        end = _WALL.fly(JAX, region, metric, start, leapfrog(time), no_noise).particle
        return JAX.select(end.slack < 0, start, end)

    free = fly_freely(particle, time, region.shape, metric)
    return jax.lax.cond(free.offset @ free.offset > region.radius**2, reflected, lambda: free)


@partial(jax.jit, static_argnums=0)
def advance(
    net: TableNet, problem: Problem, tuning: Tuning, state: State, batches: Any, noise: Any
) -> tuple[State, Any]:
    """The state after ``batches``, (block, step, row), and the mean potential on the way.

    ``noise``, (block, weight), is Gaussian with the temperature for its variance.
    """
    center, radius, step_size, moving, gradient_variance = tuning
    region = Region(center, Scale(1.0), radius)

    def step(state: State, rows: Any) -> tuple[State, Any]:
        particle, squares = state
        value, gradient = potential(net, problem, center + particle.offset, rows)
        squares += (gradient**2 - squares) / _MEMORY_STEPS
        squares = jnp.maximum(squares, (gradient / _LARGEST_KICK) ** 2)
        # One over the root of the curvature, of which the prior gives 1.
        metric = moving * jax.lax.rsqrt(squares / gradient_variance + 1)
        kicked = particle._replace(velocity=kick(particle.velocity, metric * gradient, step_size))
        return State(_fly(kicked, step_size, region, Scale(metric)), squares), value

    def block(state: State, inputs: Any) -> tuple[State, Any]:
        rows, fresh = inputs
        velocity = refresh(jnp, state.particle.velocity, fresh, jnp.asarray(_MEMORY_BLOCKS))
        state = state._replace(particle=state.particle._replace(velocity=velocity))
        return jax.lax.scan(step, state, rows)

    state, values = jax.lax.scan(block, state, (batches, noise))
    return state, values.mean()
