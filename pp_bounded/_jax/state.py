"""A chain's state, with what NumPyro's ``MCMC`` asks of one."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._sampler.state import ChainState

from .driver import current_run


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundedMALAState(ChainState):
    """``z`` is the position in the unconstrained space, by site."""

    z: Any
    rng_key: jax.Array

    def _replace(self, *, rng_key: jax.Array) -> "BoundedMALAState":
        """Begin a new run. ``MCMC`` calls this, and nothing else, before it continues a chain."""
        run, clock = current_run(), self.clock
        clock = clock._replace(
            remaining=jnp.full_like(clock.remaining, run.length),
            thinning=jnp.full_like(clock.thinning, run.thinning),
            stale=jnp.ones_like(clock.stale),
        )
        return dataclasses.replace(self, rng_key=rng_key, clock=clock)
