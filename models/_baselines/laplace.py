"""Mixtures of Laplace approximations (Eschenhagen et al., 2021), on the sampler's curvature."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import softmax
from tqdm.auto import tqdm

from pp_bounded._arguments import one_of, positive
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._mixture.weights import log_evidence
from pp_bounded.models._jax.pipeline import host_of
from pp_bounded.models._jax.training import constrained
from pp_bounded.models._net.mode import NOISE_SITE, Mode
from pp_bounded.models._pipeline.placing import Placer
from pp_bounded.models._pipeline.recipes import PRESETS

from .task import Task, mixture


def laplace(
    task: Task, *, curvature: Any = "auto", beta: float | None = 1.0, mode_weights: str = "evidence"
) -> InferenceData:
    """Draws lie at β times the distance of the approximation's own; None is sample_net's rule."""
    one_of("mode_weights", mode_weights, ("evidence", "equal"))
    model, settings = task.model, {"curvature": curvature}
    if beta is not None:
        settings["beta"] = positive("beta", beta, "The approximation's own is 1.")
    placer = Placer.of(model, task.data, PRESETS["steady"], settings)
    shared = host_of(model, task.data, task.method_key(0))
    layout = shared.density.layout

    chains, evidences = [], []
    modes = tqdm(task.modes(), desc="Laplace", unit="mode", disable=not task.progress_bar)
    for number, mode in enumerate(modes):
        host = shared.for_mode(number, frozen=mode.frozen)
        region, scale, fit, *_ = placement = placer.place(mode, host)
        if placement.faults and placement.faults.singular:
            raise ValueError(
                f"The curvature at mode {number + 1} is singular or not finite, so it has no "
                'Laplace approximation. Try curvature="fisher", or train it again.'
            )
        chain, generator, share = [], task.generator(number), float(region.radius / fit.annulus)
        for _ in range(task.num_draws):
            offset = jnp.asarray(share * generator.standard_normal(layout.size), layout.dtype)
            values = mode.frozen | layout.split(region.center + scale.times(offset))
            chain.append(Mode(constrained(model, values).weights, mode.frozen))
        chains.append(chain)
        if mode_weights == "evidence":
            potential = host.energies(np.asarray(region.center)[None])[0][0]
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
