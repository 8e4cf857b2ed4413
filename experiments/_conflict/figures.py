"""The conflict study's figures. They do not use pyplot, so they need no display."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from pp_bounded import evaluation as ev

from .plan import PRIORS, cases
from .scores import PROB, Study, check_of, gaussian

_POINTS = 2000
_CURVES = 30


def _panels(count: int, height: float = 3.4, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10, height), layout="constrained")
    return figure, figure.subplots(1, count, **options)


def _draw_teacher(ax: Any, study: Study) -> None:
    grid = study.data["grid"]
    ax.plot(grid["x"], grid["teacher"], color="black", linewidth=1, label="teacher")


def _scatter(ax: Any, study: Study, name: str, count: int = _POINTS) -> None:
    rows = study.data["rows"].to_dataset()
    count = min(count, _POINTS)
    ax.scatter(rows["x"][:count], rows[name][:count], s=3, color="0.7", linewidths=0, label="data")


def regions(study: Study, case: str) -> Figure:
    """The poster's Figure 1."""
    figure, axes = _panels(2, sharex=True, sharey=True)
    ev.plot_ihdr(ev.ihdr(study.pair(case), PROB), study.data["grid"]["x"], ax=axes)
    for ax in axes:
        _draw_teacher(ax, study)
    labels = [f"{prior} prior" for prior in PRIORS]
    axes[0].legend(axes[0].get_legend_handles_labels()[0], [*labels, "teacher"])
    return figure


def stages(study: Study) -> Figure:
    """The poster's Figure 2."""
    figure, (first, middle, last) = _panels(3)
    grid, teacher = study.data["grid"], study.data["teacher"].to_dataset()
    _scatter(first, study, "first")
    first.plot(grid["x"], grid["curve"], color="black", linewidth=1)
    first.set(title="First data", xlabel="x", ylabel="y")
    names = sorted(map(str, teacher), key=lambda name: (name.rpartition(".")[0], "bias" in name))
    middle.boxplot([teacher[name].values.ravel() for name in names], whis=(0, 100))
    middle.set_xticklabels(names, rotation=35, ha="right")
    middle.axhline(0, color="0.7", linewidth=0.5)
    middle.set(title="The teacher's weights")
    _scatter(last, study, "y")
    _draw_teacher(last, study)
    last.set(title="The teacher's data", xlabel="x", ylim=first.get_ylim())
    return figure


def predictions(study: Study, case: str) -> Figure:
    """The poster's Figure 3."""
    figure, axes = _panels(2, sharex=True, sharey=True)
    for ax, prior in zip(axes, PRIORS[::-1], strict=True):
        mu = study.pair(case)[prior]["predictions"].to_dataset()["mu"].values
        curves = mu.reshape(-1, mu.shape[-1])
        curves = curves[:: max(1, len(curves) // _CURVES)]
        _scatter(ax, study, "y", cases(study.preset)[case].num_rows)
        color = f"C{PRIORS.index(prior)}"
        lines = ax.plot(study.data["grid"]["x"], curves.T, color=color, alpha=0.3, linewidth=0.7)
        lines[0].set_label("draws")
        _draw_teacher(ax, study)
        ax.set(title=f"{prior.capitalize()} prior", xlabel="x")
        ax.legend(markerscale=3)
    axes[0].set_ylabel("y")
    return figure


def variances(study: Study, case: str) -> Figure:
    """The poster's Figure 4."""
    figure, ax = _panels(1)
    fits = {f"{prior} prior": gaussian(fit) for prior, fit in study.pair(case).items()}
    ev.plot_layer_variance(fits, by="site", ax=ax)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def checks(study: Study, case: str) -> Figure:
    figure, axes = _panels(2)
    for ax, (prior, fit) in zip(axes, study.pair(case).items(), strict=True):
        ev.plot_conflict(check_of(fit), ax=ax)
        ax.set_title(f"{prior.capitalize()} prior. {ax.get_title()}", fontsize="medium")
    return figure


def overview(study: Study) -> Figure:
    """Every repeat's error and coverage."""
    figure, (error, cover) = _panels(2, height=4.2, sharey=True)
    scores, titles = study.scores, list(study.scores.title.unique())
    places = np.array([titles.index(title) for title in scores.title])
    for number, prior in enumerate(PRIORS):
        style = {"color": f"C{number}", "s": 22, "alpha": 0.8, "label": f"{prior} prior"}
        error.scatter(scores[f"rmse_{prior}"], places + 0.2 * (number - 1), **style)
        cover.scatter(scores[f"coverage_{prior}"], places + 0.2 * (number - 1), **style)
    cover.scatter(scores.coverage_union, places + 0.2, color="black", marker="x", label="union")
    cover.axvline(PROB, color="0.6", linewidth=0.8)
    cover.set(xlabel=f"coverage of the {PROB:.0%} region")
    cover.legend()
    error.set(xscale="log", xlabel="RMSE to the teacher")
    error.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    error.xaxis.set_major_formatter("{x:g}")
    error.xaxis.set_minor_formatter(NullFormatter())
    error.set_yticks(range(len(titles)), titles)
    error.invert_yaxis()
    for ax in (error, cover):
        ax.grid(axis="y", color="0.92")
        ax.set_axisbelow(True)
    return figure


def losses(study: Study) -> Figure:
    """How far the short and the long run got."""
    figure, axes = _panels(2, sharey=True)
    for ax, case in zip(axes, ("poster", "long"), strict=True):
        for prior, fit in study.pair(case).items():
            loss = fit["optimization"]["loss"] / study.preset.num_rows
            ax.plot(loss["step"], loss, label=f"{prior} prior")
        ax.set(title=cases(study.preset)[case].title, xlabel="step")
        ax.set_yscale("symlog", linthresh=1)
        ax.legend()
    axes[0].set_ylabel("−ELBO per row")
    return figure
