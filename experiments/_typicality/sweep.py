"""Laplace draws and bounded chains around one mode of a classifier, at each distance β."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded import BoundedMALA
from pp_bounded import evaluation as ev
from pp_bounded._jax.driver import Run
from pp_bounded._progress import heartbeat
from pp_bounded._sampler.transition import settle
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import Mode, NetModel
from pp_bounded.models._jax.prediction import predict_draw
from pp_bounded.models._pipeline.recipe_rules import RecipeRules
from pp_bounded.models._pipeline.recipes import PRESETS

from .plan import LEAST_PROB, STEPS_PER_TRAJECTORY, Preset

_SAMPLER = {
    "beta": 1.0,
    "region": "ellipsoid",
    "curvature": "fisher",
    "correction": "none",
    "num_steps": STEPS_PER_TRAJECTORY,
}


def scores(model: NetModel, draws: list[dict[str, Any]], test: LabeledImages) -> xr.Dataset:
    """``accuracy`` and ``nll`` of the draws' mean prediction, and of each ``draw`` alone."""
    probs = np.stack([predict_draw(model, draw, model.frozen, test.x)["probs"] for draw in draws])
    probs = np.maximum(probs, LEAST_PROB)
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
    """One curvature and one compiled chain serve every β, which only changes the first state."""

    def __init__(
        self,
        model: NetModel,
        mode: Mode,
        train: LabeledImages,
        test: LabeledImages,
        preset: Preset,
        key: jax.Array,
    ) -> None:
        start_key, self._noise_key = jax.random.split(key)
        self._model, self._test, self._num_draws = model, test, preset.num_draws
        length, data = preset.num_samples, tuple(map(jnp.asarray, train))
        self._run = Run(2 * length, length // preset.num_draws)
        # The default recipe's rule gives the step.
        rules = RecipeRules.of(
            model, replace(PRESETS["default"], sampler=_SAMPLER), {}, len(train.y)
        )
        kernel = rules.kernel(BoundedMALA)
        with heartbeat("Finding the curvature", shown=True):
            state = kernel._start(start_key, length, None, data, {}, mode.weights, self._run).state
        self._density = kernel._density(state, data, {})
        self._state = rules.prepare(jnp, kernel._options, self._density.layout.slices, state)
        self._step, self._settle = jax.jit(kernel._step), jax.jit(settle, static_argnums=0)

    def at(self, beta: float) -> xr.DataTree:
        """The :func:`scores` of ``laplace`` and ``bounded``, with each draw's ``distance``."""
        shape = (self._num_draws, self._density.layout.size)
        noise = np.asarray(jax.random.normal(self._noise_key, shape))
        offsets = {"laplace": beta * noise, "bounded": self._chain(beta, noise[0])}
        region, groups = self._state.region, {}
        for method, rows in offsets.items():
            draws = [self._density.layout.unflatten(region.position(row)) for row in rows]
            distance = ("draw", np.sqrt(np.mean(rows**2, axis=1)))
            groups[method] = scores(self._model, draws, self._test).assign(distance=distance)
        return xr.DataTree.from_dict(groups)

    def _chain(self, beta: float, noise: np.ndarray) -> np.ndarray:
        """Whitened offsets from the mode.

        The chain starts at a Laplace draw. From the mode, a short one would score well merely by
        not having gone far.
        """
        state = self._state
        region = state.region._replace(radius=beta * state.fit.annulus)
        length = 0.999 * min(beta, 1) * state.fit.annulus
        offset = length * noise / np.linalg.norm(noise)
        point = self._settle(state.rules, self._density, region, offset, self._noise_key)
        state, offsets = replace(state, region=region, point=point), []
        for remaining in tqdm(range(self._run.length)[::-1], desc=f"β = {beta:g}"):
            state = self._step(self._density, state)
            if state.diverging:
                raise FloatingPointError(f"The chain at β = {beta:g} blew up. Try another seed.")
            if remaining < self._run.length / 2 and remaining % self._run.thinning == 0:
                offsets.append(np.asarray(state.point.offset))
        return np.stack(offsets)
