"""A net's run, judged by its predictions. Its weights can trade places, and so never mix."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from pp_bounded.evaluation._convergence import rank_diagnostics
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.evaluation._uncertainty import entropy, variance

Groups = Mapping[str, xr.Dataset]

_SCORED = ("held_out", "training_fit")
_WATCHED = 256
# More draws are advised if they could take this many nats off the NLL, or there are hardly any.
_WORTHWHILE_GAIN, _LEAST_DRAWS = 0.05, 3


class Note(NamedTuple):
    finding: str
    advice: str | None = None


def is_net(groups: Groups) -> bool:
    return "training_fit" in groups or bool({"probs", "mu"} & set(groups.get("predictions", ())))


def runs_in_cycles(groups: Groups) -> bool:
    return "cycles" in groups


def cycle_notes(groups: Groups) -> Iterator[Note]:
    region, held_out = groups["region"], groups.get("held_out", xr.Dataset()).attrs
    beta, kept = float(region["beta"].mean()), float(region["acceptance"].mean())
    wall = f"a wall at beta = {beta:.2g}" if np.isfinite(beta) else "no wall"
    yield Note(
        f"Cycles: {region.attrs['cycles']} for each chain, with {wall} and a temperature of "
        f"{float(region['temperature'].mean()):.2g}; {kept:.0%} of them were kept. The draws are "
        "an ensemble, and no posterior's.",
        None
        if held_out or kept >= 0.5
        else "Most cycles failed to fit the data again. Give held_out, or raise cycle_epochs.",
    )
    if held_out:
        outcome = "the draws have" if held_out["sampling_helped"] else "no draw helped, so it stays"
        yield Note(
            f"Held-out NLL: the checkpoint has {held_out['checkpoint_nll']:.4g}, and calibrated "
            f"{held_out['calibrated_checkpoint_nll']:.4g}; {outcome} {held_out['nll']:.4g}."
        )


def prediction_notes(groups: Groups) -> Iterator[Note]:
    """Further draws can take about 1/(n − 1) of the disagreement of n off a mixture's NLL."""
    if groups.get("held_out", xr.Dataset()).attrs.get("sampling_helped") == 0:
        return
    values, disagreement = _disagreement(groups)
    chains, length = values.shape[:2]
    count, varying = float(chains * length), np.ptp(values, axis=1).all(axis=0)
    if not runs_in_cycles(groups) and length >= 8 and varying.any():
        # Chains of different modes are meant to differ, so each counts by itself.
        sizes = [np.median(rank_diagnostics(chain[None][..., varying])[1]) for chain in values]
        count = min(count, float(sum(sizes)))
    gain = max(disagreement, 0) / max(count - 1, 1)
    more = "Run more cycles" if runs_in_cycles(groups) else "Take more draws"
    yield Note(
        f"Predictions: they are worth {count:.0f} independent draws, which disagree by "
        f"{disagreement:.2g} nats. Any number of further draws would lower the NLL by about "
        f"{gain:.2g}.",
        f"{more}: the predictions have not settled."
        if gain > _WORTHWHILE_GAIN or count < _LEAST_DRAWS
        else None,
    )


def _disagreement(groups: Groups) -> tuple[np.ndarray, float]:
    """Some predicted values, as (chain, draw, value), and what mixing the draws gains in nats."""
    if names := [name for name in _SCORED if name in groups]:
        scored = groups[names[0]]["y"]
        values, shares = scored.values.astype(float), draw_weights(scored)[..., None]
        gaps = special.logsumexp(values, axis=(0, 1), b=shares) - (shares * values).sum(axis=(0, 1))
        # A row that one draw finds all but impossible says little about further draws.
        return values[..., :_WATCHED], float(np.minimum(gaps, 2).mean())
    predictions = groups["predictions"].isel(input=slice(_WATCHED), missing_dims="ignore")
    if "probs" in predictions:
        values, gap = predictions["probs"].values, entropy(predictions)["epistemic"].values
    else:
        values, parts = predictions["mu"].values, variance(predictions)
        gap = np.log((parts["total"] / parts["aleatoric"]).values) / 2
    return values.reshape(*values.shape[:2], -1)[..., :_WATCHED], float(gap.mean())
