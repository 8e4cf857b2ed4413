"""Models whose derivatives are limited, which NUTS samples all the same."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hosts import draws_of, host_named
from numpyro.contrib.control_flow import scan
from targets import assert_normal, run

from pp_bounded import BoundedMALA, to_inference_data

SD = np.array([0.01, 30.0], "f4")


@jax.custom_vjp
def outside(x):
    return jax.pure_callback(lambda x: np.asarray(x) / SD, x, x)


outside.defvjp(lambda x: (outside(x), None), lambda _, g: (outside(g),))


def test_a_callback_with_one_derivative_gets_its_curvature_from_differences():
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        numpyro.factor("f", -jnp.sum(outside(x) ** 2) / 2)

    idata = to_inference_data(run(BoundedMALA(model), warmup=100, draws=300))
    np.testing.assert_allclose(idata.scale["x"][0], SD, rtol=0.01)
    assert_normal(idata.posterior["x"].values, 0, SD)


def test_so_does_torchs_cdist():
    h = host_named("pyro")

    def model():
        x = h.ppl.sample("x", h.dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
        h.ppl.factor("f", -1.5 * h.xp.cdist(x, h.xp.ones(1, 2)).sum() ** 2)

    mcmc = h.run(h.BoundedMALA(model), warmup=100, draws=300)
    np.testing.assert_allclose(to_inference_data(mcmc).scale["x"], 0.5, rtol=0.01)
    assert_normal(draws_of(mcmc)["x"][:, :, 0], 0.75, 0.5)


def looping():
    x = numpyro.sample("x", dist.Normal())
    _, tripled = jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x), (0, 0.0))
    numpyro.sample("y", dist.Normal(tripled, 1), obs=2.0)


def test_a_while_loop_needs_forward_mode_and_is_right_with_it():
    with pytest.raises(ValueError, match="forward_mode_differentiation=True"):
        run(BoundedMALA(looping))
    mcmc = run(BoundedMALA(looping, forward_mode_differentiation=True))
    assert_normal(mcmc.get_samples(group_by_chain=True)["x"], 0.6, 0.1**0.5)


def test_a_subsampled_plate_inside_scan_is_refused():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())

        def period(_, row):
            with numpyro.plate("row", 50, subsample_size=5) as some:
                numpyro.sample("y", dist.Normal(mean), obs=row[some])
            return None, None

        scan(period, None, y)

    with pytest.raises(ValueError, match="scan"):
        run(BoundedMALA(model), jnp.zeros((3, 50)))
