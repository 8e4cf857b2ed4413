import numpy as np
import pytest

from pp_bounded.experiments._tables.distance import fit_distance


def two_groups(rows, generator):
    """Two far-apart groups in which the first two columns move together, and a skewed third."""
    a = generator.normal(size=rows) + 12 * generator.integers(2, size=rows)
    b = 1000 * (a + 0.2 * generator.normal(size=rows))
    return np.column_stack([a, b, generator.exponential(size=rows)])


def test_ordinary_rows_are_flagged_at_the_stated_rate():
    generator, rates = np.random.default_rng(0), []
    for seed in range(49):
        distance = fit_distance(two_groups(78, generator), 0.1, seed)
        rates.append(distance.flags(distance(two_groups(500, generator))).mean())
    # 39 calibration rows make the mean rate exactly 4/40.
    assert np.mean(rates) == pytest.approx(0.1, abs=3 * np.std(rates) / 7)


def test_rows_outside_between_or_across_the_groups_are_flagged():
    distance = fit_distance(two_groups(600, np.random.default_rng(0)), 0.05, 0)
    rows = np.array([[0, 0, 1], [12, 12000, 1], [0, 0, 15], [6, 6000, 1], [0, 12000, 1]])
    assert distance.flags(distance(rows)).tolist() == [False, False, True, True, True]


def test_rows_equal_to_common_training_rows_are_not_flagged():
    x = np.eye(3)[np.arange(90) % 3]
    distance = fit_distance(x, 0.05, 0)
    assert not distance.flags(distance(x[:3])).any()


@pytest.mark.parametrize("count", [8, 110])
def test_a_code_among_the_training_values_does_not_hide_its_column(count):
    x = two_groups(600, np.random.default_rng(0))
    x[:count, 2] = -9999
    distance = fit_distance(x, 0.05, 0)
    assert distance.flags(distance(np.array([[0, 0, 1], [0, 0, 15]]))).tolist() == [False, True]


def test_a_small_wide_table_does_not_show_which_rows_it_had():
    x = np.random.default_rng(0).normal(size=(40, 200))
    assert np.count_nonzero(fit_distance(x, 0.05, 0).whitening) == 200


def test_too_few_rows_for_the_rate_are_refused():
    with pytest.raises(ValueError, match="needs 104 training rows"):
        fit_distance(np.zeros((100, 2)), 0.01, 0)
