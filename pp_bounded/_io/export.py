"""A finished run of either host as inference data."""

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded._arguments import random_source
from pp_bounded._ensemble import causes
from pp_bounded._host import Host, Sites
from pp_bounded._placement.placement import DENSE_METRIC
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.scale import Scale
from pp_bounded.evaluation._mixing import mixing_of

from .groups import (
    Request,
    Summary,
    by_parameter,
    draw_groups,
    region_groups,
    sample_stats,
    warn_if_stale,
    with_causes,
)
from .inference_data import Groups, InferenceData, assemble

NO_DRAWS = "The MCMC has no draws yet. Call run() first."

_READERS = {"numpyro": "pp_bounded._jax.kernel", "pyro": "pp_bounded.pyro._kernel"}


class Finished(NamedTuple):
    """What a host's ``MCMC`` holds after a run, on NumPy's arrays with a leading chain axis.

    Another kernel than ours has no ``options`` and no ``summary``, and perhaps no ``host``.
    """

    host: Host | None
    draws: Sites
    fields: Mapping[str, Any]
    options: Options | None = None
    summary: Summary | None = None


def _host_of(mcmc: Any) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(mcmc).__mro__)
    host = next((package for package in packages if package in _READERS), None)
    if host is None or not hasattr(mcmc, "sampler"):
        raise TypeError(
            f"Give a numpyro.infer.MCMC or a pyro.infer.MCMC, not {type(mcmc).__name__}."
        )
    return host


def groups_of_run(mcmc: Any, request: Request) -> Groups:
    # By name, so that the other host is never imported.
    reader = importlib.import_module(_READERS[_host_of(mcmc)])
    return groups_of_finished(reader.finished(mcmc), request)


def _with_causes(groups: Groups, host: Host, draws: Sites) -> xr.Dataset:
    """The region group, with what keeps a small model's chains from mixing, or from accepting."""
    region, layout, length = (
        groups["region"],
        host.density.layout,
        groups["sample_stats"].sizes["draw"],
    )
    whole = all(name in draws for name in layout.slices) and host.density.plate is None
    if not whole or length < 100 or layout.size > DENSE_METRIC:
        return region
    stuck = not ((mixing := mixing_of(groups, [slice(None)])) and mixing.least > 25)
    # Chains may mix on a density that rounding has spoilt, but not at so high an acceptance.
    if not stuck and (region["acceptance"] > math.erfc(causes.MOST_ROUNDING / 2)).all():
        return region
    points = by_parameter(groups, "posterior", 2).reshape(-1, layout.size).astype(float)
    scale, some = Scale(points.std(axis=0) + 1e-30), points[:: max(len(points) // 32, 1)]
    with host.setting(), np.errstate(all="ignore"):
        density = host.batched(1)
        rounding = causes.rounding(density, some, scale, np.random.default_rng(0))
        jumps = causes.jumps(density, some, scale, np.random.default_rng(1), rounding)
        runaway = np.zeros(layout.size, bool)
        if stuck:
            runaway = causes.runaway(density, some, some - some.mean(axis=0), scale, rounding)
    return with_causes(region, density, [rounding * (not jumps)], runaway)


def groups_of_finished(run: Finished, request: Request) -> Groups:
    host, draws, fields, options, summary = run
    labels = request.labels(host)
    groups = draw_groups(host, draws, labels, request)
    if fields:
        groups["sample_stats"] = sample_stats(fields)
    if host is not None and options is not None and summary is not None:
        groups |= region_groups(host, options.describe(), summary, draws, labels)
        if not options.bounded:
            groups["region"] = _with_causes(groups, host, draws)
    cut = "region" in groups and bool(groups["region"]["binds"].any())
    groups["posterior"].attrs["exact"] = int((options is None or options.exact) and not cut)
    if not draws:
        del groups["posterior"]
    labels.warn_of_unused()
    return groups


def to_inference_data(
    mcmc: Any,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    constant_data: Mapping[str, Any] | None = None,
    log_likelihood: bool = False,
    log_prior: bool = False,
    prior_predictive: bool | int = False,
    posterior_predictive: bool = False,
    key: Any = None,
    seed: int | None = None,
) -> InferenceData:
    """A finished run as inference data of the installed ArviZ generation.

    For ``BoundedMALA`` it adds each chain's centre, scales and radius, and the settings. Other
    kernels convert too.

    Args:
        mcmc: A ``numpyro.infer.MCMC`` or a ``pyro.infer.MCMC`` that has run.
        coords: Dimension → labels.
        dims: Site → names of its dimensions. By default, those of its plates.
        constant_data: Name → array, for the inputs.
        log_likelihood: Add the pointwise log-likelihood of the observed sites and the factors,
            which ``loo`` and ``compare`` need.
        log_prior: Add each latent site's log prior density.
        prior_predictive: Add the prior and its predictive: 1,000 draws, or this many.
        posterior_predictive: Add new observations for each draw.
        key: A JAX key in place of ``seed``, for a NumPyro run.
        seed: The seed of the predictives.
    """
    own = None if key is None and seed is None else random_source(_host_of(mcmc), key, seed)
    request = Request(
        coords, dims, constant_data, log_likelihood, log_prior, prior_predictive,
        posterior_predictive, own,
    )  # fmt: skip
    groups = groups_of_run(mcmc, request)
    if "region" in groups:
        warn_if_stale(groups["region"])
    return assemble(groups)
