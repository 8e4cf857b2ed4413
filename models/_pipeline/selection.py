"""Choosing among candidates by their losses on the same rows."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from pp_bounded._arguments import positive
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.models._net.data import held_out_pair
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._net.priors import GaussianPrior

BETAS = (1.0, 0.6, 0.3, 0.1)


class NoGainWarning(UserWarning):
    """Sampling did not improve on the net that it began with."""


def best(losses: Any, margin: float = 0.0) -> int:
    """The number of the candidate whose ``losses``, laid out (candidate, row), are lowest.

    A later candidate must beat the best before it by ``margin`` standard errors of their
    difference. One whose loss is not finite never wins.
    """
    chosen = 0
    for number, own in enumerate(losses):
        if not np.isfinite(own).all():
            continue
        gain = losses[chosen] - own
        if not np.isfinite(gain).all() or gain.mean() > margin * gain.std() / math.sqrt(gain.size):
            chosen = number
    return chosen


def mixture_losses(scores: np.ndarray, shares: Any = None) -> np.ndarray:
    """Each row's negative log likelihood, from the draws' log likelihoods along the first axis."""
    shares = np.full(len(scores), 1 / len(scores)) if shares is None else np.ravel(shares)
    shares = shares.reshape(-1, *[1] * (scores.ndim - 1))
    return -special.logsumexp(scores.astype(float), axis=0, b=shares)


@dataclass(frozen=True)
class Choice:
    """The best ``prior`` and ``beta``, and the validation ``nll`` of each pair tried."""

    prior: GaussianPrior | None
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
    if not isinstance(prior := model.prior, GaussianPrior | None):
        raise TypeError("Only a GaussianPrior has a scale to choose. Give the model one.")
    if isinstance(modes, int):
        raise TypeError("modes must be trained weights. Call train first.")
    if clash := sorted({"beta", "radius", "keep_weights", "predict_at"} & set(options)):
        raise TypeError(f"choose_settings sets {clash} itself. Give the candidates as betas.")
    priors, like = [prior], prior or GaussianPrior()
    if prior_scales is not None:
        priors = [GaussianPrior(scale, like.fan_in, like.center) for scale in prior_scales]
    betas = [positive("Each of betas", beta, "Try 0.1 to 1.", infinite=True) for beta in betas]
    if not (priors and betas):
        raise ValueError("prior_scales and betas must each hold at least one value.")
    held_out_pair(held_out)
    options |= {"held_out": held_out, "keep_weights": False}
    options["modes"] = model.mode if modes is None else modes

    candidates, losses = list(itertools.product(priors, betas)), []
    for prior, beta in candidates:
        with warnings.catch_warnings(category=NoGainWarning, action="ignore"):
            scores = sample(model._with(prior=prior), beta=beta, **options)["held_out"]["y"]
        losses.append(mixture_losses(np.vstack(scores.values), draw_weights(scores)))
    scales = [(prior or like).scale for prior in priors]
    coords = {"prior_scale": [s if np.isscalar(s) else str(s) for s in scales], "beta": betas}
    table = np.mean(losses, axis=1).reshape(len(priors), len(betas))
    return Choice(*candidates[best(losses)], xr.DataArray(table, coords, name="nll"))
