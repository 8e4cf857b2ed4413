"""The weights and the scaling under which the modes in a checkpoint of format 2 were drawn.

Its modes predict only with those, which it does not hold. So they are found from the rows.
"""

import numpy as np

from .scaling import LINEAR_RANGE, SKEWED_INPUT, Input, mean_and_sd, quantile, skewness


def earlier_weights(y: np.ndarray, weights: np.ndarray, is_regression: bool) -> np.ndarray:
    """Weights that were not whole had a mean of 1, and a far target had none."""
    if (weights % 1).any():
        weights = weights / weights[weights > 0].mean()
    if not is_regression:
        return weights
    low, high = _ordinary_range(y[weights > 0], weights[weights > 0], gap=20, share=0.05)
    return weights * ((low <= y) & (y <= high))


def earlier_inputs(x: np.ndarray, weights: np.ndarray) -> Input:
    """All the columns' values, then their logarithms, and marks for gaps, low and high values."""
    found = [_inputs_of(place, column, weights) for place, column in enumerate(x.T)]
    inputs = [each for kind in zip(*found, strict=True) for each in kind if each]
    return Input(*map(np.array, zip(*inputs, strict=True)))


def _inputs_of(column: int, values: np.ndarray, weights: np.ndarray) -> list[Input | None]:
    present, mark = ~np.isnan(values), Input(column, scale=np.inf)
    gaps = None if present.all() else mark._replace(gap=2.0)
    if not present.any():
        return [mark, None, gaps, None, None]
    low, high = _ordinary_range(values[present], weights[present], gap=5, share=0.25)
    ordinary = (low <= values) & (values <= high)
    values, weights = values[ordinary], weights[ordinary]
    least, first, middle, last = (quantile(values, s, weights) for s in (0.002, 0.01, 0.5, 0.99))
    if 0 < weights[other := values != middle].sum() < weights.sum() / 2:
        mean, sd = mean_and_sd(values, weights)
        sd = max(sd, quantile(np.abs(values[other] - middle) / 2, 0.5, weights[other]))
    else:
        mean, sd = mean_and_sd(values.clip(first, last), weights)
    log = None
    if middle > least and skewness(values, weights) > SKEWED_INPUT:
        log = Input(column, least, (middle - least) / 4, low=low, high=high)
        log_mean, log_sd = mean_and_sd(log.inside(values), weights)
        log = log._replace(mean=log_mean, scale=log_sd)
    return [
        Input(column, mean, sd, LINEAR_RANGE, low=low, high=high),
        log,
        gaps,
        mark._replace(low=low, below=2.0) if np.isfinite(low) else None,
        mark._replace(high=high, above=2.0) if np.isfinite(high) else None,
    ]


def _ordinary_range(
    values: np.ndarray, weights: np.ndarray, gap: float, share: float
) -> tuple[float, float]:
    """Past a ``gap`` of so many spreads lay at most 2% of the rows, or one value in a ``share``."""
    distinct, codes = np.unique(values, return_inverse=True)
    shares = np.bincount(codes, weights) / weights.sum()

    def upper_limit(ascending: np.ndarray, shares: np.ndarray) -> float:
        first, few = (np.searchsorted(s.cumsum(), 0.02, "right") for s in (shares, shares[::-1]))
        most = max(few, shares[-1] <= share)
        for last in range(max(len(shares) - 1 - most, first + 2), len(shares) - 1):
            spread = ascending[last] - ascending[first]
            if ascending[last + 1] - ascending[last] > gap * spread:
                return float(ascending[last] + gap * spread / 2)
        return np.inf

    return -upper_limit(-distinct[::-1], shares[::-1]), upper_limit(distinct, shares)
