"""A step that is exact for a Gaussian, with or without a wall.

In the metric's coordinates a Gaussian is a spring of frequency ω. Its motion over a time ε is
exactly a kick of length tan(ωε/2)/ω, a straight flight of length sin(ωε)/ω, and the same kick.
With those two lengths in place of ε/2 and ε, a step errs only by what is not Gaussian.

At a binding wall that is not enough, because the kicks push a particle off the wall that the
flight should have held it to. So a second spring, about the centre, is fitted to the force along
the wall's normal. Its part of both kicks is undone, and the particle moves on it from one contact
with the wall to the next. Each contact draws the speed along the normal anew, which is what mixes
the distance from the wall. Like a mirror, such a wall leaves the law of position and velocity
unchanged.
"""

import math
from typing import NamedTuple

from .backend import Backend, Noise
from .flight import MAX_BOUNCES, Particle, anchor
from .region import Region
from .scale import Array, Namespace, Scale, dot

WIDEST_TURN = 2.2
"""The most that ωε may be. At π the kicks would be infinite."""


class Step(NamedTuple):
    """The lengths of a step's ``kick`` and ``flight``.

    A fitted step has an oscillation that stands in for the flight at the wall. That has a
    ``frequency`` and lasts a ``time``, between two pushes of ``undo`` · position.
    """

    kick: Array
    flight: Array
    frequency: Array = None
    time: Array = None
    undo: Array = None


def leapfrog(time: Array) -> Step:
    return Step(time / 2, time)


def fitted(xp: Namespace, time: Array, frequency: Array, at_wall: Array = None) -> Step:
    """The step of length ``time`` for a spring of this ``frequency``.

    ``at_wall`` is the force along the wall's normal, as a share of that spring's about the centre.
    """
    # Below the floor the step is the leapfrog's to within rounding.
    turn = xp.clip(frequency * time, min=1e-4, max=WIDEST_TURN)
    kick, flight = time * xp.tan(turn / 2) / turn, time * xp.sin(turn) / turn
    if at_wall is None:
        return Step(kick, flight)
    # The pushes cancel the kicks along the normal if undo = kick·ω²·at_wall. With a turn through
    # θ between them they make the straight flight if undo·flight = 2·sin²(θ/2).
    sine = xp.clip(xp.sqrt(at_wall) * xp.sin(turn / 2), min=5e-5, max=math.sin(WIDEST_TURN / 2))
    angle = 2 * xp.asin(sine)
    rate = xp.sin(angle) / flight
    return Step(kick, flight, rate, angle / rate, 2 * sine**2 / flight)


class _Arc(NamedTuple):
    """An arc from ``offset``, which moves at ``heading``, with ``time`` to go.

    ``outward`` is offset·heading, and ``excess`` is ‖heading‖² − ω²R². After a turn of ωt the
    slack is slack·c² − 2·outward·c·s − excess·s², with c = cos ωt and s = sin(ωt)/ω.
    """

    offset: Array
    heading: Array
    slack: Array
    outward: Array
    excess: Array
    time: Array
    contacts: Array


def _time_to_wall(xp: Namespace, arc: _Arc, frequency: Array) -> Array:
    discriminant = arc.outward**2 + arc.excess * arc.slack
    root = xp.sqrt(xp.abs(discriminant))
    # The root of a quadratic in tan(ωt)/ω, in whichever form does not cancel.
    leaving = arc.outward > 0
    above = xp.where(leaving, arc.slack, root - arc.outward)
    below = xp.where(leaving, root + arc.outward, arc.excess)
    return xp.where(discriminant > 0, xp.atan2(frequency * above, below) / frequency, xp.inf)


def _along(xp: Namespace, arc: _Arc, time: Array, frequency: Array) -> tuple[Array, Array, Array]:
    """The offset, heading and slack after ``time``."""
    c, s = xp.cos(frequency * time), xp.sin(frequency * time) / frequency
    return (
        c * arc.offset + s * arc.heading,
        c * arc.heading - frequency**2 * s * arc.offset,
        arc.slack * c**2 - s * (2 * arc.outward * c + arc.excess * s),
    )


def fly(
    backend: Backend, region: Region, metric: Scale, particle: Particle, step: Step, noise: Noise
) -> tuple[Particle, Array]:
    """The flight of one step inside the wall, and the kinetic energy that it added.

    What the wall adds or takes is left out of that, as a refreshment's is.
    """
    xp, shape, frequency = backend.xp, region.shape, step.frequency
    x, v = particle.offset, particle.velocity
    heading = shape.solve(metric.times(v))
    xx, xh, hh = dot(xp, x, x), dot(xp, x, heading), dot(xp, heading, heading)
    slack, inward = anchor(xp, particle.slack, xx, region.radius)
    undo, rim = step.undo, (frequency * region.radius) ** 2
    excess = hh + undo * (2 * xh + undo * xx) - rim
    first = _Arc(x, heading, slack, xh + undo * xx, excess, step.time, particle.contacts)

    def straight() -> tuple[Particle, Array]:
        """Two pushes and the arc between them come to this, unless the arc meets the wall."""
        end = xp.clip(slack - step.flight * (2 * xh + step.flight * hh), min=0)
        return Particle(inward * x + step.flight * heading, v, end, first.contacts), 0 * xx

    def bounce(state: tuple[_Arc, Array]) -> tuple[_Arc, Array]:
        arc, elapsed = state
        offset, heading, _ = _along(xp, arc, elapsed, frequency)
        normal = metric.transpose_times(shape.transpose_solve(offset))
        squared = dot(xp, normal, normal)
        # What crosses a surface does so with Rayleigh's law of speed.
        outward = -xp.sqrt(-2 * xp.log(noise.at_wall(arc.contacts)) * squared)
        push = (outward - dot(xp, offset, heading)) / squared
        heading = heading + push * shape.solve(metric.times(normal))
        excess = dot(xp, heading, heading) - rim
        arc = _Arc(offset, heading, 0 * xx, outward, excess, arc.time - elapsed, arc.contacts + 1)
        return arc, _time_to_wall(xp, arc, frequency)

    def running(state: tuple[_Arc, Array]) -> Array:
        arc, elapsed = state
        return (elapsed < arc.time) & (arc.contacts - first.contacts < MAX_BOUNCES)

    def along_the_wall() -> tuple[Particle, Array]:
        arc = first._replace(offset=inward * x, heading=heading + undo * x)
        arc, elapsed = backend.while_loop(running, bounce, (arc, until))
        offset, last, end = _along(xp, arc, arc.time, frequency)
        y0, y1, v1 = (metric.solve(shape.times(a)) for a in (x, offset, last))
        undone = undo * (y0 * (v + undo / 2 * y0) + y1 * (v1 + undo / 2 * y1))
        work = xp.sum(undone - frequency**2 / 2 * (y1 - y0) * (y1 + y0))
        end = xp.where(elapsed < arc.time, -1, xp.clip(end, min=0))
        return Particle(offset, v1 + undo * y1, end, arc.contacts), work

    until = _time_to_wall(xp, first, frequency)
    return backend.cond(until < step.time, along_the_wall, straight)
