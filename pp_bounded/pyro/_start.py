"""From what a Pyro user gives to a placement and a chain's first state."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from pp_bounded._placement import placement
from pp_bounded._placement.faults import check_region
from pp_bounded._placement.mode_search import Mode
from pp_bounded._placement.placement import Origin, Placement
from pp_bounded._sampler.metric import block_mask, given_metric, given_scales
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import ChainState, Clock

from . import _checks
from ._backend import new_seed, to_numpy
from ._chain import arithmetic, precision_for
from ._density import Density, ModelDensity
from ._derivatives import Derivatives
from ._layout import as_tensor
from ._sites import Site, bijection


@contextmanager
def preparing() -> Iterator[None]:
    """Without torch's validation, whose errors name no site."""
    with arithmetic(), pyro.validation_enabled(False):
        yield


def proposed(density: ModelDensity, strategy: Any, default: Tensor) -> Tensor:
    """A point from the strategy, or else the prior. A site without either keeps its default."""
    layout, origin = density.layout, density.structure.origin

    def choose(site: Site) -> Tensor:
        if strategy is not None:
            return as_tensor("init_strategy", strategy(site), layout.dtype).to(origin[site["name"]])
        try:
            return site["fn"].sample()
        except NotImplementedError:
            return bijection(site["fn"].support)(layout.unflatten(default)[site["name"]])

    try:
        return layout.flatten(density.run_at(choose).unconstrained())
    except (ValueError, RuntimeError):
        # Torch raises where an earlier site's draw has overflowed.
        if strategy is None:
            return default
        raise


def _drawn_start(density: Density, strategy: Any, *, from_prior: bool = False) -> Tensor:
    """The first point at which the density and its gradient are finite."""
    assert isinstance(density, ModelDensity)
    for attempt in range(placement.ATTEMPTS):
        width = 2 * float(placement.start_width(np, attempt))
        # Pyro's init_to_uniform, which itself would fail on a prior that cannot be drawn from.
        position, rows = density.layout.zeros().uniform_(-width, width), density.batch(new_seed())
        with suppress(torch.linalg.LinAlgError):
            if strategy is not None or from_prior:
                position = proposed(density, strategy, position)
            if (
                position.isfinite().all()
                and not _checks.impossible_observations(density, position, rows)
                and placement.can_start(density.backend.xp, density.estimate(position, rows))
            ):
                break
    return position


@preparing()
def locate(
    options: Options, density: Density, strategy: Any, center: Any, initial: Any
) -> tuple[Mode, Origin]:
    layout, scales = density.layout, None
    if not isinstance(options.curvature, str):
        scales = given_scales(to_numpy(options.curvature), layout.shapes).copy()
    # These two are checked now, so that a fault in them costs no search.
    given_metric(options.inverse_mass_matrix, layout.slices)
    block_mask(options.dense_mass, layout.slices)
    if isinstance(density, ModelDensity):
        _checks.check_strategy(density, strategy)
    center = _checks.checked_center(density, center)
    if initial is not None:
        start = _checks.checked_start(density, initial)
    elif center is not None and strategy is None:
        start = center
    else:
        start = _drawn_start(density, strategy)
    _checks.examine(density, start, exact=not options.approximate)
    origin = Origin(center, start)
    own_start = initial is None and strategy is None
    draw = partial(_drawn_start, density, None, from_prior=True) if own_start else None
    return placement.locate(options, Derivatives(density), origin, scales, draw), origin


@preparing()
def init(sampler: Sampler, density: Density, placed: Placement, num_warmup: int) -> ChainState:
    """A chain's first state, or a ``StartError`` that says why there is none."""
    if (faults := placed.faults) is None:
        position = placed.region.position(placed.offset)
        _checks.examine(density, position, exact=sampler.correction == "full")
    else:
        parts = density.layout.split(to_numpy(faults.blame))
        check_region(faults, {n: part.max(initial=0) for n, part in parts.items()}, _checks.START)
    # Pyro does not thin, so the number of draws has no effect on the chain.
    counts = np.array([0, num_warmup, num_warmup + 1, 1])
    with precision_for(density, exact=sampler.correction == "full"):
        state = sampler.init(density, placed, Clock._make([*counts, np.False_]), new_seed())
    if not (state.point.terms.isfinite().all() and state.point.gradient.isfinite().all()):
        _checks.examine(density, state.position, exact=True)
    return state
