"""Scoring draws on rows, and one temperature for all the draws.

The temperature divides a classifier's logits, and multiplies a regression's noise.
"""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded._io.inference_data import DRAWS, Groups
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.models._net.data import Data, windows
from pp_bounded.models._net.likelihoods import summarize, tempered
from pp_bounded.models._net.mode import CALIBRATION, OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._serving.draws import draw_coords
from pp_bounded.models._serving.features import above_frozen_layers, in_order

from .selection import NoGainWarning, best, mixture_losses

TEMPERATURES = 2 ** (np.r_[-8:25, -9:-25:-1] / 8)
"""From 1/8 to 8. A checkpoint's scores have this order, and may lack those under 1/2."""
UNTEMPERED = 8

_BATCH_SIZE = 256
# Of the logarithm, as a prior. A few rows that are all right would otherwise choose certainty.
_TEMPERATURE_SD = 0.5


@dataclass(frozen=True)
class Scorer:
    """Rows on which draws are scored. Frozen layers run on them once, if that can be done."""

    model: BaseModel[Any]
    data: Data
    batch_size: int

    @classmethod
    def of(cls, model: BaseModel[Any], frozen: Arrays | None, data: Data) -> "Scorer":
        """``frozen`` has the frozen arrays of every draw, or is None if they differ."""
        # A net that needs small batches for training may not have room for large ones here.
        size = min(_BATCH_SIZE, 4 * (model.batch_size or _BATCH_SIZE), data.size)
        if data.y is None and not in_order(data.inputs):
            return cls(model, data, 1)
        if frozen is not None and not data.reread:
            model, data = above_frozen_layers(model, frozen, data._replace(fresh=None), size)
        return cls(model, data, size)

    def plain(self, mode: Mode) -> np.ndarray:
        """Each row's log likelihood."""
        return self.by_batch(_plain, mode)["plain"]

    def tempered(self, mode: Mode) -> np.ndarray:
        """The same at each of the ``TEMPERATURES``, along a first axis."""
        return self.by_batch(_tempered, mode)["tempered"].T

    def predictions(self, mode: Mode) -> dict[str, np.ndarray]:
        return self.by_batch(_predictions, mode)

    def by_batch(self, function: Any, mode: Mode) -> dict[str, np.ndarray]:
        """``function(model, mode, batch)`` gives arrays with a row for each input, by name."""
        library, score, parts = self.model._library, self.model._jit(function), []
        for rows, new in windows(self.data.size, self.batch_size, overlap=library.fixed_shapes):
            found = library.on_host(score(mode, self.data.take(rows)))
            parts.append({name: values[-new:] for name, values in found.items()})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _plain(model: BaseModel[Any], mode: Mode, batch: Data) -> Arrays:
    predicted = model._targets(*mode, batch.inputs)
    return {"plain": model._likelihood.of_rows(predicted, batch.y, batch.weights)}


def _tempered(model: BaseModel[Any], mode: Mode, batch: Data) -> Arrays:
    library, predicted = model._library, model._targets(*mode, batch.inputs)

    def at(temperature: Any) -> Any:
        warmer = tempered(library, predicted, temperature)
        return model._likelihood.of_rows(warmer, batch.y, batch.weights)

    temperatures = model._cast(TEMPERATURES, model._like)
    return {"tempered": library.map(at, temperatures).T}


def _predictions(model: BaseModel[Any], mode: Mode, batch: Data) -> Arrays:
    return summarize(model._library, model._targets(*mode, batch.inputs))


class Fit(NamedTuple):
    """The best of the ``TEMPERATURES``, by its index, and a mixture's loss on each row there."""

    at: int
    losses: np.ndarray

    @classmethod
    def of(cls, scores: Any, shares: Any = None) -> "Fit":
        """``scores`` are laid out (draw, temperature, row)."""
        losses = mixture_losses(np.asarray(scores), shares)
        count, rows = losses.shape
        penalty = np.log(TEMPERATURES[:count]) ** 2 / (2 * _TEMPERATURE_SD**2 * rows)
        at = best(losses + penalty[:, None])
        return cls(at, losses[at])

    @property
    def nll(self) -> float:
        return float(self.losses.mean())


def calibrated(groups: Groups) -> Groups:
    """A run under its best temperature; or its modes alone under theirs, if those do better.

    Each chain's first draw is its mode, and the ``held_out`` group has each draw's tempered scores.
    """
    held_out = groups["held_out"]
    scores = held_out["tempered"].transpose(*DRAWS, ...).values
    shares = draw_weights(held_out).reshape(scores.shape[:2])
    modes, of_modes = scores[:, 0], shares.sum(axis=1)
    fit, alone = Fit.of(np.concatenate(scores), shares), Fit.of(modes, of_modes)
    record = {
        "checkpoint_nll": float(mixture_losses(modes[:, UNTEMPERED], of_modes).mean()),
        "calibrated_checkpoint_nll": alone.nll,
        # Copies of the modes must not win by rounding.
        "sampling_helped": best([alone.losses - 1e-6, fit.losses]),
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
    groups = groups | {"held_out": held_out_group(scores[:, :, fit.at], groups["held_out"], record)}
    if "posterior" in groups:
        groups["posterior"] = groups["posterior"].assign_attrs({CALIBRATION: temperature})
    if "predictions" in groups and temperature != 1:
        groups["predictions"] = _warmer(groups["predictions"], temperature)
    return groups


def held_out_group(scores: np.ndarray, like: xr.Dataset, record: dict[str, Any]) -> xr.Dataset:
    return xr.Dataset({OBSERVED_SITE: ([*DRAWS, "input"], scores)}, draw_coords(like), record)


def _warmer(predictions: xr.Dataset, temperature: float) -> xr.Dataset:
    """What the draws would have predicted under the temperature."""
    if "probs" not in predictions:
        return predictions.assign(sigma=predictions["sigma"] * temperature)
    powers = predictions["probs"] ** (1 / temperature)
    return predictions.assign(probs=powers / powers.sum("class"))
