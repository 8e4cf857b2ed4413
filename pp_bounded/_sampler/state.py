"""Everything that one chain knows. Nothing that depends on the data is kept on a kernel."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from .correction import Point
from .region import Fit, Region
from .scale import Array, Namespace, Scale
from .transition import Dynamics
from .warmup import AdaptState, Window

FIELDS = (
    "potential_energy",
    "energy",
    "accept_prob",
    "step_size",
    "diverging",
    "num_gradients",
    "num_reflections",
    "distance",
)
"""The attributes of a state that are collected with each draw."""

FIELD_TYPES = {"diverging": "bool", "num_gradients": "int32", "num_reflections": "int32"}

MEANS = ("acceptance", "diverging", "contact", "near_wall", "squared_distance", "squared_jump")


class Averages(NamedTuple):
    """Means over every transition since the warm-up, kept or not, for the chain's diagnosis.

    ``means`` has the entries named in ``MEANS``. ``pressure`` is each parameter's squared distance
    from the centre, counted only near a wall that can bind.
    """

    count: Array
    means: Array
    pressure: Array | None

    def mean(self, name: str) -> Array:
        return self.means[..., MEANS.index(name)]

    def add(
        self, xp: Namespace, count: Array, values: dict[str, Array], spread: Array
    ) -> "Averages":
        """Take in the ``count``-th transition. A count of one forgets the earlier ones.

        ``spread`` is the draw's offset by parameter.
        """
        dtype = self.means.dtype
        new = {name: xp.astype(values[name], dtype) for name in MEANS}
        share, pressure = 1 / xp.astype(count, dtype), self.pressure
        if pressure is not None:
            pressure = (1 - share) * pressure + share * new["near_wall"] * spread**2
        means = (1 - share) * self.means + share * xp.stack(list(new.values()))
        return Averages(count, means, pressure)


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
    previous kept draw. An adaptive wall stands at ``adaptive_radius``, and no trajectory feels it:
    the ``region`` then has an infinite radius. Without ``adapts``, a step holds no code for the
    warm-up.
    """

    potential_energy: Array
    energy: Array
    accept_prob: Array
    diverging: Array
    num_gradients: Array
    num_reflections: Array
    distance: Array
    point: Point
    region: Region
    adaptive_radius: Array | None
    fit: Fit
    metric: Scale
    adapt_state: AdaptState
    window: Window | None
    averages: Averages
    clock: Clock
    data_changed: Array
    dynamics: Dynamics = field(metadata={"static": True})
    adapts: bool = field(metadata={"static": True})

    def warmed_up(self) -> Self:
        """Without what only the warm-up needs, which would be compiled and carried for nothing."""
        spent: Any = dict.fromkeys(("step_search", "duration_search", "slowest", "memory"))
        return replace(
            self, adapt_state=self.adapt_state._replace(**spent), window=None, adapts=False
        )

    @property
    def step_size(self) -> Array:
        return self.adapt_state.step_size

    @property
    def radius(self) -> Array:
        return self.region.radius if self.adaptive_radius is None else self.adaptive_radius

    @property
    def position(self) -> Array:
        """The flat vector in the unconstrained space."""
        return self.region.position(self.point.offset)
