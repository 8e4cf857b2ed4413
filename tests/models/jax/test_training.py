import jax
import numpy as np
import optax
import pytest
from flax import nnx

from pp_bounded.models import MLP, as_model, sample_net, train
from pp_bounded.models._pipeline.training import shuffled_batches

pytestmark = pytest.mark.filterwarnings("error:Training may have stopped short")

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(20, 2)).astype("float32")
Y = (X @ [1.0, -2.0] + 0.5 * GENERATOR.normal(size=20)).astype("float32")
LABELS = (Y > 0).astype(int)
QUIET = {"key": KEY, "progress_bar": False}


def test_other_keys_rates_lengths_and_data_compile_nothing_new():
    traces = []

    def linear(w, x):
        traces.append(x.shape)
        return x @ w

    model = as_model(linear, np.zeros((2, 1)), likelihood="gaussian", sigma=1.0)
    first = train(model, X, Y, batch_size=5, epochs=1, **QUIET)
    traces.clear()
    train(model, -X, Y, batch_size=5, epochs=9, learning_rate=0.1, **QUIET)
    train(model, X, Y, batch_size=5, epochs=1, start=first, **QUIET)
    assert (5, 2) not in traces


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


def test_a_function_of_a_key_is_read_anew_at_each_epoch():
    keys = []

    def epoch(key):
        keys.append(tuple(jax.random.key_data(key).tolist()))
        noise = np.random.default_rng(keys[-1]).normal(size=X.shape).astype("f4")
        return zip(np.split(X + noise, 4), np.split(Y, 4), strict=True)

    model = as_model(lambda w, x: x @ w, np.zeros(2), likelihood="gaussian", sigma=1.0)
    mode = train(model, epoch, epochs=400, learning_rate=0.02, **QUIET)
    assert len(set(keys)) == 1 + 400
    # Unit noise on the inputs acts as a ridge.
    ridge = np.linalg.solve(X.T @ X + 21 * np.eye(2), X.T @ Y)
    np.testing.assert_allclose(mode.weights["weights"], ridge, atol=0.05)


@pytest.mark.parametrize("library", ["nnx", "function"])
def test_a_cycle_has_dropout_on(library):
    exact = np.linalg.solve(X.T @ X + np.diag(np.diag(X.T @ X)), X.T @ Y)[:, None]
    options = {"likelihood": "gaussian", "sigma": 5.0}
    if library == "nnx":
        rngs = nnx.Rngs(0)
        layers = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(2, 1, use_bias=False, rngs=rngs)
        model = as_model(nnx.Sequential(*layers), **options)
    else:
        options["train_fn"] = lambda w, key, x: (
            2 * (x * jax.random.bernoulli(key, 0.5, x.shape)) @ w
        )
        model = as_model(lambda w, x: x @ w, np.zeros((2, 1)), **options)
    (name,) = model.weights
    settings = {"beta": np.inf, "cycles": 1, "temperature": 0, "optimizer": optax.sgd(0.5)}
    run = sample_net(model, X, Y, modes={name: 2 * exact}, **settings, **QUIET)
    np.testing.assert_allclose(run.posterior[name][0, 1], exact, atol=0.05)


def test_batches_use_every_row_once_an_epoch():
    batches = shuffled_batches(np.random.default_rng(0), 7, 3)
    epochs = np.concatenate([next(batches) for _ in range(7)]).reshape(3, 7)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(7), (3, 1)))
    assert not np.array_equal(epochs[0], epochs[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"optimizer": optax.sgd}, "optimizer must be"), ({"key": 0}, "key must be")],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(TypeError, match=message):
        train(as_model(MLP([2, 2], key=KEY)), X, LABELS, **QUIET | options)
