"""Gaussians over a model's sites, given or fitted to draws, and what they say of each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr

from ._draws import (
    as_dataset,
    as_draws,
    as_numbers,
    draw_weights,
    find_variable,
    groups_of,
    in_order_of,
    table_of_rows,
    weighted_mean,
    weighted_variance,
)

UNNAMED = "draws"
"""The site name of a bare array."""


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Independent Gaussians, such as a prior or a mean-field fit.

    `mean` and `sd` are each a number, an array, or a mapping from site to either. A number or an
    array applies to every site.

    >>> Gaussian(0.0, {"hidden.kernel": 0.1, "hidden.bias": 1.0})
    Gaussian(mean=0.0, sd={'hidden.kernel': 0.1, 'hidden.bias': 1.0})
    """

    mean: Any
    sd: Any

    def __post_init__(self) -> None:
        mappings = [set(part) for part in (self.mean, self.sd) if isinstance(part, Mapping)]
        if mappings and (mappings[0] != mappings[-1] or not mappings[0]):
            raise ValueError(f"mean and sd must name the same sites, at least one: {mappings}.")
        for site in self._sites or [UNNAMED]:
            if self._at(site)[1].min() <= 0:
                raise ValueError("A Gaussian's sd must be positive.")

    @property
    def _sites(self) -> list[str]:
        """The sites that it names; none if it applies to any."""
        return next((list(part) for part in (self.mean, self.sd) if isinstance(part, Mapping)), [])

    def _at(self, site: str) -> tuple[np.ndarray, np.ndarray]:
        if self._sites and site not in self._sites:
            raise ValueError(f"The Gaussian has no site {site!r}, only {self._sites}; add it.")
        mean, sd = (
            as_numbers(part[site] if isinstance(part, Mapping) else part, name).astype(float)
            for name, part in (("mean", self.mean), ("sd", self.sd))
        )
        return mean, sd


Source = Gaussian | xr.Dataset


def read_source(data: Any, group: str) -> Source:
    """A Gaussian as it is; anything else as a dataset of draws by site."""
    if isinstance(data, Gaussian):
        return data
    dataset = as_dataset(data, group)
    if dataset is not None:
        return dataset
    if isinstance(data, Mapping):
        arrays = {site: as_draws(draws, repr(site)) for site, draws in data.items()}
        return xr.Dataset(
            {
                site: array.rename({dim: f"{site}_{dim}" for dim in array.dims[2:]})
                for site, array in arrays.items()
            }
        )
    return as_draws(data).to_dataset(name=UNNAMED)


def read_prior(posterior: Any, prior: Any) -> Source:
    """`prior`, or else the `prior` group that travels with the posterior."""
    if prior is None and "prior" not in (groups_of(posterior) or {}):
        raise ValueError(
            "The prior is missing: pass prior=Gaussian(mean, sd) or draws from it, "
            "or inference data with a 'prior' group."
        )
    return read_source(posterior if prior is None else prior, "prior")


def choose_sites(sources: Sequence[Source], var_name: str | Sequence[str] | None) -> list[str]:
    """The sites asked for; else those that a Gaussian names; else all of the first draws'."""
    if var_name is not None:
        sites = [var_name] if isinstance(var_name, str) else list(var_name)
        if not sites:
            raise ValueError("var_name is empty; name at least one site, or leave it out.")
        return sites
    named = [source._sites for source in sources if isinstance(source, Gaussian)]
    drawn = [list(map(str, source)) for source in sources if isinstance(source, xr.Dataset)]
    return next((sites for sites in named + drawn if sites), [UNNAMED])


def site_draws(source: xr.Dataset, site: str, first: Source) -> xr.DataArray:
    """With the elements in the order of the `first` source's."""
    model = first.get(site) if isinstance(first, xr.Dataset) else None
    draws = as_draws(in_order_of(model, find_variable(source, site)))
    if np.count_nonzero(draw_weights(draws)) < 2:
        raise ValueError(f"Too few draws of {site!r} for a variance; supply at least two.")
    return draws


def moments(sources: Sequence[Source], site: str) -> list[np.ndarray]:
    """Each source's mean and variance at `site`, in turn, flat and of one length."""
    parts: list[np.ndarray] = []
    fixed = set()
    for source in sources:
        if isinstance(source, Gaussian):
            mean, sd = source._at(site)
            parts += [mean, sd**2]
            continue
        draws = site_draws(source, site, sources[0])
        weights = draw_weights(draws)
        unbiased = weighted_variance(draws.values, weights) / (1 - np.sum(weights**2))
        moves = np.ptp(draws.values.astype(float, copy=False), axis=(0, 1)) > 0
        parts += [weighted_mean(draws.values, weights), unbiased * moves]
        fixed.add(draws.shape[2:])
    shapes = [np.shape(part) for part in parts]
    largest = max(shapes, key=lambda shape: (np.prod(shape), len(shape)))
    try:
        if fixed - {largest}:
            raise ValueError
        return [np.broadcast_to(part, largest).ravel() for part in parts]
    except ValueError:
        raise ValueError(
            f"The shapes given for {site!r} do not match: {sorted(set(shapes))}. "
            "Supply the same site of the same model."
        ) from None


def layer_moments(
    sources: Sequence[Source], var_name: str | Sequence[str] | None, by: str
) -> dict[str, np.ndarray]:
    """For each layer, the rows of :func:`moments` over all its weights."""
    if by not in ("layer", "site"):
        raise ValueError(f'by must be "layer" or "site", but is {by!r}.')
    layers: dict[str, list[np.ndarray]] = {}
    for site in choose_sites(sources, var_name):
        layer = site.rsplit(".", 1)[0] if by == "layer" else site
        layers.setdefault(layer, []).append(np.array(moments(sources, site)))
    return {layer: np.concatenate(parts, axis=1) for layer, parts in layers.items()}


def layer_summary(
    posterior: Any,
    prior: Any = None,
    *,
    var_name: str | Sequence[str] | None = None,
    by: Literal["layer", "site"] = "layer",
) -> xr.Dataset:
    """Each layer's mean posterior `variance`, `contraction` and `mean_shift` from the prior.

    `contraction` is the mean of 1 − posterior variance / prior variance. `mean_shift` is the root
    mean square of (posterior mean − prior mean) / prior sd. Where the prior is right, its square
    is about the contraction, and so at most 1. `prior_variance` and `num_weights` are given too.

    Args:
        posterior, prior: inference data, draws, a site → draws mapping or a :class:`Gaussian`.
            The prior defaults to the posterior's `prior` group.
        var_name: the sites to take; by default those that a Gaussian names, or else all.
        by: "layer" joins `layer.kernel` and `layer.bias`; "site" keeps them apart.

    >>> table = layer_summary(Gaussian({"out.bias": 4.0}, 1.0), Gaussian(0.0, 2.0))
    >>> table.layer.item(), table.contraction.item(), table.mean_shift.item()
    ('out', 0.75, 2.0)
    """
    sources = [read_source(posterior, "posterior"), read_prior(posterior, prior)]
    layers = layer_moments(sources, var_name, by)
    rows = {}
    for layer, (mean, variance, prior_mean, prior_variance) in layers.items():
        if prior_variance.min() <= 0:
            raise ValueError(f"The prior of {layer!r} does not vary; leave it out with var_name.")
        rows[layer] = {
            "num_weights": len(mean),
            "variance": variance.mean(),
            "prior_variance": prior_variance.mean(),
            "contraction": np.mean(1 - variance / prior_variance),
            "mean_shift": np.sqrt(np.mean((mean - prior_mean) ** 2 / prior_variance)),
        }
    return table_of_rows(rows, "layer")
