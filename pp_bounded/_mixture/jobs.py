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
from pp_bounded._placement.fit import StartError
from pp_bounded._placement.region import Region
from pp_bounded._run.checkpoint import FINISHED, RESULT, Checkpoint
from pp_bounded._run.jobs import Workers
from pp_bounded._run.store import CHAIN_FILES
from pp_bounded._sampler.scale import Scale

from .join import Groups, ModeRun, warn_of_lost_mode
from .modes import coincide

MODE_DRAWS = "draws.nc"


class Found(NamedTuple):
    """A mode's region, on the host, and whatever its back end needs to start the chains."""

    number: int
    region: Region
    sigma: np.ndarray
    start: Any
    evidence: float | None = None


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
) -> list[ModeRun]:
    """Find each mode, and sample those that coincide with no earlier one that was kept.

    A mode that fails is reported and left out, unless all do.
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
        for numbers in [[n] for n in range(count)] if executor is None else [list(range(count))]:
            found = successes(find, {n: n for n in numbers}, "finding the regions")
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
    for number, region, sigma, *_ in found:
        twins = (n for n, other in distinct.items() if coincide(region.center, sigma, *other))
        heads[number] = next(twins, number)
        if heads[number] == number:
            distinct[number] = (region.center, sigma)
    return heads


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
        pairs = zip(runs, parts, strict=True)
        joined = join([replace(run, groups=outline(part, 1)) for run, part in pairs])
        draws = growing(parts[0])["sample_stats"]["draw"].variable
        whole = outline(joined, draws.size)
        whole |= {name: group.assign_coords(draw=draws) for name, group in growing(whole).items()}
        chains = np.cumsum([0, *(len(run.witnesses) for run in runs)]).tolist()
        write_filled(checkpoint, RESULT, whole, zip(chains, [0] * len(runs), parts, strict=False))
    finally:
        for part in parts:
            netcdf.close(part)


def read_mixture(checkpoint: Checkpoint) -> Groups:
    """The result, still in its file. Once that is known to be sound, the modes' copies go."""
    groups = checkpoint.read(RESULT).groups
    checkpoint.remove(*(f"mode-*/{name}" for name in (FINISHED, MODE_DRAWS, *CHAIN_FILES)))
    return groups
