"""Saving a fitted mixture, credal set or estimator, and getting it back. Needs no back end."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import one_of
from pp_bounded._io import netcdf
from pp_bounded._io.atomic import PathLike, check_writable
from pp_bounded._io.inference_data import InferenceData, assemble, groups_of
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._credal.credal_set import CredalSet
from pp_bounded.evaluation._ood import Threshold

Groups = dict[str, xr.Dataset]

SCORES = ("total", "aleatoric", "epistemic")
_DATA_GROUPS = ("observed_data", "constant_data")


def save(
    result: Any,
    path: PathLike,
    *,
    model: Any = None,
    threshold: Threshold | None = None,
    score: str = "total",
    keep_data: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a result to one netCDF file, which appears whole or not at all.

    Args:
        result: Inference data, a ``CredalSet`` of it, or a fitted estimator.
        path: The file, such as ``"run.nc"``.
        model: From ``as_model``. Its likelihood, noise and frozen arrays are stored, so that
            :func:`load_predictor` needs only the bare net.
        threshold: From ``evaluation.ood_threshold``, for :func:`load_predictor`.
        score: The part of ``evaluation.entropy``, or for a regression of ``evaluation.variance``,
            on which the threshold was set: ``"total"``, ``"aleatoric"`` or ``"epistemic"``.
        keep_data: Whether to store the training data, ``observed_data`` and ``constant_data``.
            Predictions do not need them; ``evaluation.prior_conflict`` does.
        overwrite: Whether to replace an existing file.

    Example:
        >>> import tempfile
        >>> draws = xr.Dataset({"x": (("chain", "draw"), [[1.0, 2.0]])})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(xr.DataTree.from_dict({"posterior": draws}), f"{folder}/run.nc")
        ...     load(f"{folder}/run.nc")["posterior"]["x"].values.tolist()
        [[1.0, 2.0]]
    """
    check_writable(path, overwrite)
    check_threshold(threshold, score)
    header = _describe_model(model)
    if threshold is not None:
        header |= {"threshold": dataclasses.asdict(threshold), "score": score}

    def stored(groups: Groups) -> Groups:
        kept = {name: group for name, group in groups.items() if name not in _DATA_GROUPS}
        return (groups if keep_data else kept) | _frozen_group(groups, model)

    if hasattr(result, "_to_saved"):
        if header:
            raise ValueError("An estimator has its own model and threshold. Leave those out.")
        groups, description = result._to_saved()
        groups, header = stored(groups), {"kind": "estimator", "estimator": description}
    elif isinstance(result, CredalSet):
        groups, header = {}, header | {"kind": "credal set", "members": list(result)}
        for number, (name, member) in enumerate(result.items()):
            # Numbered, because a name may be any text.
            for inner, group in stored(_taken_apart(member, f"The member {name!r}")).items():
                groups[f"member_{number}/{inner}".rstrip("/")] = group
    else:
        groups, header = stored(_taken_apart(result, "result")), header | {"kind": "inference data"}
    netcdf.write(path, groups, header, overwrite=overwrite)


def load(path: PathLike) -> Any:
    """What :func:`save` was given, in memory. Nothing in the file is executed.

    Raises:
        ValueError: If the file is damaged, or has a newer format.
        MemoryError: If it cannot fit in memory.
    """
    groups, header = contents = read_result(path)
    remedy = "Read it in parts with xarray.open_datatree."
    check_fits(sum(group.nbytes for group in groups.values()), f"Loading {path}", remedy)
    netcdf.loaded(contents)
    if header["kind"] == "estimator":
        from pp_bounded.models._estimators.estimators import _from_saved

        del groups["/"]
        return _from_saved(groups, header["estimator"])
    if header["kind"] == "credal set":
        members = members_of(contents)
        return CredalSet({name: _put_together(member) for name, member in members.items()})
    return _put_together(groups)


def read_result(path: PathLike) -> netcdf.Contents:
    contents = netcdf.read(path)
    if contents.header["kind"] not in ("inference data", "credal set", "estimator"):
        netcdf.close(contents.groups)
        raise ValueError(
            f"{path} is a part of a checkpoint, and no result. Repeat the call that made it, with "
            "the same checkpoint."
        )
    return contents


def members_of(contents: netcdf.Contents) -> dict[str, Groups]:
    """The groups of each member of a saved credal set."""
    names = {f"member_{number}": name for number, name in enumerate(contents.header["members"])}
    members: dict[str, Groups] = {name: {} for name in names.values()}
    for path, group in contents.groups.items():
        first, _, inner = path.partition("/")
        if first:
            members[names[first]][inner or "/"] = group
    return members


def _taken_apart(idata: Any, what: str) -> Groups:
    """Groups by path, parents first. The root, "/", has the attributes of the whole."""
    if isinstance(idata, xr.DataTree) and idata.children:
        nodes = {node.relative_to(idata): node.to_dataset() for node in idata.subtree}
        return {"/": nodes.pop("."), **nodes}
    if isinstance(idata, xr.DataTree) or not callable(getattr(idata, "groups", None)):
        raise TypeError(
            f"{what} must be inference data with at least one group, not {type(idata).__name__}. "
            "Convert an MCMC run with to_inference_data, and arrays with arviz.from_dict."
        )
    return {"/": xr.Dataset(attrs=idata.attrs), **groups_of(idata)}


def _put_together(groups: Groups) -> InferenceData:
    if groups["/"].variables or any("/" in path[1:] for path in groups):
        # Only a tree can hold these, whichever ArviZ is installed.
        return xr.DataTree.from_dict(groups)
    idata = assemble({path: group for path, group in groups.items() if path != "/"})
    idata.attrs = groups["/"].attrs
    return idata


def check_threshold(threshold: Any, score: str) -> None:
    one_of("score", score, SCORES)
    if threshold is None and score != "total":
        raise ValueError("score says what a threshold applies to. Give threshold too.")
    if not isinstance(threshold, Threshold | None):
        raise TypeError(
            f"threshold must come from evaluation.ood_threshold, not be {type(threshold).__name__}."
        )


def _describe_model(model: Any) -> dict[str, Any]:
    if model is None:
        return {}
    if not all(hasattr(model, name) for name in ("likelihood", "sigma", "weights", "frozen")):
        raise TypeError(f"model must come from as_model(net); got {type(model).__name__}.")
    return {"model": likelihood_of(model) | {"sites": list(model.weights)}}


def likelihood_of(model: Any) -> dict[str, Any]:
    """A likelihood's name, and its noise if that is fixed. A function's code is not stored."""
    return {
        "likelihood": model.likelihood if isinstance(model.likelihood, str) else "custom",
        "sigma": float(model.sigma) if isinstance(model.sigma, int | float) else None,
    }


def _frozen_group(groups: Mapping[str, xr.Dataset], model: Any) -> Groups:
    """Check that the draws are the model's, and add its frozen arrays if they come without."""
    if model is None:
        return {}
    posterior = groups.get("posterior", xr.Dataset())
    for name, value in model.weights.items():
        if name not in posterior or posterior[name].shape[2:] != tuple(value.shape):
            raise ValueError(
                f"The posterior has no draws of the model's {name!r}, of shape "
                f"{tuple(value.shape)}. Give the model that was sampled, and keep the weights."
            )
    if "frozen" in groups or not model.frozen:
        return {}
    # Without a chain axis: all the chains share them.
    frozen = {}
    for name, value in model.frozen.items():
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        frozen[name] = ([f"{name}_dim_{axis}" for axis in range(array.ndim)], array)
    return {"frozen": xr.Dataset(frozen)}
