"""The sampler's options under a recipe, and the region and step that it gives each mode."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pp_bounded._arguments import positive
from pp_bounded._host import Host
from pp_bounded._placement.placement import Placement, around, given
from pp_bounded._placement.region import Region, longest_step
from pp_bounded._sampler.options import InexactWarning, Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._net.model import BaseModel

from .layer_region import layer_region, prior_sds
from .recipes import LAYERS_FROM, Recipe, beta_for, noise_limited_step

_METRIC = {"inverse_mass_matrix", "dense_mass", "adapt_mass_matrix"}


@dataclass(frozen=True)
class Placer:
    """Where ``options`` have no β or no step, the recipe's rules find each mode its own."""

    model: BaseModel[Any]
    data: Data
    options: Options
    by_layers: bool

    @classmethod
    def of(
        cls, model: BaseModel[Any], data: Data, recipe: Recipe, settings: Mapping[str, Any]
    ) -> "Placer":
        """``settings`` are the user's arguments for ``BoundedMALA``."""
        if refused := sorted({"center", "init_strategy", "model", "potential_fn"} & set(settings)):
            raise TypeError(f"sample_net sets {refused} itself. Give trained weights as modes.")
        chosen, one_batch = dict(recipe.sampler), data.size <= (model.batch_size or data.size)
        by_layers = _is_by_layers(
            model, settings, preferred=recipe.prefers_layers and not one_batch
        )
        if "radius" in settings:
            del chosen["beta"]
        if settings.get("radius") == math.inf:
            chosen.pop("boundary", None)
        if one_batch:
            # The exact test then costs nothing more.
            chosen["correction"] = "full"
        chosen |= settings
        if by_layers:
            del chosen["curvature"]
            chosen |= {"region": "ellipsoid", "adapt_mass_matrix": False}
            if "radius" not in settings:
                beta = settings.get("beta")
                chosen["beta"] = None if beta is None else positive("beta", beta, "Try 0.02.")
        placer = cls(model, data, options := Options(**chosen), by_layers)
        if placer.sets_step and (chosen["num_steps"] == "auto" or "inverse_mass_matrix" in chosen):
            raise ValueError('With num_steps="auto" or an inverse_mass_matrix, give a step_size.')
        with warnings.catch_warnings():
            # The recipe's own choice, which the result records, is no news to warn about.
            if options.correction == "none" and not {"correction", "boundary"} & set(settings):
                warnings.simplefilter("ignore", InexactWarning)
            options.warn(stacklevel=5)
        return placer

    @property
    def sampler(self) -> Sampler:
        return Sampler.of(self.options)

    @property
    def exact(self) -> bool:
        return self.options.exact

    @property
    def temperature(self) -> float:
        return self.options.temperature

    @property
    def sets_beta(self) -> bool:
        return self.options.beta is None and self.options.radius is None

    @property
    def sets_step(self) -> bool:
        return self.options.approximate and self.options.step_size is None

    def describe(self) -> dict[str, Any]:
        return self.options.describe() | ({"curvature": "layers"} if self.by_layers else {})

    def identity(self) -> dict[str, Any]:
        """For a checkpoint. A number that a rule decides is left out, and the rule is named."""
        options, walled_by_beta = dict(vars(self.options)), self.options.radius is None
        rules = {
            "beta_rule": self.sets_beta or (self.by_layers and walled_by_beta),
            "step_rule": self.sets_step,
            "by_layers": self.by_layers,
            "layers_beta": self.options.beta if self.by_layers and walled_by_beta else None,
        }
        decided = {
            "beta": rules["beta_rule"] or not walled_by_beta,
            "step_size": self.sets_step,
            "curvature": self.by_layers,
        }
        return rules | {name: value for name, value in options.items() if not decided.get(name)}

    def place(self, mode: Mode, host: Host) -> Placement:
        """``host`` has the mode's frozen arrays."""
        with np.errstate(all="ignore"):
            return self._by_layers(mode, host) if self.by_layers else self._by_curvature(mode, host)

    def _by_curvature(self, mode: Mode, host: Host) -> Placement:
        options, density = self.options, host.density
        xp, peak = density.backend.xp, host.locate(self.options, mode.weights)
        center, sigma = map(self.model._library.numpy, (peak.position, peak.scale.sd(xp)))
        if self.sets_beta:
            # Curvature that is not finite leaves a fault in the placement, which names the site.
            lengths = np.nan_to_num([np.linalg.norm(center), np.linalg.norm(sigma)], nan=1.0)
            options = replace(options, beta=beta_for(*lengths.tolist()))
        placement = around(options, density, peak)
        if not self.sets_step:
            return placement
        kept = (
            (sigma[density.slices[name]] / sd) ** 2 / options.temperature
            for name, (_, sd) in self.model._moments.items()
        )
        informed = sum(float(np.clip(1 - share, 0, 1).sum()) for share in kept)
        region = placement.region
        longest = longest_step(xp, region, placement.metric or region.shape)
        return placement._replace(step_size=xp.clip(longest, max=self._quiet_step(informed)))

    def _by_layers(self, mode: Mode, host: Host) -> Placement:
        model, options, xp = self.model, self.options, host.density.backend.xp
        center = host.density.layout.flatten(mode.weights)
        annulus, one = center.shape[0] ** 0.5, xp.ones_like(center[0])
        beta = options.beta if options.radius is None else options.radius / annulus
        scale: Any
        scale, beta = layer_region(
            model, mode, self.data, host.generator(), beta, options.temperature
        )
        region = Region(center, scale, beta * annulus * one)
        step = None if options.step_size is None else options.step_size * one
        if self.sets_step:
            # The wall bounds the loss, so the only limit is that noise must not outweigh the heat.
            quarter = longest_step(xp, region, scale) / (options.fixed_steps or 1)
            step = xp.clip(quarter, max=self._quiet_step(0))
        # The shape leaves the prior out. By its own sds, distinct modes would seem to coincide.
        prior = model._cast(prior_sds(model) * options.temperature**0.5, center)
        return given(xp, region, scale, step_size=step, sigma=xp.minimum(scale.sd(xp), prior))

    def _quiet_step(self, informed: float) -> float:
        rows = self.data.size
        batch_size = min(self.model.batch_size or rows, rows)
        return noise_limited_step(informed, rows, batch_size, self.options.fixed_steps or 1)


def _is_by_layers(model: BaseModel[Any], settings: Mapping[str, Any], *, preferred: bool) -> bool:
    """Whether ``curvature="layers"`` is asked for, or is the recipe's choice for this net."""
    asked, classifies = settings.get("curvature"), model._likelihood.classifies
    if isinstance(asked, str) and asked == "layers":
        if not classifies:
            raise ValueError(
                'curvature="layers" is for the categorical and Bernoulli likelihoods. Use "fisher".'
            )
        if _METRIC & set(settings) or settings.get("region", "ellipsoid") != "ellipsoid":
            raise ValueError(
                f'curvature="layers" sets region and metric. Drop region and {sorted(_METRIC)}.'
            )
        return True
    own_region = {"curvature", "region", "radius", *_METRIC} & set(settings)
    fixed_wall = not isinstance(settings.get("beta"), str)
    return (
        preferred
        and classifies
        and model._num_weights > LAYERS_FROM
        and fixed_wall
        and not own_region
    )
