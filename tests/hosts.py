"""NumPyro and Pyro behind one set of names, so that one model and one test serve both."""

import warnings
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import pp_bounded


def _numpyro():
    import jax
    import numpyro

    def run(kernel, *args, warmup=500, draws=1000, chains=1, start=None):
        options = {"num_warmup": warmup, "num_samples": draws, "num_chains": chains}
        mcmc = numpyro.infer.MCMC(kernel, **options, chain_method="vectorized", progress_bar=False)
        mcmc.run(jax.random.key(0), *args, init_params=start)
        return mcmc

    return SimpleNamespace(
        name="numpyro",
        ppl=numpyro,
        dist=numpyro.distributions,
        handlers=numpyro.handlers,
        reparam=numpyro.infer.reparam,
        xp=jax.numpy,
        array=jax.numpy.asarray,
        mask=lambda mask: numpyro.handlers.mask(mask=mask),
        BoundedMALA=pp_bounded.BoundedMALA,
        sample_mixture=pp_bounded.sample_mixture,
        sample=pp_bounded.sample,
        seed={"key": jax.random.key(0)},
        run=run,
    )


def _pyro():
    pytest.importorskip("pyro.infer", reason="needs the pyro extra")
    import pyro
    import pyro.infer.reparam
    import torch

    from pp_bounded.pyro import BoundedMALA, sample, sample_mixture

    def array(values):
        values = np.asarray(values)
        return torch.tensor(values.astype("f4") if values.dtype.kind == "f" else values)

    def run(kernel, *args, warmup=500, draws=1000, chains=1, start=None):
        pyro.set_rng_seed(0)
        with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
            warnings.filterwarnings("ignore", "num_chains=")
            patch.setattr("torch.multiprocessing.cpu_count", lambda: 1)
            mcmc = pyro.infer.MCMC(kernel, draws, warmup, start, chains, disable_progbar=True)
        mcmc.run(*args)
        return mcmc

    return SimpleNamespace(
        name="pyro",
        ppl=pyro,
        dist=pyro.distributions,
        handlers=pyro.poutine,
        reparam=pyro.infer.reparam,
        xp=torch,
        array=array,
        mask=lambda mask: pyro.poutine.mask(mask=mask),
        BoundedMALA=BoundedMALA,
        sample_mixture=sample_mixture,
        sample=sample,
        seed={"seed": 0},
        run=run,
    )


@cache
def host_named(name):
    return {"numpyro": _numpyro, "pyro": _pyro}[name]()


def draws_of(mcmc):
    return {k: np.asarray(v, float) for k, v in mcmc.get_samples(group_by_chain=True).items()}
