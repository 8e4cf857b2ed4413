import numpy as np
import pytest
from scipy import optimize
from sklearn.linear_model import LogisticRegression

from pp_bounded.models import GaussianPrior

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("error:Training may have stopped short"),
]

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(20, 2)).astype("float32")
Y = (X @ [1.0, -2.0] + 0.5 * GENERATOR.normal(size=20)).astype("float32")
LABELS = (Y > 0).astype(int)


@pytest.fixture(scope="module")
def ridge(nets):
    """A linear model, and its exact mode."""
    prior = GaussianPrior(0.3)
    model = nets.model(
        lambda w, x: x @ w, np.zeros((2, 1)), likelihood="gaussian", sigma=1.0, prior=prior
    )
    return model, np.linalg.solve(X.T @ X + np.eye(2) / 0.09, X.T @ Y)


def test_training_in_batches_finds_the_ridge_solution(nets, ridge):
    model, exact = ridge
    mode = nets.train(model, X, Y, batch_size=5)
    np.testing.assert_allclose(mode.weights["weights"][:, 0], exact, atol=0.01)


def test_one_step_of_a_given_optimizer_follows_the_mean_gradient(nets, ridge):
    start = {"weights": np.array([[1.0], [2.0]])}
    mode = nets.train(ridge[0], X, Y, start=start, epochs=1, optimizer=nets.sgd(0.1))
    w = start["weights"][:, 0]
    gradient = (X.T @ (X @ w - Y) + w / 0.09) / 20
    np.testing.assert_allclose(mode.weights["weights"][:, 0], w - 0.1 * gradient, rtol=1e-5)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_the_mode_of_a_logistic_model_is_scikit_learns(nets, class_weight):
    options, y = {"class_weight": class_weight}, Y > 1
    model = nets.model(lambda w, x: x @ w, np.zeros(2), likelihood="bernoulli", **options)
    mode = nets.train(model, X, y, epochs=500, learning_rate=0.05)
    reference = LogisticRegression(fit_intercept=False, tol=1e-8, **options).fit(X, y)
    np.testing.assert_allclose(mode.weights["weights"], reference.coef_[0], atol=2e-3)


def test_learned_noise_ends_at_the_mode_of_its_logarithm(nets):
    model = nets.model(
        lambda w, x: 0 * w * x,
        np.zeros(()),
        likelihood="gaussian",
        sigma=nets.dist.Exponential(1.0),
    )
    # The Jacobian takes one from the number of rows.
    exact = optimize.brentq(lambda s: (Y**2).sum() / s**2 - (20 - 1) - s, 0.1, 10)
    assert float(
        nets.train(model, Y, Y, epochs=500, learning_rate=0.05).weights["sigma"]
    ) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("rate", [1e4, 1e30], ids=["finite", "overflow"])
def test_divergence_is_an_error(nets, ridge, rate):
    with pytest.raises(FloatingPointError, match=r"diverged.*Lower the learning rate"):
        nets.train(ridge[0], X, Y, batch_size=5, epochs=1, learning_rate=rate)


def test_a_mode_beyond_the_reach_of_the_defaults_gives_a_warning(nets, ridge):
    with pytest.warns(UserWarning, match="stopped short.*Standardise"):
        nets.train(ridge[0], X, 100 * Y, batch_size=5)


def test_the_progress_bar_can_be_switched_off(nets, ridge, capsys):
    nets.train(ridge[0], X, Y, batch_size=5, epochs=2)
    assert not capsys.readouterr().err
    nets.train(ridge[0], X, Y, batch_size=5, epochs=2, progress_bar=True)
    assert "8/8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": LABELS + 1}, "label 2"),
        ({"y": None}, "has no targets"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"learning_rate": np.nan}, "learning_rate"),
        ({"learning_rate": 0.1, "optimizer": print}, "not both"),
        ({"optimizer": "sgd"}, "optimizer must be"),
        ({"start": {"bias": np.zeros(2)}}, "missing.*weights"),
    ],
)
def test_bad_arguments_are_refused(nets, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nets.train(
            nets.model(lambda w, x: x @ w, np.zeros((2, 2))), **{"x": X, "y": LABELS, **options}
        )
