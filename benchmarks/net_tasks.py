"""The data and the nets of ``nets.py``, and how their owners train them."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy.ndimage import map_coordinates

from pp_bounded._jax.convolution import loop_safe
from pp_bounded.experiments._data import load_fashion_mnist, load_mnist
from pp_bounded.models import Mode, as_model, fit_posterior, sample_net
from pp_bounded.models._net.labelled import held_out_rows

BATCH_SIZE = 64
Rows = tuple[np.ndarray, np.ndarray]


class Splits(NamedTuple):
    """``development`` is for choosing the recipe's constants."""

    train: Rows
    held_out: Rows
    development: Rows
    test: Rows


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


class Regularised(Dense):
    """Two convolutions with BatchNorm, and dropout before each dense layer."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        super().__init__([256, 64, 10], rngs)
        self.convs = nnx.List(nnx.Conv(a, b, (3, 3), 2, rngs=rngs) for a, b in [(1, 16), (16, 16)])
        self.norms = nnx.List(nnx.BatchNorm(16, momentum=0.9, rngs=rngs) for _ in range(2))
        self.dropout = nnx.Dropout(0.15, rngs=rngs)

    def features(self, x: jax.Array) -> jax.Array:
        x = x[..., None]
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = jax.nn.relu(norm(conv(x)))
        return self.dropout(super().features(self.dropout(x)))


@jax.jit
def warped(key: jax.Array, images: jax.Array) -> jax.Array:
    """Each under its own small affine map."""
    middle = (images.shape[-1] - 1) / 2
    grid = jnp.indices(images.shape[1:]).reshape(2, -1) - middle

    def one(image: jax.Array, noise: jax.Array) -> jax.Array:
        places = (jnp.eye(2) + 0.1 * noise[:, :2]) @ grid + middle + 0.6 * noise[:, 2:]
        return map_coordinates(image, list(places), 1).reshape(image.shape)

    return jax.vmap(one)(images, jax.random.normal(key, (len(images), 2, 3)))


def _halved(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4))


def _image_splits(parts: list[Rows], prepare: Callable[[np.ndarray], np.ndarray]) -> Splits:
    return Splits(*((prepare(x), y.astype("i4")) for x, y in parts))


def _cut(data: Any, *spans: tuple[int, int]) -> list[Rows]:
    images, labels = np.asarray(data[0], "f4").reshape(-1, 28, 28), data[1]
    return [(images[a:b] / images.max(), labels[a:b]) for a, b in spans]


def digits(rows: int, held_out: int, folder: Path) -> Splits:
    spans = (0, rows), (50000, 50000 + held_out), (55000, 60000)
    parts = _cut(load_mnist("train", data_dir=folder), *spans)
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
    """Inputs and target are standardised."""
    rng = np.random.default_rng(0)
    rows = np.genfromtxt(folder / "uci" / f"{name}.csv", delimiter=",", skip_header=1, dtype="f4")
    rows = rows[rng.permutation(len(rows))]
    rows = (rows - rows[: ends[0]].mean(0)) / rows[: ends[0]].std(0)
    return Splits(*((part[:, :-1], part[:, -1]) for part in np.split(rows, ends)))


class Owner:
    """Trains a Flax net by AdamW along a cosine, at the rate and the decay that do best held out.

    ``sample_net`` is ``given`` the first ``shown`` rows, or all of them, as the owner read them.
    """

    def __init__(
        self,
        splits: Callable[[Path], Splits],
        net: Callable[[nnx.Rngs], Any],
        epochs: int,
        folder: Path,
        likelihood: str = "categorical",
        augments: bool = False,
        shown: int | None = None,
    ) -> None:
        self.splits, self._net, self._epochs = splits(folder), net, epochs
        self._augments, self.rows = augments, len(self.splits.train[1])
        self.steps = epochs * (self.rows // BATCH_SIZE)
        self.model = as_model(net(nnx.Rngs(0)), likelihood=likelihood, batch_size=BATCH_SIZE)
        self.given = (self._batches,) if augments else [a[:shown] for a in self.splits.train]
        self._graph = nnx.graphdef(net(nnx.Rngs(0)))
        self._optimizer = optax.inject_hyperparams(optax.adamw)(1.0, weight_decay=0.0)
        self._epoch = jax.jit(self._take_steps)

    def inputs(self, split: str) -> Any:
        return getattr(self.splits, split)[0]

    def trained(self, number: int) -> Mode:
        """A regression's noise is the size of its residuals on the training data."""
        return self._fit(number, *self._settings)

    def sample(self, mode: Mode, seed: int, held_out: bool, **options: Any) -> Any:
        options["held_out"] = self.splits.held_out if held_out else None
        return sample_net(
            self.model, *self.given, seed=seed, modes=mode, progress_bar=False, **options
        )

    def swag(self, mode: Mode, seed: int) -> Iterator[Any]:
        """The draws after a training's length of SGD, at each of two rates."""
        for rate in (0.05, 0.01) if self.model.likelihood == "categorical" else (0.002, 0.0005):
            with suppress(FloatingPointError):
                yield fit_posterior(
                    self.model, *self.given, method="swag", seed=seed, modes=mode, num_draws=16,
                    swag_epochs=self.steps * BATCH_SIZE / self.rows, learning_rate=rate,
                    progress_bar=False,
                )  # fmt: skip

    def last_layer(self, mode: Mode, split: str) -> Rows:
        """Its inputs, with a one for the bias, and its outputs."""
        net = self.model._network.net_with(mode.weights | mode.frozen)
        features = np.asarray(net.features(self.inputs(split)), float)
        return np.c_[features, np.ones(len(features))], np.asarray(net.output(features), float)

    @cached_property
    def _settings(self) -> tuple[float, float]:
        def nll(settings: tuple[float, float]) -> float:
            data = held_out_rows(self.model, self.splits.held_out)
            predicted = self.model._targets(*self._fit(99, *settings), data.inputs)
            return -float(predicted.log_prob(data.y).mean())

        return min(itertools.product((0.003, 0.01), (0.02, 0.2)), key=nll)

    def _batches(self, key: jax.Array) -> Iterator[Rows]:
        (x, y), count = self.splits.train, self.rows // BATCH_SIZE
        rows = np.asarray(jax.random.permutation(key, self.rows))[: count * BATCH_SIZE]
        images = np.asarray(warped(jax.random.fold_in(key, 1), x[rows]))
        return zip(np.split(images, count), np.split(y[rows], count), strict=True)

    def _fit(self, seed: int, rate: float, decay: float) -> Mode:
        _, params, rest = nnx.split(self._net(nnx.Rngs(seed)), nnx.Param, ...)
        moments, rng = self._optimizer.init(params), np.random.default_rng(seed)
        moments.hyperparams["weight_decay"] = jnp.float32(decay)
        state, (x, y) = (params, rest, moments), jax.device_put(self.splits.train)
        shares = np.arange(self.steps, dtype="f4").reshape(self._epochs, -1) / self.steps
        for rates in rate * (1 + np.cos(np.pi * shares)) / 2:
            batches = rng.permutation(self.rows)[: len(rates) * BATCH_SIZE].reshape(len(rates), -1)
            seen = warped(jax.random.key(rng.integers(2**31)), x) if self._augments else x
            state = self._epoch(state, batches, rates, (seen, y))
        net = nnx.merge(self._graph, *state[:2])
        mode = as_model(net, likelihood=self.model.likelihood).mode
        if "sigma" in mode.weights:
            mode.weights["sigma"] = jnp.sqrt(jnp.mean((net(x)[:, 0] - y) ** 2))
        return jax.device_get(mode)

    def _loss(self, params: Any, rest: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        net = nnx.merge(self._graph, params, rest, copy=True)
        output = net(x)
        if self.model.likelihood == "gaussian":
            return jnp.mean((output[:, 0] - y) ** 2), rest
        each = optax.softmax_cross_entropy_with_integer_labels(output, y)
        return each.mean(), nnx.state(net, nnx.Not(nnx.Param))

    def _take_steps(self, state: Any, batches: jax.Array, rates: jax.Array, data: Rows) -> Any:
        def step(state: Any, given: Any) -> Any:
            (params, rest, moments), (rows, rate) = state, given
            slope = jax.grad(loop_safe(self._loss), has_aux=True)
            gradient, rest = slope(params, rest, data[0][rows], data[1][rows])
            moments.hyperparams["learning_rate"] = rate
            updates, moments = self._optimizer.update(gradient, moments, params)
            return (optax.apply_updates(params, updates), rest, moments), None

        return jax.lax.scan(step, state, (batches, rates))[0]


def text_owner(how: str, folder: Path) -> Any:
    from net_text import TextOwner

    return TextOwner(how, folder)


_MNIST, _MLP = partial(digits, 50000, 5000), partial(Dense, [196, 100, 10])
TASKS: dict[str, Callable[[Path], Owner]] = {
    "mlp": partial(Owner, _MNIST, _MLP, 6),
    "cnn": partial(Owner, fashion, Convolutional, 24),
    "resnet": partial(Owner, fashion, Residual, 21),
    "encoder": partial(Owner, encoded_fashion, partial(Dense, [512, 64, 10]), 60),
    "airfoil": partial(
        Owner, partial(table, "airfoil", (900, 1100, 1200)), partial(Dense, [5, 64, 64, 1]), 200,
        likelihood="gaussian",
    ),
    "bikes": partial(
        Owner, partial(table, "bikesharing", (10000, 12000, 13000)),
        partial(Dense, [12, 64, 64, 1]), 40, likelihood="gaussian",
    ),
    "few-rows": partial(Owner, _MNIST, _MLP, 6, shown=1000),
    "augmented": partial(Owner, partial(digits, 2000, 1000), Regularised, 40, augments=True),
    "lora": partial(text_owner, "lora"),
    "fine-tuned": partial(text_owner, "whole"),
}  # fmt: skip
