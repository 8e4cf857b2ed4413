"""How uncertain each prediction is, and how strange each input."""

from typing import Any, Literal

import numpy as np
import xarray as xr
from scipy.special import entr

from ._draws import (
    as_dataset,
    blocks_of,
    draw_weights,
    groups_of,
    labelled,
    template_of,
    weighted_variance,
)
from ._predictions import read_gaussians, read_probs

NOVELTY_GROUP = "novelty"


def entropy(probs: Any) -> xr.Dataset:
    """Each input's predictive entropy, in nats: `total`, `aleatoric` and `epistemic`.

    The total is H(E p), the aleatoric part is E H(p), and the epistemic part is their difference,
    the mutual information between the label and the weights.

    Args:
        probs: inference data with `predictions["probs"]`, or class probabilities laid out
            (chain, draw, ..., class).

    >>> two_sure_nets_that_disagree = [[[1.0, 0.0], [0.0, 1.0]]]
    >>> round(float(entropy(two_sure_nets_that_disagree).epistemic), 4)
    0.6931
    """
    draws = read_probs(probs)
    values, weights = draws.values, draw_weights(draws)
    mean = np.zeros(values.shape[2:])
    aleatoric = np.zeros(values.shape[2:-1])
    for at in blocks_of(values):
        block = values[at].astype(float)
        # In float32 a confident row sums to just over one, and its entropy would be negative.
        block /= block.sum(-1, keepdims=True)
        mean += np.tensordot(weights[at], block, 1)
        aleatoric += np.tensordot(weights[at], entr(block).sum(-1), 1)
    total = entr(mean / mean.sum(-1, keepdims=True)).sum(-1)
    aleatoric = np.minimum(aleatoric, total)  # Jensen's inequality, up to rounding
    parts = {"total": total, "aleatoric": aleatoric, "epistemic": total - aleatoric}
    inputs = template_of(draws, without=["class"])
    return xr.Dataset(
        {name: labelled(part, inputs) for name, part in parts.items()}, attrs={"units": "nats"}
    )


def novelty(predictions: Any, *, by: Literal["input", "layer"] = "input") -> xr.DataArray:
    """How strange each input is; higher is stranger.

    It is about −log p, where p is the share of ordinary inputs that are at least as strange. So
    ordinary inputs score about 1, and about one in a hundred scores over 4.6.

    Args:
        predictions: What `predict` returns for inference data that went through `fit_novelty`.
        by: "layer" gives (input, layer): how strange each layer alone finds each input, on the
            same scale.
    """
    if by not in ("input", "layer"):
        raise ValueError(f'by must be "input" or "layer", but is {by!r}.')
    groups = groups_of(predictions)
    found = as_dataset(predictions, "") if groups is None else groups.get(NOVELTY_GROUP)
    if found is None or "novelty" not in found:
        raise ValueError(
            "These predictions hold no novelty. Call idata = fit_novelty(model, idata, x_train), "
            "and pass all that predict(model, idata, x) then returns."
        )
    return found["novelty" if by == "input" else "by_layer"]


def variance(predictions: Any, *, sigma: Any = None) -> xr.Dataset:
    """Each input's predictive variance: `total`, `aleatoric` (E σ²) and `epistemic` (Var μ).

    Args:
        predictions: inference data with `mu` and `sigma` in `predictions`, or draws of the mean.
        sigma: the noise sd, where `predictions` does not hold it: a number, or an array laid out
            (chain, draw, ...).

    >>> float(variance([[-1.0, 1.0]], sigma=0.5).total)
    1.25
    """
    mu, sd = read_gaussians(predictions, sigma)
    weights = draw_weights(mu)
    aleatoric = np.einsum("cd,cd...,cd...->...", weights, sd, sd, dtype=float)
    epistemic = weighted_variance(mu.values, weights)
    parts = {"total": aleatoric + epistemic, "aleatoric": aleatoric, "epistemic": epistemic}
    return xr.Dataset({name: labelled(part, template_of(mu)) for name, part in parts.items()})
