"""PyTorch modules as probabilistic models. It needs the ``pyro`` extra, and no JAX.

Only ``as_model`` and its model are torch's own. The functions are those of ``pp_bounded.models``.
"""

# First, because without the extra this is what says so.
import pp_bounded.pyro  # noqa: F401
from pp_bounded.models._pipeline.distillation import distill
from pp_bounded.models._pipeline.sampling import sample_net
from pp_bounded.models._pipeline.training import fine_tune, train
from pp_bounded.models._pipeline.tuning import best_draws, choose_settings
from pp_bounded.models._serving.novelty import fit_novelty
from pp_bounded.models._serving.prediction import as_nets, predict
from pp_bounded.models._serving.predictor import as_predictor

from ._model import NetModel, as_model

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
