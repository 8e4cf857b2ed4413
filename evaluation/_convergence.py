"""R-hat, effective sample size and Monte Carlo error, within each mode.

The estimators are those of ArviZ, and are tested against it. They are written out because
importing ArviZ 1.x imports JAX, and because predictions need them for 10⁵ quantities at once.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr
from scipy import fft
from scipy.special import ndtri

from ._draws import chain_modes, draw_weights, labelled, read_draws, template_of, weighted_variance
from ._predictions import predicted_name

DRIFTING = 1.3
"""The R-hat of one chain's predictions, between its halves, past which it still drifts."""

_MIN_DRAWS = 4


def convergence(
    predictions: Any, *, var_name: str | None = None, group: str | None = None
) -> xr.Dataset:
    """Rank-normalised split `r_hat` and bulk `ess` of each prediction, for each `mode`.

    A net's weights are not identified but its predictions are, and modes differ by design, so
    neither weights nor chains of different modes are compared. A mode with one chain is judged by
    its two halves. A prediction that never changes has `ess` 1 and `r_hat` infinite, since its
    draws cannot show that the chain moved.

    Args:
        predictions: inference data (`probs` or `mu` by default), or draws (chain, draw, ...).

    >>> draws = np.random.default_rng(0).normal(size=(4, 500))
    >>> bool(convergence(draws).r_hat.max() < 1.01)
    True
    """
    draws = read_draws(predictions, var_name or predicted_name(predictions, group), group)
    _check_length(draws)
    modes, inputs = chain_modes(draws), template_of(draws)
    values = draws.values.reshape(*draws.shape[:2], -1)
    per_mode = []
    for mode in np.unique(modes):
        r_hat, ess = diagnostics(values[modes == mode], quantiles=())
        figures = xr.Dataset({"r_hat": labelled(r_hat, inputs), "ess": labelled(ess, inputs)})
        per_mode.append(figures.expand_dims(mode=[mode]))
    return xr.concat(per_mode, "mode")


def mean_error(draws: xr.DataArray) -> np.ndarray:
    """The Monte Carlo standard error of the weighted mean; modes are independent strata."""
    _check_length(draws)
    weights, modes = draw_weights(draws), chain_modes(draws)
    values = draws.values.reshape(*weights.shape, -1).astype(float)
    total = np.zeros(values.shape[-1])
    for mode in np.unique(modes[weights.sum(axis=1) > 0]):
        own, share = values[modes == mode], weights[modes == mode]
        correlation_time = share.size / effective_size(own)
        total += weighted_variance(own, share / share.sum()) * np.sum(share**2) * correlation_time
    return np.sqrt(total).reshape(draws.shape[2:])


def effective_size(values: np.ndarray) -> np.ndarray:
    """The ESS of the mean of each column of (chain, draw, column)."""
    return np.concatenate([_ess(halves) for halves in _split(values)])


def _check_length(draws: xr.DataArray) -> None:
    if draws.sizes["draw"] < _MIN_DRAWS:
        raise ValueError(
            f"Too few draws: Monte Carlo error needs at least {_MIN_DRAWS} per chain, but there "
            f"are {draws.sizes['draw']}. Supply more, laid out (chain, draw, ...)."
        )


def _split(values: np.ndarray) -> Iterator[np.ndarray]:
    """From (chain, draw, column) to (column, half chain, draw), for fast sorts and FFTs.

    A few columns at a time stay in the processor's cache.
    """
    half, step = values.shape[1] // 2, max(2**16 // values[..., 0].size, 1)
    for begin in range(0, values.shape[-1], step):
        some = np.moveaxis(values[..., begin : begin + step], -1, 0)
        yield np.ascontiguousarray(np.concatenate([some[..., :half], some[..., -half:]], axis=1))


def diagnostics(values: np.ndarray, quantiles: tuple[float, ...] = (0.05, 0.95)) -> np.ndarray:
    """For each column of (chain, draw, column): R-hat, bulk ESS, and the quantiles' least ESS."""
    found = []
    for halves in _split(values):
        bulk, ordered = _normal_scores(halves)
        last = ordered.shape[1] - 1
        median = (ordered[:, last // 2] + ordered[:, (last + 1) // 2]) / 2
        folded, _ = _normal_scores(np.abs(halves - median[:, None, None]))
        r_hat = np.maximum(_r_hat(bulk, if_constant=np.inf), _r_hat(folded, if_constant=0.0))
        ends = (ordered[:, int(q * last), None, None] for q in quantiles)
        tails = [_ess((halves <= end).astype(np.float32)) for end in ends]
        found.append([r_hat, _ess(bulk), np.min(tails, 0)] if tails else [r_hat, _ess(bulk)])
    return np.hstack(found)


@lru_cache(maxsize=1)
def _scores(size: int) -> np.ndarray:
    """By twice the rank, counted from one."""
    return ndtri((np.arange(1, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))


def _normal_scores(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's normal score in its column, and the columns in order. Ties share a mean rank."""
    pooled = halves.reshape(len(halves), -1)
    size, order = pooled.shape[1], np.argsort(pooled)
    order += size * np.arange(len(pooled))[:, None]
    ordered = pooled.ravel()[order]
    new = np.ones(pooled.shape, bool)
    new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(new)
    lengths = np.diff(starts, append=pooled.size)
    scores = np.empty(pooled.size)
    scores[order.ravel()] = np.repeat(_scores(size)[2 * (starts % size) + lengths], lengths)
    return scores.reshape(halves.shape), ordered


def _r_hat(halves: np.ndarray, if_constant: float) -> np.ndarray:
    within, between = halves.var(axis=2, ddof=1).mean(1), halves.mean(axis=2).var(1, ddof=1)
    moves = np.ptp(halves, axis=2).any(axis=1)
    ratio = between / np.where(moves, within, 1)
    return np.where(moves, np.sqrt(1 - 1 / halves.shape[2] + ratio), if_constant)


def _autocovariance(centred: np.ndarray, lags: int) -> np.ndarray:
    """As (lag, column), in the mean over the chains."""
    chains, length = centred.shape[1:]
    if lags < length:
        sums = [np.vecdot(centred[..., n:], centred[..., : length - n]) for n in range(lags)]
        return np.sum(sums, axis=-1, dtype=float) / (chains * length)
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(centred, padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    return fft.irfft(power, padded)[:, :length].T.astype(float) / length


def _ess(halves: np.ndarray, lags: int = 32) -> np.ndarray:
    """Geyer's initial monotone sequence, on autocorrelations pooled over the chains.

    It mostly ends within a few ``lags``, and only where it does not are all of them taken.
    """
    chains, length = halves.shape[1:]
    means = halves.mean(axis=2, keepdims=True)
    covariance = _autocovariance(halves - means, lags)
    within = covariance[0] * length / (length - 1)
    pooled = covariance[0] + means[..., 0].var(1, ddof=1)
    varies = np.ptp(halves, axis=(1, 2)) > 0
    rho = 1 - (within - covariance) / np.where(varies, pooled, 1)
    rho[0] = 1
    pairs = rho[: len(rho) - 1 : 2] + rho[1::2]
    time = 2 * np.minimum.accumulate(pairs, axis=0).clip(0).sum(0) - 1
    size = chains * length
    ess = np.where(varies, size / np.maximum(time, 1 / np.log10(size)), 1.0)
    if lags < length and (slow := varies & (pairs > 0).all(axis=0)).any():
        ess[slow] = _ess(halves[slow], length)
    return ess
