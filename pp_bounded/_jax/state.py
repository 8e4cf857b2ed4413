"""Everything that one chain knows. Nothing that depends on the data is kept on the kernel."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pp_bounded._jax.driver import current_run
from pp_bounded._jax.transition import Point, Rules
from pp_bounded._region import Region
from pp_bounded._scale import Scale
from pp_bounded._tally import Tally
from pp_bounded._warmup import Pace, Window


class Fit(NamedTuple):
    """The Laplace approximation behind the region, with its ``Search`` and ``Curvature`` codes."""

    sigma: jax.Array
    annulus: jax.Array
    search: jax.Array
    curvature: jax.Array


class Clock(NamedTuple):
    """Where the chain is in its run. All the chains of a run have the same clock.

    ``stale`` marks the start of a run on a state from an earlier one, maybe with other data.
    """

    done: jax.Array
    num_warmup: jax.Array
    remaining: jax.Array
    thinning: jax.Array
    stale: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundedMALAState:
    """The state of a ``BoundedMALA`` chain.

    ``z`` is the position in the unconstrained space. ``diverging``, ``num_gradients`` and
    ``num_reflections`` cover every transition since the previous kept draw.
    """

    z: Any
    rng_key: jax.Array
    potential_energy: jax.Array
    accept_prob: jax.Array
    diverging: jax.Array
    num_gradients: jax.Array
    num_reflections: jax.Array
    distance: jax.Array
    point: Point
    region: Region
    fit: Fit
    metric: Scale
    pace: Pace
    window: Window | None
    tally: Tally
    clock: Clock
    data_changed: jax.Array
    rules: Rules = field(metadata={"static": True})

    @property
    def step_size(self) -> jax.Array:
        return self.pace.step_size

    def _replace(self, *, rng_key: jax.Array) -> "BoundedMALAState":
        """Begin a new run. ``MCMC`` calls this, and nothing else, before it continues a chain."""
        run, clock = current_run(), self.clock
        clock = clock._replace(
            remaining=jnp.full_like(clock.remaining, run.length),
            thinning=jnp.full_like(clock.thinning, run.thinning),
            stale=jnp.ones_like(clock.stale),
        )
        return dataclasses.replace(self, rng_key=rng_key, clock=clock)
