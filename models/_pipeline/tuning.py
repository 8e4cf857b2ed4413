"""Choosing the prior's scale and β on validation data, from a table of runs."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import positive
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.models._net.data import held_out_pair
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._net.priors import GaussianPrior

from .calibration import NoGainWarning, mixture_nll

BETAS = (0.1, 0.3, 0.6, 1.0)


@dataclass(frozen=True)
class Choice:
    """The best ``prior`` and ``beta``, and the validation ``nll`` of each pair tried."""

    prior: GaussianPrior
    beta: float
    nll: xr.DataArray


def choose_settings(
    sample: Callable[..., Any],
    model: BaseModel[Any],
    held_out: Any,
    modes: Any,
    prior_scales: Sequence[float] | None,
    betas: Sequence[float],
    options: dict[str, Any],
) -> Choice:
    """``sample(model, **options)`` is a back end's ``sample_net``, with its data and its key."""
    if not isinstance(prior := model.prior, GaussianPrior):
        raise TypeError("Only a GaussianPrior has a scale to choose. Give the model one.")
    if isinstance(modes, int):
        raise TypeError("modes must be trained weights. Call train first.")
    if clash := sorted({"beta", "radius", "keep_weights", "predict_at"} & set(options)):
        raise TypeError(f"choose_settings sets {clash} itself. Give the candidates as betas.")
    priors = [prior]
    if prior_scales is not None:
        priors = [GaussianPrior(scale, prior.fan_in, prior.center) for scale in prior_scales]
    betas = [positive("Each of betas", beta, "Try 0.03 to 1.") for beta in betas]
    if not (priors and betas):
        raise ValueError("prior_scales and betas must each hold at least one value.")
    held_out_pair(held_out)
    options |= {"held_out": held_out, "keep_weights": False}
    options["modes"] = model.mode if modes is None else modes

    nll = np.empty((len(priors), len(betas)))
    for (row, prior), (column, beta) in itertools.product(enumerate(priors), enumerate(betas)):
        with warnings.catch_warnings(category=NoGainWarning, action="ignore"):
            scores = sample(model._with(prior=prior), beta=beta, **options)["held_out"]["y"]
        by_draw = scores.values.reshape(-1, scores.shape[-1])
        nll[row, column] = mixture_nll(by_draw, draw_weights(scores))
    row, column = map(int, np.unravel_index(nll.argmin(), nll.shape))
    labels = [p.scale if np.isscalar(p.scale) else str(p.scale) for p in priors]
    table = xr.DataArray(nll, coords={"prior_scale": labels, "beta": betas}, name="nll")
    return Choice(priors[row], betas[column], table)
