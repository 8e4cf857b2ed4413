"""A mixture of nets as one ``torch.nn.Module``."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor, nn

from pp_bounded._io.inference_data import InferenceData
from pp_bounded._io.labels import DRAWS
from pp_bounded._memory import check_fits
from pp_bounded.evaluation._draws import draw_weights
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.mode import NOISE_SITE, Arrays, Mode, check_arrays
from pp_bounded.models._net.priors import GaussianPrior
from pp_bounded.models._pipeline.predictor import Prediction, SavedNet, mixture_prediction
from pp_bounded.models._pipeline.storage import check_threshold

from ._data import inputs_of
from ._model import NetModel, as_model, check_finite
from ._network import Inputs
from ._prediction import Family, checked_groups, families, families_of
from ._replay import summaries


class Predictor(nn.Module):
    """Call it with the net's own arguments. The draws are buffers, which follow ``.to()``."""

    shares: Tensor

    def __init__(
        self,
        model: NetModel,
        weights: Mapping[str, np.ndarray],
        groups: Sequence[Family],
        shares: np.ndarray,
        threshold: Threshold | None = None,
        score: str = "total",
    ) -> None:
        super().__init__()
        self._model, self._members = model, [family.members for family in groups]
        self.threshold, self.score = threshold, score
        self.draws = self._holder(model.weights, weights)
        self.frozen = nn.ModuleList(self._holder(model.frozen, group.frozen) for group in groups)
        self.register_buffer("shares", model._like.new_tensor(shares))
        self.eval()

    def _holder(self, names: Arrays, arrays: Mapping[str, Any]) -> nn.Module:
        holder, tensors = nn.Module(), self._model._tensors(arrays)
        check_finite(tensors, self._model._network, "A draw")
        for name in names:
            # A buffer's name may hold no dot. The copy leaves the caller's arrays to the caller.
            holder.register_buffer(_buffer(name), tensors[name].clone())
        return holder

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        model, inputs = self._model, Inputs(args, kwargs)
        if len(args) == 1 and not kwargs:
            inputs = inputs_of(args[0], model._network.signature)[0]
        elif not (inputs.tensors and all(isinstance(x, Tensor) for x in inputs.tensors)):
            raise TypeError("A predictor takes the net's inputs as tensors, with a row for each.")
        draws = _read(self.draws, model.weights)

        def weights_at(index: tuple[int, int]) -> Arrays:
            return {name: values[index] for name, values in draws.items()}

        found: dict[tuple[int, int], Any] = {}
        for holder, members in zip(self.frozen, self._members, strict=True):
            readers, frozen = [partial(weights_at, i) for i in members], _read(holder, model.frozen)
            found |= dict(zip(members, summaries(model, readers, frozen, inputs), strict=True))
        outputs = {
            name: torch.stack([found[i][name] for i in sorted(found)]).unflatten(
                0, self.shares.shape
            )
            for name in found[0, 0]
        }
        return mixture_prediction(xp, outputs, self.shares, self.threshold, self.score)

    def __repr__(self) -> str:
        return f"Predictor({self.shares.numel():,} draws, threshold={self.threshold})"


def _buffer(name: str) -> str:
    # The prefix keeps it apart from a module's own attributes.
    return "/" + name.replace(".", "/")


def _read(holder: nn.Module, names: Arrays) -> Arrays:
    return {name: getattr(holder, _buffer(name)) for name in names}


def as_predictor(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Any],
    *,
    threshold: Threshold | None = None,
    score: str = "total",
) -> nn.Module:
    """The mixture as a module, which runs frozen layers once for all the draws.

    It takes the net's own arguments, and returns a named tuple of tensors: the ``mean`` class
    probabilities or regression; the ``total`` entropy or variance with its ``aleatoric`` and
    ``epistemic`` parts; and which inputs are ``flagged``, or None without a threshold.

    Args:
        model: From :func:`as_model`.
        draws: As for :func:`predict`.
        threshold: From ``evaluation.ood_threshold``.
        score: The part on which it was set: ``"total"``, ``"aleatoric"`` or ``"epistemic"``.
    """
    check_threshold(threshold, score)
    groups = checked_groups(model, draws)
    posterior = groups["posterior"][list(model.weights)]
    remedy = "Give fewer draws, as in idata.isel(draw=slice(None, None, 10))."
    check_fits(posterior.nbytes, "A copy of the draws", remedy)
    weights = {name: posterior[name].transpose(*DRAWS, ...).values for name in model.weights}
    shares = draw_weights(posterior)
    return Predictor(model, weights, families_of(model, groups), shares, threshold, score)


def predictor_of(net: Any, saved: SavedNet) -> nn.Module:
    """For ``load_predictor``. Which tensors were sampled is the file's to say."""
    saved.check_likelihood(net if isinstance(net, NetModel) else None)
    model = net
    if not isinstance(net, NetModel):
        model = as_model(net, likelihood=str(saved.likelihood), sigma=saved.sigma)
    weights, shape = saved.weights, (saved.shares.shape[0], saved.shares.shape[1])
    # Only a file without a model may have sites that are not the net's, or lack the frozen ones.
    if saved.likelihood is None:
        weights = {name: value for name, value in weights.items() if name in model._values}
    if saved.frozen or saved.likelihood is not None:
        groups = families(lambda chain, _: {n: v[chain] for n, v in saved.frozen.items()}, shape)
    else:
        groups = [Family(model.frozen, [(chain, draw) for chain, draw in np.ndindex(shape)])]
    one = {name: value[0, 0] for name, value in weights.items()} | groups[0].frozen
    check_arrays(one, model._values, f"The net in {saved.path}")
    layers = [name for name in weights if name != NOISE_SITE or not model._learns_noise]
    model = model.replace(layers=layers, prior=GaussianPrior())
    return Predictor(model, weights, groups, saved.shares, saved.threshold, saved.score)
