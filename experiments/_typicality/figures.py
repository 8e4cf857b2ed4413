"""The typicality study's figures. They do not use pyplot, so they need no display."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special, stats

from .deep_decoder import psnr

METHODS = {"laplace": "Laplace", "bounded": "BoundedMALA"}
_COLOURS = {"laplace": "C1", "bounded": "C0", "unbounded": "C3"}
_POINTS = 20_000


def share_in_sphere(dimension: Any) -> np.ndarray:
    """The share of a cube's volume that lies in the sphere that touches its faces."""
    return (np.pi / 4) ** (dimension / 2) / special.gamma(dimension / 2 + 1)


def geometry(seed: int) -> Figure:
    """The paper's Figure 2."""
    rng, figure = np.random.default_rng(seed), Figure(figsize=(10, 3.3), layout="constrained")
    points = rng.uniform(-1, 1, (_POINTS, 12))
    inside = np.cumsum(points**2, axis=1) <= 1

    cube = figure.add_subplot(1, 3, 1, projection="3d")
    colours = np.where(inside[:1200, 2], "0.45", "C1")
    cube.scatter(*points[:1200, :3].T, c=colours, s=5, linewidths=0)
    ticks = [-1, 0, 1]
    cube.set(xticks=ticks, yticks=ticks, zticks=ticks, title="A cube and its sphere")
    cube.set_box_aspect((1, 1, 1), zoom=0.9)

    shares, dimensions = figure.add_subplot(1, 3, 2), np.arange(1, 13)
    shares.plot(dimensions, share_in_sphere(dimensions), color="0.45", label="exact")
    shares.plot(dimensions, inside.mean(axis=0), "o", color="C1", ms=4, label=f"{_POINTS:,} points")
    shares.set(xlabel="dimension d", ylabel="share in the sphere", title="The corners take over")
    shares.legend()

    annulus, radii = figure.add_subplot(1, 3, 3), np.linspace(0, 23, 500)
    for number, d in enumerate((1, 10, 100, 400)):
        lengths = np.linalg.norm(rng.normal(size=(4000, d)), axis=1)
        annulus.hist(
            lengths, 20, density=True, histtype="stepfilled", color=f"C{number}", alpha=0.3
        )
        annulus.plot(radii, stats.chi.pdf(radii, d), color=f"C{number}", label=f"d = {d}")
    annulus.set(xlabel="distance from the mode", ylabel="density", title="The Gaussian annulus")
    annulus.set_ylim(top=1)
    annulus.legend(ncols=2)
    return figure


def sweep(table: pd.DataFrame) -> Figure:
    """Accuracy, NLL and distance against β, from the study's table of scores."""
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    accuracy, nll, distance = axes = figure.subplots(1, 3, sharex=True)
    for method, label in METHODS.items():
        rows, style = table[table["method"] == method], {"color": _COLOURS[method], "ms": 4}
        for ax, name in ((accuracy, "accuracy"), (nll, "nll")):
            ax.plot(rows["beta"], rows[name], "o-", label=f"{label}, averaged", **style)
            ax.plot(rows["beta"], rows[f"draw_{name}"], "x--", label=f"{label}, one draw", **style)
        distance.plot(rows["beta"], rows["distance"], "o-", **style)
    for ax, name in ((accuracy, "accuracy"), (nll, "nll")):
        ax.axhline(table[table["method"] == "map"][name].item(), color="0.4", lw=0.8, label="MAP")
    accuracy.set(ylabel="accuracy")
    nll.set(ylabel="NLL (nats)", yscale="log")
    distance.set(ylabel="distance from the mode / annulus")
    for ax in axes:
        ax.set(xlabel="β", xlim=(0, None))
        ax.grid(color="0.92")
    entries = accuracy.get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=5, fontsize="small", frameon=False)
    return figure


def denoising(pictures: Mapping[str, Any], clean: Any) -> Figure:
    """The paper's Figure 1, from title → picture."""
    figure = Figure(figsize=(10, 2.5), layout="constrained")
    titles = [f"{title}\n{psnr(picture, clean):.1f} dB" for title, picture in pictures.items()]
    shown = {"Original\n": clean} | dict(zip(titles, pictures.values(), strict=True))
    for ax, (title, picture) in zip(figure.subplots(1, len(shown)), shown.items(), strict=True):
        ax.imshow(np.clip(picture, 0, 1), interpolation="nearest")
        ax.set_title(title)
        ax.set_axis_off()
    return figure


def courses(chains: Mapping[str, Any], map_psnr: float) -> Figure:
    """Each kept draw's PSNR, which shows whether the chains have settled."""
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    ax = figure.subplots()
    for name, chain in chains.items():
        ax.plot(chain["trajectory"], chain["psnr"], color=_COLOURS[name], label=name)
    ax.axhline(map_psnr, color="0.4", lw=0.8, label="MAP")
    ax.set(xlabel="trajectory", ylabel="PSNR (dB)")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
