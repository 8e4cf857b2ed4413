"""How unusual the first of some values is among the rest, as a p-value with its error."""

import numpy as np

_BINS = 512
_JACKKNIFE_GROUPS = 10


def p_values(values: np.ndarray, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first column's p-value for each row, alone and adjusted for the number of rows.

    The adjustment is Westfall and Young's: how often a data set's least p-value is as small. It
    allows for correlated statistics. Many data sets are the most extreme in some statistic, so
    ties go to the one further out; otherwise p could not fall below rows/draws.
    """
    share = share / share.sum()
    density, distance = np.array([_surprise(row, share) for row in values]).swapaxes(0, 1)
    return _adjusted(density, distance, share)


def upper_p_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As :func:`p_values`, where only large values are unusual."""
    middle, high = np.quantile(values, [0.5, 0.9], axis=1, keepdims=True)
    distance = (values - middle) / np.where(high > middle, high - middle, np.inf)
    return _adjusted(-values, distance.clip(0), np.full(values.shape[1], 1 / values.shape[1]))


def _adjusted(
    density: np.ndarray, distance: np.ndarray, share: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    single = np.array([_share_at_or_below(row, share) for row in density]).round(12)
    least = single.min(0)
    furthest = np.where(single == least, distance, 0).max(0)
    mine, my_distance = single[:, :1], distance[:, :1]
    as_extreme = (least < mine) | ((least == mine) & (furthest >= my_distance))
    adjusted = as_extreme @ share if len(density) > 1 else single[:, 0]
    return single[:, 0], adjusted.round(12)


def _surprise(values: np.ndarray, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's density, up to a factor, and its distance from the median in robust sds.

    Lone values, whose density cannot be estimated, rank below all others, by that distance.

    The kernel estimate is made on an arcsinh scale, which tames the heavy tails of a net's prior
    predictive, after a log for positive values of many sizes. The Jacobians map it back.
    """
    if np.ptp(values) == 0:
        return np.ones_like(values), np.zeros_like(values)
    stretch = np.ones_like(values)
    if values.max() > 100 * values.min() > 0:
        stretch, values = values / values.min(), np.log(values)
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    z = (values - middle) / ((high - low) / 2.563 or values.std())
    t = np.arcsinh(z / 2)
    cell = np.ptp(t) / (_BINS - 1)
    position = (t - t.min()) / cell
    left = np.minimum(position.astype(int), _BINS - 2)
    part = position - left
    binned = np.bincount(np.append(left, left + 1), np.append(share * (1 - part), share * part))
    # Near a mode the ranking rests on the density's slope, whose best bandwidth goes as n^(-1/7).
    bandwidth = max(t.std() * len(t) ** (-1 / 7) / cell, 1)
    reach = int(5 * bandwidth)
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / bandwidth) ** 2)
    smooth = np.convolve(binned, kernel)[reach:-reach]
    # A value must not vouch for itself: the Jacobian could make a lone one look usual.
    own = share * (1 - 2 * part * (1 - part) * (1 - kernel[reach + 1]))
    others = np.interp(position, np.arange(_BINS), smooth) - own
    lone = others < 1e-12
    # A kernel leaks past the edge of the support, so a value beyond all others counts as lone too.
    for extreme in (t == t.min(), t == t.max()):
        lone |= extreme & (extreme.sum() == 1)
    return np.where(lone, -np.abs(z), others / (np.cosh(t) * stretch)), np.abs(z)


def _share_at_or_below(scores: np.ndarray, share: np.ndarray) -> np.ndarray:
    rank = np.unique(scores, return_inverse=True)[1]
    return np.bincount(rank, share).cumsum()[rank]


def jackknife_error(values: np.ndarray, share: np.ndarray) -> float:
    """Unlike the binomial error, this includes the noise of the density estimate."""
    group = np.arange(len(share)) % _JACKKNIFE_GROUPS
    group[0] = -1
    left_out = [
        p_values(values[:, group != number], share[group != number])[1].min()
        for number in range(_JACKKNIFE_GROUPS)
    ]
    return float(np.sqrt((_JACKKNIFE_GROUPS - 1) * np.var(left_out)))
