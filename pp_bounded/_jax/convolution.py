"""Convolution and pooling in forms that stay fast inside compiled loops on a CPU.

XLA's CPU compiler brings a convolution into the layout that its fast kernels need only at the top
level of a program. The convolutions that autodiff writes have other layouts, so inside ``scan``
they fall back to naive loops. Max pooling has a slow gradient everywhere. Here a convolution
becomes slices and one matrix product, and max pooling a mask; derivatives of any order are then
made of the same fast operations.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .programs import Rewriter, on_cpu

P = ParamSpec("P")
T = TypeVar("T")

# Each position in a window becomes an operation, so compile time bounds the window.
_LARGEST_WINDOW = 125


def loop_safe(fn: Callable[P, T]) -> Callable[P, T]:
    """``fn``, with convolutions and pooling whose derivatives are fast in a loop on a CPU.

    ``fn`` must be traceable. Its arguments reach it as they are, concrete ones included.
    """

    @functools.wraps(fn, updated=())
    def safe(*args: P.args, **kwargs: P.kwargs) -> T:
        return _FAST(lambda: fn(*args, **kwargs)) if on_cpu() else fn(*args, **kwargs)

    return safe


def _fast_form(equation: Any) -> Callable[..., jax.Array] | None:
    """A function of the equation's operands that can replace it, if there is one."""
    name, params = equation.primitive.name, equation.params
    if name not in ("conv_general_dilated", "reduce_window_max"):
        return None
    arrays = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    # An exported program's sizes may be symbols, and it may run on any device.
    if any(map(jax.export.is_symbolic_dim, arrays[0].shape)):
        return None
    if not all(array.size and jnp.issubdtype(array.dtype, jnp.floating) for array in arrays):
        return None
    if name == "conv_general_dilated":
        window = [arrays[1].shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
        suits = params["batch_group_count"] == 1 and 0 < len(window) <= 3
        form = _compiled(_convolve, **params)
    else:
        window = params["window_dimensions"]
        suits = {*params["base_dilation"], *params["window_dilation"]} == {1}
        form = _compiled(_max_pool, window, params["window_strides"], params["padding"])
    return form if suits and math.prod(window) <= _LARGEST_WINDOW else None


_FAST = Rewriter(_fast_form)


@functools.lru_cache(maxsize=512)
def _compiled(form: Callable[..., jax.Array], /, *args: Any, **kwargs: Any) -> Any:
    """The same object for the same settings, so that calls outside ``jit`` compile only once."""
    return jax.jit(functools.partial(form, *args, **kwargs))


class _Slide(NamedTuple):
    """How a kernel moves along one axis. A tap is one position in the kernel."""

    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    input_dilation: int

    def padded(self, x: jax.Array, axis: int) -> jax.Array:
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (*self.padding, self.input_dilation - 1)
        return lax.pad(x, jnp.zeros((), x.dtype), widths) if any(widths[axis]) else x

    def under_tap(self, padded: jax.Array, axis: int, tap: int) -> jax.Array:
        """The values that one tap meets as the kernel slides."""
        stop = padded.shape[axis] - (self.taps - 1 - tap) * self.dilation
        return lax.slice_in_dim(padded, tap * self.dilation, stop, self.stride, axis)

    def useful_taps(self, size: int) -> range:
        """Leaves out the taps that meet only padding, as most do in a deep net's last layers."""
        low, high = self.padding
        end = low + (size - 1) * self.input_dilation
        travel = (end + high - (self.taps - 1) * self.dilation) // self.stride * self.stride
        useful = [i for i in range(self.taps) if low - travel <= i * self.dilation <= end]
        return range(useful[0], useful[-1] + 1) if useful else range(self.taps)

    def keeping(self, taps: range) -> "_Slide":
        low, high = self.padding
        padding = (low - taps.start * self.dilation, high - (self.taps - taps.stop) * self.dilation)
        return self._replace(taps=len(taps), padding=padding)


def _convolve(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    (batch, feature, *space), (outputs, inputs, *taps), out_spec = params["dimension_numbers"]
    x, kernel = lhs.transpose(batch, *space, feature), rhs.transpose(*taps, inputs, outputs)
    settings = (params[k] for k in ("window_strides", "rhs_dilation", "padding", "lhs_dilation"))
    slides = {}
    for axis, slide in enumerate(map(_Slide, kernel.shape[:-2], *settings), start=1):
        useful = slide.useful_taps(x.shape[axis])
        kernel = lax.slice_in_dim(kernel, useful.start, useful.stop, axis=axis - 1)
        slides[axis] = slide.keeping(useful)

    groups = params["feature_group_count"]
    options = {key: params[key] for key in ("precision", "preferred_element_type")}
    if groups == 1 and _is_cheaper_by_rows(x, kernel, slides):
        # The first axis's taps become extra outputs, to be shifted and added after the product.
        first = slides.pop(1)
        stacked = _product(_patches(x, slides), jnp.moveaxis(kernel, 0, -2), options)
        parts = jnp.split(stacked, first.taps, axis=-1)
        shifted = [first.under_tap(first.padded(part, 1), 1, i) for i, part in enumerate(parts)]
        result = functools.reduce(jnp.add, shifted)
    elif groups == 1:
        result = _product(_patches(x, slides), kernel, options)
    else:
        patches = _patches(x.reshape(*x.shape[:-1], groups, -1), slides)
        kernel = kernel.reshape(patches.shape[-1], groups, -1)
        result = jnp.einsum("...gk,kgo->...go", patches, kernel, **options)
        result = result.reshape(*patches.shape[:-2], -1)
    return jnp.moveaxis(result, range(result.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))


def _is_cheaper_by_rows(x: jax.Array, kernel: jax.Array, slides: dict[int, _Slide]) -> bool:
    """Whether that form moves less memory, and makes the product squarer, than whole patches."""
    first, patch, outputs = slides[1], math.prod(kernel.shape[:-1]), kernel.shape[-1]
    return (
        first.stride == 1
        and x.dtype.itemsize >= 4  # Half precision would be rounded once for each tap.
        and math.prod(x.shape[:-1]) > 4 * patch  # Else reordering the kernel costs more.
        and patch // first.taps + first.taps * outputs <= patch
    )


def _patches(x: jax.Array, slides: dict[int, _Slide]) -> jax.Array:
    """Lay the values under the kernel along the last axis, in the kernel's own order."""
    for axis, slide in reversed(slides.items()):
        padded = slide.padded(x, axis)
        x = jnp.concatenate([slide.under_tap(padded, axis, i) for i in range(slide.taps)], axis=-1)
    return x


def _product(patches: jax.Array, kernel: jax.Array, options: dict[str, Any]) -> jax.Array:
    size = patches.shape[-1]
    product = jnp.dot(patches.reshape(-1, size), kernel.reshape(size, -1), **options)
    return product.reshape(*patches.shape[:-1], -1)


def _max_pool(
    window: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]], x: jax.Array
) -> jax.Array:
    if any(map(any, padding)):
        x = lax.pad(x, jnp.asarray(-jnp.inf, x.dtype), [(*edges, 0) for edges in padding])
    if window != strides:
        for axis in reversed(range(x.ndim)):
            slide = _Slide(window[axis], strides[axis], 1, (0, 0), 1)
            x = functools.reduce(
                _first_max, [slide.under_tap(x, axis, i) for i in range(slide.taps)]
            )
        return x

    counts = [n // k for n, k in zip(x.shape, window, strict=True)]
    x = x[tuple(slice(count * k) for count, k in zip(counts, window, strict=True))]
    shape, axes = [], []
    for count, k in zip(counts, window, strict=True):
        shape.append(count)
        if k > 1:
            axes.append(len(shape))
            shape.append(k)
    return _tile_max(x.reshape(shape), tuple(axes))


def _first_max(a: jax.Array, b: jax.Array) -> jax.Array:
    """A tie gives the whole derivative to the first of its values, as ``reduce_window`` does."""
    return jnp.where((a >= b) | jnp.isnan(a), a, b)


def _members(tiles: jax.Array, axes: tuple[int, ...]) -> list[jax.Array]:
    """One array for each position in a tile, in row-major order."""
    members = [tiles]
    for done, axis in enumerate(axes):
        positions = range(tiles.shape[axis])
        members = [lax.index_in_dim(m, i, axis - done, False) for m in members for i in positions]
    return members


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _tile_max(tiles: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return functools.reduce(jnp.maximum, _members(tiles, axes))


@_tile_max.defjvp
def _tile_max_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    """One mask over all the tiles, which again picks the first of equal values."""
    (tiles,), (tangent,) = primals, tangents
    top = _tile_max(tiles, axes)
    *others, _ = _members(tiles, axes)
    first = jnp.full(top.shape, len(others))
    for i in reversed(range(len(others))):
        first = jnp.where(others[i] == top, i, first)
    shape = [n if axis in axes else 1 for axis, n in enumerate(tiles.shape)]
    chosen = jnp.expand_dims(first, axes) == jnp.arange(len(others) + 1).reshape(shape)
    return top, jnp.where(chosen, tangent, 0).sum(axes)
