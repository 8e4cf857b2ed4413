"""Whether draws are typical of a Gaussian, and where they lie against its annulus and the wall."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri

from ._convergence import effective_size
from ._draws import (
    SAMPLE_DIMS,
    as_draws,
    as_numbers,
    blocks_of,
    chain_modes,
    check_share,
    draw_weights,
    find_variable,
    groups_of,
    sample_coords,
    weighted_mean,
    weighted_variance,
)
from ._gaussian import Gaussian, choose_sites, read_source

_NEAR_WALL = 0.9  # of the radius, as in the region group


def typicality(
    idata: Any,
    reference: Gaussian | None = None,
    *,
    epsilon: float | None = None,
    prob: float | None = None,
) -> xr.Dataset:
    """Whether each chain is a `typical` sequence of a Gaussian p.

    It is if its `surprisal`, −mean log p(θ), is within `epsilon` of p's `entropy`, all in nats. A
    chain held near the mode is not typical: its surprisal is under the entropy by up to d/2.
    `share` is the weight of the typical chains.

    Args:
        idata: inference data, draws, or a site → draws mapping.
        reference: p. By default each chain's own, with mean `center` and sd `scale`, in the
            unconstrained space.
        epsilon: the tolerance. By default, the one that a chain from p with the same effective
            size would meet with probability `prob` (0.95), by the central limit theorem.

    >>> draws = np.random.default_rng(0).normal(size=(1, 200, 50))
    >>> [typicality(beta * draws, Gaussian(0.0, 1.0)).typical.item() for beta in (1.0, 0.5)]
    [True, False]
    """
    if epsilon is not None and (prob is not None or not epsilon > 0):
        raise ValueError("Give either a positive epsilon or prob, not both.")
    prob = 0.95 if prob is None else prob
    check_share(prob)
    if reference is None and not _has_region(idata):
        raise ValueError(
            "Supply reference=Gaussian(mean, sd), or inference data with 'center' and 'scale'."
        )
    sums, dimension = _sums(idata, reference)
    entropy = sums["log_scale"] + dimension / 2 * (1 + np.log(2 * np.pi))
    excess = (sums["whitened"] - dimension) / 2  # −log p(θ) − H
    if epsilon is None:
        size = np.ones(len(excess))
        if excess.sizes["draw"] >= 4:
            size = np.minimum(effective_size(excess.values.T[None]), excess.sizes["draw"])
        tolerance = ndtri((1 + prob) / 2) * np.sqrt(dimension / 2 / size)
    else:
        tolerance = np.full(len(excess), float(epsilon))
    typical = abs(excess.mean("draw")) <= tolerance
    return xr.Dataset(
        {
            "surprisal": entropy + excess.mean("draw"),
            "entropy": entropy,
            "epsilon": ("chain", tolerance),
            "typical": typical,
            "share": draw_weights(excess).sum(1) @ typical.values,
        },
        attrs={"units": "nats"},
    )


def radial_profile(idata: Any, reference: Gaussian | None = None) -> xr.Dataset:
    """Each draw's `distance` from its centre, and each chain's `annulus` and `radius`.

    All three are in the radius's units. `mean_ratio` is the mean of distance / annulus, which is
    near 1 for a Gaussian in many dimensions. `inside_annulus` and `near_wall` are the shares of
    draws under the annulus and in the outer tenth of the radius.

    Args:
        idata: inference data, draws, or a site → draws mapping.
        reference: the Gaussian to measure from, with no wall. By default the run's own region; for
            other samplers, each mode's mean and sd.

    >>> draws = np.random.default_rng(0).normal(size=(1, 200, 400))
    >>> round(float(radial_profile(0.5 * draws, Gaussian(0.0, 1.0)).mean_ratio), 2)
    0.5
    """
    groups = groups_of(idata) or {}
    region = groups.get("region") if reference is None else None
    if region is not None and np.isfinite(region["radius"]).all():
        share = as_draws(find_variable(groups.get("sample_stats", xr.Dataset()), "distance"))
        radius, annulus = region["radius"].values, region["annulus"].values
        distance = share * radius[:, None]
    else:
        sums, dimension = _sums(idata, reference)
        if region is not None and region.attrs.get("region") == "ellipsoid":
            distance, annulus = sums["whitened"] ** 0.5, np.full(len(sums.chain), dimension**0.5)
        else:
            distance, annulus = sums["squared"] ** 0.5, sums["variance"].values ** 0.5
        radius = np.full(len(distance), np.inf) if region is None else region["radius"].values
    if not np.all(annulus > 0):
        raise ValueError("There is no annulus to compare with: pass reference=Gaussian(mean, sd).")
    weights, ratio = draw_weights(distance), distance.values / annulus[:, None]
    near_wall = distance.values >= _NEAR_WALL * radius[:, None]
    return xr.Dataset(
        {
            "distance": distance,
            "annulus": ("chain", annulus),
            "radius": ("chain", radius),
            "mean_ratio": weighted_mean(ratio, weights),
            "inside_annulus": weighted_mean(ratio < 1, weights),
            "near_wall": weighted_mean(near_wall, weights),
        }
    )


def _has_region(idata: Any) -> bool:
    return {"center", "scale"} <= set(groups_of(idata) or {})


def _sums(idata: Any, reference: Gaussian | None) -> tuple[xr.Dataset, int]:
    """Sums over all coordinates, of offset² and (offset/σ)² per draw and σ² and log σ per chain."""
    if not isinstance(reference, Gaussian | None):
        raise TypeError(f"reference must be a Gaussian(mean, sd), but is {type(reference)}.")
    posterior = read_source(idata, "posterior")
    if isinstance(posterior, Gaussian):
        raise TypeError("The first argument must hold draws; the Gaussian comes second.")
    groups = groups_of(idata) or {}
    own = reference is None and _has_region(idata)
    sources = [groups["scale"]] if own else [posterior] + ([reference] if reference else [])
    parts, dimension = [], 0
    for site in choose_sites(sources, None):
        if own:
            free = "unconstrained_" if site in groups.get("unconstrained_posterior", ()) else ""
            draws = as_draws(find_variable(groups[f"{free}posterior"], site))
            center, scale = (
                as_numbers(find_variable(groups[name], site).transpose("chain", ...), name)
                for name in (f"{free}center", "scale")
            )
        else:
            draws = as_draws(find_variable(posterior, site))
            center, scale = _given(reference, site, draws) if reference else _fitted(draws)
        parts.append(_site_sums(draws, center, scale))
        dimension += draws[0, 0].size
    squared, whitened, variance, log_scale = (sum(part) for part in zip(*parts, strict=True))
    sums = {
        "squared": (SAMPLE_DIMS, squared),
        "whitened": (SAMPLE_DIMS, whitened),
        "variance": ("chain", variance),
        "log_scale": ("chain", log_scale),
    }
    return xr.Dataset(sums, coords=sample_coords(draws)), dimension


def _given(reference: Gaussian, site: str, draws: xr.DataArray) -> list[np.ndarray]:
    parts, one = reference._at(site), draws.shape[2:]
    try:
        return [np.broadcast_to(np.broadcast_to(part, one), (len(draws), *one)) for part in parts]
    except ValueError:
        raise ValueError(f"The reference for {site!r} must have one draw's shape, {one}.") from None


def _fitted(draws: xr.DataArray) -> list[np.ndarray]:
    """For each chain, the mean and sd of its mode's draws."""
    modes = chain_modes(draws)
    center, scale = np.empty((2, len(draws), *draws.shape[2:]))
    for mode in np.unique(modes):
        own = draws.values[modes == mode]
        even = np.full(own.shape[:2], 1 / np.prod(own.shape[:2]))
        center[modes == mode] = weighted_mean(own, even)
        scale[modes == mode] = np.sqrt(weighted_variance(own, even))
    return [center, scale]


def _site_sums(draws: xr.DataArray, center: np.ndarray, scale: np.ndarray) -> list[np.ndarray]:
    center, scale = (part.reshape(len(draws), -1).astype(float) for part in (center, scale))
    positive = np.where(scale > 0, scale, 1.0)  # a constant coordinate has no offset either
    squared, whitened = np.empty((2, *draws.shape[:2]))
    for at in blocks_of(values := draws.values):
        offset = (values[at].reshape(-1, center.shape[1]) - center[at[0]]) ** 2
        squared[at], whitened[at] = offset.sum(1), offset @ positive[at[0]] ** -2
    return [squared, whitened, (scale**2).sum(1), np.log(positive).sum(1)]
