"""The default recipe, in both back ends."""

import inspect
import itertools
import re
import warnings

import numpy as np
import pytest
from scipy import special
from sklearn.datasets import load_digits

from pp_bounded import diagnose, models
from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import groups_of
from pp_bounded.models import GaussianPrior, NoGainWarning, best_draws
from pp_bounded.models._pipeline.training import Training

pytestmark = pytest.mark.usefixtures("quick_compilation")

IMAGES, LABELS = load_digits(return_X_y=True)
TRAIN, HELD_OUT, TEST = (
    ((IMAGES[rows] / 16).astype("f4"), LABELS[rows])
    for rows in np.split(np.random.default_rng(0).permutation(len(LABELS)), [400, 700])
)
SHORT = {"cycles": 2, "cycle_epochs": 8}


def dense(nets, sizes, **options):
    rng, params = np.random.default_rng(0), {}
    for i, (a, b) in enumerate(itertools.pairwise(sizes)):
        params |= {f"w{i}": rng.normal(0, a**-0.5, (a, b)), f"b{i}": rng.normal(0, 0.3, b)}

    def apply(p, x):
        for i in range(len(sizes) - 1):
            x = (nets.nn.relu(x) if i else x) @ p[f"w{i}"] + p[f"b{i}"]
        return x

    return nets.model(apply, params, **options)


def trained(nets, model, data, epochs, rate=0.03):
    """As by an owner who used no weight decay."""
    free = model.replace(prior=GaussianPrior(1e5))
    mode = nets.train(free, *data, start=model.mode, epochs=epochs, learning_rate=rate)
    return model.replace(mode=mode)


def nll(nets, model, draws, data):
    return ev.classification_metrics(nets.predict(model, draws, data[0]), data[1]).nll


@pytest.fixture(scope="module")
def model(nets):
    return trained(nets, dense(nets, [64, 24, 10]), TRAIN, epochs=60, rate=0.1)


@pytest.fixture(scope="module")
def idata(nets, model):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return nets.sample(model, *TRAIN, beta=1, cycles=5, cycle_epochs=40)


@pytest.fixture(scope="module")
def tuned(nets, model):
    return nets.sample(
        model, *TRAIN, held_out=HELD_OUT, predict_at=TEST[0], cycles=6, cycle_epochs=40
    )


def test_the_draws_predict_better_than_their_checkpoint_and_are_marked(nets, model, idata):
    assert nll(nets, model, idata, TEST) < 0.9 * nll(nets, model, model.mode, TEST)
    assert idata.region.attrs["preset"] == "cycles"
    assert idata.posterior.attrs["exact"] == idata.region.attrs["exact"] == 0
    assert idata.cycles["steps"].values.tolist() == [[0] + [250] * 5]


def test_the_first_draw_is_the_checkpoint_and_the_others_lie_by_the_wall(model, idata):
    weights = {name: np.asarray(value) for name, value in model.weights.items()}
    typical = np.median([weights["w0"].std(), weights["w1"].std()])
    squares = 0
    for name, own in weights.items():
        unit = own.std() if own.ndim == 2 else max(own.std(), typical)
        np.testing.assert_array_equal(idata.posterior[name][0, 0], own)
        squares += (((idata.posterior[name].values[0] - own) / unit) ** 2).reshape(6, -1).sum(1)
    distances = np.sqrt(squares / sum(own.size for own in weights.values()))
    assert 0.9 < distances[1:].min() <= distances.max() <= 1 + 1e-4


def test_without_a_wall_the_last_draw_has_forgotten_its_checkpoint(nets, model, idata):
    def likeness(run):
        own, draw = run.posterior["w0"].values[0, [0, -1]].reshape(2, -1)
        return np.corrcoef(own, draw)[0, 1]

    free = nets.sample(model, *TRAIN, radius=float("inf"), cycles=5, cycle_epochs=40)
    assert abs(likeness(free)) < 0.15 < 0.4 < likeness(idata)


def test_held_out_data_calibrates_the_mixture_wherever_it_predicts(nets, model, tuned, tmp_path):
    record = tuned.held_out.attrs
    assert record["nll"] < record["calibrated_checkpoint_nll"] < record["checkpoint_nll"]
    assert record["nll"] == pytest.approx(nll(nets, model, tuned, HELD_OUT), rel=1e-4)
    assert record["checkpoint_nll"] == pytest.approx(nll(nets, model, model.mode, HELD_OUT), 1e-4)
    pointwise = special.logsumexp(tuned.held_out["y"][0], axis=0) - np.log(7)
    assert -pointwise.mean() == pytest.approx(record["nll"], rel=1e-5)
    assert tuned.cycles["flight"].values[0, 1:3].tolist() == [1.1, 0.3]
    assert tuned.region.attrs["beta"] == 2

    probs = nets.predict(model, tuned, TEST[0]).predictions["probs"]
    np.testing.assert_allclose(tuned.predictions["probs"], probs, atol=1e-5)
    models.save(tuned, tmp_path / "run.nc", model=model)
    served = models.load_predictor(tmp_path / "run.nc", model)(TEST[0]).mean
    np.testing.assert_allclose(served, probs.mean(["chain", "draw"]), atol=1e-5)


def test_if_sampling_does_not_help_the_result_is_the_calibrated_checkpoint(nets, model):
    # So strong a prior leaves nothing of what the net has learned.
    ruined = model.replace(prior=GaussianPrior(1e-4))
    with pytest.warns(NoGainWarning, match="did not help"):
        run = nets.sample(ruined, *TRAIN, held_out=HELD_OUT, beta=1.4, **SHORT)
    np.testing.assert_array_equal(run.posterior["w0"], [[model.weights["w0"]]])
    logits = np.log(nets.own_probs(model, HELD_OUT[0]) + 1e-40)
    scaled = [special.log_softmax(logits / t, 1) for t in np.geomspace(0.5, 8, 100)]
    best = min(-one[np.arange(300), HELD_OUT[1]].mean() for one in scaled)
    assert nll(nets, model, run, HELD_OUT) == pytest.approx(best, rel=0.01)

    with pytest.warns(NoGainWarning, match="every draw is the checkpoint"):
        run = nets.sample(ruined, *TRAIN, beta=1.4, **SHORT)
    np.testing.assert_array_equal(run.posterior["w0"][0], [model.weights["w0"]] * 3)
    assert "Most cycles failed" in str(diagnose(run))


def test_diagnose_says_what_the_draws_gained_and_how_much_they_disagree(idata, tuned):
    found = diagnose(tuned)
    assert found.healthy
    assert f"held-out NLL is {tuned.held_out.attrs['nll']:.4g}" in str(found)
    gap = -tuned.held_out["y"].mean().item() - tuned.held_out.attrs["nll"]
    assert float(re.search(r"(\S+) under", found.findings[2])[1]) == pytest.approx(gap, rel=0.05)
    assert "R-hat" not in str(found)
    assert [advice[:13] for advice in diagnose(idata).advice] == ["Give held_out"]
    assert "more cycles" in str(diagnose(tuned.isel(draw=[0, 1])))


def test_without_held_out_rows_a_net_that_knows_more_than_its_rows_is_not_harmed(nets):
    seen = tuple(map(np.concatenate, zip(TRAIN, HELD_OUT, strict=True)))
    model, few = trained(nets, dense(nets, [64, 24, 10]), seen, epochs=20), [a[:64] for a in seen]
    with pytest.warns(UserWarning, match="give held_out for the gain and the true spread"):
        safe = nets.sample(model, *few)
    wide, own = nets.sample(model, *few, beta=1, cycles=3, cycle_epochs=150), model.mode
    assert nll(nets, model, safe, TEST) < 1.03 * nll(nets, model, own, TEST)
    assert nll(nets, model, wide, TEST) > 1.3 * nll(nets, model, own, TEST)


def test_without_held_out_rows_the_draws_differ_but_together_predict_as_the_checkpoint(nets):
    # Its owner weighted the rare class and has not said so, so any training drifts far.
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 4)).astype("f4")
    y = (rng.random(3000) < special.expit(x[:, 0] * x[:, 1] + 2 * x[:, 2] - 5)).astype(int)
    weighted = trained(nets, dense(nets, [4, 24, 2], class_weight=[1, 30]), (x, y), epochs=4)
    model = weighted.replace(class_weight=None)
    with pytest.warns(UserWarning, match="Without held_out"):
        run = nets.sample(model, x, y, cycle_epochs=2, predict_at=x)
    assert nll(nets, model, run, (x, y)) < 1.02 * nll(nets, model, model.mode, (x, y))
    own, *others = run.predictions["probs"].values[0, ..., 1]
    # Seven independent draws would have a mean that is off by 0.38 of their spread.
    assert abs(np.mean(others, axis=0) - own).mean() < 0.25 * np.std(others, axis=0).mean()


def test_a_net_that_has_learned_wrong_labels_by_heart_gains_most_from_cycles_with_decay(nets):
    wrong = np.random.default_rng(0).random(400) < 0.3
    noisy = TRAIN[0], np.where(wrong, np.roll(TRAIN[1], 1), TRAIN[1])
    model = trained(nets, dense(nets, [64, 24, 10]), noisy, epochs=150)
    run = nets.sample(model, *noisy, held_out=HELD_OUT, cycles=4, cycle_epochs=40)
    assert run.cycles["decay"].values[0].tolist() == [0, 0, 0, 1.5, 1.5]
    assert run.held_out.attrs["nll"] < 0.7 * run.held_out.attrs["calibrated_checkpoint_nll"]


def test_cycles_that_are_too_short_to_undo_a_long_flight_add_up_by_short_ones(nets):
    model = trained(nets, dense(nets, [64, 24, 10]), TRAIN, epochs=12)
    run = nets.sample(model, *TRAIN, held_out=HELD_OUT, cycle_epochs=3)
    assert run.cycles["flight"].values[0, 1:].tolist() == [1.1] + [0.3] * 6
    own, *_, last = draws = run.posterior["w0"].values[0]
    assert np.linalg.norm(last - own) > 1.5 * np.linalg.norm(draws[2] - own) > 0


def test_cycles_whose_rate_does_harm_go_on_at_a_lower_one_and_still_gain(nets):
    model = trained(nets, dense(nets, [64, 24, 10]), TRAIN, epochs=12)
    run = nets.sample(model, *TRAIN, held_out=HELD_OUT, cycle_epochs=2)
    assert run.held_out.attrs["nll"] < 0.96 * run.held_out.attrs["calibrated_checkpoint_nll"]


def test_a_cycle_trains_on_the_owners_loss_with_the_owners_optimizer(nets):
    x = np.random.default_rng(0).normal(size=(200, 2)).astype("f4")
    y = (x @ [[2.0], [-1.0]]).astype("f4")
    model = nets.model(lambda w, x: x @ w, np.array([[2.0], [-1.0]]), likelihood="gaussian")

    def halved(output, y):
        assert output.shape == y.shape
        return ((output - y / 2) ** 2).mean()

    options = {"cycles": 1, "cycle_epochs": 30, "beta": 1, "temperature": 0, "loss": halved}
    held_out = x, y / 2 + 0.1 * np.random.default_rng(1).normal(size=y.shape)
    run = nets.sample(model, x, y, held_out=held_out, optimizer=nets.sgd(0.2), **options)
    np.testing.assert_allclose(run.posterior["weights"][0, 1], [[1.0], [-0.5]], atol=1e-3)
    with warnings.catch_warnings(action="ignore", category=NoGainWarning):
        idle = nets.sample(model, x, y, held_out=held_out, optimizer=nets.sgd(1e-9), **options)
    assert abs(idle.posterior["weights"].values[0, -1] - [[1.0], [-0.5]]).max() > 0.1


def test_cycles_forget_only_what_fine_tuning_changed(nets):
    rng = np.random.default_rng(0)
    base, x = rng.normal(size=(40, 3)), rng.normal(size=(300, 40)).astype("f4")
    x[:, 20:] = 0
    tuned = base + 0.01 * rng.normal(size=base.shape)
    before = nets.net(lambda w, x: x @ w, base)[-1]
    model = nets.model(
        lambda w, x: x @ w, tuned, likelihood="gaussian", sigma=0.1, pretrained=before
    )
    run = nets.sample(model, x, x @ tuned, beta=1, temperature=0, cycles=4, cycle_epochs=20)
    # No row teaches the last weights, so they stay where the flight has left them.
    left = run.posterior["weights"].values[0, 1:, 20:] - (base + tuned)[20:] / 2
    assert left.std() == pytest.approx(0.01 * 0.75**0.5, rel=0.25)
    with pytest.raises(ValueError, match="has the net's present weights"):
        nets.model(lambda w, x: x @ w, base, pretrained=before)


def test_passing_a_shown_default_changes_nothing(nets, model):
    def defaults(function, *leaving):
        shown = inspect.signature(function).parameters.values()
        return {
            p.name: p.default for p in shown if p.default is not p.empty and p.name not in leaving
        }

    given = ("y", "key", "seed", "progress_bar")
    same = dense(nets, [64, 24, 10], **defaults(nets.api.as_model, "params"))
    assert repr(same) == repr(model)
    same = same.replace(mode=model.mode, prior=model.prior)
    shown = nets.sample_briefly(same, *TRAIN, **defaults(nets.api.sample_net, *given))
    plain = nets.sample_briefly(model, *TRAIN)
    np.testing.assert_array_equal(shown.posterior["w0"], plain.posterior["w0"])


def test_a_net_that_is_far_too_unsure_is_calibrated_as_well_as_a_sure_one(nets, model):
    last = {name: model.weights[name] / 8 for name in ("w1", "b1")}
    sure, unsure = (
        best_draws(model, mode, HELD_OUT, count=1, progress_bar=False).held_out.attrs
        for mode in (model.mode, model.mode._replace(weights=model.weights | last))
    )
    assert unsure["calibration_temperature"] < 0.5
    assert unsure["nll"] == pytest.approx(sure["nll"], rel=0.1)


def test_the_best_draws_are_chosen_one_by_one(nets, model, idata):
    few = best_draws(model, idata, HELD_OUT, count=3, progress_bar=False)
    assert few.posterior["w0"].shape[:2] == (1, 3)
    assert nll(nets, model, few, HELD_OUT) == pytest.approx(
        few.held_out["nll"].values[-1], rel=1e-4
    )
    probs = nets.predict(model, idata, HELD_OUT[0]).predictions["probs"].values[0].astype(float)
    scaled = [special.log_softmax(np.log(probs + 1e-40) / t, -1) for t in np.geomspace(0.5, 8, 60)]
    best = min(-one[:, np.arange(300), HELD_OUT[1]].mean(1).max() for one in scaled)
    assert few.held_out["nll"].values[0] == pytest.approx(best, rel=0.01)
    with pytest.raises(ValueError, match="only 6 draws"):
        best_draws(model, idata, HELD_OUT, count=7)


@pytest.mark.filterwarnings("ignore::pp_bounded.models.NoGainWarning")
def test_a_stopped_run_goes_on_to_the_same_draws(nets, model, tmp_path, monkeypatch):
    options = {"held_out": HELD_OUT, "cycles": 3, "cycle_epochs": 10}
    expected, run, runs = nets.sample(model, *TRAIN, **options), Training.run, []

    def stopping(*arguments):
        runs.append(1)
        # After a trial of three rates, and two cycles.
        if len(runs) == 6:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Training, "run", stopping)
    with pytest.raises(KeyboardInterrupt):
        nets.sample(model, *TRAIN, checkpoint=tmp_path, **options)
    found = nets.sample(model, *TRAIN, checkpoint=tmp_path, **options)
    assert len(runs) == 7
    np.testing.assert_array_equal(found.posterior["w0"], expected.posterior["w0"])
    assert found.held_out.attrs["nll"] == pytest.approx(expected.held_out.attrs["nll"])


def waves(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.choice([-1, 1], count) * rng.uniform(0.7, 2, count)
    return x[:, None].astype("f4"), np.sin(2.5 * x), rng.normal(size=count)


def test_a_regression_in_any_units_finds_its_noise_and_is_unsure_away_from_its_data(nets):
    offset, scale = 2000, 300
    (x, mean, noise), (new_x, new_mean, new_noise) = waves(600, 0), waves(2000, 1)
    model = dense(nets, [1, 32, 32, 1], likelihood="gaussian")
    weights = trained(nets, model, (x, mean + 0.07 * noise), epochs=100, rate=0.02).weights
    # The same net in other units, and without a noise of its own, as a checkpoint comes.
    changed = {"w2": scale * weights["w2"], "b2": scale * weights["b2"] + offset}
    model = model.replace(mode=weights | changed | {"sigma": model.weights["sigma"]})
    with pytest.warns(UserWarning, match="Without held_out"):
        run = nets.sample(model, x, offset + scale * (mean + 0.07 * noise))
    np.testing.assert_allclose(run.posterior["sigma"], 0.07 * scale, rtol=0.2)

    found = nets.predict(model, run, new_x)
    fit = ev.regression_metrics(found, offset + scale * (new_mean + 0.07 * new_noise), 0.9)
    assert 0.87 < fit.coverage < 0.93
    gap, beyond = np.linspace(-0.3, 0.3, 9)[:, None], np.linspace(3, 4, 9)[:, None]
    inside, *outside = (
        float(np.sqrt(ev.variance(nets.predict(model, run, rows))["epistemic"]).mean())
        for rows in (new_x, gap, beyond)
    )
    assert min(outside) > 5 * inside


def test_held_out_rows_show_each_targets_noise_where_the_training_rows_are_fitted_exactly(nets):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2400, 30)).astype("f4")
    y = (x[:, :2] + [0.1, 1.0] * rng.normal(size=(2400, 2))).astype("f4")
    exact = np.linalg.lstsq(x[:30], y[:30])[0]
    model = nets.model(lambda w, x: x @ w, exact, likelihood="gaussian")
    with warnings.catch_warnings(action="ignore", category=NoGainWarning):
        run = nets.sample_briefly(
            model, x[:30], y[:30], held_out=(x[30:400], y[30:400]), predict_at=x[400:]
        )
    mu, sigma = (run.predictions[name].values[0] for name in ("mu", "sigma"))
    covered = abs(special.ndtr((y[400:] - mu) / sigma).mean(axis=0) - 0.5) < 0.45
    np.testing.assert_allclose(covered.mean(axis=0), 0.9, atol=0.06)


def test_noise_may_depend_on_the_input(nets):
    (x, _, noise), (new_x, _, new_noise) = waves(1000, 0), waves(2000, 1)
    y, new_y = (
        z[:, 0] + np.where(z[:, 0] > 0, 0.5, 0.05) * e for z, e in [(x, noise), (new_x, new_noise)]
    )
    model = trained(nets, dense(nets, [1, 16, 2], likelihood="heteroscedastic"), (x, y), epochs=30)
    run = nets.sample(model, x, y, beta=1, cycles=2, cycle_epochs=60, predict_at=new_x)
    for side in (new_x[:, 0] > 0, new_x[:, 0] < 0):
        fit = ev.regression_metrics(
            groups_of(run)["predictions"].isel(input=side), new_y[side], 0.9
        )
        assert fit.coverage == pytest.approx(0.9, abs=0.05)
    with pytest.raises(ValueError, match="two outputs for each target"):
        nets.sample(dense(nets, [1, 3], likelihood="heteroscedastic"), x, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 5}, "'cycles' has no num_samples"),
        ({"preset": "cycles", "curvature": "fisher"}, "has no curvature"),
        ({"preset": "steady", "cycle_epochs": 1}, "'steady' has no cycle_epochs"),
        ({"preset": "paper", "loss": print}, "'paper' has no loss"),
        ({"loss": lambda output, y: output}, "must return one number"),
        ({"cycles": 0}, "cycles must be a whole number"),
        ({"beta": 1, "radius": 1}, "not both"),
        ({"temperature": -1}, "temperature must be positive"),
    ],
)
def test_settings_of_another_preset_are_refused(nets, model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nets.sample(model, *TRAIN, **options)
