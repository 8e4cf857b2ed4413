import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from pp_bounded import evaluation as ev

FAIR = np.full((1, 2, 3, 2), 0.5)


@pytest.mark.parametrize(
    ("probs", "message"),
    [
        (FAIR * 0.9, "sum to one"),
        ([[[1.5, -0.5]]], "non-negative"),
        (FAIR * np.nan, "NaN"),
        (FAIR[:, :, :0], "empty"),
        (FAIR[0, 0], r"probs\[None, None\]"),
    ],
)
def test_bad_probabilities_are_refused(probs, message):
    with pytest.raises(ValueError, match=message):
        ev.entropy(probs)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 1, 2], "out of range"),
        ([0, 1, -1], "out of range"),
        ([0, 1, 0.5], "out of range"),
        ([0, 1], "one value per input"),
        ([[0], [1], [0]], r"shape \(3, 1\)"),
        ([0, 1, np.nan], "NaN"),
    ],
)
def test_bad_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        ev.classification_metrics(FAIR, y)


@pytest.mark.parametrize(
    ("names", "y"),
    [(["cat", "dog"], ["dog", "dog"]), (["cat", "dog"], [1, 1]), ([3, 7], [7, 7])],
)
def test_labels_follow_the_class_coordinate(names, y):
    probs = xr.DataArray(
        [[[0.2, 0.8], [0.4, 0.6]]], dims=["draw", "input", "class"], coords={"class": names}
    )
    assert ev.classification_metrics(probs, y).nll == pytest.approx(-np.log(0.8 * 0.6) / 2)


def test_sigma_per_draw_is_not_mistaken_for_sigma_per_input(make_idata):
    mu, sigma = np.zeros((1, 2, 2)), np.array([[1.0, 3.0]])
    assert_allclose(ev.variance(mu, sigma=sigma).aleatoric, [5, 5])
    assert_allclose(ev.variance(make_idata(predictions={"mu": mu, "sigma": sigma})).total, [5, 5])


@pytest.mark.parametrize(
    ("sigma", "message"),
    [(None, "pass sigma"), (0.0, "positive"), ([1.0, 2.0], "laid out"), (np.nan, "NaN")],
)
def test_bad_sigma_is_refused(sigma, message):
    with pytest.raises(ValueError, match=message):
        ev.variance(np.zeros((1, 2, 2)), sigma=sigma)


def test_sigma_given_twice_is_refused(make_idata):
    idata = make_idata(predictions={"mu": np.zeros((1, 2, 2)), "sigma": np.ones((1, 2))})
    with pytest.raises(ValueError, match="already hold"):
        ev.variance(idata, sigma=2)
