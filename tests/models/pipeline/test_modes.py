"""A net that comes trained keeps its weights, and what it learned."""

import warnings

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from pp_bounded import evaluation as ev

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 2)).astype("f4")
RARE = RNG.random(600) < special.expit(2.5 * X[:, 0] - 4.5)
NOISY = RNG.random(600) < special.expit(X[:, 0])


def logistic(nets, w, bias, **options):
    params = {"w": np.asarray(w, float), "bias": np.asarray(bias, float)}
    options = {"likelihood": "bernoulli", "batch_size": 64} | options
    return nets.model(lambda p, x: x @ p["w"] + p["bias"], params, **options)


def fitted(nets, y, trained_with=None, **options):
    reference = LogisticRegression(class_weight=trained_with).fit(X, y)
    return logistic(nets, reference.coef_[0], reference.intercept_[0], **options)


def test_a_trained_net_is_the_centre_even_if_its_labels_are_noisy(nets):
    model = fitted(nets, NOISY)
    with warnings.catch_warnings(action="error", category=UserWarning):
        idata = nets.sample_briefly(model, X, NOISY)
    assert idata.region.attrs["trained_modes"] == 0
    np.testing.assert_array_equal(idata.center["w"], [model.weights["w"]])
    with pytest.raises(ValueError, match="epochs is for training"):
        nets.sample(model, X, NOISY, epochs=1)


@pytest.mark.parametrize("w", [[-0.3, 0.2], [0.15, 0.0]], ids=["no skill", "some by luck"])
def test_an_untrained_net_is_trained_first_and_the_run_says_so(nets, w):
    model, y = logistic(nets, w, 0.1), X[:, 0] > 0
    with pytest.warns(UserWarning, match="trained first, from fresh weights"):
        idata = nets.sample_briefly(model, X, y, epochs=80, curvature=0.1, predict_at=X)
    assert idata.region.attrs["trained_modes"] == 5
    assert ev.classification_metrics(idata, y).accuracy > 0.9


def test_pretrained_layers_under_a_new_head_are_kept(nets):
    body = np.outer(RNG.normal(size=16), RNG.normal(size=16)) / 4 + 0.05 * RNG.normal(size=(16, 16))
    x = RNG.normal(size=(200, 16)).astype("f4")
    y, params = (x @ body)[:, 0] > 0, {"body": body, "head": np.zeros((16, 2))}
    model = nets.model(lambda p, x: x @ p["body"] @ p["head"], params, layers="head")
    with pytest.warns(UserWarning, match="'body', look pretrained"):
        idata = nets.sample_briefly(model, x, y, epochs=30, curvature=0.01, predict_at=x)
    np.testing.assert_allclose(idata.frozen["body"], [body], rtol=1e-6)
    assert ev.classification_metrics(idata, y).accuracy > 0.85


def test_a_checkpoints_noise_is_that_of_its_residuals(nets):
    y = X @ [3.0, -2.0] + 0.1 * RNG.normal(size=600)
    model = nets.model(lambda w, x: x @ w, np.array([3.0, -2.0]), likelihood="gaussian")
    idata = nets.sample_briefly(model, X, y)
    np.testing.assert_allclose(idata.center["sigma"], 0.1, rtol=4 / np.sqrt(2 * 512))


def test_class_weights_keep_a_nets_recall_and_their_absence_is_named(nets):
    def recall(probs):
        return (np.asarray(probs)[RARE, 1] > 0.5).mean()

    weights, options = (
        {0: 1, 1: 15},
        {"num_warmup": 5, "num_samples": 20, "thinning": 2, "predict_at": X},
    )
    model = fitted(nets, RARE, weights)
    own = recall(nets.own_probs(model, X))
    assert recall(nets.own_probs(fitted(nets, RARE), X)) < own - 0.3
    with warnings.catch_warnings(action="error", category=UserWarning):
        by_class = nets.sample(model.replace(class_weight=weights), X, RARE, **options)
        by_row = nets.sample(model, X, RARE, sample_weight=1 + 14 * RARE, **options)
    probs = by_class.predictions["probs"]
    assert recall(probs.mean(["chain", "draw"])) == pytest.approx(own, abs=0.06)
    np.testing.assert_allclose(by_row.predictions["probs"], probs, atol=1e-3)
    with pytest.warns(UserWarning, match=r"another loss.*weights were \[ *1\. *, 1[3-7]\.\d?\]"):
        nets.sample_briefly(model, X, RARE)


def test_an_array_that_does_not_move_the_output_is_refused_by_name(nets):
    params = {"used": np.ones((2, 2)), "spare": np.ones(2), "stopped": np.ones(2)}
    model = nets.model(lambda p, x: x @ p["used"] + nets.stop_gradient(p["stopped"]), params)
    with pytest.raises(ValueError, match=r"do not move the net's output.*: spare, stopped\."):
        nets.sample(model, X, NOISY)
