"""What every method of :func:`fit_posterior` is given, and how it hands back its draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._pipeline.modes import Modes, with_noise
from pp_bounded.models._pipeline.training import Training
from pp_bounded.models._serving.draws import groups_of_chains


@dataclass(frozen=True)
class Task:
    model: NetModel
    data: Data
    entropy: list[int]
    wanted: Modes
    epochs: float | None
    num_draws: int
    progress_bar: bool

    def generator(self, number: int, stream: int = 1) -> np.random.Generator:
        """A mode's own. Its training has the stream 0."""
        return np.random.default_rng([*self.entropy, stream, number])

    def seed(self, number: int) -> int:
        return int(self.generator(number, 2).integers(2**31))

    def modes(self) -> list[Mode]:
        """The same for every method, under the same key."""
        model, data, modes = self.model, self.data, []
        training = Training(self.epochs, progress_bar=self.progress_bar)
        for number, mode in enumerate(self.wanted.given):
            mode = mode or self.wanted.trained(model, data, training, self.generator(number, 0))
            modes.append(with_noise(model, mode, data))
        return modes


def mixture(
    chains: Sequence[Sequence[Mode]], weights: Any = None, **coords: Sequence[float]
) -> InferenceData:
    """One chain of draws for each mode, with these coordinates along ``chain``."""
    groups = groups_of_chains(chains, weights)
    labels = {name: ("chain", np.asarray(values)) for name, values in coords.items()}
    return assemble(groups | {"posterior": groups["posterior"].assign_coords(labels)})
