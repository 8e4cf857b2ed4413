"""Time and memory at ten times the parameters, rows and draws, with the default settings.

The model is a logistic regression in which each row reads two of the weights, so that rows and
parameters can grow apart. Each case is a process of its own (Linux). The time is in processor
seconds, of a second run, which compiles nothing but searches and warms up again.
"""

import contextlib
import io
import resource
import subprocess
import sys
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

from pp_bounded import BoundedMALA

BASE = {"parameters": 10_000, "rows": 10_000, "draws": 500}
WARMUP = 100


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure(parameters: int, rows: int, draws: int) -> None:
    def model(columns: jax.Array, y: jax.Array) -> None:
        w = numpyro.sample("w", dist.Normal(0, 0.3).expand([parameters]))
        numpyro.sample("y", dist.Bernoulli(logits=w[columns].sum(axis=1)), obs=y)

    rng = np.random.default_rng(0)
    data = jax.device_put((rng.integers(parameters, size=(rows, 2)), rng.integers(2, size=rows)))
    kernel = BoundedMALA(model, radius=float("inf"))
    mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=draws, jit_model_args=True)
    peaks = []
    for seed in range(2):
        begin = time.process_time()
        with contextlib.redirect_stderr(io.StringIO()):
            mcmc.run(jax.random.key(seed), *data)
        jax.block_until_ready(mcmc.get_samples())
        seconds = time.process_time() - begin
        peaks.append(peak())
    steps = mcmc.get_extra_fields()["num_gradients"].mean()
    print(
        f"{parameters:>7,} parameters, {rows:>7,} rows, {draws:>5,} draws: {seconds:5.1f} s, "
        f"{steps:.1f} gradients a draw, the first run's peak {peaks[0]:5,.0f} MiB, of which the "
        f"draws are {4 * parameters * draws / 2**20:.0f}"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:
        for grown in (None, *BASE):
            sizes = [str(size * (10 if name == grown else 1)) for name, size in BASE.items()]
            subprocess.run([sys.executable, __file__, *sizes], check=True)
