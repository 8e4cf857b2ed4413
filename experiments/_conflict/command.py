"""Repeat and extend the poster on prior-data conflict in Bayesian neural networks."""

import argparse
import sys
from concurrent.futures import Executor
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from pp_bounded.experiments._cluster import add_scheduler_argument, executor_at
from pp_bounded.experiments._options import add_seed, add_study

from .plan import PRESETS, Preset, runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser, "conflict", {name: preset.minutes for name, preset in PRESETS.items()})
    add_seed(parser, "the data and every fit")
    add_scheduler_argument(parser)


def run(args: argparse.Namespace) -> None:
    with executor_at(args.scheduler) as executor:
        print(f"Report: {run_study(args.out, PRESETS[args.preset], args.seed, executor)}")


def run_study(out: Path, preset: Preset, seed: int, executor: Executor | None = None) -> Path:
    """Make the fits that ``out`` lacks, and return the path of the report."""
    import xarray as xr
    from tqdm.auto import tqdm

    from pp_bounded._run.jobs import run_jobs
    from pp_bounded.experiments._folder import StudyFolder

    sizes = {name: value for name, value in asdict(preset).items() if name != "minutes"}
    settings = {"preset": sizes, "seed": seed, "version": version("pp-bounded")}
    folder = StudyFolder(out, "conflict", settings)
    planned = list(runs(preset))
    saved = sum(folder.has(one.name) for one in planned)
    print(
        f"The {preset.name} preset makes {len(planned)} fits, in about {preset.minutes} minutes on "
        f"one core. {saved} of them are in {folder.path} already.",
        file=sys.stderr,
    )

    # Late, so that --help and a refused folder need not wait for JAX.
    from . import fits
    from .report import report
    from .scores import Study

    with tqdm(total=len(planned), initial=saved, desc="fitting", unit="fit", smoothing=0) as bar:
        data = {
            name: folder.result(
                f"teacher-{'-'.join(map(str, case.hidden))}",
                partial(fits.teacher_data, preset, case, seed),
            )
            for name, case in preset.cases.items()
        }
        missing = {one.name: one for one in planned if not folder.has(one.name)}
        for name, fit in run_jobs(fits.fit, (preset, seed, data), missing, executor=executor):
            folder.result(name, fit.copy)
            bar.update()
    made = {one.name: folder.result(one.name, xr.DataTree) for one in planned}
    print("Scoring the fits and drawing the report.", file=sys.stderr)
    study = Study(preset, seed, data, made)
    folder.write_text("scores.csv", study.scores.to_csv(index=False))
    return folder.write_text("report.html", report(study).html())
