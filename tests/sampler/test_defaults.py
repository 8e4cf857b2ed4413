"""With no option set, either host gives the true posterior."""

import numpy as np
import pytest
from hosts import draws_of, host_named
from posteriors import POSTERIORS, assert_agrees, eight_schools, from_grid, funnel, normal
from scipy import stats
from targets import assert_mean, assert_normal

from pp_bounded import diagnose, to_inference_data

# Both kernels make the same moves, as test_same_move shows, and Pyro's take a hundred times as
# long. So it gets one posterior for each kind of site that it has to read and hand back.
KINDS_OF_SITE = (
    "regression_in_raw_units", "eight_schools", "simplex", "mass_at_a_bound", "discrete_mixture",
)  # fmt: skip
CASES = [("numpyro", name) for name in POSTERIORS] + [("pyro", name) for name in KINDS_OF_SITE]


@pytest.mark.filterwarnings("error::pp_bounded.WallWarning")
@pytest.mark.parametrize(("host_name", "name"), CASES)
def test_means_sds_and_tails_are_the_exact_ones(host_name, name, request):
    host = host_named(host_name)
    model, exact = POSTERIORS[name](host)
    size = {"numpyro": {"warmup": 1000, "draws": 4000}, "pyro": {"warmup": 400, "draws": 800}}
    if name in ("random_walk", "counties", "centred_counties"):
        request.getfixturevalue("optimised")
    if name == "random_walk":
        size["numpyro"]["draws"] = 800
    draws = draws_of(host.run(host.BoundedMALA(model), **size[host.name]))
    for site, truth in exact.items():
        # The variance of Student's t with three degrees of freedom has no finite error.
        assert_agrees(draws[site], truth, variance=name != "student")


@pytest.mark.parametrize("name", ["Neal's", "centred schools"])
def test_a_funnels_neck_is_reached(name, optimised):
    h = host_named("numpyro")
    model, exact = funnel(h) if name == "Neal's" else eight_schools(h, centred=True)
    draws = draws_of(h.run(h.BoundedMALA(model), warmup=1000, draws=30_000))
    for site, truth in exact.items():
        assert_agrees(draws[site], truth)


def test_a_chain_that_starts_a_thousand_sds_away_reaches_the_mass(host):
    """The density has no mode, since the groups can fit the data with no noise at all."""
    y = 3000 + 200 * np.random.default_rng(0).normal(size=12)
    targets = host.array(y)

    def model():
        groups = 3000 * normal(host, "mean", 0.0, 2.0) + 100 * normal(host, "z", 0.0, 1.0, 12)
        sd = host.ppl.sample("sd", host.dist.HalfNormal(300.0))
        host.ppl.sample("y", host.dist.Normal(groups, sd).to_event(1), obs=targets)

    mean, sd = np.linspace(0.8, 1.2, 400), np.linspace(1, 900, 400)
    fit = stats.norm(3000 * mean[:, None], np.hypot(100, sd)).logpdf(y[:, None, None]).sum(axis=0)
    exact = from_grid(fit - mean[:, None] ** 2 / 8 - sd**2 / 180_000, mean, sd)
    # One stay in the neck can leave 1,000 draws worth under 100.
    draws = draws_of(host.run(host.BoundedMALA(model), warmup=500, draws=3000))
    assert_agrees(draws["mean"], exact[0])
    # So few draws of the sd need not have one in each tail.
    assert_mean(draws["sd"], exact[1].mean())


def test_a_centred_hierarchy_in_raw_units_is_started_from_its_prior(host):
    data = np.random.default_rng(0)
    y = 3e5 + 5e4 * data.normal(size=30) + 2e4 * data.normal(size=30)
    targets = host.array(y)

    def model():
        spread = host.ppl.sample("spread", host.dist.HalfNormal(1e5))
        groups = normal(host, "groups", normal(host, "mean", 0.0, 1e6), spread, 30)
        host.ppl.sample("y", host.dist.Normal(groups, 2e4).to_event(1), obs=targets)

    mean, spread = np.linspace(2e5, 4e5, 300), np.linspace(1e3, 1.5e5, 300)
    fit = stats.norm(mean[:, None], np.hypot(2e4, spread)).logpdf(y[:, None, None]).sum(axis=0)
    exact = from_grid(fit - mean[:, None] ** 2 / 2e12 - spread**2 / 2e10, mean, spread)
    # Each host finds its own start, and from there both make the same moves.
    size = {"warmup": 300, "draws": 500} if host.name == "numpyro" else {"warmup": 0, "draws": 1}
    mcmc = host.run(host.BoundedMALA(model), **size, chains=2)
    assert (to_inference_data(mcmc).center["spread"] > 100).all()
    if host.name == "numpyro":
        for site, truth in zip(("mean", "spread"), exact, strict=True):
            assert_agrees(draws_of(mcmc)[site], truth)


def test_a_rate_that_overflows_at_every_usual_start_is_sampled(host):
    x = np.linspace(-5e4, 5e4, 21)
    y = np.random.default_rng(0).poisson(np.exp(2e-5 * x)).astype(float)
    inputs, counts = host.array(x), host.array(y)

    def model():
        rate = host.xp.exp(normal(host, "slope", 0.0, 1.0) * inputs)
        host.ppl.sample("y", host.dist.Poisson(rate).to_event(1), obs=counts)

    slope = np.linspace(-2e-5, 6e-5, 2000)
    (exact,) = from_grid(stats.poisson(np.exp(slope[:, None] * x)).logpmf(y).sum(axis=1), slope)
    assert_agrees(draws_of(host.run(host.BoundedMALA(model), warmup=200))["slope"], exact)


def test_a_run_that_misses_the_neck_is_not_called_healthy():
    h = host_named("numpyro")
    model, exact = eight_schools(h, centred=True)
    # A fixed number of steps is never halved.
    mcmc = h.run(h.BoundedMALA(model, num_steps=16), warmup=1000, chains=4)
    assert np.mean(draws_of(mcmc)["tau"] < np.quantile(exact["tau"], 0.025)) < 0.005
    assert not diagnose(mcmc).healthy


def test_the_wall_stands_far_beyond_the_draws_and_a_short_warm_up_sets_none(host):
    kernel = host.BoundedMALA(lambda: normal(host, "x", 0.0, 1.0, 3))
    idata = to_inference_data(host.run(kernel, warmup=150, draws=100))
    assert 8 < idata.region["radius"].item() < 40
    assert idata.sample_stats["distance"].max() < 0.5
    assert to_inference_data(host.run(kernel, warmup=20, draws=10)).region["radius"] == np.inf


def test_every_chain_learns_the_width_of_an_even_slope(optimised):
    """A chain that stays on one side of the kink sees no change of the gradient."""
    h = host_named("numpyro")
    model, _ = POSTERIORS["kink_at_the_mode"](h)
    wide = draws_of(h.run(h.BoundedMALA(model), warmup=1000, chains=16))["x"][..., 2]
    # Half of the mass is beyond the median. At 100 effective draws this is four standard errors.
    assert np.abs(np.mean(np.abs(wide) > 100 * np.log(2), axis=1) - 0.5).max() < 0.2


def test_chains_start_where_only_some_first_points_have_a_density():
    h = host_named("numpyro")

    def model():
        x = normal(h, "x", 0.0, 1.0, 3)
        h.ppl.factor("orthant", h.xp.where((x > 0).all(), 0, -np.inf))

    exact = np.abs(np.random.default_rng(0).normal(size=(200_000, 3)))
    assert_agrees(draws_of(h.run(h.BoundedMALA(model), chains=12))["x"], exact)


def test_a_jump_of_the_density_is_crossed_both_ways(optimised):
    h = host_named("numpyro")

    def model():
        h.ppl.factor("jump", -2.5 * (normal(h, "x", 0.0, 1.0) > 0))

    x = np.random.default_rng(0).normal(size=200_000)
    kept = np.random.default_rng(1).uniform(size=x.size) < np.exp(-2.5 * (x > 0))
    assert_agrees(draws_of(h.run(h.BoundedMALA(model), draws=4000))["x"], x[kept])


def test_cheap_transitions_are_repeated_until_a_draw_is_nearly_independent():
    h = host_named("numpyro")
    model, _ = POSTERIORS["mass_at_a_bound"](h)
    mcmc = h.run(h.BoundedMALA(model), warmup=1000, draws=4000)
    x = draws_of(mcmc)["x"][0]
    assert mcmc.last_state.adapt_state.repeats > 1
    assert np.corrcoef(x[1:], x[:-1])[0, 1] < 0.3


def test_a_costly_transition_is_not_repeated_for_a_slight_gain():
    h = host_named("numpyro")
    y = h.array(np.random.default_rng(0).normal(size=20_000))

    def model():
        h.ppl.sample("y", h.dist.Normal(normal(h, "x", 0.0, 1.0), 1.0), obs=y)

    mcmc = h.run(h.BoundedMALA(model), warmup=1000, draws=1000)
    assert mcmc.get_extra_fields()["num_gradients"].mean() < 1.3
    assert_normal(draws_of(mcmc)["x"], float(y.sum()) / 20_001, 20_001**-0.5, min_ess=400)
