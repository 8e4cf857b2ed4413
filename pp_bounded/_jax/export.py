"""NumPyro runs as ArviZ inference data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from pp_bounded import _report
from pp_bounded._inference_data import InferenceData, assemble
from pp_bounded._jax import simulation, sites
from pp_bounded._jax.binding import Binder
from pp_bounded._jax.density import Density
from pp_bounded._jax.driver import arguments_of
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.layout import Layout
from pp_bounded._jax.notices import pressure_by_site
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._labels import DRAWS, Labels
from pp_bounded._options import whole

Groups = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Request:
    """The arguments of :func:`to_inference_data` that choose groups and labels."""

    coords: Mapping[str, Any] | None = None
    dims: Mapping[str, Sequence[str]] | None = None
    constant_data: Mapping[str, Any] | None = None
    log_likelihood: bool = False
    log_prior: bool = False
    prior_predictive: bool | int = False
    posterior_predictive: bool = False
    key: jax.Array | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prior_predictive, bool):
            whole("prior_predictive (unless it is True or False)", self.prior_predictive)
        if (self.prior_predictive or self.posterior_predictive) and self.key is None:
            raise ValueError("Predictive draws are random. Pass key=jax.random.key(seed).")

    @classmethod
    def of(cls, keywords: Mapping[str, Any], key: jax.Array) -> "Request":
        """From the spare keywords of a function that also takes a model's arguments."""
        if unknown := sorted(set(keywords) - {field.name for field in fields(cls)}):
            raise TypeError(f"Unknown keywords {unknown}. Give the model's in model_kwargs.")
        return cls(**keywords, key=key)

    def labels(self, density: Density | None) -> Labels:
        structure = density.target.structure if density else None
        return Labels(self.coords or {}, self.dims or {}, structure.dims if structure else {})


def named_leaves(samples: Any) -> dict[str, Any]:
    """Any pytree of draws as name → array."""
    return dict(zip(Layout.of(samples).names, jax.tree.leaves(samples), strict=True))


def draw_groups(
    density: Density | None, samples: Mapping[str, Any], labels: Labels, request: Request
) -> Groups:
    """The groups that follow from a model and its draws, whichever sampler made them."""
    groups = {"posterior": labels.dataset(samples, DRAWS)}
    if request.constant_data:
        groups["constant_data"] = labels.dataset(request.constant_data, ())
    structure = density.target.structure if density else None
    of_draws = request.log_likelihood or request.log_prior or request.posterior_predictive
    if density is None or structure is None:
        if of_draws or request.prior_predictive:
            raise ValueError("Densities by site and predictives need a model, not a potential_fn.")
        return groups

    if structure.observed:
        observed = jax.jit(simulation.observations)(density)
        groups["observed_data"] = labels.dataset(observed, ())
    elif request.log_likelihood or request.posterior_predictive:
        raise ValueError("The model has no observed site, so it has no likelihood or predictive.")
    latent = {name: samples[name] for name in structure.latent if name in samples}
    if of_draws and len(latent) < len(structure.latent):
        raise ValueError("Densities and predictives need every latent site. Keep them all.")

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
        add("posterior_predictive", simulation.predictive, (latent, keys(0, shape)))
    if request.prior_predictive:
        shape = (1, 1000 if request.prior_predictive is True else request.prior_predictive)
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
    layout, structure = density.layout, density.target.structure
    tally, fit, center = jax.device_get((state.tally, state.fit, state.region.center))
    pressure = {} if tally.pressure is None else pressure_by_site(layout, tally.pressure)
    region = _report.region_group(
        kernel._options,
        tally,
        pressure,
        radius=state.region.radius,
        annulus=fit.annulus,
        search=fit.search,
        curvature=fit.curvature,
        stale=np.asarray(state.data_changed) & kernel._fits_region(kernel._center),
    )
    centers, sigma = layout.split(center), layout.split(fit.sigma)
    bent = (
        [name for name, site in structure.latent.items() if site.constrained] if structure else []
    )
    plain = labels.dataset({n: v for n, v in sigma.items() if n not in bent}, ("chain",))
    scale = plain.merge(labels.dataset({n: sigma[n] for n in bent}, ("chain",), space="free"))
    groups = {"region": region, "scale": scale}
    if bent:
        model = density.target.function
        free = {name: centers[name] for name in bent}
        groups["unconstrained_center"] = labels.dataset(free, ("chain",), space="free")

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
    if not isinstance(mcmc, MCMC):
        raise TypeError(f"Give a numpyro.infer.MCMC, not {type(mcmc).__name__}.")
    kernel, state, request = mcmc.sampler, mcmc.last_state, request or Request()
    bounded = isinstance(kernel, BoundedMALA)
    # After warmup() alone, MCMC holds draws of zeros.
    if state is None or (bounded and np.all(state.clock.done <= state.clock.num_warmup)):
        raise ValueError("The MCMC has no draws yet. Call run() first.")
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
        groups["sample_stats"] = _report.sample_stats(extra)
    if bounded and density is not None:
        groups |= region_groups(kernel, density, state, samples, labels)
    groups["posterior"].attrs["exact"] = int(not bounded or kernel._options.exact)
    labels.warn_of_unused()
    return groups


def to_inference_data(
    mcmc: MCMC,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    constant_data: Mapping[str, Any] | None = None,
    log_likelihood: bool = False,
    log_prior: bool = False,
    prior_predictive: bool | int = False,
    posterior_predictive: bool = False,
    key: jax.Array | None = None,
) -> InferenceData:
    """A finished run as inference data of the installed ArviZ generation.

    For ``BoundedMALA`` it adds each chain's centre, scales and radius, and the settings. It warns
    with ``WallWarning`` if a wall that the user did not set binds. Other kernels convert too.

    Args:
        mcmc: A ``numpyro.infer.MCMC`` that has run.
        coords: Dimension → labels.
        dims: Site → names of its dimensions. By default, those of its plates.
        constant_data: Name → array, for the inputs.
        log_likelihood: Add the pointwise log-likelihood, which ``loo`` and ``compare`` need.
        log_prior: Add each latent site's log prior density.
        prior_predictive: Add the prior and its predictive: 1,000 draws, or this many.
        posterior_predictive: Add new observations for each draw.
        key: The random key for the predictives.
    """
    request = Request(
        coords, dims, constant_data, log_likelihood, log_prior, prior_predictive,
        posterior_predictive, key,
    )  # fmt: skip
    groups = groups_of_run(mcmc, request)
    if "region" in groups:
        _report.warn_of_wall(groups["region"])
    return assemble(groups)
