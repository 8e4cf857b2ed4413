"""What a step's flight does at the wall. A slack below zero marks a proposal to be rejected."""

from collections.abc import Callable
from typing import NamedTuple

from . import flight, harmonic
from .backend import Backend, Noise
from .correction import Point
from .flight import MAX_BOUNCES, Leg, Particle
from .harmonic import Step
from .region import Region
from .scale import Array, Namespace, Scale


class Flown(NamedTuple):
    """A flight's end, the velocity that it counts as leaving with, and the energy that it added."""

    particle: Particle
    departure: Array
    added: Array | float = 0


def _as_it_is(xp: Namespace, start: Point, end: Particle) -> Particle:
    return end


class Boundary(NamedTuple):
    """``fly`` makes one step's flight; ``finish`` sees a whole trajectory's start and end."""

    fly: Callable[[Backend, Region, Scale, Particle, Step, Noise], Flown]
    finish: Callable[[Namespace, Point, Particle], Particle] = _as_it_is


def _free(_: Backend, region: Region, metric: Scale, at: Particle, step: Step, __: Noise) -> Flown:
    return Flown(flight.fly_freely(at, step.flight, region.shape, metric), at.velocity)


def _end_inside(xp: Namespace, start: Point, end: Particle) -> Particle:
    moved = xp.sum((end.offset - start.offset) * (end.offset + start.offset))
    slack = xp.clip(start.slack, min=0) - moved
    return end._replace(slack=slack, contacts=xp.astype(slack < 0, end.contacts.dtype))


def _in_ball(
    backend: Backend, region: Region, metric: Scale, at: Particle, step: Step, _: Noise
) -> Flown:
    time = step.flight * (metric.factor if metric.factor.ndim == 0 else 1)
    return Flown(flight.fly_in_ball(backend.xp, at, time, region.radius), at.velocity)


def _leg(backend: Backend, region: Region, metric: Scale, at: Particle, step: Step) -> Leg:
    return flight.first_leg(backend.xp, at, step.flight, region.radius, region.shape, metric)


def _bouncing(
    backend: Backend, region: Region, metric: Scale, at: Particle, step: Step, _: Noise
) -> Flown:
    leg = backend.while_loop(
        lambda leg: leg.leaves & (leg.particle.contacts - at.contacts < MAX_BOUNCES),
        lambda leg: flight.bounce(backend.xp, leg, region.shape, metric),
        _leg(backend, region, metric, at, step),
    )
    return Flown(flight.land(leg), at.velocity)


def _on_a_spring(
    backend: Backend, region: Region, metric: Scale, at: Particle, step: Step, noise: Noise
) -> Flown:
    particle, added = harmonic.fly(backend, region, metric, at, step, noise)
    return Flown(particle, at.velocity, added)


def _projected(
    backend: Backend, region: Region, metric: Scale, at: Particle, step: Step, _: Noise
) -> Flown:
    leg = _leg(backend, region, metric, at, step)
    particle = flight.project(backend.xp, leg, region.radius, region.shape, metric)
    return Flown(particle, particle.velocity)


def choose(wall: str | None, *, isotropic: bool, fitted: bool) -> Boundary:
    """``isotropic`` says that the metric is a multiple of the region's shape."""
    if wall == "reflect":
        return Boundary(_on_a_spring if fitted else _in_ball if isotropic else _bouncing)
    if wall == "project":
        return Boundary(_projected)
    return Boundary(_free, _end_inside) if wall == "reject" else Boundary(_free)
