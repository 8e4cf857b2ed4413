"""The groups of inference data that describe a bounded run, for every back end."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pp_bounded._sampler import wall
from pp_bounded._sampler.averages import Tally
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.state import Fit

from .labels import DRAWS, Labels, storable

_ARVIZ_NAMES = {
    "accept_prob": "acceptance_rate",
    "num_steps": "n_steps",
    "adapt_state.step_size": "step_size",
}


class Summary(NamedTuple):
    """What is reported of a chain's last state."""

    tally: Tally
    fit: Fit
    center: Any
    radius: Any


def sample_stats(fields: Mapping[str, Any]) -> xr.Dataset:
    """A run's extra fields under ArviZ's names."""
    arrays = {name: value for name, value in fields.items() if hasattr(value, "shape")}
    stats = {_ARVIZ_NAMES.get(name, name): np.asarray(value) for name, value in arrays.items()}
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    return Labels().dataset(stats, DRAWS)


def _region_group(
    options: Options, tally: Tally, pressure: Mapping[str, Any], **by_chain: Any
) -> xr.Dataset:
    """Each chain's region and how the chain fared in it. All arrays have a leading chain axis."""
    near_wall, contact = tally.mean("near_wall"), tally.mean("contact")
    by_chain |= {
        "binds": wall.binds(near_wall, contact),
        "near_wall": near_wall,
        "contact": contact,
        "acceptance": tally.mean("acceptance"),
        "divergences": np.rint(tally.mean("diverging") * tally.count).astype(np.int32),
        "travel": np.sqrt(tally.mean("squared_distance")),
        "path": np.sqrt(tally.mean("squared_jump") * tally.count),
    }
    group = Labels().dataset(by_chain, ("chain",))
    if pressure:
        sites = {"site": [storable(name) for name in pressure]}
        values = np.stack(list(pressure.values()), axis=-1)
        group["pressure"] = xr.DataArray(values, dims=("chain", "site"), coords=sites)
    return group.assign_attrs(options.describe())


def region_groups(
    options: Options, summary: Summary, stale: Any, layout: Any, bent: Sequence[str], labels: Labels
) -> dict[str, xr.Dataset]:
    """The groups that lie in the unconstrained space, from NumPy arrays with a chain axis.

    ``layout`` has the sites' ``slices`` and can ``split`` vectors. ``bent`` names the sites with a
    constrained support.
    """
    tally, fit, center, radius = summary
    pressure = {}
    if tally.pressure is not None:
        pressure = {n: tally.pressure[..., part].sum(axis=-1) for n, part in layout.slices.items()}
    region = _region_group(
        options, tally, pressure, radius=radius, annulus=fit.annulus, search=fit.search,
        curvature=fit.curvature, stale=stale,
    )  # fmt: skip
    centers, sigma = layout.split(center), layout.split(fit.sigma)
    plain = labels.dataset({n: v for n, v in sigma.items() if n not in bent}, ("chain",))
    scale = plain.merge(labels.dataset({n: sigma[n] for n in bent}, ("chain",), space="free"))
    groups = {"region": region, "scale": scale}
    if bent:
        free = {name: centers[name] for name in bent}
        groups["unconstrained_center"] = labels.dataset(free, ("chain",), space="free")
    return groups


def pressing_sites(region: xr.Dataset) -> tuple[str, ...]:
    if "pressure" not in region:
        return ()
    totals = region["pressure"].sum("chain")
    return wall.pressing_sites(
        dict(zip(map(str, totals["site"].values), totals.values, strict=True))
    )


def warn_of_wall(region: xr.Dataset) -> None:
    if region["stale"].any():
        warnings.warn(wall.STALE_REGION, wall.WallWarning, stacklevel=3)
    if region.attrs["default_wall"] and region["binds"].any():
        text = wall.notice(float(region["near_wall"].mean()), pressing_sites(region))
        warnings.warn(text, wall.WallWarning, stacklevel=3)
