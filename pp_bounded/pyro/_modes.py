"""Sampling the modes of a mixture: the two jobs of each, and the run around them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from tqdm.auto import tqdm

from pp_bounded import _mode_jobs, _report
from pp_bounded._checkpoint import RESULT, Checkpoint, opened
from pp_bounded._draw_store import CHAIN_FILES, Draws, Record
from pp_bounded._fingerprint import Fingerprint, probe_point
from pp_bounded._memory import check_fits
from pp_bounded._mixture import Groups, ModeRun
from pp_bounded._mode_jobs import MODE_DRAWS, Found
from pp_bounded._progress import heartbeat
from pp_bounded._schedule import Schedule, check_survived, watched_draws
from pp_bounded._sealed import PathLike
from pp_bounded._state import ChainState
from pp_bounded._weights import log_evidence
from pp_bounded._windows import export_draws

from . import _chain
from ._backend import to_numpy
from ._density import Density
from ._kernel import BoundedMALA
from ._noise import seeded
from ._runner import Runner

# The streams of a mode's random numbers. Its chains take the numbers after these.
_SEED, _SEARCH, _CHAINS = range(3)


class Seed(NamedTuple):
    """One requested mode: its density, and its centre or the start of its search."""

    density: Density
    center: Any
    initial: Any = None


class Chains(NamedTuple):
    """What was kept of one mode's chains, at the draws ``window``, with a chain axis first."""

    number: int
    density: Density
    kept: Record
    summary: _report.Summary
    window: slice


@dataclass(frozen=True)
class Plan:
    """How to sample each mode.

    A seed is made when its turn comes, because that can mean training a net; it gets the mode's
    checkpoint, if there is one. ``keep`` maps a state to the arrays to store for it. ``finish``
    turns a mode's chains into groups, which have about ``derived_bytes`` more for each draw, and a
    score for stacking. ``prepare`` may change a mode's first state.
    """

    kernel: BoundedMALA
    seed: int
    seeds: Sequence[Callable[[Checkpoint | None], Seed]]
    schedule: Schedule
    chains_per_mode: int
    evidence: bool
    progress_bar: bool
    keep: Callable[[Any, ChainState], Record]
    finish: Callable[[Chains], tuple[Groups, Any]]
    prepare: Callable[[Density, ChainState], ChainState] | None = None
    derived_bytes: int = 0
    checkpoint: Checkpoint | None = None

    def job(self, number: int) -> AbstractContextManager[Checkpoint | None]:
        name = _mode_jobs.mode_folder(number)
        return self.checkpoint.job(name) if self.checkpoint else nullcontext()

    def name(self, number: int) -> str:
        return f"mode {number + 1} of {len(self.seeds)}"

    def fingerprint(self, density: Density, output: Mapping[str, Any], **own: Any) -> Fingerprint:
        """What identifies the call. The density at a fixed point shows data that it closes over."""
        settings = {
            "host": "Pyro",
            "seed": self.seed,
            "precision": str(density.layout.dtype),
            "chains_per_mode": self.chains_per_mode,
            **vars(self.schedule),
            **vars(self.kernel._options),
        }
        position = density.layout.zeros().new_tensor(probe_point(density.layout.size))
        with torch.no_grad(), pyro.validation_enabled(False):
            terms = density.log_terms(position, next(density.chunks()), "all")
            probe = {name: values for name, (values, _) in terms.items()}
            probe["all the rows"] = density.terms(position)
        return Fingerprint(settings | own, {"the model": to_numpy(probe)}, output)


def _find(plan: Plan, number: int) -> Found:
    """A mode's first job. A resumed run repeats all of it but the training."""
    with plan.job(number) as job, seeded(plan.seed, number, _SEED):
        if job and (run := _mode_jobs.read_finished(job, number)):
            return Found(number, run.region, run.sigma, None)
        density, center, initial = plan.seeds[number](job)
    text = f"{plan.name(number)}: finding the region"
    with heartbeat(text, shown=plan.progress_bar), seeded(plan.seed, number, _SEARCH):
        state, laplace = plan.kernel._start(density, center, initial, plan.schedule.num_warmup)
        with _chain.arithmetic():
            state = plan.prepare(density, state) if plan.prepare else state
        region, evidence = to_numpy(state.region), None
        if plan.evidence:
            potential = to_numpy(density.terms(state.region.center)).sum(dtype=float)
            shape = to_numpy(laplace.factor), laplace.dense, plan.kernel._options.ellipsoid
            evidence = log_evidence(*shape, float(region.radius), potential)
    return Found(number, region, to_numpy(state.fit.sigma), (density, state, evidence))


def _run_chains(plan: Plan, found: Found, draws: Draws) -> tuple[_report.Summary, np.ndarray]:
    """Fill ``draws``. Return the chains' summary, and a few of their positions."""
    density, first, _ = found.start
    chains, size = plan.chains_per_mode, density.layout.size
    watched = watched_draws(plan.schedule.kept, size)
    witnesses = np.zeros((chains, len(watched), size), found.sigma.dtype)

    def keep(notes: np.ndarray, draw: int, state: ChainState) -> Record:
        if draw in watched:
            notes[watched.index(draw)] = to_numpy(state.position)
        return to_numpy(plan.keep(density, state) | {"sample_stats": _chain.statistics(state)})

    ends, total = [], chains * plan.schedule.length
    with tqdm(total=total, desc=plan.name(found.number), disable=not plan.progress_bar) as bar:
        runner = Runner(plan.kernel._options, density, plan.schedule, draws, bar)
        for chain, notes in enumerate(witnesses):
            with seeded(plan.seed, found.number, _CHAINS + chain):
                ends.append(_chain.summary(runner.run(chain, first, partial(keep, notes), notes)))
            check_survived(ends[-1].tally)
    return _chain.stacked(ends), witnesses


def _sample(plan: Plan, found: Found) -> ModeRun:
    """A distinct mode's second job. With a checkpoint, its groups stay there."""
    with plan.job(found.number) as job:
        if job and (run := _mode_jobs.read_finished(job, found.number)):
            return run
        density, _, evidence = found.start
        draws = Draws((plan.chains_per_mode, plan.schedule.kept), job)
        summary, witnesses = _run_chains(plan, found, draws)

        def export(kept: Record, window: slice) -> tuple[Groups, Any]:
            stats = _report.sample_stats(kept.pop("sample_stats"))
            groups, score = plan.finish(Chains(found.number, density, kept, summary, window))
            return groups | {"sample_stats": stats}, score

        groups, score = export_draws(draws, MODE_DRAWS, export, plan.derived_bytes)
        score = evidence if plan.evidence else score
        run = ModeRun(groups, found.region, found.sigma, [found.number], witnesses, score)
        if job:
            _mode_jobs.save_finished(job, run)
            job.remove(*CHAIN_FILES)
        return run


def sample_modes(
    plan: Plan,
    join: Callable[[list[ModeRun]], Groups],
    *,
    bytes_per_draw: int,
    remedy: str,
    resumable: tuple[PathLike, str, Fingerprint] | None,
) -> Groups:
    """Sample each distinct mode, and ``join`` them. What cannot be stored is refused first."""
    count = len(plan.seeds) * plan.chains_per_mode * plan.schedule.kept
    # Twice, because joining the modes copies them.
    size, what = 2 * count * bytes_per_draw, f"Keeping {count:,} draws"

    def runs(checkpoint: Checkpoint | None) -> list[ModeRun]:
        shared, shown = replace(plan, checkpoint=checkpoint), plan.progress_bar
        with pyro.validation_enabled(False):
            return _mode_jobs.run_modes(
                _find, _sample, shared, len(plan.seeds), executor=None, progress_bar=shown
            )

    if resumable is None:
        check_fits(size, what, f"{remedy} With checkpoint=FOLDER, draws go to the disk.")
        return join(runs(None))
    with opened(*resumable) as checkpoint:
        if not checkpoint.has(RESULT):
            checkpoint.check_room(size, what)
            _mode_jobs.write_mixture(checkpoint, runs(checkpoint), join)
        return _mode_jobs.read_mixture(checkpoint)
