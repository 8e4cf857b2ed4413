"""The search for the other methods' settings, on validation digits under two distortions."""

from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._run.jobs import Workers
from pp_bounded.experiments._folder import StudyFolder

from . import rivals
from .cells import Fit, detected, draws_of, scored
from .images import distorted
from .modes import shared_modes
from .plan import TRAINING_DIGITS, Budget, options_of
from .replicate import Replicate, Sources, rows_of
from .results import SEARCHED_KINDS, condition_aucs

_MODES, _DRAWS = 2, 4
_DIGITS = 400


class Trial(NamedTuple):
    """One job: a method with some options, or a rival detector with each of several."""

    method: str
    choices: list[rivals.Choice]


def _trial(method: str, **options: Any) -> Trial:
    return Trial(method, [(method, options)])


_RIVALS: list[rivals.Choice] = [
    ("mahalanobis", {}),
    *(("knn", {"k": k}) for k in (1, 10, 50)),
    *(("vim", {"share": share}) for share in (0.25, 0.5, 0.75)),
    *(("gram", {"orders": n, "image": image}) for n in (1, 3, 10) for image in (False, True)),
]
TRIALS = {
    "ensemble": _trial("ensemble"),
    "rivals": Trial("rivals", _RIVALS),
    **{f"multiswag-{rate}": _trial("multiswag", learning_rate=rate) for rate in (0.01, 0.03, 0.1)},
    **{
        f"laplace-{beta}": _trial("laplace", beta=beta, mode_weights="equal", num_draws=2)
        for beta in (0.01, 0.03, 0.1)
    },
}


def search(folder: StudyFolder, workers: Workers, budget: Budget, sources: Sources) -> pd.DataFrame:
    """One row for each choice. It is given no test digit, and scores no held-out distortion."""
    replicate = Replicate("cnn", replace(budget, modes=_MODES, draws=_DRAWS), 0)
    first = TRAINING_DIGITS + budget.validation_images
    digits = rows_of(sources.digits, slice(first, first + _DIGITS))
    images = distorted(folder, digits, _DIGITS, 0, SEARCHED_KINDS)
    trials = {f"trial-{n}": t for n, t in TRIALS.items() if n != "rivals" or rivals.are_installed()}
    todo = {name: trial for name, trial in trials.items() if not folder.has(name)}
    with tqdm(total=len(trials), initial=len(trials) - len(todo), unit="trial", smoothing=0) as bar:
        wanted = [(budget.epochs, number) for number in range(_MODES)]
        modes = list(shared_modes(folder, workers, replicate, wanted, bar).values())
        jobs = {n: (Fit(replicate, t.method, modes, images), t.choices) for n, t in todo.items()}
        for name, tree in workers.run(_try, jobs):
            folder.save(name, tree)
            bar.set_postfix_str(name, refresh=False)
            bar.update()
    return pd.DataFrame([row for name in trials for row in _rows(folder.read(name))])


def _try(sources: Sources, job: tuple[Fit, list[rivals.Choice]]) -> xr.DataTree:
    fit, choices = job
    if fit.method == "rivals":
        cells = list(detected(sources, fit, choices))
    else:
        options = options_of(fit.method, fit.replicate.budget) | dict(choices[0][1])
        idata = draws_of(sources, fit.replicate, fit.method, [m.mode for m in fit.modes], options)
        cells = list(islice(scored(sources, fit, idata), 2 if fit.method == "ensemble" else 1))
        choices = choices * len(cells)
    labelled = {
        f"cell-{number:02}": cell.assign_attrs(
            method=name, settings=", ".join(f"{key}={value}" for key, value in options.items())
        )
        for number, (cell, (name, options)) in enumerate(zip(cells, choices, strict=True))
    }
    return xr.DataTree.from_dict(labelled)


def _rows(tree: xr.DataTree) -> list[dict[str, Any]]:
    return [
        {name: cell.attrs[name] for name in ("method", "settings")}
        | {"score": score, "auc": found.mean(), "nll": cell.attrs.get("nll", np.nan)}
        for _, cell in sorted(tree.children.items())
        for score, found in condition_aucs(cell).items()
    ]
