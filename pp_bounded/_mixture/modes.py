"""Which centres are the same mode."""

from collections.abc import Mapping

import numpy as np
import xarray as xr


def unconstrained(groups: Mapping[str, xr.Dataset], group: str) -> np.ndarray:
    """A group's latent sites side by side in the unconstrained space, as (chain, parameter)."""
    free = groups.get(f"unconstrained_{group}", xr.Dataset())
    arrays = [(free if name in free else groups[group])[name].values for name in groups["scale"]]
    return np.concatenate([a.reshape(len(a), -1) for a in arrays], axis=-1)


def coincide(a: np.ndarray, a_sigma: np.ndarray, b: np.ndarray, b_sigma: np.ndarray) -> bool:
    """Whether two centres lie within half a standard deviation of each other, in all.

    Above 100 parameters that allowance grows as √d, as the search's tolerance does.
    """
    allowance = 0.5 * max(1, a.size / 100) ** 0.5
    return bool(np.linalg.norm((a - b) / np.minimum(a_sigma, b_sigma)) < allowance)


def count_modes(centers: np.ndarray, sigmas: np.ndarray) -> int:
    distinct: list[tuple[np.ndarray, np.ndarray]] = []
    for mode in zip(centers, sigmas, strict=True):
        if not any(coincide(*mode, *other) for other in distinct):
            distinct.append(mode)
    return len(distinct)
