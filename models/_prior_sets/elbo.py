"""The mean-field objective, as a model and a guide for NumPyro's SVI.

The guide is one Gaussian over the flat unconstrained vector that the sampler also moves, so both
see the same density: the same transforms, Jacobians and mini-batches.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from pp_bounded._jax import sites
from pp_bounded._jax.convolution import loop_safe
from pp_bounded._jax.density import Density, Rows

from .overrides import base_of

KL_SCALES = ("batches", "rows")
_DRAWS_FOR_KL = 256


class MeanField(NamedTuple):
    """Independent Gaussians over the flat unconstrained vector."""

    mean: jax.Array
    log_sd: jax.Array


def _parameters(start: MeanField) -> MeanField:
    return MeanField(*(numpyro.param(name, value) for name, value in start._asdict().items()))


def guide(density: Density, indices: Any, *, start: MeanField, kl_scale: str) -> None:
    mean, log_sd = _parameters(start)
    numpyro.sample("position", dist.Normal(mean, jnp.exp(log_sd), validate_args=False).to_event(1))


def model(density: Density, indices: Any, *, start: MeanField, kl_scale: str) -> None:
    """With the guide, −ELBO is M times the poster's loss KL/M − log p(batch), or N times KL/N."""
    flat = dist.ImproperUniform(dist.constraints.real_vector, (), start.mean.shape)
    position, field = numpyro.sample("position", flat), _parameters(start)
    rows = None if indices is None else Rows(indices, jnp.ones(indices.shape))

    @loop_safe
    def log_density(position: jax.Array, field: MeanField) -> jax.Array:
        with handlers.block():
            trace = density.trace(position, rows)
        # KL/N in place of KL/M weighs the likelihood up by N/M, the observations in a batch.
        weight = 1 if kl_scale == "batches" else _num_observations(density, trace)
        return _log_prior(density, trace, field) + weight * _log_likelihood(density, trace)

    numpyro.factor("log density", log_density(position, field))


def surprises(density: Density, field: MeanField, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """KL(q ‖ prior), and for each site −E_q log prior in the model's own space.

    Both are exact for fixed normal priors, and means over draws for other sites.
    """
    guess = dist.Normal(field.mean, jnp.exp(field.log_sd), validate_args=False)

    def log_priors(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        trace = density.trace(guess.sample(key), None)
        return _log_prior(density, trace, field), _site_log_priors(density, trace, field)

    total, by_site = jax.lax.map(log_priors, jax.random.split(key, _DRAWS_FOR_KL))
    return -guess.entropy().sum() - total.mean(), -by_site.mean(0)


def _jacobian_site(name: str) -> str:
    return f"_{name}_log_det"


def _total(site: Mapping[str, Any], log_prob: Any = None) -> jax.Array:
    log_prob = sites.log_prob(site) if log_prob is None else log_prob
    return jnp.sum(log_prob * (1 if site["scale"] is None else site["scale"]))


def _site_log_priors(density: Density, trace: Mapping[str, Any], field: MeanField) -> jax.Array:
    """Unbiased estimates of E_q log prior, in which a normal site is integrated exactly."""
    means, log_sds = density.layout.split(field.mean), density.layout.split(field.log_sd)
    totals = []
    for name in means:
        site, expected = trace[name], None
        if type(base := base_of(site["fn"])) is dist.Normal:
            spread = jnp.exp(2 * log_sds[name]) / (2 * base.scale**2)
            expected = base.log_prob(means[name]) - spread
            expected = expected.sum(
                tuple(range(expected.ndim - site["fn"].event_dim, expected.ndim))
            )
        totals.append(_total(site, expected))
    return jnp.stack(totals)


def _log_prior(density: Density, trace: Mapping[str, Any], field: MeanField) -> jax.Array:
    """In the unconstrained space."""
    jacobians = [name for name in map(_jacobian_site, density.layout.names) if name in trace]
    return _site_log_priors(density, trace, field).sum() + sum(_total(trace[n]) for n in jacobians)


def _log_likelihood(density: Density, trace: Mapping[str, Any]) -> jax.Array:
    """Of the observed sites and factors; a subsampled plate scales its batch up to all the data."""
    prior = {*density.layout.names, *map(_jacobian_site, density.layout.names)}
    terms = (_total(s) for name, s in trace.items() if s["type"] == "sample" and name not in prior)
    return sum(terms, jnp.zeros(()))


def _num_observations(density: Density, trace: Mapping[str, Any]) -> Any:
    """Those that a mask hides have a log density of exactly zero."""
    assert density.structure is not None
    observed = [trace[name] for name in density.structure.observed]
    return sum(
        jnp.count_nonzero(sites.log_prob(site))
        if _is_masked(site)
        else jnp.size(sites.log_prob(site))
        for site in observed
    )


def _is_masked(site: Mapping[str, Any]) -> bool:
    return isinstance(base_of(site["fn"]), dist.MaskedDistribution)
