"""How far a row lies from the training rows, without keeping them.

A net can be sure of itself far from its data, so its own uncertainty would not do.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.spatial.distance import cdist

from pp_bounded import evaluation as ev
from pp_bounded.evaluation._conformal import least_scores
from pp_bounded.models._estimators.scaling import LINEAR_RANGE, Bulk, compressed

_MOST_CLUSTERS = 16
_ROWS_PER_CLUSTER = 20
_MOST_FITTED = 5000
# The mean of fewer rows would give them away.
_LEAST_FITTED = 5
# No direction counts as narrower than a tenth of a column's sd.
_LEAST_VARIANCE = 0.01


@dataclass(frozen=True)
class Distance:
    """The Mahalanobis distance to the nearest of a few cluster means, and where it gets flagged.

    Far values are compressed first, or they would make their column's other values look all alike.
    """

    mean: np.ndarray
    scale: np.ndarray
    linear_range: float
    whitening: np.ndarray
    clusters: np.ndarray
    threshold: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        scaled = compressed((x - self.mean) / self.scale, self.linear_range)
        return cdist(scaled @ self.whitening, self.clusters).min(axis=1)

    def flags(self, distances: np.ndarray) -> np.ndarray:
        # Equal rows must tie with the threshold, however the matrix product rounds.
        return distances > self.threshold * (1 + 1e-9) + 1e-9

    def to_group(self) -> xr.Dataset:
        dims = {"mean": ["feature"], "scale": ["feature"]}
        dims |= {"whitening": ["feature", "axis"], "clusters": ["cluster", "axis"]}
        return xr.Dataset({name: (dims.get(name, ()), part) for name, part in vars(self).items()})

    @classmethod
    def from_group(cls, group: xr.Dataset) -> Self:
        parts: dict[Any, Any] = {name: array.values[()] for name, array in group.items()}
        return cls(**parts)


def fit_distance(x: np.ndarray, false_alarm: float, seed: int) -> Distance:
    """Half of the rows place the clusters, and the others set the split-conformal threshold."""
    from sklearn.cluster import KMeans
    from sklearn.covariance import ledoit_wolf
    from sklearn.exceptions import ConvergenceWarning

    needed = least_scores(false_alarm)
    if len(x) < needed + _LEAST_FITTED:
        raise ValueError(
            f"--false-alarm {false_alarm:g} needs {needed + _LEAST_FITTED:,} training rows, but "
            f"there are {len(x):,}. Add rows, or allow more false alarms."
        )
    shuffled = np.random.default_rng(seed).permutation(x)
    calibration, rest = np.split(shuffled, [max(needed, len(x) // 2)])
    fitted = rest[:_MOST_FITTED]
    mean, scale, _, _ = np.transpose([Bulk.of(column, np.ones(len(fitted))) for column in fitted.T])
    scaled = compressed((fitted - mean) / scale, LINEAR_RANGE)
    count = min(max(len(fitted) // _ROWS_PER_CLUSTER, 1), _MOST_CLUSTERS)
    # With few distinct rows some clusters coincide, which does no harm.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        means = KMeans(count, n_init=3, random_state=seed).fit(scaled)
    residuals = scaled - means.cluster_centers_[means.labels_]
    covariance = ledoit_wolf(residuals, assume_centered=True)[0]
    if len(fitted) < 2 * len(mean):
        # The axes would span the rows, and so show whether a given row is among them.
        covariance = np.diag(covariance.diagonal())
    variances, axes = np.linalg.eigh(covariance)
    whitening = axes / np.sqrt(np.maximum(variances, _LEAST_VARIANCE))
    clusters = means.cluster_centers_[np.bincount(means.labels_, minlength=count) >= _LEAST_FITTED]
    parts = mean, scale, LINEAR_RANGE, whitening, clusters @ whitening
    distances = Distance(*parts, math.inf)(calibration)
    return Distance(*parts, ev.ood_threshold(distances, false_alarm).value)
