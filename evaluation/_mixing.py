"""Whether chains have mixed, by the standard of Vehtari et al. (2021)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ._convergence import diagnostics

MAX_R_HAT = 1.01
MIN_ESS = 400

_WATCHED_VALUES = 2**22


class Mixing(NamedTuple):
    """The worst figures of any quantity in any mode, and the ``site`` with the fewest draws."""

    r_hat: float
    ess: float
    tail_ess: float
    site: str

    @classmethod
    def worst(cls, modes: Sequence["Mixing | None"]) -> "Mixing | None":
        if len(found := [one for one in modes if one is not None]) < len(modes):
            return None
        r_hat, ess, tail_ess, _ = zip(*found, strict=True)
        return cls(max(r_hat), min(ess), min(tail_ess), min(found, key=lambda one: one.least).site)

    @property
    def least(self) -> float:
        return min(self.ess, self.tail_ess)

    @property
    def good(self) -> bool:
        return self.r_hat < MAX_R_HAT and self.least >= MIN_ESS


def watched(slices: Mapping[str, slice], num_draws: int) -> tuple[list[str], list[int]]:
    """The parameters to judge, of large sites a selection, after the name of each one's site.

    The first name is that of the log density. They are judged in the unconstrained space, where
    none is constant, as the diagonal of a correlation matrix is.
    """
    share = max(min(_WATCHED_VALUES // num_draws, 2000) // max(len(slices), 1), 1)
    names, columns = ["the log density"], list[int]()
    for name, part in slices.items():
        columns += (
            some := range(part.start, part.stop, -(-max(part.stop - part.start, 1) // share))
        )
        names += [repr(name)] * len(some)
    return names, columns


def mixing_of_columns(names: Sequence[str], values: np.ndarray) -> Mixing | None:
    """Of (chain, draw, quantity). None if there are too few distinct draws."""
    # A flat density is constant too.
    first = int(not np.ptp(values[..., 0]) > 0)
    if values.shape[1] < 8 or not np.ptp(values, axis=(0, 1)).any():
        return None
    r_hat, ess, tail = diagnostics(values[..., first:])
    slowest = names[first + np.minimum(ess, tail).argmin()]
    return Mixing(float(r_hat.max()), float(ess.min()), float(tail.min()), slowest)


def mixing_of_draws(lp: np.ndarray, draws: Mapping[str, np.ndarray]) -> Mixing | None:
    names, parts = ["the log density"], [lp[..., None]]
    for name, values in draws.items():
        values = values.reshape(*lp.shape, -1)
        own, columns = watched({name: slice(0, values.shape[-1])}, lp.size * len(draws))
        names, parts = names + own[1:], [*parts, values[..., columns]]
    return mixing_of_columns(names, np.concatenate(parts, axis=-1))


def mixing_of(groups: Mapping[str, xr.Dataset], modes: Sequence[Any]) -> Mixing | None:
    """``modes`` lists the chains of each mode."""
    lp, posterior = groups["sample_stats"]["lp"].values, groups.get("posterior", xr.Dataset())
    free = {**posterior.data_vars, **groups.get("unconstrained_posterior", xr.Dataset()).data_vars}
    drawn = posterior.sizes.get("draw") == lp.shape[1] and not posterior.attrs.get("fine_tuned")
    draws = {str(name): free[name].values for name in groups["scale"] if drawn and name in free}
    return Mixing.worst(
        [mixing_of_draws(lp[own], {n: x[own] for n, x in draws.items()}) for own in modes]
    )
