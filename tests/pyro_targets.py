"""Pyro models with known answers, shared by the tests. Importing it skips them without torch."""

import warnings

import pytest

torch = pytest.importorskip("torch", reason="needs the pyro extra")

import pyro  # noqa: E402
import pyro.distributions as dist  # noqa: E402
from pyro.infer import MCMC  # noqa: E402

from pp_bounded.pyro import BoundedMALA  # noqa: E402

__all__ = ["MCMC", "BoundedMALA", "dist", "pyro", "torch"]


def standard_normal(z):
    return 0.5 * (z["x"] ** 2).sum()


def normal_mean(y, batch_size=None):
    """With n observations the posterior is N(Σy / (n + 0.01), 1 / (n + 0.01))."""
    mean = pyro.sample("mean", dist.Normal(y.new_zeros(()), 10.0))
    with pyro.plate("row", len(y), subsample_size=batch_size, device=y.device) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])


def pair():
    pyro.sample("loc", dist.Normal(torch.tensor([10.0, -10.0]), 1.0).to_event(1))
    pyro.sample("scale", dist.LogNormal(0.0, 1.0))


def run(kernel, *args, warmup=100, draws=300, chains=1, **options):
    pyro.set_rng_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "num_chains=")
        mcmc = MCMC(kernel, draws, warmup, num_chains=chains, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def draws_of(mcmc, site):
    return mcmc.get_samples(group_by_chain=True)[site].numpy()


def statistics(mcmc):
    return mcmc.diagnostics()["sample stats"]["chain 0"]


def start(kernel, *args, initial_params=None):
    """Everything up to the first step."""
    kernel.initial_params = initial_params
    kernel.setup(0, *args)
    return kernel.initial_params
