"""The typicality study's page. Its text describes the method; every outcome is computed."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from pp_bounded.experiments._page import Page, legend_below

from .deep_decoder import PICTURE_BETA, PICTURE_NOISE, Picture, psnr
from .sweep import LEAST_PROB, PRIOR_SD, STEPS_PER_TRAJECTORY, Chains

_POINTS = 20_000


def share_in_sphere(dimension: Any) -> np.ndarray:
    """The share of a cube's volume that lies in the sphere that touches its faces."""
    return (np.pi / 4) ** (dimension / 2) / special.gamma(dimension / 2 + 1)


def add_geometry(page: Page, seed: int) -> None:
    page.heading("The geometry")
    flat, shares, annulus = page.panels(
        "The paper's Figure 2. Left: uniform points, grey in the sphere and orange outside it. "
        "Right: a standard Gaussian's draws, over their exact density, lie about √d from its mode.",
        columns=3,
    )
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (_POINTS, 12))
    inside, ticks = np.cumsum(points**2, axis=1) <= 1, [-1, 0, 1]
    cube = flat.figure.add_subplot(flat.get_subplotspec(), projection="3d")
    flat.remove()
    cube.scatter(*points[:1200, :3].T, c=np.where(inside[:1200, 2], "0.45", "C1"), s=5, lw=0)
    cube.set(xticks=ticks, yticks=ticks, zticks=ticks, title="A cube and its sphere")
    cube.set_box_aspect((1, 1, 1), zoom=0.9)

    dimensions = np.arange(1, 13)
    shares.plot(dimensions, share_in_sphere(dimensions), color="0.45", label="exact")
    shares.plot(dimensions, inside.mean(axis=0), "o", color="C1", ms=4, label=f"{_POINTS:,} points")
    shares.set(xlabel="dimension d", ylabel="share in the sphere", title="The corners take over")
    shares.legend()

    radii = np.linspace(0, 23, 500)
    for number, d in enumerate((1, 10, 100, 400)):
        lengths = np.linalg.norm(rng.normal(size=(4000, d)), axis=1)
        annulus.hist(lengths, 20, density=True, color=f"C{number}", alpha=0.3)
        annulus.plot(radii, stats.chi.pdf(radii, d), color=f"C{number}", label=f"d = {d}")
    annulus.set(xlabel="distance from the mode", ylim=(0, 1), title="The Gaussian annulus")
    annulus.legend(ncols=2)


def add_sweep(page: Page, sizes: Chains, results: Iterable[Any]) -> pd.DataFrame:
    """Returns the scores, with a row for each group of each result."""
    table = pd.DataFrame(
        {"method": method} | {name: float(array.mean()) for name, array in group.items()}
        for result in results
        for method, group in result.items()
    )
    page.heading("A classifier at each distance from its mode")
    page.paragraph(
        f"The paper's CNN learns MNIST for {sizes.epochs} epochs under a prior of sd {PRIOR_SD}, "
        f"and is scored on {sizes.num_test:,} test digits. A Laplace draw is the mode plus βσ "
        "times standard noise, with σ from the Fisher diagonal. A bounded chain samples the "
        "posterior inside the ellipsoid on which those draws lie. It starts at one of them, at "
        f"β = 1 at most, takes {2 * sizes.length * STEPS_PER_TRAJECTORY:,} mini-batch steps with "
        f"no Metropolis test, and keeps {sizes.num_draws} correlated draws from the second half."
    )
    axes = page.panels(
        "Averaged is the score of the draws' mean prediction. One draw is the mean of their own "
        f"scores. Probabilities are floored at {LEAST_PROB:g}.",
        columns=3,
    )
    for ax, name in zip(axes, ("accuracy", "nll", "distance"), strict=True):
        for method, colour in {"laplace": "C1", "bounded": "C0"}.items():
            rows = table[table["method"] == method]
            for column, line, what in ((name, "o-", "averaged"), (f"draw_{name}", "x--", "a draw")):
                if column in rows:
                    ax.plot("beta", column, line, data=rows, c=colour, label=f"{method}, {what}")
        ax.axhline(table[table["method"] == "map"][name].item(), color="0.4", lw=0.8, label="MAP")
        ax.set(xlabel="β", xlim=(0, None), ylabel=name)
    axes[1].set(ylabel="NLL (nats)", yscale="log")
    legend_below(axes[0], 5)
    page.table(
        table.set_index(["method", "beta"]),
        "Distance is from the mode, as a share of the Gaussian annulus. Every β gets the same "
        "noise, so chains that start alike and never meet their walls are equal.",
    )
    return table


def add_picture(page: Page, sizes: Picture, fit: Any, chains: Mapping[str, Any]) -> pd.DataFrame:
    """Returns each picture's peak signal-to-noise ratio."""
    page.heading("Denoising with a Deep Decoder")
    page.paragraph(
        f"A Deep Decoder with a prior of sd 1 is fitted to one picture of {sizes.side} pixels a "
        f"side, with noise of sd {PICTURE_NOISE}. The MAP is the end of {sizes.steps:,} steps of "
        f"Adam. From there, two exact chains take {2 * sizes.length * STEPS_PER_TRAJECTORY:,} "
        f"steps each, half as warm-up: one with no wall, one in the ellipsoid β = {PICTURE_BETA}."
    )
    clean, noisy, best = (fit["pictures"][name].values for name in ("clean", "noisy", "map"))
    shown = {"Original": clean, "Noisy": noisy, "MAP": best}
    shown |= {f"{name.capitalize()} draw": chain["last"].values for name, chain in chains.items()}
    caption = "The paper's Figure 1. NASA's portrait of Eileen Collins comes with scikit-image."
    for ax, title in zip(page.panels(caption, len(shown), height=2.5), shown, strict=True):
        ax.imshow(shown[title].clip(0, 1), interpolation="nearest")
        ratio = "" if title == "Original" else f"{psnr(shown[title], clean):.1f} dB"
        ax.set(title=f"{title}\n{ratio}", xticks=[], yticks=[])

    rows = {"noisy": {"psnr": psnr(noisy, clean)}, "map": {"psnr": psnr(best, clean)}}
    ax = page.panels("A trend here means that a chain has not settled.", height=2.8)
    ax.axhline(rows["map"]["psnr"], color="0.4", lw=0.8, label="MAP")
    for name, chain in chains.items():
        ax.plot(chain["trajectory"], chain["psnr"], label=name)
        rows[name] = {
            "psnr": chain["psnr"].values.mean(),
            "psnr_sd": chain["psnr"].values.std(),
            "psnr_of_mean": psnr(chain["mean"], clean),
            **{figure: chain[figure].item() for figure in ("distance", "acceptance")},
        }
    ax.set(xlabel="trajectory", ylabel="PSNR (dB)")
    legend_below(ax, 3)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("picture")
    page.table(
        table,
        "The peak signal-to-noise ratio in decibels: its mean and sd over the draws, and that of "
        "their mean. Distance is the last draw's from the MAP, as a share of the Gaussian annulus.",
    )
    return table.reset_index()
