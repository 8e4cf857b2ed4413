"""The lbMALA paper's motivation: in many dimensions, draws lie far from the mode."""

import argparse
from dataclasses import asdict

import jax

from pp_bounded.experiments._data import load_mnist, scikit_image
from pp_bounded.experiments._page import Page
from pp_bounded.experiments._study import study_of

from . import report
from .deep_decoder import Denoiser, Picture
from .sweep import Chains, Sweep

PRESETS = {
    "quick": (
        Chains(num_test=2000, epochs=3, betas=(0.1, 0.25, 0.5, 1, 2), length=20, num_draws=5),
        Picture(side=64, channels=24, steps=2000, length=150),
    ),
    "full": (
        Chains(10_000, 8, (0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2), length=300, num_draws=20),
        Picture(side=128, channels=48, steps=10_000, length=600),
    ),
}


def run(args: argparse.Namespace) -> None:
    # What is missing is reported before any work, and before the folder is made.
    scikit_image()
    train, test = (load_mnist(split, data_dir=args.data_dir) for split in ("train", "test"))
    chains, picture = PRESETS[args.preset]
    mode_key, sweep_key, picture_key = jax.random.split(jax.random.key(args.seed), 3)
    sweep, settings = Sweep(chains, train, test, mode_key, sweep_key), asdict(chains)
    with study_of(args, sweep, chains=settings, picture=asdict(picture), seed=args.seed) as study:
        mode = study.results(Sweep.find_mode, {"mode": None}, "the mode")["mode"]
        jobs = {f"beta-{beta:g}": (mode, beta) for beta in chains.betas}
        by_beta = study.results(Sweep.at, jobs, "chains").values()
        denoiser = Denoiser(picture, picture_key)
        (fit,) = study.results(lambda *_: denoiser.fit(), {"picture": None}, "the MAP").values()
        walls = {"unbounded": False, "bounded": True}
        courses = study.results(lambda _, wall: denoiser.sample(fit, wall), walls, "pictures")

    page = Page("Why put a wall around a mode?")
    page.paragraph(
        "In many dimensions, nearly all of a distribution's mass lies far from its mode. The "
        "lbMALA paper argues that draws from a net's posterior are therefore worse nets than the "
        "MAP, and keeps them close with a wall. This report puts that to the test."
    )
    page.code(f"pp-bounded typicality --preset {args.preset} --seed {args.seed}")
    report.add_geometry(page, args.seed)
    study.write_table("scores", report.add_sweep(page, chains, [mode["scores"], *by_beta]))
    study.write_table("psnr", report.add_picture(page, picture, fit, courses))
    study.write_report(page.html())
