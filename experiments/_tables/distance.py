"""How far a row lies from the training rows, without keeping them.

A net can be sure of itself far from its data, so its own uncertainty would not do.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.spatial.distance import cdist

from pp_bounded import evaluation as ev
from pp_bounded.models._estimators.scaling import WILD_INPUT, column_scale, ordinary_range

_MOST_CLUSTERS = 16
_ROWS_PER_CLUSTER = 20
_MOST_FITTED = 5000
# The mean of fewer rows would give them away.
_LEAST_FITTED = 5
# No direction counts as narrower than a tenth of a column's sd.
_LEAST_VARIANCE = 0.01


@dataclass(frozen=True)
class Distance:
    """The Mahalanobis distance to the nearest of a few cluster means, and where it gets flagged."""

    mean: np.ndarray
    whitening: np.ndarray
    clusters: np.ndarray
    threshold: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return cdist((x - self.mean) @ self.whitening, self.clusters).min(axis=1)

    def flags(self, distances: np.ndarray) -> np.ndarray:
        # Equal rows must tie with the threshold, however the matrix product rounds.
        return distances > self.threshold * (1 + 1e-9) + 1e-9

    def to_group(self) -> xr.Dataset:
        return xr.Dataset(
            {
                "mean": ("feature", self.mean),
                "whitening": (("feature", "axis"), self.whitening),
                "clusters": (("cluster", "axis"), self.clusters),
                "threshold": self.threshold,
            }
        )

    @classmethod
    def from_group(cls, group: xr.Dataset) -> "Distance":
        arrays = (group[name].values for name in ("mean", "whitening", "clusters"))
        mean, whitening, clusters = arrays
        return cls(mean, whitening, clusters, float(group["threshold"]))


def fit_distance(x: np.ndarray, false_alarm: float, seed: int) -> Distance:
    """Half of the rows place the clusters, and the others set the split-conformal threshold.

    Rows with wild values do neither. They would make their column's other values look all alike.
    """
    from sklearn.cluster import KMeans
    from sklearn.covariance import ledoit_wolf
    from sklearn.exceptions import ConvergenceWarning

    needed = math.ceil(1 / false_alarm - 1 - 1e-9)
    if len(x) < needed + _LEAST_FITTED:
        raise ValueError(
            f"--false-alarm {false_alarm:g} needs {needed + _LEAST_FITTED:,} training rows, but "
            f"there are {len(x):,}. Add rows, or allow more false alarms."
        )
    low, high = np.transpose([ordinary_range(c, np.ones(len(x)), WILD_INPUT) for c in x.T])
    ordinary = np.flatnonzero(((low <= x) & (x <= high)).all(axis=1))
    rows = ordinary if len(ordinary) >= needed + _LEAST_FITTED else np.arange(len(x))
    first, rest = np.split(
        np.random.default_rng(seed).permutation(rows), [max(needed, len(rows) // 2)]
    )
    calibration, fitted = x[first], x[rest[:_MOST_FITTED]]
    mean, scale = np.transpose([column_scale(c, np.ones(len(fitted))) for c in fitted.T])
    scaled = (fitted - mean) / scale
    count = min(max(len(fitted) // _ROWS_PER_CLUSTER, 1), _MOST_CLUSTERS)
    with warnings.catch_warnings():
        # With few distinct rows some clusters coincide, which does no harm.
        warnings.simplefilter("ignore", ConvergenceWarning)
        means = KMeans(count, n_init=3, random_state=seed).fit(scaled)
    residuals = scaled - means.cluster_centers_[means.labels_]
    variances, axes = np.linalg.eigh(ledoit_wolf(residuals, assume_centered=True)[0])
    whitening = axes / np.sqrt(np.maximum(variances, _LEAST_VARIANCE))
    clusters = means.cluster_centers_[np.bincount(means.labels_, minlength=count) >= _LEAST_FITTED]
    parts = mean, whitening / scale[:, None], clusters @ whitening
    distances = Distance(*parts, math.inf)(calibration)
    return Distance(*parts, ev.ood_threshold(distances, false_alarm).value)
