"""One Metropolis-adjusted Langevin trajectory inside a region: a pure function of key and point."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pp_bounded import _energy, _flight
from pp_bounded._flight import Particle
from pp_bounded._jax.density import Density, Energy, Rows
from pp_bounded._jax.noise import Noise
from pp_bounded._region import Region
from pp_bounded._scale import Scale

MAX_BOUNCES = 1000
"""A flight with more reflections is rejected. So is its reverse, which keeps the chain exact."""


class Point(NamedTuple):
    """What the chain carries.

    ``gradient`` is at the point, except for a subsampled model under the full correction. There
    each trajectory draws its own batches, and this is the full gradient at the centre.
    """

    offset: jax.Array
    slack: jax.Array
    terms: jax.Array
    gradient: jax.Array


class Info(NamedTuple):
    """What a transition reports. ``move`` and ``time`` tell whether it was long enough."""

    verdict: _energy.Verdict
    contacts: jax.Array
    num_gradients: jax.Array
    move: jax.Array
    time: jax.Array


@dataclass(frozen=True)
class Rules:
    """The choices that shape the compiled code.

    ``boundary`` is None without a wall. ``isotropic`` says that the metric is a multiple of the
    region's shape, so that reflection has a closed form.
    """

    boundary: str | None
    isotropic: bool
    correction: str


class _Path(NamedTuple):
    particle: Particle
    energy: Energy
    slope: jax.Array
    change: jax.Array
    step: jax.Array


def fly(rules: Rules, region: Region, metric: Scale, particle: Particle, time: Any) -> Particle:
    """Fly for ``time``. A slack below zero marks a proposal that must be rejected."""
    shape, radius = region.shape, region.radius
    if rules.boundary is None:
        return _flight.fly_freely(particle, time, shape, metric)
    if rules.boundary == "reflect" and rules.isotropic:
        speed = metric.factor if metric.factor.ndim == 0 else 1
        return _flight.fly_in_ball(jnp, particle, speed * time, radius)
    if rules.boundary == "reject":
        # Only the trajectory's end has to be inside, and that is checked there.
        return _flight.fly_freely(particle, time, shape, metric)
    leg = _flight.first_leg(jnp, particle, time, radius, shape, metric)
    if rules.boundary == "project":
        return _flight.project(jnp, leg, radius, shape, metric)
    leg = jax.lax.while_loop(
        lambda leg: leg.leaves & (leg.particle.contacts - particle.contacts < MAX_BOUNCES),
        lambda leg: _flight.bounce(jnp, leg, shape, metric),
        leg,
    )
    return _flight.land(leg)


def settle(rules: Rules, density: Density, region: Region, offset: jax.Array, key: Any) -> Point:
    """The point at ``offset``, with everything that it caches computed afresh."""
    position, slack = region.position(offset), region.radius**2 - jnp.sum(offset**2)
    if density.plate is not None and rules.correction == "full":
        return Point(offset, slack, density.terms(position), density.energy(region.center).gradient)
    return Point(offset, slack, *density.estimate(position, density.batch(key)))


def transition(
    rules: Rules,
    density: Density,
    region: Region,
    metric: Scale,
    step_size: jax.Array,
    num_steps: int | jax.Array,
    noise: Noise,
    point: Point,
) -> tuple[Point, Info]:
    """Propose ``num_steps`` Langevin steps, and accept them all or none."""
    half = step_size / 2
    tests_all_data = density.plate is not None and rules.correction == "full"
    tests_batches = rules.correction == "batch"

    def batch(step: Any) -> Rows | None:
        return density.plate and density.batch(noise.batch_key(step))

    def evaluate(offset: jax.Array, rows: Rows | None) -> Energy:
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
        velocity = _energy.refresh(jnp, particle.velocity, noise.normal(step), step, steps)
        velocity = _energy.kick(velocity, slope, half)
        particle = fly(rules, region, metric, particle._replace(velocity=velocity), step_size)
        if rules.boundary == "project":
            velocity = particle.velocity
        change += _energy.work(jnp, velocity, slope, half)

        after = evaluate(particle.offset, rows)
        slope = metric.transpose_times(after.gradient)
        change -= _energy.work(jnp, particle.velocity, slope, -half)
        if tests_batches:
            change += jnp.sum(after.terms - energy.terms)
        particle = particle._replace(velocity=_energy.kick(particle.velocity, slope, half))
        return _Path(particle, after, slope, change, step + 1)

    def running(path: _Path) -> jax.Array:
        return (path.step < steps) & jnp.isfinite(path.change) & ~(path.particle.slack < 0)

    steps, zero = jnp.asarray(num_steps, jnp.int32), jnp.zeros_like(point.slack)
    energy = Energy(point.terms, point.gradient)
    if tests_all_data:
        energy = evaluate(point.offset, batch(0))
    particle = Particle(
        point.offset, jnp.zeros_like(point.offset), jnp.maximum(point.slack, 0), zero
    )
    path = _Path(particle, energy, metric.transpose_times(energy.gradient), zero, jnp.int32(0))
    if isinstance(num_steps, int) and num_steps == 1:
        path = advance(path)
    else:
        path = jax.lax.while_loop(running, advance, path)

    offset, _, slack, contacts = path.particle
    if rules.boundary == "reject":
        slack = point.slack - jnp.sum((offset - point.offset) * (offset + point.offset))
        contacts = (slack < 0).astype(contacts.dtype)
    proposal = Point(offset, slack, *path.energy)
    if tests_all_data:
        proposal = Point(offset, slack, density.terms(region.position(offset)), point.gradient)
    change = path.change + (0 if tests_batches else jnp.sum(proposal.terms - point.terms))
    adjusted = rules.correction != "none"
    verdict = _energy.judge(jnp, change, ~(slack < 0), noise.uniform, adjusted=adjusted)

    per_step = 2 if tests_all_data or tests_batches else 1
    info = Info(
        verdict,
        contacts,
        num_gradients=per_step * (path.step + tests_all_data),
        move=metric.solve(region.shape.times(offset - point.offset)),
        time=path.step * step_size,
    )
    return jax.tree.map(lambda a, b: jnp.where(verdict.accepted, a, b), proposal, point), info
