"""One Metropolis-adjusted Langevin trajectory in a region: a pure function of noise and point."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pp_bounded._placement.region import Region

from . import energy as _energy
from . import flight as _flight
from . import harmonic
from .backend import Backend, Density, Energy, Noise
from .flight import MAX_BOUNCES, Particle
from .options import Options
from .scale import Array, Scale


class Point(NamedTuple):
    """What the chain carries.

    ``gradient`` is at the point, except for a subsampled model under the full correction. There
    each trajectory draws its own batches, and this is the full gradient at the centre.
    """

    offset: Array
    slack: Array
    terms: Array
    gradient: Array


class Info(NamedTuple):
    """What a transition reports. ``launch`` is its first velocity, ``end`` the proposed offset."""

    verdict: _energy.Verdict
    contacts: Array
    num_gradients: Array
    launch: Array
    end: Array


class Course(NamedTuple):
    """A trajectory's steps. With a ``frequency`` they are fitted: see ``harmonic.beat``."""

    step_size: Array
    num_steps: int | Array
    frequency: Array | None = None
    at_wall: Array | None = None


@dataclass(frozen=True)
class Rules:
    """The choices that shape the compiled code.

    ``boundary`` is None without a wall. ``isotropic`` says that the metric is a multiple of the
    region's shape, so that reflection has a closed form. ``fitted`` steps are ``harmonic``.
    """

    boundary: str | None
    isotropic: bool
    correction: str
    subsampled: bool
    fitted: bool

    @classmethod
    def of(cls, options: Options, *, isotropic: bool, subsampled: bool) -> "Rules":
        correction = "full" if options.correction == "auto" else options.correction
        fitted = options.adapts_step and options.fixed_steps is None and not subsampled
        boundary = options.boundary if options.bounded else None
        return cls(boundary, isotropic, correction, subsampled, fitted)

    @property
    def tests_all_data(self) -> bool:
        """Whether steps see batches, but the Metropolis test sees all the data."""
        return self.subsampled and self.correction == "full"


class _Path(NamedTuple):
    particle: Particle
    energy: Energy
    slope: Array
    change: Array
    step: Array


def fly(
    backend: Backend, rules: Rules, region: Region, metric: Scale, particle: Particle, time: Any
) -> Particle:
    """Fly for ``time``. A slack below zero marks a proposal that must be rejected."""
    xp, shape, radius = backend.xp, region.shape, region.radius
    if rules.boundary in (None, "reject"):
        # Only the trajectory's end has to be inside, and that is checked there.
        return _flight.fly_freely(particle, time, shape, metric)
    if rules.boundary == "reflect" and rules.isotropic:
        speed = metric.factor if metric.factor.ndim == 0 else 1
        return _flight.fly_in_ball(xp, particle, speed * time, radius)
    leg = _flight.first_leg(xp, particle, time, radius, shape, metric)
    if rules.boundary == "project":
        return _flight.project(xp, leg, radius, shape, metric)
    leg = backend.while_loop(
        lambda leg: leg.leaves & (leg.particle.contacts - particle.contacts < MAX_BOUNCES),
        lambda leg: _flight.bounce(xp, leg, shape, metric),
        leg,
    )
    return _flight.land(leg)


def settle(rules: Rules, density: Density, region: Region, offset: Array, key: Any) -> Point:
    """The point at ``offset``, with everything that it caches computed afresh."""
    position = region.position(offset)
    slack = region.radius**2 - density.backend.xp.sum(offset**2)
    if rules.tests_all_data:
        return Point(offset, slack, density.terms(position), density.energy(region.center).gradient)
    return Point(offset, slack, *density.estimate(position, density.batch(key)))


def transition(
    rules: Rules,
    density: Density,
    region: Region,
    metric: Scale,
    course: Course,
    noise: Noise,
    point: Point,
) -> tuple[Point, Info]:
    """Propose the course's Langevin steps, and accept them all or none."""
    backend, xp = density.backend, density.backend.xp
    step_size, num_steps, frequency, at_wall = course
    beat = None if frequency is None else harmonic.beat(xp, step_size, frequency, at_wall)
    half, flight = (step_size / 2, step_size) if beat is None else (beat.kick, beat.flight)
    single = isinstance(num_steps, int) and num_steps == 1
    tests_all_data, tests_batches = rules.tests_all_data, rules.correction == "batch"

    def batch(step: Any) -> Any:
        return density.batch(noise.batch_key(step)) if rules.subsampled else None

    def evaluate(offset: Array, rows: Any) -> Energy:
        energy = density.estimate(region.position(offset), rows)
        if not tests_all_data:
            return energy
        # A control variate. Any kick that depends only on the position and an independent
        # batch keeps the test exact, and this one has far less noise near the centre.
        correction = point.gradient - density.estimate(region.center, rows).gradient
        return energy._replace(gradient=energy.gradient + correction)

    def advance(path: _Path) -> _Path:
        particle, energy, slope, change, step = path
        rows = batch(step + 1)
        if tests_batches:
            energy = evaluate(particle.offset, rows)
            slope = metric.transpose_times(energy.gradient)
        velocity = _energy.kick(particle.velocity, slope, half)
        particle = particle._replace(velocity=velocity)
        if beat is not None and rules.boundary == "reflect":
            particle, work = harmonic.fly(backend, region, metric, particle, beat, noise)
            change = change + work
        else:
            particle = fly(backend, rules, region, metric, particle, flight)
        if rules.boundary == "project":
            velocity = particle.velocity
        change = change + _energy.work(xp, velocity, slope, half)

        after = evaluate(particle.offset, rows)
        slope = metric.transpose_times(after.gradient)
        change = change - _energy.work(xp, particle.velocity, slope, -half)
        if tests_batches:
            change = change + xp.sum(after.terms - energy.terms)

        def renewed() -> Array:
            velocity = _energy.kick(particle.velocity, slope, half)
            return _energy.refresh(xp, velocity, noise.normal(step + 1), steps)

        # Nothing reads the velocity after the last step, and noise is a good part of a step's cost.
        if not single:
            velocity = backend.cond(step + 1 < steps, renewed, lambda: particle.velocity)
            particle = particle._replace(velocity=velocity)
        return _Path(particle, after, slope, change, step + 1)

    def running(path: _Path) -> Array:
        return (path.step < steps) & xp.isfinite(path.change) & ~(path.particle.slack < 0)

    zero = xp.zeros_like(point.slack)
    first, steps = xp.astype(zero, xp.int32), xp.astype(zero + num_steps, xp.int32)
    energy = Energy(point.terms, point.gradient)
    if tests_all_data:
        energy = evaluate(point.offset, batch(0))
    launch = noise.normal(first)
    particle = Particle(point.offset, launch, xp.clip(point.slack, min=0), zero)
    path = _Path(particle, energy, metric.transpose_times(energy.gradient), zero, first)
    path = advance(path) if single else backend.while_loop(running, advance, path)

    offset, _, slack, contacts = path.particle
    if rules.boundary == "reject":
        slack = point.slack - xp.sum((offset - point.offset) * (offset + point.offset))
        contacts = xp.astype(slack < 0, contacts.dtype)
    proposal = Point(offset, slack, *path.energy)
    if tests_all_data:
        proposal = Point(offset, slack, density.terms(region.position(offset)), point.gradient)
    change = path.change + (0 if tests_batches else xp.sum(proposal.terms - point.terms))
    adjusted = rules.correction != "none"
    verdict = _energy.judge(xp, change, ~(slack < 0), noise.uniform, adjusted=adjusted)

    per_step = 2 if tests_all_data or tests_batches else 1
    info = Info(verdict, contacts, per_step * (path.step + int(tests_all_data)), launch, offset)
    return backend.select(verdict.accepted, proposal, point), info
