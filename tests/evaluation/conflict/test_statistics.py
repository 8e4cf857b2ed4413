import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pp_bounded import evaluation as ev


def labels(rng, logits):
    return (logits + rng.gumbel(size=logits.shape)).argmax(-1)


def test_observed_statistics_are_the_mean_the_sd_and_the_least_squares_slopes(rng):
    x, y = rng.normal(size=(20, 2)), rng.normal(size=20)
    table = ev.prior_conflict(rng.normal(size=(1, 30, 20)), y=y, x=x).table
    slopes = [stats.linregress(column, y).slope for column in x.T]
    assert_allclose(table.observed, [y.mean(), y.std(ddof=1), *slopes])


def test_a_wrong_label_frequency_is_named(rng):
    simulated = labels(rng, np.zeros((1, 499, 300, 4)))
    check = ev.prior_conflict(simulated, y=np.repeat([0, 1, 2, 3], [50, 50, 150, 50]))
    assert (check.statistic, check.verdict) == ("frequency of label 2", "misplaced")


def test_a_prior_whose_data_sets_have_one_label_each_is_wide(rng):
    logits = np.broadcast_to(rng.normal(0, 30, (1, 499, 1, 4)), (1, 499, 100, 4))
    assert ev.prior_conflict(labels(rng, logits), y=np.arange(100) % 4).verdict == "wide"


def test_a_reversed_classifier_is_caught_among_many_features(rng):
    factor = rng.normal(size=100)
    x = factor[:, None] + rng.normal(size=(100, 30))
    simulated = rng.logistic(-2 * factor, size=(1, 299, 100)) > 0
    check = ev.prior_conflict(simulated, y=rng.logistic(2 * factor) > 0, x=x)
    assert check.statistic == "association of label 1 with input component 0"
    assert check.p_value < 0.01


def test_counts_are_not_taken_for_labels(rng):
    check = ev.prior_conflict(rng.poisson(3, (1, 99, 50)), y=rng.poisson(3, 50))
    assert check.table.statistic.values.tolist() == ["mean", "spread"]


def test_a_users_statistic_finds_what_the_defaults_miss(rng):
    simulated, y = rng.normal(size=(1, 499, 200)), np.tile([-1.0, 1.0], 100)
    assert ev.prior_conflict(simulated, y=y).verdict == "compatible"
    check = ev.prior_conflict(simulated, ["mean", np.ptp], y=y)
    assert (check.statistic, check.p_value) == ("ptp", 0.002)


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        ("median", "one or more of"),
        ([], "one or more of"),
        ("association", "pass x"),
        ("frequencies", "integer labels"),
        (np.sort, "one number per data set"),
    ],
)
def test_a_statistic_that_cannot_be_computed_is_refused(rng, statistic, message):
    with pytest.raises(ValueError, match=message):
        ev.prior_conflict(rng.normal(size=(1, 30, 5)), statistic, y=np.zeros(5))


def test_a_few_counts_of_successes_are_not_taken_for_labels(rng):
    simulated = rng.binomial(50, rng.random((1, 999, 1)), (1, 999, 10))
    check = ev.prior_conflict(simulated, y=np.arange(5, 45, 4))
    assert check.table["statistic"].values.tolist() == ["mean", "spread"]
    assert (check.verdict, check.statistic) == ("misplaced", "spread")


def test_inputs_may_be_a_frame_of_numbers_and_flags(rng):
    frame = pd.DataFrame({"dose": np.arange(20.0), "treated": np.arange(20) % 2 == 0})
    simulated, y = rng.normal(size=(1, 99, 20)), rng.normal(size=20)
    checks = [ev.prior_conflict(simulated, y=y, x=x) for x in (frame, frame.to_numpy(float))]
    assert checks[0].table.equals(checks[1].table)
