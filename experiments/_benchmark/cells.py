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
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import NetModel, fit_posterior, predict

from .modes import Run, Trained
from .plan import TUNED, options_of

FITS = {
    "map": ("map", "max_softmax", "energy"),
    "ensemble": ("ensemble",),
    "bounded_mala": ("bounded_mala",),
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

_BATCH_SIZE = 32
_NEGLIGIBLE_WEIGHT = 1e-6


class Digits(NamedTuple):
    """What is scored: bytes laid out (condition, input, row, column), and more clean digits.

    ``y`` labels the first condition's digits, which are the clean ones, and then ``others``.
    """

    images: xr.DataArray
    others: np.ndarray
    y: np.ndarray

    @property
    def inputs(self) -> np.ndarray:
        clean, *strange = self.images.values
        return np.concatenate([clean, self.others, *strange])[..., None] / np.float32(255)

    def by_condition(self, scores: dict[str, Any]) -> xr.Dataset:
        """Scores of ``inputs``, without those of ``others``."""
        conditions, count = self.images.shape[:2]
        values = np.delete(np.stack(list(scores.values())), slice(count, len(self.y)), axis=1)
        values = values.reshape(len(scores), conditions, count).astype(np.float32)
        coords = {"score": list(scores), **self.images["condition"].coords}
        return xr.Dataset({"values": (("score", "condition", "input"), values)}, coords)


class Fit(NamedTuple):
    """One job. It needs nothing else but the training digits."""

    run: Run
    method: str
    modes: Sequence[Trained]
    digits: Digits


def method_key(seed: int) -> jax.Array:
    """The same for every method, so that the paper's chain and its controls see the same noise."""
    return jax.random.fold_in(jax.random.key(seed), 2**31)


def scored(model: NetModel, idata: InferenceData, digits: Digits) -> xr.Dataset:
    """Every score that the draws allow, with the fit to the clean digits and the time taken."""
    begin = time.process_time()
    idata = predict(model, idata, digits.inputs, batch_size=_BATCH_SIZE, progress_bar=False)
    probs = idata["predictions"]["probs"]
    entropy = ev.entropy(probs)
    scores = {"entropy": entropy["total"]}
    if probs.sizes["chain"] * probs.sizes["draw"] > 1:
        scores |= {"fragility": ev.fragility(probs), "mutual_information": entropy["epistemic"]}
    seconds = time.process_time() - begin
    fit = ev.classification_metrics(probs.isel(input=slice(len(digits.y))), digits.y)
    return digits.by_condition(scores).assign_attrs(
        accuracy=fit.accuracy, nll=fit.nll, ece=fit.ece, evaluation_seconds=seconds
    )


def cells_of(training: LabeledImages, fit: Fit) -> dict[str, xr.Dataset]:
    """The cells of ``FITS[fit.method]``. Their training times include the shared modes'."""
    run, method = fit.run, fit.method
    x, y = run.rows(training)
    if method == "ink":
        typical = np.median(x.sum(axis=(1, 2, 3)))
        ink = fit.digits.inputs.sum(axis=(1, 2, 3))
        cells = {"ink": fit.digits.by_condition({"ink": abs(ink - typical)})}
    else:
        options = options_of(method, run.budget) | TUNED.get(method, {})
        if method == "dropout":
            options["optimizer"] = run.optimizer
        begin = time.process_time()
        idata = fit_posterior(
            run.model, x, y, method=method, key=method_key(run.seed), progress_bar=False,
            modes=[trained.mode for trained in fit.modes] or 1, **options,
        )  # fmt: skip
        seconds = time.process_time() - begin + sum(trained.seconds for trained in fit.modes)
        pairs = zip(FITS[method], _scored_cells(fit, idata), strict=True)
        cells = {name: cell.assign_attrs(training_seconds=seconds) for name, cell in pairs}
    which = {"backbone": run.backbone, "seed": run.seed}
    return {name: cell.assign_attrs(method=name, **which) for name, cell in cells.items()}


def _scored_cells(fit: Fit, idata: InferenceData) -> Iterator[xr.Dataset]:
    model, digits, budget = fit.run.model, fit.digits, fit.run.budget
    if fit.method == "laplace":
        groups, counted = (
            groups_of(idata),
            idata["posterior"]["chain_weight"].values > _NEGLIGIBLE_WEIGHT,
        )
        yield scored(model, assemble({n: g.isel(chain=counted) for n, g in groups.items()}), digits)
        few = groups["posterior"].isel(draw=slice(budget.draws // budget.modes))
        yield scored(model, assemble(groups | {"posterior": few.drop_vars("chain_weight")}), digits)
        return
    cell = scored(model, idata, digits)
    yield cell
    if fit.method == "map":
        values, inputs = jax.device_put(fit.modes[0].mode), digits.inputs
        padded = np.resize(inputs, (-(-len(inputs) // _BATCH_SIZE), _BATCH_SIZE, *inputs.shape[1:]))
        parts = [model._jit(_logits)(*values, batch) for batch in padded]
        logits = np.sort(np.concatenate(parts, dtype=float)[: len(inputs)])
        # The odds against the top class rank as 1 − max softmax does, and do not round to zero.
        odds = logsumexp(logits[:, :-1], axis=1) - logits[:, -1]
        for score in ({"max_softmax": odds}, {"energy": -logsumexp(logits, axis=1)}):
            yield digits.by_condition(score).assign_attrs(cell.attrs)


def _logits(model: NetModel, weights: Any, frozen: Any, x: jax.Array) -> jax.Array:
    return model._network(frozen | weights, x)
