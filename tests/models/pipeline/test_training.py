import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from flax import nnx
from scipy import optimize
from sklearn.linear_model import LogisticRegression

from pp_bounded.models import MLP, GaussianPrior, as_model, train
from pp_bounded.models._jax.stochastic import shuffled_batches

pytestmark = pytest.mark.filterwarnings("error:Training may have stopped short")

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(20, 2)).astype("float32")
Y = (X @ [1.0, -2.0] + 0.5 * GENERATOR.normal(size=20)).astype("float32")
LABELS = (Y > 0).astype(int)
QUIET = {"key": KEY, "progress_bar": False}


@pytest.fixture(scope="module")
def ridge():
    """A linear model that records the shapes it is traced with, and its exact mode."""
    traces = []

    def linear(w, x):
        traces.append(x.shape)
        return x @ w

    prior = GaussianPrior(0.3)
    model = as_model(linear, np.zeros((2, 1)), likelihood="gaussian", sigma=1.0, prior=prior)
    return model, np.linalg.solve(X.T @ X + np.eye(2) / 0.09, X.T @ Y), traces


def test_training_in_batches_finds_the_ridge_solution(ridge):
    model, exact, _ = ridge
    mode = train(model, X, Y, batch_size=5, **QUIET)
    np.testing.assert_allclose(mode.weights["weights"][:, 0], exact, atol=0.01)


def test_other_keys_rates_lengths_and_data_compile_nothing_new(ridge):
    model, _, traces = ridge
    first = train(model, X, Y, batch_size=5, epochs=1, **QUIET)
    traces.clear()
    train(model, -X, Y, batch_size=5, epochs=9, learning_rate=0.1, **QUIET)
    train(model, X, Y, batch_size=5, epochs=1, start=first, **QUIET)
    assert (5, 2) not in traces


def test_one_step_of_a_given_optimizer_follows_the_mean_gradient(ridge):
    start = {"weights": np.array([[1.0], [2.0]])}
    mode = train(ridge[0], X, Y, start=start, epochs=1, optimizer=optax.sgd(0.1), **QUIET)
    w = start["weights"][:, 0]
    gradient = (X.T @ (X @ w - Y) + w / 0.09) / 20
    np.testing.assert_allclose(mode.weights["weights"][:, 0], w - 0.1 * gradient, rtol=1e-5)


def test_the_mode_of_a_logistic_model_is_scikit_learns():
    model = as_model(lambda w, x: x @ w, np.zeros(2), likelihood="bernoulli")
    mode = train(model, X, LABELS, **QUIET)
    reference = LogisticRegression(fit_intercept=False, tol=1e-8).fit(X, LABELS)
    np.testing.assert_allclose(mode.weights["weights"], reference.coef_[0], atol=2e-3)


def test_learned_noise_ends_at_the_mode_of_its_logarithm():
    model = as_model(
        lambda w, x: 0 * w * x, np.zeros(()), likelihood="gaussian", sigma=dist.Exponential(1.0)
    )
    # The Jacobian takes one from the number of rows.
    exact = optimize.brentq(lambda s: (Y**2).sum() / s**2 - (20 - 1) - s, 0.1, 10)
    assert train(model, Y, Y, **QUIET).weights["sigma"] == pytest.approx(exact, rel=1e-3)


@pytest.fixture(scope="module")
def normalized():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
    return as_model(nnx.Sequential(*layers), layers="layers.2")


def test_a_fresh_start_depends_on_the_key_alone_and_trains_every_layer(normalized):
    def kernel(seed, epochs=2):
        options = QUIET | {"key": jax.random.key(seed), "epochs": epochs}
        return train(normalized, X, LABELS, **options).frozen["layers.0.kernel"]

    np.testing.assert_array_equal(kernel(1), kernel(1))
    assert abs(kernel(1) - kernel(2)).max() > 0.1
    assert abs(kernel(1) - kernel(1, epochs=50)).max() > 0.01


def test_batchnorm_statistics_are_those_of_the_final_weights(normalized):
    frozen = train(normalized, X, LABELS, epochs=3, **QUIET).frozen
    h = X @ frozen["layers.0.kernel"] + frozen["layers.0.bias"]
    np.testing.assert_allclose(frozen["layers.1.mean"], h.mean(0), atol=1e-5)
    np.testing.assert_allclose(frozen["layers.1.var"], h.var(0), rtol=1e-4)


def test_fine_tuning_chosen_layers_leaves_the_rest_as_given(normalized):
    mode = train(normalized, X, LABELS, start=normalized.mode, epochs=3, **QUIET)
    jax.tree.map(np.testing.assert_array_equal, mode.frozen, normalized.frozen)
    assert abs(mode.weights["layers.2.bias"]).max() > 0


def test_batches_use_every_row_once_an_epoch():
    batches = shuffled_batches(KEY, 7, 3)
    epochs = np.concatenate([next(batches) for _ in range(7)]).reshape(3, 7)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(7), (3, 1)))
    assert not np.array_equal(epochs[0], epochs[1])


@pytest.mark.parametrize("rate", [1e4, 1e30], ids=["finite", "overflow"])
def test_divergence_is_an_error(ridge, rate):
    with pytest.raises(FloatingPointError, match=r"diverged.*Lower the learning rate"):
        train(ridge[0], X, Y, batch_size=5, epochs=1, learning_rate=rate, **QUIET)


def test_a_mode_beyond_the_reach_of_the_defaults_gives_a_warning(ridge):
    with pytest.warns(UserWarning, match="stopped short.*Standardise"):
        train(ridge[0], X, 100 * Y, batch_size=5, **QUIET)


def test_the_progress_bar_can_be_switched_off(ridge, capsys):
    train(ridge[0], X, Y, batch_size=5, epochs=2, **QUIET)
    assert not capsys.readouterr().err
    train(ridge[0], X, Y, batch_size=5, epochs=2, key=KEY)
    assert "8/8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": LABELS + 1}, "label 2"),
        ({"y": None}, "needs the targets"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"learning_rate": np.nan}, "learning_rate"),
        ({"learning_rate": 0.1, "optimizer": optax.sgd(0.1)}, "not both"),
        ({"optimizer": optax.sgd}, "optimizer must be"),
        ({"start": {"output.bias": np.zeros(2)}}, "missing.*output.kernel"),
        ({"key": 0}, "key must be"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(as_model(MLP([2, 2], key=KEY)), **{"x": X, "y": LABELS, **QUIET, **options})
