"""The lbMALA paper's motivation: in many dimensions, draws lie far from the mode."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pp_bounded.experiments._data import LabeledImages, load_mnist
from pp_bounded.experiments._options import add_data_dir, add_seed, add_study

from .plan import PRESETS, PRIOR_SD, Preset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser, "typicality", {name: preset.minutes for name, preset in PRESETS.items()})
    add_seed(parser, "the noise and every fit")
    add_data_dir(parser, "mnist/")


def run(args: argparse.Namespace) -> None:
    from pp_bounded.experiments._benchmark.strokes import scikit_image

    # What is missing is reported before any work, and before the folder is made.
    scikit_image()
    train, test = (load_mnist(split, data_dir=args.data_dir) for split in ("train", "test"))
    print(f"Report: {run_study(args.out, PRESETS[args.preset], args.seed, train, test)}")


def run_study(
    out: Path, preset: Preset, seed: int, train: LabeledImages, test: LabeledImages
) -> Path:
    """Make the fits that ``out`` lacks, and return the path of the report."""
    from pp_bounded.experiments._folder import StudyFolder

    sizes = {name: value for name, value in asdict(preset).items() if name != "minutes"}
    settings = {"preset": sizes, "seed": seed, "version": version("pp-bounded")}
    folder = StudyFolder(out, "typicality", settings)
    fits: dict[str, Any] = {}
    test = LabeledImages(*(part[: preset.num_test] for part in test))
    planned = _fits(preset, seed, train, test, fits)
    print(
        f"The {preset.name} preset makes {len(planned)} fits, in about {preset.minutes} minutes on "
        f"one core. {sum(map(folder.has, planned))} of them are in {folder.path} already.",
        file=sys.stderr,
    )
    for number, (name, compute) in enumerate(planned.items(), 1):
        if not folder.has(name):
            print(f"Fit {number} of {len(planned)}: {name}", file=sys.stderr)
        fits[name] = folder.result(name, compute)

    from .report import write_report

    print("Drawing the report.", file=sys.stderr)
    return write_report(folder, preset, seed, fits)


def _fits(
    preset: Preset, seed: int, train: LabeledImages, test: LabeledImages, done: dict[str, Any]
) -> dict[str, Callable[[], Any]]:
    """How to make each fit, in order. The later ones read the earlier ones from ``done``."""
    # Late, so that --help and a refused folder need not wait for JAX.
    import jax
    import xarray as xr

    from pp_bounded import models
    from pp_bounded.models._serving.draws import stacked

    from .deep_decoder import Denoiser
    from .sweep import Sweep, scores

    mode_key, sweep_key, picture_key = jax.random.split(jax.random.key(seed), 3)

    @cache
    def model() -> models.NetModel:
        prior = models.GaussianPrior(PRIOR_SD)
        return models.as_model(models.CNN(key=mode_key), prior=prior, batch_size=64)

    def find_mode() -> xr.DataTree:
        weights = models.train(model(), *train, key=mode_key, epochs=preset.epochs).weights
        groups = {"weights": stacked([weights]), "scores": scores(model(), [weights], test)}
        return xr.DataTree.from_dict(groups)

    @cache
    def sweep() -> Sweep:
        weights = {name: a.values[0] for name, a in done["mode"]["weights"].data_vars.items()}
        return Sweep(model(), models.Mode(weights, {}), train, test, preset, sweep_key)

    denoiser = cache(partial(Denoiser, preset, picture_key))
    return {
        "mode": find_mode,
        **{f"beta-{b:g}": partial(lambda beta: sweep().at(beta), b) for b in preset.betas},
        "picture-map": lambda: denoiser().fit(),
        "picture-unbounded": lambda: denoiser().sample(done["picture-map"], bounded=False),
        "picture-bounded": lambda: denoiser().sample(done["picture-map"], bounded=True),
    }
