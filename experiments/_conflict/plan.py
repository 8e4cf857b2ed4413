"""What the conflict study fits: its presets, and the fits that follow from one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

PRIORS = ("zero", "teacher")
"""The two priors of every case, named after their means."""

METHODS = {"auto": "default", "nuts": "NUTS", "vi": "VI"}
NOISE = 0.1


@dataclass(frozen=True)
class Case:
    """A teacher with these ``hidden`` layers, so many rows of its data, and both priors' sd.

    The data lie around ``offset``, which is about one sd of the output under the prior N(0, I).
    """

    title: str
    hidden: tuple[int, ...]
    num_rows: int
    prior_sd: float
    methods: tuple[str, ...]
    vi_steps: int
    offset: float = 100.0


@dataclass(frozen=True)
class Preset:
    """The study's sizes. The defaults are the full study's."""

    name: str = "full"
    minutes: int = 30
    hidden: tuple[int, ...] = (100, 100)
    num_rows: int = 30_000
    batch_size: int = 1000
    small_hidden: tuple[int, ...] = (16,)
    few_rows: int = 50
    teacher_steps: int = 15_000
    vi_steps: int = 3000
    small_vi_steps: int = 30_000
    nuts_samples: int = 1000
    repeats: int = 3
    num_draws: int = 1000
    num_prior_draws: int = 500
    grid_size: int = 200

    @property
    def cases(self) -> dict[str, Case]:
        """No sampler can be shown to mix over the poster's net, so a small one is fitted too."""
        poster = Case("Poster", self.hidden, self.num_rows, 1.0, ("auto", "vi"), self.vi_steps)
        methods = tuple(METHODS)
        steps = self.small_vi_steps
        small = Case("Small", self.small_hidden, self.few_rows, 1.0, methods, steps, offset=5.0)
        narrow = replace(small, title="Small, narrow priors", prior_sd=0.1)
        return {"poster": poster, "small": small, "narrow": narrow}


PRESETS = {"quick": Preset("quick", minutes=6, nuts_samples=250, repeats=1), "full": Preset()}


class Run(NamedTuple):
    """One fit."""

    case: str
    method: str
    repeat: int
    prior: str

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


def runs(preset: Preset) -> Iterator[Run]:
    for name, case in preset.cases.items():
        for method in case.methods:
            for repeat in range(preset.repeats):
                yield from (Run(name, method, repeat, prior) for prior in PRIORS)
