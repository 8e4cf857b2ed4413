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


def kl_from_prior(density: Density, field: MeanField, key: jax.Array) -> jax.Array:
    """KL(q ‖ prior): exact for fixed normal priors, and a mean over draws for other sites."""
    guess = dist.Normal(field.mean, jnp.exp(field.log_sd), validate_args=False)

    def log_prior(key: jax.Array) -> jax.Array:
        return _log_prior(density, density.trace(guess.sample(key), None), field)

    expected = jax.lax.map(log_prior, jax.random.split(key, _DRAWS_FOR_KL)).mean()
    return -guess.entropy().sum() - expected


def _jacobian_site(name: str) -> str:
    return f"_{name}_log_det"


def _total(site: Mapping[str, Any], log_prob: Any = None) -> jax.Array:
    log_prob = sites.log_prob(site) if log_prob is None else log_prob
    return jnp.sum(log_prob * (1 if site["scale"] is None else site["scale"]))


def _log_prior(density: Density, trace: Mapping[str, Any], field: MeanField) -> jax.Array:
    """An unbiased estimate of E_q log prior, in which a normal site is integrated exactly."""
    means, log_sds = density.layout.split(field.mean), density.layout.split(field.log_sd)
    total = jnp.zeros(())
    for name in means:
        site = trace[name]
        base = site["fn"]
        while isinstance(base, dist.Independent | dist.ExpandedDistribution):
            base = base.base_dist
        if type(base) is dist.Normal:
            spread = jnp.exp(2 * log_sds[name]) / (2 * base.scale**2)
            expected = base.log_prob(means[name]) - spread
            event = range(expected.ndim - site["fn"].event_dim, expected.ndim)
            total += _total(site, expected.sum(tuple(event)))
        else:
            total += _total(site)
        if _jacobian_site(name) in trace:
            total += _total(trace[_jacobian_site(name)])
    return total


def _log_likelihood(density: Density, trace: Mapping[str, Any]) -> jax.Array:
    """Of the observed sites and factors; a subsampled plate scales its batch up to all the data."""
    prior = {*density.layout.names, *map(_jacobian_site, density.layout.names)}
    terms = (_total(s) for name, s in trace.items() if s["type"] == "sample" and name not in prior)
    return sum(terms, jnp.zeros(()))


def _num_observations(density: Density, trace: Mapping[str, Any]) -> int:
    assert density.structure is not None
    return sum(jnp.size(sites.log_prob(trace[name])) for name in density.structure.observed)
