import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from pp_bounded import evaluation as ev


def test_classification_metrics_match_scikit_learn_on_the_weighted_mean(rng, make_idata):
    probs, y = rng.dirichlet(np.ones(3), (2, 2, 200)), rng.integers(3, size=200)
    mean = np.average(probs.mean(1), axis=0, weights=[0.9, 0.1])
    idata = make_idata(predictions={"probs": probs}, weight=[0.9, 0.1])
    result = ev.classification_metrics(idata, y)
    assert result.accuracy == metrics.accuracy_score(y, mean.argmax(-1))
    assert result.nll == pytest.approx(metrics.log_loss(y, mean))
    assert result.brier == pytest.approx(((mean - np.eye(3)[y]) ** 2).sum(-1).mean())
    accuracy, confidence = calibration_curve(
        mean.argmax(-1) == y, mean.max(-1), n_bins=15, strategy="uniform"
    )
    table = ev.reliability(idata, y)
    assert_allclose(table.accuracy, accuracy)
    assert_allclose(table.confidence, confidence)


def test_ece_weighs_each_bins_gap_by_its_count():
    probs = np.array([[1.0, 0.0]] * 4 + [[0.6, 0.4]])[None, None]
    result = ev.classification_metrics(probs, [0, 0, 0, 1, 0])
    assert result.ece == pytest.approx(0.8 * 0.25 + 0.2 * 0.4)
    assert result.nll == np.inf


def test_regression_metrics_use_the_weighted_mixture(rng, make_idata):
    parts = [stats.Normal(mu=0, sigma=1), stats.Normal(mu=5, sigma=0.5)]
    truth, y = stats.Mixture(parts, weights=[0.7, 0.3]), rng.uniform(-4, 8, 100)
    mu = np.broadcast_to(np.array([0.0, 5.0])[:, None, None], (2, 1, 100))
    idata = make_idata(predictions={"mu": mu, "sigma": [[1.0], [0.5]]}, weight=[0.7, 0.3])
    result = ev.regression_metrics(idata, y, prob=0.8)
    assert result.nll == pytest.approx(-truth.logpdf(y).mean())
    assert result.rmse == pytest.approx(np.sqrt(np.mean((y - 1.5) ** 2)))
    assert result.coverage == np.mean((truth.icdf(0.1) < y) & (y < truth.icdf(0.9)))


def test_a_column_of_targets_is_matched_by_row_not_broadcast():
    means = np.arange(3.0)
    assert ev.regression_metrics(means[None, None], means[:, None], sigma=1).rmse == 0


def test_zero_bins_are_refused():
    with pytest.raises(ValueError, match="num_bins"):
        ev.reliability([[[[0.5, 0.5]]]], [0], num_bins=0)
