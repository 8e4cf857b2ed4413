"""Two Dask workers against one, each pinned to a core of its own. Needs Linux and two idle cores.

    python benchmarks/workers.py

The figure is the wall time of a whole ``sample_mixture`` call: sending the data, compiling on each
worker, four modes, and joining them. The scheduler and the caller share the workers' cores.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from distributed import Client, LocalCluster

from pp_bounded import BoundedMALA, sample_mixture

ROWS, FEATURES, TARGET = 20_000, 20, 1.7


def model(x: Any, y: Any) -> None:
    """Either column of w can change its sign."""
    w = numpyro.sample("w", dist.Normal().expand((FEATURES, 2)).to_event())
    numpyro.sample("y", dist.Normal(jnp.sum((x @ w) ** 2, axis=1), 1), obs=y)


@contextmanager
def pinned_workers(cores: list[int]) -> Iterator[Client]:
    local = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack:
        cluster = LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=local)
        client = stack.enter_context(Client(stack.enter_context(cluster)))
        for core in cores:
            command = ["taskset", "-c", str(core), sys.executable, "-m", "dask", "worker"]
            command += [cluster.scheduler_address, "--nthreads", "1", "--no-nanny"]
            command += ["--host", "127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0"]
            command += ["--preload", "pp_bounded._jax.mixture"]
            quiet = os.environ | {"DASK_LOGGING__DISTRIBUTED": "warning"}
            # Or only the first call would compile.
            quiet["JAX_ENABLE_COMPILATION_CACHE"] = "false"
            worker = stack.enter_context(subprocess.Popen(command, env=quiet))
            stack.callback(worker.terminate)
        client.wait_for_workers(len(cores), timeout=120)
        print("The workers are ready.", flush=True)
        yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=250, help="transitions in each mode")
    parser.add_argument("--cores", type=int, nargs=2, default=sorted(os.sched_getaffinity(0))[:2])
    args = parser.parse_args()
    if len(args.cores) < 2:
        parser.error("two cores are needed")

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(ROWS, FEATURES)).astype("f4"), rng.normal(size=(FEATURES, 2)) / 4
    y = (np.sum((x @ w) ** 2, axis=1) + rng.normal(size=ROWS)).astype("f4")
    centers = [{"w": w * [a, b]} for a in (1, -1) for b in (1, -1)]
    kernel = BoundedMALA(model, beta=3, curvature=0.003, num_steps=20, adapt_mass_matrix=False)

    seconds, draws = {}, {}
    with pinned_workers(args.cores) as client:
        # The first call, whose time is replaced, pays for what is imported on first use.
        for count, length in ((2, 10), (2, args.samples), (1, args.samples)):
            executor = client.get_executor(workers=sorted(client.nthreads())[:count])
            began = time.perf_counter()
            idata = sample_mixture(
                kernel, x, y, key=jax.random.key(0), modes=centers, num_warmup=length // 10,
                num_samples=length, thinning=10, executor=executor, progress_bar=False,
            )  # fmt: skip
            seconds[count], draws[count] = time.perf_counter() - began, idata["posterior"]["w"]
            print(f"Workers: {count}. Transitions: {length}. {seconds[count]:.1f} s", flush=True)
    ratio = seconds[1] / seconds[2]
    print(f"Speed-up: {ratio:.2f} (target {TARGET}: {'met' if ratio >= TARGET else 'missed'})")
    print(f"Modes: {len(draws[1])}. The same draws: {draws[1].equals(draws[2])}")


if __name__ == "__main__":
    main()
