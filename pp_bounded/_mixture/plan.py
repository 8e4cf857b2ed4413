"""Sampling the modes of a mixture: the two jobs of each, and the run around them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._host import Host
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Groups, Summary, sample_stats, stacked, statistics
from pp_bounded._io.windows import export_draws
from pp_bounded._memory import check_fits
from pp_bounded._placement.faults import Search
from pp_bounded._placement.placement import Placement
from pp_bounded._progress import heartbeat, late_bars
from pp_bounded._run.checkpoint import RESULT, Checkpoint, opened
from pp_bounded._run.driver import run_chain
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import CHAIN_FILES, Draws, Record
from pp_bounded._sampler.options import ADAPTIVE
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import ChainState

from . import jobs, mass
from .jobs import MODE_DRAWS, Found
from .join import ModeRun
from .partition import peak_of
from .weights import log_evidence

_WITNESS_VALUES = 2**22


class Chains(NamedTuple):
    """What was kept of one mode's chains, at the draws ``window``, with a chain axis first."""

    number: int
    host: Host
    kept: Record
    end: Summary
    window: slice


class Resumable(NamedTuple):
    """The folder that a call was given as its checkpoint, and what identifies that call."""

    folder: PathLike
    call: str
    fingerprint: Fingerprint


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to sample ``count`` modes. It is what the jobs share, so it holds the data.

    Attributes:
        prepare: Is given a mode's number and checkpoint when its turn comes, and may train a net.
            It gives the model keywords of that mode, and the function that places it.
        keep: The arrays to store of a state.
        finish: Turns a mode's chains into groups, which have about ``derived_bytes`` more for each
            draw, and a score for stacking.

    All three may raise ``FloatingPointError`` to give the mode up.
    """

    host: Host
    sampler: Sampler
    count: int
    schedule: Schedule
    chains_per_mode: int
    mode_weights: Any
    progress_bar: bool
    prepare: Callable[[int, Checkpoint | None], tuple[dict[str, Any], Callable[[Host], Placement]]]
    keep: Callable[[Host, ChainState], Record]
    finish: Callable[[Chains], tuple[Groups, Any]]
    derived_bytes: int = 0
    checkpoint: Checkpoint | None = None

    def weighs_by(self, name: str) -> bool:
        return isinstance(self.mode_weights, str) and self.mode_weights == name

    @property
    def partitioned(self) -> bool:
        """Whether each mode is kept to a cell. An adaptive wall would not keep it from the rest."""
        return self.weighs_by("mass") or self.sampler.wall == ADAPTIVE

    @contextmanager
    def job(self, number: int) -> Iterator[Checkpoint | None]:
        folder = jobs.mode_folder(number)
        held = self.checkpoint.job(folder) if self.checkpoint else nullcontext()
        with held as job, self.host.for_mode(number).setting():
            yield job

    def name(self, number: int) -> str:
        return f"mode {number + 1} of {self.count}"


def _find(plan: Plan, number: int) -> Found:
    """A mode's first job. A resumed run repeats all of it but the training."""
    with plan.job(number) as job:
        if job and not plan.partitioned and (run := jobs.read_finished(job, number)):
            return Found(number, run.region, run.sigma, None)
        keywords, place = plan.prepare(number, job)
        host, bounded = plan.host.for_mode(number, **keywords), plan.sampler.bounded
        with heartbeat(f"{plan.name(number)}: finding the region", shown=plan.progress_bar):
            placement = place(host)
            region, fit = host.to_numpy(placement.region), host.to_numpy(placement.fit)
            found = Found(number, region, fit.sigma, (placement, keywords))
            if not (plan.partitioned or plan.weighs_by("evidence")):
                return found
            # A mode at which no chain can start must fail now, before it is given a cell.
            with host.chain(plan.sampler, placement, plan.schedule, 0, plan.chains_per_mode):
                scale = host.to_numpy(placement.scale)
            if plan.partitioned:
                peak = peak_of(host, region, scale, bounded=bounded)
                found = found._replace(peak=peak, is_mode=fit.search != Search.NO_MODE)
            if plan.weighs_by("evidence"):
                potential = host.energies(region.center[None])[0][0]
                radius = float(region.radius) if bounded else np.inf
                ellipsoid = np.ndim(region.shape.factor) > 0
                evidence = log_evidence(scale.factor, scale.dense, ellipsoid, radius, potential)
                found = found._replace(evidence=evidence)
            return found


def _run_chains(
    plan: Plan, host: Host, placement: Placement, draws: Draws, bar: Any
) -> tuple[Summary, np.ndarray]:
    """Fill ``draws``. Gives the chains' ends, and a few of their positions as witnesses."""
    (count, length), layout = draws.shape, host.density.layout
    most = 1000 if plan.weighs_by("mass") else 200
    number = min(max(_WITNESS_VALUES // layout.size, 1), most, length)
    watched = {int(d): i for i, d in enumerate(np.linspace(length - 1, 0, number).astype(int))}
    witnesses = np.zeros((count, number, layout.size), f"f{layout.dtype.itemsize}")

    def keep(notes: np.ndarray, draw: int, state: ChainState) -> Record:
        if draw in watched:
            notes[watched[draw]] = host.position(state)
        return plan.keep(host, state) | {"sample_stats": statistics(state)}

    ends = []
    for number, notes in enumerate(witnesses):
        with host.chain(plan.sampler, placement, plan.schedule, number, count) as chain:
            last = run_chain(chain, plan.schedule, draws, number, partial(keep, notes), bar, notes)
        ends.append(host.to_numpy(Summary.of(last)))
        del chain, last
        if (share := float(ends[-1].averages.mean("diverging"))) > 0.5:
            raise FloatingPointError(
                f"Its chain blew up: {share:.0%} of the proposals diverged. Lower the step size."
            )
    return stacked(ends), witnesses


def _sample(plan: Plan, found: Found) -> ModeRun:
    """A distinct mode's second job. With a checkpoint, its groups stay there."""
    number, schedule = found.number, plan.schedule
    with plan.job(number) as job, late_bars(shown=plan.progress_bar):
        if job and (run := jobs.read_finished(job, number, found.region)):
            return run
        placement, keywords = found.start
        host = plan.host.for_mode(number, **keywords)
        draws = Draws((plan.chains_per_mode, schedule.kept), job)
        total = plan.chains_per_mode * schedule.length
        with tqdm(total=total, desc=plan.name(number), disable=not plan.progress_bar) as bar:
            placement = placement._replace(cell=found.cell)
            end, witnesses = _run_chains(plan, host, placement, draws, bar)

        def export(kept: Record, window: slice) -> tuple[Groups, Any]:
            stats = sample_stats(kept.pop("sample_stats"))
            groups, score = plan.finish(Chains(number, host, kept, end, window))
            return groups | {"sample_stats": stats}, score

        groups, score = export_draws(draws, MODE_DRAWS, export, plan.derived_bytes)
        if plan.weighs_by("evidence"):
            score = found.evidence
        elif plan.weighs_by("mass") and found.cell is not None:
            shown = f"{plan.name(number)}: weighing" if plan.progress_bar else None
            scale = host.to_numpy(placement.scale)
            score = np.array(mass.estimate(host, found.cell, scale, witnesses[:, ::-1], shown))
        run = ModeRun(groups, found.region, found.sigma, [number], witnesses, score)
        if job:
            jobs.save_finished(job, run)
            job.remove(*CHAIN_FILES)
        return run


def sample_modes(
    plan: Plan,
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
            _find,
            _sample,
            shared,
            plan.count,
            executor=executor,
            progress_bar=shown,
            partitioned=plan.partitioned,
        )

    if resumable is None:
        check_fits(size, what, f"{remedy} With checkpoint=FOLDER, draws go to the disk.")
        return join(runs(None))
    with opened(*resumable) as checkpoint:
        if not checkpoint.has(RESULT):
            checkpoint.check_room(size, what)
            jobs.write_mixture(checkpoint, runs(checkpoint), join)
        return jobs.read_mixture(checkpoint)
