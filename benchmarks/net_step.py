"""A step of ``sample_net`` on the CNN and on ResNet18, against the net's bare gradient.

    python benchmarks/net_step.py [jax | torch] [CNN | ResNet18]

The step is timed inside ``sample_net`` itself, with its optimiser and its wall. The
bare gradient is that of the cross-entropy alone, on batches of 64 random images, with BatchNorm in
the same mode. The two take turns, and times are by the clock. Each library uses a GPU if it
finds one.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import numpy as np

from pp_bounded.models._pipeline.training import STRETCH, Training

ROUNDS = {"CNN": 7, "ResNet18": 2}
RNG = np.random.default_rng(0)
X, Y = RNG.random((128, 28, 28, 1), np.float32), np.arange(128) % 10


def in_jax(name: str) -> tuple[Callable[..., Any], Callable[[int], Any]]:
    """A call of ``sample_net``, and a function that takes so many bare gradients."""
    import jax
    import optax

    from pp_bounded import models

    key = jax.random.key(0)
    model = models.as_model(getattr(models, name)(key=key), batch_size=64)
    network = model._in_training(None, dropout=False, normalize=True)._network

    @jax.jit
    def descend(weights: Any, x: jax.Array, y: jax.Array, count: int) -> Any:
        def step(number: jax.Array, weights: Any) -> Any:
            rows = jax.random.randint(jax.random.fold_in(key, number), (64,), 0, len(y))

            def loss(weights: Any) -> jax.Array:
                logits = network(model.frozen | weights, x[rows])
                return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

            # A loop keeps only the gradients that something reads.
            return jax.tree.map(lambda w, g: w - 1e-12 * g, weights, jax.grad(loss)(weights))

        return jax.lax.fori_loop(0, count, step, weights)

    return (
        lambda **options: models.sample_net(model, X, Y, key=key, modes=model.mode, **options),
        lambda count: jax.block_until_ready(descend(model.weights, X, Y, count)),
    )


def in_torch(name: str) -> tuple[Callable[..., Any], Callable[[int], Any]]:
    import torch
    from pyro_resnet import ResNet18
    from torch import nn

    from pp_bounded.models.torch import as_model, sample_net

    torch.manual_seed(0)
    x, y = torch.tensor(X).permute(0, 3, 1, 2).contiguous(), torch.tensor(Y)
    net: nn.Module
    if name == "CNN":
        net = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10)),
        )
    else:
        net, x = ResNet18(), x.repeat(1, 3, 1, 1)
        net.fc = nn.Linear(512, 10)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x, y = as_model(net.to(device), batch_size=64), x.to(device), y.to(device)

    def gradients(count: int) -> None:
        for rows in torch.randint(len(y), (count, 64)):
            net.zero_grad()
            (loss := nn.functional.cross_entropy(net(x[rows]), y[rows])).backward()
        loss.item()

    return lambda **options: sample_net(model, x, y, seed=0, modes=model.mode, **options), gradients


class Measured(BaseException):
    """Ends the run, past the pipeline's own handlers."""


def compare(back_end: str, name: str) -> None:
    sample, gradients = {"jax": in_jax, "torch": in_torch}[back_end](name)

    def timed(_: Any, descent: Any, batches: Any, total: int, visit: Any, visits: int) -> None:
        """In place of a cycle's loop. The first stretch compiles."""

        def stretch() -> None:
            loss = descent.advance(list(itertools.islice(batches, STRETCH)), np.full(STRETCH, 0.1))
            visit(descent, 0.1)
            assert np.isfinite([*loss, float(next(iter(descent.trained.values())).sum())]).all()

        visit(descent, 0.0)
        stretch()
        gradients(1)
        times = []
        for _ in range(ROUNDS[name]):
            began = time.perf_counter()
            stretch()
            middle = time.perf_counter()
            gradients(STRETCH)
            times.append((middle - began, time.perf_counter() - middle))
        step, bare = np.transpose(times) / STRETCH
        print(
            f"{back_end}, {name}: a gradient takes {1e3 * np.median(bare):.1f} ms, and a step "
            f"{np.median(step / bare):.2f} times that",
            flush=True,
        )
        raise Measured

    no_trial = mock.patch(
        "pp_bounded.models._pipeline.cycles._Cycling.pace", return_value=(0.06, 999)
    )
    with no_trial, mock.patch.object(Training, "_descend", timed), suppress(Measured):
        sample(beta=2, progress_bar=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*")
    args = parser.parse_args()
    for back_end in [one for one in ("jax", "torch") if one in args.only] or ["jax", "torch"]:
        for name in [one for one in ROUNDS if one in args.only] or ROUNDS:
            compare(back_end, name)
