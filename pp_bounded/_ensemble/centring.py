"""Coordinates in which a hierarchy has no funnel, learned from draws and gradients.

Effects that are centred form a funnel with their scale when the data are weak, and effects that are
not form a curved ridge when the data are strong. Either way their width is about a power of the
scale, and dividing by that power takes the shape away (Papaspiliopoulos, Roberts and Sköld, 2007).
The map is frozen with the metric and its Jacobian is counted, so a poor one costs only time.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._placement.descent import lbfgs
from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.scale import Array, Namespace, Scale

from .lockstep import Batched

_HEAD_SIZE, _MOST_HEADS, _MOST_COLUMNS = 3, 24, 8

_MOST_SHARED = 24

_WORTH = 1.25
"""The variance of a scale's gradient must fall by this factor."""

_DEPTH = 4.0
"""How far a scale's logarithm is moved, to see where its effects gather."""


class Centring(NamedTuple):
    """x = m + eʰ·(u − m), from the chains' coordinates u to the model's x.

    ``heads`` picks the parameters y that may be a scale's logarithm or a mean, which stay as they
    are. Then h = (y − middle) @ powers, and m = y @ means + constants.
    """

    heads: Array
    middle: Array
    powers: Array
    means: Array
    constants: Array

    def _parts(self, either: Array) -> tuple[Array, Array]:
        y = either @ self.heads.T
        return (y - self.middle) @ self.powers, y @ self.means + self.constants

    def _carried(self, deviation: Array, gradient: Array, stretched: Array) -> Array:
        """The part of the heads' gradient that comes from moving the effects with them."""
        scales = (deviation * gradient - 1) @ self.powers.T
        return (scales + (gradient - stretched) @ self.means.T) @ self.heads

    def position(self, xp: Namespace, u: Array) -> Array:
        h, m = self._parts(u)
        return m + xp.exp(h) * (u - m)

    def log_volume(self, either: Array) -> Array:
        return (either @ self.heads.T - self.middle) @ self.powers.sum(axis=1, keepdims=True)

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        h, m = self._parts(x)
        return m + (x - m) * np.exp(-h)

    def energy(self, xp: Namespace, u: Array, at: Callable[[Array], Energy]) -> Energy:
        """The energy in the chains' coordinates, given what it is ``at`` a position."""
        h, m = self._parts(u)
        deviation = (stretch := xp.exp(h)) * (u - m)
        terms, gradient = at(m + deviation)
        stretched = stretch * gradient
        gradient = stretched + self._carried(deviation, gradient, stretched)
        return Energy(terms - self.log_volume(u) / terms.shape[-1], gradient)

    def inward(self, x: np.ndarray, energy: Energy) -> tuple[np.ndarray, Energy]:
        """A position and its energy, from the model's coordinates to the chains'."""
        u = self.coordinates(x)
        return u, self.energy(np, u, lambda _: energy)

    def outward(self, u: np.ndarray, energy: Energy) -> tuple[np.ndarray, Energy]:
        """The inverse of :meth:`inward`."""
        (h, m), (terms, stretched) = self._parts(u), energy
        deviation, gradient = np.exp(h) * (u - m), stretched * np.exp(-h)
        gradient = gradient - self._carried(deviation, gradient, stretched)
        return m + deviation, Energy(terms + self.log_volume(u) / terms.shape[-1], gradient)


class Centred(NamedTuple):
    """What a walk asks of a ``density`` that is not subsampled, in the chains' coordinates."""

    density: Any
    centring: Centring
    backend: Any
    plate: None = None

    def estimate(self, u: Array, rows: None) -> Energy:
        return self.centring.energy(self.backend.xp, u, lambda x: self.density.estimate(x, rows))


def _groups(shapes: Iterable[tuple[int, ...]]) -> Iterator[np.ndarray]:
    """The places of each site, or of each column of a narrow one, as varying slopes have."""
    begin = 0
    for shape in shapes:
        places = np.arange(begin, begin := begin + math.prod(shape)).reshape(shape).squeeze()
        if places.ndim == 2 and min(places.shape) <= _MOST_COLUMNS < places.size:
            yield from places.T if places.shape[0] >= places.shape[1] else places
        else:
            yield places.ravel()


def _smallest(shapes: Iterable[tuple[int, ...]], most: int) -> list[int]:
    """The places in groups of at ``most`` this size, from the smallest up."""
    groups = sorted(_groups(shapes), key=len)
    return [place for group in groups if len(group) <= most for place in group]


def shared(shapes: Iterable[tuple[int, ...]]) -> list[int]:
    """The places of small sites, which in a large model all the other parameters share."""
    return _smallest(shapes, _MOST_SHARED)[:_MOST_SHARED]


def _regressed(columns: np.ndarray) -> np.ndarray:
    """The inverse of their covariance. A row, over its diagonal, is that column's regression."""
    columns = columns - columns.mean(axis=0)
    sd = np.maximum(columns.std(axis=0), 1e-30)
    correlation = (columns / sd).T @ (columns / sd) / len(columns)
    return np.linalg.inv(correlation + 1e-6 * np.eye(len(sd))) / sd / sd[:, None]


def _powers(
    deviations: np.ndarray, x: np.ndarray, g: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each head, the factor by which its gradient's variance can fall, and the powers for that.

    The map adds Σ power · deviation · g to the head's gradient, so they come from a regression.
    What a linear metric could do is taken out first. The best power of an effect is linear in the
    inverse of its precision.
    """
    variances, count = 1 / np.maximum(np.mean(g**2, axis=0), 1e-30), slopes.shape[1]
    weights = np.column_stack([np.ones_like(variances), variances / variances.mean() - 1])
    linear = np.hstack([slopes, g @ weights, (x.mean(axis=0) * g) @ weights])
    before = _regressed(linear)[:count]
    after = _regressed(np.hstack([linear, (deviations * g) @ weights]))[:count]
    powers = after[:, -2:] / np.diag(after)[:, None] @ weights.T
    return np.diag(after) / np.diag(before), np.clip(powers, -1, 1)


def _neck(
    density: Batched, middle: np.ndarray, sd: np.ndarray, places: np.ndarray, heads: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The effects' mode as ``means`` and ``constants``, near a ``middle`` where they are narrow."""
    only = np.isin(np.arange(len(sd)), places)
    zero = np.where(only, 0, middle)
    start = min(middle, zero, key=lambda point: density.at(point[None])[0][0])
    starts, ends = start + np.vstack([0 * sd, heads * sd]), []
    for begin in range(0, len(starts), density.width):
        some = np.resize(starts[begin:], (density.width, len(sd)))
        ends.append(lbfgs(density, some, Scale(only * sd * np.exp(-_DEPTH)), 24).position)
    modes = np.vstack(ends)[: len(starts), places]
    means = (modes[1:] - modes[0]) / np.where(heads.any(axis=1), heads @ sd, np.inf)[:, None]
    return means, modes[0] - heads @ start @ means


def fitted(density: Batched, x: np.ndarray, g: np.ndarray) -> Centring | None:
    """From draws and their gradients, or None if no scale gains by it.

    A scale can move only as far in a step as its gradient is small, so that is what is lowered.
    """
    small, size = _smallest(density.shapes, _HEAD_SIZE)[:_MOST_HEADS], x.shape[1]
    middle, sd, least = x.mean(axis=0), x.std(axis=0), _WORTH + 10 / len(x)
    if not small or len(x) < 4 * len(small) or not (np.isfinite(x * g).all() and sd.all()):
        return None
    heads, y, slopes = np.zeros((len(small), size)), x[:, small] - middle[small], g[:, small]
    heads[np.arange(len(small)), small] = 1
    found = Centring(heads, middle[small], 0 * heads, 0 * heads, np.zeros(size))
    for places in sorted(_groups(density.shapes), key=len, reverse=True):
        own, effects = np.isin(small, places), (x[:, places], g[:, places], slopes)
        if own.all() or found.powers[own].any() or not places.size:
            continue
        barred = own | found.powers[:, small].any(axis=0)
        deviations = x[:, places] - middle[places]
        # Effects that follow a mean show their scale only once that is taken out.
        followed = y[:, ~barred] @ np.linalg.lstsq(y[:, ~barred], deviations)[0]
        tried = (_powers(one, *effects) for one in (deviations, deviations - followed))
        gains, powers = max(tried, key=lambda pair: np.max(pair[0] * ~barred))
        best, likely = least, np.flatnonzero(gains * ~barred > least**0.5)
        chosen = None
        for head in sorted(likely, key=lambda head: -gains[head])[:3]:
            deep = middle - heads[head] * _DEPTH * np.sign(powers[head].mean())
            moved = heads * ~barred[:, None] * (np.arange(len(small)) != head)[:, None]
            means, constants = _neck(density, deep, sd, places, moved)
            deviations = np.nan_to_num(x[:, places] - x[:, small] @ means - constants)
            gain, power = (part[head] for part in _powers(deviations, *effects))
            if gain > best:
                best, chosen = gain, (head, power, means, constants, deviations)
        if chosen is not None:
            head, power, means, constants, deviations = chosen
            slopes[:, head] += (deviations * g[:, places]) @ power
            found.powers[head, places], found.means[own] = power, 0
            found.means[:, places], found.constants[places] = means, constants
    return found if found.powers.any() else None
