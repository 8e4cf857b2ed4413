"""What the data did to each layer's weights."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr

from ._gaussian import Source, choose_sites, moments, read_prior, read_source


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

    >>> from pp_bounded.evaluation import Gaussian, layer_summary
    >>> table = layer_summary(Gaussian({"out.bias": 4.0}, 1.0), Gaussian(0.0, 2.0))
    >>> table.layer.item(), table.contraction.item(), table.mean_shift.item()
    ('out', 0.75, 2.0)
    """
    sources = [read_source(posterior, "posterior"), read_prior(posterior, prior)]
    layers = layer_moments(sources, var_name, by)
    rows = []
    for layer, (mean, variance, prior_mean, prior_variance) in layers.items():
        if prior_variance.min() <= 0:
            raise ValueError(f"The prior of {layer!r} does not vary; leave it out with var_name.")
        rows.append(
            {
                "num_weights": len(mean),
                "variance": variance.mean(),
                "prior_variance": prior_variance.mean(),
                "contraction": np.mean(1 - variance / prior_variance),
                "mean_shift": np.sqrt(np.mean((mean - prior_mean) ** 2 / prior_variance)),
            }
        )
    columns = {name: ("layer", [row[name] for row in rows]) for name in rows[0]}
    return xr.Dataset(columns, coords={"layer": list(layers)})
