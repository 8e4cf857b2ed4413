"""What novelty costs for each mode: CPU time in forward passes, and memory in sizes of the net.

Usage: python benchmarks/novelty.py [--rounds 5] [NET ...]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from pp_bounded import models

ROWS = 128
RNG = np.random.default_rng(0)


def in_jax(name: str) -> tuple[Any, Any, np.ndarray]:
    import jax

    net = getattr(models, name)(key=jax.random.key(0))
    return models, net, RNG.random((3 * ROWS, 28, 28, 1), np.float32)


def torch_cnn() -> tuple[Any, Any, np.ndarray]:
    from torch import nn

    from pp_bounded.models import torch as api

    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((1, 16), (16, 32))
    ]
    net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10))
    return api, net, RNG.random((3 * ROWS, 1, 28, 28), np.float32)


def torch_transformer() -> tuple[Any, Any, np.ndarray]:
    """Four blocks of width 128, on 32 tokens."""
    from torch import nn

    from pp_bounded.models import torch as api

    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    net = nn.Sequential(nn.Embedding(1000, 128), *blocks, nn.Flatten(), nn.Linear(32 * 128, 10))
    return api, net, RNG.integers(1000, size=(3 * ROWS, 32))


NETS: dict[str, Callable[[], tuple[Any, Any, np.ndarray]]] = {
    "cnn": lambda: in_jax("CNN"),
    "resnet18": lambda: in_jax("ResNet18"),
    "torch-cnn": torch_cnn,
    "torch-transformer": torch_transformer,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(NETS), help=", ".join(NETS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"{'net':<20}{'weights':>12}{'passes':>8}{'size':>7}")
    for name in args.nets:
        api, net, x = NETS[name]()
        model = api.as_model(net)
        idata = api.fit_novelty(model, model.mode, x, progress_bar=False)
        predictor, times = api.as_predictor(model, idata), []
        # The first round compiles.
        for _ in range(args.rounds + 1):
            start = time.process_time()
            np.asarray(predictor(x[:ROWS]).mean)
            middle = time.process_time()
            np.asarray(predictor.novelty(x[:ROWS]))
            times.append((middle - start, time.process_time() - middle))
        # The method novelty makes the prediction too, for its entropy.
        passes = np.median([both / forward - 1 for forward, both in times[1:]])
        size = idata["novelty_detector"].nbytes / sum(w.nbytes for w in model.weights.values())
        print(f"{name:<20}{model._num_weights:>12,}{passes:>8.1f}{size:>7.2f}")


if __name__ == "__main__":
    main()
