import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from numpyro.infer.util import log_density
from scipy import special

from pp_bounded.models import GaussianPrior, as_model, predict

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


def assert_predicts(model, logits, x=X):
    probs = predict(model, model.mode, x, batch_size=4, progress_bar=False)["predictions"]["probs"]
    np.testing.assert_allclose(probs[0, 0], special.softmax(logits, axis=1), rtol=1e-4)


class Noisy(nnx.Module):
    def __init__(self, **overrides):
        rngs = nnx.Rngs(0)
        self.dense = nnx.Linear(4, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm.mean[...], self.norm.var[...] = np.arange(3.0), np.full(3, 4.0)
        self.overrides = tuple(overrides.items())

    def __call__(self, x):
        return self.dropout(self.norm(self.dense(x)), **dict(self.overrides))


def test_batchnorm_and_dropout_are_evaluated_and_the_module_is_left_alone():
    net = Noisy()
    model = as_model(net)
    assert list(model.frozen) == ["norm.mean", "norm.var"]
    assert list(model.weights) == ["dense.bias", "dense.kernel", "norm.bias", "norm.scale"]
    assert_predicts(model, (X @ net.dense.kernel[...] - np.arange(3)) / 2)
    assert not net.dropout.deterministic
    assert not net.norm.use_running_average
    assert net.norm.momentum == 0.99
    np.testing.assert_array_equal(net.norm.mean[...], np.arange(3))


def test_a_later_change_to_the_module_does_not_reach_the_model():
    net = Noisy()
    model = as_model(net)
    net.dense.bias[...] += 1
    np.testing.assert_array_equal(model.weights["dense.bias"], 0)


def test_dropout_that_ignores_evaluation_mode_is_refused():
    model = as_model(Noisy(deterministic=False))
    with pytest.raises(ValueError, match=r"changes 'dropout.rngs.*\.eval\(\)"):
        log_density(model, (X, np.zeros(6)), {}, model.weights)


def test_linen_variables_split_into_weights_and_statistics():
    net = nn.Sequential([nn.Dense(3), nn.BatchNorm(use_running_average=True)])
    variables = jax.tree.map(lambda leaf: leaf + 0.5, jax.jit(net.init)(KEY, X))
    model = as_model(net.apply, variables)
    assert "layers_0.kernel" in model.weights
    assert list(model.frozen) == ["batch_stats.layers_1.mean", "batch_stats.layers_1.var"]
    assert_predicts(model, jax.jit(net.apply)(variables, X))


def test_an_equinox_net_has_its_fan_in_on_the_last_axis_and_no_dropout():
    layer = eqx.nn.Linear(4, 3, key=KEY)
    net = eqx.nn.Sequential([layer, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.5)])
    model = as_model(lambda net, x: jax.vmap(net)(x), net, prior=GaussianPrior(fan_in=True))
    assert_predicts(model, np.maximum(X @ layer.weight.T + layer.bias, 0))
    _, trace = log_density(model, (X, np.zeros(6)), {}, model.weights)
    np.testing.assert_allclose(trace["layers.0.weight"]["fn"].variance, 1 / 4)


class TwoInputs(nnx.Linear):
    def __call__(self, tokens, mask=None):
        return super().__call__(tokens * mask)


class LinenTwoInputs(nn.Module):
    @nn.compact
    def __call__(self, tokens, mask=None):
        return nn.Dense(3)(tokens * mask)


def test_a_dict_or_a_tuple_fills_a_flax_nets_arguments():
    net, linen, batch = (
        TwoInputs(4, 3, rngs=nnx.Rngs(0)),
        LinenTwoInputs(),
        {"mask": X > 0, "tokens": X},
    )
    variables = linen.init(KEY, **batch)
    for x in (batch | {"labels": np.zeros(6)}, (X, X > 0)):
        assert_predicts(as_model(net), net(**batch), x)
        assert_predicts(as_model(linen.apply, variables), linen.apply(variables, **batch), x)


def test_an_equinox_net_is_trained_sampled_and_served_without_flax(tmp_path):
    code = """
import sys
sys.modules["flax"] = None
import equinox as eqx, jax, numpy as np
from pp_bounded.models import as_model, fit_posterior, load_predictor, sample_net, save
key, x = jax.random.key(0), np.linspace(-1, 1, 20)[:, None]
net = lambda net, x: jax.vmap(net)(x), eqx.nn.Linear(1, 2, key=key)
model, short = as_model(*net), {"cycles": 1, "cycle_epochs": 50}
idata = sample_net(model, x, x[:, 0] > 0, key=key, modes=1, epochs=999, **short)
save(idata, "run.nc", model=model)
print(load_predictor("run.nc", *net)(x[[0, -1]]).mean.argmax(-1))
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "[0 1]", done.stderr


def test_a_users_convolutions_do_not_reach_xla():
    conv = nnx.Conv(1, 2, (3,), rngs=nnx.Rngs(0))
    net = nnx.Sequential(lambda x: x[..., None], conv, lambda h: h.sum(1))
    model = as_model(net)
    gradient = jax.grad(lambda w: log_density(model, (X, np.zeros(6)), {}, w)[0])
    assert "conv_general" not in str(jax.make_jaxpr(gradient)(model.weights))
    assert_predicts(model, net(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Dense(3),), r"as_model\(net.apply, variables\)"),
        ((np.dot, {"w": np.ones(3, int)}), "no floating-point"),
        ((np.dot, {"w": np.full(3, np.nan)}), "NaN or infinity in 'w'"),
        ((np.dot, {"y": np.ones(3)}), "name 'y'"),
        ((np.dot, {"a/b": np.ones(3), "a": {"b": np.ones(3)}}), "Two .* 'a.b'"),
    ],
)
def test_a_net_that_cannot_be_a_model_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        as_model(*arguments)


def test_a_net_that_mixes_its_inputs_into_one_output_is_refused():
    model = as_model(lambda w, x: (x @ w).sum(0), np.ones((4, 3)))
    with pytest.raises(ValueError, match="a row for each of its"):
        log_density(model, (X,), {}, model.weights)


def test_a_recurrent_net_may_draw_a_key_unless_its_output_depends_on_it():
    class Recurrent(nnx.Module):
        def __init__(self, noisy):
            self.noisy, self.dropout = noisy, nnx.Dropout(0.5, rngs=nnx.Rngs(0))
            self.layer = nnx.RNN(nnx.GRUCell(1, 3, rngs=nnx.Rngs(0)))

        def __call__(self, x):
            return self.dropout(self.layer(x[..., None])[:, -1], deterministic=not self.noisy)

    assert_predicts(as_model(net := Recurrent(noisy=False)), net(X))
    with pytest.raises(ValueError, match=r"changes 'dropout\.rngs\.count' even after"):
        assert_predicts(as_model(Recurrent(noisy=True)), net(X))
