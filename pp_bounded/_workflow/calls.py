"""The public calls. Each reads from the model which host it is written for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import random_source, refuse_foreign, whole
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import Groups, InferenceData, assemble, groups_of
from pp_bounded._progress import late_bars
from pp_bounded.evaluation import CredalSet

from .bound import Bound, Model
from .predictions import predictions


def sample_prior(
    model: Model,
    *model_args: Any,
    seed: int | None = None,
    key: Any = None,
    num_samples: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **labels: Any,
) -> InferenceData:
    """Draws of the prior and of data sets from it, with no fit. ``prior_conflict`` can check them.

    Args:
        model: A NumPyro or Pyro model.
        *model_args: Its positional arguments, with the observations.
        seed: The seed.
        key: A JAX key in its place, for NumPyro.
        num_samples: How many draws.
        model_kwargs: The model's keyword arguments.
        progress_bar: Whether to show progress.
        **labels: ``coords``, ``dims`` and ``constant_data``, as for :func:`to_inference_data`.
            The last defaults to the array arguments that are not observations.
    """
    _only(labels, "coords", "dims", "constant_data")
    bound = Bound.of(model, model_args, model_kwargs)
    wanted = labels | {"prior_predictive": whole("num_samples", num_samples)}
    request = bound.request(wanted, random_source(bound.library, key, seed))
    return assemble(bound.groups({"posterior": xr.Dataset()}, request, progress_bar))


def add_groups(
    model: Model,
    idata: Any,
    *model_args: Any,
    seed: int | None = None,
    key: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **groups: Any,
) -> Any:
    """A copy of a fit, or of a credal set, with further groups. It may have been loaded.

    Args:
        model: The model that was fitted.
        idata: Inference data from any sampler, or a credal set.
        *model_args: The model's positional arguments, as in the fit.
        seed: The seed of the predictives.
        key: A JAX key in its place, for NumPyro.
        model_kwargs: The model's keyword arguments.
        progress_bar: Whether to show progress.
        **groups: The keywords of :func:`to_inference_data`, such as ``log_likelihood=True`` or
            ``posterior_predictive=True``. The data's groups are always added.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1), obs=y)
        >>> fit = assemble({"posterior": xr.Dataset({"x": (("chain", "draw"), [[4.0]])})})
        >>> scored = add_groups(model, fit, 4.0, log_likelihood=True)
        >>> round(scored["log_likelihood"]["y"].item(), 3)
        -0.919
    """
    bound = Bound.of(model, model_args, model_kwargs)
    source = None if key is None and seed is None else random_source(bound.library, key, seed)
    request = bound.request(groups, source)

    def add(fit: Groups) -> Groups:
        added = bound.groups(fit, request, progress_bar)
        for name, then in fit.get("observed_data", xr.Dataset()).items():
            now = np.ravel(added.get("observed_data", xr.Dataset()).get(name, ()))
            if now.size != then.size or not np.allclose(
                now, np.ravel(then), 1e-5, 0, equal_nan=True
            ):
                raise ValueError(
                    f"These arguments give other observations of {name!r} than the fit had. Pass "
                    "the fit's own, or use predict for new rows."
                )
        if "constant_data" in fit and groups.get("constant_data") is None:
            added.pop("constant_data", None)
        return added

    return _for_each(idata, add)


def predict(
    model: Model,
    idata: Any,
    *model_args: Any,
    seed: int | None = None,
    key: Any = None,
    redraw: Sequence[str] | None = None,
    var_names: Sequence[str] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **labels: Any,
) -> Any:
    """A copy of a fit, or of a credal set, with ``predictions`` at new arguments of the model.

    A latent site that has grown keeps the fitted values in its first entries. The others are new
    groups, and are drawn from the fitted hierarchy.

    Args:
        model: The model that was fitted.
        idata: Inference data from any sampler, or a credal set.
        *model_args: The model's positional arguments at the new rows. No observations are needed.
        seed: The seed.
        key: A JAX key in its place, for NumPyro.
        redraw: Latent sites, or their plates, all of whose entries are new. It must be given, if
            only as ``[]``, for a model in which a latent site has an entry for each row.
        var_names: The sites to keep, such as deterministic ones. By default the observed ones.
        model_kwargs: The model's keyword arguments.
        progress_bar: Whether to show progress.
        **labels: ``coords`` and ``dims`` of the predictions.
    """
    _only(labels, "coords", "dims")
    bound = Bound.of(model, model_args, model_kwargs)
    request = Request.of(labels, random_source(bound.library, key, seed))
    with late_bars(shown=progress_bar):
        return _for_each(
            idata, lambda fit: {"predictions": predictions(bound, fit, request, redraw, var_names)}
        )


def _only(keywords: Mapping[str, Any], *known: str) -> None:
    refuse_foreign(keywords)
    if unknown := sorted(set(keywords) - set(known)):
        raise TypeError(f"Unknown keywords {unknown}. Give the model's in model_kwargs.")


def _for_each(idata: Any, add: Callable[[Groups], Groups]) -> Any:
    if isinstance(idata, CredalSet):
        return CredalSet({name: _for_each(member, add) for name, member in idata.items()})
    groups = groups_of(idata) if hasattr(idata, "groups") else {}
    if "posterior" not in groups:
        raise TypeError(
            "After the model must come inference data with a 'posterior', or a credal set, not "
            f"{type(idata).__name__}."
        )
    return assemble(groups | add(groups))
