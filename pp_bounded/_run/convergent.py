"""What ``sample`` does under either host: run chains side by side until they have mixed."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from operator import itemgetter
from typing import Any

import joblib
import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._host import STRETCH, Host
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.export import Finished, groups_of_finished
from pp_bounded._io.groups import Request, Summary, stacked
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded._progress import heartbeat, late_bars
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler

from .checkpoint import Checkpoint, opened
from .driver import last_state
from .fingerprint import Fingerprint
from .jobs import Workers, checked_executor
from .mixing import MAX_R_HAT, Mixing, mixing_of_draws
from .schedule import Schedule
from .store import Journal, Record, joined

MAX_SAMPLES = 20_000

_SLICE_SECONDS = 0.25

Advance = Callable[[list[Any], int], list[tuple[Any, Record]]]
"""From each chain's state and a number of draws, each chain's new state and those draws."""


class SamplingWarning(UserWarning):
    """``sample`` ended with chains that have not mixed, or with divergences."""


@dataclass(frozen=True)
class Goal:
    """How many chains run, for how long at least and at most, and the ESS that ends them."""

    num_chains: int
    num_warmup: int
    num_samples: int
    max_samples: int
    ess: int

    @classmethod
    def of(cls, chains: int, warmup: int, least: int, most: int | None, ess: int) -> "Goal":
        least = whole("num_samples", least)
        most = max(least, MAX_SAMPLES) if most is None else whole("max_samples", most, least)
        counts = whole("num_chains", chains), whole("num_warmup", warmup, 0), least, most
        return cls(*counts, whole("ess", ess))

    def met_by(self, mixing: Mixing | None) -> bool:
        return mixing is not None and mixing.r_hat < MAX_R_HAT and mixing.least >= self.ess

    def longer(self, count: int, mixing: Mixing | None) -> int:
        """The length to try after chains of ``count`` draws fell short."""
        factor = 2.0
        if mixing is not None:
            factor = max(1.15 * self.ess / mixing.least, 1.2 if mixing.r_hat < MAX_R_HAT else 2)
        return min(math.ceil(count * min(factor, 8)), self.max_samples)


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """``sample``'s spare keywords: those for the kernel, and those that choose groups."""
    known = {field.name for field in fields(Options)}
    known |= {"potential_fn", "center", "init_strategy", "forward_mode_differentiation"}
    own = {name: value for name, value in keywords.items() if name in known}
    return own, {name: value for name, value in keywords.items() if name not in known}


def _job(shared: tuple[Host, Sampler], job: tuple[int, Any, int]) -> tuple[Any, Record]:
    (host, sampler), (number, state, count) = shared, job
    with (host := host.for_mode(number)).setting():
        return host.collector(sampler, state)(state, count)


def _each(function: Callable[[np.ndarray], np.ndarray], record: Record) -> Record:
    return {s: {name: function(a) for name, a in part.items()} for s, part in record.items()}


class _Chains:
    """All the chains, which advance together. Their draws go to memory, or to a checkpoint."""

    def __init__(
        self, advance: Advance, num_warmup: int, checkpoint: Checkpoint | None, bar: Any
    ) -> None:
        self._advance, self._num_warmup, self._bar = advance, num_warmup, bar
        self._checkpoint = checkpoint
        self._journal: Journal | None = None
        self._blocks: list[Record] = []
        self._slice = STRETCH
        self.done = 0

    def _open(self, like: Mapping[str, Any]) -> Journal:
        assert self._checkpoint is not None
        self._journal = Journal(self._checkpoint, 0, like)
        return self._journal

    def _keep(self, block: Record, count: int) -> None:
        if self._journal is None:
            self._blocks.append(block)
            return
        for draw in range(count):
            self._journal.draws.append(_each(itemgetter(np.s_[:, draw]), block))

    def _steps(self, length: int, done: int, states: list[Any]) -> Iterator[tuple[int, Any]]:
        """In slices long enough to hide their overhead. The draws do not depend on them."""
        self.done = max(done, self.done)
        self._bar.update(self.done - self._bar.n)
        while self.done < length:
            count = min(self._slice - self.done % STRETCH, length - self.done)
            began = time.perf_counter()
            states, records = map(list, zip(*self._advance(states, count), strict=True))
            pace = _SLICE_SECONDS * count / (time.perf_counter() - began)
            self._slice = STRETCH * max(int(min(pace, 8 * self._slice)) // STRETCH, 1)
            self.done += count
            if (kept := min(self.done - self._num_warmup, count)) > 0:
                self._keep(_each(itemgetter(np.s_[:, -kept:]), stacked(records)), kept)
            self._bar.set_description("sampling" if kept > 0 else "warm-up", refresh=False)
            self._bar.update(count)
            yield self.done, states

    def run(self, host: Host, states: list[Any], count: int) -> tuple[list[Any], Record]:
        """Go on until each chain has ``count`` draws, and give those as (chain, draw, …)."""
        self._bar.total = length = self._num_warmup + count
        journal_for = self._open if self._checkpoint else None
        states = last_state(host.codec, partial(self._steps, length), states, length, journal_for)
        if self._journal is not None:
            return states, _each(
                lambda a: a.swapaxes(0, 1).copy(), self._journal.draws.read(slice(0, count))
            )
        self._blocks = [joined(self._blocks, 1)]
        return states, self._blocks[0]


@dataclass(frozen=True)
class Sampling:
    """One call of ``sample``. Each chain has its own search, from its entry in ``starts``.

    ``threaded`` says that the host's compiled chains can run in threads of this process.
    """

    host: Host
    options: Options
    goal: Goal
    center: Any
    starts: list[Any]
    request: Request
    threaded: bool

    def _first_states(self, sampler: Sampler) -> list[Any]:
        states, schedule = [], Schedule(self.goal.num_warmup, 1)
        for number, start in enumerate(self.starts):
            with (host := self.host.for_mode(number)).setting():
                placement = host.place(self.options, self.center, start, starting=True)
                with host.chain(sampler, placement, schedule, 0, 1) as chain:
                    states.append(chain.state)
        return states

    def _advance(
        self, sampler: Sampler, like: Any, executor: Executor | None, exits: ExitStack
    ) -> Advance:
        if self.threaded and executor is None:
            pool = exits.enter_context(
                ThreadPoolExecutor(min(joblib.cpu_count(), len(self.starts)))
            )
            collect = self.host.collector(sampler, like)
            return lambda states, count: list(pool.map(collect, states, [count] * len(states)))
        workers = exits.enter_context(Workers(executor, (self.host, sampler)))

        def advance(states: list[Any], count: int) -> list[tuple[Any, Record]]:
            jobs = {number: (number, state, count) for number, state in enumerate(states)}
            done = dict(workers.run(_job, jobs))
            return [done[number] for number in jobs]

        return advance

    def _check_fits(self, count: int) -> None:
        size = self.host.density.stored_bytes() + self.request.derived_bytes(self.host)
        total = count * self.goal.num_chains
        remedy = "Lower num_samples and max_samples, or thin the draws under MCMC."
        check_fits(2 * total * size, f"Keeping {total:,} draws", remedy)

    def run(
        self, *, executor: Any, checkpoint: PathLike | None, progress_bar: bool, **given: Any
    ) -> InferenceData:
        """``given`` has the user's other arguments, to identify the call."""
        host, goal, sampler = self.host, self.goal, Sampler.of(self.options)
        executor, count, folder = checked_executor(executor), goal.num_samples, None
        self.request.check(host.density.structure, host.density.slices)
        self._check_fits(count)
        with ExitStack() as exits, late_bars(shown=progress_bar):
            if checkpoint is not None:
                settings = host.identity(
                    **given, **vars(self.options), **vars(goal), center=self.center
                )
                fingerprint = Fingerprint(settings, {"the model": host.probe()}, {})
                folder = exits.enter_context(opened(checkpoint, "sample", fingerprint))
            with heartbeat("Finding the mode and its curvature", shown=progress_bar):
                states = self._first_states(sampler)
                advance = self._advance(sampler, states[0], executor, exits)
            bar = exits.enter_context(tqdm(desc="warm-up", disable=not progress_bar))
            chains = _Chains(advance, goal.num_warmup, folder, bar)
            while True:
                with host.setting():
                    states, record = chains.run(host, states, count)
                draws, stats = record["posterior"], record["sample_stats"]
                latent = {name: draws[name] for name in host.density.slices}
                mixing = mixing_of_draws(stats["potential_energy"], latent)
                if mixing is not None:
                    bar.set_postfix_str(f"R-hat={mixing.r_hat:.3f}, ESS={mixing.least:.0f}")
                if goal.met_by(mixing) or count == goal.max_samples:
                    break
                try:
                    self._check_fits(longer := goal.longer(count, mixing))
                except MemoryError:
                    break
                count = longer
        summary = stacked([host.to_numpy(Summary.of(state)) for state in states])
        with late_bars(shown=progress_bar):
            finished = Finished(host, draws, stats, self.options, summary)
            groups = groups_of_finished(finished, self.request)
        _warn(goal, count, mixing, int(groups["region"]["divergences"].sum()))
        return assemble(groups)


def _warn(goal: Goal, count: int, mixing: Mixing | None, divergences: int) -> None:
    faults = []
    if not goal.met_by(mixing):
        found = "too few of them differ to judge"
        if mixing is not None:
            found = (
                f"R-hat is {mixing.r_hat:.3f}, and the ESS of {mixing.site} is {mixing.least:.0f}"
            )
        limit = "max_samples" if count == goal.max_samples else "the memory"
        faults.append(
            f"The chains have not mixed in the {count:,} draws that {limit} allows: {found}."
        )
    if divergences:
        faults.append(f"{divergences} proposals diverged, so a narrow part may have been missed.")
    if faults:
        text = " ".join([*faults, "pp_bounded.diagnose says what to change."])
        warnings.warn(text, SamplingWarning, stacklevel=4)
