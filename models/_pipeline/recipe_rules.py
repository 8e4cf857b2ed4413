"""A recipe's settings for a kernel, and those that it takes from each mode's curvature."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pp_bounded._sampler.options import InexactWarning, Options
from pp_bounded._sampler.scale import Namespace, norm
from pp_bounded._sampler.state import ChainState
from pp_bounded._sampler.warmup import first_pace

from .recipes import Recipe, beta_for, noise_limited_step

Kernel = TypeVar("Kernel")
State = TypeVar("State", bound=ChainState)


@dataclass(frozen=True)
class RecipeRules:
    """One kernel serves every mode, so β and the step go into each mode's first state.

    ``model`` is either back end's net model.
    """

    model: Any
    rows: int
    settings: Mapping[str, Any]
    sets_beta: bool
    sets_step: bool
    quiet: bool

    @classmethod
    def of(
        cls, model: Any, recipe: Recipe, settings: Mapping[str, Any], rows: int
    ) -> "RecipeRules":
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
        # The recipe's own choice, which the result records, is no news to warn about.
        quiet = chosen["correction"] == "none" and not {"correction", "boundary"} & set(settings)
        return cls(model, rows, chosen, sets_beta, sets_step, quiet)

    def kernel(self, kind: Callable[..., Kernel]) -> Kernel:
        with warnings.catch_warnings():
            if self.quiet:
                warnings.simplefilter("ignore", InexactWarning)
            return kind(self.model, **self.settings)

    def prepare(
        self, xp: Namespace, options: Options, slices: Mapping[str, slice], state: State
    ) -> State:
        """Put the rules' values in place of the stand-ins, in a state that is at its centre."""
        sigma = state.fit.sigma
        if self.sets_beta:
            beta = beta_for(float(norm(xp, state.region.center)), float(norm(xp, sigma)))
            region = state.region._replace(radius=beta * state.fit.annulus)
            point = state.point._replace(slack=region.radius**2)
            pace = first_pace(xp, options, region, state.metric)
            state = replace(state, region=region, point=point, pace=pace)
        if self.sets_step:
            kept = ((sigma[slices[n]] / sd) ** 2 for n, (_, sd) in self.model._moments.items())
            informed = sum(float(xp.sum(xp.clip(1 - k / options.temperature, 0, 1))) for k in kept)
            batch_size = min(self.model.batch_size or self.rows, self.rows)
            step = noise_limited_step(informed, self.rows, batch_size, options.fixed_steps or 1)
            step_size = xp.clip(state.pace.longest_step, max=step)
            state = replace(state, pace=state.pace._replace(step_size=step_size))
        return state
