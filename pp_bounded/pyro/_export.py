"""Pyro runs as ArviZ inference data."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch.distributions.transforms import identity_transform

from pp_bounded._io import report
from pp_bounded._io.export import Request
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded._sampler.options import Options

from . import _chain, _driver, _simulation
from ._backend import to_numpy
from ._density import Density, ModelDensity
from ._kernel import BoundedMALA, bind
from ._noise import seeded
from ._sites import Call

Groups = dict[str, xr.Dataset]
Draws = Mapping[str, np.ndarray]


def labels_of(request: Request, density: Density | None) -> Labels:
    structure = density.structure if density else None
    return Labels(request.coords or {}, request.dims or {}, structure.dims if structure else {})


def shape_of(draws: Draws) -> tuple[int, ...]:
    return next(iter(draws.values())).shape[:2]


def _with_deterministic(density: ModelDensity, samples: Draws) -> Draws:
    """Pyro's ``MCMC`` keeps only the latent sites."""
    structure = density.structure
    if not (samples and structure.deterministic and set(structure.latent) <= set(samples)):
        return samples
    names = _simulation.whole_deterministic_sites(
        density, _simulation.draw_at(density, samples, (0, 0))
    )
    if not names:
        return samples
    function = partial(_simulation.deterministic, names)
    found = _simulation.over_draws(function, density, samples, shape_of(samples), "posterior")
    return {**samples, **found}


def draw_groups(
    density: Density | None, samples: Draws, labels: Labels, request: Request
) -> Groups:
    """The groups that follow from a model and its draws, whichever sampler made them."""
    request.check(density.structure if density else None, samples)
    groups = {}
    if request.constant_data:
        groups["constant_data"] = labels.dataset(to_numpy(dict(request.constant_data)), ())
    if not isinstance(density, ModelDensity):
        return {"posterior": labels.dataset(samples, DRAWS)} | groups
    groups["posterior"] = labels.dataset(_with_deterministic(density, samples), DRAWS)
    if density.structure.observed:
        groups["observed_data"] = labels.dataset(to_numpy(_simulation.observations(density)), ())

    def add(name: str, function: _simulation.PerDraw, draws: Draws, space: str = "model") -> Draws:
        shape = shape_of(draws) if draws else (1, request.prior_draws)
        values = _simulation.over_draws(function, density, draws, shape, name)
        groups[name] = labels.dataset(values, DRAWS, space=space)
        return values

    if request.log_likelihood:
        add("log_likelihood", _simulation.log_likelihood, samples, "density")
    if request.log_prior:
        add("log_prior", _simulation.log_prior, samples, "density")
    if request.posterior_predictive:
        with seeded(request.key, 0):
            add("posterior_predictive", _simulation.predictive, samples)
    if request.prior_predictive:
        with seeded(request.key, 1):
            prior = add("prior", _simulation.prior, {})
            if density.structure.observed:
                add("prior_predictive", _simulation.predictive, prior)
    return groups


def region_groups(
    options: Options,
    density: Density,
    summary: report.Summary,
    samples: Draws,
    labels: Labels,
    transforms: Mapping[str, Any] | None = None,
) -> Groups:
    """The groups that describe the regions of a ``summary`` with a leading chain axis.

    ``transforms`` are those through which ``MCMC`` has put the draws of a ``potential_fn``.
    """
    layout = density.layout
    tensor = partial(torch.tensor, device=layout.device)
    if isinstance(density, ModelDensity):
        latent = density.structure.latent
        maps = {name: latent[name].transform for name in density.structure.constrained}
        centers = _chain.stacked([to_numpy(density.constrain(tensor(c))) for c in summary.center])
    else:
        maps = {n: t.inv for n, t in (transforms or {}).items() if n in layout.slices}
        maps = {name: t for name, t in maps.items() if t != identity_transform}
        centers = layout.split(summary.center)
        centers |= {name: to_numpy(t(tensor(centers[name]))) for name, t in maps.items() if t}
    stale = np.zeros(len(summary.center), bool)
    groups = report.region_groups(options, summary, stale, layout, list(maps), labels)
    groups["center"] = labels.dataset(centers, ("chain",))
    if maps and set(centers) <= set(samples):
        name = "unconstrained_posterior"
        if None in maps.values() and isinstance(density, ModelDensity):
            shape = shape_of(samples)
            free = _simulation.over_draws(_simulation.unconstrained, density, samples, shape, name)
        else:
            free = {n: to_numpy(t.inv(tensor(samples[n]))) for n, t in maps.items() if t}
        groups[name] = labels.dataset(free, DRAWS, space="free")
    return groups


def _density_of(kernel: Any, run: _driver.Finished) -> Density | None:
    # Reading a model draws from it, which must not disturb the caller's random numbers.
    with seeded(0):
        if getattr(kernel, "model", None) is not None:
            return bind(Call(kernel.model, run.args, run.kwargs), 1.0)
    if not isinstance(kernel, BoundedMALA):
        return None
    device = next((value.device for value in run.samples.values()), "cpu")
    center = run.diagnostics[0]["unconstrained center"]
    like = {name: torch.tensor(value, device=device) for name, value in center.items()}
    return kernel._bind((), {}, like, None)


def groups_of_run(mcmc: Any, request: Request | None = None) -> Groups:
    kernel, run, request = mcmc.kernel, _driver.finished(mcmc), request or Request()
    bounded, samples = isinstance(kernel, BoundedMALA), to_numpy(run.samples)
    density = _density_of(kernel, run)
    labels = labels_of(request, density)
    groups = draw_groups(density, samples, labels, request)
    groups["posterior"].attrs["exact"] = int(not bounded or kernel._options.exact)
    if bounded and density is not None:
        fields, summary = (
            _chain.stacked([chain[entry] for chain in run.diagnostics])
            for entry in ("sample stats", "last state")
        )
        groups["sample_stats"] = report.sample_stats(fields)
        groups |= region_groups(kernel._options, density, summary, samples, labels, mcmc.transforms)
    elif "divergences" in run.diagnostics[0]:
        draws = np.arange(mcmc.num_samples)
        diverging = np.stack([np.isin(draws, chain["divergences"]) for chain in run.diagnostics])
        groups["sample_stats"] = report.sample_stats({"diverging": diverging})
    if not samples:
        del groups["posterior"]
    labels.warn_of_unused()
    return groups
