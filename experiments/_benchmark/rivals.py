"""Detectors that read a net's features, from ``pytorch-ood``, on the benchmark's own nets."""

import importlib.util
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import Mode, NetModel
from pp_bounded.models._jax.layer_inputs import visit_layers
from pp_bounded.models._net.data import Inputs, windows

_BATCH_SIZE = 128
Choice = tuple[str, Mapping[str, Any]]
"""A detector's name and its settings."""


def are_installed() -> bool:
    return importlib.util.find_spec("pytorch_ood") is not None


def scores_of(
    model: NetModel, mode: Mode, training: LabeledImages, x: np.ndarray, choices: list[Choice]
) -> Iterator[tuple[np.ndarray, float, float]]:
    """For each choice its scores of ``x``, and the CPU seconds of its fit and of its scoring.

    Those include the net's own pass, which all the detectors share here.
    """
    import torch

    net = _Net(model, jax.device_put(mode.weights | mode.frozen))
    (seen, fitting), (scored, scoring) = (
        _timed(list, net.batches(part)) for part in (training.x, x)
    )
    for name, settings in choices:
        with torch.random.fork_rng(devices=[]):
            # Gram sets a part of the training data aside at random.
            torch.manual_seed(0)
            score, fit_seconds = _timed(
                _fitted, name, settings, net, seen, torch.tensor(training.y)
            )
        parts, seconds = _timed(list, (np.asarray(score(*batch)) for batch in scored))
        yield np.concatenate(parts), fitting + fit_seconds, scoring + seconds


def _timed(function: Any, *arguments: Any) -> tuple[Any, float]:
    begin = time.process_time()
    return function(*arguments), time.process_time() - begin


@dataclass(frozen=True)
class _Net:
    model: NetModel
    arrays: dict[str, Any]

    def batches(self, x: np.ndarray) -> Iterator[tuple[Any, list[Any]]]:
        """Logits, and feature maps from the image to the last features, as tensors."""
        import torch

        for rows, new in windows(len(x), _BATCH_SIZE, overlap=True):
            found = self.model._jit(_feature_maps)(self.arrays, x[rows])
            *maps, logits = (torch.tensor(np.asarray(one)[-new:]) for one in found)
            yield logits, maps


def _feature_maps(model: NetModel, arrays: dict[str, Any], x: jax.Array) -> list[jax.Array]:
    """What each layer meets, laid out (input, channel, position), and then the logits."""
    found = visit_layers(model._network, arrays, Inputs((x,), {}), lambda _, given: given.values)
    if "hidden.kernel" in found and "conv2.kernel" in arrays:
        # The CNN has flattened this one.
        channels = arrays["conv2.kernel"].shape[-1]
        found["hidden.kernel"] = found["hidden.kernel"].reshape(len(x), -1, channels)
    # A shortcut reads what its block's first layer does.
    kept = [values for name, values in found.items() if "shortcut" not in name]
    *maps, features = (one.reshape(len(x), -1, one.shape[-1]).swapaxes(1, 2) for one in kept)
    return [
        *maps,
        features[..., 0],
        features[..., 0] @ arrays["output.kernel"] + arrays["output.bias"],
    ]


def _fitted(name: str, settings: Mapping[str, Any], net: _Net, seen: list[Any], y: Any) -> Any:
    """A function from a batch's logits and feature maps to its scores."""
    import torch
    from pytorch_ood import detector

    if name == "gram":
        return _gram(seen, y, **settings)
    features = torch.cat([maps[-1] for _, maps in seen])
    if name == "vim":
        w, b = (torch.tensor(np.asarray(net.arrays[f"output.{n}"])) for n in ("kernel", "bias"))
        # Units that never fire would leave it no residual.
        kept = round(settings["share"] * int(features.any(dim=0).sum()))
        fitted = detector.ViM(None, d=kept, w=w.T, b=b)
    else:
        fitted = {"mahalanobis": detector.Mahalanobis, "knn": detector.KNN}[name](None, **settings)
    fitted.fit_features(features, y)
    return lambda logits, maps: fitted.predict_features(maps[-1])


def _gram(seen: list[Any], y: Any, *, orders: int, image: bool) -> Any:
    """It fits by running a chain of layers. Ours hand it maps that are computed already."""
    import torch
    from pytorch_ood.detector import Gram

    first = int(not image)
    present: list[Any] = []

    def layer(number: int, given: Any) -> Any:
        if number == first:
            present[:] = seen[int(given)]
        return present[1][number]

    layers = [partial(layer, number) for number in range(first, len(seen[0][1]))]
    gram = Gram(lambda _: present[0], layers, seen[0][0].shape[1], list(range(1, orders + 1)))
    labels = y.split([len(logits) for logits, _ in seen])
    gram.to("cpu").fit(list(zip(torch.arange(len(seen)), labels, strict=True)))
    return lambda logits, maps: gram.predict_structured(logits, maps[first:])
