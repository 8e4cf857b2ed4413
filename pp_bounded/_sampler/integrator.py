"""A step that is halved until it keeps the energy, one gradient at a time.

The halving is that of WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, 2025). It lets one chain
cross both the mouth and the neck of a funnel, and costs nothing where a whole step will do. It is
a state, and no loop of its own, so the model is compiled once and no chain waits for another.
"""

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

MAX_PARTS = 2048
"""A trajectory whose steps are cut into more parts than this diverges. So does its reverse."""

_ROUGH = MAX_PARTS / 32
"""What a leap at the last depth counts for, if it still fails. Few cross jumps, but where there is
only rounding all fail, and the trajectory should end soon."""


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
        return (height > 2 * at.slope.shape[-1] + 100) & (at.error < 2 * height)


class Phase(NamedTuple):
    """A particle with the energy and slope at its place, and what the kicks have added so far."""

    particle: Particle
    energy: Energy
    slope: Array
    error: Array

    def reversed(self) -> "Phase":
        return self._replace(particle=self.particle._replace(velocity=-self.particle.velocity))


class Halving(NamedTuple):
    """An attempt to go from ``origin`` in ``parts`` leaps of this ``step``, with ``left`` to go.

    A step from ``start`` is tried in 1, 2, 4, … parts until the energy's ``gain`` stays within the
    tolerance. That number is then ``chosen``, and each smaller one is tried on the way back.
    Between steps ``parts`` is one and ``chosen`` zero. ``halved`` counts the steps that were not
    taken whole, and ``extra_parts`` the parts that they were cut into.
    """

    start: Phase
    origin: Phase
    step: Step
    parts: Array
    left: Array
    chosen: Array
    gain: Array
    lowest: Array
    highest: Array
    halved: Array
    extra_parts: Array

    @classmethod
    def before(cls, trajectory: Trajectory, start: Phase, zero: Array) -> "Halving":
        step = Step(trajectory.step.kick + zero, trajectory.step.flight + zero)
        return cls(start, start, step, zero + 1, zero + 1, *[zero] * 6)

    @property
    def between_steps(self) -> Array:
        return (self.parts == 1) & (self.chosen == 0)


def after_leap(
    backend: Backend,
    trajectory: Trajectory,
    halving: Halving,
    before: Phase,
    after: Phase,
    idle: Array,
) -> tuple[Phase, Halving]:
    """Where the next leap begins. The leap of an ``idle`` chain is never halved.

    If fewer parts would do on the way back, the step is not its own inverse. The particle then
    turns round at the start, which is. So it does where the density is zero, which no halving
    would mend. Either way volume is kept, so the Metropolis test stays exact.
    """
    xp, fresh = backend.xp, halving.between_steps
    rise = xp.sum(after.energy.terms - before.energy.terms)
    gain = halving.gain + (own := after.error - before.error + rise)
    whole = fresh & ((xp.abs(gain) < TOLERANCE) | trajectory.has_fallen(xp, after)) | idle

    def halved(both: tuple[Phase, Halving]) -> tuple[Phase, Halving]:
        """This leaves a whole step as it is, because chains in lockstep all come here."""
        after, (start, origin, _, parts, left, chosen, _, lowest, highest, count, extra) = both
        begins = fresh & ~whole
        start, origin = (backend.select(begins, before, old) for old in (start, origin))
        lowest, highest = xp.minimum(lowest, gain), xp.maximum(highest, gain)
        barred = (rise == xp.inf) & xp.isfinite(xp.sum(after.slope))
        finest = parts == 2**MAX_HALVINGS
        holds = ((highest - lowest < TOLERANCE) | finest | whole) & ~barred
        lost = holds & ~xp.isfinite(gain)
        going = holds & (left > 1) & ~lost
        arrived = holds & (left == 1) & ~lost
        choosing = arrived & (chosen == 0) & ~whole
        turning = barred | (arrived & (chosen > 0))
        checked = ~holds & ~barred & (2 * parts == chosen)
        over = turning | checked | lost | whole

        origin = backend.select(choosing, after.reversed(), origin)
        at = backend.select(going | whole, after, backend.select(turning, start, origin))
        sign = xp.where(turning | checked, -1.0, 1.0)
        at = at._replace(particle=at.particle._replace(velocity=sign * at.particle.velocity))
        extra = extra + xp.where(choosing, parts - 1, 0)
        extra = extra + xp.where(finest & (xp.abs(own) > TOLERANCE / 3), _ROUGH, 0)
        at = at._replace(error=xp.where(lost | (extra > MAX_PARTS), xp.inf, at.error))
        chosen = xp.where(over, 0, xp.where(choosing, parts, chosen))
        parts = xp.where(going, parts, xp.where(over | choosing, 1, 2 * parts))
        step = harmonic.fitted(xp, trajectory.step_size / parts, trajectory.frequency)
        left = xp.where(going, left - 1, parts)
        so_far, lowest, highest = (xp.where(going, value, 0) for value in (gain, lowest, highest))
        return at, Halving(
            start, origin, step, parts, left, chosen, so_far, lowest, highest, count + begins, extra
        )

    return backend.when(~whole, halved, (after, halving))
