import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer.util import log_density
from scipy.special import log_softmax
from scipy.stats import norm
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from pp_bounded import diagnose
from pp_bounded import evaluation as ev
from pp_bounded.models import (
    MLP,
    BoundedClassifier,
    BoundedRegressor,
    as_model,
    load,
    predict,
    save,
)
from pp_bounded.models._estimators.net import ACTIVATIONS, TableNet
from pp_bounded.models._estimators.sampling import bucket, padded_problem

SHORT = {"modes": 1, "epochs": 50, "num_warmup": 3, "num_samples": 2}


def curve(rows, seed):
    """Inputs in awkward units, and a target whose noise has sd 30."""
    generator = np.random.default_rng(seed)
    u = generator.uniform(-2, 2, (rows, 2))
    mean = 5000 + 100 * np.sin(1.5 * u[:, 0]) + 30 * u[:, 1]
    frame = pd.DataFrame({"year": 2000 + u[:, 0], "dose": 1e-6 * u[:, 1]})
    return frame, mean + 30 * generator.normal(size=rows), mean


def species(rows, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 2))
    log_probs = log_softmax(2 * np.column_stack([x, 0 * x[:, 0]]), axis=1)
    codes = (log_probs + generator.gumbel(size=log_probs.shape)).argmax(axis=1)
    return x, np.array(["ant", "bée", "cat"])[codes], np.exp(log_probs)


@pytest.fixture(scope="module")
def regressor():
    return BoundedRegressor(modes=2, random_state=0).fit(*curve(300, 0)[:2])


@pytest.fixture(scope="module")
def classifier():
    return BoundedClassifier(modes=2, random_state=0).fit(*species(300, 0)[:2])


@parametrize_with_checks([BoundedClassifier(**SHORT), BoundedRegressor(**SHORT)])
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


def test_a_dataframes_column_names_are_checked():
    check_dataframe_column_names_consistency("BoundedRegressor", BoundedRegressor(**SHORT))


def test_the_regressor_finds_the_true_curve_and_noise_in_the_users_units(regressor):
    x, y, truth = curve(600, 1)
    mean, sd = regressor.predict(x, return_std=True)
    # About 15 effective parameters and 300 rows leave an error of 30·√(15/300) = 7.
    assert np.sqrt(np.mean((mean - truth) ** 2)) < 11
    assert sd.mean() == pytest.approx(30, rel=0.15)
    np.testing.assert_allclose(regressor.uncertainty(x)["total"], sd**2)
    # Three sds of the count, and of the noise as learned from 300 rows.
    assert regressor.hdr(x, 0.9).coverage(y) == pytest.approx(0.9, abs=0.055)


def test_epistemic_variance_grows_outside_the_data(regressor):
    x = pd.DataFrame({"year": [2000, 2012], "dose": [0, 0]})
    inside, outside = regressor.uncertainty(x)["epistemic"]
    assert outside > 30 * inside


def test_twenty_noisy_rows_do_not_collapse_the_noise():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(420, 10)), generator.normal(size=420)
    fit = BoundedRegressor(modes=1, random_state=0).fit(x[:20], y[:20])
    assert fit.hdr(x[20:], 0.9).coverage(y[20:]) > 0.8


def test_the_classifier_finds_the_true_probabilities_of_words(classifier):
    x, y, truth = species(500, 1)
    assert classifier.classes_.tolist() == ["ant", "bée", "cat"]
    assert np.abs(classifier.predict_proba(x) - truth).mean() < 0.06
    assert classifier.hdr([[3, -3]], 0.8).labels == [["ant"]]
    assert classifier.hdr(x, 0.9).coverage(y) > 0.9
    entropy = -(classifier.predict_proba(x) * np.log(classifier.predict_proba(x))).sum(axis=1)
    np.testing.assert_allclose(classifier.uncertainty(x)["total"], entropy)


def test_the_inference_data_holds_an_mlps_weights_and_exact_moving_chains(classifier):
    x = species(5, 1)[0]
    idata = classifier.to_inference_data(x)
    model = as_model(MLP([2, 32, 3], key=jax.random.key(0), activation="tanh"))
    scaled = (x - classifier.input_mean_) / classifier.input_scale_
    expected = predict(model, idata, scaled, progress_bar=False)["predictions"]["probs"]
    expected = expected ** np.exp(idata["posterior"]["log_gain"].astype(float))
    expected /= expected.sum("class")
    np.testing.assert_allclose(idata["predictions"]["probs"], expected, atol=1e-4)
    assert idata["posterior"].attrs["exact"] == 1
    assert diagnose(idata).moved


def test_lp_is_the_real_nets_log_density(classifier):
    x, y, _ = species(300, 0)
    idata = classifier.to_inference_data(x)
    probs = idata["predictions"]["probs"].values[0, -1]
    expected = np.log(probs[y[:, None] == classifier.classes_]).sum()
    for name, sd in idata["scale"].items():
        expected += norm.logpdf(idata["posterior"][name].values[0, -1] / sd.values[0]).sum()
    assert float(idata["sample_stats"]["lp"][0, -1]) == pytest.approx(expected, abs=0.01)


def test_a_narrow_wall_is_met_at_its_stated_radius_whatever_the_padding():
    fit = BoundedClassifier(**SHORT | {"num_samples": 10}, beta=0.05, random_state=0)
    idata = fit.fit(*species(30, 0)[:2]).to_inference_data()
    offsets = [
        ((idata["posterior"][name] - idata["center"][name]) / sd).values.reshape(10, -1)
        for name, sd in idata["scale"].items()
    ]
    distance = np.sqrt(np.mean(np.hstack(offsets) ** 2, axis=1))
    # About half of all draws lie within a hundredth of the wall, so one of ten all but surely does.
    assert 0.0495 < distance.max() < 0.05001
    profile = ev.radial_profile(idata)
    assert float(profile["mean_ratio"]) == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize("outputs", [1, 3])
def test_padding_leaves_the_likelihood_as_it_is(outputs):
    generator, net = np.random.default_rng(0), TableNet((3, 32, outputs), "tanh")
    x, y, prior = generator.normal(size=(7, 3)), generator.integers(3, size=7), net.prior(1.0)
    model, *data, frozen = padded_problem(net, prior, x, y)
    values = {name: generator.normal(size=v.shape) for name, v in model.weights.items()}
    found = jax.jit(lambda v: log_density(model, data, {"frozen": frozen}, v)[0])(values)
    found -= sum(norm.logpdf(value).sum() for value in values.values())

    w = {n: m + sd * values[n][tuple(map(slice, net.shapes[n]))] for n, (m, sd) in prior.items()}
    output = np.tanh(x @ w["hidden.0.kernel"] + w["hidden.0.bias"]) @ w["output.kernel"]
    output += w["output.bias"]
    if outputs == 1:
        expected = norm.logpdf(y, output[:, 0], 0.005 + np.exp(w["log_sigma"])).sum()
    else:
        expected = log_softmax(output * np.exp(w["log_gain"]), axis=1)[np.arange(7), y].sum()
    assert float(found) == pytest.approx(expected, rel=1e-4)


def test_padding_adds_less_than_half():
    assert [bucket(n, 4) for n in (1, 4, 5, 6, 7, 9, 13, 1025)] == [4, 4, 6, 6, 8, 12, 16, 1536]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_those_of_jax(name):
    h = np.linspace(-30, 30, 121)
    np.testing.assert_allclose(ACTIVATIONS[name](np, h), getattr(jax.nn, name)(h), atol=1e-5)


def test_a_grid_search_in_a_pipeline_compiles_nothing_more(classifier, caplog):
    pipeline = make_pipeline(FunctionTransformer(), BoundedClassifier(**SHORT, random_state=0))
    grid = {"boundedclassifier__prior_scale": [0.01, 1], "boundedclassifier__beta": [1]}
    with jax.log_compiles():
        search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", refit=False)
        search.fit(*species(200, 2)[:2])
    assert search.best_params_["boundedclassifier__prior_scale"] == 1
    assert not [record.message for record in caplog.records if "Compiling" in record.message]


def test_only_a_prior_that_forbids_the_trend_is_in_conflict(classifier, regressor):
    x, y, _ = species(300, 0)
    assert classifier.prior_conflict(x, y).verdict != "misplaced"
    assert regressor.prior_conflict(*curve(300, 0)[:2]).verdict != "misplaced"
    check = BoundedClassifier(**SHORT, prior_scale=0.01).fit(x, y).prior_conflict(x, y)
    assert check.verdict == "misplaced"
    assert check.statistic.startswith("association")


def test_saved_estimators_predict_identically_in_a_process_without_jax(
    classifier, regressor, tmp_path
):
    x = curve(4, 1)[0]
    save(classifier, tmp_path / "c.nc")
    save(regressor, tmp_path / "r.nc")
    code = (
        "import sys; from pp_bounded.models import load; c = load('c.nc');"
        "print(c.predict_proba([[1, 2]]).tolist(), c.predict([[1, 2]])[0], 'jax' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-Xutf8", "-c", code], cwd=tmp_path)
    assert printed.decode().strip() == f"{classifier.predict_proba([[1, 2]]).tolist()} bée False"
    loaded = load(tmp_path / "r.nc")
    np.testing.assert_array_equal(loaded.predict(x, True), regressor.predict(x, True))
    assert clone(loaded).get_params() == regressor.get_params()
    assert loaded.feature_names_in_.tolist() == ["year", "dose"]


def test_a_constant_target_and_a_constant_column_are_fitted():
    x = np.column_stack([np.arange(30), np.full(30, 0.1)])
    fit = BoundedRegressor(**SHORT | {"num_warmup": 20}, random_state=0).fit(x, np.full(30, 7.0))
    np.testing.assert_allclose(fit.predict(x), 7, rtol=0.1)


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden_layer_sizes": (8, 0)},
        {"activation": "step"},
        {"beta": 0},
        {"prior_scale": np.nan},
        {"modes": 1.5},
        {"num_samples": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        BoundedRegressor(**setting).fit([[0], [1]], [0, 1])


def test_a_checkpoint_needs_a_seed_and_a_failed_fit_leaves_nothing_fitted(classifier, tmp_path):
    with pytest.raises(ValueError, match="integer random_state"):
        BoundedRegressor().fit([[0], [1]], [0, 1], checkpoint=tmp_path)
    save(classifier, tmp_path / "c.nc")
    again = load(tmp_path / "c.nc")
    with pytest.raises(ValueError, match="one class"):
        again.fit([[0], [1]], ["a", "a"])
    with pytest.raises(ValueError, match="not fitted"):
        again.predict([[0]])
