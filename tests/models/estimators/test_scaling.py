import numpy as np
import pytest

from pp_bounded.models._estimators.scaling import Input, TargetScaling

ORDINARY = np.random.default_rng(0).normal(20, 4, 200)


@pytest.mark.parametrize(
    "others",
    [[], [-9999, -9999, 9999], [999] * 150, [2e4, 3e4, 3e7], [np.nan] * 5],
    ids=["alone", "both sides", "a common code", "real and large", "gaps"],
)
def test_far_values_stay_apart_in_order_and_do_not_flatten_the_others(others):
    x = np.array([*ORDINARY, *others])[:, None]
    found = Input.learn(x, np.ones(len(x)))(x)
    assert 0.5 < found[:200, 0].std() < 1.1
    assert np.abs(found).max() < 6
    assert len(np.unique(found, axis=0)) == len(np.unique(x))
    ascending = found[np.argsort(x[:, 0])[: np.isfinite(x).sum()]]
    assert (np.diff(ascending, axis=0) >= -1e-12).all()


def test_a_rare_category_stays_small():
    x = (np.arange(200) == 0)[:, None] * 1.0
    assert 2 < np.ptp(Input.learn(x, np.ones(200))(x)) < 2.5


@pytest.mark.parametrize("y", [np.exp(ORDINARY / 3), np.array([*ORDINARY[3:], -3e4, 2e4, 5e6])])
def test_a_warped_target_has_its_inverse_and_its_slope(y):
    warp = TargetScaling.learn(y, ORDINARY[:, None], np.ones(200))
    assert warp(y).std() < 3
    y = np.append(y, 3 * y)
    np.testing.assert_allclose(warp.inverse(warp(y)), y)
    np.testing.assert_allclose(warp.slope(y), (warp(y + 1e-6 * y) - warp(y)) / (1e-6 * y), 1e-4)


@pytest.mark.parametrize(("effect", "is_linear"), [(30, True), (1000, True), (10_000, False)])
def test_explained_far_targets_are_compressed_only_where_the_nets_least_noise_would_hide_the_rest(
    effect, is_linear
):
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    inputs = np.column_stack([x, 2 * (np.arange(2000) % 30 == 0)])
    y = inputs @ [1, effect / 2] + 0.3 * noise
    assert TargetScaling.learn(y, inputs, np.ones(2000)).is_linear == is_linear


def test_counts_without_a_zero_leave_room_for_one_and_prices_do_not():
    x, ones = ORDINARY[:, None], np.ones(200)
    counts = 1 + np.floor(np.exp(ORDINARY / 4 - 3.5))
    assert TargetScaling.learn(counts, x, ones)(np.zeros(1)) > -6
    assert TargetScaling.learn(np.exp(ORDINARY / 4 + 6).round(), x, ones).shift == 0
