"""A metric that is diagonal but for a few axes, in O(dk), and its estimate from a window.

It serves models that are too large for a dense metric and have a few directions that are far wider
or narrower than the rest, as a random walk or a group's mean has.
"""

from typing import Any, NamedTuple

from .backend import Backend
from .scale import Array, Namespace, Scale, eigh

LARGEST = 2**15
"""Beyond this many parameters the rows that a warm-up keeps would weigh on every draw."""

_WIDE, _NARROW = 4, 12
"""There is one wide axis for so many rows of a window, and one narrow axis for so many."""

_WORTH = 1.6
"""An axis is kept if it is this many times as wide, or as narrow, as the diagonal says."""


class LowRank(NamedTuple):
    """S = diag(factor) · (I + Uᵀ diag(lengths − 1) U), with a ``Scale``'s methods.

    The rows of U, the ``axes``, are orthonormal or zero.
    """

    factor: Array
    axes: Array
    lengths: Array

    @property
    def dense(self) -> bool:
        return False

    def _stretched(self, vector: Array, lengths: Array) -> Array:
        return vector + ((lengths - 1) * (vector @ self.axes.T)) @ self.axes

    def times(self, vector: Array) -> Array:
        return self.factor * self._stretched(vector, self.lengths)

    def transpose_times(self, vector: Array) -> Array:
        return self._stretched(self.factor * vector, self.lengths)

    def solve(self, vector: Array) -> Array:
        return self._stretched(vector / self.factor, 1 / self.lengths)

    def transpose_solve(self, vector: Array) -> Array:
        return self._stretched(vector, 1 / self.lengths) / self.factor

    def trimmed(self) -> Any:
        """The same map without the axes that are not in use, so its shapes depend on its values."""
        used = self.lengths != 1
        if not used.any():
            return Scale(self.factor)
        return LowRank(self.factor, self.axes[used], self.lengths[used])

    def sd(self, xp: Namespace) -> Array:
        return self.factor * xp.sqrt(xp.abs(1 + (self.lengths**2 - 1) @ self.axes**2))


def skipping(backend: Backend, metric: LowRank) -> LowRank:
    """The same map, at a diagonal's cost if no axis is in use."""
    used = backend.xp.any(metric.lengths != 1)

    class Skipping(LowRank):
        def _stretched(self, vector: Array, lengths: Array) -> Array:
            return backend.cond(used, lambda: metric._stretched(vector, lengths), lambda: vector)

    return Skipping(*metric)


class Rows(NamedTuple):
    """Offsets and gradients at evenly spaced moments of a window, by parameter."""

    draws: Array
    gradients: Array


def num_rows(size: int) -> int:
    return _NARROW * min(max(2**16 // size, 4), 16)


def rank_for(size: int) -> int:
    return num_rows(size) // _WIDE * 2 // 3 + num_rows(size) // _NARROW * 2 // 3


def from_diagonal(xp: Namespace, factor: Array) -> LowRank:
    axes = _zeros(xp, rank_for(factor.shape[0]), factor)
    return LowRank(factor, axes, axes[:, 0] + 1)


def no_rows(xp: Namespace, like: Array) -> Rows:
    count = num_rows(like.shape[0])
    return Rows(_zeros(xp, count, like), _zeros(xp, count, like))


def _zeros(xp: Namespace, count: int, like: Array) -> Array:
    return xp.zeros((count, like.shape[0]), dtype=like.dtype, device=getattr(like, "device", None))


def _principal(xp: Namespace, rows: Array, count: int) -> Array:
    """The ``count`` leading axes of the rows' span: orthonormal, or zero beyond its rank."""
    values, weights = eigh(xp, rows @ rows.T)
    values, weights = values[-count:], weights[:, -count:]
    known = values > 1e3 * xp.finfo(rows.dtype).eps * values[-1]
    return (weights * xp.where(known, 1 / xp.sqrt(xp.where(known, values, 1)), 0)).T @ rows


def estimate(xp: Namespace, factor: Array, rows: Rows, filled: Array) -> LowRank:
    """The metric with about this diagonal that suits the first ``filled`` rows.

    The first two thirds of them propose axes: those along which the draws spread most, and those
    along which the gradients do. The rest measure the axes, by the rule for a diagonal metric. Axes
    that are only noise always look wide on the rows that proposed them, but not on others.
    """
    total, rank = rows.draws.shape[0], rank_for(factor.shape[0])
    place = xp.arange(total, device=getattr(factor, "device", None))[:, None]

    def centred(values: Array, chosen: Array) -> Array:
        values = xp.where(chosen & xp.isfinite(values), values, 0)
        share = xp.astype(chosen, values.dtype)
        return values - share * xp.sum(values, axis=0) / xp.clip(xp.sum(share), min=1)

    def both(chosen: Array) -> tuple[Array, Array]:
        return centred(rows.draws / factor, chosen), centred(rows.gradients * factor, chosen)

    draws, slopes = both(place < filled * 2 // 3)
    narrow = total // _NARROW * 2 // 3
    axes = _orthonormal(xp, _principal(xp, draws, rank - narrow))
    slopes = slopes - (slopes @ axes.T) @ axes
    axes = _orthonormal(xp, xp.concat([axes, _principal(xp, slopes, narrow)]))

    draws, slopes = both((place >= filled * 2 // 3) & (place < filled))
    along = [values @ axes.T for values in (draws, slopes)]
    spread, pull = (xp.sum(values**2, axis=0) for values in along)
    rest = (xp.sum((v - a @ axes) ** 2) for v, a in zip((draws, slopes), along, strict=True))
    level = _width(xp, *rest)
    lengths = _width(xp, spread, pull, level) / level
    kept = (lengths > _WORTH) | (lengths < 1 / _WORTH)
    level = xp.where(xp.any(kept), level, 1)
    return LowRank(factor * level, xp.where(kept[:, None], axes, 0), xp.where(kept, lengths, 1))


def _orthonormal(xp: Namespace, axes: Array) -> Array:
    """Nearly orthonormal rows, made so to rounding. Rows of zeros stay."""
    axes = xp.where(xp.isfinite(axes), axes, 0)
    for _ in range(2):
        axes = 1.5 * axes - 0.5 * (axes @ axes.T) @ axes
    return axes


def _width(xp: Namespace, spread: Array, pull: Array, otherwise: Array | float = 1.0) -> Array:
    known = (spread > 0) & (pull > 0) & xp.isfinite(spread + pull)
    return xp.where(known, (spread / xp.where(known, pull, 1)) ** 0.25, otherwise)
