"""From a table's numbers to those that the net sees. A row's weight counts as repeats of it.

These constants are saved with a model. So each is rounded or is a mean, and none is a row's value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from .net import TableNet

# In spreads from a column's middle. A tail starts at the first if some value is past the second.
_BULK, _FAR = 3.0, 12.0
LINEAR_RANGE = 4.0
_SKEWED_INPUT, _SKEWED_TARGET = 1.0, 0.5
_ROWS_FOR_WARP = 2000
_MOST_BIAS = 0.1
# More far targets than this share are a second group, whose mean a compression would misplace.
_MOST_IN_TAILS = 0.2
# In nats a row. The rows that are tried may hold no far target, and then only rounding differs.
_LEAST_GAIN = 0.001
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


class Moments(NamedTuple):
    """For a constant, its size stands for the sd."""

    mean: float
    sd: float
    skewness: float

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> Self:
        size = np.abs(values).max() or 1.0
        # In units of the size, so that powers neither overflow nor vanish.
        mean = np.average(values / size, weights=weights)
        offsets = values / size - mean
        sd = np.sqrt(np.average(offsets**2, weights=weights))
        sd = sd if sd > 1e-12 else 1.0
        skewness = np.average((offsets / sd) ** 3, weights=weights)
        return cls(float(mean * size), float(sd * size), float(skewness))


def _mean_and_sd(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    return Moments.of(values, weights)[:2]


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _quantile(values: np.ndarray, share: float, weights: np.ndarray) -> Any:
    return np.quantile(values, share, weights=weights, method="inverted_cdf")


class Bulk(NamedTuple):
    """Where most of a column's values lie. A side without far values has an infinite limit."""

    mean: float
    scale: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> Self:
        """Each distinct value counts once, so that a repeated code such as −9999 is just a tail.

        >>> Bulk.of(np.array([10.0, 12, 14, 11, -9999, -9999]), np.ones(6)).high
        inf
        """
        distinct = np.unique(values)
        middle = np.median(distinct)
        # The sd, if they are Gaussian. Unlike the sd, it does not make a rare category huge.
        spread = _rounded(np.quantile(np.abs(distinct - middle), 0.75, method="lower") / 1.15)
        low = _snapped(middle - _BULK * spread, spread) if spread else -np.inf
        high = _snapped(middle + _BULK * spread, spread) if spread else np.inf
        low = low if distinct[0] < middle - _FAR * spread else -np.inf
        high = high if distinct[-1] > middle + _FAR * spread else np.inf
        mean, sd = _mean_and_sd(values.clip(low, high), weights)
        scale = max(_rounded(sd), spread)
        return cls(_snapped(mean, scale), scale, low, high)


def _snapped(value: float, scale: float) -> float:
    return float(np.round(value / scale, 1) * scale)


def compressed(z: np.ndarray, linear_range: Any) -> np.ndarray:
    """Beyond the linear range, values grow only as a logarithm."""
    inner = z.clip(-linear_range, linear_range)
    return inner + np.arcsinh(z - inner)


class Input(NamedTuple):
    """One of the net's inputs, as a function of the value x in a ``column``.

    From ``low`` to ``high`` it is (compressed((x − origin) / unit) − mean) / scale. Outside it is
    the constant ``below`` or ``above``, and for NaN it is ``gap``. Each field may be an array, with
    an entry for each of several inputs.
    """

    column: Any
    origin: Any = 0.0
    unit: Any = 1.0
    linear_range: Any = 0.0
    mean: Any = 0.0
    scale: Any = 1.0
    low: Any = -np.inf
    high: Any = np.inf
    below: Any = 0.0
    above: Any = 0.0
    gap: Any = 0.0

    @classmethod
    def learn(cls, x: np.ndarray, weights: np.ndarray) -> Self:
        """All the inputs. Each column's first one comes before any column's further ones."""
        found = [list(_inputs_of(place, column, weights)) for place, column in enumerate(x.T)]
        inputs = [own[0] for own in found] + [more for own in found for more in own[1:]]
        return cls(*map(np.array, zip(*inputs, strict=True)))

    def __call__(self, table: np.ndarray) -> np.ndarray:
        x = table[:, self.column]
        outside = [np.isnan(x), x < self.low, x > self.high]
        return np.select(outside, [self.gap, self.below, self.above], self.inside(x))

    def inside(self, x: Any) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            z = np.divide(x, self.unit) - self.origin / self.unit
            return (compressed(z, self.linear_range) - self.mean) / self.scale

    def to_group(self) -> xr.Dataset:
        return xr.Dataset({name: ("feature", values) for name, values in self._asdict().items()})

    @classmethod
    def from_group(cls, group: xr.Dataset) -> Self:
        return cls(*(group[name].values for name in cls._fields))


def _inputs_of(column: int, values: np.ndarray, weights: np.ndarray) -> Iterator[Input]:
    """The bulk's values, their logarithm if they are skewed, each far tail, and a mark for gaps.

    All but the mark are monotone, and together they lose nothing. So a far value counts if it is
    real, and does not flatten the others if it is a code for "not measured".
    """
    present = ~np.isnan(values)
    if not present.any():
        yield Input(column, scale=np.inf)
        return
    values, weights = values[present], weights[present]
    mean, scale, low, high = Bulk.of(values, weights)
    bulk = values.clip(low, high)

    def of_bulk(each: Input) -> Input:
        below, above = np.nan_to_num(each.inside([low, high]), posinf=0, neginf=0)
        return each._replace(low=low, high=high, below=below, above=above)

    yield of_bulk(Input(column, mean, scale, LINEAR_RANGE))
    least, middle = _quantile(bulk, 0.002, weights), _quantile(bulk, 0.5, weights)
    if middle > least and Moments.of(bulk, weights).skewness > _SKEWED_INPUT:
        unit = _rounded((middle - least) / 4)
        log = Input(column, np.floor(least / unit) * unit, unit)
        log_mean, log_sd = _mean_and_sd(log.inside(bulk), weights)
        yield of_bulk(log._replace(mean=log_mean, scale=log_sd))
    # A tail's values come to about 2, as a gap's mark and a rare category's do.
    for side, limit, beyond in (("high", low, values < low), ("low", high, values > high)):
        if beyond.any():
            tail = Input(column, limit, scale)._replace(**{side: limit})
            size = np.sqrt(np.average(tail.inside(values[beyond]) ** 2, weights=weights[beyond]))
            yield tail._replace(scale=_rounded(size / 2))
    if not present.all():
        yield Input(column, scale=np.inf, gap=2.0)


def isolated_target(y: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """The least or the greatest target, if it stands apart as a code for "not measured" does.

    Its gap is compared with the stretch that holds the nearest tenth of the other values. Only the
    user can tell such a code from a real value, so this decides no more than whether to ask.

    >>> isolated_target(np.array([-200.0, -200, -200, *range(2, 900)]))
    -200.0
    """
    distinct, codes = np.unique(y, return_inverse=True)
    near = max(len(distinct) // 10, 3)
    for values, end in ((distinct, 0), (distinct[::-1], -1)):
        if values[0] and len(values) > near + 1:
            gap, stretch = np.abs(np.diff(values[[0, 1, 1 + near]]))
            if gap > stretch * (1 if np.bincount(codes, weights)[end] > 2 else 20):
                return float(values[0])
    return None


@dataclass(frozen=True)
class TargetScaling:
    """The net sees (warp(y) − ``mean``) / ``scale``, with its far tails compressed.

    Without a ``knee`` the warp is y itself. With one it is log(exp((y + ``shift``) / knee) − 1): a
    logarithm well below the knee, so that predictions stay positive, and a straight line well
    above it, so that they do not explode. ``shift`` makes room for targets of zero.

    Past four scales each tail is a logarithm, for ``low_tail`` or ``high_tail`` units. Beyond
    those, where the targets ended, it is straight again.
    """

    mean: float
    scale: float
    knee: float | None = None
    shift: float = 0.0
    low_tail: float = 0.0
    high_tail: float = 0.0

    @classmethod
    def learn(cls, y: np.ndarray, inputs: np.ndarray, weights: np.ndarray) -> Self:
        """A few far targets count, but are compressed, or the others would all look alike.

        They stay as they are if a linear model prefers that, as it does where an input explains
        them. Undoing the compression would magnify every error in their predictions.
        """
        warp = cls.warp_for(y, inputs, weights)
        warped = replace(warp, mean=0, scale=1)(y)
        mean, scale, low, high = Bulk.of(warped, weights)
        shares = np.average([warped < low, warped > high], axis=1, weights=weights)
        if not 0 < shares.sum() < _MOST_IN_TAILS:
            return warp
        reach = np.arcsinh(np.array([mean - warped.min(), warped.max() - mean]) / scale)
        tails = (np.floor(reach) * (shares > 0)).tolist()
        tailed = cls(mean, scale, warp.knee, warp.shift, *tails)
        # A few rows may need a large coefficient, and the net's noise cannot fall below its floor.
        fits = _linear_fits([warp, tailed], y, inputs, weights, 1e-3, TableNet.least_noise)[0]
        return warp if fits[0] > fits[1] + _LEAST_GAIN else tailed

    @classmethod
    def warp_for(
        cls, y: np.ndarray, inputs: np.ndarray, weights: np.ndarray, rounded: Any = _rounded
    ) -> Self:
        """A skewed target that is never negative gets the knee that suits a linear model best."""
        if y.min() < 0 or len(np.unique(y)) < 3 or Moments.of(y, weights).skewness < _SKEWED_TARGET:
            return cls(*_mean_and_sd(y, weights))
        above = y > 0
        zeros = 1 - np.average(above, weights=weights)
        # Counts that begin at 1 or 2 may well be 0 in a new row.
        nears_zero = y.min() < 2.5 * np.diff(np.unique(y)).min()
        shift = rounded(_quantile(y[above], zeros, weights[above]) / 2) if nears_zero else 0.0
        knees = np.geomspace(_quantile(y + shift, 0.1, weights) / 2, 3 * (y.max() + shift), 12)
        candidates = [
            cls(*_mean_and_sd(cls(0, 1, knee, shift)(y), weights), knee, shift)
            for knee in map(rounded, knees)
        ]
        likelihoods, bias = _linear_fits(candidates, y, inputs, weights)
        # A warp under which the noise is far from Gaussian, as with many zeros, misplaces the mean.
        allowed = bias <= max(_MOST_BIAS, bias.min())
        return candidates[np.argmax(np.where(allowed, likelihoods, -np.inf))]

    @property
    def is_linear(self) -> bool:
        return self.knee is None and not self.low_tail and not self.high_tail

    @property
    def most_noise(self) -> float:
        """A noise sd that reaches from the bulk to the furthest targets.

        Around a far target that no input explains, the net's noise can be a hundred times that.
        Undoing the compression would turn it into a mean far beyond any target.
        """
        tail = max(self.low_tail, self.high_tail)
        return LINEAR_RANGE + tail if tail else np.inf

    @property
    def least(self) -> float:
        """No prediction lies below this."""
        return -np.inf if self.knee is None else 0.0

    def __call__(self, y: np.ndarray) -> np.ndarray:
        if self.knee is not None:
            u = np.maximum((y + self.shift) / self.knee, 1e-300)
            y = u + np.log(-np.expm1(-u))
        z = (y - self.mean) / self.scale
        inner = z.clip(-LINEAR_RANGE, LINEAR_RANGE)
        tail = np.arcsinh(z - inner).clip(-self.low_tail, self.high_tail)
        return inner + tail + (z - inner - np.sinh(tail)) / np.cosh(tail)

    def _tail(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The linear part of what the net sees, and the logarithmic part."""
        inner = z.clip(-LINEAR_RANGE, LINEAR_RANGE)
        return inner, (z - inner).clip(-self.low_tail, self.high_tail)

    def inverse(self, z: np.ndarray) -> np.ndarray:
        if self.low_tail or self.high_tail:
            inner, tail = self._tail(z)
            z = inner + np.sinh(tail) + (z - inner - tail) * np.cosh(tail)
        z = self.mean + self.scale * z
        return z if self.knee is None else self.knee * np.logaddexp(0, z) - self.shift

    def slope(self, y: np.ndarray) -> np.ndarray:
        """The derivative of what the net sees."""
        slope = 1 / (self.scale * np.cosh(self._tail(self(y))[1]))
        if self.knee is None:
            return slope
        return slope / (self.knee * -np.expm1(-np.maximum((y + self.shift) / self.knee, 1e-300)))

    def rounding(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The variance of the stretch, on the net's scale, that each target stands for.

        That is the least gap between two targets or, for a value that many rows share, such as
        zero, the stretch that holds their share of a standard normal. A net that took such targets
        for exact would gain without limit by learning them by heart.
        """
        distinct, codes = np.unique(y, return_inverse=True)
        if len(distinct) == 1:
            return np.zeros(len(y))
        share = (np.bincount(codes, weights)[codes] - 2 * weights.mean()) / weights.sum()
        width = np.maximum(np.diff(distinct).min() * self.slope(y), np.sqrt(2 * np.pi) * share)
        return np.minimum(width, 2) ** 2 / 12

    def moments(self, mean: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The target's mean and sd, where what the net sees is Gaussian with these."""
        if self.is_linear:
            return self.inverse(mean), self.scale * sd
        center, unit, first, second = self.inverse(mean), self.knee or self.scale, 0.0, 0.0
        for node, weight in zip(_NODES, _WEIGHTS / _WEIGHTS.sum(), strict=True):
            offset = (self.inverse(mean + node * sd) - center) / unit
            first, second = first + weight * offset, second + weight * offset**2
        spread = np.sqrt(np.maximum(second - first**2, 1e-300))
        return np.maximum(center + unit * first, self.least), unit * spread


def _linear_fits(
    warps: Sequence[TargetScaling],
    y: np.ndarray,
    inputs: np.ndarray,
    weights: np.ndarray,
    least_penalty: float = 0.1,
    least_noise: float = 1e-6,
) -> tuple[np.ndarray, np.ndarray]:
    """A linear model's mean log likelihood under each warp, and its total's relative error."""
    from sklearn.linear_model import RidgeCV

    rows = np.random.default_rng(0).permutation(len(y))[:_ROWS_FOR_WARP]
    y, inputs, weights = y[rows], inputs[rows].astype(float), weights[rows]
    warped = np.column_stack([warp(y) for warp in warps])
    line = RidgeCV(np.geomspace(least_penalty, 1e3, 5)).fit(inputs, warped, weights)
    fitted = line.predict(inputs)
    variances = np.average((warped - fitted) ** 2, axis=0, weights=weights)
    log_slopes = [np.average(np.log(warp.slope(y)), weights=weights) for warp in warps]
    fits = zip(warps, fitted.T, np.sqrt(variances), strict=True)
    totals = np.array([warp.moments(mean, sd)[0] @ weights for warp, mean, sd in fits])
    likelihoods = log_slopes - np.log(variances + least_noise**2) / 2
    return likelihoods, np.abs(totals / (y @ weights or 1) - 1)
