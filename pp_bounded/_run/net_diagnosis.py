"""A net's run, judged by its predictions. Its weights can trade places, and so never mix."""

from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr
from scipy import special

from pp_bounded.evaluation._convergence import DRIFTING
from pp_bounded.evaluation._draws import draw_weights

Groups = Mapping[str, xr.Dataset]
Note = tuple[str, str | None]
"""A finding, and what to change because of it, if anything."""

# More draws are advised if they could take this many nats off the NLL, or there are hardly any.
_WORTHWHILE_GAIN, _LEAST_DRAWS = 0.05, 3


def is_net(groups: Groups) -> bool:
    """Whether it comes from the cycles or the steady chain. The paper's runs ``BoundedMALA``."""
    return groups["region"].attrs.get("preset", "paper") != "paper"


def notes(groups: Groups) -> Iterator[Note]:
    region, held_out = groups["region"], groups.get("held_out", xr.Dataset()).attrs
    beta = float(region.attrs.get("beta", np.inf))
    wall = f"a wall at beta = {beta:.2g}" if np.isfinite(beta) else "no wall"
    if "cycles" not in region.attrs:
        yield f"Chain: Langevin dynamics on batches, with {wall}. Its draws are not exact.", None
    else:
        kept = float(region["acceptance"].mean())
        yield (
            f"Cycles: {region.attrs['cycles']} for each chain, with {wall}; {kept:.0%} of them "
            "were kept. The draws are an ensemble, and no posterior's.",
            "Most cycles failed. Train them as the net was trained: give its loader, loss and "
            "optimizer, half its epochs as cycle_epochs, and as_model any pretrained weights."
            if kept < 0.5 or held_out.get("sampling_helped") == 0
            else None,
        )
        yield _gain(held_out)
    if held_out.get("sampling_helped") != 0:
        yield from _disagreement(groups)
    if any(group.attrs.get("fine_tuned") for group in groups.values()):
        yield "Fine-tuning: the weights kept are no longer posterior draws.", None


def estimator_mixing(region: xr.Dataset) -> Note:
    text = "Chain: Langevin dynamics, whose draws are not exact."
    if not np.isfinite(r_hat := region["r_hat"].values).any():
        return f"{text} There are too few to judge their mixing.", "Raise num_samples."
    return (
        f"{text} The largest R-hat of a chain's predictions is {np.nanmax(r_hat):.2f}.",
        "Raise num_warmup and num_samples." if np.nanmax(r_hat) > DRIFTING else None,
    )


def _gain(held_out: Mapping[str, float]) -> Note:
    if "nll" not in held_out:
        return (
            "Gain: not known, because the run had no held-out rows.",
            "Give held_out, which chooses the wall, calibrates the draws and measures their gain.",
        )
    text = f"Gain: the held-out NLL is {held_out['nll']:.4g}"
    if "checkpoint_nll" in held_out:
        text += (
            f". The checkpoint has {held_out['checkpoint_nll']:.4g}, and calibrated "
            f"{held_out['calibrated_checkpoint_nll']:.4g}"
        )
    helped = held_out.get("sampling_helped", 1)
    return text + ("." if helped else ". No draw helped, so the result is that checkpoint."), None


def _disagreement(groups: Groups) -> Iterator[Note]:
    """Further draws can take about 1/(n − 1) of the disagreement of n off a mixture's NLL."""
    names = [name for name in ("held_out", "training_fit") if "y" in groups.get(name, ())]
    if not names:
        return
    scored = groups[names[0]]["y"]
    values, shares = scored.values.astype(float), draw_weights(scored)[..., None]
    gaps = special.logsumexp(values, axis=(0, 1), b=shares) - (shares * values).sum(axis=(0, 1))
    # A row that one draw finds all but impossible says little about further draws.
    gain = max(float(np.minimum(gaps, 2).mean()), 0) / max(shares.size - 1, 1)
    disagreement, count = max(float(gaps.mean()), 0), shares.size
    rows = "held-out" if names[0] == "held_out" else "training"
    more = "Run more cycles" if "cycles" in groups["region"].attrs else "Take more draws"
    yield (
        f"Disagreement: on {rows} rows, the mixture of the {count} draws has an NLL that is "
        f"{disagreement:.2g} under their own. Any number of further ones would take about "
        f"{gain:.2g} more off.",
        f"{more}: the predictions have not settled."
        if gain > _WORTHWHILE_GAIN or count < _LEAST_DRAWS
        else None,
    )
