"""Time per step of BoundedMALA with num_steps=1, against BlackJAX's MALA on the same density.

Both run in one compiled loop that keeps no draws. The density is a Gaussian with unequal
variances: its gradient is nearly free, so the sampler's own work is all that is measured.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded import BoundedMALA

SIZES = (10**2, 10**4, 10**6)
ROUNDS = 9
SETTINGS: dict[str, dict[str, Any]] = {
    "no wall": {"radius": float("inf"), "dense_mass": False},
    "default wall": {"dense_mass": False},
    "binding wall": {"beta": 0.5, "dense_mass": False},
    "binding wall, identity metric": {
        "beta": 0.5,
        "inverse_mass_matrix": 1.0,
        "adapt_mass_matrix": False,
    },
    # Dense up to 300 parameters, which BlackJAX's MALA has no counterpart of.
    "default wall and metric": {},
}


def looped(step: Callable[[Any], Any], state: Any, count: int) -> Callable[[], float]:
    """A function that runs ``count`` more steps and returns the seconds per step."""
    run = jax.jit(lambda state: jax.lax.fori_loop(0, count, lambda _, s: step(s), state))
    state = jax.block_until_ready(run(state))

    def timed() -> float:
        nonlocal state
        begin = time.process_time()
        state = jax.block_until_ready(run(state))
        return (time.process_time() - begin) / count

    return timed


def compare(size: int, count: int) -> None:
    precision = jnp.linspace(0.5, 2.0, size)

    def potential(x: jax.Array) -> jax.Array:
        return 0.5 * jnp.sum(precision * x**2)

    mala = blackjax.mala(lambda x: -potential(x), 0.5 * size ** (-1 / 3))

    def peer(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        key, step_key = jax.random.split(carry[0])
        return key, mala.step(step_key, carry[1])[0]

    start = jax.random.normal(jax.random.key(1), (size,)) * precision**-0.5
    timers = {"BlackJAX": looped(peer, (jax.random.key(0), mala.init(start)), count)}
    for name, settings in SETTINGS.items():
        kernel = BoundedMALA(
            potential_fn=potential, center=jnp.zeros(size), num_steps=1, **settings
        )
        state = kernel.init(jax.random.key(0), 300)
        warm = jax.jit(lambda s, k=kernel: jax.lax.fori_loop(0, 300, lambda _, s: k.sample(s), s))
        timers[name] = looped(kernel.sample, warm(state), count)

    # Interleaved, so that a change in the machine's load hits all alike.
    times = np.array([[timer() for timer in timers.values()] for _ in range(ROUNDS)])
    ratios = np.median(times / times[:, :1], axis=0)
    for name, seconds, ratio in zip(timers, np.median(times, axis=0), ratios, strict=True):
        print(f"d = {size:>9,}  {name:<30} {seconds * 1e6:10.1f} µs  {ratio:5.2f}×", flush=True)


if __name__ == "__main__":
    print(f"JAX {jax.__version__}, BlackJAX {blackjax.__version__}")
    for size in map(int, sys.argv[1:]) if sys.argv[1:] else SIZES:
        compare(size, max(15, 10**7 // (size + 400)))
