"""Lower and upper entropy over the convex hull of a credal set."""

import warnings
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import entr

from pp_bounded.evaluation._draws import labelled, template_of

from .bounds import member_probs

_TOLERANCE = 1e-6  # nats
_BARRIERS = np.append(0.5 ** np.arange(34), np.full(4, 0.5**33))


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
    """Maximise H(wP) + μ Σ log w by Newton steps as μ falls, on (input, member, class).

    First-order methods stall here: a confident classifier's entropy is very badly conditioned.
    """
    num_members = vertices.shape[1]
    shares = np.full(vertices.shape[:2], 1 / num_members)
    for previous, barrier in pairwise(_BARRIERS):
        parts = shares[..., None] * vertices
        mixture = np.maximum(parts.sum(1, keepdims=True), 1e-300)
        # The unknowns are relative changes of the shares, which keeps the system well scaled. With
        # the previous μ in the Hessian, a share bound for zero falls in step with μ.
        hessian = (parts / mixture) @ parts.swapaxes(1, 2) + previous * np.eye(num_members)
        gradient = barrier - (parts * np.log(mixture)).sum(-1)
        free, normal = np.linalg.solve(hessian, np.stack([gradient, shares], -1)).transpose(2, 0, 1)
        step = free - normal * ((shares * free).sum(1) / (shares * normal).sum(1))[:, None]
        shares *= 1 + step / np.maximum(-step.min(1, keepdims=True) / 0.9, 1)
        shares /= shares.sum(1, keepdims=True)
    mixture = np.einsum("nk,nkc->nc", shares, vertices)
    found = np.maximum(entr(mixture).sum(-1), entr(vertices).sum(-1).max(-1))
    # For any q, the members' largest cross-entropy against q bounds the maximum from above.
    bound = -np.einsum("nkc,nc->nk", vertices, np.log(np.maximum(mixture, 1e-300))).min(-1)
    gap = np.max(bound - found)
    if gap > _TOLERANCE:
        warnings.warn(f"The upper entropy may be up to {gap:.1e} too low.", stacklevel=3)
    return found
