"""One temperature for all the draws, chosen on held-out data, and the draws that predict best.

It divides a classifier's logits, and multiplies a regression's noise.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import special
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._io.labels import DRAWS
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.models._net.data import Data, held_out_pair, windows
from pp_bounded.models._net.likelihoods import tempered
from pp_bounded.models._net.mode import CALIBRATION, OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._serving.draws import DIGEST, Groups, NetDraws, draw_coords, groups_of_chains
from pp_bounded.models._serving.features import above_frozen_layers

TEMPERATURES = 2 ** (np.arange(-8, 25) / 8)
UNTEMPERED = 8

_BATCH_SIZE = 256
# Of the logarithm, as a prior. A few rows that are all right would otherwise choose certainty.
_TEMPERATURE_SD = 0.5


class NoGainWarning(UserWarning):
    """Sampling did not improve on the net that it began with."""


@dataclass(frozen=True)
class Scorer:
    """Rows on which draws are scored. If some layers are frozen, they are those given here."""

    model: BaseModel[Any]
    data: Data
    batch_size: int

    @classmethod
    def of(cls, model: BaseModel[Any], frozen: Arrays, data: Data) -> "Scorer":
        # A net that needs small batches for training may not have room for large ones here.
        size = min(_BATCH_SIZE, 4 * (model.batch_size or _BATCH_SIZE), data.size)
        model, data = above_frozen_layers(model, frozen, data, size)
        return cls(model, data, size)

    def plain(self, mode: Mode) -> np.ndarray:
        """Each row's log likelihood."""
        return self._by_batch(_plain, mode)

    def tempered(self, mode: Mode) -> np.ndarray:
        """The same at each of the ``TEMPERATURES``, along a first axis."""
        return self._by_batch(_tempered, mode)

    def _by_batch(self, function: Any, mode: Mode) -> np.ndarray:
        model, library = self.model, self.model._library
        score = model._jit(function)
        parts = [
            library.numpy(score(mode, self.data.take(rows)))[..., -new:]
            for rows, new in windows(self.data.size, self.batch_size, overlap=library.fixed_shapes)
        ]
        return np.concatenate(parts, axis=-1)


def _plain(model: BaseModel[Any], mode: Mode, batch: Data) -> Any:
    return model._log_likelihood(model._targets(*mode, batch.inputs), batch.y, batch.weights)


def _tempered(model: BaseModel[Any], mode: Mode, batch: Data) -> Any:
    library, predicted = model._library, model._targets(*mode, batch.inputs)

    def at(temperature: Any) -> Any:
        warmer = tempered(library, predicted, temperature)
        return model._log_likelihood(warmer, batch.y, batch.weights)

    return library.map(at, model._cast(TEMPERATURES, next(iter(mode.weights.values()))))


class Fit(NamedTuple):
    """The best of the ``TEMPERATURES``, by its index, and a mixture's NLL there."""

    at: int
    nll: float

    @classmethod
    def of(cls, scores: np.ndarray, shares: Any = None) -> "Fit":
        """``scores`` are laid out (draw, temperature, row)."""
        nll = mixture_nll(scores, shares)
        penalty = np.log(TEMPERATURES) ** 2 / (2 * _TEMPERATURE_SD**2 * scores.shape[-1])
        best = int(np.argmin(np.nan_to_num(nll + penalty, nan=np.inf)))
        return cls(best, float(nll[best]))


def mixture_nll(scores: np.ndarray, shares: Any = None) -> Any:
    """From log likelihoods with the draws first and the rows last."""
    shares = np.full(len(scores), 1 / len(scores)) if shares is None else np.ravel(shares)
    shares = shares.reshape(-1, *[1] * (scores.ndim - 1))
    return -special.logsumexp(scores.astype(float), axis=0, b=shares).mean(axis=-1)


def calibrated(groups: Groups) -> Groups:
    """A run under its best temperature; or its modes alone under theirs, if those do better.

    Each chain's first draw is its mode, and the ``held_out`` group has each draw's tempered scores.
    """
    held_out = groups["held_out"]
    scores = held_out["tempered"].transpose(*DRAWS, ...).values
    shares = draw_weights(held_out).reshape(scores.shape[:2])
    modes, of_modes = scores[:, 0], shares.sum(axis=1)
    fit, alone = Fit.of(scores.reshape(-1, *scores.shape[2:]), shares), Fit.of(modes, of_modes)
    record = {
        "checkpoint_nll": float(mixture_nll(modes[:, UNTEMPERED], of_modes)),
        "calibrated_checkpoint_nll": alone.nll,
        "sampling_helped": int(fit.nll < alone.nll - 1e-6),
    }
    if not record["sampling_helped"]:
        warnings.warn(
            f"Sampling did not help on the held-out data: its draws have an NLL of {fit.nll:.4g}, "
            f"and the calibrated checkpoint {alone.nll:.4g}. The result is that checkpoint.",
            NoGainWarning,
            stacklevel=4,
        )
        fit, scores = alone, scores[:, :1]
        groups = {n: g.isel(draw=slice(1), missing_dims="ignore") for n, g in groups.items()}
    temperature = float(TEMPERATURES[fit.at])
    record |= {"nll": fit.nll, CALIBRATION: temperature}
    groups = groups | {"held_out": _held_out(scores[:, :, fit.at], groups["held_out"], record)}
    if "posterior" in groups:
        groups["posterior"] = groups["posterior"].assign_attrs({CALIBRATION: temperature})
    if "predictions" in groups and temperature != 1:
        groups["predictions"] = _warmer(groups["predictions"], temperature)
    return groups


def _held_out(scores: np.ndarray, like: xr.Dataset, record: dict[str, Any]) -> xr.Dataset:
    return xr.Dataset({OBSERVED_SITE: ([*DRAWS, "input"], scores)}, draw_coords(like), record)


def _warmer(predictions: xr.Dataset, temperature: float) -> xr.Dataset:
    """What the draws would have predicted under the temperature."""
    if "probs" not in predictions:
        return predictions.assign(sigma=predictions["sigma"] * temperature)
    powers = predictions["probs"] ** (1 / temperature)
    return predictions.assign(probs=powers / powers.sum("class"))


def best_draws(
    model: BaseModel[Any], draws: Any, held_out: Any, *, count: int, progress_bar: bool = True
) -> InferenceData:
    """Keep the few draws whose mixture predicts held-out data best, and calibrate it anew.

    Serving costs a forward pass for each draw. Starting from none, this adds the draw that lowers
    the negative log likelihood (NLL) most, until it has ``count``.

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
    if not isinstance(model, BaseModel):
        raise TypeError(f"model must come from as_model(net); got {type(model).__name__}.")
    given = NetDraws.of(model, draws)
    if whole("count", count) > math.prod(given.shape):
        raise ValueError(f"count is {count}, but there are only {math.prod(given.shape)} draws.")
    data = model._labelled(*held_out_pair(held_out), "held_out", weighted=False)

    modes, scores = [], []
    with tqdm(total=math.prod(given.shape), desc="score", disable=not progress_bar) as bar:
        for indices in given.sharing_frozen():
            frozen = {n: v for n, v in given.frozen_at(indices[0]).items() if n != CALIBRATION}
            placed, frozen = model._like_own(frozen), model._library.on_host(frozen)
            scorer = Scorer.of(model, placed, data)
            for index in indices:
                modes.append((index, frozen))
                weights = model._like_own(_weights_at(given, index))
                scores.append(scorer.tempered(Mode(weights, placed)))
                bar.update()

    chosen, fits = _greedily(np.stack(scores), count)
    kept = [Mode(_weights_at(given, modes[number][0]), modes[number][1]) for number in chosen]
    groups, fit = groups_of_chains([kept]), fits[-1]
    record = {"nll": fit.nll, CALIBRATION: float(TEMPERATURES[fit.at])}
    groups["posterior"].attrs |= {n: v for n, v in given.posterior.attrs.items() if n != DIGEST} | {
        "exact": 0,
        CALIBRATION: record[CALIBRATION],
    }
    held_out = _held_out(np.stack(scores)[None, chosen, fit.at], groups["posterior"], record)
    return assemble(groups | {"held_out": held_out.assign(nll=("draw", [f.nll for f in fits]))})


def _weights_at(draws: NetDraws, index: tuple[int, int]) -> Arrays:
    return {name: value[0] for name, value in draws.weights_at([index]).items()}


def _greedily(scores: np.ndarray, count: int) -> tuple[list[int], list[Fit]]:
    chosen, fits, mixed = list[int](), [], scores[0]
    for size in range(count):
        shares = [size / (size + 1), 1 / (size + 1)]
        trials = {
            number: Fit.of(np.stack([mixed, one]), shares)
            for number, one in enumerate(scores)
            if number not in chosen
        }
        chosen.append(min(trials, key=lambda number: np.nan_to_num(trials[number].nll, nan=np.inf)))
        fits.append(trials[chosen[-1]])
        mixed = special.logsumexp(scores[chosen], axis=0) - math.log(size + 1)
    return chosen, fits
