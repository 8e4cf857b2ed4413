from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pp_bounded._jax.convolution import loop_safe

NHWC = ("NHWC", "HWIO", "NHWC")


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype("float32") for shape in shapes]


def conv(strides=(1, 1), padding="SAME", **options):
    options.setdefault("dimension_numbers", NHWC)
    return partial(lax.conv_general_dilated, window_strides=strides, padding=padding, **options)


def is_slow(fn, *args):
    text = str(jax.make_jaxpr(fn)(*args))
    return any(name in text for name in ("conv_general", "reduce_window_max", "select_and_"))


def value_and_pullback(fn, *args):
    value, pullback = jax.vjp(fn, *args)
    return value, pullback(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))


def assert_same(fn, *args, transform=lambda f: partial(value_and_pullback, f)):
    ours, xla = jax.jit(lambda *a: (transform(loop_safe(fn))(*a), transform(fn)(*a)))(*args)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(xla), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


CONVOLUTIONS = {
    "whole patches": (conv(), (2, 5, 6, 1), (3, 3, 1, 4)),
    "by rows": (conv(), (8, 6, 5, 4), (3, 2, 4, 2)),
    "by rows, dilated": (
        conv((1, 2), [(2, -1), (0, 1)], lhs_dilation=(2, 1), rhs_dilation=(2, 1)),
        (8, 6, 5, 4),
        (3, 2, 4, 2),
    ),
    "strided": (conv((2, 3), "VALID"), (2, 8, 9, 2), (3, 2, 2, 3)),
    "transposed": (
        conv(padding=[(2, 1), (-1, 2)], lhs_dilation=(2, 3)),
        (2, 4, 3, 2),
        (3, 3, 2, 3),
    ),
    "taps on padding": (conv((2, 2), [(3, 3), (1, 1)]), (2, 2, 1, 3), (7, 3, 3, 2)),
    "only padding": (conv((9, 1), [(3, 3), (0, 0)]), (1, 1, 2, 1), (2, 1, 1, 2)),
    "groups": (conv(feature_group_count=3, rhs_dilation=(2, 1)), (2, 5, 5, 6), (2, 3, 2, 9)),
    "1-D, channels first": (conv((2,), dimension_numbers=None), (2, 3, 9), (4, 3, 3)),
    "1-D by rows": (conv((1,), dimension_numbers=None), (9, 6, 9), (2, 6, 3)),
    "3-D, shuffled axes": (
        conv((1, 2, 1), dimension_numbers=("HCNDW", "WOHID", "DNCWH")),
        (4, 2, 3, 5, 3),
        (2, 3, 3, 2, 2),
    ),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_is_replaced_by_one_with_the_same_value_and_gradient(case):
    fn, *shapes = CONVOLUTIONS[case]
    assert not is_slow(partial(value_and_pullback, loop_safe(fn)), *normal(*shapes))
    assert_same(fn, *normal(*shapes))


def pool(x, window=(1, 2, 2, 1), strides=(1, 2, 2, 1), padding="VALID"):
    return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)


@pytest.mark.parametrize(
    "fn",
    [
        pool,
        partial(pool, window=(1, 3, 2, 1), strides=(1, 3, 2, 1), padding="SAME"),
        partial(pool, window=(1, 3, 3, 1), padding="SAME"),
    ],
    ids=["tiles", "padded tiles", "overlapping"],
)
def test_max_pooling_keeps_its_value_its_gradient_at_ties_and_its_nans(fn):
    x = normal((2, 7, 5, 3))[0].round()
    assert not is_slow(partial(value_and_pullback, loop_safe(fn)), x)
    assert_same(fn, x)
    x[0, 0, 1, 0] = np.nan
    assert np.isnan(jax.jit(loop_safe(fn))(x)[0, 0, 0, 0])


def net(kernel, x):
    return jnp.tanh(pool(conv()(x, kernel))).sum()


KERNEL, X = normal((3, 3, 2, 2), (2, 4, 4, 2))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda k, x: (jax.grad(f)(k, x) ** 2).sum()),
        lambda f: lambda k, x: jax.jvp(lambda k: jax.grad(f)(k, x), (k,), (k,)),
        lambda f: lambda k, x: jax.vmap(jax.grad(f), (None, 0))(k, x[:, None]),
        lambda f: lambda k, x: jax.vmap(jax.grad(f), (0, None))(jnp.stack([k, -k]), x),
    ],
    ids=["grad of grad", "Hessian product", "per-example gradients", "vmap over weights"],
)
def test_transformations_agree_and_bring_no_convolution_back(transform):
    assert not is_slow(transform(loop_safe(net)), KERNEL, X)
    assert_same(net, KERNEL, X, transform=transform)


def test_convolutions_in_nested_calls_are_reached():
    def nested(kernel, x):
        def body(total, scale):
            inner = jax.checkpoint(jax.jit(net))
            return total + lax.cond(scale > 0, inner, lambda k, x: 0.0, kernel, scale * x), None

        return lax.scan(body, 0.0, jnp.array([1.0, -1.0, 2.0]))[0]

    assert not is_slow(jax.grad(loop_safe(nested)), KERNEL, X)
    assert_same(nested, KERNEL, X)


def test_a_custom_derivative_around_a_convolution_is_kept():
    doubled = jax.custom_vjp(net)
    doubled.defvjp(lambda k, x: (net(k, x), k), lambda k, g: (2 * g * k, None))
    np.testing.assert_allclose(jax.jit(jax.grad(loop_safe(doubled)))(KERNEL, X), 2 * KERNEL)


def test_pytrees_static_arguments_and_closed_over_tracers_pass_through():
    def outer(wrap, kernel, x):
        def fn(tree, *, name):
            return {name: net(kernel, tree["x"]), "nothing": None}

        return wrap(fn)({"x": x}, name="out")["out"]

    ours, xla = (jax.jit(jax.grad(partial(outer, w)))(KERNEL, X) for w in (loop_safe, lambda f: f))
    np.testing.assert_allclose(ours, xla, atol=1e-5)


def test_cases_without_a_fast_form_are_left_alone():
    cases = [
        (conv(batch_group_count=2), *normal((4, 3, 3, 1), (2, 2, 1, 2))),
        (conv(), *normal((1, 12, 12, 1), (12, 12, 1, 1))),
        (conv(), np.ones((1, 3, 3, 1), "int32"), np.ones((2, 2, 1, 1), "int32")),
        (lambda a, b: jnp.sin(a) @ b, *normal((2, 2), (2, 2))),
    ]
    for fn, *args in cases:
        assert str(jax.make_jaxpr(loop_safe(fn))(*args)) == str(jax.make_jaxpr(fn)(*args))


def test_other_devices_keep_their_own_convolutions(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert is_slow(loop_safe(net), KERNEL, X)
