"""A classifier's outputs are read as its author meant them."""

import numpy as np
import pytest
from scipy import special

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(12, 2)).astype("f4"), RNG.normal(size=(2, 3)).astype("f4")
Y = np.arange(12) % 3

ENDINGS = {
    "softmax": lambda nets, z: nets.nn.softmax(z, -1),
    "log-softmax": lambda nets, z: nets.nn.log_softmax(z, -1),
    "exp of log-softmax": lambda nets, z: nets.xp.exp(nets.nn.log_softmax(z, -1)),
    "sigmoids": lambda nets, z: nets.nn.sigmoid(z),
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_last_activation_changes_nothing_even_where_the_net_is_surely_wrong(nets, ending):
    model, x = nets.model(lambda w, x: ending(nets, x @ w), W), 100 * X
    expected = special.log_softmax(x @ W, 1)
    assert expected.min() < -110, "Such a probability is zero in float32."
    assert nets.log_likelihood(model, x, Y) == pytest.approx(expected[range(12), Y].sum(), rel=1e-5)
    np.testing.assert_allclose(nets.own_probs(model, X), special.softmax(X @ W, 1), rtol=1e-5)


@pytest.mark.parametrize(
    ("ending", "reach"),
    [
        (lambda nets, z: nets.nn.sigmoid(z).squeeze(-1), 100),
        (lambda nets, z: 1 / (1 + nets.xp.exp(-z)), 1),
        (lambda nets, z: -nets.xp.log1p(nets.xp.exp(-z)), 1),
    ],
    ids=["sigmoid", "by hand", "log sigmoid"],
)
def test_a_probability_of_yes_gives_the_likelihood_of_its_logit(nets, ending, reach):
    model = nets.model(lambda w, x: ending(nets, x @ w), W[:, :1], likelihood="bernoulli")
    expected = special.log_expit(np.where(Y > 0, 1, -1) * (reach * X @ W[:, 0])).sum()
    assert nets.log_likelihood(model, reach * X, Y > 0) == pytest.approx(expected, rel=1e-4)


def test_logits_that_look_like_probabilities_by_chance_stay_logits(nets):
    params = {"w": np.zeros((2, 2)), "bias": np.array([0.3, 0.7])}
    model = nets.model(lambda p, x: x @ p["w"] + p["bias"], params)
    np.testing.assert_allclose(nets.own_probs(model, X)[0], special.softmax([0.3, 0.7]), rtol=1e-6)


def test_training_through_a_softmax_finds_the_same_weights(nets):
    plain, soft = (
        nets.train(nets.model(apply, W), X, Y, start={"weights": W}, epochs=20).weights["weights"]
        for apply in (lambda w, x: x @ w, lambda w, x: nets.nn.softmax(x @ w, -1))
    )
    assert abs(np.asarray(plain) - W).max() > 0.01
    np.testing.assert_allclose(soft, plain, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        ((3, 4, 5), 1, {}),
        ((4, 5, 3), -1, {}),
        ((5, 3), -1, {}),
        ((3, 5), 1, {}),
        ((3, 3), 1, {"class_axis": 1}),
    ],
    ids=["image", "channels last", "tokens", "signal", "square"],
)
def test_the_classes_are_on_the_axis_that_the_labels_lack(nets, shape, axis, options):
    x = RNG.normal(size=(6, *shape)).astype("f4")
    log_probs = np.moveaxis(special.log_softmax(x, axis), axis, -1)
    y = RNG.integers(3, size=log_probs.shape[:-1])
    y[0, 0] = -100
    chosen = np.take_along_axis(log_probs, np.maximum(y, 0)[..., None], -1)[..., 0]
    for labels, expected in [
        (y, chosen[y >= 0].sum()),
        (np.moveaxis(np.eye(3)[np.maximum(y, 0)], -1, axis), chosen.sum()),
    ]:
        model = nets.model(lambda w, x: w * x, np.ones(()), **options)
        assert nets.log_likelihood(model, x, labels) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(nets.own_probs(model, x), np.exp(log_probs), rtol=1e-5)
