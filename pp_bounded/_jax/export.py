"""NumPyro runs as ArviZ inference data."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from pp_bounded._io import export, report
from pp_bounded._io.labels import DRAWS, Labels

from . import simulation, sites
from .binding import Binder
from .density import Density
from .driver import arguments_of
from .kernel import BoundedMALA
from .layout import Layout
from .state import BoundedMALAState

Groups = dict[str, xr.Dataset]


class Request(export.Request):
    def labels(self, density: Density | None) -> Labels:
        structure = density.structure if density else None
        return Labels(self.coords or {}, self.dims or {}, structure.dims if structure else {})


def named_leaves(samples: Any) -> dict[str, Any]:
    """Any pytree of draws as name → array."""
    return dict(zip(Layout.of(samples).names, jax.tree.leaves(samples), strict=True))


def draw_groups(
    density: Density | None,
    samples: Mapping[str, Any],
    labels: Labels,
    request: Request,
    window: slice | None = None,
    num_draws: int = 0,
) -> Groups:
    """The groups that follow from a model and its draws, whichever sampler made them.

    The draws may be a ``window`` of chains that have ``num_draws``. The prior comes with the first.
    """
    groups = {"posterior": labels.dataset(samples, DRAWS)}
    if request.constant_data:
        groups["constant_data"] = labels.dataset(request.constant_data, ())
    structure = density.structure if density else None
    request.check(structure, samples)
    if density is None or structure is None:
        return groups

    if structure.observed:
        observed = jax.jit(simulation.observations)(density)
        groups["observed_data"] = labels.dataset(observed, ())
    latent = {name: samples[name] for name in structure.latent if name in samples}

    def add(name: str, function: simulation.PerDraw, draws: Any, space: str = "model") -> Any:
        shape = jax.tree.leaves(draws)[0].shape[:2]
        values = simulation.over_draws(function, density, draws, shape, name)
        groups[name] = labels.dataset(values, DRAWS, space=space)
        return values

    def keys(stream: int, shape: tuple[int, ...]) -> jax.Array:
        assert request.key is not None
        typed = jax.random.wrap_key_data(jax.random.key_data(request.key))
        return jax.random.split(jax.random.fold_in(typed, stream), shape)

    if request.log_likelihood:
        add("log_likelihood", simulation.log_likelihood, latent, "density")
    if request.log_prior:
        add("log_prior", simulation.log_prior, latent, "density")
    if request.posterior_predictive:
        shape = jax.tree.leaves(latent)[0].shape[:2]
        own = keys(0, (shape[0], num_draws))[:, window] if window else keys(0, shape)
        add("posterior_predictive", simulation.predictive, (latent, own))
    if request.prior_predictive and not (window and window.start):
        shape = (1, request.prior_draws)
        prior = add("prior", simulation.prior, keys(1, shape))
        if structure.observed:
            add("prior_predictive", simulation.predictive, (prior, keys(2, shape)))
    return groups


def region_groups(
    kernel: BoundedMALA,
    density: Density,
    state: BoundedMALAState,
    samples: Mapping[str, Any],
    labels: Labels,
) -> Groups:
    """The groups that describe the regions of a ``state`` with a leading chain axis."""
    layout, structure = density.layout, density.structure
    summary = report.Summary(state.tally, state.fit, state.region.center, state.region.radius)
    summary = jax.device_get(summary)
    stale = np.asarray(state.data_changed) & kernel._fits_region(kernel._center)
    bent = (
        [name for name, site in structure.latent.items() if site.constrained] if structure else []
    )
    groups = report.region_groups(kernel._options, summary, stale, layout, bent, labels)
    centers = layout.split(summary.center)
    if bent:
        model = density.target.function

        def own_space(density: Density, values: sites.Values) -> sites.Values:
            constrained = sites.constrain(model, density.arguments, values)
            return {name: constrained[name] for name in values}

        def free_space(density: Density, values: sites.Values) -> sites.Values:
            unconstrained = sites.unconstrain(model, density.arguments, values)
            return {name: unconstrained[name] for name in bent}

        centers = jax.jit(jax.vmap(own_space, in_axes=(None, 0)))(density, centers)
        if all(name in samples for name in centers):
            draws = {name: samples[name] for name in centers}
            shape, name = draws[bent[0]].shape[:2], "unconstrained_posterior"
            values = simulation.over_draws(free_space, density, draws, shape, name)
            groups[name] = labels.dataset(values, DRAWS, space="free")
    return groups | {"center": labels.dataset(centers, ("chain",))}


def groups_of_run(mcmc: MCMC, request: Request | None = None) -> Groups:
    kernel, state, request = mcmc.sampler, mcmc.last_state, request or Request()
    bounded = isinstance(kernel, BoundedMALA)
    # After warmup() alone, MCMC holds draws of zeros.
    if state is None or (bounded and np.all(state.clock.done <= state.clock.num_warmup)):
        raise ValueError(export.NO_DRAWS)
    args, kwargs = arguments_of(mcmc)
    density = None
    if bounded:
        state = state if mcmc.num_chains > 1 else jax.tree.map(lambda leaf: leaf[None], state)
        density = kernel._density(state, args, kwargs)
    elif getattr(kernel, "model", None) is not None:
        density = Binder().model(kernel.model, args, kwargs, 1.0)

    samples = named_leaves(jax.device_get(mcmc.get_samples(group_by_chain=True)))
    labels = request.labels(density)
    groups = draw_groups(density, samples, labels, request)
    if extra := mcmc.get_extra_fields(group_by_chain=True):
        groups["sample_stats"] = report.sample_stats(extra)
    if bounded and density is not None:
        groups |= region_groups(kernel, density, state, samples, labels)
    groups["posterior"].attrs["exact"] = int(not bounded or kernel._options.exact)
    labels.warn_of_unused()
    return groups
