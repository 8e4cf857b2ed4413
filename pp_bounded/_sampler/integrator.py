"""One step of a trajectory: taken whole, or halved until it keeps the energy.

The halving is that of WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, 2025). It lets one chain
cross both the mouth and the neck of a funnel, and costs nothing where a whole step will do.
"""

from collections.abc import Callable
from typing import NamedTuple

from . import harmonic
from .backend import Backend, Energy
from .flight import Particle
from .harmonic import Step
from .scale import Array, Namespace

TOLERANCE = 1.5
"""How far the energy may range during a step."""

MAX_HALVINGS = 9
"""At this depth a step is taken whatever its error, so that a jump of the density can be passed."""


class Trajectory(NamedTuple):
    """``num_steps`` steps, which each stand for a time ``step_size``.

    ``frequency`` is that of the spring to which they are fitted, if they are. ``summit`` is the
    potential at the start, if the trajectory may be a fall, and −∞ once the warm-up is over.
    """

    step_size: Array
    num_steps: int | Array
    step: Step
    frequency: Array = None
    summit: Array = None

    def has_fallen(self, xp: Namespace, at: "Phase") -> Array:
        """Whether the chain was far above the posterior's mass, and has come down towards it.

        Among the mass a trajectory turns about d/2 of potential into speed. Only a minute step
        would keep the energy of a far longer fall, and in float32 it would not move at all. So
        the error of a fall is judged against its height.
        """
        if self.summit is None:
            return False
        height = self.summit - xp.sum(at.energy.terms)
        return (height > 2 * at.slope.shape[0] + 100) & (at.error < 2 * height)


class Phase(NamedTuple):
    """A particle with the energy and slope at its place, and what the kicks have added so far."""

    particle: Particle
    energy: Energy
    slope: Array
    error: Array

    def reversed(self) -> "Phase":
        return self._replace(particle=self.particle._replace(velocity=-self.particle.velocity))


class Taken(NamedTuple):
    """A step's end, the number of parts that it was cut into, and the gradients that it cost."""

    end: Phase
    parts: Array | int = 1
    cost: Array | int = 1


Leap = Callable[[Phase, Step], Phase]
"""Half a kick, a flight and half a kick."""

Integrator = Callable[[Backend, Leap, Trajectory, Phase], Taken]


def whole(backend: Backend, leap: Leap, trajectory: Trajectory, start: Phase) -> Taken:
    return Taken(leap(start, trajectory.step))


def _gain(xp: Namespace, start: Phase, end: Phase) -> Array:
    return end.error - start.error + xp.sum(end.energy.terms - start.energy.terms)


class _Attempt(NamedTuple):
    end: Phase
    lowest: Array
    highest: Array
    cost: Array


def _in_parts(
    backend: Backend, leap: Leap, trajectory: Trajectory, start: Phase, parts: Array
) -> tuple[_Attempt, Array]:
    """The step in so many parts, and whether that will do. If not, it is broken off early."""
    xp, zero = backend.xp, 0 * trajectory.step_size
    time = trajectory.step_size / xp.astype(parts, zero.dtype)
    step = harmonic.fitted(xp, time, trajectory.frequency, zero + 1)
    finest = parts == 2**MAX_HALVINGS

    def advance(so_far: _Attempt) -> _Attempt:
        end = leap(so_far.end, step)
        gain = _gain(xp, start, end)
        lowest, highest = xp.minimum(so_far.lowest, gain), xp.maximum(so_far.highest, gain)
        return _Attempt(end, lowest, highest, so_far.cost + 1)

    def holds(so_far: _Attempt) -> Array:
        return so_far.highest - so_far.lowest < xp.where(finest, xp.inf, zero + TOLERANCE)

    attempt = backend.while_loop(
        lambda so_far: (so_far.cost < parts) & holds(so_far),
        advance,
        _Attempt(start, zero, zero, 0 * parts),
    )
    return attempt, holds(attempt) | finest


class _Search(NamedTuple):
    """The next attempt's ``origin`` and ``parts``. ``chosen`` is zero on the way forward."""

    origin: Phase
    parts: Array
    chosen: Array
    reversible: Array
    cost: Array


def halving(backend: Backend, leap: Leap, trajectory: Trajectory, start: Phase) -> Taken:
    """The step in the fewest parts that keep the energy.

    If fewer would do on the way back, the step is not its own inverse. The particle then turns
    round where it is, which is. Either way volume is kept, so the Metropolis test stays exact.
    """
    xp, end = backend.xp, leap(start, trajectory.step)
    rough = ~((xp.abs(_gain(xp, start, end)) < TOLERANCE) | trajectory.has_fallen(xp, end))
    one = xp.astype(0 * trajectory.step_size + 1, xp.int32)

    def advance(search: _Search) -> _Search:
        attempt, smooth = _in_parts(backend, leap, trajectory, search.origin, search.parts)
        cost = search.cost + attempt.cost
        back = _Search(attempt.end.reversed(), one, search.parts, search.reversible, cost)
        finer = search._replace(parts=2 * search.parts, reversible=~smooth, cost=cost)
        return backend.select(smooth & (search.chosen == 0), back, finer)

    def halved() -> Taken:
        search = backend.while_loop(
            lambda search: search.reversible & (search.parts != search.chosen),
            advance,
            _Search(start, 2 * one, 0 * one, rough, one),
        )
        arrived = backend.select(search.reversible, search.origin, start).reversed()
        return Taken(arrived, search.chosen, search.cost)

    return backend.cond(rough, halved, lambda: Taken(end, one, one))
