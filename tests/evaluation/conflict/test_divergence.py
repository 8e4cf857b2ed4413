import numpy as np
import pytest
from scipy import stats

from pp_bounded import evaluation as ev

STANDARD = ev.Gaussian(0.0, 1.0)


@pytest.mark.parametrize("order", [0.5, 1, 2])
def test_gaussian_divergence_matches_quadrature_and_adds_over_sites(order):
    q, p = stats.Normal(mu=1, sigma=0.5), stats.Normal(mu=-1, sigma=2)
    grid = np.linspace(-20, 20, 4001)
    ratio = q.logpdf(grid) - p.logpdf(grid)
    if order == 1:
        exact = np.trapezoid(q.pdf(grid) * ratio, grid)
    else:
        exact = np.log(np.trapezoid(p.pdf(grid) * np.exp(order * ratio), grid)) / (order - 1)
    posterior = ev.Gaussian({"a": np.ones(2), "b": 1.0}, 0.5)
    assert ev.divergence(posterior, ev.Gaussian(-1, 2), order=order) == pytest.approx(3 * exact)


def test_order_two_is_infinite_for_a_posterior_that_is_too_wide():
    assert ev.divergence(ev.Gaussian(0, 2), STANDARD, order=2) == np.inf


def test_dense_sees_the_correlation_that_the_diagonal_misses(rng, make_idata):
    a, b = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 20000).T[:, None]
    prior = {name: rng.normal(size=(1, 20000)) for name in "ab"}
    idata = make_idata(posterior={"a": a, "b": b}, prior=prior)
    assert ev.divergence(idata) < 1e-3
    assert ev.divergence(idata, dense=True) == pytest.approx(-np.log(1 - 0.81) / 2, abs=0.04)


@pytest.mark.parametrize(("mean", "exact"), [(0.5, 0.633553), (2.5, 0.0171416)])
def test_for_a_normal_mean_the_check_equals_the_prior_predictive_one(rng, mean, exact):
    def fit(sample_mean):
        return ev.Gaussian(10 * sample_mean / 11, 11**-0.5)

    refits = (fit(value) for value in rng.normal(0, np.sqrt(1.1), 2000))
    check = ev.divergence_conflict(fit(mean), refits, STANDARD)
    error = np.sqrt(exact * (1 - exact) / 2000)
    assert check.p_value == pytest.approx(exact, abs=4 * error)
    assert check.mcse == pytest.approx(error, rel=0.35)
    assert check.verdict == ("misplaced" if exact < 0.05 else "compatible")


def test_p_values_of_exchangeable_fits_are_exactly_uniform(rng):
    values = rng.exponential(size=20)
    found = [ev.divergence_conflict(values[i], np.delete(values, i)).p_value for i in range(20)]
    assert sorted(found) == pytest.approx(np.arange(1, 21) / 20)


def test_bad_input_is_refused(rng):
    with pytest.raises(ValueError, match="at least 19"):
        ev.divergence_conflict(1.0, [0.5] * 5)
    with pytest.raises(ValueError, match="NaN"):
        ev.divergence_conflict(1.0, [np.nan] * 30)
    with pytest.raises(ValueError, match="prior is missing"):
        ev.divergence(STANDARD)
    with pytest.raises(ValueError, match="never vary"):
        ev.divergence(np.full((1, 30), 0.1), STANDARD)
    with pytest.raises(ValueError, match="dense=False"):
        ev.divergence(rng.normal(size=(1, 5, 9)), STANDARD, dense=True)
    with pytest.raises(ValueError, match="do not match"):
        ev.divergence(rng.normal(size=(1, 5, 3)), rng.normal(size=(1, 5, 1)))
