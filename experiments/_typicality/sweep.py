"""Laplace draws and bounded chains around one mode of a classifier, at each distance β."""

import math
import warnings
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC

from pp_bounded import BoundedMALA, InexactWarning, to_inference_data
from pp_bounded import evaluation as ev
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import Mode, NetModel, predict

from .plan import LEAST_PROB, PRIOR_SD, STEPS_PER_TRAJECTORY, Preset

# What the noise of batches may add to the mean loss of a row, in nats.
_EXCESS_LOSS = 0.0025


def scores(model: NetModel, draws: list[dict[str, Any]], test: LabeledImages) -> xr.Dataset:
    """``accuracy`` and ``nll`` of the draws' mean prediction, and of each ``draw`` alone."""
    found = predict(model, [Mode(draw, model.frozen) for draw in draws], test.x, progress_bar=False)
    probs = np.maximum(found["predictions"]["probs"].values[:, 0], LEAST_PROB)
    together = ev.classification_metrics(probs[None], test.y)
    alone = [ev.classification_metrics(one[None, None], test.y) for one in probs]
    return xr.Dataset(
        {
            "accuracy": together.accuracy,
            "nll": together.nll,
            "draw_accuracy": ("draw", [one.accuracy for one in alone]),
            "draw_nll": ("draw", [one.nll for one in alone]),
        }
    )


class Sweep:
    """One curvature and one step serve every β, which only moves the wall."""

    def __init__(
        self,
        model: NetModel,
        mode: Mode,
        train: LabeledImages,
        test: LabeledImages,
        preset: Preset,
        key: jax.Array,
    ) -> None:
        self._key, self._noise_key = jax.random.split(key)
        self._model, self._center, self._preset = model, mode.weights, preset
        self._train, self._test = train, test
        fitted = self._run(1, 1, None, beta=1.0, curvature="fisher", step_size=1e-9)
        self._sds = {n: sd.values[0] for n, sd in to_inference_data(fitted)["scale"].items()}

    def at(self, beta: float) -> xr.DataTree:
        """The :func:`scores` of ``laplace`` and ``bounded``, with each draw's ``distance``."""
        center, unflatten = ravel_pytree(self._center)
        sds, groups = ravel_pytree(self._sds)[0], {}
        noise = jax.random.normal(self._noise_key, (self._preset.num_draws, len(center)))
        # The chain starts at a Laplace draw. From the mode, a short one would score well merely by
        # not having gone far.
        start = center + 0.999 * min(beta, 1) * sds * noise[0] / np.sqrt(np.mean(noise[0] ** 2))
        length = self._preset.num_samples
        chain = self._run(
            length, length // len(noise), unflatten(start), beta=beta, curvature=self._sds,
            step_size=self._quiet_step(np.asarray(sds)),
        )  # fmt: skip
        if to_inference_data(chain)["sample_stats"]["diverging"].any():
            raise FloatingPointError(f"The chain at β = {beta:g} blew up. Try another seed.")
        bounded = jax.vmap(lambda draw: ravel_pytree(draw)[0])(chain.get_samples())
        for method, rows in {"laplace": center + beta * sds * noise, "bounded": bounded}.items():
            distance = ("draw", np.sqrt(np.mean(np.square((rows - center) / sds), axis=1)))
            found = scores(self._model, [unflatten(row) for row in rows], self._test)
            groups[method] = found.assign(distance=distance)
        return xr.DataTree.from_dict(groups)

    def _quiet_step(self, sds: np.ndarray) -> float:
        """The longest step, in Laplace sds, at which the noise of batches does little harm.

        With k weights that the data inform, N rows, batches of B and L steps of ε to a trajectory,
        that noise adds an energy of ε²LkN / 4B. It may be neither more than the thermal energy,
        k/2, nor more than ``_EXCESS_LOSS`` a row.
        """
        informed, rows = np.clip(1 - (sds / PRIOR_SD) ** 2, 0, 1).sum(), len(self._train.y)
        budget = min(2 / rows, 4 * _EXCESS_LOSS / max(informed, 1))
        return math.sqrt(min(self._model.batch_size or rows, rows) * budget / STEPS_PER_TRAJECTORY)

    def _run(self, length: int, thinning: int, start: Any, **settings: Any) -> MCMC:
        # A test on all the rows would cost more than the trajectory, and the report says so.
        with warnings.catch_warnings(action="ignore", category=InexactWarning):
            kernel = BoundedMALA(
                self._model, center=self._center, region="ellipsoid", correction="none",
                num_steps=STEPS_PER_TRAJECTORY, adapt_step_size=False, adapt_mass_matrix=False,
                **settings,
            )  # fmt: skip
            mcmc = MCMC(kernel, num_warmup=length, num_samples=length, thinning=thinning)
            mcmc.run(self._key, *self._train, init_params=start)
        return mcmc
