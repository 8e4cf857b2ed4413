"""Read and check a classifier's probabilities, or a regression's Gaussian per draw."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ._draws import (
    as_array,
    as_dataset,
    as_draws,
    as_numbers,
    counted,
    draw_weights,
    epsilon_of,
    find_variable,
    groups_of,
    in_order_of,
    labelled,
    per_input,
    template_of,
    unmasked,
    weighted_mean,
)


def predicted_name(data: Any, group: str | None) -> str | None:
    """Which of `probs` and `mu` the predictions hold, if they hold either."""
    if (groups := groups_of(data)) is not None:
        data = groups.get(group or "predictions")
    held = data if isinstance(data, xr.Dataset | xr.DataTree) else ()
    return next((name for name in ("probs", "mu") if name in held), None)


def read_probs(data: Any) -> xr.DataArray:
    """Class probabilities laid out (chain, draw, ..., class)."""
    dataset = as_dataset(data, "predictions")
    if dataset is not None:
        data = find_variable(dataset, "probs")
    if not isinstance(data, xr.DataArray) and np.ndim(data) < 3:
        raise ValueError(
            f"probs must be laid out (chain, draw, ..., class), but has shape {np.shape(data)}. "
            "For one model's (input, class) array, pass probs[None, None]."
        )
    probs = as_draws(data, "probs")
    if probs.ndim < 3:
        raise ValueError("probs has no dimension for the classes; add one, last.")
    if "class" not in probs.dims:
        probs = probs.rename({probs.dims[-1]: "class"})
    probs = probs.transpose(..., "class")
    values = probs.values
    worst = np.abs(values.sum(-1, dtype=float) - 1).max()
    # A softmax in a short type rounds each term of its sum, and small probabilities underflow.
    allowed = max(1e-3, epsilon_of(probs) * (2 + np.log2(values.shape[-1])))
    if values.min() < 0 or worst > allowed:
        raise ValueError(
            "probs must be non-negative and sum to one over the classes, the last dimension "
            f"(least value {values.min():.3g}, sums off by up to {worst:.3g}). "
            "Apply a softmax to logits; give a binary classifier's p as [1 - p, p]."
        )
    return probs


def mean_probs(data: Any) -> xr.DataArray:
    """The predictive distribution, (..., class)."""
    probs = read_probs(data)
    mean = weighted_mean(probs.values, draw_weights(probs))
    predictive = labelled(mean / mean.sum(-1, keepdims=True), template_of(probs))
    predictive.attrs["epsilon"] = epsilon_of(probs)
    return predictive


def least_mass(probs: xr.DataArray, prob: float) -> float:
    """The mass that counts as `prob`, given how the probabilities' type has rounded them."""
    return prob - epsilon_of(probs) * prob * (1 - prob) - 1e-12


def class_positions(y: Any, classes: xr.DataArray) -> np.ndarray:
    """Each input's label as a position along the last dimension of `classes`."""
    inputs = template_of(classes, without=["class"])
    index, y = classes.get_index("class"), unmasked(y)[0]
    labels, known = as_array(y), index
    if labels.dtype.kind not in "OUS":
        # Numbers are matched to classes that are numbers too, and are otherwise positions.
        labels = as_numbers(labels, "y").astype(float)
        known = index.astype(float) if index.dtype.kind in "biuf" else pd.RangeIndex(len(index))
    found = known.get_indexer(labels.ravel()).reshape(labels.shape)
    positions = per_input(y.copy(data=found) if isinstance(y, xr.DataArray) else found, inputs, "y")
    if positions.min() < 0:
        raise ValueError(
            f"y holds {np.count_nonzero(positions < 0)} labels out of range. "
            f"Each must be one of the {len(index)} classes, {index[0]} to {index[-1]}."
        )
    return positions


def against_labels(mean: xr.DataArray, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The (input, class) probabilities and the labels' positions, where `y` is not masked."""
    labels, counts = class_positions(y, mean), counted(y, template_of(mean, without=["class"]))
    return mean.values[counts], labels[counts]


def read_gaussians(data: Any, sigma: Any = None) -> tuple[xr.DataArray, np.ndarray]:
    """The means (chain, draw, ...) and the noise sds, broadcast to the same shape."""
    dataset = as_dataset(data, "predictions")
    if dataset is not None:
        if "sigma" in dataset and sigma is not None:
            raise ValueError("The predictions already hold 'sigma'; leave the argument out.")
        data, sigma = find_variable(dataset, "mu"), dataset.get("sigma", sigma)
    if sigma is None:
        raise ValueError("The noise sd is missing: pass sigma, or predictions that hold 'sigma'.")
    mu = as_draws(data, "mu")
    if isinstance(sigma, xr.DataArray) and isinstance(data, xr.DataArray):
        if not set(sigma.dims) <= set(data.dims):
            raise ValueError(f"sigma's dimensions {sigma.dims} must be among mu's, {data.dims}.")
        aligned = xr.align(in_order_of(data, sigma), data, join="exact")[0].broadcast_like(data)
        sigma = as_draws(aligned, "sigma").transpose(*mu.dims).values
    sd = as_numbers(sigma, "sigma")
    if sd.ndim:
        # Axes are matched from the left, as (chain, draw, ...); NumPy would match from the right.
        sd = np.atleast_2d(sd) if np.ndim(data) == 1 else sd
        fits = zip(sd.shape, mu.shape, strict=False)
        if not 2 <= sd.ndim <= mu.ndim or any(have not in (1, want) for have, want in fits):
            raise ValueError(
                f"sigma has shape {sd.shape}; supply a number, or an array laid out "
                f"(chain, draw, ...) like mu, {mu.shape}, with 1 where it does not vary."
            )
        sd = sd.reshape(sd.shape + (1,) * (mu.ndim - sd.ndim))
    if sd.min() <= 0:
        raise ValueError("sigma must be positive: it is the noise's standard deviation.")
    return mu, np.broadcast_to(sd, mu.shape)
