"""Choosing the prior's scale and β on validation data."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr
from scipy.special import logsumexp

from pp_bounded._arguments import positive
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._net.priors import GaussianPrior

from .model import NetModel
from .pipeline import sample_net


@dataclass(frozen=True)
class Choice:
    """The best ``prior`` and ``beta``, and the validation ``nll`` of each pair tried."""

    prior: GaussianPrior
    beta: float
    nll: xr.DataArray


def choose_settings(
    model: NetModel,
    x: Any,
    y: Any,
    *,
    held_out: tuple[Any, Any],
    key: jax.Array,
    modes: Mode | Sequence[Mode] | None = None,
    prior_scales: Sequence[float] | None = None,
    betas: Sequence[float] = (0.03, 0.1, 0.3, 0.9),
    **options: Any,
) -> Choice:
    """Run :func:`sample_net` around trained weights for each prior scale and β, and keep the best.

    Nothing is trained, and every setting gets the same key. The best has the lowest negative log
    predictive density on ``held_out``.

    Args:
        model: From :func:`as_model`, with a ``GaussianPrior``.
        x: The training inputs.
        y: Their targets.
        held_out: Validation data ``(x, y)``.
        key: The random key.
        modes: Trained weights; by default the model's own.
        prior_scales: Values for the prior's ``scale``; by default only the present one.
        betas: Values for β.
        **options: Further arguments of :func:`sample_net`.
    """
    NetModel._require(model)
    if not isinstance(model.prior, GaussianPrior):
        raise TypeError("Only a GaussianPrior has a scale to choose. Give the model one.")
    if isinstance(modes, int):
        raise TypeError("modes must be trained weights. Call train first.")
    if clash := sorted({"beta", "radius", "keep_weights", "predict_at"} & set(options)):
        raise TypeError(f"choose_settings sets {clash} itself. Give the candidates as betas.")
    priors = [model.prior]
    if prior_scales is not None:
        priors = [dataclasses.replace(model.prior, scale=scale) for scale in prior_scales]
    betas = [positive("Each of betas", beta, "Try 0.03 to 1.") for beta in betas]
    if not (priors and betas):
        raise ValueError("prior_scales and betas must each hold at least one value.")
    if held_out is None:
        raise TypeError("held_out must be validation inputs and their targets, (x, y).")
    options |= {"key": key, "held_out": held_out, "keep_weights": False}
    options["modes"] = model.mode if modes is None else modes

    nll = np.empty((len(priors), len(betas)))
    for (row, prior), (column, beta) in itertools.product(enumerate(priors), enumerate(betas)):
        idata = sample_net(model.replace(prior=prior), x, y, beta=beta, **options)
        pointwise = idata["held_out"]["y"]
        shares = pointwise["chain_weight"].values[:, None, None] / pointwise.sizes["draw"]
        nll[row, column] = -logsumexp(pointwise.values, axis=(0, 1), b=shares).mean()
    row, column = map(int, np.unravel_index(nll.argmin(), nll.shape))
    labels = [p.scale if np.isscalar(p.scale) else str(p.scale) for p in priors]
    table = xr.DataArray(nll, coords={"prior_scale": labels, "beta": betas}, name="nll")
    return Choice(priors[row], betas[column], table)
