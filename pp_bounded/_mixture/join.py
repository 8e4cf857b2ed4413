"""Joining the runs of several modes into one mixture, for every back end."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._io.groups import Groups as Groups
from pp_bounded._io.inference_data import with_weights
from pp_bounded._placement.region import Region

from .weights import mode_weights, weight_errors

PRIOR_GROUPS = ("prior", "prior_predictive")
"""Their chains and draws are not the posterior's."""


class ModeWarning(UserWarning):
    """A mode was left out of a mixture."""


@dataclass
class ModeRun:
    """One distinct mode's chains.

    ``members`` are the requested modes that coincide with it. ``witnesses`` are a few positions
    of each chain, as (chain, draw, parameter). ``score`` is what its weight is made from.
    """

    groups: Groups
    region: Region
    sigma: np.ndarray
    members: list[int]
    witnesses: np.ndarray
    score: Any = None


def warn_of_lost_mode(number: int, error: Exception) -> None:
    warnings.warn(f"Mode {number} is left out of the mixture. {error}", ModeWarning, stacklevel=2)


def _overlap(run: ModeRun, others: Sequence[Region]) -> list[float]:
    """For each chain, the share of its draws that lie in another mode's region too."""

    def shared(position: np.ndarray) -> bool:
        return any(np.linalg.norm(other.offset(position)) <= other.radius for other in others)

    return [float(np.mean([shared(position) for position in chain])) for chain in run.witnesses]


def combine(
    runs: Sequence[ModeRun], weighting: Any, requested: int, *, apart: bool = False
) -> Groups:
    """The runs' groups joined along ``chain`` and labelled with modes and weights.

    ``apart`` says that each mode was kept to its own cell.
    """
    weights = mode_weights(weighting, [run.score for run in runs], [run.members for run in runs])
    sizes = np.array([len(run.witnesses) for run in runs])
    mode = np.repeat(np.arange(len(runs)), sizes)
    groups = {}
    for name in list(runs[0].groups):
        # Popped, so that only one group at a time is in memory twice.
        parts = [run.groups.pop(name) for run in runs]
        if "chain" not in parts[0].dims or name in PRIOR_GROUPS:
            groups[name] = parts[0]
            continue
        joined = xr.concat(parts, "chain", data_vars="all").assign_coords(
            chain=np.arange(mode.size)
        )
        groups[name] = with_weights(joined, mode, (weights / sizes)[mode])

    region = groups["region"]
    if apart:
        region["overlap"] = ("chain", np.zeros(mode.size))
    elif np.isfinite(region["radius"]).all():
        shares = [_overlap(run, [o.region for o in runs if o is not run]) for run in runs]
        region["overlap"] = ("chain", np.concatenate(shares))
    weighting = weighting if isinstance(weighting, str) else "given"
    if weighting == "evidence":
        region["log_evidence"] = ("chain", np.array([run.score for run in runs])[mode])
    if weighting == "mass" and len(runs) > 1:
        log_mass, errors = np.transpose([run.score for run in runs])
        region["log_mass"] = ("chain", log_mass[mode])
        region["weight_error"] = ("chain", weight_errors(weights, errors)[mode])
    region.attrs |= {
        "mode_weights": weighting,
        "effective_modes": float(1 / np.sum(weights**2)),
        "merged_modes": sum(len(run.members) - 1 for run in runs),
        "lost_modes": requested - sum(len(run.members) for run in runs),
    }
    return groups
