import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special, stats

from pp_bounded.models import MLP, Mode, as_model, fit_posterior, predict
from pp_bounded.models._baselines.swag import Iterates

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
QUIET = {"key": KEY, "progress_bar": False}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2)) @ [[1, 0.8], [0, 0.6]]
Y = X @ [1.5, -1] + RNG.normal(size=60)


def regression(apply, params, **options):
    return as_model(apply, params, **{"likelihood": "gaussian", "sigma": 1.0, **options})


def assert_covariance(draws, expected):
    """Within four standard errors of a Gaussian sample's."""
    variances = np.diag(expected)
    error = np.sqrt((np.outer(variances, variances) + expected**2) / len(draws))
    assert np.all(abs(np.cov(draws.T) - expected) < 4 * error)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1000, 0.01)])
def test_swag_is_half_the_iterates_variances_and_half_the_last_ones_covariance(centre, spread):
    rng = np.random.default_rng(1)
    vectors = (centre + spread * rng.normal(size=(30, 3)).cumsum(axis=1)).astype(np.float32)
    iterates = Iterates(3, rank=10)
    for vector in vectors:
        iterates.add(vector)
    exact = vectors.astype(float)
    last = exact[-10:] - exact.mean(axis=0)
    assert_allclose(iterates.mean, exact.mean(axis=0), atol=1e-9)
    draws = np.array([iterates.deviation(rng) for _ in range(4000)])
    assert_covariance(draws, (np.diag(exact.var(axis=0)) + last.T @ last / 9) / 2)


def test_swag_finds_the_stationary_law_of_sgd_on_a_normal_mean():
    y = np.random.default_rng(2).normal(3, 1, 80_000)
    model = regression(lambda p, x: x * p["mean"], {"mean": jnp.array(3.0)}, batch_size=4)
    idata = fit_posterior(
        model, np.ones_like(y), y, method="swag", modes=model.mode, swag_epochs=1, rank=200,
        learning_rate=0.02, num_draws=400, **QUIET,
    )  # fmt: skip
    draws = idata.posterior["mean"].values.ravel()
    # Heavy-ball SGD on a unit curvature, with a gradient noise of variance 1/4.
    variance = 0.02 / 4 * 1.9 / (0.1 * (2 * 1.9 - 0.02))
    share = 1 / 200 + 1 / 400
    assert abs(draws.mean() - y.mean()) < 4 * np.sqrt(variance * share)
    assert draws.var() == pytest.approx(variance, rel=4 * np.sqrt(2 * share))


def test_swag_gives_each_draw_the_batchnorm_statistics_of_its_own_weights():
    rngs = nnx.Rngs(0)
    model = as_model(nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)))
    idata = fit_posterior(
        model, X, Y > 0, method="swag", modes=model.mode, learning_rate=0.3, num_draws=3, **QUIET
    )
    kernel, bias = (idata.posterior[f"layers.0.{name}"].values[0] for name in ("kernel", "bias"))
    assert_allclose(idata.frozen["layers.1.mean"][0], X.mean(axis=0) @ kernel + bias, atol=1e-5)


def test_laplace_on_linear_models_is_their_posterior_weighted_by_their_evidence():
    params = {"w": np.zeros(2), "gain": np.array(1.0)}
    model = regression(lambda p, x: p["gain"] * x @ p["w"], params, layers="w")
    modes, covariances, evidences = [], [], []
    for gain in (1.0, 3.0):
        covariances.append(np.linalg.inv(gain**2 * X.T @ X + np.eye(2)))
        modes.append(Mode({"w": covariances[-1] @ (gain * X.T @ Y)}, {"gain": np.array(gain)}))
        evidences.append(stats.multivariate_normal(cov=gain**2 * X @ X.T + np.eye(60)).logpdf(Y))
    idata = fit_posterior(model, X, Y, method="laplace", modes=modes, num_draws=400, **QUIET)
    assert_allclose(idata.posterior["log_evidence"], evidences, atol=1e-3)
    assert_allclose(idata.posterior["chain_weight"], special.softmax(evidences), atol=1e-3)
    for draws, mode, covariance in zip(
        idata.posterior["w"].values, modes, covariances, strict=True
    ):
        assert np.all(
            abs(draws.mean(0) - mode.weights["w"]) < 4 * np.sqrt(np.diag(covariance) / 400)
        )
        assert_covariance(draws, covariance)
    mu = predict(model, idata, X[:1], progress_bar=False).predictions["mu"].values[..., 0]
    assert_allclose(mu, [[1], [3]] * (idata.posterior["w"].values @ X[0]), atol=1e-4)


def test_fixed_noise_moves_every_weight_alike_and_leaves_the_learned_noise():
    model = regression(lambda p, x: x @ p["w"], {"w": np.ones(2)}, sigma=None)
    options = {"method": "laplace_fixed", "modes": model.mode, "num_draws": 2000}
    posterior = fit_posterior(model, X, Y, **options, **QUIET).posterior
    assert_covariance(posterior["w"].values[0], 0.01**2 * np.eye(2))
    assert_allclose(posterior["sigma"], np.sqrt(np.mean((Y - X.sum(1)) ** 2)), rtol=1e-5)


def test_dropout_on_a_linear_model_trains_to_its_known_ridge():
    model = regression(lambda p, x: x @ p["w"], {"w": np.zeros((2, 1))})
    idata = fit_posterior(
        model, X, Y, method="dropout", layers="w", epochs=8000, num_draws=2000, **QUIET
    )
    draws = idata.posterior["w"].values[0, ..., 0]
    ridge = np.diag(np.diag(X.T @ X)) * 0.3 / 0.7 + np.eye(2)
    kept = 0.7 * draws[(draws != 0).all(axis=1)][0]
    assert_allclose(kept, np.linalg.solve(X.T @ X + ridge, X.T @ Y), atol=0.03)
    assert abs((draws == 0).mean() - 0.3) < 4 * np.sqrt(0.21 / draws.size)


@pytest.mark.parametrize("name", ["kernel", "weight"])
def test_dropout_on_a_users_net_drops_whole_hidden_units_and_no_inputs(name):
    def apply(p, x):
        first, last = (p[k][name].T if name == "weight" else p[k][name] for k in "za")
        return jnp.tanh(x @ first) @ last

    model = as_model(apply, {"z": {name: np.ones((2, 2))}, "a": {name: np.ones((2, 2))}})
    posterior = fit_posterior(model, X, Y > 0, method="dropout", epochs=5, **QUIET).posterior
    assert np.all(posterior[f"z.{name}"] == posterior[f"z.{name}"][0, 0])
    dropped, outputs = posterior[f"a.{name}"].values == 0, -2 if name == "weight" else -1
    assert dropped.any()
    assert np.array_equal(dropped.any(axis=outputs), dropped.all(axis=outputs))


def test_methods_train_the_same_modes_under_one_key():
    model = as_model(MLP([2, 2], key=KEY), batch_size=64)
    single, several = (
        fit_posterior(model, X, Y > 0, epochs=2.5, **options, **QUIET).posterior["output.kernel"]
        for options in ({"method": "map", "modes": 1}, {"method": "ensemble"})
    )
    assert several.shape == (5, 1, 2, 2)
    assert [np.array_equal(mode, single[0]) for mode in several] == [True] + 4 * [False]


LINEAR = as_model(MLP([2, 2], key=KEY))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "nuts"}, ValueError, "method must be one of"),
        ({"method": "map", "modes": 2}, ValueError, "choose 'ensemble'"),
        ({"method": "map", "rank": 2}, TypeError, "no option"),
        ({"method": "mala", "rank": 2}, TypeError, "fine_tune_epochs"),
        ({"method": "ensemble", "num_draws": 2}, ValueError, "Drop num_draws"),
        ({"method": "swag", "modes": LINEAR.mode, "epochs": 2}, ValueError, "trained weights"),
        ({"method": "swag", "swag_epochs": 1}, ValueError, "two steps"),
        ({"method": "swag", "num_draws": 10**15}, MemoryError, "Lower num_draws"),
        ({"method": "dropout", "rate": 1}, ValueError, "under 1"),
        ({"method": "dropout"}, ValueError, "no dense layer after the first"),
        ({"method": "dropout", "layers": "top"}, ValueError, "unknown layer"),
        ({"method": "laplace", "mode_weights": "stacking"}, ValueError, "weights must be one of"),
        ({"method": "bounded_mala", "thinning": 2}, TypeError, "Give num_draws"),
        ({"method": "lbmala_paper", "num_samples": 3}, ValueError, "5 or more"),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(options, error, words):
    with pytest.raises(error, match=words):
        fit_posterior(LINEAR, X, Y > 0, **options, **QUIET)
