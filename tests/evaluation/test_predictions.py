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
        ([[0, 1, 0]], r"shape \(1, 3\)"),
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


def test_labels_in_a_column_score_as_a_vector_does():
    probs = np.array([[[[0.8, 0.2], [0.3, 0.7], [0.6, 0.4]]]])
    column = ev.classification_metrics(probs, [[0], [1], [1]])
    assert column.nll == pytest.approx(-np.log([0.8, 0.7, 0.4]).mean())


class OnDevice:
    """Like a tensor on a GPU, it gives NumPy its values only after ``cpu()``."""

    def __init__(self, values):
        self._values = np.asarray(values)
        self.shape, self.ndim = self._values.shape, self._values.ndim

    def detach(self):
        return self

    def cpu(self):
        return self._values

    def __array__(self, *_, **__):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


@pytest.mark.parametrize(
    "call",
    [
        lambda on, p, mu, y: ev.classification_metrics(on(p), on(y)).nll,
        lambda on, p, mu, y: ev.conformal(on(p), on(y), by_class=True).limit,
        lambda on, p, mu, y: ev.label_set(on(p), 0.6).coverage(on(y)),
        lambda on, p, mu, y: ev.label_set(on(p), 0.6).contains(on(1)).values.tolist(),
        lambda on, p, mu, y: ev.regression_metrics(on(mu), on(y), sigma=on(1.0)).nll,
        lambda on, p, mu, y: ev.conformal(on(mu), on(y), sigma=1.0).limit,
        lambda on, p, mu, y: ev.hdr(on(mu), 0.5).coverage(on(y)),
        lambda on, p, mu, y: ev.prior_conflict(on(mu), y=on(y), x=on(mu[0, 0])).p_value,
        lambda on, p, mu, y: float(ev.risk_coverage(on(mu[0, 0]), on(y)).area),
        lambda on, p, mu, y: ev.ood_threshold(on(mu[0, 0])).flags(on(mu[0, 1])).tolist(),
        lambda on, p, mu, y: ev.plot_bands(on(mu), on(mu[0, 0])).get_xlim(),
    ],
)
def test_tensors_on_a_device_give_what_arrays_do(call, rng):
    arrays = rng.dirichlet([1, 1], (1, 5, 40)), rng.normal(size=(1, 50, 40)), np.arange(40) % 2
    assert call(OnDevice, *arrays) == call(np.asarray, *arrays)
