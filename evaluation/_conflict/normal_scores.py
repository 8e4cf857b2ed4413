"""The scale on which a quantity's prior is standard normal, estimated from draws of that prior."""

import numpy as np
from scipy.special import log_ndtr, logit, ndtri, ndtri_exp

_TAIL = 0.05
_KNOTS = np.linspace(ndtri(_TAIL), -ndtri(_TAIL), 9)


class NormalScale:
    """Maps values to normal scores, Φ⁻¹(F(value)), and back.

    A prior that looks Gaussian, perhaps after a log or a logit, is taken for one. Any other is
    read from its quantiles, with tails beyond them that are rather too heavy than too light.
    """

    def __init__(self, prior: np.ndarray, posterior: np.ndarray) -> None:
        self._sorted = np.sort(prior)
        low, high = min(prior.min(), posterior.min()), max(prior.max(), posterior.max())
        self._positive = bool(low >= 0 and prior.max() > 2 * prior.min())
        self._share = self._positive and bool(0.5 < high <= 1)
        self._line: tuple[bool, float, float] | None = None
        expected = ndtri((np.arange(len(prior)) + 0.625) / (len(prior) + 0.25))
        # About the 1% point of Shapiro and Francia's test of normality.
        worst = 2.7 / len(prior) ** 0.93
        for bent in (False, True)[: 1 + self._positive]:
            values = self._free(self._sorted) if bent else self._sorted
            if (misfit := 1 - np.corrcoef(values, expected)[0, 1] ** 2) < worst:
                worst, self._line = misfit, (bent, values.mean(), values.std(ddof=1))
        self._knots = np.quantile(prior, np.exp(log_ndtr(_KNOTS)))

    @property
    def dense_at_zero(self) -> bool:
        """Whether small values are as likely as any, as under a half-normal prior."""
        return self._positive and bool(self._knots[0] / _TAIL < 3 * self._knots[4])

    @property
    def is_gaussian(self) -> bool:
        """Whether the prior is Gaussian as it stands."""
        return self._line is not None and not self._line[0]

    def scores(self, values: np.ndarray) -> np.ndarray:
        if self._line is not None:
            bent, mean, sd = self._line
            return ((self._free(values) if bent else values) - mean) / sd
        inner = self._free if self._positive else np.asarray
        scores = np.interp(inner(values), inner(self._knots), _KNOTS)
        for side, knot in ((-1, self._knots[0]), (1, self._knots[-1])):
            tail = self._sorted[side * (self._sorted - knot) > 0]
            beyond = side * (values - knot) > 0
            # On these scales a power law's tail is exponential.
            stretch = self._free if self._share or (self._positive and side < 0) else self._arcsinh
            start = stretch(np.array(knot))
            length = np.abs(stretch(tail) - start).mean() if tail.size else 0.0
            excess = np.abs(stretch(values[beyond]) - start) / (length or np.inf)
            scores[beyond] = -side * ndtri_exp(np.log(_TAIL) - excess)
        return scores

    def values(self, scores: np.ndarray) -> np.ndarray:
        """The inverse of :meth:`scores`."""
        steps = np.sinh(np.linspace(-16, 16, 4001)) * np.ptp(self._knots) / 100
        grid = self._knots[4] + steps
        if self._positive:
            grid = np.union1d(grid[grid > 0], self._knots[4] * np.geomspace(1e-12, 1, 1000))
            grid = grid[grid < 1] if self._share else grid
        return np.interp(scores, self.scores(grid), grid)

    def _free(self, values: np.ndarray) -> np.ndarray:
        values = np.maximum(values, 1e-300)
        return logit(np.minimum(values, 1 - 1e-16)) if self._share else np.log(values)

    def _arcsinh(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self._knots[4]) / (np.ptp(self._knots) / 2 or 1.0))
