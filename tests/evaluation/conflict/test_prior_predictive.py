import numpy as np
import pytest
from scipy import stats

from pp_bounded import evaluation as ev

X = np.linspace(-1, 1, 30)


def regression(rng, num_sets, slope=0.0, sd=1.0):
    intercept, slopes = rng.normal([[[0]], [[slope]]], sd, (2, num_sets, 1))
    return rng.normal(intercept + slopes * X)


@pytest.mark.parametrize(("mean", "exact"), [(0.5, 0.633553), (2.5, 0.0171416), (4, 0.000136818)])
def test_normal_mean_gives_the_exact_p_value(rng, make_idata, mean, exact):
    simulated = rng.normal(rng.normal(size=(1, 100_000, 1)), 1, (1, 100_000, 10))
    idata = make_idata(prior_predictive={"y": simulated}, observed_data={"y": np.full(10, mean)})
    check = ev.prior_conflict(idata, statistic="mean")
    # Beside the binomial error, the noise of a kernel estimate (bandwidth 0.2) moves the point of
    # equal density in the other tail, by that noise over the density's slope.
    density = stats.norm.pdf(mean, scale=np.sqrt(1.1))
    from_density = 2 * density * 0.282 / 0.2 / (mean / 1.1) ** 2
    error = np.sqrt((exact * (1 - exact) + from_density) / 100_000)
    assert check.p_value == pytest.approx(exact, abs=4 * error)


def test_without_conflict_the_adjusted_p_value_is_uniform(rng):
    p_values = []
    for _ in range(150):
        sets = regression(rng, 50)
        p_values.append(ev.prior_conflict(sets[None, 1:], y=sets[0], x=X).p_value)
    counts = np.bincount((np.round(np.array(p_values) * 50).astype(int) - 1) // 5, minlength=10)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_the_stated_error_is_the_spread_over_repeated_simulations(rng):
    checks = [ev.prior_conflict(rng.normal(size=(1, 500)), y=0.5) for _ in range(60)]
    spread = np.std([check.p_value for check in checks], ddof=1)
    stated = np.sqrt(np.mean([check.mcse**2 for check in checks]))
    assert stated == pytest.approx(spread, rel=4 / np.sqrt(2 * 60))


def test_a_wrong_slope_on_centred_data_escapes_the_mean_but_not_the_default(rng, make_idata):
    y = 3 * X + rng.normal(size=30)
    idata = make_idata(
        prior_predictive={"y": regression(rng, 999, slope=-3, sd=0.3)[None]},
        observed_data={"y": y - y.mean()},
        constant_data={"x": X},
    )
    assert ev.prior_conflict(idata, "mean").p_value > 0.5
    check = ev.prior_conflict(idata)
    assert (check.p_value, check.statistic, check.verdict) == (0.001, "association", "misplaced")
    assert "wrong place" in repr(check)


def test_a_vague_prior_is_called_wide_and_a_tight_one_misplaced(rng):
    y = 1 + 2 * X + rng.normal(size=30)
    basis = np.array([X**power for power in range(6)])
    vague = rng.normal(rng.normal(0, 100, (1, 999, 6)) @ basis)
    check = ev.prior_conflict(vague, y=y, x=X)
    assert (check.statistic, check.verdict) == ("spread", "wide")
    assert ev.prior_conflict(regression(rng, 999, sd=0.01)[None], y=y, x=X).verdict == "misplaced"


@pytest.mark.parametrize("statistic", ["spread", np.ptp])
def test_a_spread_far_under_a_heavy_tailed_reference_is_flagged(rng, statistic):
    simulated = rng.normal(0, rng.lognormal(4, 1, (1, 999, 1)), (1, 999, 20))
    assert ev.prior_conflict(simulated, statistic, y=rng.normal(0, 0.2, 20)).p_value < 0.01


def test_a_statistic_with_its_mode_at_zero_has_the_one_sided_p_value(rng):
    check = ev.prior_conflict(rng.exponential(size=(1, 20000)), y=2.0)
    assert check.p_value == pytest.approx(np.exp(-2), abs=4 * np.sqrt(0.135 * 0.865 / 20000))


def test_data_just_outside_the_priors_support_conflict_with_it(rng):
    assert ev.prior_conflict(rng.exponential(size=(1, 999)), y=-0.05).p_value < 0.01


def test_data_between_a_priors_two_modes_conflict_with_it(rng):
    simulated = rng.normal(rng.choice([-5, 5], (1, 999)))
    assert ev.prior_conflict(simulated, y=0.0).p_value < 0.01
    assert ev.prior_conflict(simulated, y=5.0).p_value > 0.3


def test_weights_on_the_prior_predictive_are_honoured(rng, make_idata):
    simulated = rng.normal([[0], [10]], 1, (2, 5000))
    idata = make_idata(
        prior_predictive={"y": simulated}, observed_data={"y": [10.0]}, weight=[1, 0]
    )
    assert ev.prior_conflict(idata).p_value < 0.001


def test_several_observed_sites_are_all_checked(rng, make_idata):
    idata = make_idata(
        prior_predictive={"a": rng.normal(size=(1, 199)), "b": rng.normal(size=(1, 199))},
        observed_data={"a": [0.0], "b": [9.0]},
    )
    assert ev.prior_conflict(idata).statistic == "b: mean"
    assert ev.prior_conflict(idata, var_name="a").verdict == "compatible"


def test_missing_groups_too_few_draws_and_other_inputs_are_refused(rng, make_idata):
    simulated = regression(rng, 50)[None]
    with pytest.raises(ValueError, match="no 'prior_predictive' group"):
        ev.prior_conflict(make_idata(observed_data={"y": X}))
    with pytest.raises(ValueError, match="no 'observed_data' group"):
        ev.prior_conflict(make_idata(prior_predictive={"y": simulated}))
    with pytest.raises(ValueError, match="at least 19"):
        ev.prior_conflict(simulated[:, :10], y=X)
    with pytest.raises(ValueError, match="at the observed inputs"):
        ev.prior_conflict(simulated, y=X[:, None])
    with pytest.raises(ValueError, match="30 rows"):
        ev.prior_conflict(simulated, y=X, x=X[1:])
    with pytest.raises(ValueError, match="NaN"):
        ev.prior_conflict(simulated, y=X * np.nan)
