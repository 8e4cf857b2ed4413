"""What can be wrong with a chain's start, and the errors that say so, for every back end."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._sampler.options import Options

from .fit import StartError, check_fit

Flags = dict[str, Any]


class Findings(NamedTuple):
    """Faults of one chain's start, by site where they have one."""

    bad_center: Flags
    bad_start: Flags
    bad_density: Flags
    bad_gradient: Flags
    random: Flags
    follows_batch: Flags
    search: Any
    curvature: Any
    blame: Flags
    outside: Any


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


def check_region(
    options: Options, search: Any, curvature: Any, blame: Flags, outside: Any, start: str
) -> None:
    """Raise if the region rests on something that failed, or does not hold the start."""
    blame = {name: np.nan_to_num(value, nan=np.inf) for name, value in blame.items()}
    culprits = [name for name, value in blame.items() if value >= 0.3 * max(blame.values())]
    check_fit(options, int(search), int(curvature), ", ".join(map(repr, culprits)))
    if outside:
        raise StartError(
            f"The start ({start} or init_strategy) lies outside the region. Leave it out to "
            "start at the centre, or widen beta or radius."
        )


def raise_for(options: Options, findings: Findings, start: str) -> None:
    """Raise for the first fault."""
    for kind in _MESSAGES:
        refuse(kind, (name for name, bad in getattr(findings, kind).items() if bad), start)
    check_region(
        options, findings.search, findings.curvature, findings.blame, findings.outside, start
    )
