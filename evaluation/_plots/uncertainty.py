"""Plots of entropy, detection, calibration and typicality. Each takes and returns axes."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from pp_bounded.evaluation._draws import draw_weights, groups_of
from pp_bounded.evaluation._gaussian import Gaussian
from pp_bounded.evaluation._metrics import reliability
from pp_bounded.evaluation._ood import ranked, read_scores, roc
from pp_bounded.evaluation._typicality import radial_profile

_LEAST_ENTROPY = 1e-12


def axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def plot_entropy(inside: Any, outside: Any, *, num_bins: int = 40, ax: Axes | None = None) -> Axes:
    """Histograms of log₁₀ entropy. Entropies under 10⁻¹², zero among them, are drawn there.

    Args:
        inside: one entropy per ordinary input, or a classifier's inference data.
        outside: the same for strange inputs, or a name → entropies mapping of several sets.
    """
    several = isinstance(outside, Mapping) and not isinstance(outside, xr.Dataset | xr.DataTree)
    named = outside.items() if several and groups_of(outside) is None else [("outside", outside)]
    sets = [(name, read_scores(scores, name)) for name, scores in [("inside", inside), *named]]
    if min(values.min() for _, values in sets) < -1e-6:
        raise ValueError("Entropies cannot be negative; pass them as they are, not their logs.")
    logs = [np.log10(np.maximum(values, _LEAST_ENTROPY)) for _, values in sets]
    edges = np.histogram_bin_edges(np.concatenate(logs), num_bins).tolist()
    ax = axes(ax)
    for (name, _), values in zip(sets, logs, strict=True):
        ax.hist(values, edges, density=True, alpha=0.55, label=name)
    ax.set(xlabel="log₁₀ entropy (nats)", ylabel="density")
    ax.legend()
    return ax


def plot_roc(
    inside: Any, outside: Any, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The ROC curve of a score, with its AUC. Call it again on the same axes to compare scores."""
    fpr, tpr = roc(*ranked(inside, outside))
    text = f"AUC {np.trapezoid(tpr, fpr):.3f}"
    ax = axes(ax)
    ax.plot(fpr, tpr, label=f"{label}: {text}" if label else text)
    ax.plot([0, 1], [0, 1], ":", color="0.5")
    ax.set(xlabel="false-positive rate", ylabel="true-positive rate")
    ax.legend(loc="lower right")
    return ax


def plot_reliability(
    probs: Any, y: Any, *, num_bins: int = 15, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence, with the ECE. A marker's area grows with its bin's count."""
    table = reliability(probs, y, num_bins=num_bins)
    confidence, accuracy = table["confidence"].values, table["accuracy"].values
    share = table["count"].values / table["count"].values.sum()
    text = f"ECE {share @ np.abs(accuracy - confidence):.3f}"
    ax = axes(ax)
    (line,) = ax.plot(confidence, accuracy, label=f"{label}: {text}" if label else text)
    ax.scatter(confidence, accuracy, 8 + 250 * share, color=line.get_color())
    ax.plot([0, 1], [0, 1], ":", color="0.5")
    ax.set(xlabel="confidence", ylabel="accuracy")
    ax.legend(loc="upper left")
    return ax


def plot_radial_profile(
    idata: Any, reference: Gaussian | None = None, *, num_bins: int = 60, ax: Axes | None = None
) -> Axes:
    """The draws' distance from their centre, against the Gaussian annulus (at 1) and the walls."""
    profile = radial_profile(idata, reference)
    ratio = profile["distance"] / profile["annulus"]
    walls = np.unique((profile["radius"] / profile["annulus"]).values.round(9))
    walls = walls[np.isfinite(walls)]
    edges = np.linspace(0, max(1, float(ratio.max()), *walls), num_bins + 1).tolist()
    weights = draw_weights(profile).ravel()
    ax = axes(ax)
    ax.hist(ratio.values.ravel(), edges, weights=weights, density=True, alpha=0.7, label="draws")
    ax.axvline(1, color="C1", linestyle="--", label="Gaussian annulus")
    for number, wall in enumerate(walls):
        ax.axvline(wall, color="black", label=None if number else "wall")
    ax.set(xlabel="distance from the centre / annulus", ylabel="density")
    ax.legend()
    return ax
