"""Highest density regions: choose the method that fits the input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import fdtrc

from pp_bounded.evaluation._draws import (
    as_array,
    as_dataset,
    as_numbers,
    check_share,
    draw_weights,
    epsilon_of,
    groups_of,
    read_draws,
    template_of,
)
from pp_bounded.evaluation._predictions import (
    least_mass,
    mean_probs,
    predicted_name,
    read_gaussians,
)

from .density import distribution_hdr, gaussian_mixture_hdr, is_distribution
from .draws import continuous_hdr, grid_steps, integer_hdr
from .intervals import join
from .regions import HDR, LabelSet


def hdr(
    draws: Any,
    prob: float = 0.95,
    *,
    sigma: Any = None,
    weights: Any = None,
    bounds: tuple[float, float] | None = None,
    var_name: str | None = None,
    group: str | None = None,
) -> Any:
    """The smallest region that holds `prob`, for each input: an :class:`HDR` or :class:`LabelSet`.

    Args:
        draws: draws laid out (chain, draw, ...); a continuous SciPy distribution; or inference
            data. Predictions with `mu` and `sigma` are read as an exact mixture of Gaussians, and
            those with `probs` give label sets.
        prob: the mass inside.
        sigma: makes each draw the mean of a Gaussian with this sd.
        weights: one per chain, or (chain, draw), for draws that carry none.
        bounds: the support. A density is restricted to it; draws must lie in it.
        var_name, group: the variable to take. By default the first of `predictions`,
            `posterior_predictive` and `posterior` that holds it.

    >>> hdr([-3.0, 3.0], sigma=1.0).intervals.round(3).tolist()
    [[-4.959, -1.04], [1.04, 4.959]]
    """
    check_share(prob)
    support = (-np.inf, np.inf) if bounds is None else tuple(map(float, bounds))
    if len(support) != 2 or not support[0] < support[1]:
        raise ValueError(f"bounds must be (lower, upper) with lower < upper, but is {bounds}.")
    if is_distribution(draws):
        _refuse("a distribution", sigma=sigma, weights=weights, var_name=var_name, group=group)
        return HDR._from_batch(distribution_hdr(draws, prob, support), xr.DataArray(0.0), prob)

    if weights is None:
        check_layout(draws)
    array, sd = read_values(draws, sigma, weights, var_name, group)
    if array.name == "probs" and "class" in array.dims:
        _refuse("class probabilities", sigma=sigma, bounds=bounds)
        return label_set(array, prob)

    share = draw_weights(array).ravel()
    used = slice(None) if share.all() else share > 0
    rows = array.values.reshape(len(share), -1).T[:, used]
    if sd is not None:
        sds = sd.reshape(len(share), -1).T[:, used]
        batch = gaussian_mixture_hdr(rows, sds, share[used], prob, support)
    else:
        batch = _from_draws(rows, share[used], prob, support, epsilon_of(array))
    return HDR._from_batch(batch, template_of(array), prob)


def label_set(probs: Any, prob: float = 0.95) -> LabelSet:
    """The fewest labels whose predictive probabilities reach `prob`, for each input.

    >>> label_set([[[0.6, 0.05, 0.35]]], prob=0.9).labels
    [0, 2]
    """
    check_share(prob)
    mean = mean_probs(probs)
    order = np.argsort(-mean.values, axis=-1, kind="stable")
    ranked = np.take_along_axis(mean.values, order, -1)
    needed = ranked.cumsum(-1) - ranked < least_mass(mean, prob)
    mask = np.take_along_axis(needed, order.argsort(-1), -1)
    return LabelSet._from_mask(mask, mean.values[None], mean, prob)


def check_layout(draws: Any) -> None:
    """Refuse a plain array whose first two axes are (draw, input), and not (chain, draw).

    Chains are independent, so that no draw's number tells anything of its value. An input's does.
    """
    if isinstance(draws, xr.DataArray) or len(getattr(draws, "shape", ())) < 2:
        return
    rows, columns = draws.shape[:2]
    if min(rows, columns) < 2 or 0 in draws.shape:
        return
    first = as_array(draws).reshape(rows, columns, -1)[..., 0].astype(float)
    if not np.isfinite(first).all():
        return
    if rows > max(columns, 19) or any(map(_columns_differ, (first, np.abs(first - first.mean())))):
        raise ValueError(
            f"The array of shape {tuple(draws.shape)} seems to be laid out (draw, input, ...), as "
            "Predictive gives it, but plain arrays are read as (chain, draw, ...). Pass "
            "draws[None]. If the first axis does hold chains, name the axes in an xarray.DataArray."
        )


def _columns_differ(values: np.ndarray) -> bool:
    """A two-way analysis of variance. Autocorrelation lowers the p-value, but not the ratio."""
    rows, columns = values.shape
    centred = values - values.mean(1, keepdims=True)
    between = rows * np.mean(centred.mean(0) ** 2)
    within = centred.var(0, ddof=1).mean()
    ratio = between / within if within > 0 else 0.0
    return bool(ratio > 3 and fdtrc(columns - 1, (rows - 1) * (columns - 1), ratio) < 1e-6)


def read_values(
    draws: Any,
    sigma: Any = None,
    weights: Any = None,
    var_name: str | None = None,
    group: str | None = None,
) -> tuple[xr.DataArray, np.ndarray | None]:
    """The draws and, if they are the means of Gaussians, their sds."""
    held = None if var_name else predicted_name(draws, group)
    if held == "mu" and (group is None or groups_of(draws)):
        array, sd = read_gaussians(as_dataset(draws, group or "predictions"), sigma)
    elif sigma is None:
        array, sd = read_draws(draws, var_name or held, group), None
    else:
        # A sigma is laid out like the means as they were given.
        plain = not (var_name or group) and not isinstance(draws, Mapping)
        array, sd = read_gaussians(
            draws if plain else read_draws(draws, var_name or held, group), sigma
        )
    return _with_weights(array, weights), sd


def _refuse(kind: str, **arguments: Any) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if given:
        raise ValueError(f"{' and '.join(given)} cannot apply to {kind}; leave it out.")


def _with_weights(draws: xr.DataArray, weights: Any) -> xr.DataArray:
    if weights is None:
        return draws
    if "chain_weight" in draws.coords:
        raise ValueError("The draws already carry weights; leave the argument out.")
    values = as_numbers(weights, "weights")
    if values.shape == draws.shape[:1]:
        return draws.assign_coords(chain_weight=("chain", values))
    if np.atleast_2d(values).shape != draws.shape[:2]:
        raise ValueError(
            f"weights has shape {values.shape}; supply one per chain, {draws.shape[:1]}, "
            f"or one per draw, {draws.shape[:2]}."
        )
    return draws.assign_coords(chain_weight=(("chain", "draw"), np.atleast_2d(values)))


def _from_draws(
    rows: np.ndarray, weights: np.ndarray, prob: float, bounds: tuple[float, float], epsilon: float
) -> np.ndarray:
    have, need = 1 / np.sum(weights**2), max(20, 1 / min(prob, 1 - prob))
    if have < need - 1e-6:
        raise ValueError(
            f"Too few draws: prob={prob} needs at least {need:.0f}, and these count as "
            f"{have:.0f}. Supply more, laid out (chain, draw, ...), or give sigma if each draw "
            "is the mean of a Gaussian."
        )
    if np.isfinite(bounds).any() and (rows.min() < bounds[0] or rows.max() > bounds[1]):
        raise ValueError(
            f"The draws run from {rows.min():.4g} to {rows.max():.4g}, outside bounds={bounds}. "
            "Widen the bounds."
        )
    steps = grid_steps(rows, epsilon)
    if not (on_grid := steps > 0).any():
        return continuous_hdr(rows, weights, prob, bounds)
    step = steps[on_grid, None]
    parts = [integer_hdr(rows[on_grid] / step, weights, prob) * step[..., None]]
    if not on_grid.all():
        parts.append(continuous_hdr(rows[~on_grid], weights, prob, bounds))
    return join(parts)[np.argsort(~on_grid, kind="stable").argsort()]
