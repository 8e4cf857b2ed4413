"""Small runs for the tests of checkpoints and executors. Workers and child processes import it."""

from functools import cache

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr

from pp_bounded import BoundedMALA, sample_mixture
from pp_bounded._io.inference_data import groups_of
from pp_bounded.models import MLP, as_model, sample_net

X = np.random.default_rng(0).normal(size=(40, 2)).astype("f4")
Y = (X[:, 0] > 0).astype("i4")
OBSERVED = 4 + 0.3 * X[:14, 0]


def two_roots(y):
    x = numpyro.sample("x", dist.Normal(0, 3))
    sd = numpyro.sample("sd", dist.LogNormal(-1, 0.3))
    numpyro.sample("y", dist.Normal(x**2, sd), obs=y)


def mixture(model=two_roots, y=OBSERVED, beta=2.0, seed=0, **options):
    """Three centres, of which the last coincides with the first."""
    kernel = BoundedMALA(model, beta=beta, curvature={"x": 0.03, "sd": 0.2}, num_steps=1)
    centers = [{"x": x, "sd": 0.3} for x in (2.0, -2.0, 2.001)]
    sizes = {"modes": centers, "num_warmup": 4, "num_samples": 7, "thinning": 2}
    return sample_mixture(
        kernel, y, key=jax.random.key(seed), **sizes | options, progress_bar=False
    )


@cache
def net_model():
    return as_model(MLP([2, 3, 2], key=jax.random.key(0)), layers="output", batch_size=8)


def net(model, x=X, y=Y, **options):
    sizes = {"modes": 2, "epochs": 3, "cycles": 2, "cycle_epochs": 6, "chains_per_mode": 2}
    options = sizes | {"predict_at": X[:3], "held_out": (-X, 1 - Y)} | options
    return sample_net(model, x, y, key=jax.random.key(0), progress_bar=False, **options)


@cache
def plain_net():
    """In this process, without a checkpoint."""
    return net(net_model())


def assert_same(found, expected, **tolerance):
    """The same groups: to the last bit, unless a tolerance is given."""
    found, expected = groups_of(found), groups_of(expected)
    assert list(found) == list(expected)
    for name, group in expected.items():
        assert {k: v.dtype for k, v in found[name].items()} == {
            k: v.dtype for k, v in group.items()
        }
        assert list(found[name]) == list(group)
        if tolerance:
            xr.testing.assert_allclose(found[name], group, **tolerance)
        else:
            xr.testing.assert_identical(found[name], group)
