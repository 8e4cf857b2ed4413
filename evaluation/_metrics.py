"""Scores of a predictive distribution against the targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import logsumexp, ndtr

from ._draws import (
    blocks_of,
    check_share,
    counted,
    draw_weights,
    per_input,
    template_of,
    unmasked,
    weighted_mean,
)
from ._predictions import against_labels, mean_probs, read_gaussians


@dataclass(frozen=True)
class _Metrics:
    def __repr__(self) -> str:
        figures = (f"{name}={value:.4g}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(figures)})"


@dataclass(frozen=True, repr=False)
class ClassificationMetrics(_Metrics):
    """The result of :func:`classification_metrics`."""

    accuracy: float
    nll: float
    brier: float
    ece: float


@dataclass(frozen=True, repr=False)
class RegressionMetrics(_Metrics):
    """The result of :func:`regression_metrics`."""

    rmse: float
    nll: float
    coverage: float
    prob: float


def classification_metrics(probs: Any, y: Any, *, num_bins: int = 15) -> ClassificationMetrics:
    """Accuracy, NLL, Brier score and expected calibration error of the mean prediction.

    NLL is in nats per input, and infinite if a true label has probability zero. The Brier score
    sums over the classes, so it runs from 0 to 2. ECE uses the bins of :func:`reliability`.

    >>> classification_metrics([[[[0.8, 0.2], [0.6, 0.4]]]], [0, 1])
    ClassificationMetrics(accuracy=0.5, nll=0.5697, brier=0.4, ece=0.4)
    """
    mean, labels = against_labels(mean_probs(probs), y)
    of_truth = mean[np.arange(len(labels)), labels]
    table = _bin(mean, labels, num_bins)
    with np.errstate(divide="ignore"):
        nll = -np.log(of_truth).mean()
    return ClassificationMetrics(
        accuracy=float(np.mean(mean.argmax(-1) == labels)),
        nll=float(nll),
        brier=float(np.mean((mean**2).sum(-1) - 2 * of_truth + 1)),
        ece=float(np.average(abs(table["accuracy"] - table["confidence"]), weights=table["count"])),
    )


def reliability(probs: Any, y: Any, *, num_bins: int = 15) -> xr.Dataset:
    """Mean `confidence`, `accuracy` and `count` in equal bins of the top class's probability.

    `bin` is a bin's centre; a bin includes its upper edge, and empty ones are left out.

    >>> reliability([[[[0.9, 0.1], [0.9, 0.1]]]], [0, 1]).accuracy.values.tolist()
    [0.5]
    """
    return _bin(*against_labels(mean_probs(probs), y), num_bins)


def _bin(mean: np.ndarray, labels: np.ndarray, num_bins: int) -> xr.Dataset:
    if not isinstance(num_bins, int | np.integer) or num_bins < 1:
        raise ValueError(f"num_bins must be a positive integer, but is {num_bins}.")
    confidence = mean.max(-1)
    place = np.searchsorted(np.linspace(0, 1, num_bins + 1)[1:-1], confidence)
    used, place, count = np.unique(place, return_inverse=True, return_counts=True)
    return xr.Dataset(
        {
            "confidence": ("bin", np.bincount(place, confidence) / count),
            "accuracy": ("bin", np.bincount(place, mean.argmax(-1) == labels) / count),
            "count": ("bin", count),
        },
        coords={"bin": (used + 0.5) / num_bins},
    )


def regression_metrics(
    predictions: Any, y: Any, prob: float = 0.95, *, sigma: Any = None
) -> RegressionMetrics:
    """RMSE, NLL in nats per target, and the coverage of the central interval of mass `prob`.

    NLL and coverage come from the exact mixture of one Gaussian per draw. For the coverage of
    highest density regions, or of sampled targets, use ``hdr(draws).coverage(y)``.

    >>> regression_metrics([[[0.0, 0.0]]], [0.0, 3.0], sigma=1.0)
    RegressionMetrics(rmse=2.121, nll=3.169, coverage=0.5, prob=0.95)
    """
    check_share(prob)
    mu, sd = read_gaussians(predictions, sigma)
    inputs, weights = template_of(mu), draw_weights(mu)
    target, counts = per_input(unmasked(y)[0], inputs, "y").astype(float), counted(y, inputs)
    log_density, below = mixture_at(target, mu.values, sd, weights)
    return RegressionMetrics(
        rmse=float(np.sqrt(np.mean((weighted_mean(mu.values, weights) - target)[counts] ** 2))),
        nll=float(-log_density[counts].mean()),
        coverage=float(np.mean(np.abs(below - 0.5)[counts] <= prob / 2)),
        prob=prob,
    )


def mixture_at(y: np.ndarray, mu: np.ndarray, sd: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The log density at each `y` of one Gaussian for each draw, and the probability below it."""
    log_density, below = np.full(y.shape, -np.inf), np.zeros(y.shape)
    for at in blocks_of(mu):
        z = (y - mu[at]) / sd[at]
        each = -0.5 * z**2 - np.log(sd[at] * np.sqrt(2 * np.pi))
        block = logsumexp(each, axis=0, b=weights[at].reshape(-1, *[1] * y.ndim))
        log_density = np.logaddexp(log_density, block)
        below += np.tensordot(weights[at], ndtr(z), 1)
    return np.array([log_density, below])
