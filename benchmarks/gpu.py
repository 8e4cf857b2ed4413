"""On whatever device JAX finds: a net's step, and ``sample`` against NUTS's vectorised chains.

Times are by the clock and without compiling, so that of ``sample`` is a whole second call. NUTS
pays for the warm-up of 64 chains, which are then copied to each number of chains for nothing. It
gets the number that is quickest, and is told how many draws the goal takes.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpyro.infer import NUTS
from real_posteriors import POSTERIORS, in_numpyro

from pp_bounded import sample
from pp_bounded.evaluation._convergence import diagnostics

WARMED, WARMUP, BLOCK = 64, 500, 50


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    begin = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - begin


def smallest_ess(sites: Any) -> float:
    """Of (chain, draw, …) for each site, in the bulk or the tails."""
    columns = [np.reshape(np.asarray(site), (*site.shape[:2], -1)) for site in sites]
    return float(diagnostics(np.concatenate(columns, axis=-1))[1:].min())


def by_sample(model: Callable[[], None], ess: int) -> float:
    """The seconds to this ESS."""
    call = partial(sample, model, ess=ess, max_samples=100 * ess)
    call(seed=0)
    idata, seconds = timed(partial(call, seed=1))
    assert smallest_ess(idata.posterior.data_vars.values()) > 0.9 * ess
    return seconds


def by_nuts(model: Callable[[], None], widths: list[int]) -> tuple[float, float, int]:
    """The seconds of the warm-up; and the most effective draws a second, with their chains."""
    kernel, keys = NUTS(model), partial(jax.random.split, jax.random.key(0))
    state = kernel.init(keys(WARMED), WARMUP, None, (), {})

    @jax.jit
    def block(state: Any) -> Any:
        return jax.lax.scan(lambda s, _: (s := kernel.sample(s, (), {}), s.z), state, None, BLOCK)

    # The first call may promote the state's types, so the second may compile too.
    jax.block_until_ready(block(block(state)[0]))
    warmup, rates = 0.0, {}
    for _ in range(WARMUP // BLOCK):
        (state, _), seconds = timed(partial(block, state))
        warmup += seconds
    for width in widths:
        copies = jax.tree.map(itemgetter(np.arange(width) % WARMED), state)
        parted, _ = jax.block_until_ready(block(copies._replace(rng_key=keys(width))))
        (_, draws), seconds = timed(partial(block, parted))
        rates[width] = smallest_ess(site.swapaxes(0, 1) for site in draws.values()) / seconds
    return warmup, max(rates.values()), max(rates, key=rates.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ess", type=int, default=100_000)
    parser.add_argument("--chains", type=int, nargs="+", default=[256, 2048, 16384])
    parser.add_argument("--posteriors", nargs="+", choices=POSTERIORS, default=["tumours", "nile"])
    parser.add_argument("--no-nets", action="store_true")
    args = parser.parse_args()
    # First, and in a process of its own, before this one takes the device's memory.
    if not args.no_nets:
        subprocess.run([sys.executable, Path(__file__).with_name("net_step.py")], check=True)
    print(f"Seconds to an ESS of {args.ess:,}, on {jax.devices()[0].device_kind}:")
    for name in args.posteriors:
        posterior = POSTERIORS[name]()
        model = partial(in_numpyro(posterior), *posterior.data)
        ours, (warmup, rate, width) = by_sample(model, args.ess), by_nuts(model, args.chains)
        nuts = warmup + args.ess / rate
        print(
            f"{name}: {ours:.2f}, against NUTS's {nuts:.2f} with {width:,} chains, of which "
            f"{warmup:.2f} warm up: {nuts / ours:.1f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
