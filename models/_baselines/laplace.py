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
from pp_bounded._mixture.weights import log_evidence
from pp_bounded._workflow.bound import Bound
from pp_bounded.models._net.mode import NOISE_SITE, Mode
from pp_bounded.models._pipeline.training import as_mode

from .task import Task, mixture


def laplace(
    task: Task, *, curvature: Any = "auto", beta: float = 1.0, mode_weights: str = "evidence"
) -> InferenceData:
    """Draws lie at β times the distance of the approximation's own."""
    one_of("mode_weights", mode_weights, ("evidence", "equal"))
    model, beta = task.model, positive("beta", beta, "The approximation's own is 1.")
    key, data = jax.random.key(task.seed(0)), task.data.settled()
    first: Any = Bound.of(model, (data,), {"frozen": model.frozen}).host

    terms = first.binder.jit("terms", lambda density, position: density.terms(position))
    chains, evidences = [], []
    modes = tqdm(task.modes(), desc="Laplace", unit="mode", disable=not task.progress_bar)
    for number, mode in enumerate(modes):
        host = first.of(model, (data,), {"frozen": mode.frozen}, key, binder=first.binder)
        found, layout = host.laplace(curvature, mode.weights), host.density.layout
        center, scale = found.position, found.scale
        if found.singular:
            raise ValueError(
                f"The curvature at mode {number + 1} is singular or not finite, so it has no "
                'Laplace approximation. Try curvature="fisher", or train it again.'
            )
        chain, generator = [], task.generator(number)
        for _ in range(task.num_draws):
            offset = jnp.asarray(beta * generator.standard_normal(layout.size), layout.dtype)
            values = layout.split(center + scale.times(offset))
            chain.append(Mode(as_mode(model, values).weights, mode.frozen))
        chains.append(chain)
        if mode_weights == "evidence":
            potential = float(terms(host.density, center).sum())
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

    generators = [task.generator(number) for number in range(len(task.wanted.given))]
    pairs = zip(task.modes(), generators, strict=True)
    return mixture([[draw(*pair) for _ in range(task.num_draws)] for pair in pairs])
