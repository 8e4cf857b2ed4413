"""What a file says of the net that was sampled, and the check that a given net is that one."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import PathLike
from pp_bounded._io.inference_data import Groups
from pp_bounded.evaluation._conformal import Conformal
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import NOISE_SITE, check_arrays
from pp_bounded.models._net.model import STANDARD_NORMAL, BaseModel
from pp_bounded.models._net.outputs import Observed, probe_inputs

from .draws import DIGEST, NetDraws, shapes_of
from .predictor import Predictor, Rules

_PROBED_VALUES = 64


def describe(model: BaseModel[Any], nets: Sequence[Groups], threshold: Threshold | None) -> Any:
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


def idle_layers(model: BaseModel[Any]) -> list[str]:
    """The frozen weights that made-up inputs do not reach.

    A net need not agree with the sampled one in these: PEFT keeps the head that it has replaced,
    which is drawn afresh at each loading. Yet real inputs may reach them, so they are stored.
    """
    layers = [name for name in model.frozen if name in model._network.sites]
    if layers and model._observed.inputs is not None:
        # The net may refuse those inputs, as ``describe`` goes on to say.
        with suppress(Exception):
            inputs = probe_inputs(model._observed.inputs).map(model._library.array)
            return model.replace(layers=layers, prior=STANDARD_NORMAL)._unused_sites(Data(inputs))
    return []


@dataclass(frozen=True)
class SavedNet:
    """The groups of the ``number``-th net in a file, and the file's header."""

    path: PathLike
    groups: Groups
    number: int
    header: dict[str, Any]

    def predictor(self, as_model: Callable[..., Any], nets: Sequence[Any]) -> Any:
        """``nets`` holds a model, or the arguments from which ``as_model`` makes one."""
        if "posterior" not in self.groups:
            raise ValueError(f"{self.path} has no posterior group. Keep the weights when sampling.")
        draws = NetDraws.checked(self._model(as_model, nets), self.groups)
        if probe := self.header.get("model", {}).get("probe"):
            self._check_probe(_probed(draws, probe["inputs"]), probe["outputs"][self.number])
        threshold, score, rule = map(self.header.get, ("threshold", "score", "conformal"))
        if threshold:
            threshold = Threshold(**{"score": score, **threshold})
        if rule:
            by_class = {"limit": tuple(rule["limit"])} if np.ndim(rule["limit"]) else {}
            rule = Conformal(**rule | by_class)
        return Predictor.of(draws, Rules(threshold, score, rule))

    def _model(self, as_model: Callable[..., Any], nets: Sequence[Any]) -> BaseModel[Any]:
        """The given net as it was sampled. Which of its arrays those were is the file's to say."""
        saved, model = self.header.get("model", {}), nets[0]
        wanted = {name: saved.get(name) for name in ("likelihood", "sigma")}
        posterior = shapes_of(self.groups["posterior"])
        if not isinstance(model, BaseModel):
            if wanted["likelihood"] in (None, "custom"):
                cause = "a likelihood of your own" if saved else "no model=, so no likelihood"
                raise ValueError(
                    f"{self.path} was saved with {cause}. Give as_model(net, likelihood=…) as the "
                    "net."
                )
            model = as_model(*nets, **wanted)
            if model._learns_noise:
                # Of a learned noise's prior, only the shape matters here.
                noise = model._cast(np.ones(posterior[NOISE_SITE].shape), model._values[NOISE_SITE])
                model = dataclasses.replace(model, _values=model._values | {NOISE_SITE: noise})
        elif saved and _likelihood_of(model) != wanted:
            raise ValueError(
                f"{self.path} was saved with {wanted}, but the model has {_likelihood_of(model)}. "
                "Give the model that was sampled."
            )
        # Only a file without a model may have sites that are not the net's, or lack frozen arrays.
        sites = saved.get("sites") or [name for name in posterior if name in model._values]
        frozen = shapes_of(self.groups.get("frozen", xr.Dataset()))
        if DIGEST in self.groups["posterior"].attrs:
            frozen = {name: value for name, value in model._values.items() if name not in sites}
        found = {name: posterior[name] for name in sites} | (
            frozen or ({} if saved else model.frozen)
        )
        check_arrays(found, model._values, f"The net in {self.path}", model._network.optional)

        layers = [name for name in sites if name in model._network.sites]
        changes: dict[str, Any] = {"_observed": Observed()}
        if reading := self.header.get("reading"):
            changes = {"_observed": Observed(**reading), "class_axis": None}
            if not frozen:
                kept = {n: v for n, v in model._values.items() if n not in model._network.optional}
                changes["_values"] = kept
        elif saved.get("class_axis"):
            changes["class_axis"] = saved["class_axis"]
        return dataclasses.replace(model, layers=layers, prior=STANDARD_NORMAL, **changes)

    def _check_probe(self, outputs: dict[str, np.ndarray], saved: dict[str, Any]) -> None:
        for name, values in saved.items():
            then, now = np.array(values), _compared(name, outputs[name])
            finite = then[np.isfinite(then)]
            # Room for another machine's rounding, a GPU's reduced precision included.
            room = 0.01 * np.ptp(finite) + 1e-3 * abs(finite).max() if finite.size else 0
            if now.shape != then.shape or not np.allclose(now, then, 0, room, equal_nan=True):
                raise ValueError(
                    f"With the weights in {self.path}, this net does not predict what the saved "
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
