"""Sampling the modes of a mixture: the two jobs of each, and the run around them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._io import report
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.windows import export_draws
from pp_bounded._memory import check_fits
from pp_bounded._progress import heartbeat
from pp_bounded._run.checkpoint import RESULT, Checkpoint, opened
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import CHAIN_FILES, Draws, Record

from . import jobs
from .jobs import MODE_DRAWS, Found
from .join import Groups, ModeRun


class Seed(NamedTuple):
    """One requested mode: its centre or the start of its search, and model keywords of its own."""

    center: Any
    init_params: Any
    kwargs: dict[str, Any]


class Ran(NamedTuple):
    """A mode's finished chains. ``end`` describes the region and their course, chain by chain.

    ``witnesses`` are a few positions of each, as (chain, draw, parameter).
    """

    density: Any
    end: Any
    witnesses: np.ndarray


class Chains(NamedTuple):
    """What was kept of one mode's chains, at the draws ``window``, with a chain axis first."""

    number: int
    density: Any
    kept: Record
    end: Any
    window: slice


class Resumable(NamedTuple):
    """The folder that a call was given as its checkpoint, and what identifies that call."""

    folder: PathLike
    call: str
    fingerprint: Fingerprint


@dataclass(frozen=True, kw_only=True)
class ModePlan(ABC):
    """How to sample ``count`` modes. It is what the jobs share, so it holds the data.

    ``seed_of`` is called with a mode's number and checkpoint when its turn comes, because it may
    train a net. ``keep`` maps a density and a state to the arrays to store. ``finish`` turns a
    mode's chains into groups, which have about ``derived_bytes`` more for each draw, and a score
    for stacking. All three may raise ``FloatingPointError`` to give the mode up.
    """

    count: int
    schedule: Schedule
    chains_per_mode: int
    mode_weights: Any
    progress_bar: bool
    seed_of: Callable[[int, Checkpoint | None], Seed]
    keep: Callable[[Any, Any], Record]
    finish: Callable[[Chains], tuple[Groups, Any]]
    derived_bytes: int = 0
    checkpoint: Checkpoint | None = None

    @abstractmethod
    def place(self, number: int, seed: Seed) -> Found:
        """Find the mode's region and its chains' first state."""

    @abstractmethod
    def run_chains(self, found: Found, draws: Draws, bar: Any) -> Ran:
        """Fill ``draws``."""

    def setting(self, number: int) -> AbstractContextManager[Any]:
        """Whatever of the back end's global state a job needs, wherever it runs."""
        return nullcontext()

    @property
    def wants_evidence(self) -> bool:
        return isinstance(self.mode_weights, str) and self.mode_weights == "evidence"

    @contextmanager
    def job(self, number: int) -> Iterator[Checkpoint | None]:
        folder = jobs.mode_folder(number)
        held = self.checkpoint.job(folder) if self.checkpoint else nullcontext()
        with held as job, self.setting(number):
            yield job

    def name(self, number: int) -> str:
        return f"mode {number + 1} of {self.count}"


def _find(plan: ModePlan, number: int) -> Found:
    """A mode's first job. A resumed run repeats all of it but the training."""
    with plan.job(number) as job:
        if job and (run := jobs.read_finished(job, number)):
            return Found(number, run.region, run.sigma, None)
        seed = plan.seed_of(number, job)
        with heartbeat(f"{plan.name(number)}: finding the region", shown=plan.progress_bar):
            return plan.place(number, seed)


def _sample(plan: ModePlan, found: Found) -> ModeRun:
    """A distinct mode's second job. With a checkpoint, its groups stay there."""
    number, schedule = found.number, plan.schedule
    with plan.job(number) as job:
        if job and (run := jobs.read_finished(job, number, found.region)):
            return run
        draws = Draws((plan.chains_per_mode, schedule.kept), job)
        total = plan.chains_per_mode * schedule.length
        with tqdm(total=total, desc=plan.name(number), disable=not plan.progress_bar) as bar:
            density, end, witnesses = plan.run_chains(found, draws, bar)

        def export(kept: Record, window: slice) -> tuple[Groups, Any]:
            stats = report.sample_stats(kept.pop("sample_stats"))
            groups, score = plan.finish(Chains(number, density, kept, end, window))
            return groups | {"sample_stats": stats}, score

        groups, score = export_draws(draws, MODE_DRAWS, export, plan.derived_bytes)
        score = found.evidence if plan.wants_evidence else score
        run = ModeRun(groups, found.region, found.sigma, [number], witnesses, score)
        if job:
            jobs.save_finished(job, run)
            job.remove(*CHAIN_FILES)
        return run


def sample_modes(
    plan: ModePlan,
    join: Callable[[list[ModeRun]], Groups],
    *,
    bytes_per_draw: int,
    remedy: str,
    executor: Executor | None,
    resumable: Resumable | None,
) -> Groups:
    """Sample each distinct mode, and ``join`` them. What cannot be stored is refused first."""
    count = plan.count * plan.chains_per_mode * plan.schedule.kept
    # Twice, because joining the modes copies them.
    size, what = 2 * count * bytes_per_draw, f"Keeping {count:,} draws"

    def runs(checkpoint: Checkpoint | None) -> list[ModeRun]:
        shown = plan.progress_bar
        shared = replace(plan, checkpoint=checkpoint, progress_bar=shown and executor is None)
        return jobs.run_modes(
            _find, _sample, shared, plan.count, executor=executor, progress_bar=shown
        )

    if resumable is None:
        check_fits(size, what, f"{remedy} With checkpoint=FOLDER, draws go to the disk.")
        return join(runs(None))
    with opened(*resumable) as checkpoint:
        if not checkpoint.has(RESULT):
            checkpoint.check_room(size, what)
            jobs.write_mixture(checkpoint, runs(checkpoint), join)
        return jobs.read_mixture(checkpoint)
