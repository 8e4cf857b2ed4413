"""A mixture's plan for Pyro: how one mode is placed, and how its chains run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch

from pp_bounded._mixture.jobs import Found
from pp_bounded._mixture.plan import ModePlan, Ran, Seed
from pp_bounded._mixture.weights import log_evidence
from pp_bounded._run.fingerprint import Fingerprint, probe_point
from pp_bounded._run.schedule import check_survived, watched_draws
from pp_bounded._run.store import Draws, Record
from pp_bounded._sampler.state import ChainState

from . import _chain
from ._backend import to_numpy
from ._density import Density
from ._kernel import BoundedMALA
from ._noise import seeded
from ._runner import Runner

# The streams of a mode's random numbers. Its chains take the numbers after these.
_SEED, _SEARCH, _CHAINS = range(3)


@dataclass(frozen=True, kw_only=True)
class Plan(ModePlan):
    """``bind`` gives the density for a seed's keywords. ``prepare`` may change a first state."""

    kernel: BoundedMALA
    seed: int
    bind: Callable[..., Density]
    prepare: Callable[[Density, ChainState], ChainState] | None = None
    # A model reads these from its process, so a worker must be given the caller's.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    params: Any = field(default_factory=lambda: pyro.get_param_store().get_state())

    @contextmanager
    def setting(self, number: int) -> Iterator[None]:
        before, store = torch.get_default_dtype(), pyro.get_param_store()
        params: Any = {name: dict(part) for name, part in self.params.items()}
        torch.set_default_dtype(self.default_dtype)
        try:
            with (
                store.scope(params),
                pyro.validation_enabled(False),
                seeded(self.seed, number, _SEED),
            ):
                yield
        finally:
            torch.set_default_dtype(before)

    def place(self, number: int, seed: Seed) -> Found:
        kernel, density = self.kernel, self.bind(**seed.kwargs)
        with seeded(self.seed, number, _SEARCH):
            warmup = self.schedule.num_warmup
            state, laplace = kernel._start(density, seed.center, seed.init_params, warmup)
            with _chain.arithmetic():
                state = self.prepare(density, state) if self.prepare else state
            region, evidence = to_numpy(state.region), None
            if self.wants_evidence:
                potential = to_numpy(density.terms(state.region.center)).sum(dtype=float)
                shape = to_numpy(laplace.factor), laplace.dense, kernel._options.ellipsoid
                evidence = log_evidence(*shape, float(region.radius), potential)
        return Found(number, region, to_numpy(state.fit.sigma), (state, seed.kwargs), evidence)

    def run_chains(self, found: Found, draws: Draws, bar: Any) -> Ran:
        first, own = found.start
        density, (chains, length) = self.bind(**own), draws.shape
        watched = watched_draws(length, density.layout.size)
        witnesses = np.zeros((chains, len(watched), density.layout.size), found.sigma.dtype)
        runner = Runner(self.kernel._options, density, self.schedule, draws, bar)

        def keep(notes: np.ndarray, draw: int, state: ChainState) -> Record:
            if draw in watched:
                notes[watched.index(draw)] = to_numpy(state.position)
            return to_numpy(self.keep(density, state) | {"sample_stats": _chain.statistics(state)})

        ends = []
        for chain, notes in enumerate(witnesses):
            with seeded(self.seed, found.number, _CHAINS + chain):
                ends.append(_chain.summary(runner.run(chain, first, partial(keep, notes), notes)))
            check_survived(ends[-1].tally)
        return Ran(density, _chain.stacked(ends), witnesses)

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
        output = {**output, "mode_weights": self.mode_weights}
        return Fingerprint(settings | own, {"the model": to_numpy(probe)}, output)
