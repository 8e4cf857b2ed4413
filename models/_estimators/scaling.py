"""From a table's numbers to those that the net sees. A row's weight counts as repeats of it."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from scipy.special import expit

# Beyond this many sds an input grows only as a logarithm.
_LINEAR_RANGE = 4.0
_SKEWED_INPUT, _SKEWED_TARGET = 1.0, 0.5
_ROWS_FOR_WARP = 2000
_MOST_BIAS = 0.1
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


class Wildness(NamedTuple):
    """Wild values lie ``gap`` times further from the others than those spread.

    They are at most 2% of the rows, or one repeated value in up to this ``share`` of them.
    """

    gap: float
    share: float


# A wild input still counts, as a mark. A wild target costs its row, so the rule is stricter.
WILD_INPUT, WILD_TARGET = Wildness(5, 0.25), Wildness(20, 0.05)


def location_and_scale(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The mean and sd; for a constant, its size in place of the sd."""
    size = np.abs(values).max() or 1.0
    # In units of the size, so that squares neither overflow nor vanish.
    mean = np.average(values / size, weights=weights)
    sd = np.sqrt(np.average((values / size - mean) ** 2, weights=weights))
    return float(mean * size), float((sd if sd > 1e-12 else 1.0) * size)


def _quantile(values: np.ndarray, shares: Any, weights: np.ndarray) -> Any:
    return np.quantile(values, shares, weights=weights, method="inverted_cdf")


def _skewness(values: np.ndarray, weights: np.ndarray) -> float:
    mean, sd = location_and_scale(values, weights)
    return float(np.average((values / sd - mean / sd) ** 3, weights=weights))


def ordinary_range(values: np.ndarray, weights: np.ndarray, rule: Wildness) -> tuple[float, float]:
    """The limits beyond which values are wild, or infinity on a side that has none.

    >>> ordinary_range(np.array([10.0, 12, 14, 11, -9999]), np.ones(5), WILD_INPUT)
    (0.0, inf)
    """
    distinct, codes = np.unique(values, return_inverse=True)
    shares = np.bincount(codes, weights) / np.sum(weights)
    if len(distinct) < 4:
        return -np.inf, np.inf

    def upper_limit(ascending: np.ndarray, shares: np.ndarray) -> float:
        # The spread is measured from `first`, past the few that could be wild on the other side.
        first, few = (np.searchsorted(s.cumsum(), 0.02, "right") for s in (shares, shares[::-1]))
        most = max(few, shares[-1] <= rule.share)
        for last in range(max(len(shares) - 1 - most, first + 2), len(shares) - 1):
            spread = ascending[last] - ascending[first]
            if ascending[last + 1] - ascending[last] > rule.gap * spread:
                return float(ascending[last] + rule.gap * spread / 2)
        return np.inf

    return 0.0 - upper_limit(-distinct[::-1], shares[::-1]), upper_limit(distinct, shares)


def column_scale(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """A mean and sd that neither a long tail nor a rare value can make useless."""
    low, middle, high = _quantile(values, [0.01, 0.5, 0.99], weights)
    other = values != middle
    if not 0 < weights[other].sum() < weights.sum() / 2:
        return location_and_scale(values.clip(low, high), weights)
    # Most rows share one value. Scaled by the sd, the others, such as a rare category, were huge.
    mean, sd = location_and_scale(values, weights)
    return mean, max(sd, _quantile(np.abs(values[other] / 2 - middle / 2), 0.5, weights[other]))


@dataclass(frozen=True)
class InputScaling:
    """One entry of each array for each column.

    A column gives its standardised value, which is 0 where it is missing or wild. After all those
    come the logarithms of the skewed columns, which have a ``log_origin``, and then 0/1 marks for
    the columns that had gaps, wild low values and wild high values.
    """

    mean: np.ndarray
    scale: np.ndarray
    low: Any = -np.inf
    high: Any = np.inf
    has_gaps: Any = False
    log_origin: Any = np.nan
    log_unit: Any = 1.0
    log_mean: Any = 0.0
    log_scale: Any = 1.0
    linear_range: Any = np.inf

    @classmethod
    def learn(cls, x: np.ndarray, weights: np.ndarray) -> Self:
        columns = [cls._learn_column(column, weights) for column in x.T]
        names = (field.name for field in fields(cls))
        return cls(**{name: np.array([getattr(c, name) for c in columns]) for name in names})

    @classmethod
    def _learn_column(cls, values: np.ndarray, weights: np.ndarray) -> Self:
        present = ~np.isnan(values)
        found: dict[str, Any] = {"has_gaps": not present.all(), "linear_range": _LINEAR_RANGE}
        if not present.any():
            found["mean"], found["scale"] = 0.0, np.inf
            return cls(**found)
        low, high = ordinary_range(values[present], weights[present], WILD_INPUT)
        ordinary = (low <= values) & (values <= high)
        values, weights = values[ordinary], weights[ordinary]
        least, middle = _quantile(values, [0.002, 0.5], weights)
        if middle > least and _skewness(values, weights) > _SKEWED_INPUT:
            unit = (middle - least) / 4
            mean, scale = location_and_scale(np.arcsinh((values - least) / unit), weights)
            found |= {"log_origin": least, "log_unit": unit, "log_mean": mean, "log_scale": scale}
        found["mean"], found["scale"] = column_scale(values, weights)
        return cls(low=low, high=high, **found)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        def some(columns: Any, values: Any) -> np.ndarray:
            return values[..., np.broadcast_to(columns, self.mean.shape)]

        is_low, is_high, is_gap = x < self.low, x > self.high, np.isnan(x)
        with np.errstate(over="ignore", invalid="ignore"):
            plain = x / self.scale - self.mean / self.scale
            inner = plain.clip(-self.linear_range, self.linear_range)
            plain = inner + np.arcsinh(plain - inner)
            logs = np.arcsinh((x - self.log_origin) / self.log_unit)
        logs = (logs - self.log_mean) / self.log_scale
        unusable = is_low | is_high | is_gap
        plain[unusable] = logs[unusable] = 0
        return np.hstack(
            [
                plain,
                some(np.isfinite(self.log_origin), logs),
                2 * some(self.has_gaps, is_gap),
                2 * some(np.isfinite(self.low), is_low),
                2 * some(np.isfinite(self.high), is_high),
            ]
        )

    def to_group(self) -> xr.Dataset:
        arrays = {name: np.broadcast_to(v, self.mean.shape) for name, v in vars(self).items()}
        return xr.Dataset({name: ("feature", values) for name, values in arrays.items()})

    @classmethod
    def from_group(cls, group: xr.Dataset) -> Self:
        return cls(**{str(name): array.values for name, array in group.items()})


@dataclass(frozen=True)
class TargetScaling:
    """The net sees (warp(y) − ``mean``) / ``scale``.

    Without a ``knee`` the warp is y itself. With one it is log(exp((y + ``shift``) / knee) − 1): a
    logarithm well below the knee, so that predictions stay positive, and a straight line well
    above it, so that they do not explode. ``shift`` makes room for targets of zero.
    """

    mean: float
    scale: float
    knee: float | None = None
    shift: float = 0.0

    @classmethod
    def learn(cls, y: np.ndarray, inputs: np.ndarray, weights: np.ndarray) -> Self:
        """A skewed target that is never negative gets the knee that suits a linear model best."""
        from sklearn.linear_model import RidgeCV

        if y.min() < 0 or len(np.unique(y)) < 3 or _skewness(y, weights) < _SKEWED_TARGET:
            return cls(*location_and_scale(y, weights))
        above = y > 0
        zeros = 1 - np.average(above, weights=weights)
        # Counts that begin at 1 or 2 may well be 0 in a new row.
        nears_zero = y.min() < 2.5 * np.diff(np.unique(y)).min()
        shift = float(_quantile(y[above], zeros, weights[above])) / 2 if nears_zero else 0.0
        knees = np.geomspace(_quantile(y + shift, 0.1, weights) / 2, 3 * (y.max() + shift), 12)
        candidates = [
            cls(*location_and_scale(cls(0, 1, knee, shift)(y), weights), knee, shift)
            for knee in knees.tolist()
        ]
        rows = np.random.default_rng(0).permutation(len(y))[:_ROWS_FOR_WARP]
        y, inputs, weights = y[rows], inputs[rows].astype(float), weights[rows]
        warped = np.column_stack([candidate(y) for candidate in candidates])
        fitted = RidgeCV(np.geomspace(0.1, 1e3, 5)).fit(inputs, warped, weights).predict(inputs)
        variances = np.average((warped - fitted) ** 2, axis=0, weights=weights)
        log_slopes = [np.average(np.log(c.slope(y)), weights=weights) for c in candidates]
        likelihoods = log_slopes - np.log(variances + 1e-12) / 2
        # A warp under which the noise is far from Gaussian, as with many zeros, misplaces the mean.
        fits = zip(candidates, fitted.T, np.sqrt(variances), strict=True)
        totals = np.array([c.moments(mean, sd)[0] @ weights for c, mean, sd in fits])
        bias = np.abs(totals / (y @ weights) - 1)
        allowed = bias <= max(_MOST_BIAS, bias.min())
        return candidates[np.argmax(np.where(allowed, likelihoods, -np.inf))]

    def __call__(self, y: np.ndarray) -> np.ndarray:
        if self.knee is not None:
            u = np.maximum((y + self.shift) / self.knee, 1e-300)
            y = u + np.log(-np.expm1(-u))
        return (y - self.mean) / self.scale

    def inverse(self, z: np.ndarray) -> np.ndarray:
        z = self.mean + self.scale * z
        return z if self.knee is None else self.knee * np.logaddexp(0, z) - self.shift

    def slope(self, y: np.ndarray) -> np.ndarray:
        """The derivative of what the net sees."""
        if self.knee is None:
            return np.full(y.shape, 1 / self.scale)
        return 1 / (self.scale * self.knee * expit(self.mean + self.scale * self(y)))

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
        if self.knee is None:
            return self.inverse(mean), self.scale * sd
        center, first, second = self.inverse(mean), 0.0, 0.0
        for node, weight in zip(
            _HERMITE_NODES, _HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum(), strict=True
        ):
            offset = (self.inverse(mean + node * sd) - center) / self.knee
            first, second = first + weight * offset, second + weight * offset**2
        spread = np.sqrt(np.maximum(second - first**2, 1e-300))
        return np.maximum(center + self.knee * first, 0), self.knee * spread
