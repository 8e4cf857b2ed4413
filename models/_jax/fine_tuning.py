"""The lbMALA paper's last stage: a few draws, each trained a little further."""

from typing import Any

import jax
import optax

from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._pipeline.draws import checked_groups
from pp_bounded.models._pipeline.recipes import PRESETS
from pp_bounded.models._pipeline.tuned_draws import tuned_draws

from .checks import check_key
from .model import Mode, NetModel, check_model
from .training import train


def fine_tune(
    model: NetModel,
    draws: InferenceData,
    x: Any,
    y: Any,
    *,
    key: jax.Array,
    num_draws: int = 5,
    epochs: float = 1,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    progress_bar: bool = True,
) -> InferenceData:
    """Choose ``num_draws`` evenly spaced draws of each chain, and train each further.

    The result is an ensemble, no longer posterior draws, and its ``posterior`` is marked with
    ``fine_tuned`` = 1. Groups computed from the old draws are dropped; those that describe the
    chains stay. The other arguments are those of :func:`train`, with a rate of 0.001 by default.
    """
    check_model(model)
    check_key(key)
    groups = checked_groups(model, draws)
    options: dict[str, Any] = {"learning_rate": learning_rate, "optimizer": optimizer}
    if learning_rate is None and optimizer is None:
        options = dict(PRESETS["default"].fine_tuning)

    def tune(number: int, start: Mode) -> Mode:
        return train(
            model, x, y, key=jax.random.fold_in(key, number), start=start, epochs=epochs,
            progress_bar=progress_bar, **options,
        )  # fmt: skip

    return tuned_draws(model, groups, num_draws, tune)
