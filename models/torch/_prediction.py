"""Prediction with a torch net: each draw's, or the mixture's as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pp_bounded._io.inference_data import InferenceData
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._pipeline import prediction
from pp_bounded.models._pipeline.prediction import BATCH_SIZE
from pp_bounded.models._pipeline.predictor import Mixture, Prediction

from ._model import NetModel
from ._model import as_model as as_model


def predict(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Any],
    x: Any,
    *,
    batch_size: int = BATCH_SIZE,
    progress_bar: bool = True,
) -> InferenceData:
    """What each draw predicts at each input, as ``pp_bounded.models.predict`` gives it.

    ``x`` may also be a data set or a loader, whose shuffling is undone. Frozen layers run once for
    many draws.
    """
    NetModel._require(model)
    return prediction.predict(model, draws, x, batch_size, progress_bar)


def as_predictor(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Any],
    *,
    threshold: Threshold | None = None,
    score: str | None = None,
) -> nn.Module:
    """The mixture as a module, which takes the net's own arguments and runs frozen layers once.

    Its arguments and its result are those of ``pp_bounded.models.as_predictor``.
    """
    NetModel._require(model)
    return Predictor.of(Mixture.given(model, draws, threshold, score))


class Predictor(nn.Module):
    """The draws are buffers, which follow ``.to()``."""

    shares: Tensor

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        self._model, self.threshold, self.score = mixture.model, mixture.threshold, mixture.score
        self.draws, self.frozen = _Buffers(mixture.weights), _Buffers(mixture.frozen)
        self.register_buffer("shares", mixture.shares)
        self.eval()

    @classmethod
    def of(cls, mixture: Mixture) -> "Predictor":
        return cls(mixture)

    @property
    def _mixture(self) -> Mixture:
        arrays = self.draws.at(...), self.frozen.at(...), self.shares
        return Mixture(self._model, *arrays, self.threshold, self.score)

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        mixture = self._mixture
        inputs, sets = mixture.inputs(args, kwargs), range(len(self.shares))
        found = [self._model._summaries(self.draws.at(i), self.frozen.at(i), inputs) for i in sets]
        return mixture.joined(
            {name: torch.stack([one[name] for one in found]) for name in found[0]}
        )

    def __repr__(self) -> str:
        return repr(self._mixture)


class _Buffers(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        # A buffer's name may hold no dot. The prefix keeps it apart from a module's own attributes.
        self._names = {name: "/" + name.replace(".", "/") for name in arrays}
        for name, value in arrays.items():
            self.register_buffer(self._names[name], value)

    def at(self, index: Any) -> Arrays:
        return {name: getattr(self, buffer)[index] for name, buffer in self._names.items()}
