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

from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.scale import Array, Namespace, Scale

_HEAD_SIZE, _MOST_HEADS, _MOST_COLUMNS = 3, 24, 8

_WORTH = 1.5
"""A scale must move this many times as freely, in variance, as under the metric alone."""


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


def smallest(shapes: Iterable[tuple[int, ...]], most: int) -> list[int]:
    """The places in groups of at ``most`` this size, from the smallest up."""
    groups = sorted(_groups(shapes), key=len)
    return [place for group in groups if len(group) <= most for place in group]


def _unexplained(values: np.ndarray, by: np.ndarray) -> np.ndarray:
    return values - by @ np.linalg.lstsq(by, values)[0]


class _Effects(NamedTuple):
    """A group of parameters, with what dividing it by a power of a scale adds to that's gradient.

    An effect's best power is linear in the inverse of its precision, so there are two ``weights``
    for each. ``features`` is (draw, mean, weight). The mean may be each head, zero, or the effects'
    own averages. A head is ``fit`` to be the mean if the effects lie around it.
    """

    places: np.ndarray
    weights: np.ndarray
    features: np.ndarray
    fit: np.ndarray

    @classmethod
    def of(cls, places: np.ndarray, x: np.ndarray, g: np.ndarray, y: np.ndarray) -> "_Effects":
        x, g = x[:, places], g[:, places]
        variances = 1 / np.maximum(np.mean(g**2, axis=0), 1e-30)
        weights = np.column_stack([np.ones(len(places)), variances / variances.mean() - 1])
        about_zero, about_own = (x * g) @ weights, ((x - x.mean(axis=0)) * g) @ weights
        about_heads = about_zero[:, None] - y[..., None] * (g @ weights)[:, None]
        features = np.hstack([about_heads, about_zero[:, None], about_own[:, None]])
        apart = np.mean((x.mean(axis=1, keepdims=True) - y) ** 2, axis=0)
        fit = np.append(apart < x.var(axis=1).mean(), [True, True])
        return cls(places, weights, features - features.mean(axis=0), fit)

    def best(self, slope: np.ndarray, head: int, others: np.ndarray) -> tuple[Any, ...]:
        """What is left of the head's ``slope`` by least squares, with the mean and the powers."""
        features = _unexplained(self.features.reshape(len(slope), -1), others)
        features = features.reshape(self.features.shape).swapaxes(0, 1)
        squares = features.mT @ features
        # The ridge keeps effects that are all alike from being told apart by noise.
        squares[:, 1, 1] += 1e-3 * squares[:, 0, 0]
        amounts = -np.linalg.pinv(squares) @ (features.mT @ slope[:, None])
        left = slope + (features @ amounts)[..., 0]
        errors = np.where(self.fit, np.sum(left**2, axis=1), np.inf)
        errors[head] = np.inf
        mean = int(errors.argmin())
        return left[mean], mean, np.clip(self.weights @ amounts[mean, :, 0], -1, 1)


def fitted(
    shapes: Iterable[tuple[int, ...]], x: np.ndarray, g: np.ndarray, linear: Scale
) -> Centring | None:
    """From draws and their gradients, or None if a ``linear`` metric does about as well.

    A scale can move only as far in a step as its gradient is small. The map adds a term to that
    gradient which is linear in the powers, so they come from a regression.
    """
    small, size = smallest(shapes, _HEAD_SIZE)[:_MOST_HEADS], x.shape[1]
    if not small or not np.isfinite(np.sum(x * g)):
        return None
    heads, y, slopes = np.zeros((len(small), size)), x[:, small], g[:, small] - g[:, small].mean(0)
    heads[np.arange(len(small)), small] = 1
    free = [_Effects.of(group, x, g, y) for group in _groups(shapes) if len(group) > _HEAD_SIZE]
    along = linear.times(linear.transpose_times(heads))
    stiffness = np.var(g @ along.T, axis=0) / np.diag(along @ heads.T) ** 2
    found = Centring(heads, y.mean(axis=0), 0 * heads, 0 * heads, np.zeros(size))

    # Under a metric that suits a Gaussian, each product is one.
    products = stiffness * y.var(axis=0)
    for head in np.argsort(-products)[: np.count_nonzero(products > _WORTH)]:
        others = np.delete(slopes, head, axis=1)
        slope, taken = _unexplained(slopes[:, head], others), []
        for effects in free:
            left, mean, powers = effects.best(slope, head, others)
            if left.var() < (0.9 - 10 / len(x)) * slope.var():
                slope, taken = left, [*taken, (effects, mean, powers)]
        if _WORTH * slope.var() > stiffness[head]:
            continue
        for effects, mean, powers in taken:
            free = [other for other in free if other is not effects]
            found.powers[head, effects.places] = powers
            if mean < len(small):
                found.means[mean, effects.places] = 1
            elif mean > len(small):
                found.constants[effects.places] = x[:, effects.places].mean(axis=0)
    return found if found.powers.any() else None
