import pickle

import jax
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_density
from scipy import special, stats

from pp_bounded.models import MLP, GaussianPrior, Mode, as_model
from pp_bounded.models._jax.library import JAX

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(12, 2)).astype("float32")
Y = np.arange(12) % 3


@pytest.fixture(scope="module")
def model():
    return as_model(MLP([2, 3, 3], key=KEY), prior=GaussianPrior(2.0, fan_in=True))


def log_likelihoods(w):
    hidden = np.maximum(X @ w["hidden.0.kernel"] + w["hidden.0.bias"], 0)
    logits = hidden @ w["output.kernel"] + w["output.bias"]
    return special.log_softmax(logits, axis=1)[np.arange(12), Y]


def log_prior(weights):
    sd = {"hidden.0.kernel": 2 / np.sqrt(2), "output.kernel": 2 / np.sqrt(3)}
    return sum(stats.norm(0, sd.get(k, 2)).logpdf(v).sum() for k, v in weights.items())


def density(model, weights, **kwargs):
    return float(jax.jit(lambda w: log_density(model, (X, Y), kwargs, w)[0])(weights))


def test_the_density_is_prior_times_likelihood(model):
    w = model.weights
    assert density(model, w) == pytest.approx(log_prior(w) + log_likelihoods(w).sum(), rel=1e-5)


def test_a_batch_is_scaled_up_to_the_whole_data(model):
    rows, w = np.array([7, 0, 3]), model.weights
    batched = handlers.substitute(model.replace(batch_size=3), {"data": jax.numpy.array(rows)})
    expected = log_prior(w) + 4 * log_likelihoods(w)[rows].sum()
    assert density(batched, w) == pytest.approx(expected, rel=1e-5)


def test_unsampled_layers_have_no_prior_and_can_be_passed_in(model):
    last = model.replace(layers="output")
    frozen = {name: value + 1 for name, value in last.frozen.items()}
    expected = log_prior(last.weights) + log_likelihoods(last.weights | frozen).sum()
    assert density(last, last.weights, frozen=frozen) == pytest.approx(expected, rel=1e-5)
    moved = last.replace(mode=Mode(last.weights, frozen))
    assert density(moved, last.weights) == pytest.approx(expected, rel=1e-5)


def test_the_sites_are_the_arrays_the_plate_and_y(model):
    trace = handlers.trace(handlers.substitute(model, model.weights)).get_trace(X, Y)
    assert {name: site["type"] for name, site in trace.items()} == {
        **dict.fromkeys(["hidden.0.bias", "hidden.0.kernel", "output.bias"], "sample"),
        **{"output.kernel": "sample", "data": "plate", "y": "sample"},
    }


def test_a_pickled_model_has_the_same_density_even_with_a_lambda():
    model = as_model(MLP([2, 3, 3], key=KEY, activation=lambda h: jax.nn.relu(h)))
    assert density(pickle.loads(pickle.dumps(model)), model.weights) == density(
        model, model.weights
    )


def linear(w, x):
    return x @ w


@pytest.fixture(scope="module")
def regression():
    """A conjugate model, its targets, and the exact posterior's mean and sd."""
    y = X @ np.array([1.0, -2.0])
    covariance = np.linalg.inv(X.T @ X / 4 + np.eye(2))
    model = as_model(linear, np.zeros(2), likelihood="gaussian", sigma=2.0)
    return model, y, covariance @ X.T @ y / 4, np.sqrt(np.diag(covariance))


def test_nuts_recovers_a_conjugate_posterior(regression):
    model, y, mean, sd = regression
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, X, y)
    draws = np.asarray(mcmc.get_samples()["weights"])
    for values, truth in [(draws, mean), ((draws - mean) ** 2, sd**2)]:
        error = values.std(0) / np.sqrt(numpyro.diagnostics.effective_sample_size(values[None]))
        np.testing.assert_array_less(abs(values.mean(0) - truth), 4 * error)


def test_svi_on_batches_finds_the_whole_datas_mode(regression):
    model, y, mean, sd = regression
    model = model.replace(batch_size=4)
    # With steps 1/(curvature × t), the error is about sd × √(2 / steps) at this batch size.
    optimizer = numpyro.optim.SGD(lambda t: sd.max() ** 2 / (t + 2))
    result = SVI(model, AutoDelta(model), optimizer, Trace_ELBO()).run(
        KEY, 2000, X, y, progress_bar=False
    )
    np.testing.assert_array_less(
        abs(result.params["weights_auto_loc"] - mean), 4 * sd * np.sqrt(2 / 2000)
    )


def test_predictive_covers_every_input_of_a_batched_model(regression):
    model = regression[0].replace(batch_size=4)
    y = Predictive(model, {"weights": np.tile([1.0, 0.0], (400, 1))})(KEY, X)["y"]
    np.testing.assert_allclose(y.mean(0), X[:, 0], atol=4 * 2 / np.sqrt(400))


def with_value(array, value):
    array = array.astype(float)
    array[5] = value
    return array


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, with_value(Y, 3), "label 3.0 in row 5.*0 to 2"),
        (X, with_value(Y, -1), "label -1"),
        (X, with_value(Y, 0.5), "label 0.5"),
        (X, Y[:-1], "12 rows but y has 11"),
        (with_value(X, np.nan), Y, "x holds NaN.*row 5"),
        (X, with_value(Y, np.nan), "y holds NaN"),
        (X, np.eye(4)[Y], r"\(12, 4\).*class numbers"),
        (X[:0], Y[:0], "empty"),
        (X, Y.astype(str), "array of numbers"),
    ],
)
def test_bad_data_stops_a_sampler_before_it_starts(model, x, y, message):
    mcmc = MCMC(NUTS(model.replace(batch_size=2)), num_warmup=1, num_samples=1)
    with pytest.raises((ValueError, TypeError), match=message):
        mcmc.run(KEY, x, y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": ["out"]}, "unknown layer 'out'.*hidden.0, output"),
        ({"layers": []}, "layers is empty"),
        ({"batch_size": 0}, "batch_size"),
        ({"prior": 1.0}, "GaussianPrior"),
        ({"mode": {"output.bias": np.zeros(3)}}, "missing.*hidden.0.bias"),
        ({"sigma": 1.0}, "not sigma"),
    ],
)
def test_bad_options_are_refused(model, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.replace(**change)


def test_a_frozen_part_from_another_model_is_refused(model):
    with pytest.raises(ValueError, match=r"unknown \['output.bias'\]"):
        model(X, Y, frozen={"output.bias": np.zeros(3)})


def test_noise_for_a_large_net_is_standard_normal_and_never_repeats():
    like = {"a": np.zeros((2**10, 2**10)), "b": np.zeros(2**20), "c": np.zeros(3)}
    noise = JAX.normal(0, like)
    assert jax.tree.map(np.shape, noise) == jax.tree.map(np.shape, like)
    np.testing.assert_allclose(np.cov(noise["a"].ravel(), noise["b"]), np.eye(2), atol=0.006)
