"""``choose_settings``: a run of ``sample_net`` for each prior and wall, and the best of them."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import positive
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._net.model import BaseModel, check_model
from pp_bounded.models._net.priors import GaussianPrior

from .sampling import sample_net
from .selection import NoGainWarning, best, mixture_losses


@dataclass(frozen=True)
class Choice:
    """The best ``prior`` and ``beta``, and the validation ``nll`` of each pair tried."""

    prior: GaussianPrior | None
    beta: float
    nll: xr.DataArray


def choose_settings(
    model: BaseModel[Any],
    x: Any,
    y: Any = None,
    *,
    held_out: Any,
    key: Any = None,
    seed: int | None = None,
    modes: Mode | Sequence[Mode] | None = None,
    prior_scales: Sequence[float] | None = None,
    betas: Sequence[float] = (1.0, 0.6, 0.3, 0.1),
    **options: Any,
) -> Choice:
    """Run :func:`sample_net` around trained weights for each prior scale and β, and keep the best.

    Nothing is trained, and every setting gets the same key. The best has the lowest negative log
    predictive density on ``held_out``. For one prior, ``sample_net(held_out=…)`` chooses β itself,
    in a single run.

    Args:
        model: From :func:`as_model`, with a ``GaussianPrior``.
        x: The training inputs.
        y: Their targets.
        held_out: Validation data ``(x, y)``.
        key: The random key.
        seed: A number in place of the key.
        modes: Trained weights; by default the model's own.
        prior_scales: Values for the prior's ``scale``; by default only the present one.
        betas: Values for β.
        **options: Further arguments of :func:`sample_net`.
    """
    check_model(model)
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
    if held_out is None:
        raise TypeError("held_out must be inputs and their targets, (x, y), or hold both.")
    options |= {"key": key, "seed": seed, "held_out": held_out, "keep_weights": False}
    options["modes"] = model.mode if modes is None else modes

    candidates, losses = list(itertools.product(priors, betas)), []
    for prior, beta in candidates:
        with warnings.catch_warnings(category=NoGainWarning, action="ignore"):
            run = sample_net(model._with(prior=prior), x, y, beta=beta, **options)
        scores = run["held_out"]["y"]
        losses.append(mixture_losses(np.vstack(scores.values), draw_weights(scores)))
    scales = [(prior or like).scale for prior in priors]
    coords = {"prior_scale": [s if np.isscalar(s) else str(s) for s in scales], "beta": betas}
    table = np.mean(losses, axis=1).reshape(len(priors), len(betas))
    return Choice(*candidates[best(losses)], xr.DataArray(table, coords, name="nll"))
