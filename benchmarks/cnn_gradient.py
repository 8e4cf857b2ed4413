"""The CNN's gradient inside a compiled loop, against PyTorch's for the same net.

Every contender differentiates the same log density, at the same weights, on batches of 64, and
the script first checks that their gradients agree. Rounds are interleaved in random order, so
that a busy spell of the machine hits all alike. Needs torch and Linux.

    python benchmarks/cnn_gradient.py [--threads N] [--rounds N] [--unprotected]
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from numpyro import handlers
from numpyro.infer import MCMC
from numpyro.infer.util import potential_energy

from pp_bounded import BoundedMALA, InexactWarning
from pp_bounded.models import CNN, NetModel, as_model

BATCH_SIZE = 64
STEPS = 20
ROWS = BATCH_SIZE * STEPS

Run = Callable[[], np.ndarray]
"""Takes ``STEPS`` gradients, and gives the last one of the first kernel, in Flax's layout."""


class UsersNet(nnx.Module):
    """The same net as Flax's tutorials would write it."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear(1568, 64, rngs=rngs)
        self.output = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.conv1(x)), (2, 2), (2, 2))
        x = nnx.max_pool(nnx.relu(self.conv2(x)), (2, 2), (2, 2))
        return self.output(nnx.relu(self.hidden(x.reshape(len(x), -1))))


def in_loop(potential: Callable[..., jax.Array], weights: Any, x: Any, y: Any) -> Run:
    """Each step's weights depend on the last gradient, so that XLA can skip no part of it."""

    @jax.jit
    def loop(weights: Any, x: jax.Array, y: jax.Array, step_size: float) -> Any:
        def step(carry: Any, rows: jax.Array) -> Any:
            grad = jax.grad(potential)(carry[0], x, y, rows)
            return (jax.tree.map(lambda w, g: w - step_size * g, carry[0], grad), grad), None

        return jax.lax.scan(step, (weights, weights), jnp.arange(ROWS).reshape(STEPS, -1))[0]

    x, y = jnp.asarray(x), jnp.asarray(y)
    return lambda: np.asarray(loop(weights, x, y, 0.0)[1]["conv1.kernel"])


def through_model(model: NetModel, weights: Any, x: Any, y: Any) -> Run:
    def potential(weights: Any, x: Any, y: Any, rows: Any) -> jax.Array:
        return potential_energy(handlers.substitute(model, {"data": rows}), (x, y), {}, weights)

    return in_loop(potential, weights, x, y)


def in_mcmc(model: NetModel, weights: Any, x: Any, y: Any) -> Callable[[], Any]:
    """Whole Langevin steps of one gradient each, noise and flight included, under ``MCMC``."""
    with warnings.catch_warnings(category=InexactWarning, action="ignore"):
        kernel = BoundedMALA(
            model, center=weights, beta=0.1, region="ellipsoid", curvature=1.0, correction="none",
            step_size=1e-4, num_steps=STEPS // 2,
        )  # fmt: skip
    x, y = jnp.asarray(x), jnp.asarray(y)

    # Under jit, because MCMC would otherwise compile its loop anew in each round. A run begins
    # with one gradient more than it takes steps, which is counted against it.
    @jax.jit
    def run(state: Any, x: jax.Array, y: jax.Array) -> Any:
        mcmc = MCMC(kernel, num_warmup=0, num_samples=2, thinning=2, progress_bar=False)
        mcmc.post_warmup_state = state
        mcmc.run(state.rng_key, x, y)
        return mcmc.get_samples()

    state = kernel.init(jax.random.key(0), 0, None, (x, y))
    return lambda: jax.block_until_ready(run(state, x, y))


def unprotected(weights: Any, x: Any, y: Any) -> Run:
    """The user's net as XLA compiles it without our help."""
    graphdef, state = nnx.split(UsersNet(nnx.Rngs(0)))
    treedef = jax.tree.structure(state)

    def potential(weights: Any, x: Any, y: Any, rows: Any) -> jax.Array:
        net = nnx.merge(graphdef, treedef.unflatten(jax.tree.leaves(weights)))
        log_probs = jax.nn.log_softmax(net(x[rows]))[jnp.arange(BATCH_SIZE), y[rows]]
        return sum(jnp.sum(w**2) / 2 for w in weights.values()) - STEPS * log_probs.sum()

    return in_loop(potential, weights, x, y)


def in_torch(weights: Any, x: Any, y: Any, memory_format: torch.memory_format) -> Run:
    """Pools before ReLU, as our CNN does, which is the faster order for PyTorch too."""
    f = torch.nn.functional
    w = {name: torch.tensor(np.array(value)) for name, value in weights.items()}
    for name in ("conv1.kernel", "conv2.kernel"):
        w[name] = w[name].permute(3, 2, 0, 1).clone(memory_format=memory_format)
    for value in w.values():
        value.requires_grad_()
    images = torch.tensor(x).permute(0, 3, 1, 2).clone(memory_format=memory_format)
    labels = torch.tensor(y, dtype=torch.long)

    def run() -> np.ndarray:
        for h, targets in zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
            for conv in ("conv1", "conv2"):
                h = f.conv2d(h, w[f"{conv}.kernel"], w[f"{conv}.bias"], padding=1)
                h = f.relu(f.max_pool2d(h, 2))
            h = h.permute(0, 2, 3, 1).flatten(1)
            h = f.relu(h @ w["hidden.kernel"] + w["hidden.bias"])
            logits = h @ w["output.kernel"] + w["output.bias"]
            prior = sum(value.square().sum() / 2 for value in w.values())
            potential = prior + STEPS * f.cross_entropy(logits, targets, reduction="sum")
            grad = dict(zip(w, torch.autograd.grad(potential, list(w.values())), strict=True))
        return grad["conv1.kernel"].permute(2, 3, 1, 0).numpy()

    return run


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=len(cores), choices=range(1, len(cores) + 1))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--unprotected", action="store_true", help="also time plain XLA (slow)")
    options = parser.parse_args()
    # XLA sizes its thread pool from the cores it may use, when it first computes.
    os.sched_setaffinity(0, cores[-options.threads :])
    torch.set_num_threads(options.threads)

    generator = np.random.default_rng(0)
    x = generator.random((ROWS, 28, 28, 1), np.float32)
    y = generator.integers(10, size=ROWS, dtype=np.int32)
    ours = as_model(CNN(key=jax.random.key(0)), batch_size=BATCH_SIZE)
    users = as_model(UsersNet(nnx.Rngs(0)), batch_size=BATCH_SIZE)
    runs = {
        "pp_bounded CNN": through_model(ours, ours.weights, x, y),
        "user's nnx.Conv net, as_model": through_model(users, ours.weights, x, y),
        "PyTorch, channels first": in_torch(ours.weights, x, y, torch.contiguous_format),
        "PyTorch, channels last": in_torch(ours.weights, x, y, torch.channels_last),
    }
    if options.unprotected:
        runs["user's nnx.Conv net, plain XLA"] = unprotected(ours.weights, x, y)

    reference = runs["PyTorch, channels first"]()
    for name, run in runs.items():
        np.testing.assert_allclose(run(), reference, atol=1e-2 * abs(reference).max(), err_msg=name)

    for name, model in (("pp_bounded CNN", ours), ("user's net", users)):
        run = runs[f"{name}, step in MCMC"] = in_mcmc(model, ours.weights, x, y)
        run()

    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(options.rounds):
        for name in generator.permutation(list(runs)):
            start = time.perf_counter()
            runs[name]()
            times[name].append(1e3 * (time.perf_counter() - start) / STEPS)

    medians = {name: statistics.median(values) for name, values in times.items()}
    best_torch = min(value for name, value in medians.items() if name.startswith("PyTorch"))
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, threads: {options.threads}")
    print(f"{'ms per gradient':32}{'median':>8}{'least':>8}  against PyTorch's best")
    for name, median in medians.items():
        print(f"{name:32}{median:8.2f}{min(times[name]):8.2f}  {median / best_torch:.2f}")


if __name__ == "__main__":
    main()
