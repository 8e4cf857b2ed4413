"""A distilled net predicts what the mixture does, where one net can."""

import numpy as np
import pytest

from pp_bounded import evaluation as ev

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.random.default_rng(0).normal(size=(50, 2)).astype("f4")
MODES = [{"weights": np.array([[0.3, 0.0], [0.0, slope]])} for slope in (-0.4, 0.0, 1.0)]


def distilled(nets, model, draws, x=X):
    return nets.api.distill(model, draws, x, epochs=0.5, progress_bar=False, **nets.seed)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_one_classifier_gives_the_mixtures_probabilities(nets, likelihood):
    model = nets.model(lambda w, x: x @ w, np.eye(2), likelihood=likelihood)
    each, one = (
        nets.predict(model, draws, X).predictions["probs"].values
        for draws in (MODES, distilled(nets, model, MODES))
    )
    assert one.shape[:2] == (1, 1)
    errors = abs(np.concatenate([one, each]) - each.mean(axis=0)).reshape(4, -1).mean(axis=1)
    assert errors[0] < errors[1:].min() / 2


def test_one_regression_gives_the_mixtures_mean_and_takes_its_disagreement_for_noise(nets):
    model = nets.model(lambda w, x: x[:, 0] + w, np.zeros(()), likelihood="gaussian")
    modes = [{"weights": np.array(shift), "sigma": np.array(0.8)} for shift in (0.4, 1.6)]
    found = nets.predict(model, distilled(nets, model, modes), X)
    np.testing.assert_allclose(found.predictions["mu"][0, 0], X[:, 0] + 1, atol=0.05)
    np.testing.assert_allclose(ev.variance(found).total, 0.8**2 + 0.6**2, atol=0.1)


def test_one_net_and_a_likelihood_of_ones_own_are_refused(nets):
    model = nets.model(lambda w, x: x @ w, np.eye(2))
    with pytest.raises(ValueError, match="needs draws that differ"):
        distilled(nets, model, model.mode)
    own = nets.model(lambda w, x: x @ w, np.eye(2), likelihood=lambda z: nets.dist.Normal(z, 1.0))
    with pytest.raises(ValueError, match="likelihood of your own"):
        distilled(nets, own, MODES)
