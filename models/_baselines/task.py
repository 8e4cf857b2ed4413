"""What every method of :func:`fit_posterior` is given, and how it hands back its draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._jax.stochastic import generator_of
from pp_bounded.models._jax.training import OptaxDescent
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._pipeline.modes import Modes, with_fitted_noise
from pp_bounded.models._pipeline.training import Training
from pp_bounded.models._serving.draws import groups_of_chains


@dataclass(frozen=True)
class Task:
    model: NetModel
    data: Data
    key: jax.Array
    wanted: Modes
    epochs: float | None
    num_draws: int
    progress_bar: bool

    def method_key(self, number: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(self.key, 1), number)

    def generator(self, number: int) -> np.random.Generator:
        return generator_of(jax.random.fold_in(jax.random.fold_in(self.key, 2), number))

    def modes(self) -> list[Mode]:
        """The same for every method, under the same key."""
        return [
            self.train(number) if mode is None else with_fitted_noise(self.model, mode, self.data)
            for number, mode in enumerate(self.wanted.given)
        ]

    def train(
        self, number: int, optimizer: Any = None, masks: Callable[[int], Arrays] = lambda count: {}
    ) -> Mode:
        """A mode that is given is where training starts."""
        key = jax.random.fold_in(jax.random.fold_in(self.key, 0), number)
        rate = self.wanted.learning_rate if optimizer is None else None
        training = Training(self.epochs, None, rate, optimizer, self.progress_bar)
        start = self.wanted.given[number] or self.wanted.start
        return training.run(partial(OptaxDescent, masks=masks), self.model, self.data, key, start)


def mixture(
    chains: Sequence[Sequence[Mode]], weights: Any = None, **coords: Sequence[float]
) -> InferenceData:
    """One chain of draws for each mode, with these coordinates along ``chain``."""
    groups = groups_of_chains(chains, weights)
    labels = {name: ("chain", np.asarray(values)) for name, values in coords.items()}
    return assemble(groups | {"posterior": groups["posterior"].assign_coords(labels)})
