"""A mixture's plan for NumPyro: how one mode is placed, and how its chains run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._mixture.jobs import Found
from pp_bounded._mixture.plan import ModePlan, Ran, Seed
from pp_bounded._mixture.weights import log_evidence
from pp_bounded._run.schedule import check_survived, watched_draws
from pp_bounded._run.store import Draws, Record

from .density import Density
from .kernel import BoundedMALA
from .runner import Runner, repeated, run_of
from .start import Start
from .state import BoundedMALAState


@dataclass(frozen=True, kw_only=True)
class Plan(ModePlan):
    """``prepare`` may change a mode's first state."""

    kernel: BoundedMALA
    key: jax.Array
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    prepare: Callable[[Start, Seed], Start] | None = None

    def place(self, number: int, seed: Seed) -> Found:
        kernel, schedule, kwargs = self.kernel, self.schedule, {**self.kwargs, **seed.kwargs}
        start = kernel._start(
            jax.random.fold_in(self.key, number),
            schedule.num_warmup,
            seed.init_params,
            self.args,
            kwargs,
            seed.center,
            run_of(schedule),
        )
        start = self.prepare(start, seed) if self.prepare else start
        region, sigma = jax.tree.map(np.array, (start.state.region, start.state.fit.sigma))
        evidence = None
        if self.wants_evidence:
            evidence = _log_evidence(kernel, kernel._density(start.state, self.args, kwargs), start)
        return Found(number, region, sigma, (start.state, seed.kwargs), evidence)

    def run_chains(self, found: Found, draws: Draws, bar: Any) -> Ran:
        kernel, (chains, length), (first, own) = self.kernel, draws.shape, found.start
        density = kernel._density(first, self.args, {**self.kwargs, **own})
        watched = watched_draws(length, density.layout.size)
        witnesses = np.zeros((chains, len(watched), density.layout.size), density.layout.dtype)
        advance = advance_of(kernel, density)
        runner = Runner(self.schedule, advance, kernel.get_diagnostics_str, draws, bar)

        def keep(notes: np.ndarray, draw: int, state: BoundedMALAState) -> Record:
            if draw in watched:
                notes[watched.index(draw)] = density.layout.flatten(state.z)
            stats = {name: getattr(state, name) for name in sorted(kernel.default_fields[1:])}
            return self.keep(density, state) | {"sample_stats": stats}

        ends = []
        for chain, key in enumerate(jax.random.split(first.rng_key, chains)):
            state = first if chain == chains - 1 else jax.tree.map(jnp.copy, first)
            notes = witnesses[chain]
            state = runner.run(chain, replace(state, rng_key=key), partial(keep, notes), notes)
            ends.append(summary(state))
            check_survived(ends[-1].tally)
        return Ran(density, jax.tree.map(lambda *leaves: np.stack(leaves), *ends), witnesses)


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
