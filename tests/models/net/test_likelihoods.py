import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import special, stats

from pp_bounded.models import as_model, predict

X = np.array([[0.5, -1.0], [2.0, 0.0], [-1.0, 1.5]], "float32")
Y = np.array([1.0, 0.0, 1.0])
COLUMN = X[:, 0]


def identity(**options):
    """A net whose output is its input."""
    return as_model(lambda w, x: w * x, np.ones(()), **options)


def log_likelihood(model, x, y, **sites):
    total = jax.jit(lambda w: log_density(model, (x, y), {}, w)[0])(model.weights | sites)
    return float(total) - stats.norm.logpdf(1)


@pytest.mark.parametrize(
    ("options", "x", "y", "expected"),
    [
        ({}, X, Y, special.log_softmax(X, 1)[[0, 1, 2], [1, 0, 1]]),
        (
            {"likelihood": "bernoulli"},
            X[:, :1],
            Y > 0,
            stats.bernoulli.logpmf(Y, special.expit(COLUMN)),
        ),
        ({"likelihood": "gaussian", "sigma": 2}, X[:, :1], Y, stats.norm.logpdf(Y, COLUMN, 2)),
        ({"likelihood": "gaussian", "sigma": 2}, X, -X, stats.norm.logpdf(-X, X, 2)),
        (
            {"likelihood": lambda out: dist.Poisson(jnp.exp(out))},
            COLUMN,
            Y,
            stats.poisson.logpmf(Y, np.exp(COLUMN)),
        ),
        (
            {"likelihood": lambda out, sigma: dist.StudentT(4, out, sigma), "sigma": 3},
            COLUMN,
            Y,
            stats.t.logpdf(Y, 4, COLUMN, 3),
        ),
    ],
    ids=["categorical", "bernoulli", "gaussian", "two outputs", "own", "own with noise"],
)
def test_the_likelihood_is_scipys(options, x, y, expected):
    assert log_likelihood(identity(**options), x, y) == pytest.approx(expected.sum(), rel=1e-5)


def test_learned_noise_is_a_site_under_its_prior():
    model = identity(likelihood="gaussian", sigma=dist.HalfCauchy(2.0))
    expected = stats.norm.logpdf(Y, COLUMN, 0.3).sum() + stats.halfcauchy.logpdf(0.3, scale=2)
    assert log_likelihood(model, COLUMN, Y, sigma=0.3) == pytest.approx(expected, rel=1e-5)
    assert 0 < model.weights["sigma"] < np.inf


def predictions(model, x):
    return predict(model, model.mode, x, progress_bar=False)["predictions"]


def test_bernoulli_predicts_two_classes_and_keeps_small_probabilities():
    probs = predictions(identity(likelihood="bernoulli"), np.array([30.0]))["probs"]
    np.testing.assert_allclose(probs[0, 0, 0], special.expit([-30, 30]), rtol=1e-5)


def test_an_own_likelihood_predicts_its_mean_and_sd():
    group = predictions(identity(likelihood=lambda out: dist.Poisson(jnp.exp(out))), X)
    assert group["mu"].dims == ("chain", "draw", "input", "output")
    np.testing.assert_allclose(group["mu"][0, 0], np.exp(X), rtol=1e-5)
    np.testing.assert_allclose(group["sigma"][0, 0], np.exp(X / 2), rtol=1e-5)


def with_a_site(output):
    return dist.Normal(output, numpyro.sample("spread", dist.Exponential(1)))


@pytest.mark.parametrize(
    ("options", "x", "y", "message"),
    [
        ({"likelihood": "normal"}, X, Y, "one of"),
        ({"sigma": 1.0}, X, Y, "has no noise"),
        ({}, X[:, :1], Y, "one output"),
        ({"likelihood": "bernoulli"}, COLUMN, 2 * Y - 1, "label -1"),
        ({"likelihood": "gaussian", "sigma": -1}, COLUMN, Y, "positive"),
        ({"likelihood": "gaussian", "sigma": dist.Normal()}, COLUMN, Y, "positive"),
        ({"likelihood": "gaussian"}, X[:, :1], Y[:, None], r"broadcast.*y\[\.\.\., 0\]"),
        ({"likelihood": dist.Normal}, X[:, :1], Y, r"broadcast.*output\[\.\.\., 0\]"),
        ({"likelihood": lambda out: dist.Poisson(jnp.exp(out))}, COLUMN, -Y, "support"),
        ({"likelihood": lambda out: dist.Normal(out.sum())}, X, Y, "batch shape"),
        ({"likelihood": lambda out: out}, X, Y, "must return a NumPyro distribution"),
        ({"likelihood": with_a_site}, COLUMN, Y, "declares the site 'spread'"),
    ],
)
def test_a_likelihood_that_does_not_fit_is_refused(options, x, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        log_likelihood(identity(**options), x, y)
