"""SWAG (Maddox et al., 2019): a Gaussian, diagonal plus low rank, fitted to SGD's iterates."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from pp_bounded._arguments import positive, whole
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._pipeline.training import (
    SGD,
    Training,
    as_mode,
    with_statistics,
)

from .task import Task, mixture


class Iterates:
    """The moments of a stream of vectors, and the last ``rank`` of them.

    The sums are Welford's, in float64. E[θ²] − E[θ]² would lose a small spread about a large mean.
    """

    def __init__(self, size: int, rank: int) -> None:
        self.count = 0
        self.mean, self._squares = np.zeros((2, size))
        self._last: deque[np.ndarray] = deque(maxlen=rank)

    def add(self, vector: np.ndarray) -> None:
        self.count += 1
        step = vector - self.mean
        self.mean += step / self.count
        self._squares += step * (vector - self.mean)
        self._last.append(vector)

    def deviation(self, generator: np.random.Generator) -> np.ndarray:
        """A draw minus the mean. Its covariance is half diagonal, and half the last iterates'."""
        total = np.sqrt(self._squares / self.count) * generator.standard_normal(self.mean.size)
        for vector in self._last:
            share = generator.standard_normal() / math.sqrt(len(self._last) - 1)
            total += share * (vector - self.mean)
        return total / math.sqrt(2)


def swag(
    task: Task,
    *,
    swag_epochs: float = 10,
    learning_rate: float = 0.01,
    rank: int = 20,
    beta: float = 1.0,
) -> InferenceData:
    model, data = task.model, task.data
    batch_size = model._batch_size(data)
    rank, beta = whole("rank", rank, 2), positive("beta", beta, "SWAG's own is 1.")
    optimizer = SGD(positive("learning_rate", learning_rate, "The paper's is 0.01."), momentum=0.9)
    if positive("swag_epochs", swag_epochs, "Try 10.") * data.size <= batch_size:
        raise ValueError("SWAG needs at least two steps to find a spread. Raise swag_epochs.")
    flat, unflatten = ravel_pytree(model.weights)
    training = Training(swag_epochs, optimizer=optimizer, progress_bar=task.progress_bar)

    def draws(number: int, mode: Mode) -> Iterator[Mode]:
        iterates, generator = Iterates(flat.size, rank), task.generator(number)

        def collect(descent: Any, done: float) -> None:
            if done:
                iterates.add(np.asarray(ravel_pytree(descent.trained)[0]))

        training.run(model, data, generator, mode, collect, max(rank, math.ceil(swag_epochs)))
        for _ in range(task.num_draws):
            position = jnp.asarray(iterates.mean + beta * iterates.deviation(generator), flat.dtype)
            draw = Mode(as_mode(model, unflatten(position)).weights, mode.frozen)
            # The mode's statistics do not fit weights that SGD has carried away from it.
            yield with_statistics(model, draw, data, batch_size) if model._changes_buffers else draw

    return mixture([list(draws(number, mode)) for number, mode in enumerate(task.modes())])
