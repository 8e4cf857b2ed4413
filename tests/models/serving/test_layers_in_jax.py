"""What is found in a JAX net is what its weights are multiplied by."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pp_bounded import evaluation as ev
from pp_bounded.models import CNN, as_model, as_predictor, fit_novelty, predict
from pp_bounded.models._jax.layer_inputs import visit_layers

RNG, KEY = np.random.default_rng(0), jax.random.key(0)


def vectors(model, x):
    def run(inputs):
        found = visit_layers(model._network, model._values, inputs, lambda _, one: one.vectors())
        order.extend(found)
        return found

    order = []
    found = jax.jit(run)(model._read(x, None).inputs)
    return {name: found[name] for name in order}


@pytest.mark.parametrize(
    "options",
    [{}, {"strides": (2, 1), "padding": "VALID"}, {"kernel_dilation": 2, "padding": "CIRCULAR"}],
)
def test_a_convolution_is_its_patches_times_its_kernel(options):
    net = nnx.Conv(3, 4, (3, 2), use_bias=False, rngs=nnx.Rngs(0), **options)
    x = RNG.normal(size=(2, 7, 6, 3)).astype(np.float32)
    model, kernel = as_model(net), net.kernel[...].reshape(-1, 4)
    given = visit_layers(model._network, model._values, model._read(x, None).inputs, lambda _, g: g)
    for product in (given["kernel"].vectors() @ kernel, given["kernel"].times(kernel)):
        np.testing.assert_allclose(product, net(x).reshape(-1, 4), atol=1e-5)


def test_the_papers_cnn_has_four_layers_in_order():
    found = vectors(as_model(CNN(key=KEY, input_shape=(8, 8, 1))), np.ones((2, 8, 8, 1)))
    assert [(name, one.shape) for name, one in found.items()] == [
        ("conv1.kernel", (128, 9)),
        ("conv2.kernel", (32, 144)),
        ("hidden.kernel", (2, 128)),
        ("output.kernel", (2, 64)),
    ]


def test_layers_are_found_under_vmap_jit_and_checkpoint():
    net, x = eqx.nn.MLP(3, 2, 5, 1, key=KEY), RNG.normal(size=(4, 3)).astype(np.float32)
    apply = eqx.filter_jit(eqx.filter_checkpoint(lambda net, x: jax.vmap(net)(x)))
    found = vectors(as_model(apply, net), x)
    hidden = jax.nn.relu(jax.vmap(net.layers[0])(x))
    np.testing.assert_allclose(found["layers.1.weight"], hidden, atol=1e-6)


def test_each_step_of_a_loop_over_stacked_weights_is_a_layer():
    w, x = RNG.normal(size=(3, 4, 4)), RNG.normal(size=(5, 4))
    apply = lambda p, x: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, p["w"])[0]  # noqa: E731
    found = vectors(as_model(apply, {"w": w}), x)
    assert list(found) == ["w[0]", "w[1]", "w[2]"]
    np.testing.assert_allclose(found["w[2]"], np.tanh(np.tanh(x @ w[0]) @ w[1]), atol=1e-5)


def test_a_recurrent_net_scores_each_input_by_itself():
    def apply(p, x):
        step = lambda h, token: (jnp.tanh(h @ p["state"] + token @ p["token"]), None)  # noqa: E731
        return jax.lax.scan(step, jnp.zeros((len(x), 3)), x.swapaxes(0, 1))[0]

    model = as_model(apply, {"state": RNG.normal(size=(3, 3)), "token": RNG.normal(size=(2, 3))})
    # As many steps as the rows of the batch that tells the two axes apart.
    x = RNG.normal(size=(300, 8, 2)).astype(np.float32)
    predictor = as_predictor(model, fit_novelty(model, model.mode, x, progress_bar=False))
    strange = x[:8].copy()
    strange[3] *= 30
    before, after = predictor.novelty(x[:8]), jax.jit(predictor.novelty)(strange)
    assert after[3] > 8
    np.testing.assert_allclose(np.delete(after, 3), np.delete(before, 3), atol=1e-3)


class Attention(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.head = nnx.Embed(20, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, tokens, mask):
        return self.head(self.attend(self.embed(tokens), mask=mask[:, None, None])[:, 0])


def test_attention_is_watched_once_at_its_inputs_and_padding_does_not_count():
    model, tokens = as_model(Attention()), RNG.integers(10, size=(128, 6))
    mask = np.arange(6) < RNG.integers(2, 5, size=(128, 1))
    idata = fit_novelty(model, model.mode, (tokens, mask), progress_bar=False)
    plain, other = (
        ev.novelty(predict(model, idata, (x, mask), progress_bar=False), by="layer")
        for x in (tokens, np.where(mask, tokens, 19))
    )
    assert list(plain["layer"]) == ["attend.query", "attend.out", "head"]
    np.testing.assert_allclose(plain, other, atol=1e-3)
