"""The lbMALA paper's benchmark: telling distorted digits from clean ones."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from pp_bounded.experiments._data import load_fashion_mnist, load_mnist, scikit_image
from pp_bounded.experiments._study import Study, study_of

from .fits import Fit, cells_of, train_mode
from .images import CLEAN, ScoredImages, distorted, images_of
from .plan import PRESETS, TRAINING_DIGITS, Budget, Replicate, Sources
from .report import report
from .scores import SEARCHED_KINDS, tidy

Choice = tuple[str, dict[str, Any]]
"""A method, and options in place of its usual ones."""

_SEARCHED_DIGITS = 400
TRIALS: list[Choice] = [
    ("ensemble", {}),
    ("mahalanobis", {}),
    *(("knn", {"k": k}) for k in (1, 10, 50)),
    *(("vim", {"share": share}) for share in (0.25, 0.5, 0.75)),
    *(("gram", {"orders": n, "image": image}) for n in (1, 3, 10) for image in (False, True)),
    *(("multiswag", {"learning_rate": rate}) for rate in (0.01, 0.03, 0.1)),
    *(("laplace_equal", {"beta": beta}) for beta in (0.01, 0.03, 0.1)),
]


def run(args: argparse.Namespace) -> None:
    budgets = PRESETS[args.preset]
    offered = ["cnn"] if args.search else list(budgets)
    if args.backbone not in (None, *offered):
        what = "--search" if args.search else f"The {args.preset} preset"
        raise ValueError(f"{what} has no {args.backbone}, only {', '.join(offered)}.")
    scikit_image()
    clothes = None if args.search else load_fashion_mnist(data_dir=args.data_dir)
    test: Any = None if args.search else load_mnist("test", data_dir=args.data_dir)
    sources = Sources(load_mnist("train", data_dir=args.data_dir), clothes)
    sizes = {backbone: vars(budget) for backbone, budget in budgets.items()}
    with study_of(args, sources, preset=args.preset, budgets=sizes) as study:
        if args.search:
            return _search(study, budgets["cnn"], sources)
        gallery = images_of(study, Replicate("cnn", budgets["cnn"], 0), sources, test).images
        for backbone in [args.backbone] if args.backbone else offered:
            for seed in range(budgets[backbone].seeds):
                replicate = Replicate(backbone, budgets[backbone], seed)
                images = images_of(study, replicate, sources, test)
                prefix = f"fit-{backbone}-{seed}-"
                _fits(study, replicate, images, {prefix + m: (m, {}) for m in replicate.methods})
    # With those of the backbones that earlier calls ran.
    fits = (study.read(file.stem) for file in sorted(study.folder.glob("fit-*.nc")))
    cells = [cell.to_dataset() for fit in fits for cell in fit.children.values()]
    study.write_table("scores", tidy(cells))
    study.write_report(report(cells, gallery[:-1, :5], budgets).html())


def _fits(
    study: Study, replicate: Replicate, images: ScoredImages, choices: Mapping[str, Choice]
) -> dict[str, xr.DataTree]:
    """The modes that these methods share are trained first."""
    backbone, budget, seed = replicate
    names = {
        (epochs, number): f"mode-{backbone}-{seed}-{number}-of-{epochs}-epochs"
        for method, _ in choices.values()
        for epochs, number in budget.modes_of(method)
    }
    title = f"{backbone}, seed {seed + 1} of {budget.seeds}"
    training = {name: (replicate, *which) for which, name in names.items()}
    modes = study.results(train_mode, training, f"{title}, modes")
    jobs = {}
    for name, (method, options) in choices.items():
        own = [modes[names[which]] for which in budget.modes_of(method)]
        jobs[name] = Fit(replicate, method, budget.options_of(method) | options, own, images)
    return study.results(cells_of, jobs, f"{title}, methods")


def _search(study: Study, budget: Budget, sources: Sources) -> None:
    """It is given no test digit, and scores no held-out distortion."""
    first = TRAINING_DIGITS + budget.validation_images
    digits = sources.digits._rows(slice(first, first + _SEARCHED_DIGITS))
    images = distorted(study, "validation", digits, _SEARCHED_DIGITS, 0)
    searched = images.images["kind"].isin([CLEAN, *SEARCHED_KINDS])
    images = images._replace(images=images.images[searched])
    replicate = Replicate("cnn", replace(budget, modes=2, draws=4), 0)
    fits = _fits(study, replicate, images, {f"trial-{n}": one for n, one in enumerate(TRIALS)})
    rows = []
    for (_, options), fit in zip(TRIALS, fits.values(), strict=True):
        settings = ", ".join(f"{name}={value}" for name, value in options.items())
        rows.append(
            tidy(cell.to_dataset() for cell in fit.children.values()).assign(settings=settings)
        )
    aucs = pd.concat(rows).query("metric == 'auc'").rename(columns={"value": "auc"})
    table = aucs.groupby(["method", "settings", "score"], sort=False)["auc"].mean().reset_index()
    print(table.to_string(index=False, float_format="{:.4f}".format))
    study.write_table("search", table)
