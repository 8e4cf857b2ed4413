import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import cumulative_trapezoid
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import shuffle
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from pp_bounded import diagnose
from pp_bounded import evaluation as ev
from pp_bounded._io import netcdf
from pp_bounded.models import BoundedClassifier, BoundedRegressor, load, save

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

SAVED = Path(__file__).parent / "saved"
SHORT = {"modes": 1, "epochs": 50, "num_warmup": 3, "num_samples": 2}
MEDIUM = {"modes": 1, "num_warmup": 15, "num_samples": 25, "random_state": 0}
# With the default epochs, whose program is compiled already.
BRIEF = MEDIUM | {"num_warmup": 3, "num_samples": 2}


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


@pytest.fixture(autouse=True)
def _one_batch_size(monkeypatch):
    """A small table's batch is then filled up with rows of no weight, and needs no compiling."""
    monkeypatch.setattr("pp_bounded.models._estimators.sampling._BATCH_SIZES", (256,))


@pytest.fixture(scope="module")
def regressor():
    return BoundedRegressor(**MEDIUM | {"modes": 2}).fit(*curve(300, 0)[:2])


@pytest.fixture(scope="module")
def classifier():
    return BoundedClassifier(**MEDIUM | {"modes": 2}).fit(*species(300, 0)[:2])


@parametrize_with_checks([kind(4, **SHORT) for kind in (BoundedClassifier, BoundedRegressor)])
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


def test_a_dataframes_column_names_are_checked():
    check_dataframe_column_names_consistency("BoundedRegressor", BoundedRegressor(4, **SHORT))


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
    assert outside > 10 * inside


def rmse(fit, x, y):
    return np.sqrt(np.mean((fit.predict(x) - y) ** 2))


def coverage_by_fifth(fit, x, y):
    covered = fit.hdr(x, 0.9).contains(y).values[np.argsort(fit.predict(x))]
    return np.array([part.mean() for part in np.array_split(covered, 5)])


def test_twenty_noisy_rows_do_not_collapse_the_noise():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(420, 10)), generator.normal(size=420)
    fit = BoundedRegressor(**MEDIUM).fit(x[:20], y[:20])
    # The sd of Student's predictive law for these rows. So short a chain finds it to 0.04.
    exact = y[:20].std(ddof=1) * np.sqrt((1 + 1 / 20) * 19 / 17)
    assert fit.predict(x[20:], return_std=True)[1].mean() == pytest.approx(exact, abs=0.2)


def test_a_small_noisy_table_stays_level_with_a_linear_model():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2150, 10))
    y = x @ generator.normal(size=10) / 3 + generator.normal(size=len(x))
    fit, line = (m.fit(x[:150], y[:150]) for m in (BoundedRegressor(**MEDIUM), BayesianRidge()))
    assert rmse(fit, x[150:], y[150:]) < 1.03 * rmse(line, x[150:], y[150:])


def test_the_noise_follows_the_input():
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (600, 2))
    y = x[:, 1] + 0.3 * np.exp(1.5 * x[:, 0]) * generator.normal(size=600)
    fit, new = BoundedRegressor(**MEDIUM).fit(x, y), np.array([[-0.7, 0], [0, 0], [0.7, 0]])
    # About 100 rows near each point give an sd to 7%.
    expected = 0.3 * np.exp(1.5 * new[:, 0])
    np.testing.assert_allclose(fit.predict(new, return_std=True)[1], expected, rtol=0.21)


@pytest.fixture(scope="module")
def prices():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2300, 2))
    y = 1e5 * np.exp(x[:, 0] + 0.4 * generator.normal(size=len(x)))
    return BoundedRegressor(**MEDIUM).fit(x[:800], y[:800]), x[800:], y[800:]


def test_skewed_prices_get_positive_regions_that_cover_in_every_fifth(prices):
    fit, x, y = prices
    assert fit.hdr(x[:100], 0.99).intervals.min() > 0
    np.testing.assert_allclose(coverage_by_fifth(fit, x, y), 0.9, atol=0.055)


def test_a_warped_targets_density_moments_and_region_agree_with_quadrature(prices):
    fit, x, _ = prices
    grid = np.geomspace(1e2, 1e8, 4000)
    density = np.exp(fit.log_density(np.repeat(x[:1], len(grid), axis=0), grid))
    mass, first, second = (np.trapezoid(density * grid**power, grid) for power in range(3))
    assert mass == pytest.approx(1, abs=1e-4)
    expected = [[first], [np.sqrt(second - first**2)]]
    np.testing.assert_allclose(fit.predict(x[:1], return_std=True), expected, rtol=1e-3)
    ends = fit.hdr(x[:1], 0.9).intervals.values.ravel()
    inside = np.diff(np.interp(ends, grid, cumulative_trapezoid(density, grid, initial=0)))
    assert inside == pytest.approx([0.9], abs=2e-3)
    # The smallest region has the same density at both ends.
    assert np.divide(*np.interp(ends, grid, density)) == pytest.approx(1, abs=0.01)


def test_a_target_that_is_mostly_zero_keeps_its_mean():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(500, 3))
    mean = 0.8 * np.exp(0.6 * x[:, 0])
    y = mean / 0.8 * generator.gamma(2, size=500) * (generator.random(500) < 0.4)
    fit = BoundedRegressor(**MEDIUM).fit(x, y)
    assert rmse(fit, x, mean) < 0.6 * mean.std()
    assert fit.hdr(x[:50]).intervals.min() >= 0


def test_collinear_inputs_and_little_noise_lose_no_chain():
    generator = np.random.default_rng(0)
    a, b = generator.integers(12, size=(2, 700))
    x = np.column_stack([a, np.sqrt(a + 1), -a, b, a + b])
    y = 2 * a - 3 * b + 0.05 * generator.normal(size=700)
    fit = BoundedRegressor(**MEDIUM | {"modes": 3}).fit(x[:400], y[:400])
    by_chain = fit.to_inference_data(x[400:])["predictions"]["mu"].mean("draw").values
    assert np.sqrt(np.mean((by_chain - y[400:]) ** 2, axis=1)) == pytest.approx([0.05] * 3, rel=0.3)


def test_codes_and_gaps_do_not_erase_a_column_and_a_gap_can_inform():
    generator = np.random.default_rng(0)
    x = generator.normal(20, 4, (400, 2))
    y = x[:, 0] / 2 + 0.3 * generator.normal(size=400)
    x[:70, 0], x[70:130, 1], y[70:130] = -200, np.nan, y[70:130] + 3
    fit = BoundedRegressor(**MEDIUM).fit(x, y)
    assert rmse(fit, x[130:], y[130:]) < 0.35
    assert rmse(fit, x[70:130], y[70:130]) < 0.4


def test_a_few_real_inputs_and_targets_a_thousand_times_the_rest_count():
    generator = np.random.default_rng(0)
    x = np.column_stack([np.exp(0.4 * generator.normal(size=900)), generator.normal(size=900)])
    is_large = np.arange(900) % 40 == 0
    x[is_large, 0] *= 1000
    y = 3 * x[:, 0] + x[:, 1] - 5 + 0.1 * generator.normal(size=900)
    fit = BoundedRegressor(**MEDIUM).fit(x[:600], y[:600])
    x, y, is_large = x[600:], y[600:], is_large[600:]
    assert np.median(np.abs(fit.predict(x[is_large]) / y[is_large] - 1)) < 0.2
    assert rmse(fit, x[~is_large], y[~is_large]) < 0.15
    # The noise alone asks for 0.33.
    assert fit.hdr(x[~is_large], 0.9).width.median() < 0.45


def test_far_targets_that_a_rare_category_explains_are_predicted_as_well_as_the_others():
    generator = np.random.default_rng(0)
    x = np.column_stack([generator.normal(size=(600, 3)), np.arange(600) % 20 == 0])
    mean = x[:, 0] + 100 * x[:, 3]
    fit = BoundedRegressor(**MEDIUM).fit(x[:300], mean[:300] + 0.3 * generator.normal(size=300))
    # Fifteen rows give the category's effect to 0.08.
    assert rmse(fit, x[300::20], mean[300::20]) < 0.3
    assert fit.predict(x[300::20], return_std=True)[1].mean() < 0.5


def test_far_targets_that_no_input_explains_give_no_mean_beyond_them():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(900, 2))
    y = 3 * x[:, 0] + 0.3 * generator.normal(size=900)
    y[::20] = generator.uniform(9000, 20_000, 45)
    mean = BoundedRegressor(**MEDIUM).fit(x[:400], y[:400]).predict(x[400:])
    assert mean.max() < y.max()
    # Twenty such targets fix their part of the mean only to a quarter, and the net's is rougher.
    assert y.mean() / 3 < mean.mean() < 3 * y.mean()


def test_a_target_that_may_be_a_code_is_named():
    x, y, _ = curve(60, 0)
    with pytest.warns(UserWarning, match="target -200 stands far"):
        BoundedRegressor(4, **SHORT).fit(x, np.where(np.arange(60) < 11, -200, y))


def test_a_saved_estimator_holds_no_value_of_any_row(tmp_path):
    x = np.exp(np.random.default_rng(0).normal(size=(61, 4)))
    x[0, 0], x[1:, 1], x[:, 2] = 1e4 * x[0, 0], 0, x[0, 2]
    y = np.exp(2 * np.sin(np.arange(1, 62)))
    save(BoundedRegressor(4, **SHORT).fit(x, y), tmp_path / "r.nc")
    groups, header = netcdf.read_whole(tmp_path / "r.nc")
    assert not any(61 in group.sizes.values() for group in groups.values())
    stored = [*groups["input_scaling"].to_array().values.ravel()]
    stored += header["estimator"]["targets"].values()
    # Nor a multiple of one, from which it could be solved.
    values = np.outer(np.append(x[x > 0], y), [1, 1 / 2, 3]).ravel()
    assert not np.isclose(np.array(stored)[:, None], values, rtol=1e-7).any()


def test_hundreds_of_categories_keep_their_effects():
    generator = np.random.default_rng(0)
    shop, effects = generator.integers(200, size=1600), generator.normal(0, 2, 200)
    y = effects[shop] + 0.3 * generator.normal(size=1600)
    fit = BoundedRegressor(4, **MEDIUM | {"num_samples": 8}).fit(np.eye(200)[shop], y)
    # Eight rows give a shop's effect to about 0.11.
    assert rmse(fit, np.eye(200), effects) < 0.2


def test_a_weight_counts_as_repeats_whether_it_is_whole_or_not():
    x, noise = np.random.default_rng(0).normal(size=(2, 200, 5))
    y = x.sum(axis=1) + noise[:, 0]
    fits = (BoundedRegressor((), **MEDIUM).fit(x, y, np.full(200, w)) for w in (1, 4, 4.0001))
    once, whole, nearly = (np.sqrt(fit.uncertainty(x)["epistemic"].values.mean()) for fit in fits)
    # Four times the rows halve the sd. 25 draws of six coefficients give each sd to about 6%.
    assert [whole, nearly] == pytest.approx([once / 2] * 2, rel=0.25)


def test_fit_warns_of_a_chain_that_is_still_on_its_way():
    x = curve(300, 0)[0]
    settings = {"epochs": 1, "num_warmup": 1, "num_samples": 8}
    with pytest.warns(ConvergenceWarning, match=r"1 of 1 chains have not mixed.*num_warmup"):
        BoundedRegressor(**MEDIUM | settings).fit(x, 1e3 * x["year"], np.full(300, 10_000))


def test_fits_and_predictions_in_threads_equal_those_made_in_turn():
    def predictions(seed):
        x, y, _ = curve(40 + seed, seed)
        return BoundedRegressor(4, **SHORT, random_state=seed).fit(x, y).predict(x[:5])

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(predictions, range(8)))
    np.testing.assert_array_equal(together, list(map(predictions, range(8))))


def test_an_executor_and_a_checkpoint_change_no_draw(tmp_path):
    x, y, _ = curve(40, 0)
    estimator = BoundedRegressor(4, **SHORT | {"modes": 2}, random_state=0)
    expected = estimator.fit(x, y).predict(x)
    with ThreadPoolExecutor(2) as threads:
        found = estimator.fit(x, y, checkpoint=tmp_path, executor=threads).predict(x)
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(ValueError, match="differs in y"):
        estimator.fit(x, np.where(x["dose"] > 0, y + 50, y), checkpoint=tmp_path)


@pytest.mark.parametrize("name", ["checkpoint-format-2", "weighted-checkpoint-format-2"])
def test_a_checkpoint_of_format_2_keeps_its_finished_mode(name, tmp_path):
    """The table has skew, a rare category, a code, gaps and a far value.

    The second fit had weights that are not whole, and a far target, which that release dropped.
    """
    x = pd.read_csv(SAVED / "checkpoint-format-2.csv")
    y, expected = x.pop("y"), x.pop("first_mode")
    given = [y]
    if name.startswith("weighted"):
        given = [y.mask(y.index == 3, -99999), 2.5 + y.index % 2]
        expected = np.loadtxt(SAVED / f"{name}.csv")
    folder = shutil.copytree(SAVED / name, tmp_path / "checkpoint")
    estimator = BoundedRegressor(4, **SHORT | {"modes": 2}, random_state=0)
    with pytest.warns(UserWarning, match="An earlier release began"):
        estimator.fit(x, *given, checkpoint=folder)
    found = estimator.to_inference_data(x)["predictions"]["mu"].mean("draw")
    np.testing.assert_allclose(found[0], expected, rtol=1e-4)
    assert np.corrcoef(found[1], y)[0, 1] > 0.8


def test_the_classifier_finds_the_true_probabilities_of_words(classifier):
    x, y, truth = species(500, 1)
    assert classifier.classes_.tolist() == ["ant", "bée", "cat"]
    assert np.abs(classifier.predict_proba(x) - truth).mean() < 0.06
    assert classifier.hdr([[3, -3]], 0.8).labels == [["ant"]]
    assert classifier.hdr(x, 0.9).coverage(y) > 0.9
    entropy = -(classifier.predict_proba(x) * np.log(classifier.predict_proba(x))).sum(axis=1)
    np.testing.assert_allclose(classifier.uncertainty(x)["total"], entropy)


def test_the_classifier_is_sure_of_digits_and_unsure_of_random_labels():
    def nll(x, y):
        fit = BoundedClassifier(**MEDIUM).fit(x[:400], y[:400])
        return log_loss(y[400:], fit.predict_proba(x[400:]))

    generator = np.random.default_rng(0)
    x, y = shuffle(*load_digits(return_X_y=True), random_state=0)
    assert nll(x, y) < 0.2
    assert (
        nll(generator.normal(size=(1400, 12)), generator.integers(3, size=1400)) < np.log(3) + 0.03
    )


def test_the_inference_data_serves_the_evaluation_and_the_diagnosis(regressor):
    x, y, _ = curve(50, 1)
    idata = regressor.to_inference_data(x)
    assert ev.regression_metrics(idata, y).nll == pytest.approx(-regressor.log_density(x, y).mean())
    assert idata["posterior"].attrs["exact"] == 0
    assert diagnose(idata).moved
    assert not diagnose(idata).wall_binds
    assert f"predictions is {float(idata['region']['r_hat'].max()):.2f}" in str(
        diagnose(idata).findings
    )
    assert "correction" not in str(diagnose(idata))


def test_a_narrow_wall_is_met_at_its_stated_radius_whatever_the_padding():
    fit = BoundedClassifier(**BRIEF | {"num_samples": 7}, beta=0.05)
    idata = fit.fit(*species(300, 0)[:2]).to_inference_data()
    offsets = [
        ((idata["posterior"][name] - idata["center"][name]) / sd).values.reshape(7, -1)
        for name, sd in idata["scale"].items()
    ]
    distance = np.sqrt(np.mean(np.hstack(offsets) ** 2, axis=1))
    # About half of all draws lie within a hundredth of the wall, so one of seven very likely does.
    assert 0.0495 < distance.max() < 0.05001
    profile = ev.radial_profile(idata)
    assert float(profile["mean_ratio"]) == pytest.approx(0.05, rel=0.05)


def test_a_grid_search_in_a_pipeline_compiles_nothing_more(classifier, caplog):
    pipeline = make_pipeline(FunctionTransformer(), BoundedClassifier(**BRIEF))
    grid = {"boundedclassifier__prior_scale": [1e-4, 1], "boundedclassifier__beta": [1]}
    with jax.log_compiles():
        search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", refit=False)
        search.fit(*species(300, 2)[:2])
    assert search.best_params_["boundedclassifier__prior_scale"] == 1
    assert not [record.message for record in caplog.records if "Compiling" in record.message]


def test_only_a_prior_that_forbids_the_trend_is_in_conflict(classifier, regressor):
    x, y, _ = species(300, 0)
    assert classifier.prior_conflict(x, y).verdict != "misplaced"
    assert regressor.prior_conflict(*curve(300, 0)[:2]).verdict != "misplaced"
    check = BoundedClassifier(**BRIEF, prior_scale=1e-4).fit(x, y).prior_conflict(x, y)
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


def test_estimators_of_format_1_predict_as_they_did_and_can_be_saved_again(tmp_path):
    expected = json.loads((SAVED / "expected.json").read_text())
    x, regressor = pd.DataFrame(expected["new"]), load(SAVED / "regressor-format-1.nc")
    # The ends are found on a grid, to within a ten-thousandth of the width.
    found = regressor.hdr(x[:2], 0.9).intervals
    np.testing.assert_allclose(found, expected["intervals"], rtol=0, atol=3e-4)
    save(regressor, tmp_path / "again.nc")
    for each in (regressor, load(tmp_path / "again.nc")):
        np.testing.assert_allclose(each.predict(x, True), [expected["mean"], expected["sd"]], 1e-6)
    classifier = load(SAVED / "classifier-format-1.nc")
    np.testing.assert_allclose(classifier.predict_proba(x), expected["probs"], 1e-9)
    assert classifier.prior_conflict(x, ["low", "high", "low"]).verdict != "misplaced"


def test_an_estimator_of_format_2_predicts_as_it_did_from_gaps_and_far_values(tmp_path):
    expected = json.loads((SAVED / "expected-format-2.json").read_text())
    x, regressor = pd.DataFrame(expected["new"]), load(SAVED / "regressor-format-2.nc")
    save(regressor, tmp_path / "again.nc")
    for each in (regressor, load(tmp_path / "again.nc")):
        np.testing.assert_allclose(each.predict(x, True), [expected["mean"], expected["sd"]], 1e-9)


def test_a_constant_target_and_a_constant_column_are_fitted():
    x = np.column_stack([np.arange(30), np.full(30, 0.1)])
    fit = BoundedRegressor(4, **SHORT | {"num_warmup": 20}, random_state=0).fit(x, np.full(30, 7.0))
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
