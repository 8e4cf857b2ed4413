"""The Pyro kernel's speed: a step on a CNN against bare torch, and ESS per second against NUTS.

Times are the process's CPU time on one thread. Needs the ``pyro`` extra.

    python benchmarks/pyro_speed.py [step] [nuts] [--rounds N] [--seeds N] [--draws N]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor, nn

from pp_bounded import InexactWarning
from pp_bounded.models.torch import as_model
from pp_bounded.pyro import BoundedMALA

BATCH_SIZE = 64
STEPS = 20


def cnn() -> nn.Module:
    """The architecture of ``pp_bounded.models.CNN``: 105,866 weights."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10),
    )  # fmt: skip


def bare(net: nn.Module, x: Tensor, y: Tensor) -> Callable[[], int]:
    """Forward and backward passes, on batches that are cut out already, with no prior."""
    batches = list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))

    def run() -> int:
        for inputs, targets in batches:
            net.zero_grad()
            nn.functional.cross_entropy(net(inputs), targets).backward()
        return len(batches)

    return run


def sampler(net: nn.Module, x: Tensor, y: Tensor, num_steps: int) -> Callable[[], int]:
    """Whole steps as ``sample_net`` takes them: batch, prior, noise, flight and tallies."""
    model = as_model(net, batch_size=BATCH_SIZE)
    with warnings.catch_warnings(category=InexactWarning, action="ignore"):
        kernel = BoundedMALA(
            model, center=model.weights, beta=0.01, region="ellipsoid", correction="none",
            curvature={name: 0.1 + torch.rand_like(w) for name, w in model.weights.items()},
            step_size=1e-3, num_steps=num_steps,
        )  # fmt: skip
    kernel.setup(0, x, y)

    def run() -> int:
        for _ in range(STEPS // num_steps):
            kernel.sample(kernel.initial_params)
        return int(
            kernel.diagnostics()["sample stats"]["num_gradients"][-STEPS // num_steps :].sum()
        )

    return run


def step(rounds: int, layout: torch.memory_format) -> None:
    print(f"The CNN at batch {BATCH_SIZE}, {layout}")
    torch.manual_seed(0)
    rows = BATCH_SIZE * STEPS
    net, x, y = cnn(), torch.rand(rows, 1, 28, 28), torch.randint(10, (rows,))
    net, x = net.to(memory_format=layout), x.to(memory_format=layout)
    runs = {
        "bare forward and backward": bare(net, x, y),
        "a step, 20 to a trajectory": sampler(net, x, y, 20),
        "a step, 1 to a trajectory": sampler(net, x, y, 1),
    }

    def timed(run: Callable[[], int]) -> float:
        begin = time.process_time()
        count = run()
        return (time.process_time() - begin) / count

    # Interleaved, so that a change in the machine's load hits all alike. The first round warms up.
    times = np.array([[timed(run) for run in runs.values()] for _ in range(rounds + 1)])[1:]
    for name, seconds, ratios in zip(runs, times.T, (times / times[:, :1]).T, strict=True):
        low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
        print(
            f"{name:<28} {np.median(seconds) * 1e3:6.1f} ms {middle:5.2f}× ({low:.2f}–{high:.2f})"
        )


def logistic(x: Tensor, y: Tensor) -> None:
    weights = pyro.sample("weights", dist.Normal(0.0, 5.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def worst_ess(draws: np.ndarray) -> float:
    """The least bulk or tail ESS of any weight. Antithetic draws flatter only the bulk's."""
    import arviz

    columns = [column[None] for column in draws.T]
    bulk = [arviz.ess(column) for column in columns]
    return float(min(*bulk, *(arviz.ess(c, method="tail", prob=(0.05, 0.95)) for c in columns)))


def nuts(seeds: int, draws: int) -> None:
    """1,000 rows of 25 features with correlations 0.5^|i − j|. Time includes all the warm-up."""
    torch.manual_seed(0)
    places = torch.arange(25)
    correlations = 0.5 ** (places[:, None] - places).abs()
    x = torch.randn(1000, 25) @ torch.linalg.cholesky(correlations).T
    y = torch.bernoulli(torch.sigmoid(x @ (0.3 * torch.randn(25))))
    kernels: dict[str, Callable[[], Any]] = {
        "BoundedMALA": lambda: BoundedMALA(logistic),
        "NUTS": lambda: NUTS(logistic),
        "NUTS, jit_compile": lambda: NUTS(logistic, jit_compile=True, ignore_jit_warnings=True),
        "NUTS, jit_compile, full_mass": lambda: NUTS(
            logistic, jit_compile=True, ignore_jit_warnings=True, full_mass=True
        ),
    }
    rates: dict[str, list[float]] = {name: [] for name in kernels}
    for seed in range(seeds):
        for name, kernel in kernels.items():
            pyro.set_rng_seed(seed)
            mcmc = MCMC(kernel(), draws, draws // 2, disable_progbar=True)
            begin = time.process_time()
            mcmc.run(x, y)
            seconds = time.process_time() - begin
            ess = worst_ess(mcmc.get_samples()["weights"].numpy())
            rates[name].append(ess / seconds)
            print(f"seed {seed}  {name:<30} {seconds:6.1f} s  worst ESS {ess:5.0f}", flush=True)
    for name, values in rates.items():
        ratios = ", ".join(f"{r:.1f}" for r in np.divide(rates["BoundedMALA"], values))
        print(f"{name:<30} {np.mean(values):6.1f} ESS/s; BoundedMALA has {ratios} times that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "nuts"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--draws", type=int, default=600)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {"step", "nuts"}:
        parser.error(f"choose from step and nuts, not {sorted(unknown)}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Pyro {pyro.__version__}")
    if "step" in arguments.parts:
        # Channels last is torch's faster layout, and so the harder test.
        for layout in (torch.contiguous_format, torch.channels_last):
            step(arguments.rounds, layout)
    if "nuts" in arguments.parts:
        nuts(arguments.seeds, arguments.draws)
