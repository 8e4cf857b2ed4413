"""The one driver, behind ``sample`` and ``sample_mixture``: warm up, draw, weigh, and export."""

import math
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import PathLike
from pp_bounded._ensemble.causes import MOST_ROUNDING, TooCoarse
from pp_bounded._ensemble.centring import Centring
from pp_bounded._ensemble.chains import Chains
from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._ensemble.walk import Walk, expecting
from pp_bounded._io import migrations
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._memory import check_fits
from pp_bounded._mixture.cells import Cell
from pp_bounded._mixture.gaussians import Gaussian
from pp_bounded._progress import heartbeat, late_bars
from pp_bounded._sampler.correction import Point
from pp_bounded._sampler.low_rank import LowRank
from pp_bounded._sampler.region import Fit, Placement, Region
from pp_bounded._sampler.scale import Scale
from pp_bounded._sampler.state import FIELDS
from pp_bounded._sampler.transition import Dynamics, Pace

from . import borders
from .call import Call
from .checkpoint import RESULT, Checkpoint, opened, releases
from .diagnosis import SamplingWarning, faults_of
from .jobs import Workers, checked_executor
from .modes import Modes
from .places import Place, State, give_up
from .result import Mixture, Stratum, rows_of
from .store import Draws, Journal, deferred_interrupt

TURN = threading.RLock()
"""Held for a whole call, since all threads share the hosts' handlers and torch's generator."""

_LIGHT_DRAWS = 256

_SAVED = (
    State, Place, Gaussian, Placement, Region, Fit, Scale, LowRank, Chains, Centring, Pace, Point,
)  # fmt: skip


class _Job(NamedTuple):
    """Some more draws of one mode's chains."""

    chains: Chains
    dynamics: Dynamics
    cell: Cell | None
    generator: np.random.Generator
    length: int
    thinning: int


def _gives(density: Batched, positions: np.ndarray, potential: np.ndarray) -> bool:
    """A few chains may be in a tail where rounding is coarser than among the rest."""
    return bool(np.isclose(density.at(positions)[0], potential, rtol=1e-4, atol=1e-2).mean() > 0.8)


def _drawn(shared: tuple[Call, Any], job: _Job) -> tuple[Chains, np.ndarray, np.ndarray]:
    (call, tick), chains = shared, job.chains
    with call.host.setting(), np.errstate(all="ignore"):
        density = call.density()
        exact = job.dynamics.correction.sees_all_data and chains.rounding < MOST_ROUNDING
        if exact and not _gives(density, chains.positions, chains.point.terms.sum(1)):
            raise ValueError(
                "The model does not give the densities that it gave for these chains before. If "
                "it runs on a worker, pass as arguments whatever it reads that has changed since "
                "its module was imported. If it has a checkpoint, give another folder."
            )
        walk = Walk(density, job.dynamics, job.generator, job.cell, tick or int)
        chains, block = walk(chains, job.length, job.thinning)
        return chains, *rows_of(chains, block, density.temperature)


class _Run:
    """A call's modes and their draws."""

    def __init__(self, call: Call, folder: Checkpoint | None, bar: tqdm) -> None:
        self.call, self.folder, self.bar = call, folder, bar
        self.journal = Journal(folder, _SAVED) if folder else None
        state = self.journal.read() if self.journal else None
        if state and state.final and not call.final:
            raise TooCoarse
        void = state and call.final and not state.final
        with heartbeat("Looking for modes", shown=not bar.disable):
            self.modes = Modes(call, None if void else state, bar.update)
        # Before the files of the void draws are emptied.
        if self.journal and void:
            self.journal.save(self.modes.state)
        self.strata: dict[int, Stratum] = {}

    def _stratum(self, number: int) -> Stratum:
        place, density = self.modes.state.places[number], self.modes.density
        path = self.folder.folder / f"mode-{number + 1}.draws" if self.folder else None
        if path and not path.exists():
            place.mark, place.sums = (0, 0), None
        assert place.chains is not None
        goal, shape = self.call.goal, (place.chains.width, density.size + len(FIELDS))
        draws = Draws(shape, density.dtype, path, place.mark)
        few = min(max(math.ceil(goal.slight * goal.num_samples), _LIGHT_DRAWS), goal.num_samples)
        length = few if place.light else goal.num_samples
        return Stratum(number, place, draws, length, goal.thinning or place.chains.thinning)

    def _inherit(self) -> None:
        """Put the draws of an earlier release's chains first, in the modes where they lie."""
        assert self.folder is not None
        host = self.call.host
        for chain, draws, stats in migrations.earlier_chains(self.folder.folder, self.folder.read):
            latent = {name: draws[name][None] for name in host.density.slices}
            free = latent | (dict(host.unconstrain(latent)) if host.constrained else {})
            positions = np.hstack([free[n].reshape(free[n].shape[1], -1) for n in latent])
            energy = stats["potential_energy"][-8:] / host.density.temperature
            comparable = self.call.options.exact and not self.call.final
            if comparable and not _gives(self.modes.density, positions[-8:], energy):
                raise ValueError(f"The checkpoint {self.folder.folder} is of another model.")

            far = {
                n: np.median(s.place.gaussian.distance(positions)) for n, s in self.strata.items()
            }
            stratum = self.strata[min(far, key=far.__getitem__)]
            rows = np.column_stack(
                [positions, *(stats.get(n, 0 * stats["distance"]) for n in FIELDS)]
            )
            stratum.draws.earlier[chain] = rows
            stratum.length = max(stratum.length, len(rows))
        if any(stratum.draws.earlier for stratum in self.strata.values()):
            warnings.warn(
                f"An earlier release began the checkpoint {self.folder.folder}. Its draws are "
                "kept, and the chains go on under this release's sampler.",
                stacklevel=2,
            )

    def _job(self, stratum: Stratum) -> _Job | None:
        """The next block is as long as can be, since chains wait for each other at its end."""
        number, chains, draws = stratum.number, stratum.chains, stratum.draws
        needed = draws.needed(self.call.goal.num_chains, stratum.length)
        if needed <= draws.made:
            return None
        draws.reserve(needed)
        width, thinning = chains.width, stratum.thinning
        most = min(
            self.modes.density.room // (2 * chains.point.offset.size),
            max(512 * width / chains.turns / thinning, 16),
        )
        count, cell = int(min(needed - draws.made, max(most, 1))), self.modes.cell(number)
        chains = expecting(chains, self.modes.density, (needed - draws.made) * thinning)
        generator = self.modes.generator(number, 7, draws.made)
        return _Job(chains, self.modes.dynamics(number), cell, generator, count, thinning)

    def _filled(self, workers: Workers, *, remote: bool) -> Iterator[None]:
        """Draw until each mode has its length."""
        num_chains = self.call.goal.num_chains
        self.bar.total = self.bar.n + sum(
            max(one.draws.needed(num_chains, one.length) - one.draws.made, 0)
            * one.thinning
            * one.chains.width
            for one in self.strata.values()
        )
        while jobs := {n: job for n, one in self.strata.items() if (job := self._job(one))}:
            for number, (chains, rows, sums) in workers.run(_drawn, jobs):
                place, draws = self.strata[number].place, self.strata[number].draws
                draws.append(rows)
                place.chains, place.mark = chains, draws.mark
                place.sums = sums if place.sums is None else place.sums + sums
                self.bar.update(remote * chains.width * jobs[number].length * jobs[number].thinning)
                yield

    def _drop_exploded(self) -> None:
        for number, stratum in list(self.strata.items()):
            if (share := stratum.mean("diverging").mean()) > 0.5 and self.call.wanted.listed:
                error = FloatingPointError(
                    f"Its chain blew up: {share:.0%} of the proposals diverged. Lower the step "
                    "size."
                )
                give_up(self.call, stratum.place.members, error, last=len(self.strata) == 1)
                del self.strata[number]

    def steps(self, executor: Executor | None) -> Iterator[Mixture | None]:
        """Yields None wherever the state can be saved, and in the end the result."""
        bar = self.bar
        yield None
        bare = self.call._replace(request=Request(), held_out=None)
        shared = bare, bar.update if executor is None else None
        with Workers(executor, shared) as workers:
            while True:
                yield from self.modes.warm_up()
                self.strata = {number: self._stratum(number) for number in self.modes.state.modes}
                if self.folder:
                    self._inherit()
                mixture = yield from self._mixed(workers, remote=executor is not None)
                with heartbeat("Checking the modes' borders", shown=not bar.disable):
                    if not (mixture.underrated or borders.redrawn(mixture)):
                        break
                for one in mixture.underrated:
                    one.place.chains = one.chains._replace(warm=False)
                    one.place.light = False
                self.modes.state.void_draws()
                # Before the files of the void draws are emptied.
                if self.journal:
                    self.journal.save(self.modes.state)
            yield mixture

    def _mixed(self, workers: Workers, *, remote: bool) -> Generator[None, None, Mixture]:
        self.bar.set_description("sampling", refresh=False)
        while True:
            yield from self._filled(workers, remote=remote)
            self._drop_exploded()
            with heartbeat("Weighing the modes", shown=not self.bar.disable):
                mixture = Mixture.of(self.modes, list(self.strata.values()))
            self.strata = {stratum.number: stratum for stratum in mixture.strata}
            if mixing := mixture.mixing:
                self.bar.set_postfix_str(f"R-hat={mixing.r_hat:.3f}, ESS={mixing.least:.0f}")
            if mixture.underrated or not self._lengthened(mixture):
                return mixture

    def _lengthened(self, mixture: Mixture) -> bool:
        goal, longer = self.call.goal, {}
        for one, weight in mixture.unmixed():
            if not (
                one.chains.coarse or one.chains.runaway.any() or one.length >= goal.max_samples
            ):
                length, thinner = goal.longer(one.length, one.mixing, weight)
                longer[one.number] = replace(one, length=length, thinning=one.thinning * thinner)
        if goal.ess and not any(mixture.unmixed()) and (unsure := mixture.least_sure()):
            length = min(max(unsure.length, 2 * unsure.effort * goal.num_samples), goal.max_samples)
            longer[unsure.number] = replace(
                unsure, length=length, effort=2 * unsure.effort, judged=0
            )
        try:
            _check_room(self.call, sum(one.length for one in longer.values()), None)
        except MemoryError:
            return False
        self.strata |= longer
        return bool(longer)

    def finished(self, executor: Executor | None) -> Mixture:
        """With a checkpoint, the state is saved now and then, at the end, and on Ctrl-C."""
        if self.journal is None:
            return next(filter(None, self.steps(executor)))
        with deferred_interrupt() as pressed:
            for mixture in self.steps(executor):
                if mixture or pressed.is_set() or self.journal.due:
                    self.journal.save(self.modes.state)
                if pressed.is_set():
                    break
        assert mixture is not None
        return mixture


def _check_room(call: Call, length: int, folder: Checkpoint | None) -> None:
    """Twice the result's size, because it is made from the stored rows."""
    count = length * call.goal.num_chains
    size = 2 * count * (call.host.density.stored_bytes() + call.request.derived_bytes(call.host))
    if folder:
        folder.check_room(size, f"Keeping {count:,} draws")
    elif call.wanted.listed:
        remedy = "Raise thinning, or keep fewer draws. With checkpoint=FOLDER, they go to the disk."
        check_fits(size, f"Keeping {count:,} draws", remedy)
    else:
        check_fits(size, f"Keeping {count:,} draws", "Lower num_samples and max_samples.")


def _opened(
    folder: PathLike, call: Call, given: Mapping[str, Any]
) -> AbstractContextManager[Checkpoint]:
    """The lengths of ``sample`` are left out, so that its checkpoint can be taken further."""
    host, options, goal, wanted, request, *_ = call
    traced = f"the model, as read under {', '.join(map(' '.join, releases().items()))}"
    settings = {**given, **vars(options), "num_warmup": goal.num_warmup, traced: [host.program()]}
    output = {}
    if wanted.listed:
        settings["mode_weights"] = wanted.weighting
        output = request.output | {name: settings[name] for name in ("mode_weights", "held_out")}
    function = "sample_mixture" if wanted.listed else "sample"
    return opened(folder, function, host.identity(**settings), {"the model": host.probe()}, output)


def run(
    call: Call, *, executor: Any, checkpoint: PathLike | None, progress_bar: bool, **given: Any
) -> InferenceData:
    """``given`` has the user's other arguments, to identify the call."""
    host, _, goal, wanted, request, *_ = call
    executor, folder = checked_executor(executor), None
    request.check(host.density.structure, host.density.slices)
    with ExitStack() as exits, late_bars(shown=progress_bar), np.errstate(all="ignore"):
        exits.enter_context(host.setting())
        if checkpoint is not None:
            folder = exits.enter_context(_opened(checkpoint, call, given))
        # A mixture's result stays in its checkpoint, so that it may outgrow memory.
        kept = folder if wanted.listed else None
        if kept and kept.has(RESULT):
            return assemble(kept.read(RESULT).groups)
        _check_room(call, goal.num_samples, kept)
        with tqdm(desc="warm-up", unit=" transitions", disable=not progress_bar) as bar:
            try:
                mixture = _Run(call, folder, bar).finished(executor)
            except TooCoarse:
                mixture = None
            if mixture is None:
                call = call.widened(exits)
                _check_room(call, goal.num_samples, kept)
                bar.set_description("warm-up, again")
                mixture = _Run(call, folder, bar).finished(executor)
        if kept:
            mixture.write(kept)
            groups = kept.read(RESULT).groups
            kept.remove("*.draws")
        else:
            groups = mixture.groups(slice(0, mixture.length))
    if faults := [*mixture.shortfalls(), *faults_of(groups["region"])]:
        text = " ".join([*faults, "pp_bounded.diagnose says what to change."])
        warnings.warn(text, SamplingWarning, stacklevel=3)
    return assemble(groups)
