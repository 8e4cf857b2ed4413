"""A net that comes trained keeps its weights, and what it learned."""

import warnings

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from pp_bounded import evaluation as ev
from pp_bounded import models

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
    np.testing.assert_array_equal(idata.posterior["w"][0, 0], model.weights["w"])
    with pytest.raises(ValueError, match="epochs is for training"):
        nets.sample(model, X, NOISY, epochs=1)


def test_weights_that_fit_no_better_than_a_constant_are_trained_on_and_the_run_says_so(nets):
    model, y = logistic(nets, [-0.3, 0.2], 0.1), X[:, 0] > 0
    with pytest.warns(UserWarning, match="no better than a constant, so training goes on"):
        idata = nets.sample_briefly(model, X, y, epochs=80, predict_at=X)
    assert idata.region.attrs["trained_modes"] == 1
    assert ev.classification_metrics(idata, y).accuracy > 0.9


def test_pretrained_layers_under_a_new_head_are_kept(nets):
    body = np.outer(RNG.normal(size=16), RNG.normal(size=16)) / 4 + 0.05 * RNG.normal(size=(16, 16))
    x = RNG.normal(size=(200, 16)).astype("f4")
    y, params = (x @ body)[:, 0] > 0, {"body": body, "head": np.zeros((16, 2))}
    model = nets.model(lambda p, x: x @ p["body"] @ p["head"], params, layers="head")
    with pytest.warns(UserWarning, match="goes on from its weights"):
        idata = nets.sample_briefly(model, x, y, epochs=30, predict_at=x)
    np.testing.assert_allclose(idata.frozen["body"], [body], rtol=1e-6)
    assert ev.classification_metrics(idata, y).accuracy > 0.85


def test_each_target_gets_the_noise_of_its_own_residuals(nets, tmp_path):
    w, sds = np.array([[3.0, 1.0], [-2.0, 1.0]]), np.array([0.1, 1.0])
    y, new_y = X @ w + sds * np.random.default_rng(1).normal(size=(2, 600, 2))
    model = nets.model(lambda w, x: x @ w, w, likelihood="gaussian")
    idata = nets.sample_briefly(model, X, y, cycle_epochs=20)
    np.testing.assert_allclose(idata.posterior["sigma"][0], [sds] * 3, rtol=4 / np.sqrt(2 * 600))
    found = nets.predict(model, idata, X).predictions.mean(["chain", "draw"])
    covered = abs(found["mu"] - new_y) < 1.645 * found["sigma"]
    np.testing.assert_allclose(covered.mean("input"), 0.9, atol=4 * np.sqrt(2 * 0.09 / 600))
    models.save(idata, tmp_path / "run.nc", model=model)
    for served in (model, nets.net(lambda w, x: x @ w, w)):
        arguments = served if isinstance(served, tuple) else [served]
        mean = models.load_predictor(tmp_path / "run.nc", *arguments)(X).mean
        np.testing.assert_allclose(mean, found["mu"], atol=1e-4)
    mode = nets.train(model, X, y, epochs=60, learning_rate=0.1)
    np.testing.assert_allclose(model.replace(mode=mode).weights["sigma"], sds, rtol=0.15)


def test_class_weights_keep_a_nets_recall(nets):
    def recall(probs):
        return (np.asarray(probs)[RARE, 1] > 0.5).mean()

    weights, options = (
        {0: 1, 1: 15},
        {"cycles": 2, "cycle_epochs": 30, "beta": 1, "predict_at": X},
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
    # Without its weights the net fits worse than a constant, but it is still taken as trained.
    assert nets.sample_briefly(model, X, RARE).region.attrs["trained_modes"] == 0


def test_an_array_that_does_not_move_the_output_is_refused_by_name(nets):
    params = {"used": np.ones((2, 2)), "spare": np.ones(2), "stopped": np.ones(2)}
    model = nets.model(lambda p, x: x @ p["used"] + nets.stop_gradient(p["stopped"]), params)
    with pytest.raises(ValueError, match=r"do not move the net's output.*: spare, stopped\."):
        nets.sample(model, X, NOISY)


def priced(nets):
    """A checkpoint for two targets in large units, its means, and two sets of targets."""
    w, sds = np.array([[3e4, 1e4], [-2e4, 1e4]]), np.array([2e4, 1e3])
    y, new_y = X @ w + sds * np.random.default_rng(1).normal(size=(2, 600, 2))
    return nets.model(lambda w, x: x @ w, w, likelihood="gaussian"), X @ w, y, new_y


def test_a_checkpoint_predicts_its_means_and_no_made_up_noise(nets, tmp_path):
    model, means, y, _ = priced(nets)
    with pytest.warns(UserWarning, match="no noise of its own"):
        found = nets.predict(model, model.mode, X)
    np.testing.assert_allclose(found.predictions["mu"][0, 0], means, atol=0.1)
    with pytest.raises(ValueError, match="noise sd is missing"):
        ev.regression_metrics(found, y)

    models.save(found, tmp_path / "run.nc", model=model)
    for serve in (
        lambda: nets.api.as_predictor(model, model.mode),
        lambda: models.load_predictor(tmp_path / "run.nc", model),
    ):
        with pytest.warns(UserWarning, match="no noise of its own"):
            prediction = serve()(X)
        np.testing.assert_allclose(prediction.mean, means, atol=0.1)
        assert prediction.total is prediction.aleatoric is None
    rule = ev.conformal(found, y, sigma=1e4)
    with pytest.raises(ValueError, match="needs the noise"):
        nets.api.as_predictor(model, model.mode, conformal=rule)


def test_held_out_rows_give_a_checkpoint_its_noise(nets):
    model, _, y, new_y = priced(nets)
    calibrated = nets.api.best_draws(model, model.mode, (X, y), count=1, progress_bar=False)
    found = nets.predict(model, calibrated, X).predictions.isel(chain=0, draw=0)
    covered = abs(found["mu"] - new_y) < 1.645 * found["sigma"]
    np.testing.assert_allclose(covered.mean("input"), 0.9, atol=4 * np.sqrt(2 * 0.09 / 600))


def test_rows_that_are_learned_by_heart_are_not_taken_to_show_the_noise(nets):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 30)).astype("f4"), rng.normal(size=20).astype("f4")
    model = nets.model(lambda w, x: x @ w, np.linalg.lstsq(x, y)[0], likelihood="gaussian")
    with pytest.raises(ValueError, match=r"learned its 20 rows by heart.*held_out"):
        nets.sample_briefly(model, x, y)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="by heart"):
        nets.sample_briefly(model, x, y + 0.05 * rng.normal(size=20))


def test_a_close_fit_by_few_weights_does_show_the_noise(nets):
    y = X @ [3.0, -2.0] + 0.01 * np.random.default_rng(1).normal(size=600)
    model = nets.model(lambda w, x: x @ w, np.array([3.0, -2.0]), likelihood="gaussian")
    with warnings.catch_warnings(action="ignore", category=models.NoGainWarning):
        sigma = nets.sample_briefly(model, X, y).posterior["sigma"][0, 0]
    np.testing.assert_allclose(sigma, 0.01, rtol=4 / np.sqrt(2 * 600))
