"""On whatever device JAX finds: a net's step, and many vectorised chains against NUTS's.

Times are by the clock, of 200 draws from each of the warmed-up chains, once they are compiled.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from efficiency_targets import TARGETS
from numpyro.infer import NUTS

from pp_bounded import BoundedMALA
from pp_bounded.evaluation._convergence import effective_size

WARMUP, DRAWS = 600, 200


def speed(kernel: Any, num_chains: int) -> float:
    """The smallest ESS of any parameter, for each second."""
    state = kernel.init(jax.random.split(jax.random.key(0), num_chains), WARMUP, None, (), {})

    @jax.jit
    def block(state: Any) -> Any:
        return jax.lax.scan(lambda s, _: (s := kernel.sample(s, (), {}), s.z), state, None, DRAWS)

    # One more than the warm-up, since the first call may promote the state's types.
    for _ in range(WARMUP // DRAWS + 1):
        state, _ = jax.block_until_ready(block(state))
    begin = time.perf_counter()
    _, draws = jax.block_until_ready(block(state))
    seconds = time.perf_counter() - begin
    columns = [np.reshape(site, (DRAWS, num_chains, -1)) for site in draws.values()]
    return effective_size(np.concatenate(columns, axis=-1).swapaxes(0, 1)).min() / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=256)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["logistic", "volatility"])
    parser.add_argument("--no-nets", action="store_true")
    args = parser.parse_args()
    # First, and in a process of its own, before this one takes the device's memory.
    if not args.no_nets:
        subprocess.run([sys.executable, Path(__file__).with_name("net_step.py")], check=True)
    print(f"{args.chains} chains on {jax.devices()[0].device_kind}, in effective draws a second:")
    for name in args.targets:
        model = TARGETS[name](np.random.default_rng(0)).model
        ours, nuts = (speed(kernel(model), args.chains) for kernel in (BoundedMALA, NUTS))
        print(
            f"{name}: {ours:,.0f} against NUTS's {nuts:,.0f}, {ours / nuts:.1f} times", flush=True
        )


if __name__ == "__main__":
    main()
