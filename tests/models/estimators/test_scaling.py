import numpy as np
import pytest

from pp_bounded.models._estimators.scaling import (
    WILD_INPUT,
    InputScaling,
    TargetScaling,
    ordinary_range,
)

ORDINARY = np.random.default_rng(0).normal(20, 4, 200)


@pytest.mark.parametrize(
    ("values", "wild"),
    [
        ([*ORDINARY, -9999, -9999, 9999], {-9999, 9999}),
        ([*ORDINARY, *[999] * 40], {999}),
        ([*ORDINARY, 2e3, 3e6], {2e3, 3e6}),
        (np.exp(ORDINARY / 3), set()),
        (np.repeat([-5, -2.4, -2.3, -2.2, 0], [56, 42, 140, 14, 56]), set()),
        ([*ORDINARY, *(1000 + ORDINARY[:40])], set()),
        ([0] * 199 + [1], set()),
    ],
    ids=["both sides", "a code", "typos", "long tail", "a design", "two groups", "rare category"],
)
def test_only_a_few_far_values_are_wild(values, wild):
    values = np.array(values, float)
    low, high = ordinary_range(values, np.ones(len(values)), WILD_INPUT)
    assert set(values[(values < low) | (values > high)]) == wild


def test_gaps_and_wild_values_become_marks_and_a_rare_category_stays_small():
    x = np.column_stack([ORDINARY, np.arange(200) == 0])
    x[1, 0], x[2, 0] = np.nan, -9999
    found = InputScaling.learn(x, np.ones(200))(x)
    assert found[3:, 0].std() == pytest.approx(1, abs=0.05)
    assert np.ptp(found[:, 1]) == pytest.approx(2)
    assert found[1:4, [0, 2, 3]].astype(bool).tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_counts_without_a_zero_leave_room_for_one_and_prices_do_not():
    x, ones = ORDINARY[:, None], np.ones(200)
    counts = 1 + np.floor(np.exp(ORDINARY / 4 - 3.5))
    assert TargetScaling.learn(counts, x, ones)(np.zeros(1)) > -6
    assert TargetScaling.learn(np.exp(ORDINARY / 4 + 6).round(), x, ones).shift == 0
