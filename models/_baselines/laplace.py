"""Mixtures of Laplace approximations (Eschenhagen et al., 2021), on the sampler's curvature."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax
from tqdm.auto import tqdm

from pp_bounded._arguments import one_of, positive
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._jax.density import Density
from pp_bounded._jax.driver import Run
from pp_bounded._jax.layout import Layout
from pp_bounded._mixture.plan import Seed
from pp_bounded._mixture.weights import log_evidence
from pp_bounded.models._jax.kernel import NetSampler
from pp_bounded.models._jax.layer_scale import layer_region
from pp_bounded.models._jax.model import NOISE_SITE, Mode
from pp_bounded.models._jax.training import constrained
from pp_bounded.models._pipeline.recipes import PRESETS

from .task import Task, mixture


def laplace(
    task: Task, *, curvature: Any = "auto", beta: float | None = 1.0, mode_weights: str = "evidence"
) -> InferenceData:
    """Draws lie at β times the distance of the approximation's own; None is sample_net's rule."""
    one_of("mode_weights", mode_weights, ("evidence", "equal"))
    model, data = task.model, (task.x, task.y)
    if beta is not None:
        beta = positive("beta", beta, "The approximation's own is 1.")
    # β stays out of the kernel, so that one compiled program serves every value.
    sampler = NetSampler.of(model, PRESETS["default"], {"curvature": curvature}, len(task.x))
    kernel, layout = sampler.kernel, Layout.of(model.weights)

    def approximation(mode: Mode, key: jax.Array) -> tuple[jax.Array, Any, float]:
        """The centre in the unconstrained space, the scale, and β."""
        if sampler.by_layers:
            return layout.flatten(mode.weights), *layer_region(model, mode, task.x, key, beta)
        own = {"frozen": mode.frozen}
        start = kernel._start(key, 0, None, data, own, mode.weights, Run())
        state, scale = sampler.fitted(task.x, start, Seed(mode.weights, None, own))
        return state.region.center, scale, beta or float(state.region.radius / state.fit.annulus)

    chains, evidences = [], []
    modes = tqdm(task.modes(), desc="Laplace", unit="mode", disable=not task.progress_bar)
    for number, mode in enumerate(modes):
        center, scale, share = approximation(mode, task.method_key(number))
        chain, generator = [], task.generator(number)
        for _ in range(task.num_draws):
            offset = jnp.asarray(share * generator.standard_normal(layout.size), layout.dtype)
            values = mode.frozen | layout.split(center + scale.times(offset))
            chain.append(Mode(constrained(model, values).weights, mode.frozen))
        chains.append(chain)
        if mode_weights == "evidence":
            density = kernel._bind(data, {"frozen": mode.frozen})
            terms = kernel._binder.jit("terms", Density.terms)(density, center)
            potential = np.asarray(terms, float).sum()
            evidences.append(log_evidence(scale.factor, scale.dense, True, math.inf, potential))
    if not evidences:
        return mixture(chains)
    return mixture(chains, softmax(evidences), log_evidence=evidences)


def fixed_noise(task: Task, *, sd: float = 0.01) -> InferenceData:
    """The lbMALA paper's stand-in: the same noise on every weight, and the modes count alike."""
    sd = positive("sd", sd, "The paper's is 0.01.")

    def draw(mode: Mode, generator: np.random.Generator) -> Mode:
        moved = {
            name: value + sd * generator.standard_normal(value.shape).astype(value.dtype)
            for name, value in mode.weights.items()
            if not (name == NOISE_SITE and task.model._learns_noise)
        }
        return Mode(mode.weights | moved, mode.frozen)

    generators = [task.generator(number) for number in range(len(task.given))]
    pairs = zip(task.modes(), generators, strict=True)
    return mixture([[draw(*pair) for _ in range(task.num_draws)] for pair in pairs])
