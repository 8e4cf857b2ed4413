"""PyTorch modules as probabilistic models. It needs the ``pyro`` extra, and no JAX.

The names and their arguments follow ``pp_bounded.models``, with a ``seed`` for its ``key``.
"""

# First, because without the extra this is what says so.
import pp_bounded.pyro  # noqa: F401
from pp_bounded.models._pipeline.calibration import best_draws

from ._model import NetModel, as_model
from ._pipeline import choose_settings, sample_net
from ._prediction import as_predictor, fit_novelty, predict
from ._training import fine_tune, train

__all__ = [
    "NetModel",
    "as_model",
    "as_predictor",
    "best_draws",
    "choose_settings",
    "fine_tune",
    "fit_novelty",
    "predict",
    "sample_net",
    "train",
]
