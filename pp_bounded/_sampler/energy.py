"""Kicks, velocity refreshment and the Metropolis test of a Langevin trajectory.

A step is half a kick, a flight and half a kick. Flights and refreshments keep the law of the
velocity, so ΔH is the change of potential plus the kinetic energy that the kicks added. With one
step and no wall, e^−ΔH is the ratio in the paper's Eq. 12.
"""

import math
from typing import NamedTuple

from .scale import Array, Namespace

DIVERGENCE = 1000.0
"""The energy error past which a proposal counts as divergent, as in NumPyro and Stan."""


def kick(velocity: Array, slope: Array, time: Array) -> Array:
    """Accelerate down ``slope``, the potential's gradient in the metric's coordinates."""
    return velocity - time * slope


def work(xp: Namespace, velocity: Array, slope: Array, time: Array) -> Array:
    """½‖v‖² − ½‖v + t·slope‖²: what a kick added that ended at ``velocity``.

    A negative time gives minus what a kick adds that begins there. The terms are differences
    already, so no two large sums are subtracted.
    """
    return -time * xp.sum(slope * (velocity + 0.5 * time * slope))


def refresh(xp: Namespace, velocity: Array, noise: Array, num_steps: Array | int) -> Array:
    """The velocity, partly renewed between two steps.

    About 1/e of it survives a trajectory, which damps resonances and leaves the motion ballistic.
    """
    kept = xp.exp(-1 / num_steps)
    return kept * velocity + xp.sqrt(1 - kept**2) * noise


def reach(xp: Namespace, step_size: Array, num_steps: Array) -> Array:
    """How far a unit of the first velocity, worn down by ``refresh``, carries a free particle."""
    return step_size * math.expm1(-1) / xp.expm1(-1 / num_steps)


class Verdict(NamedTuple):
    """The outcome of the Metropolis test."""

    accepted: Array
    probability: Array
    diverging: Array


def judge(
    xp: Namespace, energy_change: Array, inside: Array, uniform: Array, *, adjusted: bool = True
) -> Verdict:
    """Accept with probability min(1, e^−ΔH), or always if not ``adjusted``.

    A proposal that is not finite, or not ``inside`` the region, is never accepted. Meeting the
    wall is no divergence.
    """
    finite = xp.isfinite(energy_change)
    excess = xp.clip(energy_change, min=0) if adjusted else xp.zeros_like(energy_change)
    probability = xp.where(finite & inside, xp.exp(-excess), 0)
    return Verdict(uniform < probability, probability, inside & (~finite | (excess > DIVERGENCE)))
