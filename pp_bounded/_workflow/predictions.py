"""Predictions at new arguments: which fitted values carry over, and which are drawn anew."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from pp_bounded._host import Stream
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import DRAWS, Groups, Labels, storable
from pp_bounded._io.simulated import Outline, simulation

from .bound import Bound, along, draws_of


def predictions(
    new: Bound,
    fit: Groups,
    request: Request,
    redraw: Sequence[str] | None = None,
    var_names: Sequence[str] | None = None,
) -> xr.Dataset:
    """See :func:`pp_bounded.predict`."""
    library, call = simulation(new.library), (new.model, new.args, new.kwargs)
    posterior, observed = fit["posterior"], fit.get("observed_data")
    sites: dict[str, Outline] = library.outline(*call)
    known = {*sites, *(dim for site in sites.values() for dim in site.dims if dim)}
    _check_listed("redraw", redraw, known)
    _check_listed("var_names", var_names, set(sites))
    fresh = {name for name, site in sites.items() if {name, *site.dims} & set(redraw or ())}
    fitted = draws_of(posterior, (n for n, site in sites.items() if site.kind == "continuous"))
    kept = {name: draws for name, draws in fitted.items() if name not in fresh}
    if not kept:
        raise ValueError(
            f"The predictions would use none of the fit's sites {list(posterior)}. Pass the model "
            "that was fitted."
        )
    drawn = {
        n: site for n, site in sites.items() if site.kind != "deterministic" and n not in fitted
    }
    targets = {n: site for n, site in drawn.items() if storable(n) in (observed or ())} or drawn
    _check_not_summed_out(drawn, {*fresh, *map(str, observed or ())})
    for name, draws in kept.items():
        _check_carries_over(name, draws.shape[2:], sites[name])
        if redraw is None and _is_by_row(draws.shape[2:], sites[name], targets, observed):
            raise ValueError(
                f"The latent site {name!r} has an entry for each row. For new rows, pass "
                f"redraw=[{name!r}] to predict. If the first rows are the fitted ones, as in a "
                "forecast, pass redraw=[]."
            )
    grown = (n for n, draws in fitted.items() if n in fresh or draws.shape[2:] != sites[n].shape)
    new.check_priors(posterior, grown)
    values = library.predictions(*call, kept, list(var_names or targets), Stream(request.key, 3))
    plates = {name: site.dims for name, site in sites.items()}
    labels = Labels(request.coords or {}, request.dims or {}, plates)
    found = along(posterior, labels.dataset(values, DRAWS))
    labels.warn_of_unused()
    return found.assign_attrs(posterior.attrs)


def _check_listed(argument: str, names: Sequence[str] | None, known: set[str]) -> None:
    if isinstance(names, str) or not set(names or ()) <= known:
        raise ValueError(f"{argument} must be a list of some of {sorted(known)}, not {names!r}.")


def _check_not_summed_out(drawn: Mapping[str, Outline], exempt: set[str]) -> None:
    """A new row's own discrete site follows its prior. One that rows share does not."""
    largest = max((math.prod(site.shape) for site in drawn.values()), default=0)
    for name, site in drawn.items():
        shared = site.kind == "discrete" and math.prod(site.shape) < largest
        if shared and not {name, storable(name)} & exempt:
            raise ValueError(
                f"The discrete site {name!r} was summed out, so the fit has no draws of it. Draw "
                f"it with the host's infer_discrete, or from its prior by redraw=[{name!r}]."
            )


def _check_carries_over(name: str, fitted: tuple[int, ...], site: Outline) -> None:
    free = len(site.shape) - site.joint
    if (
        len(fitted) != len(site.shape)
        or fitted[free:] != site.shape[free:]
        or any(old > new for old, new in zip(fitted, site.shape, strict=True))
    ):
        raise ValueError(
            f"The latent site {name!r} was fitted with shape {fitted}, and now has {site.shape}. "
            "It can only gain independent entries, after the fitted ones. Keep the fitted groups' "
            f"numbers, or draw all of it anew by passing redraw=[{name!r}] to predict."
        )


def _is_by_row(
    fitted: tuple[int, ...], site: Outline, targets: Mapping[str, Outline], observed: Any
) -> bool:
    """Whether it shares a plate with the predicted sites, or has changed in length like them."""
    if any(dim and dim in target.dims for dim in site.dims for target in targets.values()):
        return True
    return any(
        old != new
        and any(new in target.shape for target in targets.values())
        and (observed is None or old in observed.sizes.values())
        for old, new in zip(fitted, site.shape, strict=True)
    )
