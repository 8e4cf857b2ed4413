"""A recipe's kernel, and the settings that it takes from each mode's curvature."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.layout import Layout
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._options import InexactWarning
from pp_bounded._warmup import first_pace

from ._model import NetModel
from ._recipes import Recipe, beta_for, noise_limited_step


@dataclass(frozen=True)
class NetSampler:
    """One kernel serves every mode, so β and the step go into each mode's first state."""

    model: NetModel
    rows: int
    kernel: BoundedMALA
    sets_beta: bool
    sets_step: bool

    @classmethod
    def of(
        cls, model: NetModel, recipe: Recipe, settings: Mapping[str, Any], rows: int
    ) -> "NetSampler":
        if refused := sorted({"center", "init_strategy", "model", "potential_fn"} & set(settings)):
            raise TypeError(f"sample_net sets {refused} itself. Give trained weights as modes.")
        chosen = dict(recipe.sampler)
        if "radius" in settings:
            del chosen["beta"]
        if rows <= (model.batch_size or rows):
            # One batch is all the data, so the exact test costs nothing more.
            chosen["correction"] = "full"
        chosen |= settings
        sets_beta = chosen.get("beta", 1) is None
        sets_step = chosen["correction"] in ("none", "batch") and "step_size" not in chosen
        if sets_step and (chosen["num_steps"] == "auto" or "inverse_mass_matrix" in chosen):
            raise ValueError('With num_steps="auto" or an inverse_mass_matrix, give a step_size.')
        chosen |= ({"beta": 1.0} if sets_beta else {}) | ({"step_size": 1.0} if sets_step else {})
        with warnings.catch_warnings():
            if chosen["correction"] == "none" and not {"correction", "boundary"} & set(settings):
                # The recipe's own choice, which the result records, is no news to warn about.
                warnings.simplefilter("ignore", InexactWarning)
            return cls(model, rows, BoundedMALA(model, **chosen), sets_beta, sets_step)

    def prepare(self, state: BoundedMALAState) -> BoundedMALAState:
        """Put the rules' values in place of the stand-ins, in a state that is at its centre."""
        options, sigma = self.kernel._options, np.asarray(state.fit.sigma)
        if self.sets_beta:
            beta = beta_for(
                float(jnp.linalg.norm(state.region.center)), float(np.linalg.norm(sigma))
            )
            region = state.region._replace(radius=beta * state.fit.annulus)
            point = state.point._replace(slack=region.radius**2)
            pace = first_pace(jnp, options, region, state.metric)
            # Copies, because the chain gives its state's buffers away and may do so only once.
            state = replace(state, region=region, point=point, pace=jax.tree.map(jnp.copy, pace))
        if self.sets_step:
            by_site = Layout.of(state.z).split(sigma)
            informed = sum(
                np.clip(1 - (by_site[name] / sd) ** 2 / options.temperature, 0, 1).sum(dtype=float)
                for name, (_, sd) in self.model._moments.items()
            )
            batch_size = min(self.model.batch_size or self.rows, self.rows)
            step = noise_limited_step(informed, self.rows, batch_size, options.fixed_steps or 1)
            step_size = jnp.minimum(state.pace.longest_step, step)
            state = replace(state, pace=state.pace._replace(step_size=step_size))
        return state
