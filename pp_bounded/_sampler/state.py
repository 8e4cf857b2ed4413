"""Everything that one chain knows. Nothing that depends on the data is kept on a kernel."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pp_bounded._placement.region import Region

from .averages import Tally
from .scale import Array, Scale
from .transition import Point, Rules
from .warmup import Pace, Window

FIELDS = (
    "potential_energy",
    "accept_prob",
    "step_size",
    "diverging",
    "num_gradients",
    "num_reflections",
    "distance",
)
"""The attributes of a state that are collected with each draw."""


class Fit(NamedTuple):
    """The Laplace approximation behind the region, with its ``Search`` and ``Curvature`` codes."""

    sigma: Array
    annulus: Array
    search: Array
    curvature: Array


class Clock(NamedTuple):
    """Where the chain is in its run. All the chains of a run have the same clock.

    ``stale`` marks the start of a run on a state from an earlier one, maybe with other data.
    """

    done: Array
    num_warmup: Array
    remaining: Array
    thinning: Array
    stale: Array


@dataclass(frozen=True)
class ChainState:
    """The state of a chain.

    ``diverging``, ``num_gradients`` and ``num_reflections`` cover every transition since the
    previous kept draw.
    """

    potential_energy: Array
    accept_prob: Array
    diverging: Array
    num_gradients: Array
    num_reflections: Array
    distance: Array
    point: Point
    region: Region
    fit: Fit
    metric: Scale
    pace: Pace
    window: Window | None
    tally: Tally
    clock: Clock
    data_changed: Array
    rules: Rules = field(metadata={"static": True})

    @property
    def step_size(self) -> Array:
        return self.pace.step_size

    @property
    def position(self) -> Array:
        """The flat vector in the unconstrained space."""
        return self.region.position(self.point.offset)
