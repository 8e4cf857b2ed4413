import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pp_bounded.experiments._benchmark import rivals
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import CNN, as_model

RNG = np.random.default_rng(0)
NET = CNN(2, key=jax.random.key(0), input_shape=(8, 8, 1))
MODEL, X = as_model(NET), RNG.random((300, 8, 8, 1), np.float32)


def test_the_feature_maps_run_from_the_image_to_the_nets_own_logits():
    *maps, logits = MODEL._jit(rivals._feature_maps)(MODEL.weights, X[:5])
    assert [one.shape[1:] for one in maps] == [(1, 100), (16, 36), (32, 4), (64,)]
    np.testing.assert_allclose(logits, NET(X[:5]), atol=1e-5)


def test_each_detector_is_fitted_to_the_training_images():
    pytest.importorskip("pytorch_ood", reason="needs pytorch-ood")
    training, x = (
        LabeledImages(X[:260], np.arange(260) % 2),
        np.concatenate([X[260:], 9 * X[260:] ** 9]),
    )
    choices = [("knn", {"k": 1}), ("mahalanobis", {}), ("vim", {"share": 0.5})]
    choices += [("gram", {"orders": 2, "image": image}) for image in (False, True)]
    found = [scores for scores, *_ in rivals.scores_of(MODEL, MODEL.mode, training, x, choices)]
    assert all(scores[:40].max() < np.median(scores[40:]) for scores in found)
    new, seen = (rivals._feature_maps(MODEL, MODEL.weights, part)[-2] for part in (x, training.x))
    np.testing.assert_allclose(found[0] ** 2 / 2, cdist(new, seen, "cosine").min(axis=1), atol=1e-4)
