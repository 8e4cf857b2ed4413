import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from pp_bounded.models import fit_vi
from pp_bounded.models._prior_sets.variational import tail_index

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:VI's Pareto k"),
]

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
# Correlated columns, so that the mean-field sds are not the marginal ones.
X = RNG.normal(size=(120, 2)) @ np.array([[1.0, 0.8], [0.0, 0.6]])
Y = X @ [1.0, -2.0] + 3 * RNG.normal(size=120)
PRIOR_MEAN, PRIOR_SD, NOISE = 1.0, 0.5, 3.0


def regression(x, y, batch_size=None):
    slope = numpyro.sample("slope", dist.Normal(PRIOR_MEAN, PRIOR_SD).expand([2]).to_event())
    with numpyro.plate("row", len(x), subsample_size=batch_size) as rows:
        numpyro.sample("y", dist.Normal(x[rows] @ slope, NOISE), obs=y[rows])


def best_mean_field(power):
    """The posterior's mean, and its conditional sds, with the likelihood raised to a power."""
    precision = np.eye(2) / PRIOR_SD**2 + power * X.T @ X / NOISE**2
    mean = np.linalg.solve(precision, PRIOR_MEAN / PRIOR_SD**2 + power * X.T @ Y / NOISE**2)
    return mean, np.diag(precision) ** -0.5


def fit(model, *args, **options):
    return fit_vi(model, *args, key=KEY, progress_bar=False, **({"num_steps": 20000} | options))


def assert_close(moments, mean, sd):
    # The cosine decay averages over thousands of one-draw gradients, which leaves an error of a
    # few hundredths of an sd in the mean, and of about 2% in the sd.
    np.testing.assert_allclose((moments.sel(moment="mean").values - mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(moments.sel(moment="sd").values, sd, rtol=0.08)


@pytest.fixture(scope="module")
def batched(quick_compilation):
    return fit(regression, X, Y, model_kwargs={"batch_size": 30}, log_likelihood=True)


def test_kl_over_the_number_of_batches_targets_the_posterior(batched):
    assert_close(batched["variational"]["slope"], *best_mean_field(1))


@pytest.mark.parametrize(("batch_size", "power"), [(30, 30), (None, 120)])
def test_kl_over_the_number_of_rows_raises_the_likelihood_to_the_batch_size(batch_size, power):
    idata = fit(regression, X, Y, model_kwargs={"batch_size": batch_size}, kl_scale="rows")
    assert_close(idata["variational"]["slope"], *best_mean_field(power))


def test_draws_follow_the_fitted_gaussian(batched):
    mean, sd = batched["variational"]["slope"].values
    z = (batched["posterior"]["slope"].values[0] - mean) / sd
    assert np.abs(z.mean(0)).max() < 4.5 / np.sqrt(1000)
    assert np.abs(z.std(0) - 1).max() < 4.5 / np.sqrt(2000)
    assert batched["posterior"].attrs["exact"] == 0


def test_a_batched_fit_stores_all_the_data_and_its_inputs(batched):
    np.testing.assert_allclose(batched["observed_data"]["y"], Y, rtol=1e-6)
    assert list(batched["constant_data"].data_vars) == ["x"]
    slope = batched["posterior"]["slope"].values[0, 7]
    expected = -0.5 * ((Y - X @ slope) / NOISE) ** 2 - np.log(NOISE * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(batched["log_likelihood"]["y"][0, 7], expected, rtol=1e-4)


def test_a_positive_site_is_fitted_with_its_jacobian_and_the_loss_is_minus_the_evidence():
    def model(sizes):
        scale = numpyro.sample("scale", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.Normal(jax.numpy.log(scale)), obs=jax.numpy.log(sizes))

    idata = fit(model, np.exp([1.0, 2.0, 3.0]))
    assert_close(idata["variational"]["scale"], 1.5, 0.5)
    assert idata["posterior"]["scale"].min() > 0
    # y ~ N(0, I + 11ᵀ). The loss of one draw has an sd of about 1.5, and is a mean over 2,000.
    evidence = -0.5 * (14 - 36 / 4) - 0.5 * np.log(4) - 1.5 * np.log(2 * np.pi)
    assert float(idata["optimization"]["loss"][-20:].mean()) == pytest.approx(-evidence, abs=0.15)
    assert not hasattr(idata, "constant_data"), "the observations were taken for inputs"


def test_a_hierarchical_prior_is_integrated_given_its_parents():
    def model():
        child = numpyro.sample("child", dist.Normal(numpyro.sample("parent", dist.Normal())))
        numpyro.sample("y", dist.Normal(child), obs=3.0)

    moments = fit(model)["variational"]
    assert_close(moments["parent"], 1.0, 0.5**0.5)
    assert_close(moments["child"], 2.0, 0.5**0.5)


def test_unscaled_data_are_fitted_by_default_and_pareto_k_tells_how_well():
    def model(x, y):
        weights = numpyro.sample("weights", dist.Normal(0, 1000).expand([2]).to_event())
        numpyro.sample("y", dist.Normal(x @ weights, 18), obs=y)

    iq = np.random.default_rng(1).normal(100, 15, 120)
    y, found = 500 + 0.6 * iq + 6 * (Y - X @ [1.0, -2.0]), {}
    for name, column in {"raw": iq, "centred": iq - iq.mean()}.items():
        x = np.stack([np.ones(120), column], 1)
        precision = x.T @ x / 18**2 + np.eye(2) / 1000**2
        with warnings.catch_warnings(record=True, action="always") as caught:
            idata = fit(model, x, y, num_steps=5000)
        mean, sd = idata["variational"]["weights"].values
        error = mean - np.linalg.solve(precision, x.T @ y / 18**2)
        assert error @ precision @ error < 0.3**2
        np.testing.assert_allclose(sd, np.diag(precision) ** -0.5, rtol=0.12)
        warned = any("Pareto k" in str(one.message) for one in caught)
        found[name] = (idata["posterior"].attrs["pareto_k"] > 0.7, warned)
    # Only the centred input leaves the two weights independent, as the fit assumes.
    assert found == {"raw": (True, True), "centred": (False, False)}


@pytest.mark.parametrize("k", [-0.3, 0.1, 0.7, 3.0, 300.0])
def test_the_tail_index_is_that_of_weights_from_a_pareto_law(k):
    exponent = k * np.random.default_rng(0).exponential(size=20_000)
    # The logs of the weights (exp(exponent) − 1) / k.
    logs = np.maximum(exponent, 0) + np.log(-np.expm1(-np.abs(exponent)))
    # From 424 tail values, the estimate has an sd of (1 + k) / √424.
    assert tail_index(np.sort(logs)) == pytest.approx(k, abs=4 * (1 + k) / np.sqrt(424))


def test_a_support_that_rests_on_another_site_moves_with_it():
    def model(y):
        high = numpyro.sample("high", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.Normal(numpyro.sample("part", dist.Uniform(0, high)), 9), obs=y)

    draws = fit(model, 1.0, num_steps=2000)["posterior"]
    # The data say next to nothing, so the share is nearly uniform, whatever the upper end.
    shares = (draws["part"] / draws["high"]).values[0]
    assert shares.max() <= 1
    assert shares[draws["high"].values[0] > 2].mean() == pytest.approx(0.5, abs=0.1)


def far(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.HalfNormal(1e6))), obs=y)


def test_a_fit_that_is_still_moving_warns():
    with pytest.warns(UserWarning, match=r"stopped short.*'mean'"):
        fit(far, np.full(3, 100.0), num_steps=20)


def discrete(y):
    k = numpyro.sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
    numpyro.sample("y", dist.Normal(k * numpyro.sample("mean", dist.Normal())), obs=y)


@pytest.mark.parametrize(
    ("model", "y", "options", "error", "message"),
    [
        (far, 1.0, {"kl_scale": "1/N"}, ValueError, "'batches'"),
        (far, 1.0, {"num_steps": 0}, ValueError, "num_steps"),
        (far, 1.0, {"initial_sd": -1}, ValueError, "initial_sd"),
        (far, 1.0, {"batch": 3}, TypeError, "model_kwargs"),
        (far, 1.0, {"start": {"maen": 1.0}}, ValueError, r"maen.*Choose from \['mean'\]"),
        (far, 1.0, {"start": {"mean": -1.0}}, ValueError, "outside the prior's support"),
        (far, np.array([np.nan]), {}, FloatingPointError, "NaN"),
        (discrete, 1.0, {}, ValueError, "'k' is discrete"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, y, options, error, message):
    with pytest.raises(error, match=message):
        fit(model, y, **options)


def test_sharded_rows_give_the_same_fit(batched):
    mesh = jax.make_mesh((2,), ("rows",))
    x, y = jax.device_put((X, Y), jax.NamedSharding(mesh, jax.P("rows")))
    found = fit(regression, x, y, model_kwargs={"batch_size": 30})["variational"]["slope"]
    np.testing.assert_allclose(found, batched["variational"]["slope"], rtol=1e-3)
