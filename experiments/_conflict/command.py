"""Repeat and extend the poster on prior-data conflict in Bayesian neural networks."""

import argparse
import sys
from concurrent.futures import Executor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pp_bounded.experiments._cluster import add_scheduler_argument, executor_at
from pp_bounded.experiments._options import add_seed, add_study

from .plan import PRESETS, Preset, Run, cases, runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser, "conflict", {name: preset.minutes for name, preset in PRESETS.items()})
    add_seed(parser, "the data and every fit")
    add_scheduler_argument(parser)


def run(args: argparse.Namespace) -> None:
    with executor_at(args.scheduler) as executor:
        print(f"Report: {run_study(args.out, PRESETS[args.preset], args.seed, executor)}")


def run_study(out: Path, preset: Preset, seed: int, executor: Executor | None = None) -> Path:
    """Make the fits that ``out`` lacks, and return the path of the report."""
    from tqdm.auto import tqdm

    from pp_bounded._run.jobs import Workers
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
    from .fits import Fitter
    from .report import report
    from .scores import Study

    fitter = Fitter(preset, seed)

    def stored(name: str, made: Any = None) -> Any:
        return folder.result(name, lambda: made)

    def earlier(one: Run) -> Any:
        after = one.case.after
        return stored(one._replace(case=cases(preset)[after]).name) if after else None

    with tqdm(total=len(planned), initial=saved, desc="teacher", unit="fit", smoothing=0) as bar:
        data = folder.result("data", fitter.data)
        missing = [one for one in planned if not folder.has(one.name)]
        with Workers(executor, (fitter, data)) as workers:
            # The samplers start from the VI fits.
            for method, samples in (("VI", False), ("BoundedMALA", True)):
                bar.set_description(method)
                ready = [one for one in missing if bool(one.case.after) == samples]
                for name, fit in workers.run(
                    _fit, {one.name: (one, earlier(one)) for one in ready}
                ):
                    stored(name, fit)
                    bar.update()
    fits = {one.name: stored(one.name) for one in planned}
    print("Scoring the fits and drawing the report.", file=sys.stderr)
    study = Study(preset, seed, data, fits)
    folder.write_text("scores.csv", study.scores.to_csv(index=False))
    return folder.write_text("report.html", report(study).html())


def _fit(shared: tuple[Any, Any], job: tuple[Run, Any]) -> Any:
    (fitter, data), (one, earlier) = shared, job
    return fitter.fit(one, data, earlier)
