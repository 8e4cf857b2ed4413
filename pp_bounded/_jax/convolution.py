"""Convolution and pooling in forms that stay fast inside compiled loops on a CPU.

XLA's CPU compiler brings a convolution into the layout that its fast kernels need only at the top
level of a program. The convolutions that autodiff writes have other layouts, so inside ``scan``
they fall back to naive loops. Window pooling has a slow gradient everywhere.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr

P = ParamSpec("P")
T = TypeVar("T")

# Each position in a window becomes an operation, so compile time bounds the window.
_LARGEST_WINDOW = 125

_CALLS = {"jit", "closed_call", "scan", "while", "cond", "remat2", "checkpoint"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call"}


def loop_safe(fn: Callable[P, T]) -> Callable[P, T]:
    """``fn``, with convolutions and pooling whose derivatives are fast in a loop on a CPU.

    ``fn`` must be traceable. Its arguments reach it as they are, concrete ones included.
    """

    @functools.wraps(fn, updated=())
    def safe(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _on_cpu():
            return fn(*args, **kwargs)
        traced, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        outputs = jax.core.eval_jaxpr(_rewritten(traced).jaxpr, traced.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return safe


def _on_cpu() -> bool:
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


# JAX caches compiled calls by the identity of their jaxpr, so each is rewritten only once.
_REWRITTEN: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _rewritten(value: Any) -> Any:
    """A jaxpr, or a tuple of them, with the slow operations replaced; else ``value`` itself."""
    if type(value) is tuple:
        items = tuple(map(_rewritten, value))
        return value if _same(items, value) else items
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    if value not in _REWRITTEN:
        if isinstance(value, Jaxpr):
            equations = [_rewritten_equation(equation) for equation in value.eqns]
            new = None if _same(equations, value.eqns) else value.replace(eqns=equations)
        else:
            inner = _rewritten(value.jaxpr)
            new = None if inner is value.jaxpr else value.replace(jaxpr=inner)
        _REWRITTEN[value] = new
    return _REWRITTEN[value] or value


def _rewritten_equation(equation: Any) -> Any:
    name = equation.primitive.name
    if name in _CALLS:
        params = {key: _rewritten(value) for key, value in equation.params.items()}
        unchanged = _same(list(params.values()), list(equation.params.values()))
        return equation if unchanged else equation.replace(params=params)
    operands = [variable.aval for variable in equation.invars]
    if name not in _FORMS or not _suits(name, operands, equation.outvars[0].aval, equation.params):
        return equation
    # Under jit the new form is a single equation, which can take the old one's place.
    form = functools.partial(_FORMS[name], **equation.params)
    (call,) = jax.make_jaxpr(form)(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))


def _suits(name: str, operands: Sequence[Any], result: Any, params: dict[str, Any]) -> bool:
    if not all(a.size and jnp.issubdtype(a.dtype, jnp.floating) for a in (*operands, result)):
        return False
    if name != "conv_general_dilated":
        return math.prod(params["window_dimensions"]) <= _LARGEST_WINDOW
    window = [operands[1].shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    return params["batch_group_count"] == 1 and math.prod(window) <= _LARGEST_WINDOW


def _shifts(
    x: jax.Array, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> Iterator[jax.Array]:
    """For each position in the window, the values that it covers as the window slides."""
    spans = [n - (k - 1) * d for n, k, d in zip(x.shape, window, dilation, strict=True)]
    for position in itertools.product(*map(range, window)):
        start = [i * d for i, d in zip(position, dilation, strict=True)]
        yield lax.slice(x, start, [a + b for a, b in zip(start, spans, strict=True)], strides)


def _padded(
    x: jax.Array, fill: float, padding: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> jax.Array:
    widths = [(*edges, d - 1) for edges, d in zip(padding, dilation, strict=True)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths) if any(map(any, widths)) else x


def _convolve(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """A convolution as its patches times its kernel."""
    (batch, feature, *space), (outputs, inputs, *taps), out_spec = params["dimension_numbers"]
    groups = params["feature_group_count"]
    x, kernel = lhs.transpose(batch, *space, feature), rhs.transpose(*taps, inputs, outputs)
    x = _padded(x, 0, [(0, 0), *params["padding"], (0, 0)], [1, *params["lhs_dilation"], 1])
    window, strides, dilation = (
        [1, *values, 1]
        for values in (kernel.shape[:-2], params["window_strides"], params["rhs_dilation"])
    )
    shifts = list(_shifts(x, window, strides, dilation))
    options = {key: params[key] for key in ("precision", "preferred_element_type")}
    if groups == 1:
        patches = jnp.concatenate(shifts, axis=-1).reshape(-1, math.prod(kernel.shape[:-1]))
        result = jnp.dot(patches, kernel.reshape(-1, kernel.shape[-1]), **options)
    else:
        patches = jnp.concatenate([s.reshape(-1, groups, kernel.shape[-2]) for s in shifts], -1)
        kernel = kernel.reshape(patches.shape[-1], groups, -1)
        result = jnp.einsum("ngk,kgo->ngo", patches, kernel, **options)
    result = result.reshape(*shifts[0].shape[:-1], -1)
    return jnp.moveaxis(result, range(result.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))


def _pool(combine: Callable[..., Any], fill: float, x: jax.Array, **params: Any) -> jax.Array:
    x = _padded(x, fill, params["padding"], params["base_dilation"])
    layout = (params[key] for key in ("window_dimensions", "window_strides", "window_dilation"))
    window, strides, dilation = layout
    if window == strides and set(dilation) == {1}:
        x = x[tuple(slice(n - n % k) for n, k in zip(x.shape, window, strict=True))]
        return _tile_max(x, window)
    return functools.reduce(combine, _shifts(x, window, strides, dilation))


def _tiles(x, window):
    return x.reshape([m for n, k in zip(x.shape, window, strict=True) for m in (n // k, k)])


def _members(tiles, window):
    return [
        tiles[tuple(s for i in position for s in (slice(None), slice(i, i + 1)))]
        for position in itertools.product(*map(range, window))
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _tile_max(x, window):
    return functools.reduce(jnp.maximum, _members(_tiles(x, window), window)).squeeze(
        range(1, 2 * x.ndim, 2)
    )


@_tile_max.defjvp
def _tile_max_jvp(window, primals, tangents):
    (x,), (dx,) = primals, tangents
    axes = tuple(range(1, 2 * x.ndim, 2))
    top = _tile_max(x, window)
    first = jnp.zeros(jnp.expand_dims(top, axes).shape, jnp.int8)
    for i, m in reversed(list(enumerate(_members(_tiles(x, window), window)))):
        first = jnp.where(m == jnp.expand_dims(top, axes), i, first)
    chosen = first == _tiles(jnp.arange(math.prod(window), dtype=jnp.int8).reshape(window), window)
    return top, jnp.where(chosen, _tiles(dx, window), 0).sum(axes)


# A tie gives the whole gradient to the first of its values, as reduce_window does.
def _first_max(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((a >= b) | jnp.isnan(a), a, b)


def _compiled(form: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *operands, **params: jax.jit(functools.partial(form, **params))(*operands)


_FORMS = {
    "conv_general_dilated": _compiled(_convolve),
    "reduce_window_max": _compiled(functools.partial(_pool, _first_max, -math.inf)),
}
