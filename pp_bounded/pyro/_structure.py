"""What a Pyro model is made of."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.util import check_site_shape
from torch import Tensor
from torch.distributions import Transform
from torch.overrides import TorchFunctionMode

from pp_bounded import _enumeration as enumeration
from pp_bounded._enumeration import Enumeration, Term
from pp_bounded._placement.placement import ATTEMPTS
from pp_bounded._refusals import latent_in_plate, only_plate, undrawn
from pp_bounded._sampler.backend import Plate

from . import _sites
from ._backend import has_fixed_bounds, tensors_in
from ._layout import Values
from ._sites import Call, Recorder, Site


class Latent(NamedTuple):
    """A site's shape in its own space, and its map from the unconstrained one.

    ``transform`` is None where the support has bounds that may differ from run to run.
    """

    shape: tuple[int, ...]
    constrained: bool
    transform: Transform | None


@dataclass(frozen=True, eq=False)
class Structure:
    """The facts about a model that do not depend on its latent values.

    ``origin`` is a point of the unconstrained space. ``objection`` says why ``BoundedMALA`` cannot
    sample the model, if it cannot.
    """

    latent: Mapping[str, Latent]
    origin: Values
    observed: tuple[str, ...]
    factors: tuple[str, ...]
    enumeration: Enumeration | None
    deterministic: tuple[str, ...]
    plate: Plate | None
    objection: str | None
    num_terms: int
    undrawn: str | None
    fixed_weights: tuple[str, ...]
    dims: Mapping[str, tuple[str | None, ...]]

    @property
    def constrained(self) -> list[str]:
        return [name for name, site in self.latent.items() if site.constrained]

    def warn_of_omissions(self) -> None:
        enumeration.warn_of_hidden(self.enumeration)
        if self.fixed_weights:
            warnings.warn(
                "These parameters are not sampled and keep their values: "
                f"{', '.join(self.fixed_weights)}. To sample them, give them a prior; in a "
                "PyroModule, make them PyroSample attributes.",
                stacklevel=2,
            )


def _is_continuous(site: Site) -> bool:
    return not isinstance(_sites.wrappers(site["fn"])[-1], dist.Delta)


def _origin(site: Site) -> Tensor:
    """Zeros in the unconstrained space, with the type and on the device of the site's draws."""
    fn = site["fn"]
    parameters = vars(_sites.wrappers(fn)[-1]).values()
    like = next((p for p in parameters if isinstance(p, Tensor) and p.is_floating_point()), None)
    if like is None:
        try:
            like = fn.sample()
        except NotImplementedError:
            like = torch.zeros(())
    return like.new_zeros(
        _sites.bijection(fn.support).inverse_shape(fn.batch_shape + fn.event_shape)
    )


def feasible_run(call: Call) -> Recorder:
    """A run at the origin or, if torch refuses a parameter there, at some other point."""

    def choose(reach: float, site: Site) -> Tensor:
        if not _is_continuous(site):
            return site["fn"].sample()
        free = _origin(site).uniform_(-reach, reach) if reach else _origin(site)
        return _sites.bijection(site["fn"].support)(free)

    for reach in [0.0, *[2.0] * ATTEMPTS]:
        try:
            return Recorder(choose=partial(choose, reach)).of(call)
        except torch.linalg.LinAlgError as error:
            failure = error
    raise failure


def _latent(site: Site) -> Latent:
    support = site["fn"].support
    fixed = _is_continuous(site) and has_fixed_bounds(support)
    transform = _sites.bijection(support) if fixed else None
    return Latent(tuple(site["value"].shape), not _sites.is_real(support), transform)


def _objection(run: Recorder, plate: Plate | None) -> str | None:
    for name, site in run.sites.items():
        if plate and any(f.name == plate.name and f.dim is None for f in site["cond_indep_stack"]):
            return (
                f"The subsampled plate {plate.name!r} is looped over, so its sites change from "
                "batch to batch. Use it in a with statement."
            )
        if name in run.discrete:
            enumerable = site["fn"].has_enumerate_support
            if reason := enumeration.objection(name, enumerable=enumerable, subsampled=bool(plate)):
                return reason
        if name not in run.latent:
            continue
        if not _is_continuous(site):
            return f"The latent site {name!r} is a Delta. Use pyro.deterministic for it."
        if plate and _sites.plate_dim(site, plate) is not None:
            return latent_in_plate(name, plate)
    if not sum(value.numel() for value in run.latent.values()):
        return (
            "The model has no latent sites that are continuous, so there is nothing to sample. "
            "Give the unknowns a prior with pyro.sample or PyroSample; pyro.param and a module's "
            "parameters stay fixed."
        )
    return None


def _dims(site: Site) -> tuple[str | None, ...]:
    """The names that plates give to the axes of a site's value."""
    shape = site["value"].shape
    names: list[str | None] = [None] * len(shape)
    end = len(shape) - (0 if _sites.is_deterministic(site) else len(site["fn"].event_shape))
    for frame in site["cond_indep_stack"]:
        if frame.dim and end + frame.dim >= 0 and shape[end + frame.dim] == frame.size:
            names[end + frame.dim] = frame.name
    return tuple(names)


def _num_terms(site: Site, plate: Plate | None) -> int:
    fn, shape = site["fn"], site["value"].shape
    points = torch.broadcast_shapes(fn.batch_shape, shape[: len(shape) - len(fn.event_shape)])
    if plate is None or _sites.plate_dim(site, plate) is None:
        return math.prod(points)
    return math.prod(points) // plate.batch_size * plate.size


class _Taint(TorchFunctionMode):
    """Follows what is computed from some tensors."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()
        self.tainted = {id(source): source for source in sources}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(id(part) in self.tainted for part in tensors_in([*args, *(kwargs or {}).values()])):
            # An assignment to a part of a tensor has no result.
            self.tainted |= {id(t): t for t in tensors_in([args[0] if result is None else result])}
        return result


def _dependents(call: Call, run: Recorder) -> tuple[str, ...]:
    """The deterministic sites that are computed from discrete ones."""
    values = {name: run.sites[name]["value"] for name in run.discrete}
    given = call._replace(model=poutine.condition(call.model, values))
    with _Taint(values.values()) as taint:
        sites = Recorder(choose=lambda site: run.latent[site["name"]]).of(given).sites
    deterministic = {n: site["value"] for n, site in sites.items() if _sites.is_deterministic(site)}
    return tuple(name for name, value in deterministic.items() if id(value) in taint.tainted)


def _enumeration(call: Call, run: Recorder) -> Enumeration:
    """``run`` is one in which each discrete site has one value."""
    dims = (frame.dim or 0 for site in run.sites.values() for frame in site["cond_indep_stack"])
    found = Enumeration(tuple(run.discrete), -min(dims, default=0))
    for site in run.sites.values():
        if not _sites.is_deterministic(site):
            # An axis outside any plate would be taken for a discrete site's.
            scored: Any = site | {"log_prob": _sites.log_prob(site)}
            check_site_shape(scored, found.nesting)
    every = Recorder(choose=lambda site: run.latent[site["name"]])
    sites = every.of(call.enumerated(found.nesting)).sites
    terms = {
        name: Term(
            tuple(_sites.log_prob(site).shape),
            frozenset(frame.name for frame in site["cond_indep_stack"]),
            site["is_observed"],
        )
        for name, site in sites.items()
        if not _sites.is_deterministic(site)
    }
    return found._replace(hidden=_dependents(call, run)).with_terms(terms)


def inspect(call: Call) -> Structure:
    """Run the model once, on one batch."""
    with torch.no_grad():
        run = feasible_run(call)
    for name, site in run.sites.items():
        if not isinstance(site["value"], Tensor):
            raise TypeError(
                f"The value of {name!r} is a {type(site['value']).__name__}. Pyro needs a tensor: "
                "convert it with torch.as_tensor."
            )
    plate = only_plate(list(run.plates.values()))
    latent = {name: run.sites[name] for name in sorted(run.latent)}
    scored = {n: site for n, site in run.sites.items() if not _sites.is_deterministic(site)}
    computed = [
        name
        for name, site in run.sites.items()
        if name not in scored or _sites.is_reparameterised(site)
    ]
    observed = {n: site for n, site in scored.items() if site["is_observed"] and n not in computed}
    objection = _objection(run, plate)
    with torch.no_grad():
        summed = _enumeration(call, run) if run.discrete and not objection else None
    return Structure(
        latent={name: _latent(site) for name, site in latent.items()},
        origin={name: _origin(site) for name, site in latent.items() if _is_continuous(site)},
        observed=tuple(name for name, site in observed.items() if not _sites.is_factor(site)),
        factors=tuple(name for name, site in observed.items() if _sites.is_factor(site)),
        enumeration=summed,
        deterministic=tuple(name for name in computed if not (summed and name in summed.hidden)),
        plate=plate,
        objection=objection,
        num_terms=sum(_num_terms(site, plate) for site in scored.values()),
        undrawn=undrawn({name: site["fn"].sample for name, site in observed.items()}),
        fixed_weights=tuple(run.parameters),
        dims={name: _dims(site) for name, site in run.sites.items()},
    )
