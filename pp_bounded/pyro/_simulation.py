"""What a model says about draws: densities, deterministic sites and simulated data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pp_bounded._host import Sites, Stream
from pp_bounded._io.simulated import Outline
from pp_bounded._memory import check_fits
from pp_bounded._progress import late_bar

from . import _sites
from ._backend import seeded, to_numpy
from ._density import ModelDensity, Rows
from ._layout import Values
from ._sites import Call, Recorder, Site
from ._structure import _dims, feasible_run

PerDraw = Callable[[ModelDensity, Values], Values]


class Intercepting(Messenger):
    """Shows each sample site to a function, which may change it."""

    def __init__(self, change: Callable[[Any], None]) -> None:
        self.change = change

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            self.change(msg)


def _kind(site: Site) -> str | None:
    if _sites.is_deterministic(site) or _sites.is_reparameterised(site):
        return "deterministic"
    if site["is_observed"]:
        return None if _sites.is_factor(site) else "observed"
    return "discrete" if site["fn"].support.is_discrete else "continuous"


def _drawn(site: Site) -> Tensor:
    """As in JAX, NaN if the prior is flat or a parameter has overflowed."""
    fn, value = site["fn"], site["value"]
    parts = _sites.wrappers(fn)
    shape = torch.broadcast_shapes(getattr(value, "shape", ()), fn.batch_shape + fn.event_shape)
    try:
        if value is not None:
            return _sites.simulated(site)
        if not any(getattr(part, "_mask", True) is False for part in parts):
            return fn.sample()
    except RuntimeError as error:
        parameters = (p for p in vars(parts[-1]).values() if isinstance(p, Tensor))
        flat = value is None and isinstance(error, NotImplementedError)
        if not flat and all(p.isfinite().all() for p in parameters):
            raise
    return torch.full(shape, torch.nan)


class _Unobserved(Recorder):
    """A run that draws the observed sites anew, so that later sites see the new values."""

    def _process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and _kind(msg) == "observed":
            msg["value"] = _drawn(msg)
        super()._process_message(msg)


def _run(
    density: ModelDensity, values: Values, rows: Rows | None, kind: type[Recorder] = Recorder
) -> Recorder:
    def choose(site: Site) -> Tensor:
        name = site["name"]
        return values[name] if name in values else _drawn(site)

    return kind(None, rows.indices if rows else None, choose).of(density.call)


def _scale(site: Site, plate: Any = None) -> Any:
    """What ``poutine.scale`` gave a site, without the factor of a subsampled ``plate``."""
    batched = _sites.plate_dim(site, plate) is not None
    return site["scale"] / (plate.size / plate.batch_size) if batched else site["scale"]


def _log_density(site: Site, plate: Any = None) -> Tensor:
    return _scale(site, plate) * _sites.log_prob(site)


def _observed(
    density: ModelDensity,
    values: Values,
    read: Callable[[Site], Tensor],
    kind: type[Recorder] = Recorder,
    *,
    scored: bool = False,
) -> Values:
    """What ``read`` takes from each observed site, joined over all the rows.

    If it is ``scored``, it has no event axes, and the factors are read too.
    """
    plate, structure = density.plate, density.structure
    names = structure.observed + (structure.factors if scored else ())
    parts: dict[str, list[Tensor]] = {name: [] for name in names}
    axes = {}
    for rows in density.chunks():
        run = _run(density, values, rows, kind)
        for name in names:
            site = run.sites[name]
            part = read(site)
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


def observations(density: ModelDensity) -> tuple[Values, Values]:
    def scale(site: Site) -> Tensor:
        own = torch.as_tensor(_scale(site, density.plate), device=density.layout.device)
        return own[(..., *[None] * len(site["fn"].event_shape))]

    with torch.no_grad(), pyro.validation_enabled(False):
        latent = feasible_run(density.call).latent
        return _observed(density, latent, _sites.unmasked), _observed(density, latent, scale)


def log_likelihood(density: ModelDensity, values: Values) -> Values:
    structure = density.structure
    if (summed := structure.enumeration) is None:
        return _observed(density, values, lambda s: _log_density(s, density.plate), scored=True)
    run = Recorder(choose=lambda site: values[site["name"]])
    sites = run.of(density.call.enumerated(summed.nesting)).sites
    scored = structure.observed + structure.factors
    found = {name: _log_density(sites[name]) for name in scored + summed.sites}
    marginal = summed.marginal(torch.logsumexp, found)
    return {name: marginal if name == summed.observed else found[name] for name in scored}


def predictive(density: ModelDensity, values: Values) -> Values:
    return _observed(density, values, itemgetter("value"), _Unobserved)


def log_prior(density: ModelDensity, values: Values) -> Values:
    run = _run(density, values, None)
    return {name: _log_density(run.sites[name]) for name in values}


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


def draw_at(like: Values, draws: Mapping[str, Any], index: tuple[int, ...]) -> Values:
    """Each site on its own device: a single number's prior is often on the CPU."""
    latent = (name for name in draws if name in like)
    return {name: torch.tensor(draws[name][index], device=like[name].device) for name in latent}


def over_draws(
    function: PerDraw,
    density: Any,
    draws: Mapping[str, np.ndarray],
    shape: tuple[int, ...],
    name: str,
    like: Values | None = None,
) -> dict[str, np.ndarray]:
    """Apply ``function`` to each of ``draws``, whose arrays have the leading axes ``shape``."""
    count, results = shape[0] * shape[1], {}
    like = density.structure.origin if like is None else like
    with torch.no_grad(), pyro.validation_enabled(False):
        for index in late_bar(np.ndindex(shape), name, count):
            found = to_numpy(function(density, draw_at(like, draws, index)))
            if not any(index):
                size = count * sum(value.nbytes for value in found.values())
                check_fits(size, f"The {name} of {count:,} draws", "Keep fewer draws.")
                results = {n: np.empty(shape + v.shape, v.dtype) for n, v in found.items()}
            for site, value in found.items():
                if value.dtype.kind == "f" != results[site].dtype.kind:
                    # NaN among counts.
                    results[site] = results[site].astype(value.dtype)
                results[site][index] = value
    return results


@dataclass(frozen=True)
class Simulator:
    """See ``pp_bounded._io.simulated.Simulator``."""

    host: Any

    def _over_draws(self, function: PerDraw, draws: Sites, name: str) -> Sites:
        shape = next(iter(draws.values())).shape[:2]
        return over_draws(function, self.host.density, draws, shape, name)

    def observations(self) -> tuple[Sites, Sites]:
        with seeded(0):
            values, scales = observations(self.host.density)
        return to_numpy(values), to_numpy(scales)

    def log_likelihood(self, draws: Sites) -> Sites:
        return self._over_draws(log_likelihood, draws, "log_likelihood")

    def log_prior(self, draws: Sites) -> Sites:
        with seeded(0):
            return self._over_draws(log_prior, draws, "log_prior")

    def predictive(self, draws: Sites, stream: Stream, name: str) -> Sites:
        window = [stream.window.start] if stream.window else []
        with seeded(stream.key, stream.number, *window):
            return self._over_draws(predictive, draws, name)

    def prior(self, count: int, stream: Stream) -> Sites:
        density = self.host.density

        def prior(density: ModelDensity, _: Values) -> Values:
            run = _run(density, {}, None)
            return dict(sorted(run.latent.items())) | {n: run.sites[n]["value"] for n in computed}

        with seeded(stream.key, stream.number), pyro.validation_enabled(False):
            computed = whole_deterministic_sites(density, feasible_run(density.call).latent)
            return over_draws(prior, density, {}, (1, count), "prior")

    def derivatives(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        density = self.host.density
        priors = [(name, f"{name}'s Jacobian") for name in density.slices]

        def gradients(position: Tensor) -> Tensor:
            parts = [0 * position.sum()] * (1 + len(priors))
            chunks = list(density.chunks())
            calls = [(chunks[0], "shared"), *((rows, "rows") for rows in chunks)]
            for rows, which in calls if density.plate else [(None, "all")]:
                for name, (values, weight) in density.log_terms(position, rows, which).items():
                    part = next((n + 1 for n, own in enumerate(priors) if name in own), 0)
                    parts[part] = parts[part] - (values * weight).sum()
            return torch.stack(
                [torch.autograd.grad(p, position, create_graph=True)[0] for p in parts]
            )

        with self.host.setting(), torch.enable_grad():
            rows = density.layout.zeros().new_tensor(positions)
            first = [gradients(row.clone().requires_grad_()).detach() for row in rows]
            second = [torch.autograd.functional.jacobian(gradients, row) for row in rows]
        return to_numpy(torch.stack(first)), to_numpy(torch.stack(second))


def placed(arguments: Any) -> Any:
    return arguments


def host_of(model: Callable[..., Any], args: Any, kwargs: Any, seed: int | None = None) -> Any:
    # Here, because the host imports this module.
    from ._host import Host

    return Host.of(model, args, kwargs, seed or 0)


def outline(model: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Outline]:
    with seeded(0), torch.no_grad(), pyro.validation_enabled(False):
        run = feasible_run(Call(model, args, kwargs))
    if run.plates:
        raise ValueError(
            f"The plate {next(iter(run.plates))!r} is subsampled, so only some of the rows would "
            "be predicted. Call the model without its subsample_size."
        )
    return {
        name: Outline(
            kind,
            tuple(site["value"].shape),
            len(_sites.wrappers(site["fn"])[-1].event_shape),
            _dims(site),
        )
        for name, site in run.sites.items()
        if (kind := _kind(site))
    }


def predictions(
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    draws: Sites,
    names: list[str],
    stream: Stream,
) -> Sites:
    """The named sites, with ``draws`` as the first entries of their own sites."""

    def one(density: ModelDensity, values: Values) -> Values:
        def complete(site: Site) -> Tensor:
            fn, given = site["fn"], values.get(site["name"])
            if given is not None and given.shape == fn.batch_shape + fn.event_shape:
                return given
            fresh = fn.sample().clone()
            if given is not None:
                fresh[tuple(map(slice, given.shape))] = given
            return fresh

        run = _Unobserved(choose=complete).of(Call(model, args, kwargs))
        return {name: run.sites[name]["value"] for name in names}

    with seeded(stream.key, stream.number), torch.no_grad():
        like = feasible_run(Call(model, args, kwargs)).latent
        shape = next(iter(draws.values())).shape[:2]
        return over_draws(one, None, draws, shape, "predictions", like)
