"""The typicality study's page. Its text describes the method; every outcome is computed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pp_bounded.experiments._folder import StudyFolder
from pp_bounded.experiments._page import Page

from . import figures
from .deep_decoder import psnr
from .plan import LEAST_PROB, PICTURE_BETA, PICTURE_NOISE, PRIOR_SD, STEPS_PER_TRAJECTORY, Preset

Fits = Mapping[str, Any]


def write_report(folder: StudyFolder, preset: Preset, seed: int, fits: Fits) -> Path:
    """Write ``scores.csv``, ``psnr.csv`` and ``report.html``, and return the page's path."""
    scores, pictures = _sweep_table(preset, fits), _picture_table(fits)
    folder.write_text("scores.csv", scores.to_csv(index=False))
    folder.write_text("psnr.csv", pictures.to_csv(index=False))
    page = Page("Why put a wall around a mode?")
    page.paragraph(
        "In many dimensions, nearly all of a distribution's mass lies far from its mode. The "
        "lbMALA paper argues that draws from a net's posterior are therefore worse nets than the "
        "MAP, and keeps them close with a wall. This report puts that to the test."
    )
    page.code(f"pp-bounded typicality --preset {preset.name} --seed {seed}")
    page.heading("The geometry")
    page.figure(
        figures.geometry(seed),
        "The paper's Figure 2. Left: uniform points, grey in the sphere and orange outside it. "
        "Right: a standard Gaussian's draws, over their exact density, lie about √d from its mode.",
    )
    _add_sweep(page, preset, fits, scores)
    _add_picture(page, preset, fits, pictures)
    return folder.write_text("report.html", page.html())


def _sweep_table(preset: Preset, fits: Fits) -> pd.DataFrame:
    groups = [("map", 0.0, fits["mode"]["scores"])] + [
        (method, beta, fits[f"beta-{beta:g}"][method])
        for beta in preset.betas
        for method in figures.METHODS
    ]
    return pd.DataFrame(
        {"method": method, "beta": beta, "distance": 0.0}
        | {name: float(values.values.mean()) for name, values in group.data_vars.items()}
        for method, beta, group in groups
    )


def _chains(fits: Fits) -> dict[str, Any]:
    return {name: fits[f"picture-{name}"] for name in ("unbounded", "bounded")}


def _picture_table(fits: Fits) -> pd.DataFrame:
    pictures = fits["picture-map"]["pictures"]
    clean = pictures["clean"]
    rows = [{"picture": name, "psnr": psnr(pictures[name], clean)} for name in ("noisy", "map")]
    return pd.DataFrame(
        rows
        + [
            {
                "picture": name,
                "psnr": chain["psnr"].values.mean(),
                "psnr_sd": chain["psnr"].values.std(),
                "psnr_of_mean": psnr(chain["mean"], clean),
                **{figure: float(chain[figure]) for figure in ("distance", "acceptance")},
            }
            for name, chain in _chains(fits).items()
        ]
    )


def _num_weights(fit: Any) -> int:
    return sum(array.size for array in fit["weights"].data_vars.values())


def _add_sweep(page: Page, preset: Preset, fits: Fits, scores: pd.DataFrame) -> None:
    page.heading("A classifier at each distance from its mode")
    page.paragraph(
        f"The paper's CNN ({_num_weights(fits['mode']):,} weights, prior sd {PRIOR_SD}) learns "
        f"MNIST for {preset.epochs} epochs, and is scored on {preset.num_test:,} test digits. The "
        "Laplace scales σ come from the Fisher diagonal. A Laplace draw is the mode plus βσ times "
        "standard noise, so β = 1 is that approximation's own typical set. BoundedMALA samples the "
        "posterior inside the ellipsoid on which those draws lie."
    )
    page.paragraph(
        "Each chain starts at a Laplace draw (at β = 1 if its wall is wider), so it cannot score "
        f"well by staying at the mode. It takes {2 * preset.num_samples * STEPS_PER_TRAJECTORY:,} "
        f"mini-batch steps with no Metropolis test, and keeps {preset.num_draws} draws from the "
        "second half. They are correlated, so averaging helps them less than it helps as many "
        "independent Laplace draws."
    )
    page.figure(
        figures.sweep(scores),
        "Averaged is the score of the draws' mean prediction. One draw is the mean of their own "
        f"scores. Probabilities are floored at {LEAST_PROB:g}.",
    )
    columns = ["distance", "accuracy", "nll", "draw_accuracy", "draw_nll"]
    page.table(
        ["Method", "β", "Distance", "Accuracy", "NLL", "One draw's accuracy", "One draw's NLL"],
        (
            [
                figures.METHODS.get(row["method"], "MAP"),
                f"{row['beta']:g}",
                *(f"{row[column]:.3f}" for column in columns),
            ]
            for _, row in scores.iterrows()
        ),
        "Distance is from the mode, as a share of the Gaussian annulus. Every β gets the same "
        "noise, so chains that start alike and never meet their walls are equal.",
    )


def _add_picture(page: Page, preset: Preset, fits: Fits, table: pd.DataFrame) -> None:
    page.heading("Denoising with a Deep Decoder")
    page.paragraph(
        f"A Deep Decoder ({_num_weights(fits['picture-map']):,} weights, prior sd 1) is fitted to "
        f"one picture of {preset.picture_side} by {preset.picture_side} pixels, with noise of sd "
        f"{PICTURE_NOISE}. The MAP is the end of {preset.picture_steps:,} Adam steps. From there, "
        f"two exact chains take {2 * preset.picture_samples * STEPS_PER_TRAJECTORY:,} steps each, "
        f"half of them as warm-up: one with no wall, one in the ellipsoid of β = {PICTURE_BETA}."
    )
    pictures, chains = fits["picture-map"]["pictures"], _chains(fits)
    shown = {"Noisy": pictures["noisy"].values, "MAP": pictures["map"].values}
    shown |= {f"{name.capitalize()} draw": chain["last"].values for name, chain in chains.items()}
    page.figure(
        figures.denoising(shown, pictures["clean"].values),
        "The paper's Figure 1, with each chain's last draw and the PSNR against the original: "
        "NASA's portrait of Eileen Collins, from scikit-image.",
    )
    rows = table.set_index("picture")
    best = rows["psnr"]["map"]
    page.table(
        ["Chain", "A draw, dB", "Minus the MAP", "The draws' mean, dB", "Distance", "Accepted"],
        (
            [
                name,
                f"{row['psnr']:.2f} ± {row['psnr_sd']:.2f}",
                f"{row['psnr'] - best:+.2f}",
                f"{row['psnr_of_mean']:.2f}",
                f"{row['distance']:.2f}",
                f"{row['acceptance']:.0%}",
            ]
            for name, row in rows.loc[list(chains)].iterrows()
        ),
        f"The mean and sd over the kept draws. The MAP has {best:.2f} dB. Distance is the last "
        "draw's from the MAP, as a share of the Gaussian annulus.",
    )
    page.figure(figures.courses(chains, best), "A trend here means that a chain has not settled.")
