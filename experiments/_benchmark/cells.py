"""Fitting one method in one seed, and scoring its predictions."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from scipy.special import logsumexp

from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import InferenceData, assemble, groups_of
from pp_bounded.models import Mode, NetModel, fit_novelty, fit_posterior, predict, sample_net

from . import rivals
from .images import ScoredImages
from .modes import Trained
from .plan import BASELINES, TUNED, options_of
from .replicate import Replicate, Sources, rows_of
from .results import RIVALS

FITS = {
    "map": ("map", "map_novelty", "max_softmax", "energy"),
    "ensemble": ("ensemble", "ensemble_novelty"),
    "bounded_mala": ("bounded_mala", "bounded_mala_novelty"),
    "rivals": RIVALS,
    "dropout": ("dropout",),
    "swag": ("swag",),
    "multiswag": ("multiswag",),
    "laplace": ("laplace", "laplace_equal"),
    "laplace_fixed": ("laplace_fixed",),
    "mala": ("mala",),
    "lbmala_paper": ("lbmala_paper",),
    "fine_tuned": ("fine_tuned",),
    "ink": ("ink",),
}
"""Each fit, and the cells that come of it."""

_BATCH_SIZE = 64
_NEGLIGIBLE_WEIGHT = 1e-6


class Fit(NamedTuple):
    """One job. It needs nothing else but the ``Sources``."""

    replicate: Replicate
    method: str
    modes: Sequence[Trained]
    images: ScoredImages


def fits_of(replicate: Replicate) -> list[str]:
    budget = replicate.budget
    seeds = dict.fromkeys(BASELINES, budget.baseline_seeds)
    seeds["rivals"] = budget.seeds if rivals.are_installed() else 0
    return [fit for fit in FITS if replicate.seed < seeds.get(fit, budget.seeds)]


def draws_of(
    sources: Sources, replicate: Replicate, method: str, modes: list[Mode], options: dict[str, Any]
) -> InferenceData:
    data = replicate.model, *replicate.training(sources)
    options = {"key": replicate.key, "modes": modes or 1, "progress_bar": False, **options}
    if method == "bounded_mala":
        return sample_net(*data, **options)
    if method == "dropout":
        options["optimizer"] = replicate.optimizer
    return fit_posterior(*data, method=method, **options)


def scored(sources: Sources, fit: Fit, idata: InferenceData) -> Iterator[xr.Dataset]:
    """Every score that the draws allow; and then, if it is asked for, their novelty."""
    model, images, options = fit.replicate.model, fit.images, {"batch_size": _BATCH_SIZE}
    begin = time.process_time()
    probs = predict(model, idata, images.inputs, progress_bar=False, **options)["predictions"][
        "probs"
    ]
    entropy = ev.entropy(probs)
    scores = {"entropy": entropy["total"]}
    if probs.sizes["chain"] * probs.sizes["draw"] > 1:
        scores["mutual_information"] = entropy["epistemic"]
    seconds = time.process_time() - begin
    metrics = ev.classification_metrics(probs.isel(input=slice(len(images.y))), images.y)
    attrs = {name: getattr(metrics, name) for name in ("accuracy", "nll", "ece")}
    yield images.by_condition(scores).assign_attrs(attrs, evaluation_seconds=seconds)

    begin, held_out = time.process_time(), fit.replicate.validation(sources).x
    x = _for_detectors(sources, fit).x
    idata = fit_novelty(
        model, idata, x, held_out=held_out, batch_size=_BATCH_SIZE, progress_bar=False
    )
    middle = time.process_time()
    novelty = ev.novelty(predict(model, idata, images.inputs, progress_bar=False, **options))
    times = {"training_seconds": middle - begin, "evaluation_seconds": time.process_time() - middle}
    yield images.by_condition({"novelty": novelty}).assign_attrs(attrs | times)


def detected(sources: Sources, fit: Fit, choices: list[rivals.Choice]) -> Iterator[xr.Dataset]:
    """Each rival's mean score over the modes, as novelty has it."""
    given = _for_detectors(sources, fit), fit.images.inputs, choices
    modes = [list(rivals.scores_of(fit.replicate.model, one.mode, *given)) for one in fit.modes]
    for (name, _), found in zip(choices, zip(*modes, strict=True), strict=True):
        scores, fitting, scoring = zip(*found, strict=True)
        cell = fit.images.by_condition({name: np.mean(scores, axis=0)})
        yield cell.assign_attrs(training_seconds=sum(fitting), evaluation_seconds=sum(scoring))


def _for_detectors(sources: Sources, fit: Fit) -> Any:
    return rows_of(fit.replicate.training(sources), slice(fit.replicate.budget.detector_images))


def cells_of(sources: Sources, fit: Fit) -> dict[str, xr.Dataset]:
    """The cells of ``FITS[fit.method]``. Their training times include the shared modes'."""
    replicate, method = fit.replicate, fit.method
    which = {"backbone": replicate.backbone, "seed": replicate.seed}
    if method == "ink":
        typical = np.median(replicate.training(sources).x.sum(axis=(1, 2, 3)))
        ink = abs(fit.images.inputs.sum(axis=(1, 2, 3)) - typical)
        return {"ink": fit.images.by_condition({"ink": ink}).assign_attrs(which, method="ink")}
    seconds = sum(trained.seconds for trained in fit.modes)
    if method == "rivals":
        found = detected(sources, fit, [(name, TUNED.get(name, {})) for name in RIVALS])
    else:
        begin, modes = time.process_time(), [trained.mode for trained in fit.modes]
        idata = draws_of(sources, replicate, method, modes, options_of(method, replicate.budget))
        seconds += time.process_time() - begin
        found = _scored_cells(sources, fit, idata)
    # The names come first, so that a score which no cell wants is never computed.
    return {
        name: cell.assign_attrs(
            which, method=name, training_seconds=seconds + cell.attrs.get("training_seconds", 0)
        )
        for name, cell in zip(FITS[method], found, strict=False)
    }


def _scored_cells(sources: Sources, fit: Fit, idata: InferenceData) -> Iterator[xr.Dataset]:
    model, images, budget = fit.replicate.model, fit.images, fit.replicate.budget
    if fit.method == "laplace":
        groups = groups_of(idata)
        counted = groups["posterior"]["chain_weight"].values > _NEGLIGIBLE_WEIGHT
        weighed = {name: group.isel(chain=counted) for name, group in groups.items()}
        few = groups["posterior"].isel(draw=slice(budget.draws // budget.modes))
        for chosen in (weighed, groups | {"posterior": few.drop_vars("chain_weight")}):
            yield next(scored(sources, fit, assemble(chosen)))
        return
    cells = scored(sources, fit, idata)
    yield (first := next(cells))
    yield next(cells)
    values, inputs = jax.device_put(fit.modes[0].mode), images.inputs
    padded = np.resize(inputs, (-(-len(inputs) // _BATCH_SIZE), _BATCH_SIZE, *inputs.shape[1:]))
    parts = [model._jit(_logits)(*values, batch) for batch in padded]
    logits = np.sort(np.concatenate(parts, dtype=float)[: len(inputs)])
    # The odds against the top class rank as 1 − max softmax does, and do not round to zero.
    odds = logsumexp(logits[:, :-1], axis=1) - logits[:, -1]
    for score in ({"max_softmax": odds}, {"energy": -logsumexp(logits, axis=1)}):
        yield images.by_condition(score).assign_attrs(first.attrs)


def _logits(model: NetModel, weights: Any, frozen: Any, x: jax.Array) -> jax.Array:
    return model._network(frozen | weights, x)
