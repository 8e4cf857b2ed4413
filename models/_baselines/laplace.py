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
from pp_bounded._jax.host import Density, Host
from pp_bounded._mixture.weights import log_evidence
from pp_bounded._placement.faults import Curvature
from pp_bounded._sampler.options import Options
from pp_bounded.models._net.mode import NOISE_SITE, Mode
from pp_bounded.models._pipeline.training import as_mode

from .task import Task, mixture


def laplace(
    task: Task, *, curvature: Any = "auto", beta: float = 1.0, mode_weights: str = "evidence"
) -> InferenceData:
    """Draws lie at β times the distance of the approximation's own."""
    one_of("mode_weights", mode_weights, ("evidence", "equal"))
    model, beta = task.model, positive("beta", beta, "The approximation's own is 1.")
    options, key = Options(beta=beta, curvature=curvature), jax.random.key(task.seed(0))
    data, binder = task.data.settled(), None

    chains, evidences = [], []
    modes = tqdm(task.modes(), desc="Laplace", unit="mode", disable=not task.progress_bar)
    for number, mode in enumerate(modes):
        host = Host.of(model, (data,), {"frozen": mode.frozen}, key, binder=binder)
        binder, layout = host.binder, host.density.layout
        center, scale, _, status, *_ = host.locate(options, mode.weights)
        if status == Curvature.SINGULAR:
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
            potential = float(binder.jit("terms", Density.terms)(host.density, center).sum())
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
