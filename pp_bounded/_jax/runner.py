"""A driver for one chain that hands over each kept draw and stores nothing itself.

NumPyro's ``MCMC`` holds about three copies of all the draws and cannot share one region among
chains, which a mixture of nets needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._jax.density import Density
from pp_bounded._jax.driver import Run
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._options import whole

_WARMUP_BLOCKS = 50


@dataclass(frozen=True)
class Schedule:
    """A chain's length, with the meanings that ``MCMC`` gives these names."""

    num_warmup: int
    num_samples: int
    thinning: int = 1

    def __post_init__(self) -> None:
        whole("num_warmup", self.num_warmup, 0)
        whole("num_samples", self.num_samples, whole("thinning", self.thinning))

    @property
    def kept(self) -> int:
        return self.num_samples // self.thinning

    @property
    def run(self) -> Run:
        return Run(self.num_warmup + self.num_samples, self.thinning)


def draws(
    kernel: BoundedMALA, density: Density, state: BoundedMALAState, schedule: Schedule, bar: Any
) -> Iterator[BoundedMALAState]:
    """Yield the state at each kept draw. Each state, the first too, is used up by the next."""

    def advance(density: Density, state: BoundedMALAState, count: jax.Array) -> BoundedMALAState:
        return jax.lax.fori_loop(0, count, lambda _, state: kernel._step(density, state), state)

    compiled = kernel._binder.jit("advance", advance, donate_argnums=1)
    unkept = schedule.run.length - schedule.kept * schedule.thinning
    block = -(-unkept // _WARMUP_BLOCKS) or 1
    counts = [min(block, unkept - done) for done in range(0, unkept, block)]
    for number, count in enumerate(counts + [schedule.thinning] * schedule.kept):
        state = compiled(density, state, jnp.int32(count))
        if not bar.disable:
            bar.set_postfix_str(kernel.get_diagnostics_str(state), refresh=False)
            bar.update(count)
        if number >= len(counts):
            yield state
