"""By default a mixture's weights are the modes' masses, and no point counts twice."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from posteriors import assert_agrees
from scipy import stats

from pp_bounded import BoundedMALA, diagnose, resample, sample_mixture

SHAPES = {
    "wide": lambda x: dist.Normal(0, 3).log_prob(x).sum(),
    "heavy": lambda x: dist.StudentT(4, 0, 0.5).log_prob(x).sum(),
    "skewed": lambda x: dist.Gumbel(0, 1).log_prob(x).sum(),
}


@pytest.mark.parametrize(
    ("shape", "size"), [("heavy", 1), ("wide", 10), ("heavy", 50), ("skewed", 50)]
)
def test_masses_are_within_two_hundredths_whatever_the_widths_and_tails(shape, size):
    def potential(x):
        narrow = dist.Normal(-40, 0.3).log_prob(x).sum()
        return -jnp.logaddexp(np.log(0.85) + SHAPES[shape](x), np.log(0.15) + narrow)

    starts = np.array([1.0, -40.1])[:, None] * np.ones(size)
    idata = sample_mixture(
        BoundedMALA(potential_fn=potential), key=jax.random.key(0), modes=2, init_params=starts,
        progress_bar=False,
    )  # fmt: skip
    np.testing.assert_allclose(idata.posterior["chain_weight"], [0.85, 0.15], atol=0.02)
    error = idata.region["weight_error"].values
    assert abs(idata.posterior["chain_weight"][0] - 0.85) < 4.5 * error[0] + 1e-4 < 0.04
    assert "the modes' masses" in str(diagnose(idata))


def test_overlapping_modes_make_the_posterior(host):
    masses, means, sds = np.array([[0.7, 0.3], [-1.5, 1.5], [1.0, 0.5]])

    def model():
        humps = host.dist.Normal(host.array(means), host.array(sds))
        law = host.dist.MixtureSameFamily(host.dist.Categorical(host.array(masses)), humps)
        host.ppl.sample("x", law)

    idata = host.sample_mixture(
        host.BoundedMALA(model), **host.seed, modes=3, init_params={"x": host.array([-2.0, 2, -1])},
        num_warmup=200, progress_bar=False,
    )  # fmt: skip
    left, right = idata.posterior["x"].values
    assert left.max() < right.min()
    below = masses @ stats.norm(means, sds).cdf(right.min())
    assert idata.posterior["chain_weight"][0] == pytest.approx(below, abs=0.02)
    rng = np.random.default_rng(0)
    hump = rng.choice(2, 100_000, p=masses)
    x = rng.permuted(resample(idata, seed=0).posterior["x"].values, axis=1)
    assert_agrees(x, rng.normal(means[hump], sds[hump]))
