import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from pp_bounded import evaluation as ev


@pytest.mark.parametrize(
    ("sample_mean", "bounds", "priors"),
    [(3.5, [3.142857, 3.857143], ("3, 25", "4, 25")), (8, [4.428571, 7.636364], ("3, 25", "4, 1"))],
)
def test_posterior_mean_bounds_are_the_conjugate_ones(make_idata, sample_mean, bounds, priors):
    quantiles = stats.norm.ppf((np.arange(100) + 0.5) / 100)[None]
    members = {
        f"{mean}, {worth}": make_idata(
            posterior={
                "theta": (worth * mean + 10 * sample_mean) / (worth + 10)
                + quantiles / np.sqrt(worth + 10)
            }
        )
        for mean in (3, 4)
        for worth in (1, 5, 25)
    }
    result = ev.credal_expectation(ev.CredalSet(members), var_name="theta")
    assert_allclose([result.lower, result.upper], bounds, atol=1e-6)
    assert (result.lower_prior.item(), result.upper_prior.item()) == priors


def test_an_event_of_several_sites_keeps_the_mode_weights(make_idata):
    posterior = {"a": np.array([[1.0], [-1.0]]) * np.ones(8), "b": np.zeros((2, 8))}
    members = [make_idata(posterior=posterior, weight=[w, 1 - w]) for w in (0.2, 0.9)]
    for event in (lambda p: p["a"] > p["b"], lambda p: p["a"].values > p["b"].values):
        result = ev.credal_expectation(members, event)
        assert_allclose([result.lower, result.upper], [0.2, 0.9])


def test_a_sure_event_has_probability_exactly_one():
    assert ev.credal_expectation([np.ones((2, 100))], lambda a: a > 0).upper.item() == 1


def test_error_allows_for_autocorrelation_and_not_for_the_distance_between_modes(
    autoregressive, make_idata
):
    draws = autoregressive(0.8, (2, 2000, 40)) + np.array([0, 100])[:, None, None]
    result = ev.credal_expectation([make_idata(posterior={"a": draws}, weight=[0.75, 0.25])])
    exact = np.sqrt((0.75**2 + 0.25**2) * (1 + 0.8) / (1 - 0.8) / 2000)
    # Each estimate is good to 10%, and there are 40.
    assert float(result.lower_mcse.mean()) == pytest.approx(exact, rel=4 * 0.1 / np.sqrt(40))


def test_a_function_that_reduces_the_draws_is_refused():
    with pytest.raises(ValueError, match="must keep"):
        ev.credal_expectation([np.ones((2, 9))], lambda a: a.values.mean())


def test_maximality_compares_actions_under_the_same_member():
    members = [[[[0.9, 0.1]]], [[[0.3, 0.7]]]]
    loss = xr.DataArray(
        [[0, 1], [1, 0], [0.45, 0.45], [0.05, 1.05]],
        dims=["action", "class"],
        coords={"action": ["no", "yes", "ask", "no, at a cost"]},
    )
    result = ev.credal_decision(members, loss)
    # The last action's range of losses overlaps every other's, yet "no" always beats it.
    assert result.maximal.values.tolist() == [True, True, True, False]
    assert result.gamma_maximin.item() == "ask"
    assert_allclose(result.upper_loss, [0.7, 0.9, 0.45, 0.75])
    assert_allclose(result.lower_loss, [0.1, 0.3, 0.45, 0.15])
    with pytest.raises(ValueError, match="2 columns"):
        ev.credal_decision(members, np.eye(3))
