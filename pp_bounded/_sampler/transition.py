"""One Metropolis-adjusted Langevin trajectory in a region: a pure function of noise and point."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pp_bounded._placement.region import Region

from .backend import Backend, Density, Noise
from .boundary import Boundary
from .correction import Correction, Point
from .energy import Verdict, kick, refresh, work
from .flight import Particle
from .harmonic import Step
from .integrator import Integrator, Phase, Trajectory
from .scale import Array, Scale, dot

MAX_PARTS = 2048
"""A trajectory whose steps are cut into more parts than this diverges. So does its reverse."""


class Dynamics(NamedTuple):
    """The variant of the transition, which is chosen once for a chain.

    ``fitted`` says that the steps are fitted to the target's curvature: see ``harmonic``.
    """

    boundary: Boundary
    correction: type[Correction]
    integrator: Integrator
    fitted: bool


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


class _Path(NamedTuple):
    phase: Phase
    number: Array
    cost: Array
    halved: Array
    extra_parts: Array


def transition(
    dynamics: Dynamics,
    density: Density,
    region: Region,
    metric: Scale,
    trajectory: Trajectory,
    noise: Noise,
    point: Point,
    admits: Callable[[Array], Array],
) -> tuple[Point, Info]:
    """Propose the trajectory's steps, and accept them all or none.

    The target is restricted further to the offsets that ``admits`` allows.
    """
    backend, xp = density.backend, density.backend.xp
    correction = dynamics.correction(density, region, metric, noise, point)
    zero = xp.zeros_like(point.slack)
    none, last = xp.astype(zero, xp.int32), xp.astype(zero + trajectory.num_steps, xp.int32)

    def leap(number: Array, at: Phase, step: Step) -> Phase:
        before, slope = correction.before(at.particle.offset, number, at.energy, at.slope)
        kicked = at.particle._replace(velocity=kick(at.particle.velocity, slope, step.kick))
        flown, departure, added = dynamics.boundary.fly(
            backend, region, metric, kicked, step, noise
        )
        error = at.error + added + work(xp, departure, slope, step.kick)
        after, slope = correction.evaluate(flown.offset, number)
        error = error - work(xp, flown.velocity, slope, -step.kick)
        kicked = flown._replace(velocity=kick(flown.velocity, slope, step.kick))
        return Phase(kicked, after, slope, correction.after_step(error, before, after))

    def advance(path: _Path) -> _Path:
        number = path.number + 1
        at, parts, cost = dynamics.integrator(
            backend, partial(leap, number), trajectory, path.phase
        )
        # No step follows the last, and noise is a good part of a step's cost.
        velocity = backend.cond(
            number < last,
            lambda: refresh(xp, at.particle.velocity, noise.normal(number), last),
            lambda: at.particle.velocity,
        )
        extra_parts = path.extra_parts + parts - 1
        error = xp.where(extra_parts > MAX_PARTS, xp.inf, at.error)
        at = at._replace(particle=at.particle._replace(velocity=velocity), error=error)
        return _Path(at, number, path.cost + cost, path.halved + (parts > 1), extra_parts)

    def running(path: _Path) -> Array:
        particle, _, slope, error = path.phase
        ended = particle.slack < 0
        if trajectory.summit is not None:
            climbing = dot(xp, particle.velocity, slope) > 0
            ended = ended | (trajectory.has_fallen(xp, path.phase) & climbing)
        return (path.number < last) & xp.isfinite(error) & ~ended

    launch = noise.normal(none)
    particle = Particle(point.offset, launch, xp.clip(point.slack, min=0), zero)
    path = _Path(Phase(particle, *correction.first(), zero), none, none, none, none)
    single = isinstance(trajectory.num_steps, int) and trajectory.num_steps == 1
    path = advance(path) if single else backend.while_loop(running, advance, path)

    end, velocity, slack, contacts = dynamics.boundary.finish(xp, particle, path.phase.particle)
    error = path.phase.error
    if trajectory.summit is not None:
        error = xp.where(trajectory.has_fallen(xp, path.phase), zero, error)
    proposal, verdict = correction.judge(Point(end, slack, *path.phase.energy), error)
    moved = verdict.accepted & admits(end)
    kinetic = xp.where(moved, dot(xp, velocity, velocity), dot(xp, launch, launch)) / 2
    cost = correction.cost(path.cost)
    info = Info(verdict, moved, contacts, cost, path.halved, kinetic, launch, end)
    return backend.select(moved, proposal, point), info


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

    blank = Info(Verdict(no, zero, no), no, zero, none, none, zero, vector, vector)
    return backend.while_loop(lambda so_far: so_far[0] < count, advance, (none, point, blank))[1:]
