"""The usual detectors of strange inputs, which read a single net's logits or features.

Each takes the net's pass over the training images, and their labels. It returns a function that
scores another pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from pp_bounded.models import Mode, NetModel
from pp_bounded.models._jax.layer_inputs import visit_layers
from pp_bounded.models._net.data import Inputs, windows

_BATCH_SIZE = 64


class Pass(NamedTuple):
    """The last layer's ``features`` and weights, and the sums that Gram's detector reads."""

    features: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    grams: list[np.ndarray]

    @property
    def logits(self) -> np.ndarray:
        return self.features @ self.kernel + self.bias


Scorer = Callable[[Pass], np.ndarray]


def passed(model: NetModel, mode: Mode, x: np.ndarray, orders: int) -> Pass:
    arrays, batches = jax.device_put(mode.weights | mode.frozen), []
    for rows, new in windows(len(x), _BATCH_SIZE, overlap=True):
        found = model._jit(_read_layers)(arrays, x[rows], np.arange(1.0, orders + 1))
        batches.append([np.asarray(part)[-new:] for part in found])
    *grams, features = (np.concatenate(parts, dtype=float) for parts in zip(*batches, strict=True))
    kernel, bias = (np.asarray(arrays[f"output.{name}"]) for name in ("kernel", "bias"))
    return Pass(features, kernel, bias, grams)


def _read_layers(model: NetModel, arrays: Any, x: jax.Array, orders: jax.Array) -> list[jax.Array]:
    """The rows' sums of the Gram matrices of what each layer meets, and then the last features."""
    found = visit_layers(model._network, arrays, Inputs((x,), {}), lambda _, given: given.values)
    if "hidden.kernel" in found and "conv2.kernel" in arrays:
        # The CNN has flattened this one.
        channels = arrays["conv2.kernel"].shape[-1]
        found["hidden.kernel"] = found["hidden.kernel"].reshape(len(x), -1, channels)
    # A shortcut reads what its block's first layer does.
    maps = [
        v.reshape(len(x), -1, v.shape[-1]) for name, v in found.items() if "shortcut" not in name
    ]

    def grams(values: jax.Array) -> jax.Array:
        sums, power = jnp.zeros((len(x), len(orders), values.shape[-1])), values
        for order in range(len(orders)):
            sums = sums.at[:, order].set((power * power.sum(-1, keepdims=True)).sum(1))
            power *= values
        roots = jnp.sign(sums) * jnp.abs(sums) ** (1 / orders[:, None])
        return roots.reshape(len(x), len(orders) * values.shape[-1])

    return [*map(grams, maps), maps[-1][:, 0]]


def gram(seen: Pass, y: np.ndarray, *, orders: int, image: bool) -> Scorer:
    """How far the sums lie outside their class's range (Sastry and Oore, 2020).

    A tenth of the rows is kept out of the ranges, to put the layers on one scale.
    """
    aside, layers = np.arange(len(y)) % 10 == 0, range(int(not image), len(seen.grams))
    classes = [(y == label) & ~aside for label in range(len(seen.bias))]
    ranges = [np.array([np.quantile(g[rows], [0, 1], 0) for rows in classes]) for g in seen.grams]

    def deviation(layer: int, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        low, high = ranges[layer][labels].swapaxes(0, 1)
        below, above = np.maximum(low - values, 0), np.maximum(values - high, 0)
        return np.sum(below / abs(low + 1e-6) + above / abs(high + 1e-6), axis=1)

    units = {n: deviation(n, seen.grams[n][aside], y[aside]).mean() or 1 for n in layers}
    return lambda new: np.sum(
        [deviation(n, new.grams[n], new.logits.argmax(1)) / units[n] for n in layers], axis=0
    )


def mahalanobis(seen: Pass, y: np.ndarray) -> Scorer:
    """To the nearest class's mean, under one covariance for all (Lee et al., 2018)."""
    means = np.array([seen.features[y == label].mean(0) for label in range(len(seen.bias))])
    within = np.cov((seen.features - means[y]).T, bias=True)
    # A unit that never fired in training counts heavily if it fires now.
    variances, axes = np.linalg.eigh(within + 1e-6 / len(y) * np.eye(len(within)))
    whitening = axes / np.sqrt(variances)
    return lambda new: cdist(new.features @ whitening, means @ whitening).min(axis=1) ** 2


def knn(seen: Pass, y: np.ndarray, *, k: int) -> Scorer:
    """To the k-th nearest training image, between features of length 1 (Sun et al., 2022)."""
    nearest = NearestNeighbors(n_neighbors=k).fit(normalize(seen.features))
    return lambda new: nearest.kneighbors(normalize(new.features))[0][:, -1]


def vim(seen: Pass, y: np.ndarray, *, share: float) -> Scorer:
    """The energy, plus the features' length outside their principal space (Wang et al., 2022)."""
    origin = -np.linalg.pinv(seen.kernel.T) @ seen.bias
    # Units that never fire would leave it no residual.
    kept = round(share * seen.features.any(axis=0).sum())
    minor = np.linalg.svd(seen.features - origin, full_matrices=len(y) < len(origin))[2][kept:].T

    def residual(of: Pass) -> np.ndarray:
        return np.linalg.norm((of.features - origin) @ minor, axis=1)

    weight = seen.logits.max(axis=1).mean() / residual(seen).mean()
    return lambda new: weight * residual(new) + _energy(new)


def _energy(new: Pass) -> np.ndarray:
    return -logsumexp(new.logits, axis=1)


def _odds_against_the_top(new: Pass) -> np.ndarray:
    """They rank as 1 − max softmax does, and do not round to zero."""
    logits = np.sort(new.logits)
    return logsumexp(logits[:, :-1], axis=1) - logits[:, -1]


DETECTORS: dict[str, Callable[..., Scorer]] = {
    **{detector.__name__: detector for detector in (gram, mahalanobis, knn, vim)},
    "max_softmax": lambda *_: _odds_against_the_top,
    "energy": lambda *_: _energy,
}
