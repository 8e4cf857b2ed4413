"""From what a Pyro user gives to a chain's first state."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pp_bounded._placement import start as _start
from pp_bounded._placement.findings import check_region
from pp_bounded._sampler.metric import block_mask, given_metric, given_scales
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.scale import Scale
from pp_bounded._sampler.state import ChainState, Clock

from . import _checks
from ._backend import to_numpy
from ._density import Density, ModelDensity
from ._derivatives import Derivatives
from ._layout import as_tensor
from ._noise import new_seed
from ._sites import Site
from ._structure import ATTEMPTS


class Start(NamedTuple):
    """A first state, and the whole Laplace scale, of which the state keeps only σ."""

    state: ChainState
    laplace: Scale


def _draw_start(density: Density, strategy: Callable[[Site], Any] | None) -> Tensor:
    """The first of the strategy's points at which the density is finite."""
    assert isinstance(density, ModelDensity)
    layout, origin = density.layout, density.structure.origin

    def choose(site: Site) -> Tensor:
        assert strategy is not None
        return as_tensor("init_strategy", strategy(site), layout.dtype).to(origin[site["name"]])

    for _ in range(ATTEMPTS):
        # Pyro's init_to_uniform, which itself would fail on a prior that cannot be drawn from.
        position, rows = layout.zeros().uniform_(-2, 2), density.batch(new_seed())
        with suppress(torch.linalg.LinAlgError):
            if strategy is not None:
                position = layout.flatten(density.run_at(choose).unconstrained())
            if (
                position.isfinite().all()
                and not _checks.impossible_observations(density, position, rows)
                and density.potential(position, rows).isfinite()
            ):
                break
    return position


def first_state(
    options: Options, density: Density, strategy: Any, center: Any, initial: Any, num_warmup: int
) -> Start:
    """A chain's first state, or a ``StartError`` that says why there is none."""
    xp, layout = density.backend.xp, density.layout
    scales = None
    if not isinstance(options.curvature, str):
        scales = given_scales(to_numpy(options.curvature), layout.shapes).copy()
    metric = given_metric(to_numpy(options.inverse_mass_matrix), layout.slices)
    block_mask(options.dense_mass, layout.slices)
    if isinstance(density, ModelDensity):
        _checks.check_strategy(density, strategy)
    center = _checks.checked_center(density, center)
    if initial is not None:
        start = _checks.checked_start(density, initial)
    elif center is not None and strategy is None:
        start = center
    else:
        start = _draw_start(density, strategy)
    # A pass over all the data can cost more than a whole chain that never makes one.
    every_row = not (options.approximate and density.rows_are_checked)
    with _checks.evaluation_mode_required():
        _checks.examine(density, start, every_row=every_row)

    mode = _start.locate(options, Derivatives(density), start, center, scales)
    region = _start.region_around(xp, options, mode)
    chosen = initial is not None or strategy is not None
    offset, outside = _start.first_offset(
        xp, options, region, start, chosen=chosen, centered=center is not None
    )
    blame = {n: part.max(initial=0) for n, part in layout.split(to_numpy(mode.blame)).items()}
    check_region(options, mode.search, mode.curvature, blame, outside, _checks.START)

    # Pyro does not thin, so the number of transitions that remain has no effect.
    clock = Clock._make([*np.array([0, num_warmup, 0, 1]), np.False_])
    state = _start.first_state(options, density, mode, region, offset, metric, clock, new_seed())
    if not (state.point.terms.isfinite().all() and state.point.gradient.isfinite().all()):
        _checks.examine(density, state.position, every_row=True)
    return Start(state, mode.scale)
