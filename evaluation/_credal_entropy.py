"""Lower and upper entropy over the convex hull of a credal set."""

import warnings
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import entr

from ._credal_bounds import member_probs
from ._draws import labelled, template_of

_TOLERANCE = 1e-7  # nats
_MAX_STEPS = 5000


def credal_entropy(members: Any) -> xr.Dataset:
    """Each input's `lower` and `upper` entropy over all mixtures of the members, in nats.

    Entropy is concave, so the lower one belongs to a member and the upper one, in general, to a
    mixture. Their difference measures how much the choice of prior matters.

    >>> bounds = credal_entropy([[[[1.0, 0.0]]], [[[0.0, 1.0]]]])
    >>> float(bounds.lower), round(float(bounds.upper), 4)
    (0.0, 0.6931)
    """
    probs, classes = member_probs(members)
    vertices = probs.reshape(len(probs), -1, probs.shape[-1]).swapaxes(0, 1)
    inputs = template_of(classes, without=["class"])
    bounds = {"lower": entr(vertices).sum(-1).min(-1), "upper": _upper_entropy(vertices)}
    return xr.Dataset(
        {name: labelled(bound, inputs) for name, bound in bounds.items()}, attrs={"units": "nats"}
    )


def _upper_entropy(vertices: np.ndarray) -> np.ndarray:
    """Pairwise Frank-Wolfe ascent on (input, member, class), all inputs at once.

    For any q the largest cross-entropy of a member against q bounds the maximum from above, which
    gives each input its stopping rule.
    """
    shares = np.eye(vertices.shape[1])[entr(vertices).sum(-1).argmax(-1)]
    todo = np.arange(len(vertices))
    for _ in range(_MAX_STEPS):
        mixture = np.einsum("nk,nkc->nc", shares[todo], vertices[todo])
        cross = -np.einsum("nkc,nc->nk", vertices[todo], _log(mixture))
        gap = cross.max(-1) - entr(mixture).sum(-1)
        todo, mixture, cross = (part[gap > _TOLERANCE] for part in (todo, mixture, cross))
        if not len(todo):
            break
        gains, gives = cross.argmax(-1), np.where(shares[todo] > 0, cross, np.inf).argmin(-1)
        direction = vertices[todo, gains] - vertices[todo, gives]
        moved = _line_search(mixture, direction, shares[todo, gives])
        shares[todo, gains] += moved
        shares[todo, gives] -= moved
    if gap.max() > 100 * _TOLERANCE:
        warnings.warn(f"The upper entropy may be up to {gap.max():.1e} too low.", stacklevel=3)
    return entr(np.einsum("nk,nkc->nc", shares, vertices).clip(0)).sum(-1)


def _line_search(start: np.ndarray, direction: np.ndarray, most: np.ndarray) -> np.ndarray:
    """The step in [0, most] with the highest entropy, by bisection on the slope."""
    low, high = np.zeros_like(most), most.copy()
    for _ in range(36):
        middle = (low + high) / 2
        rising = np.einsum("nc,nc->n", direction, _log(start + middle[:, None] * direction)) < 0
        low, high = np.where(rising, middle, low), np.where(rising, high, middle)
    return high


def _log(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, 1e-300))
