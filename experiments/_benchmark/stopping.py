"""Training until the validation NLL stops falling."""

import math
from typing import Any

import jax

from pp_bounded import evaluation as ev
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import Mode, NetModel, predict, train

_FIRST_RATE = 5e-3
_SLOWING = 4
_MISSES = 2


def train_until_converged(
    model: NetModel, training: LabeledImages, validation: LabeledImages, key: Any, most_epochs: int
) -> tuple[Mode, int]:
    """The mode with the least validation NLL, and the number of epochs that were run.

    An epoch that does not lower the NLL is undone, and slows Adam down. The second ends training.
    """
    best, least, misses = None, math.inf, 0
    for epoch in range(1, most_epochs + 1):
        mode = train(
            model, *training, key=jax.random.fold_in(key, epoch), start=best, epochs=1,
            learning_rate=_FIRST_RATE / _SLOWING**misses, progress_bar=False,
        )  # fmt: skip
        predictions = predict(model, mode, validation.x, batch_size=32, progress_bar=False)
        if (nll := ev.classification_metrics(predictions, validation.y).nll) < least or not best:
            best, least = mode, nll
        elif (misses := misses + 1) == _MISSES:
            break
    assert best is not None
    return best, epoch
