"""R-hat, effective sample size and Monte Carlo error, within each mode.

The estimators are those of ArviZ, and are tested against it. They are written out because
importing ArviZ 1.x imports JAX, and because predictions need them for 10⁵ quantities at once.
"""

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


def tail_size(values: np.ndarray) -> np.ndarray:
    """The smaller ESS of the 5% and 95% quantiles of each column of (chain, draw, column)."""
    halves = _split(values)
    ordered = np.sort(halves.reshape(len(halves), -1))
    ends = (ordered[:, int(q * (ordered.shape[1] - 1)), None, None] for q in (0.05, 0.95))
    return np.minimum(*(_ess((halves <= end).astype(np.float32)) for end in ends))


def rank_diagnostics(values: np.ndarray) -> np.ndarray:
    """The R-hat and the bulk ESS of each column of (chain, draw, column)."""
    halves = _split(values)
    bulk, median = _normal_scores(halves)
    tails, _ = _normal_scores(np.abs(halves - median[:, None, None]))
    r_hat = np.maximum(_r_hat(bulk, if_constant=np.inf), _r_hat(tails, if_constant=0.0))
    return np.array([r_hat, _ess(bulk)])


def diagnostics(values: np.ndarray) -> np.ndarray:
    """The R-hat, bulk ESS and tail ESS of each column of (chain, draw, column)."""
    return np.vstack([rank_diagnostics(values), tail_size(values)])


def _normal_scores(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's normal score within its column, and the medians. Ties share their mean rank."""
    pooled = halves.reshape(len(halves), -1)
    size, order = pooled.shape[1], np.argsort(pooled)
    order += size * np.arange(len(pooled))[:, None]
    ordered = pooled.ravel()[order]
    new = np.ones(pooled.shape, bool)
    new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(new)
    lengths = np.diff(starts, append=pooled.size)
    # By twice the rank, counted from one.
    table = ndtri((np.arange(1, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    scores = np.empty(pooled.size)
    scores[order.ravel()] = np.repeat(table[2 * (starts % size) + lengths], lengths)
    return scores.reshape(halves.shape), (ordered[:, (size - 1) // 2] + ordered[:, size // 2]) / 2


def _r_hat(halves: np.ndarray, if_constant: float) -> np.ndarray:
    within, between = halves.var(axis=2, ddof=1).mean(1), halves.mean(axis=2).var(1, ddof=1)
    moves = np.ptp(halves, axis=2).any(axis=1)
    ratio = between / np.where(moves, within, 1)
    return np.where(moves, np.sqrt(1 - 1 / halves.shape[2] + ratio), if_constant)


def _ess(halves: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence, on autocorrelations pooled over the chains."""
    chains, length = halves.shape[1:]
    means, padded = halves.mean(axis=2, keepdims=True), fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(halves - means, padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = fft.irfft(power, padded)[:, :length].T.astype(float) / length
    within = covariance[0] * length / (length - 1)
    pooled = covariance[0] + means[..., 0].var(1, ddof=1)
    varies = np.ptp(halves, axis=(1, 2)) > 0
    rho = 1 - (within - covariance) / np.where(varies, pooled, 1)
    rho[0] = 1
    pairs = rho[: length - 1 : 2] + rho[1::2]
    time = 2 * np.minimum.accumulate(pairs, axis=0).clip(0).sum(0) - 1
    size = chains * length
    return np.where(varies, size / np.maximum(time, 1 / np.log10(size)), 1.0)
