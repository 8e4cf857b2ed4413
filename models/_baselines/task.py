"""What every method of :func:`fit_posterior` is given, and how it hands back its draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pp_bounded._io.inference_data import InferenceData, assemble, with_weights
from pp_bounded._io.labels import DRAWS, Labels
from pp_bounded.models._jax.model import Mode, NetModel
from pp_bounded.models._jax.training import train
from pp_bounded.models._pipeline.draws import stacked


@dataclass(frozen=True)
class Task:
    """``given`` has an entry for each mode: None for one that is yet to be trained."""

    model: NetModel
    x: jax.Array
    y: jax.Array
    key: jax.Array
    given: Sequence[Mode | None]
    epochs: float | None
    num_draws: int
    progress_bar: bool

    def training_key(self, number: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(self.key, 0), number)

    def method_key(self, number: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(self.key, 1), number)

    def generator(self, number: int) -> np.random.Generator:
        key = jax.random.fold_in(jax.random.fold_in(self.key, 2), number)
        return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), "uint32")))

    def modes(self) -> list[Mode]:
        """The same for every method, under the same key."""
        options: dict[str, Any] = {"epochs": self.epochs, "progress_bar": self.progress_bar}
        return [
            mode or train(self.model, self.x, self.y, key=self.training_key(number), **options)
            for number, mode in enumerate(self.given)
        ]


def mixture(
    chains: Sequence[Sequence[Mode]], weights: Any = None, **coords: Sequence[float]
) -> InferenceData:
    """One chain of draws for each mode. Draws that share a frozen part hold the same dict."""

    def group(part: str) -> Any:
        draws = [getattr(draw, part) for chain in chains for draw in chain]
        arrays = {
            name: np.stack([draw[name] for draw in draws]).reshape(len(chains), -1, *first.shape)
            for name, first in draws[0].items()
        }
        return Labels().dataset(arrays, DRAWS)

    labels = {name: ("chain", np.asarray(values)) for name, values in coords.items()}
    groups = {"posterior": group("weights").assign_attrs(exact=0).assign_coords(labels)}
    if chains[0][0].frozen:
        shared = all(draw.frozen is chain[0].frozen for chain in chains for draw in chain)
        groups["frozen"] = stacked([c[0].frozen for c in chains]) if shared else group("frozen")
    shares = np.full(len(chains), 1 / len(chains)) if weights is None else weights
    return assemble(
        {name: with_weights(part, np.arange(len(chains)), shares) for name, part in groups.items()}
    )
