"""The peak memory of ``sample_net``, against that of training the same net with Adam.

    python benchmarks/net_memory.py [jax | torch]

The net is an MLP of 100 MB, and the unit is the size of its weights. One process trains it and then
samples it, so the second peak includes the net itself. Neither includes the imports.
"""

import gc
import itertools
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

SIZES = [64, *[2048] * 7, 10]
BYTES = 4 * sum((a + 1) * b for a, b in itertools.pairwise(SIZES))
X, Y = np.random.default_rng(0).random((64, 64), np.float32), np.arange(64) % 10


def in_jax() -> tuple[Any, Callable[[], Any]]:
    """The library's module, and a function that gives a trained net."""
    import optax
    from flax import nnx

    from pp_bounded import models

    def loss(net: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(net(X), Y).mean()

    @nnx.jit(donate_argnums=(0, 1))
    def step(net: Any, optimizer: Any) -> None:
        optimizer.update(net, nnx.grad(loss)(net))

    def trained() -> Any:
        net = models.MLP(SIZES, seed=0)
        optimizer = nnx.Optimizer(net, optax.adam(1e-4), wrt=nnx.Param)
        for _ in range(3):
            step(net, optimizer)
            float(net.output.bias[0])
        return net

    return models, trained


def in_torch() -> tuple[Any, Callable[[], Any]]:
    import torch
    from torch import nn

    import pp_bounded.models.torch as models

    def trained() -> Any:
        layers = [(nn.ReLU(), nn.Linear(a, b)) for a, b in itertools.pairwise(SIZES)]
        net = nn.Sequential(*itertools.chain(*layers))
        optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)
        for _ in range(3):
            nn.functional.cross_entropy(net(torch.tensor(X)), torch.tensor(Y)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return net

    return models, trained


def measure(back_end: str) -> None:
    models, trained = {"jax": in_jax, "torch": in_torch}[back_end]()
    as_model, sample_net = models.as_model, models.sample_net
    before = psutil.Process().memory_info().rss

    def peak() -> float:
        return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / BYTES

    net, training = trained(), peak()
    gc.collect()
    # So flat a likelihood lets every cycle be kept, however short.
    model = as_model(net, likelihood="gaussian", sigma=1e6)
    options = {"beta": 2, "cycle_epochs": 2, "seed": 0, "progress_bar": False}
    run = sample_net(model, X, np.eye(10)[Y], modes=model.mode, **options)
    assert run["cycles"]["accepted"].all()
    draws = run["posterior"].sizes["draw"]
    print(f"{back_end}: {training:.1f} in training, and {peak():.1f} for {draws} draws")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        for name in ("jax", "torch"):
            subprocess.run([sys.executable, __file__, name], check=True)
