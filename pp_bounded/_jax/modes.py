"""Sampling the modes of a mixture, one after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.util import identity
from tqdm.auto import tqdm

from pp_bounded import _report
from pp_bounded._fit import StartError
from pp_bounded._jax import runner
from pp_bounded._jax.density import Density
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.start import Start
from pp_bounded._jax.state import BoundedMALAState
from pp_bounded._memory import check_fits
from pp_bounded._mixture import Groups, ModeRun, warn_of_lost_mode
from pp_bounded._modes import coincide
from pp_bounded._weights import log_mass_inside

_WITNESS_VALUES = 2**22


class Seed(NamedTuple):
    """One requested mode: its centre or the start of its search, and the model's arguments."""

    center: Any
    init_params: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Chains(NamedTuple):
    """What was kept of one mode's chains. Every leaf has a leading chain axis.

    ``state`` holds only what describes the region and the chains' course.
    """

    number: int
    density: Density
    kept: Any
    state: BoundedMALAState


@dataclass(frozen=True)
class Plan:
    """How to sample each mode.

    ``keep`` maps a state to the arrays to store for it. ``finish`` turns a mode's chains into
    groups, and a score for stacking. Either may raise ``FloatingPointError`` to give the mode up.
    ``prepare`` may change a mode's first state.
    """

    kernel: BoundedMALA
    schedule: runner.Schedule
    chains_per_mode: int
    evidence: bool
    progress_bar: bool
    keep: Callable[[Density, BoundedMALAState], Any]
    finish: Callable[[Chains], tuple[Groups, Any]]
    prepare: Callable[[BoundedMALAState], BoundedMALAState] = identity


def _log_evidence(kernel: BoundedMALA, density: Density, start: Start) -> float:
    """The Laplace approximation to the mass of the posterior inside the region."""
    region, factor = start.state.region, np.asarray(start.laplace.factor, float)
    terms = kernel._binder.jit("terms", Density.terms)(density, region.center)
    if start.laplace.dense:
        log_volume, widths = np.linalg.slogdet(factor)[1], np.linalg.svdvals(factor)
    else:
        log_volume, widths = np.log(factor).sum(), factor
    variances = np.ones_like(widths) if kernel._options.ellipsoid else widths**2
    gaussian = log_volume + widths.size / 2 * np.log(2 * np.pi)
    inside = log_mass_inside(variances, float(region.radius))
    return float(gaussian + inside - np.asarray(terms, float).sum())


def _summary(state: BoundedMALAState) -> BoundedMALAState:
    """A copy on the host of the parts that are reported; the rest is several times the weights."""
    unused: Any = None
    region = state.region._replace(shape=unused)
    state = replace(state, z=None, rng_key=unused, point=unused, metric=unused, window=None)
    return jax.tree.map(np.array, replace(state, region=region))


def _run_chains(
    plan: Plan, number: int, density: Density, first: BoundedMALAState, bar: Any
) -> tuple[Chains, dict[str, np.ndarray], np.ndarray]:
    """A mode's chains, their statistics, and a few of their positions."""
    kernel, shape = plan.kernel, (plan.chains_per_mode, plan.schedule.kept)
    count = min(max(_WITNESS_VALUES // density.layout.size, 1), 200, shape[1])
    watched = np.linspace(shape[1] - 1, 0, count).astype(int).tolist()
    witnesses = np.empty((shape[0], count, density.layout.size), density.layout.dtype)
    keys = jax.random.split(first.rng_key, shape[0])
    stores: Any = None
    ends = []
    for chain, key in enumerate(keys):
        state = first if chain == shape[0] - 1 else jax.tree.map(jnp.copy, first)
        states = runner.draws(kernel, density, replace(state, rng_key=key), plan.schedule, bar)
        for draw, state in enumerate(states):
            stats = {name: getattr(state, name) for name in kernel.default_fields[1:]}
            values = (plan.keep(density, state), stats)
            if stores is None:
                stores = jax.tree.map(lambda a: np.empty(shape + a.shape, a.dtype), values)
            for store, value in zip(*map(jax.tree.leaves, (stores, values)), strict=True):
                store[chain, draw] = value
            if draw in watched:
                witnesses[chain, watched.index(draw)] = density.layout.flatten(state.z)
        ends.append(_summary(state))
        if (share := float(ends[-1].tally.mean("diverging"))) > 0.5:
            raise FloatingPointError(
                f"Its chain blew up: {share:.0%} of the proposals diverged. Lower the step size."
            )
    kept, stats = stores
    end = jax.tree.map(lambda *leaves: np.stack(leaves), *ends)
    return Chains(number, density, kept, end), stats, witnesses


def check_memory(schedule: runner.Schedule, chains: int, bytes_per_draw: int, remedy: str) -> None:
    count = chains * schedule.kept
    # Twice, because joining the modes copies them.
    check_fits(2 * count * bytes_per_draw, f"Keeping {count:,} draws", remedy)


def _sample_mode(
    plan: Plan, key: jax.Array, number: int, seed: Seed, runs: list[ModeRun], modes: int
) -> None:
    """Add this mode to ``runs``, as a new one or as a member of one with which it coincides."""
    kernel, schedule = plan.kernel, plan.schedule
    total, name = plan.chains_per_mode * schedule.run.length, f"mode {number + 1} of {modes}"
    with tqdm(total=total, desc=name, disable=not plan.progress_bar) as bar:
        bar.set_postfix_str("finding the region")
        start = kernel._start(
            key, schedule.num_warmup, seed.init_params, seed.args, seed.kwargs, seed.center,
            schedule.run,
        )  # fmt: skip
        start = start._replace(state=plan.prepare(start.state))
        region, sigma = jax.tree.map(np.array, (start.state.region, start.state.fit.sigma))
        for run in runs:
            if coincide(region.center, sigma, run.region.center, run.sigma):
                bar.set_postfix_str(f"the same as mode {run.members[0] + 1}")
                run.members.append(number)
                return
        density = kernel._density(start.state, seed.args, seed.kwargs)
        evidence = _log_evidence(kernel, density, start) if plan.evidence else None
        state = start.state
        del start
        chains, stats, witnesses = _run_chains(plan, number, density, state, bar)
    groups, score = plan.finish(chains)
    groups["sample_stats"] = _report.sample_stats(stats)
    score = evidence if plan.evidence else score
    runs.append(ModeRun(groups, region, sigma, [number], witnesses, score))


def sample_modes(plan: Plan, key: jax.Array, seeds: Sequence[Callable[[], Seed]]) -> list[ModeRun]:
    """Sample each distinct mode. One that fails is reported and left out, unless all do.

    A seed is made when its turn comes, because that can mean training a net, which can fail.
    """
    runs: list[ModeRun] = []
    failures: dict[int, Exception] = {}
    for number, seed in enumerate(seeds):
        try:
            _sample_mode(plan, jax.random.fold_in(key, number), number, seed(), runs, len(seeds))
        except (StartError, FloatingPointError) as error:
            # Without its traceback, which would keep the mode's arrays alive.
            failures[number] = error.with_traceback(None)
    if not runs:
        raise next(iter(failures.values()))
    for number, failure in failures.items():
        warn_of_lost_mode(number + 1, failure)
    return runs
