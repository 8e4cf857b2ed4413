"""Saving a fitted mixture, credal set or estimator, and getting it back.

Only a call that is given a net uses its back end.
"""

import dataclasses
import sys
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import PathLike, check_writable
from pp_bounded._io import netcdf
from pp_bounded._io.inference_data import Groups, InferenceData, assemble, groups_of
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._conformal import Conformal
from pp_bounded.evaluation._credal.credal_set import CredalSet
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import NOISE_SITE, check_arrays
from pp_bounded.models._net.model import STANDARD_NORMAL, BaseModel, check_model
from pp_bounded.models._net.outputs import Observed, probe_inputs

from ._serving.draws import DIGEST, NetDraws, shapes_of, without_frozen
from ._serving.predictor import Predictor, Rules, back_end

# These are the user's rows, or give them away: the targets follow from their likelihoods.
_DATA_GROUPS = {"observed_data", "constant_data", "predictions_constant_data", "log_likelihood"}
_DATA_GROUPS |= {"posterior_predictive", "prior_predictive"}
# A net's scores on its training and held-out rows, beside facts about all of them.
_SCORED_GROUPS = ("training_fit", "held_out")
_PROBED_VALUES = 64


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
            kept = without_frozen(model, kept, _idle_layers(model))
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
        header["model"] = _described(model, nets, threshold)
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


def _described(model: BaseModel[Any], nets: Sequence[Groups], threshold: Threshold | None) -> Any:
    """The header's ``model``. ``nets`` are the groups of the run, or of each member of a set."""
    all_draws = [NetDraws.checked(model, groups) for groups in nets]
    description = _likelihood_of(model) | {"sites": list(model.weights)}
    description["class_axis"] = model.class_axis or model._observed.class_axis
    unchecked = "The file is saved, but load_predictor cannot notice a net that computes otherwise"
    if (inputs := model._observed.inputs) is None:
        text = f"{unchecked}: this model has seen no inputs. Let it predict once before saving."
        warnings.warn(text, stacklevel=3)
        return description
    try:
        outputs = [_probed(draws, inputs) for draws in all_draws]
    # A net may assert anything of its inputs, and that must not cost the user the run.
    except Exception as error:
        warnings.warn(f"{unchecked}: the net refuses made-up inputs ({error}).", stacklevel=3)
        return description
    # A sequence's length may differ from batch to batch, so the predictor checks the others.
    if threshold is not None and threshold.num_outputs == 1:
        first = outputs[0]
        threshold._check_outputs(
            (first["probs"][..., 0] if "probs" in first else first["mu"])[0].size
        )
    probes = [{name: _compared(name, values) for name, values in o.items()} for o in outputs]
    return description | {"probe": {"inputs": inputs, "outputs": probes}}


def _idle_layers(model: BaseModel[Any]) -> list[str]:
    """The frozen weights that made-up inputs do not reach.

    A net need not agree with the sampled one in these: PEFT keeps the head that it has replaced,
    which is drawn afresh at each loading. Yet real inputs may reach them, so they are stored.
    """
    layers = [name for name in model.frozen if name in model._network.sites]
    if layers and model._observed.inputs is not None:
        # The net may refuse those inputs, as ``_described`` goes on to say.
        with suppress(Exception):
            inputs = probe_inputs(model._observed.inputs).map(model._library.array)
            return model.replace(layers=layers, prior=STANDARD_NORMAL)._unused_sites(Data(inputs))
    return []


def load(path: PathLike) -> Any:
    """What :func:`save` was given, in memory. Nothing in the file is executed.

    Raises:
        ValueError: If the file is damaged, or has a newer format.
        MemoryError: If it cannot fit in memory.
    """
    groups, header = contents = _read_result(path)
    remedy = "Read it in parts with xarray.open_datatree."
    check_fits(sum(group.nbytes for group in groups.values()), f"Loading {path}", remedy)
    netcdf.loaded(contents)
    if header["kind"] == "estimator":
        from pp_bounded.models._estimators.estimators import _from_saved

        del groups["/"]
        return _from_saved(groups, header["estimator"])
    if header["kind"] == "credal set":
        members = _members_of(contents)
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
    contents, torch = _read_result(path), sys.modules.get("torch")
    if isinstance(net, BaseModel):
        is_torch = net._library.name == "Pyro"
    else:
        is_torch = torch is not None and isinstance(net, torch.nn.Module)
    try:
        if params is not None and (is_torch or isinstance(net, BaseModel)):
            raise TypeError("A model or a torch module holds its own weights: leave params out.")
        (groups, number), header = _chosen(path, contents, member), contents.header
        if "posterior" not in groups:
            raise ValueError(f"{path} has no posterior group. Keep the weights when sampling.")
        build = partial(back_end(is_torch).as_model, net, *([] if params is None else [params]))
        draws = NetDraws.checked(_as_sampled(path, groups, header, net, build), groups)
        if probe := header.get("model", {}).get("probe"):
            _check_probe(path, _probed(draws, probe["inputs"]), probe["outputs"][number])
        threshold, score, rule = map(header.get, ("threshold", "score", "conformal"))
        if threshold:
            threshold = Threshold(**{"score": score, **threshold})
        if rule:
            by_class = {"limit": tuple(rule["limit"])} if np.ndim(rule["limit"]) else {}
            rule = Conformal(**rule | by_class)
        return Predictor.of(draws, Rules(threshold, score, rule))
    finally:
        netcdf.close(contents.groups)


def _as_sampled(
    path: PathLike, groups: Groups, header: dict[str, Any], model: Any, build: Any
) -> BaseModel[Any]:
    """The given model, or the one that ``build`` makes of a net, with the file's arrays sampled."""
    saved = header.get("model", {})
    wanted = {name: saved.get(name) for name in ("likelihood", "sigma")}
    posterior = shapes_of(groups["posterior"])
    if not isinstance(model, BaseModel):
        if wanted["likelihood"] in (None, "custom"):
            cause = "a likelihood of your own" if saved else "no model=, so no likelihood"
            raise ValueError(
                f"{path} was saved with {cause}. Give as_model(net, likelihood=…) as the net."
            )
        model = build(**wanted)
        if model._learns_noise:
            # Of a learned noise's prior, only the shape matters here.
            noise = model._cast(np.ones(posterior[NOISE_SITE].shape), model._values[NOISE_SITE])
            model = dataclasses.replace(model, _values=model._values | {NOISE_SITE: noise})
    elif saved and _likelihood_of(model) != wanted:
        raise ValueError(
            f"{path} was saved with {wanted}, but the model has {_likelihood_of(model)}. "
            "Give the model that was sampled."
        )
    # Only a file without a model may have sites that are not the net's, or lack frozen arrays.
    sites = saved.get("sites") or [name for name in posterior if name in model._values]
    frozen = shapes_of(groups.get("frozen", xr.Dataset()))
    if DIGEST in groups["posterior"].attrs:
        frozen = {name: value for name, value in model._values.items() if name not in sites}
    found = {name: posterior[name] for name in sites} | (frozen or ({} if saved else model.frozen))
    check_arrays(found, model._values, f"The net in {path}", model._network.optional)

    layers = [name for name in sites if name in model._network.sites]
    changes: dict[str, Any] = {"_observed": Observed()}
    if reading := header.get("reading"):
        changes = {"_observed": Observed(**reading), "class_axis": None}
        if not frozen:
            kept = {n: v for n, v in model._values.items() if n not in model._network.optional}
            changes["_values"] = kept
    elif saved.get("class_axis"):
        changes["class_axis"] = saved["class_axis"]
    return dataclasses.replace(model, layers=layers, prior=STANDARD_NORMAL, **changes)


def _check_probe(path: PathLike, outputs: dict[str, np.ndarray], saved: dict[str, Any]) -> None:
    for name, values in saved.items():
        then, now = np.array(values), _compared(name, outputs[name])
        finite = then[np.isfinite(then)]
        # Room for another machine's rounding, a GPU's reduced precision included.
        room = 0.01 * np.ptp(finite) + 1e-3 * abs(finite).max() if finite.size else 0
        if now.shape != then.shape or not np.allclose(now, then, 0, room, equal_nan=True):
            raise ValueError(
                f"With the weights in {path}, this net does not predict what the saved "
                "one did. It has the same arrays but computes something else, perhaps with "
                "another activation or setting. Give the net that was sampled."
            )


def _likelihood_of(model: BaseModel[Any]) -> dict[str, Any]:
    """A likelihood's name, and its noise if that is fixed. A function's code is not stored."""
    return {
        "likelihood": model.likelihood if isinstance(model.likelihood, str) else "custom",
        "sigma": None if model._learns_noise else model.sigma,
    }


def _probed(draws: NetDraws, outline: Any) -> dict[str, np.ndarray]:
    """What the first draw predicts at made-up inputs."""
    model, inputs = draws.model, probe_inputs(outline).map(draws.model._library.array)
    mode = map(model._like_own, draws.mode_at((0, 0)))
    return model._library.on_host(model._jit(BaseModel._summary)(*mode, inputs))


def _compared(name: str, values: np.ndarray) -> np.ndarray:
    """A few of them; for probabilities the logarithms, which differ even where a net is sure."""
    values = values.ravel().astype(float)
    values = values[np.linspace(0, len(values) - 1, min(len(values), _PROBED_VALUES), dtype=int)]
    return np.log(np.maximum(values, 1e-30)) if name == "probs" else values


def _chosen(path: PathLike, contents: netcdf.Contents, member: str | None) -> tuple[Groups, int]:
    """A net's groups, and its number in the file."""
    if contents.header["kind"] == "estimator":
        raise ValueError(f"{path} holds an estimator, which has its own net. Use load.")
    if contents.header["kind"] != "credal set":
        if member is not None:
            raise ValueError(f"{path} holds no credal set. Leave member out.")
        return contents.groups, 0
    members = _members_of(contents)
    if member not in members:
        raise ValueError(f"{path} holds a credal set. Give one of {list(members)} as member.")
    return members[member], list(members).index(member)


def _read_result(path: PathLike) -> netcdf.Contents:
    contents = netcdf.read(path)
    if contents.header["kind"] not in ("inference data", "credal set", "estimator"):
        netcdf.close(contents.groups)
        raise ValueError(
            f"{path} is a part of a checkpoint, and no result. Repeat the call that made it, with "
            "the same checkpoint."
        )
    return contents


def _members_of(contents: netcdf.Contents) -> dict[str, Groups]:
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
