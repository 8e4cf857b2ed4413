"""Models with known answers, and a Monte Carlo comparison, shared by the tests."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

INF = float("inf")
# No curvature to estimate and nothing to adapt: the least there is to compile.
PLAIN = {
    "curvature": 1.0,
    "inverse_mass_matrix": 1.0,
    "adapt_mass_matrix": False,
    "adapt_step_size": False,
}

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def standard_normal(x):
    return 0.5 * jnp.sum(x**2)


def normal_mean(y):
    """With n observations the posterior is N(Σy / (n + 0.01), 1 / (n + 0.01))."""
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(mean, 1), obs=y)


def eight_schools(centred=False):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        if centred:
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


def run(kernel, *args, warmup=300, draws=1000, chains=1, init_params=None, **options):
    options = {"chain_method": "vectorized", "progress_bar": False} | options
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, num_chains=chains, **options)
    mcmc.run(jax.random.key(0), *args, init_params=init_params)
    jax.block_until_ready(mcmc.last_state)
    jax.effects_barrier()
    return mcmc


def standard_error(values):
    """Of the mean of (chain, draw, ...) values, from their effective sample size."""
    values = np.asarray(values, float)
    count = values.shape[0] * values.shape[1]
    return values.std(axis=(0, 1)) / np.sqrt(np.minimum(effective_sample_size(values), count))


def assert_mean(values, expected, *, other_error=0.0, min_ess=100):
    """The mean is within 4.5 standard errors, and those are small enough to mean something."""
    values = np.asarray(values, float)
    error = standard_error(values)
    assert np.all(error < values.std(axis=(0, 1)) / np.sqrt(min_ess))
    score = (values.mean(axis=(0, 1)) - expected) / np.hypot(error, other_error)
    assert np.all(np.abs(score) < 4.5), (values.mean(axis=(0, 1)), expected, score)


def assert_normal(values, mean, sd, **options):
    assert_mean(values, mean, **options)
    assert_mean((np.asarray(values, float) - mean) ** 2, sd**2, **options)
