"""A step of ``sample_net`` on the CNN and on ResNet18, against the net's bare gradient.

    python benchmarks/net_step.py [jax | torch] [CNN | ResNet18] [--preset steady]

The step is timed inside ``sample_net`` itself, with its noise, its wall and its statistics. The
bare gradient is that of the cross-entropy alone, on batches of 64 random images, with BatchNorm in
the same mode. The two take turns, and times are processor seconds.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import numpy as np

from pp_bounded._run.driver import Chain

ROUNDS = {"CNN": 7, "ResNet18": 2}
RNG = np.random.default_rng(0)
X, Y = RNG.random((128, 28, 28, 1), np.float32), np.arange(128) % 10


def in_jax(name: str, normalizes: bool) -> tuple[Callable[..., Any], Callable[[int], Any]]:
    """A call of ``sample_net``, and a function that takes so many bare gradients."""
    import jax
    import optax

    from pp_bounded import models

    key = jax.random.key(0)
    model = models.as_model(getattr(models, name)(key=key), batch_size=64)
    network = ((normalizes and model._normalizing()) or model)._network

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


def in_torch(name: str, normalizes: bool) -> tuple[Callable[..., Any], Callable[[int], Any]]:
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
    model = as_model(net.train(normalizes), batch_size=64)

    def gradients(count: int) -> None:
        for rows in torch.randint(len(y), (count, 64)):
            net.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()

    return lambda **options: sample_net(model, x, y, seed=0, modes=model.mode, **options), gradients


class Measured(BaseException):
    """Ends the run, past the pipeline's own handlers."""


def compare(back_end: str, name: str, preset: str) -> None:
    sample, gradients = {"jax": in_jax, "torch": in_torch}[back_end](name, preset == "cycles")

    def timed(chain: Chain, *_: Any) -> None:
        """In place of the driver. The first transitions compile, and begin a cycle."""
        state, times = chain.advance(chain.state, 1), []
        state = chain.advance(state, 1) if preset == "cycles" else state
        steps = int(state.num_gradients)
        gradients(1)
        for _ in range(ROUNDS[name]):
            began = time.process_time()
            state = chain.codec.ready(chain.advance(state, 1))
            middle = time.process_time()
            gradients(steps)
            times.append((middle - began, time.process_time() - middle))
        assert np.isfinite(float(state.potential_energy))
        step, bare = np.transpose(times) / steps
        print(
            f"{back_end}, {name}, {preset}: a gradient takes {1e3 * np.median(bare):.1f} ms, and a "
            f"step {np.median(step / bare):.2f} times that",
            flush=True,
        )
        raise Measured

    length = {"cycles": 1, "cycle_epochs": 500} if preset == "cycles" else {"num_samples": 15}
    with mock.patch("pp_bounded._mixture.plan.run_chain", timed), suppress(Measured):
        sample(preset=preset, progress_bar=False, **length)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--preset", choices=["cycles", "steady"], default="cycles")
    args = parser.parse_args()
    for back_end in [one for one in ("jax", "torch") if one in args.only] or ["jax", "torch"]:
        for name in [one for one in ROUNDS if one in args.only] or ROUNDS:
            compare(back_end, name, args.preset)
