"""Running means over a chain's draws, from which its diagnosis is made."""

from typing import NamedTuple

from .scale import Array, Namespace
from .wall import NEAR


class Tally(NamedTuple):
    """Means over every transition since the warm-up, kept draws or not.

    ``means`` has the entries named in ``MEANS``. ``pressure`` is each parameter's squared distance
    from the centre, counted only near the wall.
    """

    count: Array
    means: Array
    pressure: Array | None

    def mean(self, name: str) -> Array:
        return self.means[..., MEANS.index(name)]


MEANS = ("acceptance", "diverging", "contact", "near_wall", "squared_distance", "squared_jump")


def count_in(
    xp: Namespace, tally: Tally, count: Array, values: dict[str, Array], spread: Array | None
) -> Tally:
    """Take in the ``count``-th transition. A count of one forgets the earlier ones.

    ``values`` has ``distance`` in place of ``near_wall``; ``spread`` is the draw's offset by
    parameter.
    """
    dtype = tally.means.dtype
    near = xp.astype(values["distance"] > NEAR, dtype)
    new = xp.stack([xp.astype({**values, "near_wall": near}[name], dtype) for name in MEANS])
    share = 1 / xp.astype(count, dtype)
    pressure = tally.pressure
    if pressure is not None and spread is not None:
        pressure = (1 - share) * pressure + share * near * spread**2
    return Tally(count, (1 - share) * tally.means + share * new, pressure)
