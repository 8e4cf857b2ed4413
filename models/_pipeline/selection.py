"""Choosing among candidates by their losses on the same rows."""

import math
from typing import Any

import numpy as np
from scipy import special


class NoGainWarning(UserWarning):
    """Sampling did not improve on the net that it began with."""


def best(losses: Any, margin: float = 0.0) -> int:
    """The number of the candidate whose ``losses``, laid out (candidate, row), are lowest.

    A later candidate must beat the best before it by ``margin`` standard errors of their
    difference. One whose loss is not finite never wins.
    """
    chosen = 0
    for number, own in enumerate(losses):
        if not np.isfinite(own).all():
            continue
        gain = losses[chosen] - own
        if not np.isfinite(gain).all() or gain.mean() > margin * gain.std() / math.sqrt(gain.size):
            chosen = number
    return chosen


def mixture_losses(scores: np.ndarray, shares: Any = None) -> np.ndarray:
    """Each row's negative log likelihood, from the draws' log likelihoods along the first axis."""
    shares = np.full(len(scores), 1 / len(scores)) if shares is None else np.ravel(shares)
    shares = shares.reshape(-1, *[1] * (scores.ndim - 1))
    return -special.logsumexp(scores.astype(float), axis=0, b=shares)
