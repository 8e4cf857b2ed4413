"""``fit_novelty`` from the fit to the served flag, in both back ends."""

from types import SimpleNamespace

import numpy as np
import pytest

from pp_bounded import evaluation as ev
from pp_bounded import models
from pp_bounded._io.inference_data import groups_of
from pp_bounded.models._serving.detector import Detector

RNG = np.random.default_rng(0)
# Three classes, near a subspace of 6 dimensions in 100: wider than the sketch.
BASIS = np.linalg.qr(RNG.normal(size=(100, 100)))[0].astype(np.float32)
CENTRES = 4 * np.eye(3, 6)


def inputs(count, noise=0.1, seed=0):
    rng = np.random.default_rng([seed, count])
    signal = CENTRES[rng.integers(3, size=count)] + rng.normal(size=(count, 6))
    return (np.c_[signal, noise * rng.normal(size=(count, 94))] @ BASIS).astype(np.float32)


def weights(seed):
    rng = np.random.default_rng(seed)
    first = BASIS.T[:, :6] @ (np.eye(6, 8) + 0.1 * rng.normal(size=(6, 8)))
    return {"first": first.astype(np.float32), "second": np.eye(8, 3, dtype=np.float32)}


def fit(nets, model, draws, x, **options):
    return nets.api.fit_novelty(model, draws, x, progress_bar=False, **options)


@pytest.fixture(scope="module")
def run(nets):
    def apply(params, x):
        return nets.nn.relu(x @ params["first"]) @ params["second"]

    model = nets.model(apply, weights(0))
    modes = [models.Mode(weights(seed), {}) for seed in (0, 1)]
    idata = fit(nets, model, modes, inputs(1024), held_out=inputs(512))
    predict = lambda x, draws=idata: nets.predict(model, draws, x)  # noqa: E731
    return SimpleNamespace(
        apply=apply, model=model, modes=modes, idata=idata, predict=predict,
        threshold=ev.ood_threshold(predict(inputs(512)), 0.05),
    )  # fmt: skip


def test_a_threshold_set_on_the_held_out_rows_keeps_its_rate_of_false_alarms(run):
    assert run.threshold.score == "novelty"
    # The rate's sd is 0.01 from the threshold's 512 rows, and 0.005 from these.
    assert run.threshold.flags(run.predict(inputs(2048))).mean() == pytest.approx(0.05, abs=0.03)


def test_each_layers_score_is_minus_the_logarithm_of_a_p_value(run):
    scores = ev.novelty(run.predict(inputs(2048)), by="layer")
    np.testing.assert_allclose((scores > -np.log(0.2)).mean("input"), 0.2, atol=0.06)


@pytest.mark.parametrize("noise", [0.0, 0.2], ids=["too little", "too much"])
def test_spread_that_the_outputs_ignore_is_strange_and_blamed_on_its_layer(run, noise):
    ordinary, strange = run.predict(inputs(256)), run.predict(inputs(256, noise, seed=1))
    assert ev.ood_auc(ev.entropy(ordinary).total, ev.entropy(strange).total) < 0.6
    assert ev.ood_auc(ordinary, strange) > 0.98
    blame = ev.novelty(strange, by="layer").median("input")
    assert blame.sel(layer="first") > 5 > 2 > blame.sel(layer="second")


def test_unscaled_inputs_are_flagged_although_the_net_is_surer_of_them(run):
    predictions = run.predict(255 * inputs(256))
    assert ev.entropy(predictions).total.median() < 1e-6
    assert run.threshold.flags(predictions).all()


def test_an_input_between_the_classes_is_strange_by_its_entropy(run):
    x = inputs(256) @ BASIS.T
    x[:, :3] = x[:, :3].mean(axis=1, keepdims=True)
    ordinary, between = run.predict(inputs(256, seed=1)), run.predict(x @ BASIS)
    by_entropy = ev.ood_auc(ev.entropy(ordinary).total, ev.entropy(between).total)
    assert ev.ood_auc(ordinary, between) > by_entropy - 0.05 > 0.9


def test_the_sketch_gives_the_leverage_of_the_whole_second_moment(run):
    x, large = inputs(128), inputs(20_000).astype(float)
    moment = large.T @ large / len(large)
    damped = moment + 3e-3 * np.trace(moment) / 100 * np.eye(100)
    exact = np.einsum("ni,ij,nj->n", x, np.linalg.inv(damped), x)
    detector = Detector.read(run.model, groups_of(run.idata))
    batch = run.model._read(x, None).inputs
    net = run.model._like_own({name: value[None] for name, value in weights(0).items()})
    found = detector.watchers[0].features(run.model, detector.layers, net, {}, batch)[1]
    ratios = np.expm1(np.asarray(found))[:, 0, :4].sum(axis=1) / exact
    # Inverting a moment of 512 rows in 100 dimensions overstates by up to 100 / 412.
    assert 1 < ratios.mean() < 1.25
    assert ratios.std() < 0.1


def test_a_saved_predictor_scores_and_flags_as_predict_does(nets, run, tmp_path):
    x = np.concatenate([inputs(64), inputs(64, 0.2)])
    expected = run.predict(x)
    models.save(run.idata, tmp_path / "run.nc", model=run.model, threshold=run.threshold)
    predictor = models.load_predictor(tmp_path / "run.nc", *nets.net(run.apply, weights(7)))
    _, _, _, _, flagged = prediction = predictor(x)
    np.testing.assert_allclose(prediction.novelty, ev.novelty(expected), rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(flagged, run.threshold.flags(expected))

    models.save(expected, tmp_path / "predictions.nc")
    loaded = models.load(tmp_path / "predictions.nc")
    assert ev.novelty(loaded, by="layer").equals(ev.novelty(expected, by="layer"))
    assert ev.novelty(run.predict(x, loaded)).equals(ev.novelty(expected))


def test_choosing_chains_leaves_the_layers_scores_as_they_were(run):
    x = inputs(128)
    whole, part = run.predict(x), run.predict(x, run.idata.isel(chain=[1]))
    np.testing.assert_allclose(*(ev.novelty(p, by="layer").median() for p in (whole, part)), 0.1)
    served = models.as_predictor(run.model, run.idata.isel(chain=[1]))(x)
    np.testing.assert_allclose(served.mean, part["predictions"]["probs"][0, 0], atol=1e-6)
    np.testing.assert_allclose(served.novelty, ev.novelty(part), rtol=1e-3, atol=1e-3)


def test_only_the_chosen_layers_are_watched(nets, run):
    idata = fit(nets, run.model, run.modes[0], inputs(256), layers="second")
    assert list(idata["novelty_detector"]["layer"]) == ["second"]
    with pytest.raises(ValueError, match="unknown layer 'third'"):
        fit(nets, run.model, run.modes, inputs(256), layers="third")


def test_the_axes_do_not_tell_which_rows_were_in_a_small_and_wide_training_set(nets):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(300, 1000)) + 3 * rng.normal(size=(300, 1))).astype(np.float32)
    model = nets.model(lambda w, x: x @ w, rng.normal(size=(1000, 2)) / 100)
    idata = fit(nets, model, model.mode, x[:100], held_out=x[100:200])
    axes = idata["novelty_detector"]["axes.0"].values[0]
    # The one direction that all rows share is kept. With all 64 axes, a member's share would be 1.
    assert np.count_nonzero(axes.any(axis=0)) == 1
    noise = x - x.mean(axis=1, keepdims=True)
    assert (np.square(noise @ axes).sum(1) / np.square(noise).sum(1)).max() < 0.01


def test_false_alarms_are_as_frequent_for_short_sequences_as_for_long_ones():
    rng = np.random.default_rng(0)
    params = {"words": rng.normal(size=(50, 8)), "mix": rng.normal(size=(8, 8)) / 3}

    def apply(p, tokens, mask):
        hidden = abs(p["words"][tokens] @ p["mix"]) * mask[..., None]
        return hidden.sum(1) / mask.sum(1, keepdims=True) @ p["mix"][:, :3]

    def texts(count):
        lengths = np.sort(np.geomspace(3, 60, count).astype(int))
        return rng.integers(50, size=(count, 60)), np.arange(60) < lengths[:, None]

    model, held_out, quiet = models.as_model(apply, params), texts(4000), {"progress_bar": False}
    idata = models.fit_novelty(model, model.mode, texts(2000), held_out=held_out, **quiet)
    threshold = ev.ood_threshold(models.predict(model, idata, held_out, **quiet), 0.05)
    flags = threshold.flags(models.predict(model, idata, texts(10_000), **quiet))
    # A fifth's rate has an sd of 0.005 from its new rows, and 0.007 from its held-out ones.
    np.testing.assert_allclose(flags.values.reshape(5, -1).mean(axis=1), 0.05, atol=0.025)


def test_an_unseen_class_is_strange_although_each_layers_leverage_is_ordinary(nets):
    rng = np.random.default_rng(0)

    def near(corners, count):
        x = 3 * corners[rng.integers(len(corners), size=count)] + rng.normal(size=(count, 16))
        return x.astype(np.float32)

    seen, unseen = rng.choice([-1, 1], size=(2, 40, 16))
    model = nets.model(lambda w, x: x @ w, 3.0 * seen.T)
    idata = fit(nets, model, model.mode, near(seen, 1024), held_out=near(seen, 512))
    inside, outside = (nets.predict(model, idata, near(c, 256)) for c in (seen, unseen))
    assert ev.ood_auc(inside, outside) > 0.99


def test_each_mode_is_watched_with_its_own_frozen_arrays(nets, run):
    model = run.model.replace(layers="second")
    modes = [
        models.Mode(*({name: weights(s)[name]} for name in ("second", "first"))) for s in (0, 1)
    ]
    idata, x = fit(nets, model, modes, inputs(1024), held_out=inputs(512)), inputs(128)
    expected = ev.novelty(run.predict(x))
    np.testing.assert_allclose(ev.novelty(nets.predict(model, idata, x)), expected, atol=1e-3)


def test_a_single_regression_net_flags_both_far_sides_and_not_the_centre(nets):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(1, 8)), "b": rng.normal(size=8), "v": rng.normal(size=8)}
    model = nets.model(
        lambda p, x: nets.nn.tanh(x @ p["w"] + p["b"]) @ p["v"], params, likelihood="gaussian"
    )
    idata = fit(nets, model, model.mode, rng.normal(size=(900, 1)).astype(np.float32))
    x = np.array([[-8.0], [0.0], [8.0]], np.float32)
    scores = ev.novelty(nets.predict(model, idata, x)).values
    assert scores[1] < -np.log(0.05)
    assert scores[[0, 2]].min() > -np.log(0.005)
    np.testing.assert_allclose(nets.api.as_predictor(model, idata).novelty(x), scores, rtol=0.01)


def test_classes_that_are_never_predicted_in_training_are_scored_too(nets):
    params = {"w": np.eye(3, dtype=np.float32)}
    model, x = nets.model(lambda p, x: x @ p["w"], params), RNG.normal(size=(200, 3)) - [0, 0, 9]
    idata = fit(nets, model, model.mode, x.astype(np.float32))
    predictions = nets.predict(model, idata, np.array([[0, 0, 30]], np.float32))
    assert predictions["predictions"]["probs"].values.argmax() == 2
    assert 4 < ev.novelty(predictions).item() < np.inf


def test_bad_calls_say_what_to_do(nets, run, tmp_path):
    x, model = inputs(128), run.model
    with pytest.raises(ValueError, match="at least 40 rows in x"):
        fit(nets, model, run.modes, x[:39], held_out=x)
    with pytest.raises(ValueError, match="Give the inputs alone"):
        fit(nets, model, run.modes, x, held_out=(x, np.zeros(128)))
    with pytest.raises(ValueError, match="NaN or infinity, first in row 0"):
        fit(nets, model, run.modes, x, held_out=x * np.nan)
    without = run.predict(x, run.modes)
    with pytest.raises(ValueError, match=r"Call idata = fit_novelty"):
        ev.novelty(without)
    with pytest.raises(ValueError, match="Only one of inside and outside"):
        ev.ood_auc(without, run.predict(x))
    with pytest.raises(ValueError, match="cannot score novelty"):
        nets.api.as_predictor(model, run.modes).novelty(x)
    with pytest.raises(ValueError, match="threshold is one of novelty"):
        nets.api.as_predictor(model, run.modes, threshold=run.threshold)
    with pytest.raises(ValueError, match="threshold is one of novelty"):
        models.save(without, tmp_path / "run.nc", threshold=run.threshold)
    layerless = nets.model(lambda scale, x: x * scale, np.ones(100, np.float32))
    with pytest.raises(ValueError, match="multiplies no input by a matrix"):
        fit(nets, layerless, layerless.mode, x)
