"""Choices on held-out rows: of a prior and a wall, and of the few draws that predict best."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._arguments import positive, whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.models._net.labelled import for_targets, held_out_rows
from pp_bounded.models._net.mode import CALIBRATION, Mode
from pp_bounded.models._net.model import BaseModel, check_model
from pp_bounded.models._net.priors import GaussianPrior
from pp_bounded.models._serving.draws import DIGEST, NetDraws, groups_of_chains

from .calibration import TEMPERATURES, Fit, Scorer, held_out_group
from .modes import with_noise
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


def best_draws(
    model: BaseModel[Any], draws: Any, held_out: Any, *, count: int, progress_bar: bool = True
) -> InferenceData:
    """Keep the few draws whose mixture predicts held-out data best, and calibrate it anew.

    Serving costs a forward pass for each draw. Starting from none, this adds the draw that lowers
    the negative log likelihood (NLL) most, until it has ``count``. A regression's checkpoint
    first gets the noise of its residuals on these rows.

    Args:
        model: From ``as_model``, in either back end.
        draws: As for ``predict``, from any sampler.
        held_out: Validation data, as for ``sample_net``.
        count: How many draws to keep.
        progress_bar: Whether to show one.

    Returns:
        Inference data with one chain, whose draws count equally and come in the order chosen. In
        its group ``held_out``, ``nll`` is that of the first draw, of the first two, and so on.
    """
    given = NetDraws.of(model, draws)
    if whole("count", count) > math.prod(given.shape):
        raise ValueError(f"count is {count}, but there are only {math.prod(given.shape)} draws.")
    data = held_out_rows(model, held_out)
    if given.lacks_noise:
        model = for_targets(model, data)
        own = (model._checked_mode(given.mode_at(at), "A mode") for at in np.ndindex(given.shape))
        given = NetDraws.of(model, [with_noise(model, mode, data) for mode in own])

    modes, scores = [], []
    with tqdm(total=math.prod(given.shape), desc="score", disable=not progress_bar) as bar:
        for indices in given.sharing_frozen():
            frozen = {n: v for n, v in given.frozen_at(indices[0]).items() if n != CALIBRATION}
            placed, frozen = model._like_own(frozen), model._library.on_host(frozen)
            scorer = Scorer.of(model, placed, data)
            for index in indices:
                modes.append((index, frozen))
                weights = model._like_own(given.draw_at(index))
                scores.append(scorer.tempered(Mode(weights, placed)))
                bar.update()

    chosen, fits = _greedily(np.stack(scores), count)
    kept = [Mode(given.draw_at(modes[number][0]), modes[number][1]) for number in chosen]
    groups, fit = groups_of_chains([kept]), fits[-1]
    record = {"nll": fit.nll, CALIBRATION: float(TEMPERATURES[fit.at])}
    groups["posterior"].attrs |= {n: v for n, v in given.posterior.attrs.items() if n != DIGEST} | {
        "exact": 0,
        CALIBRATION: record[CALIBRATION],
    }
    held_out = held_out_group(np.stack(scores)[None, chosen, fit.at], groups["posterior"], record)
    return assemble(groups | {"held_out": held_out.assign(nll=("draw", [f.nll for f in fits]))})


def _greedily(scores: np.ndarray, count: int) -> tuple[list[int], list[Fit]]:
    chosen, fits, mixed = list[int](), [], scores[0]
    for size in range(count):
        others = [number for number in range(len(scores)) if number not in chosen]
        shares = [size / (size + 1), 1 / (size + 1)]
        trials = [Fit.of([mixed, scores[number]], shares) for number in others]
        at = best([trial.losses for trial in trials])
        chosen.append(others[at])
        fits.append(trials[at])
        mixed = -mixture_losses(scores[chosen])
    return chosen, fits
