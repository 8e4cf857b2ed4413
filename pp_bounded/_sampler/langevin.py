"""Underdamped Langevin dynamics on mini-batches, for posteriors too large for the exact kernel.

No step is tested, because a Metropolis test would need all the rows. Each weight's step is divided
by the running root mean square of its gradient, and that estimate jumps to meet any sudden large
gradient. So a kick is bounded, and a chain cannot blow up however sharp the posterior is. The bias
shrinks with the step, and is largest where the wall binds hard.

A point is a flat offset from the chain's centre, in prior sds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from . import boundary
from .backend import Backend
from .energy import kick, refresh
from .flight import Particle, fly_freely
from .harmonic import leapfrog
from .region import Region
from .scale import Array, Namespace, Scale, dot

_WALL = boundary.choose("reflect", isotropic=False, fitted=False)
_STEP_SIZE = 0.06
_LARGEST_KICK = 5.5
# 1/e of the velocity, and of the mean squared gradient, outlasts this many steps.
_VELOCITY_MEMORY, _GRADIENT_MEMORY = 250, 1000

Potential = Callable[[Array, Array], tuple[Array, Array]]
"""From an offset and a step's number to a batch's estimate of −log π, and of its gradient."""


class Tuning(NamedTuple):
    """What is fixed for one chain, whose target is π^(1 / ``temperature``).

    Attributes:
        batch_noise: The variance that taking a batch adds to the gradient, in units of the
            curvature. For equally weighted rows it is rows / batch size − 1.
        radius: Of a reflecting wall around the centre, or None for no wall.
        moving: 1 for each weight that is sampled, and 0 for each that is held.
    """

    step_size: Array
    temperature: Array = 1.0
    batch_noise: Array = 0.0
    radius: Array | None = None
    moving: Array = 1.0


class State(NamedTuple):
    offset: Array
    velocity: Array
    squared_gradient: Array


class Info(NamedTuple):
    """The mean of the potential's estimates on the way, and the number of reflections."""

    potential: Array
    contacts: Array


def default_step_size(batch_noise: float) -> float:
    """The batches' noise heats the chain in proportion to the step's square."""
    return _STEP_SIZE * min(1, math.sqrt(2 / (1 + batch_noise)))


def at_rest(xp: Namespace, squared_gradient: Array) -> State:
    """A chain at its centre, given the mean square of some batches' gradients near there."""
    return State(xp.zeros_like(squared_gradient), xp.zeros_like(squared_gradient), squared_gradient)


def _fly(backend: Backend, tuning: Tuning, particle: Particle, metric: Scale) -> Particle:
    """Few steps meet the wall, and aiming at it would add a quarter to the time of each."""
    xp, radius, ball = backend.xp, tuning.radius, Scale(1.0)
    free = fly_freely(particle, tuning.step_size, ball, metric)
    if radius is None:
        return free

    def reflected() -> Particle:
        start = particle._replace(slack=radius**2 - dot(xp, particle.offset, particle.offset))
        region = Region(0.0, ball, radius)
        no_noise: Any = None
        end = _WALL.fly(backend, region, metric, start, leapfrog(tuning.step_size), no_noise)[0]
        return backend.select(end.slack < 0, start, end)

    return backend.cond(free.offset @ free.offset > radius**2, reflected, lambda: free)


def advance(
    backend: Backend, potential: Potential, tuning: Tuning, state: State, noise: Array, steps: int
) -> tuple[State, Info]:
    """Renew a part of the velocity from the standard normal ``noise``, and take some ``steps``.

    Ten steps suit most chains: drawing noise for each would cost as much as a small net's gradient.
    """
    xp = backend.xp

    def step(number: Array, carry: tuple[State, Info]) -> tuple[State, Info]:
        (offset, velocity, squares), (mean, contacts) = carry
        value, gradient = potential(offset, number)
        squares = squares + (gradient**2 - squares) / _GRADIENT_MEMORY
        squares = xp.maximum(squares, (gradient / _LARGEST_KICK) ** 2)
        # At equilibrium the gradient's variance is the curvature times this sum. The prior adds 1.
        curvature = squares / (tuning.batch_noise + tuning.temperature) + 1
        metric = tuning.moving / xp.sqrt(curvature)
        velocity = kick(velocity, metric * gradient, tuning.step_size)
        end = _fly(backend, tuning, Particle(offset, velocity, zero, contacts), Scale(metric))
        return State(end.offset, end.velocity, squares), Info(mean + value / steps, end.contacts)

    zero, memory = xp.zeros((), dtype=noise.dtype), xp.asarray(_VELOCITY_MEMORY / steps)
    velocity = refresh(xp, state.velocity, tuning.temperature**0.5 * noise, memory)
    return backend.repeat(steps, step, (state._replace(velocity=velocity), Info(zero, zero)))
