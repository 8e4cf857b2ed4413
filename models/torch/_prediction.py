"""Prediction with a torch net: each draw's, or the mixture's as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pp_bounded._io.inference_data import InferenceData
from pp_bounded.evaluation._conformal import Conformal
from pp_bounded.evaluation._ood import Threshold
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._serving import novelty, prediction
from pp_bounded.models._serving.detector import Detector, Watcher
from pp_bounded.models._serving.prediction import BATCH_SIZE
from pp_bounded.models._serving.predictor import Interval, Mixture, Prediction

from . import _layer_inputs  # noqa: F401  (It registers how to find a module's layers.)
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


def fit_novelty(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Any],
    x: Any,
    *,
    held_out: Any = None,
    batch_size: int = BATCH_SIZE,
    progress_bar: bool = True,
) -> InferenceData:
    """Learn what each layer ordinarily meets, as ``pp_bounded.models.fit_novelty`` does.

    ``x`` and ``held_out`` may also be data sets or loaders, whose targets are not used.
    """
    NetModel._require(model)
    return novelty.fit_novelty(model, draws, x, held_out, batch_size, progress_bar)


def as_predictor(
    model: NetModel,
    draws: InferenceData | Mode | Sequence[Any],
    *,
    threshold: Threshold | None = None,
    score: str | None = None,
    conformal: Conformal | None = None,
) -> nn.Module:
    """The mixture as a module, which takes the net's own arguments and runs frozen layers once.

    Its arguments and its result are those of ``pp_bounded.models.as_predictor``.
    """
    NetModel._require(model)
    return Predictor.of(Mixture.given(model, draws, threshold, score, conformal))


class Predictor(nn.Module):
    """The draws are buffers, which follow ``.to()``."""

    shares: Tensor

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        self._model, self.threshold, self.score = mixture.model, mixture.threshold, mixture.score
        self.conformal = mixture.conformal
        self.draws, self.frozen = _Buffers(mixture.weights), _Buffers(mixture.frozen)
        self.register_buffer("shares", mixture.shares)
        if (detector := mixture.detector) is not None:
            self.detector = _DetectorBuffers(detector)
        self.eval()

    @classmethod
    def of(cls, mixture: Mixture) -> "Predictor":
        return cls(mixture)

    @property
    def _mixture(self) -> Mixture:
        arrays = self.draws.at(...), self.frozen.at(...), self.shares
        detector = self.detector.present() if hasattr(self, "detector") else None
        return Mixture(self._model, *arrays, detector, self.threshold, self.score, self.conformal)

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        inputs = (mixture := self._mixture).inputs(args, kwargs)
        return mixture.predict(inputs, self._outputs(inputs))

    def label_sets(self, *args: Any, **kwargs: Any) -> Any:
        """Whether each class is in each input's conformal set."""
        return self._mixture.label_sets(self(*args, **kwargs))

    def intervals(self, *args: Any, **kwargs: Any) -> Interval:
        """Each input's conformal interval."""
        return self._mixture.intervals(self(*args, **kwargs))

    def novelty(self, *args: Any, **kwargs: Any) -> Tensor:
        """How strange each input is, as ``evaluation.novelty`` gives it."""
        inputs = (mixture := self._mixture).inputs(args, kwargs)
        return mixture.novelty(inputs, self._outputs(inputs))

    def _outputs(self, inputs: Inputs) -> Arrays:
        sets = range(len(self.shares))
        found = [self._model._summaries(self.draws.at(i), self.frozen.at(i), inputs) for i in sets]
        return {name: torch.stack([one[name] for one in found]) for name in found[0]}

    def __repr__(self) -> str:
        return repr(self._mixture)


class _DetectorBuffers(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.layers, self.tables = detector.layers, _Buffers(detector.tables)
        self.watchers: Any = nn.ModuleList(
            nn.ModuleList(map(_Buffers, w)) for w in detector.watchers
        )

    def present(self) -> Detector:
        watchers = (Watcher(*(part.at(...) for part in parts)) for parts in self.watchers)
        return Detector(self.layers, tuple(watchers), self.tables.at(...))


class _Buffers(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        # A buffer's name may hold no dot. The prefix keeps it apart from a module's own attributes.
        self._names = {name: "/" + name.replace(".", "/") for name in arrays}
        for name, value in arrays.items():
            self.register_buffer(self._names[name], value)

    def at(self, index: Any) -> Arrays:
        return {name: getattr(self, buffer)[index] for name, buffer in self._names.items()}
