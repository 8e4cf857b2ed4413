import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pp_bounded import evaluation as ev

# The standard error of the mass between sample quantiles.
MASS_ERROR = np.sqrt(0.95 * 0.05 / 4000)


@pytest.mark.parametrize(
    ("weights", "mu", "sd", "exact"),
    [
        ([0.5, 0.5], [-3, 3], [1, 1], [[-4.959238, -1.039767], [1.039767, 4.959238]]),
        ([0.7, 0.3], [0, 5], [1, 0.5], [[-1.984721, 1.984721], [4.046742, 5.952735]]),
    ],
)
def test_endpoint_error_is_under_half_that_of_arviz_023(rng, weights, mu, sd, exact):
    part = rng.choice(2, (1, 4000, 200), p=weights)
    region = ev.hdr(rng.normal(np.take(mu, part), np.take(sd, part)))
    assert np.all(region.count == 2)
    assert np.median(np.abs(region.intervals.values - exact).max((1, 2))) < 0.17 / 2


@pytest.mark.parametrize(
    "truth",
    [stats.norm(1e6, 1e-3), stats.expon(), stats.gamma(3), stats.cauchy(), stats.lognorm(1.5)],
)
def test_one_mode_gives_one_interval_of_the_right_mass_and_least_width(rng, truth):
    region = ev.hdr(truth.rvs((1, 4000, 50), random_state=rng))
    assert np.all(region.count == 1)
    mass = np.diff(truth.cdf(region.intervals.values[:, 0]))
    assert_allclose(mass, 0.95, atol=4.5 * MASS_ERROR)
    assert mass.mean() == pytest.approx(0.95, abs=4 * MASS_ERROR / np.sqrt(50))
    low = np.linspace(0, 0.05, 501)
    shortest = np.min(truth.ppf(low + 0.95) - truth.ppf(low))
    # The Cauchy's width is the least certain, with a relative error of 7% per input.
    assert float(region.width.mean()) == pytest.approx(shortest, rel=4 * 0.07 / np.sqrt(50))


def test_far_apart_modes_of_unlike_widths_each_get_their_interval(rng):
    mu, sd = np.array([0, 1e3, 1e6]), np.array([0.01, 1, 0.1])
    draws = rng.normal(mu[:, None], sd[:, None], (3, 4000))
    error = (ev.hdr(draws).intervals - ev.hdr(mu, sigma=sd).intervals) / sd[:, None]
    # A sample quantile 3.3 sd out, the furthest of these ends, has an error of 0.2 sd.
    assert np.abs(error).max() < 0.8


def test_chain_weights_give_the_weighted_mixtures_region(rng, make_idata):
    draws = rng.normal([[0], [5]], [[1], [0.5]], (2, 20000))
    region = ev.hdr(make_idata(posterior={"theta": draws}, weight=[0.7, 0.3]))
    assert_allclose(region.intervals, [[-1.984721, 1.984721], [4.046742, 5.952735]], atol=0.07)


def test_importance_weights_move_the_region(rng):
    draws = rng.normal(0, 2, 20000)
    weights = stats.norm.pdf(draws, 1) / stats.norm.pdf(draws, 0, 2)
    assert_allclose(ev.hdr(draws, weights=weights).intervals, [[-0.96, 2.96]], atol=0.1)


def test_a_region_stays_in_the_support_and_reaches_a_stated_bound(rng):
    draws = rng.exponential(size=4000)
    assert 0 < ev.hdr(draws).intervals[0, 0] < 0.01
    assert ev.hdr(draws, bounds=(0, np.inf)).intervals[0, 0] == 0
    assert ev.hdr(draws + 9, bounds=(0, np.inf)).intervals[0, 0] > 9


def test_a_u_shaped_density_gets_an_interval_at_each_bound(rng):
    region = ev.hdr(rng.beta(0.5, 0.5, 4000), 0.5, bounds=(0, 1))
    end = np.sin(np.pi / 8) ** 2
    assert_allclose(region.intervals, [[0, end], [1 - end, 1]], atol=0.04)


def test_atoms_are_kept(rng):
    assert ev.hdr(np.full(100, 2.5)).intervals.tolist() == [[2.5, 2.5]]
    inflated = np.where(rng.random(4000) < 0.3, 0, rng.normal(10, 1, 4000))
    region = ev.hdr(inflated)
    assert region.contains([0, 5, 10]).tolist() == [True, False, True]
    assert region.coverage(inflated) == pytest.approx(0.95, abs=0.003)


def test_rounded_draws_are_still_covered(rng):
    draws = rng.poisson(3, 4000).astype(float)
    assert ev.hdr(draws).coverage(draws) >= 0.95
    draws = rng.normal(size=4000).round(1)
    assert ev.hdr(draws).coverage(draws) >= 0.945


def test_integer_draws_give_the_fewest_values():
    draws = np.repeat([0, 1, 2, 3, 7], [30, 25, 2, 3, 40])
    assert ev.hdr(draws, 0.95).intervals.tolist() == [[0, 1], [7, 7]]


@pytest.mark.parametrize("truth", [stats.poisson(1e5), stats.nbinom(2, 0.01), stats.poisson(300)])
def test_widely_spread_counts_give_one_run_that_holds_prob_of_new_ones(rng, truth):
    ((lower, upper),) = ev.hdr(truth.rvs((4, 1000), random_state=rng)).intervals
    assert lower % 1 == upper % 1 == 0
    assert truth.cdf(upper) - truth.cdf(lower - 1) == pytest.approx(0.95, abs=4 * MASS_ERROR)


def test_wide_counts_keep_their_excess_of_zeros_apart(rng):
    region = ev.hdr(rng.poisson(1000, 4000) * (rng.random(4000) < 0.7))
    assert region.contains([0, 500, 1000]).tolist() == [True, False, True]
    assert region.count == 2


def test_draws_that_their_type_rounds_coarsely_give_one_interval(rng):
    draws = rng.normal([1e4, 0, 1e4], [0.01, 0.01, 0.004], (4, 1000, 3)).astype(np.float32)
    expected = [[1e4 - 0.0196, 1e4 + 0.0196], [-0.0196, 0.0196], [1e4 - 0.0078, 1e4 + 0.0078]]
    assert_allclose(ev.hdr(draws).intervals, np.array(expected)[:, None], rtol=0, atol=0.002)
