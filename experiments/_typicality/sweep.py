"""Laplace draws and bounded chains around one mode of a classifier, at each distance β."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC

from pp_bounded import BoundedMALA, InexactWarning, to_inference_data
from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import Labels
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import CNN, GaussianPrior, Mode, as_model, predict, train

PRIOR_SD, STEPS_PER_TRAJECTORY = 0.2, 20
# Keeps the NLL finite where a bad draw's probabilities underflow.
LEAST_PROB = 1e-30
# What the noise of batches may add to the mean loss of a row, in nats.
_EXCESS_LOSS = 0.0025
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Chains:
    """A chain warms up for ``length`` trajectories, and then samples for as many."""

    num_test: int
    epochs: int
    betas: tuple[float, ...]
    length: int
    num_draws: int


def arrays_of(group: Any) -> dict[str, np.ndarray]:
    return {str(name): array.values for name, array in group.data_vars.items()}


class Sweep:
    """One curvature and one step serve every β, which only moves the wall."""

    def __init__(
        self, sizes: Chains, train: LabeledImages, test: LabeledImages, mode_key: Any, key: Any
    ) -> None:
        self._sizes, self._train, self._test = sizes, train, test._rows(slice(sizes.num_test))
        self._mode_key, (self._key, self._noise_key) = mode_key, jax.random.split(key)
        prior = GaussianPrior(PRIOR_SD)
        self._model = as_model(CNN(key=mode_key), prior=prior, batch_size=_BATCH_SIZE)

    def find_mode(self, _: None) -> xr.DataTree:
        """Its ``weights``, their Laplace ``sds``, and its ``scores``."""
        options = {"key": self._mode_key, "epochs": self._sizes.epochs}
        weights = train(self._model, *self._train, **options).weights
        fitted = self._run(1, 1, None, center=weights, beta=1.0, curvature="fisher", step_size=1e-9)
        groups = {
            "weights": Labels().dataset(weights, ()),
            "sds": xr.Dataset(to_inference_data(fitted)["scale"].data_vars).isel(chain=0),
            "scores/map": self._scores([weights]).assign(beta=0.0, distance=0.0),
        }
        return xr.DataTree.from_dict(groups)

    def at(self, job: tuple[xr.DataTree, float]) -> xr.DataTree:
        """The scores of ``laplace`` and ``bounded`` draws, with each one's ``distance``."""
        (mode, beta), length, groups = job, self._sizes.length, {}
        weights, scales = arrays_of(mode["weights"]), arrays_of(mode["sds"])
        (center, unflatten), sds = ravel_pytree(weights), ravel_pytree(scales)[0]
        noise = jax.random.normal(self._noise_key, (self._sizes.num_draws, len(center)))
        # The chain starts at a Laplace draw. From the mode, a short one would score well merely by
        # not having gone far.
        start = center + 0.999 * min(beta, 1) * sds * noise[0] / np.sqrt(np.mean(noise[0] ** 2))
        chain = self._run(
            length, length // len(noise), unflatten(start), center=weights, beta=beta,
            curvature=scales, step_size=self._quiet_step(np.asarray(sds)),
        )  # fmt: skip
        if to_inference_data(chain)["sample_stats"]["diverging"].any():
            raise FloatingPointError(f"The chain at β = {beta:g} blew up. Try another seed.")
        bounded = jax.vmap(lambda draw: ravel_pytree(draw)[0])(chain.get_samples())
        for method, rows in {"laplace": center + beta * sds * noise, "bounded": bounded}.items():
            distance = ("draw", np.sqrt(np.mean(np.square((rows - center) / sds), axis=1)))
            found = self._scores([unflatten(row) for row in rows])
            groups[method] = found.assign(beta=beta, distance=distance)
        return xr.DataTree.from_dict(groups)

    def _scores(self, draws: list[dict[str, Any]]) -> xr.Dataset:
        """``accuracy`` and ``nll`` of the draws' mean prediction, and of each ``draw`` alone."""
        modes, (x, y) = [Mode(draw, self._model.frozen) for draw in draws], self._test
        found = predict(self._model, modes, x, progress_bar=False)
        probs = np.maximum(found["predictions"]["probs"].values[:, 0], LEAST_PROB)
        together = ev.classification_metrics(probs[None], y)
        alone = [ev.classification_metrics(one[None, None], y) for one in probs]
        scores = {name: getattr(together, name) for name in ("accuracy", "nll")}
        each = {f"draw_{name}": ("draw", [getattr(one, name) for one in alone]) for name in scores}
        return xr.Dataset(scores | each)

    def _quiet_step(self, sds: np.ndarray) -> float:
        """The longest step, in Laplace sds, at which the noise of batches does little harm.

        With k weights that the data inform, N rows, batches of B and L steps of ε to a trajectory,
        that noise adds an energy of ε²LkN / 4B. It may be neither more than the thermal energy,
        k/2, nor more than ``_EXCESS_LOSS`` a row.
        """
        informed, rows = np.clip(1 - (sds / PRIOR_SD) ** 2, 0, 1).sum(), len(self._train.y)
        budget = min(2 / rows, 4 * _EXCESS_LOSS / max(informed, 1))
        return math.sqrt(min(_BATCH_SIZE, rows) * budget / STEPS_PER_TRAJECTORY)

    def _run(self, length: int, thinning: int, start: Any, **settings: Any) -> MCMC:
        # A test on all the rows would cost more than the trajectory, and the report says so.
        with warnings.catch_warnings(action="ignore", category=InexactWarning):
            kernel = BoundedMALA(
                self._model, region="ellipsoid", correction="none", num_steps=STEPS_PER_TRAJECTORY,
                adapt_step_size=False, adapt_mass_matrix=False, **settings,
            )  # fmt: skip
            mcmc = MCMC(kernel, num_warmup=length, num_samples=length, thinning=thinning)
            mcmc.run(self._key, *self._train, init_params=start)
        return mcmc
