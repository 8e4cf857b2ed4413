from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from pp_bounded.models import CNN, MLP, ResNet18

KEY = jax.random.key(0)


def count(net):
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(net, nnx.Param)))


def test_the_cnn_has_the_weights_of_its_four_layers():
    layers = [(9, 16), (9 * 16, 32), (7 * 7 * 32, 64), (64, 10)]
    assert count(nnx.eval_shape(lambda: CNN(key=KEY))) == sum((a + 1) * b for a, b in layers)


def test_resnet18_has_the_standard_number_of_weights_on_imagenet():
    net = nnx.eval_shape(lambda: ResNet18(1000, key=KEY, input_shape=(224, 224, 3)))
    assert count(net) == 11_689_512


def test_resnet18_gives_one_logit_for_each_class():
    assert jax.eval_shape(lambda x: ResNet18(key=KEY)(x), np.ones((2, 28, 28))).shape == (2, 10)


def test_the_cnn_is_convolution_relu_and_pooling_in_the_usual_order():
    @jax.jit
    def both(x):
        net = CNN(3, key=KEY, input_shape=(9, 8, 1))
        h = x[..., None]
        for conv in (net.conv1, net.conv2):
            conv.bias[...] = np.linspace(-1, 1, conv.out_features)
            h = nnx.max_pool(nnx.relu(conv(h)), (2, 2), (2, 2))
        return net(x), net.output(nnx.relu(net.hidden(h.reshape(2, -1))))

    np.testing.assert_allclose(*both(np.random.default_rng(0).normal(size=(2, 9, 8))), atol=1e-5)


def test_the_mlp_activates_hidden_layers_but_not_the_output():
    net = MLP([2, 3, 2], key=KEY, activation="tanh")
    x = np.array([[3.0, -2.0]])
    expected = np.tanh(x @ net.hidden[0].kernel[...]) @ net.output.kernel[...]
    np.testing.assert_allclose(net(x), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: MLP([4], key=KEY), "sizes"),
        (lambda: MLP([4, 0, 2], key=KEY), "whole number"),
        (lambda: MLP([4, 2], key=KEY, activation="rleu"), "activation"),
        (lambda: MLP([4, 2], key=0), r"jax.random.key\(0\)"),
        (lambda: MLP([4, 2], key=KEY)(np.ones((4, 3))), "takes 4 features"),
        (lambda: CNN(key=KEY, input_shape=(28, 28)), "input_shape"),
        (lambda: CNN(key=KEY)(np.ones((2, 1, 28, 28))), "channels last"),
    ],
)
def test_bad_sizes_and_shapes_are_refused(run, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(run)


def test_a_seed_gives_the_net_that_its_key_does():
    x = np.ones((1, 8, 8, 1))
    for make in (partial(MLP, [64, 3]), partial(CNN, input_shape=(8, 8, 1))):
        np.testing.assert_array_equal(make(seed=3)(x), make(key=jax.random.key(3))(x))
