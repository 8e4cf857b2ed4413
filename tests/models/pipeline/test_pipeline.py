import warnings

import jax
import numpy as np
import pytest
from back_ends import Jax
from flax import nnx
from scipy import stats
from targets import INF

from pp_bounded import BoundedMALA, InexactWarning, ModeWarning, diagnose, resample
from pp_bounded import evaluation as ev
from pp_bounded.models import (
    MLP,
    GaussianPrior,
    Mode,
    NoGainWarning,
    as_model,
    choose_settings,
    fine_tune,
    predict,
    sample_net,
    train,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
QUIET = {"key": KEY, "progress_bar": False}


def moons(count):
    y = RNG.integers(2, size=count)
    angle = RNG.uniform(0, np.pi, count) + np.pi * y
    return np.c_[np.cos(angle) + y, np.sin(angle) + y / 2] + RNG.normal(0, 0.15, (count, 2)), y


(X, Y), (X_TEST, Y_TEST) = moons(400), moons(200)


@pytest.fixture(scope="module")
def model():
    return as_model(MLP([2, 16, 2], key=KEY))


@pytest.fixture(scope="module")
def idata(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error", InexactWarning)
        return sample_net(
            model, X, Y, modes=2, chains_per_mode=2, predict_at=X_TEST, held_out=(X_TEST, Y_TEST),
            mode_weights="stacking", preset="steady", **QUIET,
        )  # fmt: skip


def test_in_a_steady_run_the_draws_stay_inside_the_wall_and_predict_well(model, idata):
    with warnings.catch_warnings(action="ignore", category=NoGainWarning):
        first = sample_net(model, X, Y, modes=2, cycles=1, cycle_epochs=1, **QUIET).posterior
    mode = {name: first[name].values[0, 0] for name in model.weights}
    typical = np.median([own.std() for own in mode.values() if own.ndim == 2])
    squares = sum(
        ((idata.posterior[name].values[0] - own) ** 2).reshape(10, -1).sum(axis=1)
        / (own.std() if own.ndim == 2 else max(own.std(), typical)) ** 2
        for name, own in mode.items()
    )
    assert 0.15 < np.sqrt(squares / 82).min() <= np.sqrt(squares / 82).max() <= 0.25 + 1e-4
    assert "Langevin dynamics on batches, with a wall at beta = 0.25" in str(diagnose(idata))
    assert idata.posterior["mode"].values.tolist() == [0, 0, 1, 1]
    assert idata.posterior.attrs["exact"] == idata.predictions.attrs["exact"] == 0
    assert "fine_tuned" not in idata.posterior.attrs
    assert ev.classification_metrics(idata, Y_TEST).accuracy > 0.95
    assert ev.entropy(idata.predictions["probs"][:1])["epistemic"].max() > 1e-3
    assert resample(idata, seed=0).predictions["probs"].shape[0] == 1


def test_predictions_made_while_sampling_are_those_of_the_kept_weights(model, idata):
    probs = idata.predictions["probs"]
    again = predict(model, idata, X_TEST, progress_bar=False).predictions["probs"]
    np.testing.assert_allclose(probs, again, atol=1e-6)
    np.testing.assert_array_equal(probs["chain_weight"], again["chain_weight"])
    chosen = probs.values[..., np.arange(200), Y_TEST]
    np.testing.assert_allclose(idata.held_out["y"], np.log(chosen), atol=1e-4)
    # No other split between the two modes predicts the held-out labels better.
    by_mode, first = chosen.reshape(2, -1, 200).mean(axis=1), 2 * float(probs["chain_weight"][0])
    scores = [np.log([w, 1 - w] @ by_mode).mean() for w in (first, *np.linspace(0, 1, 21))]
    assert scores[0] >= max(scores) - 1e-5


def test_fine_tuning_trains_chosen_draws_and_marks_them(model, idata):
    tuned = fine_tune(model, idata, X, Y, num_draws=2, epochs=20, **QUIET)
    assert tuned.posterior.attrs["fine_tuned"] == 1
    assert tuned.posterior["draw"].values.tolist() == [4, 9]
    assert not hasattr(tuned, "predictions")
    assert "no longer posterior draws" in str(diagnose(tuned))
    assert "fine_tuned" not in idata.posterior.attrs

    def energy(draws):
        probs = predict(model, draws, X, progress_bar=False).predictions["probs"].sel(draw=[4, 9])
        weights = [draws.posterior[name].sel(draw=[4, 9]).values for name in model.weights]
        prior = sum((w**2).reshape(4, 2, -1).sum(axis=-1) / 2 for w in weights)
        return prior - np.log(probs.values[..., np.arange(400), Y]).sum(axis=-1)

    assert np.all(energy(tuned) < energy(idata))
    with pytest.raises(ValueError, match="only 10 draws"):
        fine_tune(model, idata, X, Y, num_draws=11, **QUIET)


def test_the_paper_preset_is_algorithm_1(model):
    with pytest.warns(InexactWarning):
        idata = sample_net(model, X, Y, preset="paper", modes=1, **QUIET)
    settings = {
        "beta": 2, "region": "ball", "curvature": "diagonal", "boundary": "project", "num_steps": 1,
        "correction": "batch", "adapt_step_size": 0, "adapt_mass_matrix": 0, "exact": 0,
    }  # fmt: skip
    assert settings.items() <= idata.region.attrs.items()
    assert idata.posterior["output.bias"].shape == (1, 5, 2)
    assert idata.posterior.attrs["fine_tuned"] == 1
    sigma = np.concatenate([idata.scale[name].values.ravel() for name in model.weights])
    assert sigma.max() <= 1 + 1e-6
    assert idata.region["radius"] == pytest.approx(2 * np.linalg.norm(sigma), rel=1e-5)
    # 400 accepted steps of ε·η in 82 dimensions.
    assert idata.region["path"] == pytest.approx(1e-6 * (400 * 82) ** 0.5, rel=0.03)
    assert not diagnose(idata).moved


LINE_X = RNG.normal(size=(600, 2))
LINE_Y = LINE_X @ [1.5, -1] + RNG.normal(size=600)


def line(nets, scale=1.0):
    """A linear model that holds its posterior mean, and the posterior's sds."""
    covariance = np.linalg.inv(LINE_X.T @ LINE_X + np.eye(2) / scale**2)
    params = {"w": covariance @ LINE_X.T @ LINE_Y}
    model = nets.model(
        lambda p, x: x @ p["w"],
        params,
        likelihood="gaussian",
        sigma=1.0,
        prior=GaussianPrior(scale),
    )
    return model, params["w"], np.sqrt(np.diag(covariance))


def test_the_steady_chain_without_a_wall_samples_the_posterior(nets, tmp_path):
    model, mean, sd = line(nets)
    model = model.replace(batch_size=300)
    options = {"preset": "steady", "beta": INF, "num_warmup": 10, "thinning": 10}
    idata = nets.sample(model, LINE_X, LINE_Y, num_samples=1000, **options)
    # A draw is 200 steps, and the energy's memory 250, so 100 draws are worth about 40.
    z = (idata.posterior["w"].values[0] - mean) / sd
    assert abs(z.mean(axis=0)).max() < 4 / np.sqrt(40)
    assert np.mean(z**2) == pytest.approx(1, abs=4 * np.sqrt(2 / (2 * 40)))
    stored = nets.sample(model, LINE_X, LINE_Y, num_samples=20, checkpoint=tmp_path, **options)
    np.testing.assert_array_equal(stored.posterior["w"], idata.posterior["w"][:, :2])


def test_the_prior_scale_and_beta_are_chosen_on_validation_data():
    model, mean, _ = line(Jax())
    x = RNG.normal(size=(300, 2))
    y = x @ [1.5, -1] + RNG.normal(size=300)
    choice = choose_settings(
        model, LINE_X, LINE_Y, held_out=(x, y), prior_scales=[0.01, 1.0], betas=[30.0],
        preset="steady", **QUIET,
    )  # fmt: skip
    assert (choice.prior.scale, choice.beta) == (1.0, 30.0)
    exact = -stats.norm(x @ mean).logpdf(y).mean()
    assert float(choice.nll.sel(prior_scale=1.0, beta=30.0)) == pytest.approx(exact, abs=0.01)
    assert choice.nll.sel(prior_scale=0.01, beta=30.0) > exact + 0.05


def normalised():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return as_model(nnx.Sequential(*layers, nnx.tanh, nnx.Linear(4, 2, rngs=rngs)))


def test_batch_norm_statistics_travel_with_their_mode_and_a_broken_mode_is_lost_alone():
    model = normalised()
    modes = [
        train(model, X, Y, key=jax.random.key(i), epochs=20, progress_bar=False) for i in (1, 2)
    ]
    variance = next(name for name in model.frozen if "var" in name)
    broken = Mode(
        {n: -5 * w for n, w in modes[0].weights.items()}, modes[0].frozen | {variance: -np.ones(4)}
    )
    with pytest.warns(ModeWarning, match="Mode 2 is left out"):
        idata = sample_net(
            model, X, Y, modes=[modes[0], broken, modes[1]], predict_at=X_TEST, cycle_epochs=2,
            **QUIET,
        )  # fmt: skip
    assert not set(idata.posterior.data_vars) & set(model.frozen)
    np.testing.assert_array_equal(idata.frozen[variance], [m.frozen[variance] for m in modes])
    again = predict(model, idata, X_TEST, progress_bar=False)
    np.testing.assert_allclose(idata.predictions["probs"], again.predictions["probs"], atol=1e-6)

    tuned = fine_tune(model, idata, X, Y, num_draws=2, **QUIET)
    assert tuned.frozen[variance].shape == (2, 2, 4)
    assert np.ptp(tuned.frozen[variance].values, axis=1).min() > 0
    assert np.isfinite(predict(model, tuned, X_TEST, progress_bar=False).predictions["probs"]).all()


def test_cycles_give_each_draw_its_own_statistics_and_choose_beta_from_a_table():
    model = normalised()
    mode = train(model, X, Y, key=KEY, epochs=20, progress_bar=False)
    options = {"modes": mode, "cycles": 2, "cycle_epochs": 30, **QUIET}
    idata = sample_net(model, X[:384], Y[:384], beta=1, predict_at=X_TEST, **options)
    kernels, biases = (idata.posterior[f"layers.0.{n}"].values[0] for n in ("kernel", "bias"))
    means = idata.frozen["layers.1.mean"].values[0]
    np.testing.assert_array_equal(means[0], mode.frozen["layers.1.mean"])
    np.testing.assert_allclose(means[1:], (X[:384].mean(0) @ kernels + biases)[1:], atol=1e-5)
    again = predict(model, idata, X_TEST, progress_bar=False)
    np.testing.assert_allclose(idata.predictions["probs"], again.predictions["probs"], atol=1e-6)

    options["held_out"] = X_TEST, Y_TEST
    choice = choose_settings(model, X[:384], Y[:384], betas=[0.01, 1.0], **options)
    chosen = sample_net(model, X[:384], Y[:384], beta=choice.beta, **options)
    assert choice.nll.min() == pytest.approx(chosen.held_out.attrs["nll"])
    assert choice.nll.max() > choice.nll.min()


def test_only_predictions_are_kept_on_request():
    trained = as_model(MLP([2, 8, 1], key=KEY), likelihood="gaussian", layers="output")
    idata = sample_net(
        trained, X[:50], Y[:50], modes=1, predict_at=X_TEST, keep_weights=False, cycles=2,
        **QUIET,
    )  # fmt: skip
    assert not hasattr(idata, "posterior")
    assert idata.predictions["mu"].shape == idata.predictions["sigma"].shape == (1, 3, 200)
    assert idata.predictions["mu"].std("draw").min() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "fast"}, "'cycles', 'steady', 'paper'"),
        ({"modes": 0}, "modes"),
        ({"modes": []}, "empty list"),
        ({"modes": {"w": 1}}, "does not fit"),
        ({"keep_weights": False}, "nothing would be kept"),
        ({"mode_weights": "stacking"}, "needs data"),
        ({"held_out": X}, r"\(x, y\)"),
        ({"held_out": (X, Y + 1)}, "label 2"),
        ({"predict_at": X[:0]}, "empty"),
        ({"predict_at": np.ones((3, 5))}, "2 features"),
        ({"preset": "paper", "center": {}}, "centred on the modes"),
        ({"bta": 1}, "bta"),
        ({"beta": -1}, "beta must be positive"),
        ({"mode_weights": "evidence"}, "one of .'equal', 'stacking'. or"),
        ({"cycles": 10**10}, r"TB.*keep_weights=False"),
    ],
)
def test_bad_requests_are_refused_before_training(model, options, message, monkeypatch):
    monkeypatch.setattr("pp_bounded.models._pipeline.training.Training.run", None)
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        sample_net(model, X, Y, **QUIET | {"modes": 2} | options)


def test_labels_out_of_range_are_refused_by_plain_mcmc_too(model):
    with pytest.raises(ValueError, match="label -1"):
        BoundedMALA(model).init(KEY, 0, None, (X, Y - 1))
