"""Sampling the modes of a mixture: the two jobs of each, and the run around them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from pp_bounded import _mode_jobs, _report
from pp_bounded._checkpoint import RESULT, Checkpoint, opened
from pp_bounded._draw_store import CHAIN_FILES, Draws, Record
from pp_bounded._fingerprint import Fingerprint
from pp_bounded._jax.density import Density
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.runner import Runner, repeated, run_of
from pp_bounded._jax.start import Start
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._memory import check_fits
from pp_bounded._mixture import Groups, ModeRun
from pp_bounded._mode_jobs import MODE_DRAWS, Found
from pp_bounded._progress import heartbeat
from pp_bounded._schedule import Schedule, check_survived, watched_draws
from pp_bounded._sealed import PathLike
from pp_bounded._weights import log_evidence
from pp_bounded._windows import export_draws


class Seed(NamedTuple):
    """One requested mode: its centre or the start of its search, and model keywords of its own."""

    center: Any
    init_params: Any
    kwargs: Mapping[str, Any]


class Chains(NamedTuple):
    """What was kept of one mode's chains, at the draws ``window``. Arrays have a chain axis first.

    ``state`` holds only what describes the region and the chains' course.
    """

    number: int
    density: Density
    kept: Record
    state: BoundedMALAState
    window: slice


@dataclass(frozen=True)
class Plan:
    """How to sample each mode. It is what the jobs share, so it holds the data.

    A seed is made when its turn comes, because that can mean training a net; it gets the mode's
    checkpoint, if there is one. ``keep`` maps a state to the arrays to store for it. ``finish``
    turns a mode's chains into groups, which have about ``derived_bytes`` more for each draw, and a
    score for stacking. All three may raise ``FloatingPointError`` to give the mode up. ``prepare``
    may change a mode's first state.
    """

    kernel: BoundedMALA
    key: jax.Array
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    seeds: Sequence[Callable[[Checkpoint | None], Seed]]
    schedule: Schedule
    chains_per_mode: int
    evidence: bool
    progress_bar: bool
    keep: Callable[[Density, BoundedMALAState], Record]
    finish: Callable[[Chains], tuple[Groups, Any]]
    prepare: Callable[[Start, Seed], Start] | None = None
    derived_bytes: int = 0
    checkpoint: Checkpoint | None = None

    def job(self, number: int) -> AbstractContextManager[Checkpoint | None]:
        name = _mode_jobs.mode_folder(number)
        return self.checkpoint.job(name) if self.checkpoint else nullcontext()

    def name(self, number: int) -> str:
        return f"mode {number + 1} of {len(self.seeds)}"


def _log_evidence(kernel: BoundedMALA, density: Density, start: Start) -> float:
    region, laplace = start.state.region, start.laplace
    terms = kernel._binder.jit("terms", Density.terms)(density, region.center)
    potential, ellipsoid = np.asarray(terms, float).sum(), kernel._options.ellipsoid
    return log_evidence(laplace.factor, laplace.dense, ellipsoid, float(region.radius), potential)


def summary(state: BoundedMALAState) -> BoundedMALAState:
    """A copy on the host of the parts that are reported; the rest is several times the weights."""
    unused: Any = None
    region = state.region._replace(shape=unused)
    state = replace(state, z=None, rng_key=unused, point=unused, metric=unused, window=None)
    return jax.tree.map(np.array, replace(state, region=region))


def advance_of(kernel: BoundedMALA, density: Density) -> Callable[[Any, jax.Array], Any]:
    return partial(kernel._binder.jit("advance", repeated(kernel._step), donate_argnums=1), density)


def _run_chains(
    plan: Plan, density: Density, first: BoundedMALAState, draws: Draws, bar: Any
) -> tuple[BoundedMALAState, np.ndarray]:
    """Fill ``draws``. Return the chains' last states, and a few of their positions."""
    kernel, (chains, length) = plan.kernel, draws.shape
    watched = watched_draws(length, density.layout.size)
    witnesses = np.zeros((chains, len(watched), density.layout.size), density.layout.dtype)
    runner = Runner(
        plan.schedule, advance_of(kernel, density), kernel.get_diagnostics_str, draws, bar
    )

    def keep(notes: np.ndarray, draw: int, state: BoundedMALAState) -> Record:
        if draw in watched:
            notes[watched.index(draw)] = density.layout.flatten(state.z)
        stats = {name: getattr(state, name) for name in sorted(kernel.default_fields[1:])}
        return plan.keep(density, state) | {"sample_stats": stats}

    ends = []
    for chain, key in enumerate(jax.random.split(first.rng_key, chains)):
        state = first if chain == chains - 1 else jax.tree.map(jnp.copy, first)
        notes = witnesses[chain]
        state = runner.run(chain, replace(state, rng_key=key), partial(keep, notes), notes)
        ends.append(summary(state))
        check_survived(ends[-1].tally)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *ends), witnesses


def _find(plan: Plan, number: int) -> Found:
    """A mode's first job. A resumed run repeats all of it but the training."""
    kernel, schedule = plan.kernel, plan.schedule
    with plan.job(number) as job:
        if job and (run := _mode_jobs.read_finished(job, number)):
            return Found(number, run.region, run.sigma, None)
        seed = plan.seeds[number](job)
    key, kwargs = jax.random.fold_in(plan.key, number), {**plan.kwargs, **seed.kwargs}
    with heartbeat(f"{plan.name(number)}: finding the region", shown=plan.progress_bar):
        start = kernel._start(
            key,
            schedule.num_warmup,
            seed.init_params,
            plan.args,
            kwargs,
            seed.center,
            run_of(schedule),
        )
        start = plan.prepare(start, seed) if plan.prepare else start
        region, sigma = jax.tree.map(np.array, (start.state.region, start.state.fit.sigma))
        evidence = None
        if plan.evidence:
            evidence = _log_evidence(kernel, kernel._density(start.state, plan.args, kwargs), start)
    return Found(number, region, sigma, (start.state, seed.kwargs, evidence))


def _sample(plan: Plan, found: Found) -> ModeRun:
    """A distinct mode's second job. With a checkpoint, its groups stay there."""
    number, schedule = found.number, plan.schedule
    with plan.job(number) as job:
        if job and (run := _mode_jobs.read_finished(job, number, found.region)):
            return run
        first, own, evidence = found.start
        density = plan.kernel._density(first, plan.args, {**plan.kwargs, **own})
        draws = Draws((plan.chains_per_mode, schedule.kept), job)
        total = plan.chains_per_mode * schedule.length
        with tqdm(total=total, desc=plan.name(number), disable=not plan.progress_bar) as bar:
            end, witnesses = _run_chains(plan, density, first, draws, bar)

        def export(kept: Record, window: slice) -> tuple[Groups, Any]:
            stats = _report.sample_stats(kept.pop("sample_stats"))
            groups, score = plan.finish(Chains(number, density, kept, end, window))
            return groups | {"sample_stats": stats}, score

        groups, score = export_draws(draws, MODE_DRAWS, export, plan.derived_bytes)
        score = evidence if plan.evidence else score
        run = ModeRun(groups, found.region, found.sigma, [number], witnesses, score)
        if job:
            _mode_jobs.save_finished(job, run)
            job.remove(*CHAIN_FILES)
        return run


class Resumable(NamedTuple):
    """The folder that a call was given as its checkpoint, and what identifies that call."""

    folder: PathLike
    call: str
    fingerprint: Fingerprint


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
    count = len(plan.seeds) * plan.chains_per_mode * plan.schedule.kept
    # Twice, because joining the modes copies them.
    size, what = 2 * count * bytes_per_draw, f"Keeping {count:,} draws"

    def runs(checkpoint: Checkpoint | None) -> list[ModeRun]:
        shared = replace(
            plan, checkpoint=checkpoint, progress_bar=plan.progress_bar and executor is None
        )
        return _mode_jobs.run_modes(
            _find,
            _sample,
            shared,
            len(plan.seeds),
            executor=executor,
            progress_bar=plan.progress_bar,
        )

    if resumable is None:
        check_fits(size, what, f"{remedy} With checkpoint=FOLDER, draws go to the disk.")
        return join(runs(None))
    with opened(*resumable) as checkpoint:
        if not checkpoint.has(RESULT):
            checkpoint.check_room(size, what)
            _mode_jobs.write_mixture(checkpoint, runs(checkpoint), join)
        return _mode_jobs.read_mixture(checkpoint)
