"""NumPyro's and Pyro's ways of giving a mass matrix, and users' scales, as flat arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pp_bounded._arguments import check_names

Slices = Mapping[str, slice]


def _size(slices: Slices) -> int:
    return max(part.stop for part in slices.values())


def _places(argument: str, block: Any, slices: Slices) -> np.ndarray:
    names = (block,) if isinstance(block, str) else tuple(block)
    check_names(argument, names, slices)
    return np.concatenate([np.arange(slices[name].start, slices[name].stop) for name in names])


def _disjoint(argument: str, blocks: Any, slices: Slices) -> list[np.ndarray]:
    places = [_places(argument, block, slices) for block in blocks]
    if places and np.bincount(np.concatenate(places)).max() > 1:
        raise ValueError(f"{argument} names a site twice. Put each site in one block.")
    return places


def block_mask(dense_mass: Any, slices: Slices) -> np.ndarray | None:
    """Where a metric with these dense blocks may be non-zero; None if there are no blocks."""
    if not isinstance(dense_mass, list | tuple) or not dense_mass:
        return None
    mask = np.eye(_size(slices), dtype=bool)
    for places in _disjoint("dense_mass", dense_mass, slices):
        mask[np.ix_(places, places)] = True
    return mask


def _covariance(name: str, value: Any, size: int) -> np.ndarray:
    array = np.asarray(value, dtype=float)
    if array.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} has shape {array.shape}. For {size} unconstrained parameters give one "
            f"number, ({size},) or ({size}, {size})."
        )
    diagonal = np.diag(array) if array.ndim == 2 else array
    valid = bool(np.isfinite(array).all() and (diagonal > 0).all())
    if valid and array.ndim == 2:
        correlation = array / np.sqrt(np.outer(diagonal, diagonal))
        symmetric = np.allclose(correlation, correlation.T, atol=1e-4)
        valid = symmetric and bool(np.linalg.eigvalsh(correlation)[0] > 0)
    if not valid:
        raise ValueError(f"{name} must be finite, symmetric and positive definite: a covariance.")
    return array


def given_metric(value: Any, slices: Slices) -> np.ndarray | None:
    """``inverse_mass_matrix`` as a matrix, its diagonal, or one number if that says it all."""
    if value is None:
        return None
    name, size = "inverse_mass_matrix", _size(slices)
    if isinstance(value, Mapping):
        dense = any(np.ndim(block) == 2 for block in value.values())
        array = np.eye(size) if dense else np.ones(size)
        for key, places in zip(value, _disjoint(name, value, slices), strict=True):
            block = _covariance(f"{name}[{key!r}]", value[key], places.size)
            if dense:
                block = block if block.ndim == 2 else np.eye(places.size) * block
            array[np.ix_(places, places) if dense else places] = block
    else:
        array = _covariance(name, value, size)
    return np.asarray(array[0]) if array.ndim == 1 and (array == array[0]).all() else array


def given_scales(value: Any, shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
    """``curvature`` as a flat σ: from one number, a flat vector, or site → values."""

    def spread(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        array = np.asarray(values)
        if array.dtype.kind not in "fiu" or not (np.isfinite(array) & (array > 0)).all():
            raise ValueError(f"{name} must hold positive, finite scales (standard deviations).")
        if array.shape not in ((), shape):
            raise ValueError(
                f"{name} has shape {array.shape}. Give one number, or the unconstrained shape "
                f"{shape}."
            )
        return np.broadcast_to(array, shape).ravel()

    if not isinstance(value, Mapping):
        return spread("curvature", value, (sum(int(np.prod(s)) for s in shapes.values()),))
    if set(value) != set(shapes):
        raise ValueError(
            f"curvature has scales for {sorted(value)}, but the latent sites are {list(shapes)}. "
            "Give one entry for each."
        )
    return np.concatenate([spread(f"curvature[{n!r}]", value[n], s) for n, s in shapes.items()])
