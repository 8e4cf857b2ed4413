"""The search and ablation: one change at a time, on validation digits and two distortions."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._run.jobs import Workers
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.experiments._folder import StudyFolder
from pp_bounded.models import Mode, fine_tune, fit_posterior

from .cells import Digits, method_key, scored
from .digits import distorted
from .modes import Run, model_of, shared_modes
from .plan import TRAINING_DIGITS, Budget, options_of
from .results import SEARCHED_KINDS, condition_aucs

_MODES = 2
_CLEAN_DIGITS = 3000
_DISTORTED_DIGITS = 400


class Trial(NamedTuple):
    """``options`` go to ``fit_posterior``; the rest changes what it is given, or what follows."""

    method: str
    change: str
    options: dict[str, Any]
    modes: int = _MODES
    layers: str | None = None
    prior_scale: float = 1.0
    fine_tuned: bool = False


def _ours(change: str, options: dict[str, Any] | None = None, **rest: Any) -> Trial:
    return Trial("bounded_mala", change, {"curvature": "layers", **(options or {})}, **rest)


def _laplace(curvature: str, beta: float | None) -> Trial:
    options = {"curvature": curvature, "beta": beta, "mode_weights": "equal", "num_draws": 2}
    return Trial("laplace", f"{curvature} curvature, beta {beta or 'by the rule'}", options)


TRIALS = (
    Trial("ensemble", "none", {}),
    _ours("none"),
    *(_ours(f"beta {beta}", {"beta": beta}) for beta in (0.007, 0.06)),
    _ours("Fisher ellipsoid", {"curvature": "fisher"}),
    _ours("ball", {"curvature": 1.0, "radius": 5.0, "step_size": 1e-3}),
    _ours("prior scale 0.2", prior_scale=0.2),
    _ours("temperature 0.1", {"temperature": 0.1}),
    _ours("5 steps a trajectory", {"num_steps": 5}),
    _ours("chain 4 times as long", {"num_warmup": 4, "num_samples": 8}),
    _ours("hidden layer only", layers="hidden"),
    _ours("output layer only", layers="output"),
    _ours("fine-tuned", fine_tuned=True),
    _ours("1 mode", modes=1),
    Trial("ensemble", "1 mode", {}, modes=1),
    Trial("ensemble", "5 modes", {}, modes=5),
    *(Trial("multiswag", f"rate {rate}", {"learning_rate": rate}) for rate in (0.01, 0.03, 0.1)),
    Trial("multiswag", "rate 0.01, beta 3", {"learning_rate": 0.01, "beta": 3.0}),
    Trial("multiswag", "rate 0.03, hidden layer only", {"learning_rate": 0.03}, layers="hidden"),
    *(_laplace("fisher", beta) for beta in (1.0, 0.1)),
    *(_laplace("layers", beta) for beta in (0.06, None)),
)


def search(
    folder: StudyFolder, workers: Workers, backbone: str, budget: Budget, training: LabeledImages
) -> pd.DataFrame:
    """One row for each trial. It is given no test digit, and scores no held-out distortion."""
    run = Run(backbone, budget, 0)
    rows = slice(TRAINING_DIGITS, TRAINING_DIGITS + _CLEAN_DIGITS)
    validation = LabeledImages(training.x[rows], training.y[rows])
    digits = distorted(folder, validation, _DISTORTED_DIGITS, 0, SEARCHED_KINDS)
    names = {f"trial-{t.method}-{t.change}".replace(" ", "_"): t for t in TRIALS}
    todo = {name: trial for name, trial in names.items() if not folder.has(name)}
    with tqdm(total=len(names), initial=len(names) - len(todo), unit="trial", smoothing=0) as bar:
        wanted = [(budget.epochs, n) for n in range(max(trial.modes for trial in TRIALS))]
        modes = [one.mode for one in shared_modes(folder, workers, run, wanted, bar).values()]
        jobs = {name: (run, trial, modes[: trial.modes], digits) for name, trial in todo.items()}
        for name, cell in workers.run(_try, jobs):
            folder.save(name, xr.DataTree(cell))
            bar.set_postfix_str(name, refresh=False)
            bar.update()
    return pd.DataFrame([_row(trial, folder.read(name)) for name, trial in names.items()])


def _try(training: LabeledImages, job: tuple[Run, Trial, list[Mode], Digits]) -> xr.Dataset:
    run, trial, modes, digits = job
    model, (x, y) = model_of(run.backbone, trial.layers, trial.prior_scale), run.rows(training)
    arrays = [mode.weights | mode.frozen for mode in modes]
    modes = [Mode(*({name: one[name] for name in part} for part in model.mode)) for one in arrays]
    budget = replace(run.budget, modes=trial.modes, draws=2 * trial.modes)
    options = options_of(trial.method, budget) | trial.options
    common: dict[str, Any] = {"key": method_key(run.seed), "progress_bar": False}
    begin = time.process_time()
    idata = fit_posterior(model, x, y, method=trial.method, modes=modes, **common, **options)
    if trial.fine_tuned:
        idata = fine_tune(model, idata, x, y, num_draws=2, epochs=budget.fine_tune_epochs, **common)
    attrs = {"seconds": time.process_time() - begin}
    if trial.method == "bounded_mala":
        attrs["beta"] = float((idata["region"]["radius"] / idata["region"]["annulus"]).mean())
    return scored(model, idata, digits).assign_attrs(attrs)


def _row(trial: Trial, cell: xr.DataTree) -> dict[str, Any]:
    row = {"method": trial.method, "change": trial.change, "modes": trial.modes}
    row |= {name: cell.attrs.get(name, np.nan) for name in ("beta", "accuracy", "nll", "seconds")}
    return row | {f"auc_{score}": found.mean() for score, found in condition_aucs(cell).items()}
