"""PyTorch modules as probabilistic models. It needs the ``pyro`` extra, and no JAX.

The names and their arguments follow ``pp_bounded.models``, with a ``seed`` for its ``key``.
"""

# First, because without the extra this is what says so.
import pp_bounded.pyro  # noqa: F401
from pp_bounded.models._pipeline.calibration import best_draws
from pp_bounded.models._serving.novelty import fit_novelty
from pp_bounded.models._serving.prediction import as_nets, predict
from pp_bounded.models._serving.predictor import as_predictor

from ._model import NetModel, as_model
from ._pipeline import choose_settings, distill, fine_tune, sample_net, train

__all__ = [
    "NetModel",
    "as_model",
    "as_nets",
    "as_predictor",
    "best_draws",
    "choose_settings",
    "distill",
    "fine_tune",
    "fit_novelty",
    "predict",
    "sample_net",
    "train",
]
