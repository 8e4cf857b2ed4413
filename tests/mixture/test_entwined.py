"""Modes that no plane parts keep their masses, which are known here by construction."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm

from pp_bounded import SamplingWarning, diagnose, sample
from pp_bounded._run import borders


def ring(x):
    radius = jnp.hypot(x[0], x[1])
    flat = norm.logpdf(x[2:], 0, 0.1).sum()
    return norm.logpdf(radius, 1.5, 0.1) - jnp.log(2 * np.pi * radius) + flat


def shell(x, mean, sd):
    radius, size = jnp.linalg.norm(x), len(x)
    area = 2 * np.pi ** (size / 2) / math.gamma(size / 2)
    return norm.logpdf(radius, mean, sd) - np.log(area) - (size - 1) * jnp.log(radius)


def banana(x):
    return norm.logpdf(x[0]) + norm.logpdf(x[1], 0.7 * x[0] ** 2, 0.1)


SHAPES = {
    "two rings": (4, ring, lambda x: ring(x[::-1])),
    "a ball in a banana": (2, banana, lambda x: norm.logpdf(x, np.array([0, 1.5]), 0.25).sum()),
    "a ball in a thin shell": (
        16,
        lambda x: norm.logpdf(x, 0, 0.35).sum(),
        lambda x: shell(x, 3, 0.05),
    ),
    "a ball round a pole": (12, lambda x: shell(x, 3, 0.1), lambda x: norm.logpdf(x, 0, 0.3).sum()),
    "a wide mode beyond a shell": (
        4,
        lambda x: norm.logpdf(x, np.array([120, 0, 0, 0]), 4).sum(),
        lambda x: shell(x, 6, 0.3),
    ),
    "a peak on a wide base": (
        20,
        lambda x: norm.logpdf(x, 0.05, 0.2).sum(),
        lambda x: norm.logpdf(x).sum(),
    ),
}


def parts(name, x):
    _, light, heavy = SHAPES[name]
    return jnp.stack([np.log(0.3) + light(x), np.log(0.7) + heavy(x)])


def model(name):
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (SHAPES[name][0],)))
    numpyro.factor("shape", jax.nn.logsumexp(parts(name, x)))


@pytest.mark.parametrize("name", SHAPES)
def test_each_has_its_mass(name, optimised, tmp_path):
    idata = sample(model, name, seed=0, progress_bar=False, checkpoint=tmp_path)
    draws = idata.posterior["x"].values
    share = jax.vmap(lambda x: jax.nn.softmax(parts(name, x))[0])(np.vstack(draws)).mean()
    assert abs(share - 0.3) < 4.5 * float(idata.region["weight_error"][0]) + 1e-3 < 0.06
    assert diagnose(idata).healthy
    again = sample(model, name, seed=0, progress_bar=False, checkpoint=tmp_path)
    np.testing.assert_array_equal(again.posterior["x"], draws)


def test_mass_that_stays_cut_off_is_reported(optimised, monkeypatch):
    monkeypatch.setattr(borders, "_REDRAWINGS", 0)
    with pytest.warns(SamplingWarning, match="mass was left out"):
        idata = sample(model, "a ball in a banana", seed=0, progress_bar=False)
    assert not diagnose(idata).healthy
