"""The benchmark's jobs: training a mode, and fitting and scoring one method in one seed.

A fit gives a *cell* for each of its methods. The cell's ``values`` (score, condition, input) say
how strange each input looks, and its attributes hold the other figures.
"""

import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import Labels, assemble, groups_of
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import Mode, NetModel, fit_novelty, fit_posterior, predict, train

from .detectors import DETECTORS, passed
from .images import ScoredImages
from .plan import LABELS, Replicate, Sources

_FIRST_RATE, _SLOWING, _MISSES = 5e-3, 4, 2
_NEGLIGIBLE_WEIGHT = 1e-6
_QUIET: dict[str, Any] = {"batch_size": 64, "progress_bar": False}


def train_mode(sources: Sources, job: tuple[Replicate, int, int]) -> xr.DataTree:
    """A mode's arrays, with the CPU ``seconds`` and the ``epochs`` that it took."""
    replicate, epochs, number = job
    model, training = replicate.model, replicate.training(sources)
    key, begin = jax.random.fold_in(jax.random.key(replicate.seed), number), time.process_time()
    if replicate.budget.until_converged:
        validation = replicate.validation(sources)
        mode, epochs = train_until_converged(model, training, validation, key, epochs)
    else:
        options = {"epochs": epochs, "optimizer": replicate.optimizer, "progress_bar": False}
        mode = train(model, *training, key=key, **options)
    tree = xr.DataTree.from_dict({n: Labels().dataset(p, ()) for n, p in mode._asdict().items()})
    tree.attrs.update(seconds=time.process_time() - begin, epochs=epochs)
    return tree


def train_until_converged(
    model: NetModel, training: LabeledImages, validation: LabeledImages, key: Any, most_epochs: int
) -> tuple[Mode, int]:
    """The mode with the least validation NLL, and the number of epochs that were run.

    An epoch that does not lower the NLL is undone, and slows Adam down. The second ends training.
    """
    best, least, misses = None, math.inf, 0
    for epoch in range(1, most_epochs + 1):
        mode = train(
            model, *training, key=jax.random.fold_in(key, epoch), start=best, epochs=1,
            learning_rate=_FIRST_RATE / _SLOWING**misses, progress_bar=False,
        )  # fmt: skip
        predictions = predict(model, mode, validation.x, batch_size=32, progress_bar=False)
        if (nll := ev.classification_metrics(predictions, validation.y).nll) < least or not best:
            best, least = mode, nll
        elif (misses := misses + 1) == _MISSES:
            break
    assert best is not None
    return best, epoch


class Fit(NamedTuple):
    """``modes`` are results of :func:`train_mode`."""

    replicate: Replicate
    method: str
    options: dict[str, Any]
    modes: list[xr.DataTree]
    images: ScoredImages


def cells_of(sources: Sources, fit: Fit) -> xr.DataTree:
    """By method. Their training times include those of the shared modes."""
    replicate, method, images = fit.replicate, fit.method, fit.images
    training = replicate.training(sources)
    seen = training._rows(slice(replicate.budget.detector_images))
    modes = [
        Mode(*({name: a.values for name, a in saved[part].items()} for part in Mode._fields))
        for saved in fit.modes
    ]
    if method == "ink":
        typical = np.median(training.x.sum(axis=(1, 2, 3)))
        cells = {method: images.by_condition({method: abs(images.inputs.sum((1, 2, 3)) - typical)})}
    elif method in DETECTORS:
        cells = {method: _detected(fit, modes, seen)}
    else:
        cells = _sampled(fit, modes, training, seen.x, replicate.validation(sources).x)
    for name, cell in cells.items():
        cell.attrs.update(backbone=replicate.backbone, method=name, seed=replicate.seed)
        for mode in fit.modes:
            cell.attrs["training_seconds"] += mode.attrs["seconds"]
    return xr.DataTree.from_dict(cells)


def _timed(function: Any, *arguments: Any, **options: Any) -> tuple[Any, float]:
    begin = time.process_time()
    return function(*arguments, **options), time.process_time() - begin


def _detected(fit: Fit, modes: list[Mode], seen: LabeledImages) -> xr.Dataset:
    """The detector's mean score over the modes, as novelty has it."""
    model, orders = fit.replicate.model, fit.options.get("orders", 0)

    def fitted(mode: Mode) -> Any:
        return DETECTORS[fit.method](passed(model, mode, seen.x, orders), seen.y, **fit.options)

    def scored(mode: Mode, detector: Any) -> np.ndarray:
        return detector(passed(model, mode, fit.images.inputs, orders))

    detectors, fitting = _timed(list, map(fitted, modes))
    scores, scoring = _timed(list, map(scored, modes, detectors))
    cell = fit.images.by_condition({fit.method: np.mean(scores, axis=0)})
    return cell.assign_attrs(training_seconds=fitting, evaluation_seconds=scoring)


def _sampled(
    fit: Fit, modes: list[Mode], training: LabeledImages, seen: np.ndarray, held_out: np.ndarray
) -> dict[str, xr.Dataset]:
    """Every score that the draws allow and, for some methods, their novelty."""
    model, images = fit.replicate.model, fit.images
    options = {"method": fit.method, "key": fit.replicate.key, "modes": modes or 1, **fit.options}
    if fit.method == "dropout":
        options["optimizer"] = fit.replicate.optimizer
    idata, fitting = _timed(fit_posterior, model, *training, progress_bar=False, **options)
    if fit.method == "laplace":
        counted = idata["posterior"]["chain_weight"].values > _NEGLIGIBLE_WEIGHT
        idata = assemble({name: one.isel(chain=counted) for name, one in groups_of(idata).items()})

    found, scoring = _timed(predict, model, idata, images.inputs, **_QUIET)
    entropy = ev.entropy(probs := found["predictions"]["probs"])
    scores = {"entropy": entropy["total"]}
    if probs.sizes["chain"] * probs.sizes["draw"] > 1:
        scores["mutual_information"] = entropy["epistemic"]
    metrics = ev.classification_metrics(probs.isel(input=slice(len(images.y))), images.y)
    attrs = {name: getattr(metrics, name) for name in ("accuracy", "nll", "ece")}
    attrs |= {"training_seconds": fitting, "evaluation_seconds": scoring}
    cells = {fit.method: images.by_condition(scores).assign_attrs(attrs)}

    if (name := f"{fit.method}_novelty") in LABELS:
        idata, more = _timed(fit_novelty, model, idata, seen, held_out=held_out, **_QUIET)
        found, scoring = _timed(predict, model, idata, images.inputs, **_QUIET)
        cell = images.by_condition({"novelty": ev.novelty(found)})
        cells[name] = cell.assign_attrs(training_seconds=fitting + more, evaluation_seconds=scoring)
    return cells
