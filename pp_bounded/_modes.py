"""Which centres are the same mode."""

from collections.abc import Mapping

import numpy as np
import xarray as xr


def unconstrained(groups: Mapping[str, xr.Dataset], group: str, lead: int) -> np.ndarray:
    """A group's latent sites side by side in the unconstrained space, after ``lead`` axes."""
    free = groups.get(f"unconstrained_{group}", xr.Dataset())
    arrays = [(free if name in free else groups[group])[name].values for name in groups["scale"]]
    return np.concatenate([a.reshape(*a.shape[:lead], -1) for a in arrays], axis=-1)


def group_modes(centers: np.ndarray, scales: np.ndarray) -> list[int]:
    """For each centre, the first one with which it coincides.

    Two coincide within half a standard deviation in all. Above 100 parameters that allowance
    grows as √d, as the search's tolerance does.
    """
    allowance = 0.5 * max(1, centers.shape[1] / 100) ** 0.5
    firsts: list[int] = []
    for i, (center, scale) in enumerate(zip(centers, scales, strict=True)):
        same = (
            j
            for j in sorted(set(firsts))
            if np.linalg.norm((center - centers[j]) / np.minimum(scale, scales[j])) < allowance
        )
        firsts.append(next(same, i))
    return firsts
