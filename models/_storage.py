"""Saving a fitted mixture, credal set or estimator, and getting it back.

Only a call that is given a net uses its back end.
"""

import dataclasses
import sys
import warnings
from collections.abc import Collection
from typing import Any

import xarray as xr

from pp_bounded._arguments import PathLike, check_writable
from pp_bounded._io import netcdf
from pp_bounded._io.inference_data import Groups, InferenceData, assemble, groups_of
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._conformal import Conformal
from pp_bounded.evaluation._credal.credal_set import CredalSet
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.model import BaseModel, check_model

from ._serving.draws import DIGEST, NetDraws, without_frozen
from ._serving.predictor import Rules, back_end
from ._serving.saved_net import SavedNet, describe, idle_layers

# These are the user's rows, or give them away: the targets follow from their likelihoods.
_DATA_GROUPS = {"observed_data", "constant_data", "predictions_constant_data", "log_likelihood"}
_DATA_GROUPS |= {"posterior_predictive", "prior_predictive"}
# A net's scores on its training and held-out rows, beside facts about all of them.
_SCORED_GROUPS = ("training_fit", "held_out")


def save(
    result: Any,
    path: PathLike,
    *,
    model: Any = None,
    threshold: Threshold | None = None,
    score: str | None = None,
    conformal: Conformal | None = None,
    keep_data: bool | None = None,
    keep_frozen: bool = True,
    overwrite: bool = False,
) -> None:
    """Write a result to one netCDF file, which appears whole or not at all.

    Args:
        result: Inference data, a ``CredalSet`` of it, or a fitted estimator.
        path: The file, such as ``"run.nc"``.
        model: From ``as_model``. Its likelihood, noise and frozen arrays are stored, so that
            :func:`load_predictor` needs only the bare net, and notices a different one.
        threshold: From ``evaluation.ood_threshold``, for :func:`load_predictor`.
        score: For a threshold that was set on plain numbers, what they were: ``"novelty"``, or the
            ``"total"``, ``"aleatoric"`` or ``"epistemic"`` part of the entropy or variance.
        conformal: From ``evaluation.conformal``, for :func:`load_predictor`.
        keep_data: Whether to store the training data, and all that has a value for each of its
            rows. Predictions need none of it; ``evaluation.prior_conflict`` and ``arviz.loo`` do.
            By default it is left out, and a warning names what was.
        keep_frozen: If False, the frozen arrays that the ``model`` can supply are left out, and
            their digest is stored. The net that is given later must have the same, or is refused.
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
    if model is not None:
        check_model(model)
    rules, left_out = Rules.of(threshold, score, conformal), list[str]()
    header: dict[str, Any] = {}
    nets, is_estimator = list[Groups](), hasattr(result, "_to_saved")
    if threshold is not None:
        header |= {"threshold": dataclasses.asdict(threshold), "score": rules.score}
    if conformal is not None:
        header["conformal"] = dataclasses.asdict(conformal)
    if model is None and not keep_frozen:
        raise ValueError("keep_frozen=False needs the model whose frozen arrays are left out.")

    def stored(groups: Groups) -> Groups:
        rules.check(groups)
        of_net = "preset" in groups.get("region", xr.Dataset()).attrs or is_estimator
        weights = groups.get("posterior", ()) if of_net else model.weights if model else ()
        kept = groups if keep_data else _without_data(groups, weights, left_out)
        kept = kept | _frozen_group(groups, model)
        if model is not None and not keep_frozen:
            kept = without_frozen(model, kept, idle_layers(model))
        nets.append(kept)
        return kept

    if is_estimator:
        if header or model is not None:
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
    if model is not None:
        header["model"] = describe(model, nets, threshold)
    netcdf.write(path, groups, header, overwrite=overwrite)
    if left_out and keep_data is None:
        warnings.warn(
            f"{path} is saved without {', '.join(dict.fromkeys(left_out))}, which would give your "
            "data away. Pass keep_data=True to keep them, or keep_data=False to agree.",
            stacklevel=2,
        )


def _without_data(groups: Groups, weights: Collection[Any], left_out: list[str]) -> Groups:
    """Without anything that has a value for each row of the data. ``left_out`` gets its names.

    Outside a plate only an axis's length can tell. A net's ``weights`` have it by chance alone.
    """
    observed = groups.get("observed_data", xr.Dataset()).data_vars.values()
    rows = {max(y.sizes, key=y.sizes.__getitem__): max(y.shape) for y in observed if y.size > 1}
    kept = {}
    for path, group in groups.items():
        if path in _DATA_GROUPS:
            left_out.append(path)
            continue
        by_row = []
        for name, array in group.data_vars.items():
            as_long = not set(array.shape[2:]).isdisjoint(rows.values())
            if array.attrs.get("deterministic"):
                by_row += [name] * as_long
            elif path in _SCORED_GROUPS and "input" in array.dims:
                by_row.append(name)
            elif path == "posterior" and as_long and name not in weights:
                raise ValueError(
                    f"The site {name!r} has a value for each row of the data, which it may give "
                    "away. Pass keep_data=True to save both, or drop that site from the result."
                )
        left_out += [f"{path}[{name!r}]" for name in by_row]
        kept[path] = group.drop_vars(by_row)
        if path in _SCORED_GROUPS and "y" in by_row:
            kept[path]["mean_log_likelihood"] = group["y"].mean("input")
    return kept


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


def load_predictor(
    path: PathLike, net: Any, params: Any = None, *, member: str | None = None
) -> Any:
    """What ``as_predictor`` gives, from a file: a function from inputs to the mixture's prediction.

    Args:
        path: A file from :func:`save`.
        net: The architecture that was sampled, with any weights, as for ``as_model``. If the file
            was saved without ``model``, or has a likelihood of your own, the model itself.
        params: For a net that is a function, as for ``as_model``.
        member: Which member, if the file holds a credal set.

    Raises:
        ValueError: If the net has other arrays than the saved one, or computes something else.
    """
    contents, torch = read_result(path), sys.modules.get("torch")
    if isinstance(net, BaseModel):
        is_torch = net._library.name == "Pyro"
    else:
        is_torch = torch is not None and isinstance(net, torch.nn.Module)
    try:
        if params is not None and (is_torch or isinstance(net, BaseModel)):
            raise TypeError("A model or a torch module holds its own weights: leave params out.")
        saved = SavedNet(path, *_chosen(path, contents, member), contents.header)
        nets = [net] if params is None else [net, params]
        return saved.predictor(back_end(is_torch).as_model, nets)
    finally:
        netcdf.close(contents.groups)


def _chosen(path: PathLike, contents: netcdf.Contents, member: str | None) -> tuple[Groups, int]:
    """A net's groups, and its number in the file."""
    if contents.header["kind"] == "estimator":
        raise ValueError(f"{path} holds an estimator, which has its own net. Use load.")
    if contents.header["kind"] != "credal set":
        if member is not None:
            raise ValueError(f"{path} holds no credal set. Leave member out.")
        return contents.groups, 0
    members = members_of(contents)
    if member not in members:
        raise ValueError(f"{path} holds a credal set. Give one of {list(members)} as member.")
    return members[member], list(members).index(member)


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


def _frozen_group(groups: Groups, model: Any) -> Groups:
    """Check that the draws are the model's, and add its frozen arrays where they come without."""
    if model is None:
        return {}
    if DIGEST in NetDraws.checked(model, groups).posterior.attrs:
        return {}
    frozen = groups.get("frozen", xr.Dataset())
    # Without a chain axis: all the chains share them.
    shared = {
        name: ([f"{name}_dim_{axis}" for axis in range(value.ndim)], model._library.numpy(value))
        for name, value in model.frozen.items()
        if name not in frozen and ("frozen" not in groups or name in model._network.optional)
    }
    return {"frozen": frozen.assign(shared)} if shared else {}
