"""Whether chains have mixed, by the standard of Vehtari et al. (2021)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from pp_bounded.evaluation._convergence import rank_diagnostics, tail_size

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
    def good(self) -> bool:
        return self.r_hat < MAX_R_HAT and min(self.ess, self.tail_ess) >= MIN_ESS


def _watched(groups: Mapping[str, xr.Dataset]) -> dict[str, np.ndarray]:
    """The log density and each site, as (chain, draw, quantity); of large sites, a selection."""
    lp, posterior = groups["sample_stats"]["lp"], groups.get("posterior", xr.Dataset())
    drawn = posterior.sizes.get("draw") == lp.sizes["draw"] and not posterior.attrs.get(
        "fine_tuned"
    )
    names = [str(name) for name in groups["scale"] if drawn and name in posterior]
    share = max(min(_WATCHED_VALUES // lp.size, 2000) // max(len(names), 1), 1)
    watched = {"the log density": lp.values[..., None]}
    for name in names:
        values = posterior[name].values.reshape(*lp.shape, -1)
        watched[repr(name)] = values[..., :: -(-max(values.shape[-1], 1) // share)]
    # A Cholesky factor's fixed entries have no R-hat.
    varying = {name: v[..., np.ptp(v, axis=(0, 1)) > 0] for name, v in watched.items()}
    return {name: values for name, values in varying.items() if values.size}


def mixing_of(groups: Mapping[str, xr.Dataset], modes: Sequence[np.ndarray]) -> Mixing | None:
    """``modes`` lists the chains of each mode. None if there are too few distinct draws."""
    found = []
    for site, values in _watched(groups).items():
        for chains in modes if values.shape[1] >= 8 else ():
            r_hat, ess = rank_diagnostics(values[chains])
            tail = tail_size(values[chains])
            found.append(Mixing(float(r_hat.max()), float(ess.min()), float(tail.min()), site))
    if not found:
        return None
    r_hats, sizes, tails, _ = zip(*found, strict=True)
    slowest = min(found, key=lambda one: min(one.ess, one.tail_ess))
    return Mixing(max(r_hats), min(sizes), min(tails), slowest.site)
