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

from .plan import CLOTHES, PRESETS, TUNED, Preset, modes_of

if TYPE_CHECKING:
    from pp_bounded._run.jobs import Workers
    from pp_bounded.experiments._folder import StudyFolder

    from .replicate import Replicate, Sources

_GALLERY_DIGITS = 8
_SEARCH_MINUTES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser, "benchmark", {name: sum(p.minutes.values()) for name, p in PRESETS.items()})
    parser.add_argument(
        "--backbone",
        choices=["cnn", CLOTHES, "resnet18"],
        help="run only this net for now (default: all that the preset has)",
    )
    parser.add_argument(
        "--search",
        action="store_true",
        help="instead, try the other methods' settings on validation digits, and write search.csv",
    )
    add_data_dir(parser, "mnist/ and fashion-mnist/")
    add_scheduler_argument(parser)


def run(args: argparse.Namespace) -> None:
    from pp_bounded._run.jobs import Workers
    from pp_bounded.experiments._folder import StudyFolder

    from . import rivals
    from .replicate import Sources
    from .strokes import scikit_image

    preset = PRESETS[args.preset]
    offered = ["cnn"] if args.search else list(preset.budgets)
    if args.backbone not in (None, *offered):
        what = "--search" if args.search else f"The {preset.name} preset"
        raise ValueError(f"{what} has no {args.backbone}, only {', '.join(offered)}.")
    scikit_image()
    clothes = None if args.search else load_fashion_mnist(data_dir=args.data_dir)
    sources = Sources(load_mnist("train", data_dir=args.data_dir), clothes)
    if not rivals.are_installed():
        print(
            "Mahalanobis, nearest neighbours, ViM and Gram are left out. To add them, run "
            "pip install pytorch-ood, and then the same command again.",
            file=sys.stderr,
        )
    settings = {
        "preset": preset.name,
        "budgets": {
            backbone: {name: value for name, value in asdict(budget).items() if value is not None}
            for backbone, budget in preset.budgets.items()
        },
        "tuned": TUNED,
        "version": version("pp-bounded"),
    }
    with executor_at(args.scheduler) as executor, Workers(executor, sources) as workers:
        if args.search:
            folder = StudyFolder(args.out, "benchmark", settings)
            print(f"Table: {_search(folder, workers, preset, sources)}")
            return
        test = load_mnist("test", data_dir=args.data_dir)
        folder = StudyFolder(args.out, "benchmark", settings)
        backbones = [args.backbone] if args.backbone else offered
        print(f"Report: {_benchmark(folder, workers, preset, backbones, sources, test)}")


def _search(folder: "StudyFolder", workers: "Workers", preset: Preset, sources: "Sources") -> Path:
    minutes = max(_SEARCH_MINUTES, preset.minutes["cnn"] / 5)
    print(f"The search takes {duration(minutes)} on one core.", file=sys.stderr)
    from .search import search

    table = search(folder, workers, preset.budgets["cnn"], sources)
    print(table.to_string(index=False, float_format="{:.4f}".format, na_rep=""))
    return folder.write_text("search.csv", table.to_csv(index=False, float_format="%.5g"))


def _benchmark(
    folder: "StudyFolder",
    workers: "Workers",
    preset: Preset,
    backbones: list[str],
    sources: "Sources",
    test: LabeledImages,
) -> Path:
    """Make the cells that the folder lacks, and return the path of the report."""
    from tqdm.auto import tqdm

    from .cells import FITS, fits_of
    from .replicate import Replicate
    from .report import write_report
    from .results import cell_name, read_results

    budgets = {backbone: preset.budgets[backbone] for backbone in backbones}
    replicates = [
        Replicate(n, one, seed) for n, one in budgets.items() for seed in range(one.seeds)
    ]
    names = [
        cell_name(replicate.backbone, method, replicate.seed)
        for replicate in replicates
        for fit in fits_of(replicate)
        for method in FITS[fit]
    ]
    saved, minutes = sum(map(folder.has, names)), sum(preset.minutes[name] for name in budgets)
    print(
        f"The {preset.name} preset makes {len(names)} results, in {duration(minutes)} on one core. "
        f"{saved} of them are in {folder.path} already.",
        file=sys.stderr,
    )
    with tqdm(total=len(names), initial=saved, unit="result", smoothing=0) as bar:
        for replicate in replicates:
            backbone, budget, seed = replicate
            bar.set_description(f"{backbone}, seed {seed + 1} of {budget.seeds}")
            _finish_seed(folder, workers, replicate, sources, test, bar)
    print("Drawing the report.", file=sys.stderr)
    table = read_results(folder.path).table
    folder.write_text("scores.csv", table.to_csv(index=False, float_format="%.5g"))
    return write_report(folder.path)


def _finish_seed(
    folder: "StudyFolder",
    workers: "Workers",
    replicate: "Replicate",
    sources: "Sources",
    test: LabeledImages,
    bar: Any,
) -> None:
    import xarray as xr

    from .cells import FITS, Fit, cells_of, fits_of
    from .images import images_of
    from .modes import shared_modes
    from .results import cell_name

    backbone, budget, seed = replicate

    def lacks(method: str) -> bool:
        return not folder.has(cell_name(backbone, method, seed))

    todo = {fit: modes_of(fit, budget) for fit in fits_of(replicate) if any(map(lacks, FITS[fit]))}
    if not todo:
        return
    bar.set_postfix_str("distorting")
    images = images_of(folder, replicate, sources, test)
    if backbone != CLOTHES:
        gallery = images.images[:-1, :_GALLERY_DIGITS]
        folder.result("gallery", lambda: xr.DataTree(gallery.to_dataset()))
    modes = shared_modes(folder, workers, replicate, set().union(*todo.values()), bar)
    jobs = {
        fit: Fit(replicate, fit, [modes[m] for m in wanted], images) for fit, wanted in todo.items()
    }
    bar.set_postfix_str("fitting")
    for fit, cells in workers.run(cells_of, jobs):
        for method in filter(lacks, cells):
            folder.save(cell_name(backbone, method, seed), xr.DataTree(cells[method]))
            bar.update()
        bar.set_postfix_str(f"finished {fit}")
