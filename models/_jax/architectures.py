"""The papers' nets, in Flax NNX. The last layer of each is called ``output``."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx

from pp_bounded._arguments import jax_key, whole

_CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")
_ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "gelu": jax.nn.gelu, "silu": jax.nn.silu}


class MLP(nnx.Module):
    """A multilayer perceptron, with layers ``hidden.0``, ``hidden.1``, … and ``output``.

    Args:
        sizes: The numbers of inputs, of units in each hidden layer, and of outputs. Each input
            is flattened first.
        key: Draws the initial weights.
        seed: A number in place of the key.
        activation: ``"relu"``, ``"tanh"``, ``"gelu"``, ``"silu"`` or a function.

    Example:
        >>> MLP([64, 32, 10], key=jax.random.key(0))(jnp.ones((5, 8, 8))).shape
        (5, 10)
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        key: jax.Array | None = None,
        seed: int | None = None,
        activation: str | Callable[[jax.Array], jax.Array] = "relu",
    ) -> None:
        if not hasattr(sizes, "__len__") or len(sizes) < 2:
            raise ValueError(f"sizes must be [inputs, hidden units…, outputs], not {sizes!r}.")
        for size in sizes:
            whole("Each of sizes", size)
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(
                f"activation must be a function or one of {list(_ACTIVATIONS)}, not {activation!r}."
            )
        rngs = nnx.Rngs(jax_key(key, seed))
        *hidden, output = [nnx.Linear(int(a), int(b), rngs=rngs) for a, b in pairwise(sizes)]
        self.hidden = nnx.List(hidden)
        self.output = output
        self.num_inputs = int(sizes[0])
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        activation = self.activation if callable(self.activation) else _ACTIVATIONS[self.activation]
        h = x.reshape(x.shape[0], -1)
        if h.shape[1] != self.num_inputs:
            raise ValueError(
                f"This MLP takes {self.num_inputs} features per input, but inputs of shape "
                f"{x.shape[1:]} have {h.shape[1]}. Put one input in each row, or change sizes[0]."
            )
        for layer in self.hidden:
            h = activation(layer(h))
        return self.output(h)


class CNN(nnx.Module):
    """The lbMALA paper's small convolutional net: 105,866 weights on MNIST.

    Two 3×3 convolutions, ``conv1`` and ``conv2``, of 16 and 32 channels, each with ReLU and 2×2
    max pooling; then the dense layers ``hidden``, of 64 units, and ``output``.

    Args:
        num_outputs: The number of classes, or of regression targets.
        key: Draws the initial weights.
        seed: A number in place of the key.
        input_shape: An image's height, width and channels.

    Example:
        >>> CNN(key=jax.random.key(0))(jnp.ones((5, 28, 28, 1))).shape
        (5, 10)
    """

    def __init__(
        self,
        num_outputs: int = 10,
        *,
        key: jax.Array | None = None,
        seed: int | None = None,
        input_shape: Sequence[int] = (28, 28, 1),
    ) -> None:
        whole("num_outputs", num_outputs)
        self.input_shape = height, width, channels = _image_shape(input_shape, smallest=4)
        rngs = nnx.Rngs(jax_key(key, seed))
        self.conv1 = nnx.Conv(channels, 16, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear((height // 4) * (width // 4) * 32, 64, rngs=rngs)
        self.output = nnx.Linear(64, num_outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = _images(x, self.input_shape)
        for conv in (self.conv1, self.conv2):
            # The bias and ReLU commute with a maximum, and after it have a quarter of the work.
            kernel, bias = conv.kernel[...], conv.bias[...]  # type: ignore[index]
            dtype = jnp.result_type(h, kernel)
            h = jax.lax.conv_general_dilated(
                h.astype(dtype), kernel.astype(dtype), (1, 1), "SAME", None, None, _CHANNELS_LAST
            )
            h = jax.nn.relu(nnx.max_pool(h, (2, 2), (2, 2)) + bias)
        return self.output(jax.nn.relu(self.hidden(h.reshape(h.shape[0], -1))))


class ResNet18(nnx.Module):
    """ResNet18 (He et al., 2016): 11,175,370 weights on MNIST.

    Its layers are ``stem`` (7×7, stride 2, then max pooling), ``blocks.0`` to ``blocks.7`` (two
    each of 64, 128, 256 and 512 channels) and, after global average pooling, ``output``.

    Args:
        num_outputs: The number of classes, or of regression targets.
        key: Draws the initial weights.
        seed: A number in place of the key.
        input_shape: An image's height, width and channels.
    """

    def __init__(
        self,
        num_outputs: int = 10,
        *,
        key: jax.Array | None = None,
        seed: int | None = None,
        input_shape: Sequence[int] = (28, 28, 1),
    ) -> None:
        whole("num_outputs", num_outputs)
        self.input_shape = _image_shape(input_shape, smallest=1)
        rngs = nnx.Rngs(jax_key(key, seed))
        self.stem = _NormalizedConv(self.input_shape[-1], 64, 7, 2, rngs)
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.blocks = nnx.List([_ResidualBlock(a, b, rngs) for a, b in pairwise(widths)])
        self.output = nnx.Linear(512, num_outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = jax.nn.relu(self.stem(_images(x, self.input_shape)))
        h = nnx.max_pool(h, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            h = block(h)
        return self.output(h.mean(axis=(1, 2)))


class _NormalizedConv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class _ResidualBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        widens = outputs != inputs
        self.first = _NormalizedConv(inputs, outputs, 3, 2 if widens else 1, rngs)
        self.second = _NormalizedConv(outputs, outputs, 3, 1, rngs)
        self.shortcut = _NormalizedConv(inputs, outputs, 1, 2, rngs) if widens else None

    def __call__(self, x: jax.Array) -> jax.Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        return jax.nn.relu(skipped + self.second(jax.nn.relu(self.first(x))))


def _image_shape(shape: Sequence[int], smallest: int) -> tuple[int, int, int]:
    if len(shape) != 3 or min(shape[:2]) < smallest or shape[2] < 1:
        raise ValueError(
            f"input_shape must be (height, width, channels), at least {smallest} pixels a side, "
            f"not {shape!r}."
        )
    height, width, channels = map(int, shape)
    return height, width, channels


def _images(x: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    images = x[..., None] if x.ndim == 3 else x
    if images.shape[1:] != shape:
        raise ValueError(
            f"This net takes a batch of images of shape {shape}, channels last, but each input "
            f"has shape {x.shape[1:]}. Reshape or transpose x, or set input_shape."
        )
    return images
