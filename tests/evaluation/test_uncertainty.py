import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pp_bounded import evaluation as ev


def test_entropy_parts_match_scipy_and_the_mean_divergence_from_the_predictive(rng, make_idata):
    probs, weight = rng.dirichlet(np.ones(4), (2, 6, 5)), [0.8, 0.2]
    mean = np.average(probs.mean(1), axis=0, weights=weight)
    result = ev.entropy(make_idata(predictions={"probs": probs}, weight=weight))
    assert_allclose(result.total, stats.entropy(mean, axis=-1))
    assert_allclose(result.aleatoric, weight @ stats.entropy(probs, axis=-1).mean(1))
    assert_allclose(result.epistemic, weight @ stats.entropy(probs, mean, axis=-1).mean(1))


def test_confident_float32_predictions_keep_their_order_and_sign():
    small = np.array([0, 1e-30, 1e-12, 1e-6], dtype=np.float32)
    probs = np.stack([np.full(4, np.nextafter(np.float32(1), 2)), small], -1)[None, None]
    total = ev.entropy(probs).total.values
    assert total[0] == 0
    assert np.all(np.diff(total) > 0)


def test_total_variance_is_that_of_the_mixture(make_idata):
    mu, sigma = np.array([[[0.0]], [[5.0]]]), np.array([[1.0], [0.5]])
    result = ev.variance(make_idata(predictions={"mu": mu, "sigma": sigma}, weight=[0.7, 0.3]))
    parts = [stats.Normal(mu=0, sigma=1), stats.Normal(mu=5, sigma=0.5)]
    assert result.total.item() == pytest.approx(stats.Mixture(parts, weights=[0.7, 0.3]).variance())
    assert result.epistemic.item() == pytest.approx(0.7 * 0.3 * 25)


def test_variance_survives_a_large_offset_in_float32():
    mu = np.float32(1000) + np.array([[-0.125, 0.125]], dtype=np.float32)
    assert ev.variance(mu, sigma=1).epistemic.item() == pytest.approx(0.125**2)
