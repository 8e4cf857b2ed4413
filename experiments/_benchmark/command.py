"""The lbMALA paper's benchmark: telling distorted digits from clean ones."""

import argparse
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pp_bounded.experiments._cluster import add_scheduler_argument, executor_at
from pp_bounded.experiments._data import LabeledImages, load_fashion_mnist, load_mnist
from pp_bounded.experiments._options import add_data_dir, add_study, duration

from .plan import PRESETS, TUNED, Preset, modes_of

if TYPE_CHECKING:
    from pp_bounded._run.jobs import Workers
    from pp_bounded.experiments._folder import StudyFolder

    from .modes import Run

_GALLERY_DIGITS = 8
_SEARCH_MINUTES = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser, "benchmark", {name: sum(p.minutes.values()) for name, p in PRESETS.items()})
    parser.add_argument(
        "--backbone",
        choices=["cnn", "resnet18"],
        help="run only this net for now (default: all that the preset has)",
    )
    parser.add_argument(
        "--search",
        action="store_true",
        help="instead, try the CNN's settings on validation digits, and write search.csv",
    )
    add_data_dir(parser, "mnist/ and fashion-mnist/")
    add_scheduler_argument(parser)


def run(args: argparse.Namespace) -> None:
    from pp_bounded._run.jobs import Workers
    from pp_bounded.experiments._folder import StudyFolder

    from .strokes import scikit_image

    preset = PRESETS[args.preset]
    offered = ["cnn"] if args.search else list(preset.budgets)
    if args.backbone not in (None, *offered):
        what = "--search" if args.search else f"The {preset.name} preset"
        raise ValueError(f"{what} has no {args.backbone}, only {', '.join(offered)}.")
    scikit_image()
    training = load_mnist("train", data_dir=args.data_dir)
    settings = {
        "preset": preset.name,
        "budgets": {
            backbone: {name: value for name, value in asdict(budget).items() if value is not None}
            for backbone, budget in preset.budgets.items()
        },
        "tuned": TUNED,
        "version": version("pp-bounded"),
    }
    with executor_at(args.scheduler) as executor, Workers(executor, training) as workers:
        if args.search:
            folder = StudyFolder(args.out, "benchmark", settings)
            print(f"Table: {_search(folder, workers, preset, training)}")
            return
        test = load_mnist("test", data_dir=args.data_dir)
        clothes = load_fashion_mnist(data_dir=args.data_dir)
        folder = StudyFolder(args.out, "benchmark", settings)
        backbones = [args.backbone] if args.backbone else offered
        print(f"Report: {_benchmark(folder, workers, preset, backbones, test, clothes)}")


def _search(
    folder: "StudyFolder", workers: "Workers", preset: Preset, training: LabeledImages
) -> Path:
    minutes = max(_SEARCH_MINUTES, preset.minutes["cnn"] / 5)
    print(f"The search takes {duration(minutes)} on one core.", file=sys.stderr)
    from .search import search

    table = search(folder, workers, "cnn", preset.budgets["cnn"], training)
    print(table.to_string(index=False, float_format="{:.4f}".format, na_rep=""))
    return folder.write_text("search.csv", table.to_csv(index=False, float_format="%.5g"))


def _benchmark(
    folder: "StudyFolder",
    workers: "Workers",
    preset: Preset,
    backbones: list[str],
    test: LabeledImages,
    clothes: LabeledImages,
) -> Path:
    """Make the cells that the folder lacks, and return the path of the report."""
    from tqdm.auto import tqdm

    from .modes import Run
    from .report import write_report
    from .results import LABELS, cell_name, read_results

    budgets = {backbone: preset.budgets[backbone] for backbone in backbones}
    runs = [Run(name, one, seed) for name, one in budgets.items() for seed in range(one.seeds)]
    names = [cell_name(run.backbone, method, run.seed) for run in runs for method in LABELS]
    saved, minutes = sum(map(folder.has, names)), sum(preset.minutes[name] for name in budgets)
    print(
        f"The {preset.name} preset makes {len(names)} results, in {duration(minutes)} on one core. "
        f"{saved} of them are in {folder.path} already.",
        file=sys.stderr,
    )
    with tqdm(total=len(names), initial=saved, unit="result", smoothing=0) as bar:
        for run in runs:
            bar.set_description(f"{run.backbone}, seed {run.seed + 1} of {run.budget.seeds}")
            _finish_seed(folder, workers, run, test, clothes, bar)
    print("Drawing the report.", file=sys.stderr)
    table = read_results(folder.path).table
    folder.write_text("scores.csv", table.to_csv(index=False, float_format="%.5g"))
    return write_report(folder.path)


def _finish_seed(
    folder: "StudyFolder",
    workers: "Workers",
    run: "Run",
    test: LabeledImages,
    clothes: LabeledImages,
    bar: Any,
) -> None:
    import xarray as xr

    from .cells import FITS, Fit, cells_of
    from .digits import digits_of
    from .modes import shared_modes
    from .results import cell_name

    def lacks(method: str) -> bool:
        return not folder.has(cell_name(run.backbone, method, run.seed))

    todo = {fit: modes_of(fit, run.budget) for fit, cells in FITS.items() if any(map(lacks, cells))}
    if not todo and folder.has("gallery"):
        return
    bar.set_postfix_str("distorting")
    digits = digits_of(folder, run, test, clothes)
    gallery = digits.images[:-1, :_GALLERY_DIGITS]
    folder.result("gallery", lambda: xr.DataTree(gallery.to_dataset()))
    modes = shared_modes(folder, workers, run, set().union(*todo.values()), bar)
    jobs = {fit: Fit(run, fit, [modes[m] for m in wanted], digits) for fit, wanted in todo.items()}
    bar.set_postfix_str("fitting")
    for fit, cells in workers.run(cells_of, jobs):
        for method in filter(lacks, cells):
            folder.save(cell_name(run.backbone, method, run.seed), xr.DataTree(cells[method]))
            bar.update()
        bar.set_postfix_str(f"finished {fit}")
