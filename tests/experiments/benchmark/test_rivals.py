import jax
import numpy as np

from pp_bounded.experiments._benchmark import rivals
from pp_bounded.models import CNN, as_model

RNG = np.random.default_rng(0)
NET = CNN(2, key=jax.random.key(0), input_shape=(8, 8, 1))
MODEL, X = as_model(NET), RNG.random((300, 8, 8, 1), np.float32)


def test_the_feature_maps_run_from_the_image_to_the_nets_own_logits():
    *maps, logits = MODEL._jit(rivals._feature_maps)(MODEL.weights, X[:5])
    assert [one.shape[1:] for one in maps] == [(1, 100), (16, 36), (32, 4), (64,)]
    np.testing.assert_allclose(logits, NET(X[:5]), atol=1e-5)
