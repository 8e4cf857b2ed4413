"""How a mode search can end, what can be wrong with a chain's start, and the errors for it."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pp_bounded._sampler.region import Faults
from pp_bounded._sampler.scale import Array, Namespace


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


_MESSAGES = {
    "bad_center": (
        "center is not finite, or not strictly inside the support, at {sites}. Give it in the "
        "model's own (constrained) space."
    ),
    "bad_start": (
        "The start is not finite, or not inside the support, at {sites}. Check {start}, which are "
        "unconstrained, and the values of init_strategy, which are not."
    ),
    "bad_density": (
        "The log density is NaN or infinite at the start, in {sites}. Look for NaN in the data, "
        "observations outside the support and invalid parameters, or give another start."
    ),
    "bad_gradient": (
        "The gradient is NaN or infinite at the start, with respect to {sites}. Look for a root or "
        "a norm at zero, or NaN in the unused branch of a where(), or give another start."
    ),
    "random": (
        "The density is not the same twice, at {sites}. Put dropout and BatchNorm in evaluation "
        "mode, and leave the choice of rows to a plate's subsample_size."
    ),
    "follows_batch": (
        "The density of {sites} depends on the mini-batch but lies outside the subsampled plate. "
        "Move it into the plate."
    ),
}


def refuse(kind: str, sites: Iterable[str], start: str) -> None:
    """Raise if any ``sites`` have this fault. ``start`` is the host's name for a given start."""
    if names := ", ".join(map(repr, sites)):
        raise StartError(_MESSAGES[kind].format(sites=names, start=start))


def check_region(faults: Faults, blame: Mapping[str, Any], start: str) -> None:
    """Raise if the region rests on something that failed, or does not hold the start.

    ``blame`` is the largest of each site's.
    """
    blame = {name: np.nan_to_num(value, nan=np.inf) for name, value in blame.items()}
    sites = ", ".join(repr(name) for name, v in blame.items() if v >= 0.3 * max(blame.values()))
    if faults.no_mode:
        raise StartError(
            f"The density has no finite mode to centre the region on: it keeps rising along "
            f"{sites}. That is usual for a centred hierarchical model or an improper posterior. "
            "Leave out beta and radius to sample without a wall, reparameterise, add a prior, or "
            "give center and radius. If the mode is only very narrow, use float64."
        )
    if faults.singular:
        raise StartError(
            f"The curvature at the centre is singular along {sites}, so the region has no size. "
            'Add a prior there, give the scales as curvature, give radius with region="ball", or '
            "leave out beta and radius. If it is only ill-conditioned, use float64."
        )
    if faults.outside:
        raise StartError(
            f"The start ({start} or init_strategy) lies outside the region. Leave it out to "
            "start at the centre, or widen beta or radius."
        )
