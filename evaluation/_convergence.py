"""R-hat, effective sample size and Monte Carlo error, within each mode.

The estimators are those of ArviZ, and are tested against it. They are written out because
importing ArviZ 1.x imports JAX, and because predictions need them for 10⁵ quantities at once.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr
from scipy import fft
from scipy.special import ndtri

from ._draws import (
    as_draws,
    chain_modes,
    draw_weights,
    groups_of,
    labelled,
    read_draws,
    template_of,
    weighted_variance,
)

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
    groups = groups_of(predictions)
    held = predictions if groups is None else groups.get(group or "predictions")
    if var_name is None and isinstance(held, xr.Dataset | xr.DataTree):
        var_name = next((name for name in ("probs", "mu") if name in held), None)
    draws = read_draws(predictions, var_name, group)
    _check_length(draws)
    modes, inputs = chain_modes(draws), template_of(draws)
    values = draws.values.reshape(*draws.shape[:2], -1)
    step = max(1, 2**20 // (draws.shape[0] * draws.shape[1]))
    per_mode = []
    for mode in np.unique(modes):
        blocks = (values[modes == mode, :, at : at + step] for at in range(0, inputs.size, step))
        r_hat, ess = np.concatenate([rank_diagnostics(block) for block in blocks], axis=1)
        figures = xr.Dataset({"r_hat": labelled(r_hat, inputs), "ess": labelled(ess, inputs)})
        per_mode.append(figures.expand_dims(mode=[mode]))
    return xr.concat(per_mode, "mode")


def mean_error(draws: xr.DataArray) -> np.ndarray:
    """The Monte Carlo standard error of the weighted mean; modes are independent strata."""
    draws = as_draws(draws)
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
    return _ess(_split(values))


def _check_length(draws: xr.DataArray) -> None:
    if draws.sizes["draw"] < _MIN_DRAWS:
        raise ValueError(
            f"Too few draws: Monte Carlo error needs at least {_MIN_DRAWS} per chain, but there "
            f"are {draws.sizes['draw']}. Supply more, laid out (chain, draw, ...)."
        )


def _split(values: np.ndarray) -> np.ndarray:
    """From (chain, draw, column) to (column, half chain, draw), for fast sorts and FFTs."""
    half, values = values.shape[1] // 2, np.moveaxis(values, -1, 0)
    return np.ascontiguousarray(np.concatenate([values[..., :half], values[..., -half:]], axis=1))


def rank_diagnostics(values: np.ndarray) -> np.ndarray:
    """The R-hat and the bulk ESS of each column of (chain, draw, column)."""
    return _ranked(_split(values))[0]


def diagnostics(values: np.ndarray) -> np.ndarray:
    """With a third row: the smaller ESS of each column's 5% and 95% quantiles."""
    step, found = max(2**16 // values[..., 0].size, 1), []
    # A few columns at a time stay in the processor's cache.
    for begin in range(0, values.shape[-1], step):
        halves = _split(values[..., begin : begin + step])
        both, ordered = _ranked(halves)
        ends = (ordered[:, int(q * (ordered.shape[1] - 1)), None, None] for q in (0.05, 0.95))
        tails = [_ess((halves <= end).astype(np.float32)) for end in ends]
        found.append(np.vstack([both, np.minimum(*tails)]))
    return np.hstack(found)


def _ranked(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The R-hat and bulk ESS, and each column in order."""
    bulk, ordered = _normal_scores(halves)
    median = (ordered[:, (ordered.shape[1] - 1) // 2] + ordered[:, ordered.shape[1] // 2]) / 2
    tails, _ = _normal_scores(np.abs(halves - median[:, None, None]))
    r_hat = np.maximum(_r_hat(bulk, if_constant=np.inf), _r_hat(tails, if_constant=0.0))
    return np.array([r_hat, _ess(bulk)]), ordered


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
