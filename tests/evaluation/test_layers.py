import numpy as np
import pytest
from numpy.testing import assert_allclose

from pp_bounded import evaluation as ev


def test_a_layer_pools_its_kernel_and_bias():
    mean = {"block.in.kernel": np.full(3, 2.0), "block.in.bias": 0.0, "out.kernel": np.zeros(2)}
    posterior = ev.Gaussian(mean, {"block.in.kernel": 1.0, "block.in.bias": 2.0, "out.kernel": 0.2})
    table = ev.layer_summary(posterior, ev.Gaussian(0, 2))
    assert table.layer.values.tolist() == ["block.in", "out"]
    assert_allclose(table.num_weights, [4, 2])
    assert_allclose(table.variance, [7 / 4, 0.04])
    assert_allclose(table.contraction, [9 / 16, 0.99])
    assert_allclose(table.mean_shift, [np.sqrt(3 / 4), 0])
    assert ev.layer_summary(posterior, ev.Gaussian(0, 2), by="site").sizes["layer"] == 3


def test_draws_are_weighted_by_mode_and_compared_with_the_prior_group(rng, make_idata):
    draws, prior = rng.normal(size=(2, 40, 3)), rng.normal(0, 3, (1, 50, 3))
    idata = make_idata(posterior={"w": draws}, prior={"w": prior}, weight=[0.9, 0.1])
    variance = np.diag(np.cov(draws.reshape(80, 3).T, aweights=np.repeat([0.9, 0.1], 40)))
    table = ev.layer_summary(idata)
    assert table.variance.item() == pytest.approx(variance.mean())
    assert table.contraction.item() == pytest.approx(1 - np.mean(variance / prior.var(1, ddof=1)))


def test_one_draw_has_no_variance():
    with pytest.raises(ValueError, match="Too few draws"):
        ev.layer_summary({"w": np.ones((1, 1, 3))}, ev.Gaussian(0, 1))
