"""What a preset is given for each chain, and what it must supply."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from pp_bounded._arguments import positive, refuse_foreign
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from .calibration import Scorer
from .modes import with_fitted_noise
from .training import FINE_TUNING_RATE, Training, return_freed_memory, some_rows

Record = dict[str, Arrays]
"""What is kept of one draw, on the host: group → name → array.

``state`` is not a group, but what a chain needs in order to go on from that draw.
"""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A way to draw around a mode. Its fields are the settings that ``sample_net`` takes for it."""

    name: ClassVar[str]
    watched_rows: ClassVar[int]
    """Of the training data, on which each draw is scored."""
    calibrates: ClassVar[bool] = False
    fine_tuning: ClassVar[Training] = Training(0, learning_rate=FINE_TUNING_RATE)
    training: ClassVar[Training] = Training()
    """Of a mode."""

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        """A setting that is None is left out."""
        given = {name: value for name, value in settings.items() if value is not None}
        known = [one.name for one in fields(cls)]
        refuse_foreign(given, chains="modes")
        if unknown := [name for name in given if name not in known]:
            raise TypeError(
                f"The preset {cls.name!r} has no {', '.join(unknown)}. It takes "
                f"{', '.join(known)}. The docstring of sample_net lists the others' settings."
            )
        return cls(**given)

    def count(self, modes: int) -> int:
        """The draws in each chain, in a run of so many modes."""
        raise NotImplementedError

    def draws(self, chain: "Chain") -> Iterator[Record]:
        """Go on after those that the chain has ``done``."""
        raise NotImplementedError


def beta_of(model: BaseModel[Any], beta: float | None, radius: float | None) -> float | None:
    """How far the wall stands from the mode, if the user has said so.

    For a net, β is a root mean square over the weights, each in units of its array's spread.
    """
    if beta is not None and radius is not None:
        raise ValueError("Give beta or radius, not both: the radius is β √(number of weights).")
    if radius is not None:
        return positive("radius", radius, infinite=True) / math.sqrt(model._num_weights)
    hint = 'Try 0.1 to 1, or float("inf") for no wall.'
    return None if beta is None else positive("beta", beta, hint, infinite=True)


@dataclass(frozen=True)
class Job:
    """What the modes of a run share, here or on a worker.

    Attributes:
        own_data: The training rows with their targets as the user gave them, for a ``loss``.
        inputs: At which to predict.
        count: Of the draws in each chain.
        fresh: Whether the modes were trained here from fresh weights.
    """

    model: BaseModel[Any]
    preset: Preset
    data: Data
    own_data: Data
    validation: Data | None
    inputs: Any
    keep_weights: bool
    fine_tuning: Training
    count: int
    fresh: bool
    entropy: list[int]

    def generator(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.entropy, spawn_key=stream))


@dataclass
class Chain:
    """One chain around a mode.

    Attributes:
        numbers: The mode's, and the chain's among those of that mode.
        room: For the weights of all its draws, unless those are dropped or go to files. Joining
            separate draws would take as much memory again, since an allocator keeps small blocks.
        groups: Any that describe the chain as a whole, which its preset adds.
    """

    job: Job
    mode: Mode
    numbers: tuple[int, int]
    bar: Any
    room: Arrays
    done: list[Record] = field(default_factory=list)
    groups: dict[str, xr.Dataset] = field(default_factory=dict)

    def generator(self, *stream: int) -> np.random.Generator:
        """Each draw has streams of its own, so that a resumed run gives the same."""
        return self.job.generator(*self.numbers, len(self.done), *stream)

    def record(self, draw: Mode) -> Record:
        job, record = self.job, {}
        model, library = job.model, job.model._library
        if job.fine_tuning.epochs:
            draw = job.fine_tuning.run(model, job.data, self.generator(0), draw)
        if job.preset.watched_rows:
            record["training_fit"] = {OBSERVED_SITE: self.watched.plain(draw)}
        if job.validation is not None and job.preset.calibrates and model.likelihood == "gaussian":
            draw = with_fitted_noise(model, draw, job.validation, held_out=True)
        if job.keep_weights:
            record["posterior"] = library.on_host(draw.weights)
            own = {n: value for n, value in draw.frozen.items() if value is not self.mode.frozen[n]}
            record["frozen"] = library.on_host(own)
        if job.inputs is not None:
            record["predictions"] = self._to_predict.predictions(draw)
        if job.validation is not None and job.preset.calibrates:
            record["held_out"] = {"tempered": self._held_out.tempered(draw)}
        elif job.validation is not None:
            record["held_out"] = {OBSERVED_SITE: self._held_out.plain(draw)}
        return record

    def keep(self, record: Record) -> None:
        """Add it to those ``done``, and its weights to the room. Only the last keeps its state.

        The first draw's weights may be the mode's own arrays, so they wait until the chain ends.
        """
        if self.done:
            self.done[-1].pop("state", None)
        self.done.append(record)
        if len(self.done) > 1 or not self.room:
            self._move(len(self.done) - 1)
        if len(self.done) == self.job.count:
            record.pop("state", None)
            self._move(0)

    def _move(self, number: int) -> None:
        weights, state = self.done[number].pop("posterior", {}), self.done[number].get("state", {})
        return_freed_memory()
        for name, values in self.room.items():
            values[number] = weights[name]
            if state.get(name) is weights[name]:
                state[name] = values[number, ...]

    @cached_property
    def watched(self) -> Scorer:
        """The same rows for every mode."""
        data = self.job.data
        return self._scorer(data.part(np.sort(some_rows(data, self.job.preset.watched_rows))))

    @cached_property
    def _held_out(self) -> Scorer:
        assert self.job.validation is not None
        return self._scorer(self.job.validation)

    @cached_property
    def _to_predict(self) -> Scorer:
        return self._scorer(Data(self.job.inputs))

    def _scorer(self, data: Data) -> Scorer:
        model = self.job.model
        return Scorer.of(model, None if model._changes_buffers else self.mode.frozen, data)
