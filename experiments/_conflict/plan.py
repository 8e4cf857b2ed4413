"""What the conflict study fits: its presets, and the cases that follow from one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

PRIORS = ("zero", "teacher")
"""The two priors of every case, named after their means."""

NOISE = 0.1
NARROW = 0.01
INITIAL_SD = 0.001


@dataclass(frozen=True)
class Preset:
    """The study's sizes. The defaults are the full study's."""

    name: str = "full"
    minutes: int = 14
    hidden: tuple[int, ...] = (100, 100)
    num_rows: int = 30_000
    batch_size: int = 1000
    few_rows: int = 300
    teacher_steps: int = 15_000
    short_steps: int = 3000
    long_steps: int = 30_000
    few_rows_steps: int = 15_000
    repeats: int = 3
    long_repeats: int = 2
    num_warmup: int = 500
    num_samples: int = 500
    num_chains: int = 2
    langevin_steps: int = 16
    num_draws: int = 500
    num_prior_draws: int = 999
    grid_size: int = 200


PRESETS = {
    "quick": Preset(
        "quick",
        minutes=4,
        short_steps=1500,
        long_steps=6000,
        few_rows_steps=4000,
        repeats=1,
        long_repeats=1,
        num_warmup=100,
        num_samples=100,
        langevin_steps=8,
        num_draws=200,
        num_prior_draws=199,
    ),
    "full": Preset(),
}


@dataclass(frozen=True)
class Case:
    """One way to fit both priors.

    Attributes:
        checked: Whether the priors are checked here; other cases have the same priors and data.
        after: The VI case at whose fits ``BoundedMALA`` starts. Without one, the method is VI.
    """

    name: str
    title: str
    num_rows: int
    num_steps: int
    repeats: int
    prior_sd: float = 1.0
    at_teacher: bool = False
    kl_scale: str = "batches"
    checked: bool = False
    after: str | None = None


class Run(NamedTuple):
    """One fit."""

    case: Case
    prior: str
    repeat: int

    @property
    def name(self) -> str:
        return f"{self.case.name}-{self.prior}-{self.repeat}"


def cases(preset: Preset) -> dict[str, Case]:
    base = Case("poster", "Poster", preset.num_rows, preset.short_steps, preset.repeats)
    few = replace(base, num_rows=preset.few_rows, num_steps=preset.few_rows_steps, checked=True)
    chain = replace(few, num_steps=preset.num_samples, repeats=1, checked=False)
    listed = [
        replace(base, checked=True),
        replace(base, name="start", title="Start at the teacher", at_teacher=True),
        replace(
            base,
            name="long",
            title="Long run",
            num_steps=preset.long_steps,
            repeats=preset.long_repeats,
        ),
        replace(base, name="rows", title="KL over N", kl_scale="rows"),
        replace(few, name="few", title="Small n"),
        replace(few, name="narrow", title="Narrow priors, small n", prior_sd=NARROW),
        replace(
            few,
            name="narrow-all",
            title="Narrow priors, large n",
            prior_sd=NARROW,
            num_rows=preset.num_rows,
            num_steps=preset.long_steps // 3,
            repeats=1,
        ),
        replace(chain, name="few-mala", title="Small n, BoundedMALA", after="few"),
        replace(
            chain,
            name="narrow-mala",
            title="Narrow priors, small n, BoundedMALA",
            prior_sd=NARROW,
            after="narrow",
        ),
    ]
    return {case.name: case for case in listed}


def runs(preset: Preset) -> Iterator[Run]:
    for case in cases(preset).values():
        for repeat in range(case.repeats):
            for prior in PRIORS:
                yield Run(case, prior, repeat)
