"""A recipe's kernel for NumPyro."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._arguments import positive
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.layout import Layout
from pp_bounded._jax.start import Start
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._mixture.plan import Seed
from pp_bounded._sampler.warmup import first_pace
from pp_bounded.models._pipeline.recipe_rules import RecipeRules
from pp_bounded.models._pipeline.recipes import LAYERS_FROM, Recipe, noise_limited_step

from .layer_scale import layer_region, prior_sds
from .model import Mode, NetModel

_INPUTS = ("curvature", "inverse_mass_matrix")
_METRIC = {"inverse_mass_matrix", "dense_mass", "adapt_mass_matrix"}
_CLASSIFIERS = ("categorical", "bernoulli")


@dataclass(frozen=True)
class NetSampler:
    """The kernel that serves every mode, and the rules that fit it to each.

    ``beta`` is the user's, under ``curvature="layers"``. The kernel then has only a stand-in, so
    that one compiled program serves every β.
    """

    kernel: BoundedMALA
    rules: RecipeRules
    by_layers: bool
    beta: float | None

    @classmethod
    def of(
        cls, model: NetModel, recipe: Recipe, settings: Mapping[str, Any], rows: int
    ) -> "NetSampler":
        by_layers, beta = _is_by_layers(model, recipe, settings, rows), None
        if by_layers:
            # Stand-ins that cost nothing, until there is a mode.
            stand_ins = {"curvature": 1.0, "region": "ellipsoid", "adapt_mass_matrix": False}
            settings = {**settings, **stand_ins}
            if "radius" not in settings:
                beta, settings["beta"] = settings.get("beta"), None
                beta = None if beta is None else positive("beta", beta, "Try 0.02.")
        rules = RecipeRules.of(model, recipe, settings, rows)
        kernel = rules.kernel(BoundedMALA)
        # Compiled code lasts as long as the model. Scales and metrics are inputs of that code.
        inputs = {k for k in _INPUTS if not isinstance(rules.settings.get(k), str | None)}
        constants = [(k, "input" if k in inputs else v) for k, v in sorted(rules.settings.items())]
        compiled: dict[Any, Any] = model._compiled
        kernel._binder = compiled.setdefault(repr(constants), kernel._binder)
        return cls(kernel, rules, by_layers, beta)

    @property
    def sets_beta(self) -> bool:
        return self.rules.sets_beta

    @property
    def attrs(self) -> dict[str, str]:
        """The settings for which the kernel has only a stand-in."""
        return {"curvature": "layers"} if self.by_layers else {}

    def fitted(self, x: jax.Array, start: Start, seed: Seed) -> Start:
        """A mode's start, with the rules' values in place of the stand-ins."""
        state = start.state
        if self.by_layers:
            state = self._shaped(state, Mode(seed.center, seed.kwargs["frozen"]), x)
            start = start._replace(laplace=state.region.shape)
        else:
            state = self.rules.prepare(jnp, self.kernel._options, Layout.of(state.z).slices, state)
        # Copies, because the chain gives its state's buffers away and may do so only once.
        return start._replace(state=replace(state, pace=jax.tree.map(jnp.copy, state.pace)))

    def _shaped(self, state: BoundedMALAState, mode: Mode, x: jax.Array) -> BoundedMALAState:
        """The state, which is at its centre, with the layers' ellipsoid as region and metric."""
        model, options, annulus = self.rules.model, self.kernel._options, state.fit.annulus
        beta = self.beta if self.sets_beta else float(state.region.radius / annulus)
        key = jax.random.fold_in(state.rng_key, 1)
        scale: Any
        scale, beta = layer_region(model, mode, x, key, beta, options.temperature)
        radius = beta * annulus
        region = state.region._replace(shape=scale, radius=radius)
        pace = first_pace(jnp, options, region, scale)
        if self.rules.sets_step:
            # The wall bounds the loss, so the only limit is that noise must not outweigh the heat.
            steps = options.fixed_steps or 1
            limit = noise_limited_step(0, len(x), min(model.batch_size, len(x)), steps)
            pace = pace._replace(step_size=jnp.minimum(pace.longest_step / steps, limit))
        # The shape leaves the prior out. By its own sds, distinct modes would seem to coincide.
        sigma = jnp.minimum(scale.sd(jnp), prior_sds(model) * options.temperature**0.5)
        return replace(
            state,
            region=region,
            metric=jax.tree.map(jnp.copy, scale),
            fit=state.fit._replace(sigma=sigma),
            point=state.point._replace(slack=radius**2),
            pace=pace,
        )


def _is_by_layers(model: NetModel, recipe: Recipe, settings: Mapping[str, Any], rows: int) -> bool:
    """Whether ``curvature="layers"`` is asked for, or is the recipe's choice for this net."""
    asked = settings.get("curvature")
    if isinstance(asked, str) and asked == "layers":
        if model.likelihood not in _CLASSIFIERS:
            raise ValueError(
                'curvature="layers" is for the categorical and Bernoulli likelihoods. Use "fisher".'
            )
        if _METRIC & set(settings) or settings.get("region", "ellipsoid") != "ellipsoid":
            raise ValueError(
                f'curvature="layers" sets region and metric. Drop region and {sorted(_METRIC)}.'
            )
        return True
    return (
        recipe.prefers_layers
        and model.likelihood in _CLASSIFIERS
        and sum(value.size for value in model.weights.values()) > LAYERS_FROM
        and rows > (model.batch_size or rows)
        and not {"curvature", "region", "radius", *_METRIC} & set(settings)
    )
