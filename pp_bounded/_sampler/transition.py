"""One Metropolis-adjusted Langevin trajectory in a region: a pure function of noise and point."""

from collections.abc import Callable
from typing import NamedTuple

from pp_bounded._placement.region import Region

from .backend import Density, Energy, Noise
from .boundary import Boundary
from .correction import Correction, Point
from .energy import Verdict, kick, refresh, work
from .flight import Particle
from .harmonic import Step
from .scale import Array, Scale, dot


class Dynamics(NamedTuple):
    """The variant of the transition, which is chosen once for a chain.

    ``fitted`` says that the steps are fitted to the target's curvature: see ``harmonic``.
    """

    boundary: Boundary
    correction: type[Correction]
    fitted: bool


class Trajectory(NamedTuple):
    """``num_steps`` steps, which each stand for a time ``step_size``."""

    step_size: Array
    num_steps: int | Array
    step: Step


class Info(NamedTuple):
    """What a transition reports. ``launch`` is its first velocity, ``end`` the proposed offset."""

    verdict: Verdict
    moved: Array
    contacts: Array
    num_gradients: Array
    kinetic_energy: Array
    launch: Array
    end: Array


class _Path(NamedTuple):
    particle: Particle
    energy: Energy
    slope: Array
    error: Array
    number: Array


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
    zero, half = xp.zeros_like(point.slack), trajectory.step.kick
    first, last = xp.astype(zero, xp.int32), xp.astype(zero + trajectory.num_steps, xp.int32)

    def advance(path: _Path) -> _Path:
        particle, number = path.particle, path.number + 1
        before, slope = correction.before(particle.offset, number, path.energy, path.slope)
        kicked = particle._replace(velocity=kick(particle.velocity, slope, half))
        particle, departure, added = dynamics.boundary.fly(
            backend, region, metric, kicked, trajectory.step, noise
        )
        error = path.error + added + work(xp, departure, slope, half)
        after, slope = correction.evaluate(particle.offset, number)
        error = error - work(xp, particle.velocity, slope, -half)
        velocity = kick(particle.velocity, slope, half)
        # No step follows the last, and noise is a good part of a step's cost.
        velocity = backend.cond(
            number < last,
            lambda: refresh(xp, velocity, noise.normal(number), last),
            lambda: velocity,
        )
        error = correction.after_step(error, before, after)
        return _Path(particle._replace(velocity=velocity), after, slope, error, number)

    def running(path: _Path) -> Array:
        return (path.number < last) & xp.isfinite(path.error) & ~(path.particle.slack < 0)

    launch = noise.normal(first)
    particle = Particle(point.offset, launch, xp.clip(point.slack, min=0), zero)
    path = _Path(particle, *correction.first(), zero, first)
    single = isinstance(trajectory.num_steps, int) and trajectory.num_steps == 1
    path = advance(path) if single else backend.while_loop(running, advance, path)

    end, velocity, slack, contacts = dynamics.boundary.finish(xp, particle, path.particle)
    proposal, verdict = correction.judge(Point(end, slack, *path.energy), path.error)
    moved = verdict.accepted & admits(end)
    kinetic = xp.where(moved, dot(xp, velocity, velocity), dot(xp, launch, launch)) / 2
    info = Info(verdict, moved, contacts, correction.cost(path.number), kinetic, launch, end)
    return backend.select(moved, proposal, point), info
