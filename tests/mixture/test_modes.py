"""With no option, ``sample`` finds each mode, and plain means of its draws are right."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hosts import host_named
from posteriors import assert_agrees, normal
from scipy import special

from pp_bounded import diagnose, sample

pytestmark = pytest.mark.filterwarnings("error::pp_bounded.SamplingWarning")

JAX = host_named("numpyro")
QUIET = {"seed": 0, "progress_bar": False}
SHAPES = {
    "wide": lambda x: dist.Normal(0, 3).log_prob(x).sum(),
    "heavy": lambda x: dist.StudentT(4, 0, 0.5).log_prob(x).sum(),
    "skewed": lambda x: dist.Gumbel(0, 1).log_prob(x).sum(),
}


def test_both_roots_have_their_mass_and_are_listed(host):
    def model():
        x = normal(host, "x", 2.0, 5.0)
        host.ppl.sample("y", host.dist.Normal(x**2, 1.0), obs=host.array(64.0))

    idata = host.sample(model, **QUIET)
    grid = np.linspace(-10, 10, 20_001)
    mass = special.softmax(-((grid - 2) ** 2) / 50 - (grid**2 - 64) ** 2 / 2)
    assert float((idata.posterior["x"] > 0).mean()) == pytest.approx(mass[grid > 0].sum(), abs=0.01)
    summary = az.summary(idata, round_to=4)
    assert float(summary["mean"].iloc[0]) == pytest.approx(mass @ grid, abs=0.16)
    assert float(summary["r_hat"].iloc[0]) < 1.01
    diagnosis = diagnose(idata)
    assert diagnosis.healthy
    assert "Mode 0: weight 0.78" in str(diagnosis)
    assert "Mode 1: weight 0.21" in str(diagnosis)
    assert "may have been missed if under" in str(diagnosis)
    assert "relabellings" not in str(diagnosis)


@pytest.mark.parametrize(
    ("masses", "means", "sds"),
    [
        ([0.2, 0.8], [0, 30], [1, 1]),
        ([0.3, 0.7], [-3.5, 3.5], [1, 1]),
        ([0.7, 0.3], [-1.5, 1.5], [1, 0.5]),
        ([0.5, 0.5], [0, 2], [3, 0.05]),
    ],
    ids=["far", "near", "overlapping", "a spike on a slab"],
)
def test_two_humps_make_the_posterior(host, masses, means, sds):
    masses, means, sds = np.array([masses, means, sds], float)

    def model():
        humps = host.dist.Normal(host.array(means), host.array(sds))
        law = host.dist.MixtureSameFamily(host.dist.Categorical(host.array(masses)), humps)
        host.ppl.sample("x", law)

    rng = np.random.default_rng(0)
    hump = rng.choice(2, 100_000, p=masses)
    assert_agrees(
        host.sample(model, **QUIET).posterior["x"].values, rng.normal(means[hump], sds[hump])
    )


@pytest.mark.parametrize(
    ("shape", "size"), [("heavy", 1), ("wide", 10), ("wide", 50), ("heavy", 50), ("skewed", 50)]
)
def test_masses_are_within_two_hundredths_whatever_the_widths_and_tails(shape, size, optimised):
    def potential(x):
        narrow = dist.Normal(-40, 0.3).log_prob(x).sum()
        return -jnp.logaddexp(np.log(0.85) + SHAPES[shape](x), np.log(0.15) + narrow)

    starts = np.array([1.0, 2, -40.1, -40.2])[:, None] * np.ones(size)
    idata = sample(potential_fn=potential, init_params=starts, **QUIET)
    share = float((idata.posterior["Param:0"].values.mean(axis=-1) > -20).mean())
    assert abs(share - 0.85) < min(4.5 * float(idata.region["weight_error"][0]) + 1e-3, 0.02)


def test_a_sines_frequency_is_found_among_its_false_peaks(host):
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 30, 60)
    t, y = host.array(times), host.array(np.sin(7.3 * times) + 0.5 * rng.normal(size=60))

    def model():
        frequency = host.ppl.sample("frequency", host.dist.Uniform(0.0, 20.0))
        host.ppl.sample("y", host.dist.Normal(host.xp.sin(frequency * t), 0.5).to_event(1), obs=y)

    assert abs(host.sample(model, **QUIET).posterior["frequency"] - 7.3).max() < 0.05


def test_modes_that_are_relabellings_are_called_so():
    y = np.random.default_rng(0).normal(np.repeat([-3, 3], 30))

    def model():
        humps = dist.Normal(normal(JAX, "means", 0.0, 5.0, 2), 1.0)
        JAX.ppl.sample("y", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), humps), obs=y)

    idata = sample(model, **QUIET)
    assert diagnose(idata).healthy
    assert "relabellings" in str(diagnose(idata))
    one = idata.posterior["means"].where(idata.sample_stats["mode"] == 0).mean(["chain", "draw"])
    np.testing.assert_allclose(np.sort(one), [y[:30].mean(), y[30:].mean()], atol=0.05)


@pytest.mark.parametrize("prior", ["improper", "absurd"])
def test_a_prior_that_gives_no_useful_starts_is_survived(host, prior):
    y = host.array(np.random.default_rng(0).normal(5, 2, 400))

    def model():
        if prior == "improper":
            mean = host.ppl.sample(
                "mean", host.dist.ImproperUniform(host.dist.constraints.real, (), ())
            )
        else:
            mean = normal(host, "mean", 0.0, 1e15)
        precision = host.ppl.sample("precision", host.dist.Gamma(0.001, 0.001))
        host.ppl.sample(
            "y", host.dist.Normal(mean, precision**-0.5).expand([400]).to_event(1), obs=y
        )

    exact = float(y.mean()) + np.std(np.array(y), ddof=1) / 20 * np.random.default_rng(
        1
    ).standard_t(399, 10**5)
    assert_agrees(host.sample(model, **QUIET).posterior["mean"].values, exact)


@pytest.mark.parametrize("seed", range(3))
def test_descents_that_rounding_stops_in_a_neck_are_no_reason_to_search_on(seed):
    y = np.random.default_rng(1).normal(2, 1, 20)

    def model():
        mean, scale = normal(JAX, "mean", 0.0, 5.0), JAX.ppl.sample("scale", dist.HalfCauchy(1))
        JAX.ppl.sample("y", dist.Normal(normal(JAX, "effects", mean, scale, 20), 1), obs=y)

    region = sample(model, seed=seed, progress_bar=False).region
    assert region.sizes["chain"] == 4
    assert region.attrs["searches"] <= 128
