"""Checks of a model, its data and the values given for its sites, before any sampling."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from pp_bounded._arguments import check_names
from pp_bounded._placement import faults
from pp_bounded._refusals import FREE_SPACE, OWN_SPACE, checked_sites

from . import _sites
from ._density import Density, ModelDensity, Rows
from ._layout import Layout, Values, as_tensor

START = "initial_params"


def refuse(kind: str, sites: Any) -> None:
    faults.refuse(kind, sites, START)


@contextmanager
def evaluation_mode_required() -> Iterator[None]:
    """Refuse a layer in training mode before it runs, and so before it changes its statistics."""

    def look(module: nn.Module, inputs: Any) -> None:
        drops = isinstance(module, _DropoutNd) and module.p > 0
        learns = isinstance(module, _NormBase) and module.track_running_stats
        if module.training and (drops or learns):
            refuse("random", [type(module).__name__])

    with nn.modules.module.register_module_forward_pre_hook(look):
        yield


def layout_of_potential(center: Any, start: Any) -> Layout:
    """A ``potential_fn`` takes its parameters' shapes from whichever of the two is given."""
    if center is None and start is None:
        raise ValueError(f"With a potential_fn, give {START} to MCMC, or center to the kernel.")
    argument, values = ("center", center) if start is None else (START, start)
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must be a dict of tensors, as a potential_fn takes in Pyro.")
    layout = Layout({n: as_tensor(f"{argument}[{n!r}]", value) for n, value in values.items()})
    if not layout.size:
        raise ValueError(f"{argument} is empty, so there is nothing to sample.")
    return layout


def checked_center(density: Density, center: Any) -> Tensor | None:
    """``center`` as a point of the unconstrained space."""
    if center is None:
        return None
    if isinstance(density, ModelDensity):
        shapes = {name: site.shape for name, site in density.structure.latent.items()}
        point = density.unconstrain(_checked(density, "center", center, shapes, OWN_SPACE))
    else:
        hint = f"center and {START} must match."
        point = density.layout.flatten(
            _checked(density, "center", center, density.layout.shapes, hint)
        )
    check_finite("bad_center", density.layout, point)
    return point


def checked_start(density: Density, start: Any) -> Tensor:
    layout = density.layout
    return layout.flatten(_checked(density, START, start, layout.shapes, FREE_SPACE))


def _checked(density: Density, argument: str, values: Any, shapes: Any, hint: str) -> Values:
    def convert(name: str, value: Any) -> Tensor:
        return as_tensor(name, value, density.layout.dtype)

    return checked_sites(argument, values, shapes, hint, convert)


def check_strategy(density: ModelDensity, strategy: Any) -> None:
    """``init_to_value`` itself passes over misspelt names and wrong shapes."""
    if values := getattr(strategy, "keywords", {}).get("values"):
        latent = density.structure.latent
        check_names("init_strategy", values, latent)
        _checked(density, "init_strategy", values, {n: latent[n].shape for n in values}, OWN_SPACE)


def check_finite(kind: str, layout: Layout, vector: Tensor) -> None:
    refuse(kind, [name for name, part in layout.slices.items() if not _finite(vector[part])])


def _finite(values: Tensor) -> bool:
    return bool(values.isfinite().all())


def _totals(density: Density, position: Tensor, rows: Rows | None, part: str) -> Values:
    terms = density.log_terms(position, rows, part)
    return {name: (values * weight).sum() for name, (values, weight) in terms.items()}


def _differing(first: Values, second: Values) -> list[str]:
    return [name for name, a in first.items() if not torch.isclose(a, second[name], 1e-6, 0)]


def impossible_observations(density: Density, position: Tensor, rows: Rows | None) -> list[str]:
    if not isinstance(density, ModelDensity):
        return []
    run = density.run(position, rows)
    return [n for n in density.structure.observed if _sites.outside_support(run.sites[n])]


@evaluation_mode_required()
def examine(density: Density, position: Tensor, *, exact: bool) -> None:
    """Raise unless the density is finite, repeatable and rightly batched at ``position``."""
    # A pass over all the data can cost more than a whole inexact chain, which never makes one.
    every_row = exact or not density.rows_are_checked
    check_finite("bad_start", density.layout, position)
    for rows in islice(density.chunks(), None if every_row else 4):
        refuse("bad_density", impossible_observations(density, position, rows))
        totals = _totals(density, position, rows, "all")
        refuse("bad_density", [name for name, total in totals.items() if not _finite(total)])
    refuse("random", _differing(totals, _totals(density, position, rows, "all")))
    if density.plate is not None:
        shared = [_totals(density, position, density.batch(key), "shared") for key in (0, 1)]
        refuse("follows_batch", _differing(*shared))
    check_finite("bad_gradient", density.layout, density.estimate(position, rows).gradient)
