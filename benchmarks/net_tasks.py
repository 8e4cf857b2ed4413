"""The data and the nets of ``nets.py``, and how their owners train them."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from scipy import ndimage

from pp_bounded._jax.convolution import loop_safe
from pp_bounded.experiments._data import load_fashion_mnist, load_mnist

BATCH_SIZE = 64
Rows = tuple[np.ndarray, np.ndarray]


class Splits(NamedTuple):
    """``development`` is for choosing the recipe's constants, on the first three tasks."""

    train: Rows
    held_out: Rows
    development: Rows
    test: Rows
    shifted: Rows


class Task(NamedTuple):
    splits: Callable[[Path], Splits]
    net: Callable[[nnx.Rngs], Any]
    epochs: int
    likelihood: str = "categorical"


class Dense(nnx.Module):
    def __init__(self, sizes: list[int], rngs: nnx.Rngs) -> None:
        layers = [nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(sizes)]
        self.hidden, self.output = nnx.List(layers[:-1]), layers[-1]

    def features(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for layer in self.hidden:
            x = jax.nn.relu(layer(x))
        return x

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.output(self.features(x))


class Convolutional(Dense):
    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__([256, 48, 10], rngs)
        self.first = nnx.Conv(1, 8, (3, 3), 2, rngs=rngs)
        self.second = nnx.Conv(8, 16, (3, 3), 2, rngs=rngs)

    def features(self, x: jax.Array) -> jax.Array:
        return super().features(jax.nn.relu(self.second(jax.nn.relu(self.first(x[..., None])))))


class Residual(Dense):
    """A stem and two residual blocks, with BatchNorm after each convolution."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__([256, 10], rngs)
        conv = partial(nnx.Conv, out_features=16, use_bias=False, rngs=rngs)
        blocks = [conv(16, kernel_size=(3, 3)) for _ in range(4)]
        self.convs = nnx.List([conv(1, kernel_size=(5, 5), strides=3, padding="VALID"), *blocks])
        self.norms = nnx.List([nnx.BatchNorm(16, momentum=0.9, rngs=rngs) for _ in range(5)])

    def features(self, x: jax.Array) -> jax.Array:
        def layer(number: int, x: jax.Array) -> jax.Array:
            return self.norms[number](self.convs[number](x))

        x = jax.nn.relu(layer(0, x[..., None]))
        for first in (1, 3):
            x = jax.nn.relu(x + layer(first + 1, jax.nn.relu(layer(first, x))))
        return super().features(x)


def _halved(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4))


def _image_splits(parts: list[Rows], prepare: Callable[[np.ndarray], np.ndarray]) -> Splits:
    """The shift turns the test images by 15 degrees."""
    turned = ndimage.rotate(parts[-1][0], 15, (1, 2), reshape=False, order=1), parts[-1][1]
    return Splits(*((prepare(x), y.astype("i4")) for x, y in [*parts, turned]))


def _cut(data: Any, *spans: tuple[int, int]) -> list[Rows]:
    images, labels = np.asarray(data[0], "f4").reshape(-1, 28, 28), data[1]
    return [(images[a:b] / images.max(), labels[a:b]) for a, b in spans]


def digits(folder: Path) -> Splits:
    parts = _cut(load_mnist("train", data_dir=folder), (0, 50000), (50000, 55000), (55000, 60000))
    return _image_splits(parts + _cut(load_mnist("test", data_dir=folder), (0, 10000)), _halved)


def fashion(folder: Path) -> Splits:
    spans = (0, 4000), (4000, 5000), (5000, 7000), (7000, 10000)
    return _image_splits(_cut(load_fashion_mnist("test", data_dir=folder), *spans), _halved)


def encoded_fashion(folder: Path) -> Splits:
    """What ImageNet's ResNet18 gives its head. ``sample_net`` would keep these features itself."""
    import torch
    from pyro_resnet import encoder

    net = encoder()

    @torch.no_grad()
    def encode(images: np.ndarray) -> np.ndarray:
        x = torch.nn.functional.pad(torch.tensor(images), (2, 2, 2, 2))[:, None].repeat(1, 3, 1, 1)
        return torch.cat([net((part - 0.45) / 0.225) for part in x.split(100)]).numpy()

    spans = (0, 500), (4000, 4500), (5000, 5100), (7000, 9000)
    return _image_splits(_cut(load_fashion_mnist("test", data_dir=folder), *spans), encode)


def table(name: str, ends: tuple[int, int, int], folder: Path) -> Splits:
    """Inputs and target are standardised. The shift adds noise of 0.1 sds to the test inputs."""
    rng = np.random.default_rng(0)
    rows = np.genfromtxt(folder / "uci" / f"{name}.csv", delimiter=",", skip_header=1, dtype="f4")
    rows = rows[rng.permutation(len(rows))]
    rows = (rows - rows[: ends[0]].mean(0)) / rows[: ends[0]].std(0)
    parts = [(part[:, :-1], part[:, -1]) for part in np.split(rows, ends)]
    x, y = parts[-1]
    return Splits(*parts, (x + 0.1 * rng.standard_normal(x.shape, "f4"), y))


TASKS = {
    "mlp": Task(digits, partial(Dense, [196, 100, 10]), 6),
    "cnn": Task(fashion, Convolutional, 24),
    "airfoil": Task(
        partial(table, "airfoil", (900, 1100, 1200)),
        partial(Dense, [5, 64, 64, 1]), 200, "gaussian",
    ),
    "resnet": Task(fashion, Residual, 21),
    "bikes": Task(
        partial(table, "bikesharing", (10000, 12000, 13000)),
        partial(Dense, [12, 64, 64, 1]), 40, "gaussian",
    ),
    "encoder": Task(encoded_fashion, partial(Dense, [512, 64, 10]), 60),
}  # fmt: skip


def trainer(task: Task, train: Rows) -> Callable[..., Any]:
    """AdamW along a cosine, as ``fit(net, seed, epochs, rate, decay)``, which gives a new net."""
    graph = nnx.graphdef(task.net(nnx.Rngs(0)))
    optimizer = optax.inject_hyperparams(optax.adamw)(1.0, weight_decay=0.0)

    def loss(params: Any, rest: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        net = nnx.merge(graph, params, rest, copy=True)
        output = net(x)
        if task.likelihood == "gaussian":
            return jnp.mean((output[:, 0] - y) ** 2), rest
        each = optax.softmax_cross_entropy_with_integer_labels(output, y)
        return each.mean(), nnx.state(net, nnx.Not(nnx.Param))

    @jax.jit
    def epoch(state: Any, batches: jax.Array, rates: jax.Array, data: Rows) -> Any:
        def step(state: Any, given: Any) -> Any:
            (params, rest, moments), (rows, rate) = state, given
            slope = jax.grad(loop_safe(loss), has_aux=True)
            gradient, rest = slope(params, rest, data[0][rows], data[1][rows])
            moments.hyperparams["learning_rate"] = rate
            updates, moments = optimizer.update(gradient, moments, params)
            return (optax.apply_updates(params, updates), rest, moments), None

        return jax.lax.scan(step, state, (batches, rates))[0]

    def fit(net: Any, seed: int, epochs: int, rate: float, decay: float) -> Any:
        _, params, rest = nnx.split(net, nnx.Param, ...)
        moments, rng, count = optimizer.init(params), np.random.default_rng(seed), len(train[1])
        moments.hyperparams["weight_decay"] = jnp.float32(decay)
        steps, state, data = count // BATCH_SIZE, (params, rest, moments), jax.device_put(train)
        shares = np.arange(epochs * steps, dtype="f4").reshape(epochs, steps) / (epochs * steps)
        for rates in rate * (1 + np.cos(np.pi * shares)) / 2:
            batches = rng.permutation(count)[: steps * BATCH_SIZE].reshape(steps, -1)
            state = epoch(state, batches, rates, data)
        return nnx.merge(graph, *state[:2])

    return fit
