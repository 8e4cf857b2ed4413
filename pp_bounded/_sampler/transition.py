"""One Metropolis-adjusted Langevin trajectory in a region: a pure function of noise and point."""

from collections.abc import Callable
from typing import NamedTuple

from . import harmonic
from .backend import Backend, Density, Noise
from .boundary import Boundary
from .correction import Correction, Point
from .energy import Verdict, kick, refresh, work
from .flight import Particle
from .integrator import Halving, Phase, Trajectory, after_leap
from .region import Region
from .scale import Array, Namespace, Scale, dot

MAX_STEPS = 256
"""The most steps that ``num_steps="auto"`` takes per Metropolis test."""

_JITTER = 0.25


class Pace(NamedTuple):
    """What a warm-up finds besides the metric.

    Fitted steps divide a trajectory's ``duration`` evenly, and ``step_size`` is the longest that
    they may be. They are fitted to a ``frequency``, and to the share ``at_wall`` of its force.
    """

    step_size: Array
    duration: Array
    frequency: Array
    at_wall: Array


class Dynamics(NamedTuple):
    """The variant of the transition, which is chosen once for a chain.

    ``num_steps`` is None if it follows from the pace. Steps may be ``fitted`` to the target's
    curvature, as in ``harmonic``, and such steps may be ``halved``, as in ``integrator``.
    """

    boundary: Boundary
    correction: type[Correction]
    num_steps: int | None
    fitted: bool
    halved: bool

    def trajectory(self, xp: Namespace, pace: Pace, jitter: Array) -> Trajectory:
        """The next one. An adapted length varies at random, so that it cannot resonate."""
        step_size = pace.step_size
        if not self.fitted:
            steps = xp.clip(xp.floor(pace.duration / step_size + jitter), min=1, max=MAX_STEPS)
            return Trajectory(step_size, self.num_steps or steps, harmonic.leapfrog(step_size))
        time = pace.duration * (1 + _JITTER * (2 * jitter - 1))
        steps = xp.clip(xp.ceil(time / step_size), min=1, max=MAX_STEPS)
        step_size = xp.minimum(time / steps, step_size)
        step = harmonic.fitted(xp, step_size, pace.frequency, None if self.halved else pace.at_wall)
        return Trajectory(step_size, steps, step, pace.frequency)


class Info(NamedTuple):
    """What a transition reports.

    ``launch`` is its first velocity, ``end`` the proposed offset, and ``halved`` the number of its
    steps that were not taken whole.
    """

    verdict: Verdict
    moved: Array
    contacts: Array
    num_gradients: Array
    halved: Array
    kinetic_energy: Array
    launch: Array
    end: Array


class Path(NamedTuple):
    """A trajectory from ``start``, after so many ``steps``, which took so many ``leaps``."""

    trajectory: Trajectory
    start: Point
    launch: Array
    phase: Phase
    halving: Halving | None
    steps: Array
    leaps: Array


class Transition(NamedTuple):
    """Propose a trajectory's steps, and accept them all or none.

    The target is restricted further to the offsets that ``admits`` allows. One chain calls this.
    Chains in lockstep call its stages, since their trajectories do not end together.
    """

    dynamics: Dynamics
    density: Density
    region: Region
    metric: Scale
    admits: Callable[[Array], Array]

    def __call__(self, trajectory: Trajectory, point: Point, noise: Noise) -> tuple[Point, Info]:
        path = self.begin(trajectory, point, noise)
        if self.dynamics.num_steps == 1:
            return self.finish(self.leap(path, noise), noise)
        loop = self.density.backend.while_loop
        return self.finish(loop(self.running, lambda path: self.leap(path, noise), path), noise)

    def _correction(self, start: Point, noise: Noise) -> Correction:
        return self.dynamics.correction(self.density, self.region, self.metric, noise, start)

    def begin(self, trajectory: Trajectory, point: Point, noise: Noise) -> Path:
        xp = self.density.backend.xp
        zero = xp.zeros_like(point.slack)
        none = xp.astype(zero, xp.int32)
        launch = noise.normal(none)
        particle = Particle(point.offset, launch, xp.clip(point.slack, min=0), zero)
        phase = Phase(particle, *self._correction(point, noise).first(), zero)
        halving = Halving.before(trajectory, phase, zero) if self.dynamics.halved else None
        return Path(trajectory, point, launch, phase, halving, none, none)

    def running(self, path: Path) -> Array:
        xp, trajectory = self.density.backend.xp, path.trajectory
        particle, _, slope, error = path.phase
        ended = particle.slack < 0
        if trajectory.summit is not None:
            landed = trajectory.has_fallen(xp, path.phase) & (dot(xp, particle.velocity, slope) > 0)
            ended = ended | (landed & (path.halving is None or path.halving.between_steps))
        return (path.steps < trajectory.num_steps) & xp.isfinite(error) & ~ended

    def leap(self, path: Path, noise: Noise, idle: Array = False) -> Path:
        """Half a kick, a flight and half a kick, for one gradient."""
        backend, xp = self.density.backend, self.density.backend.xp
        trajectory, start, _, at, halving, steps, leaps = path
        correction, number = self._correction(start, noise), steps + 1
        step = trajectory.step if halving is None else halving.step

        before, slope = correction.before(at.particle.offset, number, at.energy, at.slope)
        kicked = at.particle._replace(velocity=kick(at.particle.velocity, slope, step.kick))
        flown, departure, added = self.dynamics.boundary.fly(
            backend, self.region, self.metric, kicked, step, noise
        )
        error = at.error + added + work(xp, departure, slope, step.kick)
        after, slope = correction.evaluate(flown.offset, number)
        error = error - work(xp, flown.velocity, slope, -step.kick)
        kicked = flown._replace(velocity=kick(flown.velocity, slope, step.kick))
        phase = Phase(kicked, after, slope, correction.after_step(error, before, after))

        # No step follows the last, and noise is a good part of a step's cost.
        renewing = number < trajectory.num_steps
        if halving is not None:
            phase, halving = after_leap(backend, trajectory, halving, at, phase, idle)
            over = halving.between_steps
            number, renewing = steps + over, renewing & over
        velocity = backend.cond(
            renewing,
            lambda: refresh(
                xp, phase.particle.velocity, noise.normal(number), trajectory.num_steps
            ),
            lambda: phase.particle.velocity,
        )
        phase = phase._replace(particle=phase.particle._replace(velocity=velocity))
        return path._replace(phase=phase, halving=halving, steps=number, leaps=leaps + 1)

    def finish(self, path: Path, noise: Noise) -> tuple[Point, Info]:
        backend, xp = self.density.backend, self.density.backend.xp
        trajectory, start, launch, phase, halving, _, leaps = path
        correction, error = self._correction(start, noise), phase.error
        end, velocity, slack, contacts = self.dynamics.boundary.finish(xp, start, phase.particle)
        if trajectory.summit is not None:
            error = xp.where(trajectory.has_fallen(xp, phase), 0, error)
        proposal, verdict = correction.judge(Point(end, slack, *phase.energy), error)
        moved = verdict.accepted & self.admits(end)
        kinetic = xp.where(moved, dot(xp, velocity, velocity), dot(xp, launch, launch)) / 2
        halved = xp.zeros_like(error) if halving is None else halving.halved
        info = Info(verdict, moved, contacts, correction.cost(leaps), halved, kinetic, launch, end)
        return backend.select(moved, proposal, start), info


def repeated(
    backend: Backend,
    move: Callable[[Point, Noise], tuple[Point, Info]],
    point: Point,
    noise: Noise,
    count: Array,
) -> tuple[Point, Info]:
    """``count`` transitions. The report is the last's, with the counts and divergences of all."""
    xp, zero = backend.xp, backend.xp.zeros_like(point.slack)
    no, none, vector = zero > 0, xp.astype(zero, xp.int32), point.offset

    def advance(so_far: tuple[Array, Point, Info]) -> tuple[Array, Point, Info]:
        number, point, earlier = so_far
        point, info = move(point, noise.repeat(number))
        diverging = info.verdict.diverging | earlier.verdict.diverging
        info = info._replace(
            verdict=info.verdict._replace(diverging=diverging),
            contacts=info.contacts + earlier.contacts,
            num_gradients=info.num_gradients + earlier.num_gradients,
        )
        return number + 1, point, info

    blank = Info(Verdict(no, zero, no), no, zero, none, zero, zero, vector, vector)
    return backend.while_loop(lambda so_far: so_far[0] < count, advance, (none, point, blank))[1:]
