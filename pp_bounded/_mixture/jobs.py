"""The modes of a mixture as jobs, with the same outcome wherever and in whatever order they run."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._io import netcdf
from pp_bounded._io.windows import growing, outline, write_filled
from pp_bounded._placement.cell import Cell
from pp_bounded._placement.faults import StartError
from pp_bounded._placement.region import Region
from pp_bounded._run.checkpoint import FINISHED, RESULT, Checkpoint
from pp_bounded._run.jobs import Workers
from pp_bounded._run.store import CHAIN_FILES
from pp_bounded._sampler.scale import Scale

from .join import Groups, ModeRun, warn_of_lost_mode
from .modes import coincide
from .partition import Peak, cells_of

MODE_DRAWS = "draws.nc"


class Found(NamedTuple):
    """A mode's region, on the host, and whatever its second job needs to start the chains.

    Where the space is divided among the modes, its ``peak`` claims a part and ``cell`` is that
    part. ``is_mode`` is false if the search found no mode.
    """

    number: int
    region: Region
    sigma: np.ndarray
    start: Any
    evidence: float | None = None
    peak: Peak | None = None
    is_mode: bool = True
    cell: Cell | None = None


def mode_folder(number: int) -> str:
    return f"mode-{number + 1}"


def run_modes(
    find: Callable[[Any, int], Found],
    sample: Callable[[Any, Found], ModeRun],
    shared: Any,
    count: int,
    *,
    executor: Executor | None,
    progress_bar: bool,
    partitioned: bool = False,
) -> list[ModeRun]:
    """Find each mode, and sample those that coincide with no earlier one that was kept.

    A mode that fails is reported and left out, unless all do. If the space is ``partitioned``
    among the modes, all are found before any is sampled.
    """
    runs: list[ModeRun] = []
    failures: dict[int, Exception] = {}

    with Workers(executor, shared) as workers:

        def successes(function: Any, jobs: dict[int, Any], stage: str) -> dict[int, Any]:
            outcomes = workers.run(partial(_attempt, function), jobs)
            hidden = executor is None or not progress_bar
            done = dict(tqdm(outcomes, stage, len(jobs), unit="mode", disable=hidden))
            failures.update({n: one for n, one in done.items() if isinstance(one, Exception)})
            return {n: done[n] for n in jobs if n not in failures}

        # Here one at a time, so that only one mode's state is in memory.
        singly = executor is None and not partitioned
        for numbers in [[n] for n in range(count)] if singly else [list(range(count))]:
            found = successes(find, {n: n for n in numbers}, "finding the regions")
            found = _with_cells(found) if partitioned else found
            sampled: dict[int, ModeRun] = {}
            while True:
                # A failure frees the modes that were to be merged with it.
                alive = [one for n, one in found.items() if n not in failures]
                heads = _heads(runs, alive)
                jobs = {n: found[n] for n, head in heads.items() if n == head and n not in sampled}
                if not jobs:
                    break
                sampled |= successes(sample, jobs, "sampling")
            for number, head in heads.items():
                if number == head:
                    runs.append(sampled[number])
                    continue
                next(run for run in runs if run.members[0] == head).members.append(number)
                if progress_bar:
                    _note(f"mode {number + 1} of {count}: the same as mode {head + 1}")
            del found, alive, jobs
    if not runs:
        raise failures[min(failures)]
    for number in sorted(failures):
        warn_of_lost_mode(number + 1, failures[number])
    return runs


def _note(text: str) -> None:
    tqdm(desc=text, bar_format="{desc}").close()


def _attempt(function: Callable[[Any, Any], Any], shared: Any, job: Any) -> Any:
    try:
        return function(shared, job)
    except (StartError, FloatingPointError) as error:
        # Without its traceback, which would keep the mode's arrays alive.
        return error.with_traceback(None)


def _heads(runs: Sequence[ModeRun], found: Sequence[Found]) -> dict[int, int]:
    """For each found mode, the first distinct one with which it coincides: maybe itself."""
    distinct = {run.members[0]: (run.region.center, run.sigma) for run in runs}
    heads = {}
    for one in found:
        own = one.region.center, one.sigma
        twins = (n for n, other in distinct.items() if not one.is_mode or coincide(*own, *other))
        heads[one.number] = next(twins, one.number)
        if heads[one.number] == one.number:
            distinct[one.number] = own
    return heads


def _with_cells(found: dict[int, Found]) -> dict[int, Found]:
    """Each with the cell of its distinct mode. A search that found none joins the first."""
    ordered = sorted(found.values(), key=lambda one: not one.is_mode)
    heads = _heads((), ordered)
    peaks = {n: peak for n in heads.values() if (peak := found[n].peak) is not None}
    cells = dict(zip(peaks, cells_of(list(peaks.values())), strict=True)) if len(peaks) > 1 else {}
    return {one.number: one._replace(cell=cells.get(heads[one.number])) for one in ordered}


def save_finished(job: Checkpoint, run: ModeRun) -> None:
    """Mark a mode as finished, once its groups are in ``MODE_DRAWS``.

    These names are part of the format: unlike a chain's state, every later release reads them. A
    region of another shape than a ``Scale`` is not stored, but found again.
    """
    center, shape, radius = run.region
    arrays = {"sigma": run.sigma, "witnesses": run.witnesses, "score": run.score}
    if type(shape) is Scale:
        arrays |= {
            "center": center,
            "factor": shape.factor,
            "inverse": shape.inverse,
            "radius": radius,
        }
    job.write_arrays(FINISHED, {"mode": {k: v for k, v in arrays.items() if v is not None}})


def read_finished(job: Checkpoint, number: int, region: Region | None = None) -> ModeRun | None:
    """A finished mode, whose groups stay in their file; None too while its region is not known."""
    if not (job.has(FINISHED) and job.has(MODE_DRAWS)):
        return None
    mode = job.read_arrays(FINISHED)[0]["mode"]
    if "factor" in mode:
        region = Region(mode["center"], Scale(mode["factor"], mode.get("inverse")), mode["radius"])
    if region is None:
        return None
    return ModeRun({}, region, mode["sigma"], [number], mode["witnesses"], mode.get("score"))


def write_mixture(
    checkpoint: Checkpoint, runs: Sequence[ModeRun], join: Callable[[list[ModeRun]], Groups]
) -> None:
    """Join the finished modes' files into the result, a block at a time."""
    jobs = [checkpoint.inner(mode_folder(run.members[0])) for run in runs]
    parts: list[Groups] = []
    try:
        parts += (job.read(MODE_DRAWS).groups for job in jobs)
        # A mode that was begun in format 1 has no energy among its statistics.
        common = [n for n in parts[0]["sample_stats"] if all(n in p["sample_stats"] for p in parts)]
        alike = [part | {"sample_stats": part["sample_stats"][common]} for part in parts]
        pairs = zip(runs, alike, strict=True)
        joined = join([replace(run, groups=outline(part, 1)) for run, part in pairs])
        draws = growing(parts[0])["sample_stats"]["draw"].variable
        whole = outline(joined, draws.size)
        whole |= {name: group.assign_coords(draw=draws) for name, group in growing(whole).items()}
        chains = np.cumsum([0, *(len(run.witnesses) for run in runs)]).tolist()
        write_filled(checkpoint, RESULT, whole, zip(chains, [0] * len(runs), alike, strict=False))
    finally:
        for part in parts:
            netcdf.close(part)


def read_mixture(checkpoint: Checkpoint) -> Groups:
    """The result, still in its file. Once that is known to be sound, the modes' copies go."""
    groups = checkpoint.read(RESULT).groups
    checkpoint.remove(*(f"mode-*/{name}" for name in (FINISHED, MODE_DRAWS, *CHAIN_FILES)))
    return groups
