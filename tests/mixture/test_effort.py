"""Mass that is easy to miss is found, and modes that hardly count take little time."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from posteriors import assert_agrees, from_grid
from scipy import special, stats
from targets import assert_mean

from pp_bounded import SamplingWarning, diagnose, sample
from pp_bounded._mixture import mass
from pp_bounded._run import places

pytestmark = pytest.mark.filterwarnings("error::pp_bounded.SamplingWarning")

QUIET = {"seed": 0, "progress_bar": False}


def humps(masses, means, sds):
    def model():
        parts = dist.Normal(jnp.array(means), jnp.array(sds)).to_event(1)
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.array(masses)), parts))

    return model


def test_data_far_out_in_a_heavy_tailed_prior_have_their_own_mode(host):
    """One draw of the prior in a million leads there. By symmetry it has half of the mass."""

    def model():
        x = host.ppl.sample("x", host.dist.StudentT(7.0))
        host.ppl.sample("y", host.dist.StudentT(7.0, x), obs=host.array(30.0))

    idata = host.sample(model, **QUIET)
    error = float(idata.region["weight_error"][0])
    assert abs(float((idata.posterior["x"] > 15).mean()) - 0.5) < 4.5 * error + 1e-3 < 0.05


def test_a_frequency_among_many_false_ones_is_exact_and_they_get_few_draws(optimised):
    data = np.random.default_rng(1)
    times = np.sort(data.uniform(0, 30, 25))
    y = 0.9 * np.sin(2.1 * times + 1) + 0.8 * data.normal(size=25)

    def waves(xp, frequency):
        return xp.stack([xp.sin(frequency * times), xp.cos(frequency * times)], axis=1)

    def model():
        basis = waves(jnp, numpyro.sample("frequency", dist.Uniform(0.1, 5)))
        sizes = numpyro.sample("sizes", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(basis @ sizes, 0.8), obs=y)

    grid = np.linspace(0.1, 5, 2000)
    covariances = (waves(np, f) @ waves(np, f).T + 0.64 * np.eye(25) for f in grid)
    fit = np.array([stats.multivariate_normal.logpdf(y, cov=one) for one in covariances])
    idata = sample(model, **QUIET)
    assert_agrees(idata.posterior["frequency"].values, from_grid(fit, grid)[0], variance=False)
    light = idata.region["light"]
    assert light.any()
    assert idata.region["chain_weight"][light].sum() < 0.02
    assert diagnose(idata).healthy


def test_a_mode_that_was_taken_for_light_gets_its_full_run(monkeypatch):
    def underrating(*args, **options):
        survey = find_basins(*args, **options)
        survey.basins[1] = survey.basins[1]._replace(share=0.002)
        return survey

    find_basins = places.find_basins
    monkeypatch.setattr(places, "find_basins", underrating)
    idata = sample(humps([0.6, 0.4], [[0.0], [20.0]], [[1.0], [1.0]]), **QUIET)
    assert float((idata.posterior["x"] > 10).mean()) == pytest.approx(0.4, abs=0.01)
    assert idata.posterior.sizes["draw"] > 1600
    assert not idata.region["light"].any()


def test_a_light_mode_does_not_shorten_a_long_run():
    model = humps([0.988, 0.012], [[0.0], [20.0]], [[1.0], [1.0]])
    idata = sample(model, num_samples=30_000, **QUIET)
    assert idata.region["light"].any()
    assert idata.posterior.sizes["draw"] == 30_000
    assert float((idata.posterior["x"] > 10).mean()) == pytest.approx(0.012, abs=0.005)


def test_uncertain_masses_are_estimated_again_from_more_draws(monkeypatch):
    def noisy(density, cell, first, draws, *rest):
        found = estimate(density, cell, first, draws, *rest)
        return found._replace(error=0.1 * (2000 / draws[..., 0].size) ** 0.5)

    estimate = mass.estimate
    monkeypatch.setattr(mass, "estimate", noisy)
    idata = sample(humps([0.5, 0.5], [[0.0], [20.0]], [[1.0], [1.0]]), **QUIET)
    assert 0.015 < idata.region["weight_error"].max() <= 0.025


@pytest.mark.parametrize("seed", range(4))
def test_both_arms_of_a_cross_have_their_mass(seed, optimised):
    """All the descents end at its middle, where a Gaussian fits only one arm."""
    sds = np.array([[3, 0.05], [0.05, 3]])
    model = humps([0.3, 0.7], np.zeros((2, 2)), sds)
    x = sample(model, seed=seed, progress_bar=False).posterior["x"].values
    parts = stats.norm.logpdf(x[..., None, :], 0, sds).sum(axis=-1) + np.log([0.3, 0.7])
    assert_mean(special.softmax(parts, axis=-1)[..., 0], 0.3)


@pytest.mark.parametrize("centred_on", ["a mean", "zero"])
def test_the_necks_of_a_hierarchy_are_not_taken_for_modes(centred_on):
    """Descents stall there at heights without number, each of which would call for more."""
    data = np.random.default_rng(0)
    groups, x = data.integers(12, size=120), data.normal(size=120)
    y = 0.4 * data.normal(size=12)[groups] + data.normal(size=120)

    def effects(name):
        mean = numpyro.sample(f"{name}_mean", dist.Normal(0, 5)) if centred_on == "a mean" else 0
        sd = numpyro.sample(f"{name}_sd", dist.HalfNormal())
        return numpyro.sample(name, dist.Normal(mean, sd).expand([12]))[groups]

    def model():
        numpyro.sample("y", dist.Normal(effects("a") + effects("b") * x), obs=y)

    idata = sample(model, **QUIET)
    assert idata.region.attrs["searches"] <= 128
    assert "mode" not in idata.sample_stats


def test_rounding_in_a_neck_is_not_taken_for_modes():
    data = np.random.default_rng(0)
    trials = data.integers(10, 50, 30)
    successes = data.binomial(trials, data.beta(3, 15, 30))

    def model():
        mean, k = numpyro.sample("mean", dist.Uniform()), numpyro.sample("k", dist.Pareto(1, 1.5))
        rates = numpyro.sample("rates", dist.Beta(mean * k, (1 - mean) * k).expand([30]))
        numpyro.sample("y", dist.Binomial(trials, rates), obs=successes)

    assert sample(model, **QUIET).region.attrs["searches"] <= 128


def test_chains_begin_among_the_mass_when_every_descent_ends_in_a_neck():
    """A level that drifts has a neck for each of its two scales."""
    data = np.random.default_rng(0)
    y = np.cumsum(0.3 * data.normal(size=40)) + 0.5 * data.normal(size=40)

    def model():
        drift, noise = (numpyro.sample(name, dist.HalfNormal()) for name in ("drift", "noise"))
        level = numpyro.sample("level", dist.GaussianRandomWalk(drift, 40))
        numpyro.sample("y", dist.Normal(level, noise), obs=y)

    grid, steps = np.linspace(0.01, 1.5, 50), np.minimum.outer(*[np.arange(1, 41)] * 2)
    variances, axes = np.linalg.eigh(steps)
    sds = np.sqrt(grid[:, None, None] ** 2 * variances + grid[:, None] ** 2)
    fit = stats.norm.logpdf(y @ axes, 0, sds).sum(axis=2)
    exact = special.softmax(fit - (grid[:, None] ** 2 + grid**2) / 2)
    short = {"num_warmup": 0, "num_samples": 16, "max_samples": 16, "progress_bar": False}
    for seed in range(4):
        with pytest.warns(SamplingWarning, match="not mixed"):
            center = sample(model, seed=seed, **short).center
        for axis, name in enumerate(["noise", "drift"]):
            assert 0.05 < exact.sum(axis)[grid < float(center[name][0])].sum() < 0.95


def test_a_component_that_can_shrink_onto_tied_values_is_refused_with_a_remedy_that_works():
    y = np.r_[np.zeros(8) + 1.5, stats.norm.ppf(np.arange(0.5, 40) / 40, 4)]

    def model(prior):
        mean, sd = numpyro.sample("mean", dist.Normal(0, 3)), numpyro.sample("sd", prior)
        humps = dist.Normal(jnp.array([mean, 4]), jnp.array([sd, 1]))
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(np.r_[0.2, 0.8]), humps), obs=y)

    with pytest.raises(ValueError, match=r"improper.*width of 'mean'.*tied values.*inverse gamma"):
        sample(model, dist.HalfNormal(), **QUIET)
    means = sample(model, dist.InverseGamma(2, 0.2), **QUIET).posterior["mean"]
    assert float(means.median()) == pytest.approx(1.5, abs=0.01)
