"""Whether chains have mixed, by the standard of Vehtari et al. (2021)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded.evaluation._convergence import diagnostics

MAX_R_HAT = 1.01
MIN_ESS = 400

_WATCHED_VALUES = 2**22


class Mixing(NamedTuple):
    """The worst figures of any quantity in any mode, and the ``site`` with the fewest draws."""

    r_hat: float
    ess: float
    tail_ess: float
    site: str

    @property
    def least(self) -> float:
        return min(self.ess, self.tail_ess)

    @property
    def good(self) -> bool:
        return self.r_hat < MAX_R_HAT and self.least >= MIN_ESS


def _watched(lp: np.ndarray, draws: Mapping[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The log density and the sites as (chain, draw, quantity), with each quantity's site.

    Of large sites there is a selection.
    """
    share = max(min(_WATCHED_VALUES // lp.size, 2000) // max(len(draws), 1), 1)
    sites, parts = ["the log density"], [lp[..., None]]
    for name in sorted(draws):
        values = draws[name].reshape(*lp.shape, -1)
        parts.append(values[..., :: -(-max(values.shape[-1], 1) // share)])
        sites += [repr(name)] * parts[-1].shape[-1]
    values = np.concatenate(parts, axis=-1)
    # A Cholesky factor's fixed entries have no R-hat.
    varying = np.flatnonzero(np.ptp(values, axis=(0, 1)) > 0)
    return [sites[column] for column in varying], values[..., varying]


def mixing_of_draws(
    lp: np.ndarray, draws: Mapping[str, np.ndarray], modes: Sequence[Any] = (slice(None),)
) -> Mixing | None:
    """``modes`` lists the chains of each mode. None if there are too few distinct draws."""
    sites, values = _watched(lp, draws)
    if not sites or values.shape[1] < 8:
        return None
    r_hat, ess, tail = np.stack([diagnostics(values[chains]) for chains in modes], axis=1)
    slowest = sites[np.minimum(ess, tail).min(axis=0).argmin()]
    return Mixing(float(r_hat.max()), float(ess.min()), float(tail.min()), slowest)


def mixing_of(groups: Mapping[str, xr.Dataset], modes: Sequence[np.ndarray]) -> Mixing | None:
    lp, posterior = groups["sample_stats"]["lp"], groups.get("posterior", xr.Dataset())
    tuned = posterior.attrs.get("fine_tuned")
    drawn = posterior.sizes.get("draw") == lp.sizes["draw"] and not tuned
    draws = {str(n): posterior[n].values for n in groups["scale"] if drawn and n in posterior}
    return mixing_of_draws(lp.values, draws, modes)
