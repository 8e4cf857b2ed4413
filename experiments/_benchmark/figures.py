"""The benchmark's figures. They do not use pyplot, so they need no display."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from .distortions import AMOUNTS
from .results import (
    CLEAN,
    CONTROLS,
    FURTHER_KINDS,
    HELD_OUT_KINDS,
    KINDS,
    LABELS,
    NOVELTIES,
    OURS,
    REFERENCE,
    RIVALS,
    SEARCHED_KINDS,
    Results,
    aucs,
    over_seeds,
    paired_differences,
    summary,
)

LEAST_ENTROPY = 1e-10
_WIDTH = 10
_BINS = 40
_GALLERY_DIGITS = 5
_OTHERS = [method for method in LABELS if method not in (*NOVELTIES, *RIVALS, *CONTROLS)]
# Grey, C7, is kept for the controls.
_COLOURS = (
    dict.fromkeys(NOVELTIES, "black")
    | dict(zip(RIVALS, ("C3", "C1", "C2", "C4"), strict=True))
    | dict(zip(_OTHERS, cycle(f"C{n}" for n in (9, 0, 5, 6, 8, 1, 2, 3, 4))))
)


def _colour(method: str) -> str:
    return _COLOURS.get(method, "0.6")


def _line(method: str) -> dict[str, Any]:
    style = {"color": _colour(method), "label": LABELS[method], "marker": "o", "markersize": 2.5}
    if method in CONTROLS:
        number = CONTROLS.index(method) % 6
        return style | {"linestyle": "--", "marker": "sD^vx+"[number], "markersize": 4, "lw": 0.9}
    if method in NOVELTIES:
        return style | {
            "lw": 2 if method == OURS else 1.1,
            "ls": ("-", "--", ":")[NOVELTIES.index(method)],
        }
    return style | {"lw": 1.1, "ls": "-." if method in RIVALS else "-"}


def _rows(results: Results, backbone: str) -> pd.DataFrame:
    return results.table[results.table["backbone"] == backbone]


def gallery(images: xr.DataArray) -> Figure:
    """The paper's Figure 3, from bytes laid out (condition, input, row, column)."""
    digits = images.values[:, :_GALLERY_DIGITS]
    figure = Figure(figsize=(_WIDTH, 0.6 + 0.5 * digits.shape[1]), layout="constrained")
    kinds, levels = images["kind"].values, images["level"].values
    titles = np.where(np.isin(kinds, FURTHER_KINDS), "further changes", kinds)
    groups = {str(title): np.flatnonzero(titles == title) for title in dict.fromkeys(titles)}
    axes = figure.subplots(1, len(groups), width_ratios=[len(at) for at in groups.values()])
    for ax, (kind, at) in zip(axes, groups.items(), strict=True):
        sheet = np.hstack([np.vstack(digits[index]) for index in at])
        ax.imshow(sheet, cmap="gray_r", vmin=0, vmax=255, interpolation="nearest")
        amounts = [f"{AMOUNTS[kind][level - 1]:g}" if level else "" for level in levels[at]]
        labels = kinds[at] if kinds[at[0]] in FURTHER_KINDS else amounts
        ax.set_xticks((np.arange(len(at)) + 0.5) * digits.shape[-1], labels, fontsize="x-small")
        ax.set_title(kind, fontsize="medium")
        ax.set_yticks([])
        ax.tick_params(length=0)
    return figure


def severity(results: Results, backbone: str) -> Figure:
    """The paper's Figure 4 and, because its lines lie close, their distance from the ensemble's."""
    rows = aucs(_rows(results, backbone))
    wide = rows.pivot(index=["kind", "level", "seed"], columns="method", values="value")
    views = {"AUC": wide}
    if REFERENCE in wide:
        views["AUC minus the ensemble's"] = wide.sub(wide[REFERENCE], axis=0).drop(
            columns="ink", errors="ignore"
        )
    figure = Figure(figsize=(_WIDTH, 1.2 + 2.8 * len(views)), layout="constrained")
    axes = figure.subplots(len(views), len(KINDS), sharex="col", squeeze=False)
    for row, (label, view) in zip(axes, views.items(), strict=True):
        row[0].set_ylabel(label)
        for ax, kind in zip(row, KINDS, strict=True):
            means = view.loc[kind].groupby("level").mean()
            for method in (method for method in LABELS if method in means):
                ax.plot(means.index, means[method], **_line(method))
            ax.grid(color="0.92")
    for column, kind in zip(axes.T, KINDS, strict=True):
        column[0].set_title(f"{kind} ({'held out' if kind in HELD_OUT_KINDS else 'searched'})")
        column[-1].set_xticks([1, 2, 3], [f"{amount:g}" for amount in AMOUNTS[kind]])
        column[-1].set_xlabel("severity")
    entries = axes[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=5, fontsize="small", frameon=False)
    return figure


def entropies(results: Results, backbone: str) -> dict[str, xr.DataArray]:
    """For each method that has them, the entropies (condition, input) of all seeds together."""
    found: dict[str, list[xr.DataArray]] = {}
    for (name, method, _), cell in results.cells.items():
        if name == backbone and "entropy" in cell["score"].values:
            found.setdefault(method, []).append(cell["values"].sel(score="entropy"))
    return {method: xr.concat(parts, "input") for method, parts in found.items()}


def histograms(by_method: dict[str, xr.DataArray]) -> Figure:
    """The paper's Figures 5 and 6, from :func:`entropies`."""
    figure = Figure(figsize=(_WIDTH, 1.1 + 0.85 * len(by_method)), layout="constrained")
    axes = figure.subplots(len(by_method), len(KINDS), squeeze=False)
    logs: dict[str, Any] = {
        m: np.log10(np.maximum(values, LEAST_ENTROPY)) for m, values in by_method.items()
    }
    edges = np.histogram_bin_edges(np.concatenate([np.ravel(v) for v in logs.values()]), _BINS)
    for row, (method, values) in zip(axes, logs.items(), strict=True):
        kinds, levels = values["kind"].values, values["level"].values
        shares = np.array([np.histogram(one, edges)[0] / one.size for one in values.values])
        for ax, kind in zip(row, KINDS, strict=True):
            ax.stairs(shares[kinds == CLEAN][0], edges, fill=True, color="0.8", label=CLEAN)
            for level, colour in enumerate(("#f0a830", "#d6452c", "#5a1a78"), 1):
                (share,) = shares[(kinds == kind) & (levels == level)]
                ax.stairs(share, edges, color=colour, label=f"severity {level}")
            ax.set(xlim=edges[[0, -1]], yticks=[])
        row[0].set_ylabel(LABELS[method], rotation=0, ha="right", va="center")
    for ax in axes[:-1].flat:
        ax.set_xticks([])
    for top, bottom, kind in zip(axes[0], axes[-1], KINDS, strict=True):
        top.set_title(kind)
        bottom.set_xlabel("log₁₀ entropy (nats)")
    entries = axes[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _panels(methods: int, count: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, 1 + 0.25 * methods), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def _intervals(ax: Any, figures: pd.DataFrame, label: str, *, names: bool = True) -> None:
    """One mark for each row of ``over_seeds``, from the top down."""
    methods = figures.index.get_level_values("method")
    places, colours = np.arange(len(methods)), [_colour(method) for method in methods]
    for place, colour, (_, row) in zip(places, colours, figures.iterrows(), strict=True):
        ax.plot([row["lower"], row["upper"]], [place, place], color=colour)
    ax.scatter(figures["mean"], places, color=colours, zorder=3)
    ax.set_yticks(places, [LABELS[method] if names else "" for method in methods])
    ax.set(xlabel=label, ylim=(len(methods) - 0.4, -0.6))
    ax.grid(color="0.92")
    ax.set_axisbelow(True)


def ranks(results: Results, backbone: str) -> Figure:
    """The paper's Figures 7 and 8."""
    figures = over_seeds(summary(_rows(results, backbone))["rank"]).sort_values("mean")
    figure, (ax,) = _panels(len(figures), 1)
    _intervals(ax, figures, "weighted rank (1 is best)")
    ax.set_xlim(0.5, len(figures) + 0.5)
    return figure


def far_ood(results: Results, backbone: str) -> Figure:
    """The paper's Figures 9 and 10."""
    figures = over_seeds(summary(_rows(results, backbone))["fashion"])
    figure, (ax,) = _panels(len(figures), 1)
    _intervals(ax, figures.sort_values("mean", ascending=False), "AUC against Fashion-MNIST")
    ax.set_xlim(right=min(ax.get_xlim()[1], 1.005))
    return figure


def differences(results: Results, backbone: str) -> Figure:
    """Each method's mean AUC minus the ensemble's. The ink control would dwarf the others."""
    figures = summary(_rows(results, backbone)).drop("ink", level="method", errors="ignore")
    titles = {
        "near": "all four kinds",
        "searched": f"searched: {', '.join(SEARCHED_KINDS)}",
        "held_out": f"held out: {', '.join(HELD_OUT_KINDS)}",
    }
    figure, axes = _panels(len(figures.index.unique("method")), len(titles))
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        gaps = paired_differences(figures[column])
        _intervals(ax, gaps, "AUC minus the ensemble's", names=column == "near")
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.set_title(title, fontsize="medium")
        ax.locator_params(axis="x", nbins=4)
    return figure


def times(results: Results, backbone: str) -> Figure:
    """The paper's Figures 11 and 12, and the training times too."""
    columns = {"training_seconds": "training, CPU s", "evaluation_seconds": "evaluation, CPU s"}
    figures = summary(_rows(results, backbone))[list(columns)].dropna(how="all")
    means = figures.groupby("method", sort=False).mean()
    figure, axes = _panels(len(means), len(columns))
    for ax, (column, label) in zip(axes, columns.items(), strict=True):
        colours = [_colour(method) for method in means.index]
        bars = ax.barh([LABELS[method] for method in means.index], means[column], color=colours)
        ax.bar_label(bars, fmt="{:,.1f}", padding=3, fontsize="small")
        ax.set_xlabel(label)
        ax.margins(x=0.15, y=0.02)
        ax.invert_yaxis()
    axes[1].tick_params(labelleft=False)
    return figure
