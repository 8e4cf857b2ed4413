"""What a model says about draws: densities, deterministic sites and simulated data."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from pp_bounded._io.export import IMPROPER_PRIOR
from pp_bounded._memory import check_fits
from pp_bounded._progress import late_bar

from . import _sites
from ._backend import to_numpy
from ._density import ModelDensity, Rows
from ._layout import Values
from ._sites import Recorder, Site
from ._structure import feasible_run

PerDraw = Callable[[ModelDensity, Values], Values]


class _Unobserved(Recorder):
    """A run that draws the observed sites anew, so that later sites see the new values."""

    def _process_message(self, msg: Any) -> None:
        observed = msg["type"] == "sample" and msg["is_observed"]
        kinds = (_sites.is_deterministic, _sites.is_factor, _sites.is_reparameterised)
        if observed and not any(is_kind(msg) for is_kind in kinds):
            msg["value"] = _sites.simulated(msg)
        super()._process_message(msg)


def _run(
    density: ModelDensity, values: Values, rows: Rows | None, kind: type[Recorder] = Recorder
) -> Recorder:
    def choose(site: Site) -> Tensor:
        name = site["name"]
        return values[name] if name in values else site["fn"].sample()

    return kind(None, rows.indices if rows else None, choose).of(density.call)


def _observed(
    density: ModelDensity, values: Values, kind: type[Recorder], *, scored: bool
) -> Values:
    """The observed sites' values or log densities, joined over all the rows."""
    plate, structure = density.plate, density.structure
    names = structure.observed + (structure.factors if scored else ())
    value_of = _sites.unmasked if kind is Recorder else itemgetter("value")
    parts: dict[str, list[Tensor]] = {name: [] for name in names}
    axes = {}
    for rows in density.chunks():
        run = _run(density, values, rows, kind)
        for name in names:
            site = run.sites[name]
            part = _sites.log_prob(site) if scored else value_of(site)
            if (dim := _sites.plate_dim(site, plate)) is not None:
                event = () if scored else site["fn"].event_shape
                axes[name] = dim - len(event)
                part = part.expand(
                    torch.broadcast_shapes(part.shape, site["fn"].batch_shape + event)
                )
            if name in axes or not parts[name]:
                parts[name].append(part)
    joined = {name: found[0] for name, found in parts.items()}
    for name, axis in axes.items():
        assert plate is not None
        joined[name] = torch.cat(parts[name], axis).narrow(axis, 0, plate.size)
    return joined


def observations(density: ModelDensity) -> Values:
    with torch.no_grad(), pyro.validation_enabled(False):
        return _observed(density, feasible_run(density.call).latent, Recorder, scored=False)


def log_likelihood(density: ModelDensity, values: Values) -> Values:
    structure = density.structure
    if (summed := structure.enumeration) is None:
        return _observed(density, values, Recorder, scored=True)
    run = Recorder(choose=lambda site: values[site["name"]])
    sites = run.of(density.call.enumerated(summed.nesting)).sites
    scored = structure.observed + structure.factors
    found = {name: _sites.log_prob(sites[name]) for name in scored + summed.sites}
    marginal = summed.marginal(torch.logsumexp, found)
    return {name: marginal if name == summed.observed else found[name] for name in scored}


def predictive(density: ModelDensity, values: Values) -> Values:
    return _observed(density, values, _Unobserved, scored=False)


def log_prior(density: ModelDensity, values: Values) -> Values:
    run = _run(density, values, None)
    return {name: _sites.log_prob(run.sites[name]) for name in values}


def prior(density: ModelDensity, values: Values) -> Values:
    try:
        return dict(sorted(_run(density, {}, None).latent.items()))
    except NotImplementedError as error:
        raise ValueError(IMPROPER_PRIOR) from error


def unconstrained(density: ModelDensity, values: Values) -> Values:
    free = _run(density, values, None).unconstrained()
    return {name: free[name] for name in density.structure.constrained}


def deterministic(names: Sequence[str], density: ModelDensity, values: Values) -> Values:
    run = _run(density, values, None)
    return {name: run.sites[name]["value"] for name in names}


def whole_deterministic_sites(density: ModelDensity, values: Values) -> list[str]:
    """Those that do not depend on the mini-batch."""
    names = density.structure.deterministic
    with torch.no_grad():
        a, b = (_run(density, values, density.batch(key)).sites for key in (0, 1))
    return [
        name
        for name in names
        if density.plate is None
        or (
            _sites.plate_dim(a[name], density.plate) is None
            and torch.equal(a[name]["value"], b[name]["value"])
        )
    ]


def draw_at(density: ModelDensity, draws: Mapping[str, Any], index: tuple[int, ...]) -> Values:
    device = density.layout.device
    return {name: torch.tensor(values[index], device=device) for name, values in draws.items()}


def over_draws(
    function: PerDraw,
    density: ModelDensity,
    draws: Mapping[str, np.ndarray],
    shape: tuple[int, ...],
    name: str,
) -> dict[str, np.ndarray]:
    """Apply ``function`` to each of ``draws``, whose arrays have the leading axes ``shape``."""
    count, results = shape[0] * shape[1], {}
    with torch.no_grad(), pyro.validation_enabled(False):
        for index in late_bar(np.ndindex(shape), name, count):
            found = to_numpy(function(density, draw_at(density, draws, index)))
            if not any(index):
                size = count * sum(value.nbytes for value in found.values())
                check_fits(size, f"The {name} of {count:,} draws", "Keep fewer draws.")
                results = {n: np.empty(shape + v.shape, v.dtype) for n, v in found.items()}
            for site, value in found.items():
                results[site][index] = value
    return results
