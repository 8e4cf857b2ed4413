"""The conflict study's figures. They do not use pyplot, so they need no display."""

from collections.abc import Mapping
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from pp_bounded import evaluation as ev

from .scores import PROB, gaussian

_POINTS = 2000

Pair = Mapping[str, xr.DataTree]


def _panels(count: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    return figure, figure.subplots(1, count, **options)


def _draw_teacher(ax: Any, data: xr.DataTree) -> None:
    ax.plot(data["grid"]["x"], data["grid"]["teacher"], color="black", linewidth=1, label="truth")


def regions(pair: Pair, data: xr.DataTree) -> Figure:
    """The poster's Figure 1."""
    figure, axes = _panels(2, sharex=True, sharey=True)
    ev.plot_ihdr(ev.ihdr(pair, PROB), data["grid"]["x"], ax=axes)
    for ax in axes:
        _draw_teacher(ax, data)
    axes[0].legend()
    return figure


def stages(data: xr.DataTree) -> Figure:
    """The poster's Figure 2."""
    figure, (first, middle, last) = _panels(3)
    rows, teacher = data["rows"].to_dataset().head(_POINTS), data["teacher"].to_dataset()
    for ax, name in ((first, "first"), (last, "y")):
        ax.scatter(rows["x"], rows[name], s=3, color="0.7", linewidths=0)
    first.set(title="First data", xlabel="x", ylabel="y")
    names = sorted(map(str, teacher), key=lambda name: (name.rpartition(".")[0], "bias" in name))
    middle.boxplot([teacher[name].values.ravel() for name in names], whis=(0, 100))
    middle.set_xticklabels(names, rotation=35, ha="right")
    middle.set(title="The teacher's weights")
    _draw_teacher(last, data)
    last.set(title="The teacher's data", xlabel="x", ylim=first.get_ylim())
    return figure


def variances(pair: Pair) -> Figure:
    """The poster's Figure 4."""
    figure, ax = _panels(1)
    fits = {f"{prior} prior": gaussian(fit) for prior, fit in pair.items()}
    ev.plot_layer_variance(fits, by="site", ax=ax)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def checks(pair: Pair) -> Figure:
    figure, axes = _panels(2)
    for ax, (prior, fit) in zip(axes, pair.items(), strict=True):
        table = fit["check"].to_dataset()
        ev.plot_conflict(ev.ConflictCheck(**table.attrs, table=table), ax=ax)
        ax.set_title(f"{prior.capitalize()} prior. {ax.get_title()}", fontsize="medium")
    return figure
