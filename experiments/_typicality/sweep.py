"""Laplace draws and bounded chains around one mode of a classifier, at each distance β."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded import evaluation as ev
from pp_bounded._jax.start import Keys
from pp_bounded._progress import heartbeat
from pp_bounded._run.driver import run_chain
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Draws, Record
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import Mode, NetModel, predict
from pp_bounded.models._jax.pipeline import host_of
from pp_bounded.models._pipeline.placing import Placer

from .plan import LEAST_PROB, STEPS_PER_TRAJECTORY, Preset

_OPTIONS = Options(
    beta=1.0,
    region="ellipsoid",
    curvature="fisher",
    correction="none",
    num_steps=STEPS_PER_TRAJECTORY,
)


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
    """One curvature, one step and one compiled chain serve every β, which only moves the wall."""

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
        self._model, self._test, length = model, test, preset.num_samples
        self._schedule = Schedule(length, length, length // preset.num_draws)
        data = model._labelled(*train, "The training data")
        self._host = host_of(model, data, start_key)
        # The step is the longest at which the mini-batches' noise does little harm.
        placer = Placer(model, data, _OPTIONS, by_layers=False)
        with heartbeat("Finding the curvature", shown=True):
            self._placement = placer.place(mode, self._host)

    def at(self, beta: float) -> xr.DataTree:
        """The :func:`scores` of ``laplace`` and ``bounded``, with each draw's ``distance``."""
        layout, region, groups = self._host.density.layout, self._placement.region, {}
        noise = np.asarray(jax.random.normal(self._noise_key, (self._schedule.kept, layout.size)))
        offsets = {"laplace": beta * noise, "bounded": self._chain(beta, noise[0])}
        for method, rows in offsets.items():
            draws = [layout.unflatten(region.position(row)) for row in rows]
            distance = ("draw", np.sqrt(np.mean(rows**2, axis=1)))
            groups[method] = scores(self._model, draws, self._test).assign(distance=distance)
        return xr.DataTree.from_dict(groups)

    def _chain(self, beta: float, noise: np.ndarray) -> np.ndarray:
        """Whitened offsets from the mode.

        The chain starts at a Laplace draw. From the mode, a short one would score well merely by
        not having gone far.
        """
        schedule, annulus = self._schedule, self._placement.fit.annulus
        placement = self._placement._replace(
            region=self._placement.region._replace(radius=beta * annulus),
            offset=0.999 * min(beta, 1) * annulus * noise / np.linalg.norm(noise),
        )

        def keep(_: int, state: Any) -> Record:
            if state.diverging:
                raise FloatingPointError(f"The chain at β = {beta:g} blew up. Try another seed.")
            return {"draws": {"offset": state.point.offset}}

        draws = Draws((1, schedule.kept), None)
        with (
            tqdm(total=schedule.length, desc=f"β = {beta:g}") as bar,
            self._host.chain(Sampler.of(_OPTIONS), placement, schedule, 0, 1) as chain,
        ):
            # The random numbers that MCMC would draw from this key.
            state = replace(chain.state, rng_key=Keys.of(self._host.key).chain)
            run_chain(chain._replace(state=state), schedule, draws, 0, keep, bar)
        return draws.read(slice(0, schedule.kept))["draws"]["offset"][0]
