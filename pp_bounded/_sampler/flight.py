"""Free flight inside a ball, with what happens at its wall.

Reflection reverses and keeps volume, so the Metropolis test around it stays exact. In high
dimensions draws lie about R/d from the wall, closer than float32 can tell from ‖x‖². So a particle
carries its slack, R² − ‖x‖², and every flight updates it from small differences.
"""

from typing import NamedTuple

from .scale import Array, Namespace, Scale, dot

MAX_BOUNCES = 1000
"""A flight with more reflections is rejected. So is its reverse, which keeps the chain exact."""


class Particle(NamedTuple):
    """A point with a velocity, and the number of times that it has met the wall."""

    offset: Array
    velocity: Array
    slack: Array
    contacts: Array


def anchor(xp: Namespace, slack: Array, squared: Array, radius: Array) -> tuple[Array, Array]:
    """Tie the slack to the measured ‖x‖², so that rounding cannot move the wall over time.

    Returns the slack and a factor that takes an offset which rounding left outside back in.
    """
    tolerance = 4 * xp.finfo(squared.dtype).eps
    low, high = radius**2 * (1 - tolerance) - squared, radius**2 * (1 + tolerance) - squared
    slack = xp.clip(xp.minimum(xp.maximum(slack, low), high), min=0)
    inward = xp.where(high < 0, radius / xp.sqrt(xp.where(high < 0, squared, 1)), 1)
    return slack, inward


def fly_in_ball(xp: Namespace, particle: Particle, time: Array, radius: Array) -> Particle:
    """Fly for ``time`` with any number of reflections, in O(d).

    The flight stays in one plane, along chords of half length h at distance p from the centre,
    and each reflection turns the picture by 2·atan2(h, p). ``radius`` may be infinite.
    """
    x, v = particle.offset, particle.velocity
    xx, xv, vv = dot(xp, x, x), dot(xp, x, v), dot(xp, v, v)
    limits = xp.finfo(xx.dtype)
    slack, inward = anchor(xp, particle.slack, xx, radius)
    straight_slack = slack - time * (2 * xv + time * vv)
    hits = straight_slack < 0

    speed = xp.where(hits, xp.sqrt(vv), 1)
    along = xv / speed
    miss = xp.sqrt(xp.clip(xx - along**2, min=0))
    # A particle that slides along the wall has h = 0; the floor gives the limit, an arc.
    half = xp.sqrt(xp.where(hits, slack + along**2 + limits.eps**2 * xx, 1))
    reach = along + speed * time
    count = xp.where(hits, xp.clip(xp.floor((reach + half) / (2 * half)), min=1), 0)
    end = xp.minimum(xp.maximum(reach - 2 * half * count, -half), half)

    # Near the centre the turn is close to nπ. Taking that part out keeps sin/p accurate, and
    # everything below is even in p, so p's own rounding error does not matter.
    central = miss < half
    sign = xp.where(central, 1 - 2 * (count % 2), 1)
    miss = xp.maximum(miss, limits.eps * half)
    turn = 2 * count * xp.where(central, -xp.atan2(miss, half), xp.atan2(half, miss))
    cos, sin = sign * xp.cos(turn), sign * xp.sin(turn)

    # The new offset and velocity as combinations of the old ones.
    x_from_x = xp.where(hits, cos - end * sin / miss, 1)
    x_from_v = xp.where(hits, (miss * sin + end * cos - along * x_from_x) / speed, time)
    v_from_x = xp.where(hits, -speed * sin / miss, 0)
    v_from_v = xp.where(hits, cos + along * sin / miss, 1)
    return Particle(
        inward * x_from_x * x + inward * x_from_v * v,
        v_from_x * x + v_from_v * v,
        xp.where(hits, (half - end) * (half + end), straight_slack),
        particle.contacts + count,
    )


class Leg(NamedTuple):
    """The straight part of a flight that begins at ``particle`` with ``time`` to go."""

    particle: Particle
    time: Array
    heading: Array
    outward: Array
    squared_speed: Array

    @property
    def final_slack(self) -> Array:
        return self.particle.slack - self.time * (2 * self.outward + self.time * self.squared_speed)

    @property
    def leaves(self) -> Array:
        return self.final_slack < 0


def first_leg(
    xp: Namespace, particle: Particle, time: Array, radius: Array, shape: Scale, metric: Scale
) -> Leg:
    """Aim a flight in which the offset moves at shape⁻¹ · metric · velocity.

    The back end then calls :func:`bounce` while the leg ``leaves``, and :func:`land` at the end.
    """
    x = particle.offset
    heading = shape.solve(metric.times(particle.velocity))
    slack, inward = anchor(xp, particle.slack, dot(xp, x, x), radius)
    particle = particle._replace(offset=inward * x, slack=slack)
    return Leg(particle, time, heading, dot(xp, x, heading), dot(xp, heading, heading))


def bounce(xp: Namespace, leg: Leg, shape: Scale, metric: Scale) -> Leg:
    """Fly to the wall and mirror the velocity in it."""
    x, v, slack, contacts = leg.particle
    outward = xp.sqrt(leg.outward**2 + leg.squared_speed * slack)
    # The root of a quadratic, in whichever form does not cancel.
    leaving = leg.outward > 0
    elapsed = xp.where(leaving, slack, outward - leg.outward) / xp.where(
        leaving, outward + leg.outward, leg.squared_speed
    )
    x = x + elapsed * leg.heading
    normal = metric.transpose_times(shape.transpose_solve(x))
    v = v - 2 * dot(xp, v, normal) / dot(xp, normal, normal) * normal
    heading = shape.solve(metric.times(v))
    particle = Particle(x, v, xp.zeros_like(slack), contacts + 1)
    return Leg(particle, leg.time - elapsed, heading, -outward, dot(xp, heading, heading))


def land(leg: Leg) -> Particle:
    """The end of the leg. Its slack is negative if that lies outside the region."""
    offset = leg.particle.offset + leg.time * leg.heading
    return leg.particle._replace(offset=offset, slack=leg.final_slack)


def fly_freely(particle: Particle, time: Array, shape: Scale, metric: Scale) -> Particle:
    """Fly as if there were no wall, and leave the slack as it was."""
    heading = shape.solve(metric.times(particle.velocity))
    return particle._replace(offset=particle.offset + time * heading)


def project(xp: Namespace, leg: Leg, radius: Array, shape: Scale, metric: Scale) -> Particle:
    """The paper's Algorithm 1: pull an end point that lies outside onto the wall. Biased.

    The velocity returned is the one that flies straight to the new point. With it, the energy
    test is the Gaussian Metropolis ratio that the paper evaluates there.
    """
    x, v, slack, contacts = land(leg)
    outside = slack < 0
    factor = xp.where(outside, radius / xp.sqrt(xp.where(outside, dot(xp, x, x), 1)), 1)
    return Particle(
        factor * x,
        v + metric.solve(shape.times((factor - 1) * x)) / leg.time,
        xp.clip(slack, min=0),
        contacts + xp.astype(outside, contacts.dtype),
    )
