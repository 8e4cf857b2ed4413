"""The outcomes of the mode search and the curvature estimate, and which of them are errors."""

import enum
from collections.abc import Sequence

from pp_bounded._sampler.options import Options
from pp_bounded._sampler.scale import Array, Namespace

FULL_HESSIAN = 1000
"""Up to this many parameters, second derivatives are exact and ``"auto"`` takes all of them."""

DENSE_METRIC = 300
"""Up to this many parameters, a full Hessian makes the default metric dense."""


class StartError(ValueError):
    """A chain cannot start here, although one in another mode might."""


class Search(enum.IntEnum):
    GIVEN = 0
    CONVERGED = 1
    UNFINISHED = 2
    NO_MODE = 3


class Curvature(enum.IntEnum):
    USABLE = 0
    INDEFINITE = 1
    SINGULAR = 2


def code(xp: Namespace, value: int, like: Array) -> Array:
    """An outcome or a count as an array, on the device of the scalar ``like``."""
    return xp.full_like(like, int(value), dtype=xp.int32)


def first_of(xp: Namespace, cases: Sequence[tuple[Array, int]], otherwise: int) -> Array:
    """The outcome of the first case that holds."""
    outcome = code(xp, otherwise, cases[0][0])
    for holds, value in reversed(cases):
        outcome = xp.where(holds, code(xp, value, holds), outcome)
    return outcome


def check_fit(options: Options, search: int, curvature: int, sites: str) -> None:
    """Raise if the region depends on something that failed. ``sites`` names the culprits."""
    if not options.bounded:
        return
    if search == Search.NO_MODE:
        raise StartError(
            f"The density has no finite mode to centre the region on: it keeps rising along "
            f"{sites}. That is usual for a centred hierarchical model or an improper posterior. "
            'Pass radius=float("inf") to sample without a wall, reparameterise, add a prior, or '
            "give center and radius. If the mode is only very narrow, use float64."
        )
    if curvature == Curvature.SINGULAR and options.region_needs_curvature:
        raise StartError(
            f"The curvature at the centre is singular along {sites}, so the region has no size. "
            'Add a prior there, give the scales as curvature, give radius with region="ball", or '
            'pass radius=float("inf"). If it is only ill-conditioned, use float64.'
        )
