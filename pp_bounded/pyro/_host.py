"""Pyro as a ``Host``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyro
import torch
from torch.distributions import Transform

from pp_bounded._host import STRETCH, Collect, Sites
from pp_bounded._io.groups import stacked, statistics
from pp_bounded._placement.cell import Cell
from pp_bounded._placement.mode_search import Mode
from pp_bounded._placement.placement import Origin, Placement, around
from pp_bounded._run.driver import Chain, Codec
from pp_bounded._run.fingerprint import probe_point
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Record
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import ChainState

from . import _chain, _checks, _simulation, _start
from ._backend import to_numpy
from ._density import Density, ModelDensity
from ._noise import new_seed, seeded
from ._sites import Call
from ._structure import inspect

# The streams of a mode's random numbers. Its chains take the numbers after these.
_JOB, _SEARCH, _CHAINS = range(3)


def bind(call: Call, temperature: float) -> ModelDensity:
    """A model's density. A net's model brings one that runs without Pyro's handlers."""
    with _start.preparing(), _checks.evaluation_mode_required():
        if hasattr(type(call.model), "_density"):
            model: Any = call.model
            return model._density(temperature, *call.args, **call.kwargs)
        return ModelDensity(call, inspect(call), temperature)


@dataclass(frozen=True)
class Host:
    """See ``pp_bounded._host.Host``. Torch's global generator is left as it was.

    ``strategy`` is an ``init_strategy``. ``transforms`` take a potential's parameters to their own
    space. ``call`` is the model as the user called it, which a mode's keywords are added to.
    """

    density: Density
    seed: int = 0
    strategy: Any = None
    call: Call | None = None
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    stream: tuple[int, ...] = ()
    # A model reads these from its process, so a worker must be given the caller's.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    params: Any = field(default_factory=lambda: pyro.get_param_store().get_state())

    @classmethod
    def of(
        cls,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        seed: int = 0,
        *,
        temperature: float = 1.0,
    ) -> Self:
        call = Call(model, args, kwargs)
        # Reading a model draws from it.
        with seeded(seed):
            return cls(bind(call, temperature), seed, call=call)

    @property
    def _model(self) -> ModelDensity:
        assert isinstance(self.density, ModelDensity)
        return self.density

    @property
    def _maps(self) -> Mapping[str, Transform | None]:
        """To each constrained site's own space; None where that takes a run of the model."""
        if (structure := self.density.structure) is None:
            return self.transforms
        return {name: structure.latent[name].transform for name in structure.constrained}

    @property
    def constrained(self) -> list[str]:
        return list(self._maps)

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self.density.layout.device)

    def for_mode(self, number: int, **keywords: Any) -> Self:
        host = replace(self, stream=(*self.stream, number))
        if not keywords:
            return host
        assert self.call is not None
        call = self.call._replace(kwargs={**self.call.kwargs, **keywords})
        with seeded(self.seed):
            return replace(host, density=bind(call, self.density.temperature), call=call)

    @contextmanager
    def setting(self) -> Iterator[None]:
        before, store = torch.get_default_dtype(), pyro.get_param_store()
        params: Any = {name: dict(part) for name, part in self.params.items()}
        torch.set_default_dtype(self.default_dtype)
        try:
            with store.scope(params), pyro.validation_enabled(False), self._seeded(_JOB):
                yield
        finally:
            torch.set_default_dtype(before)

    def _seeded(self, number: int) -> Any:
        return seeded(self.seed, *self.stream, number)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, *self.stream])

    def derived_key(self, key: Any, number: int) -> int:
        with seeded(key, number):
            return new_seed()

    def to_numpy(self, nest: Any) -> Any:
        return to_numpy(nest)

    def identity(self, **settings: Any) -> dict[str, Any]:
        precision = str(self.density.layout.dtype)
        return {"host": "Pyro", "seed": self.seed, "precision": precision, **settings}

    @_start.preparing()
    def probe(self) -> dict[str, np.ndarray]:
        density = self.density
        position = density.layout.zeros().new_tensor(probe_point(density.layout.size))
        terms = density.log_terms(position, next(density.chunks()), "all")
        found = {name: values for name, (values, _) in terms.items()}
        return to_numpy(found | {"all the rows": density.terms(position)})

    def _located(self, options: Options, center: Any, start: Any) -> tuple[Mode, Origin]:
        if self.density.structure and self.density.structure.objection:
            raise ValueError(self.density.structure.objection)
        with self._seeded(_SEARCH):
            return _start.locate(options, self.density, self.strategy, center, start)

    def locate(self, options: Options, center: Any = None, start: Any = None) -> Mode:
        return self._located(options, center, start)[0]

    @_start.preparing()
    def place(
        self, options: Options, center: Any = None, start: Any = None, *, starting: bool = False
    ) -> Placement:
        chosen = starting and (start is not None or self.strategy is not None)
        return around(options, self.density, *self._located(options, center, start), chosen=chosen)

    @contextmanager
    def chain(
        self, sampler: Sampler, placement: Placement, schedule: Schedule, number: int, count: int
    ) -> Iterator[Chain]:
        def describe(state: ChainState) -> str:
            return ", ".join(map("=".join, _chain.progress(sampler, state).items()))

        if (cell := placement.cell) is not None:
            like = placement.offset
            placement = placement._replace(cell=Cell(*map(like.new_tensor, cell)))
        with self._seeded(_SEARCH):
            state = _start.init(sampler, self.density, placement, schedule)
        with self._seeded(_CHAINS + number):
            yield Chain(state, partial(_chain.steps, sampler, self.density), describe, _chain.CODEC)

    @property
    def codec(self) -> Codec:
        return _chain.STATES

    def collector(self, sampler: Sampler, like: ChainState) -> Collect:
        def collect(state: ChainState, count: int) -> tuple[ChainState, Record]:
            records, end = [], int(state.clock.done) + count
            while (done := int(state.clock.done)) < end:
                with seeded(self.seed, *self.stream, _CHAINS, done):
                    for _ in range(min(STRETCH - done % STRETCH, end - done)):
                        state = _chain.step(sampler, self.density, state)
                        values = self.values(state)
                        records.append({"posterior": values, "sample_stats": statistics(state)})
            return state, stacked(records)

        return collect

    def values(self, state: ChainState) -> dict[str, Any]:
        return to_numpy(self._own_space(state.position))

    def _own_space(self, position: torch.Tensor) -> dict[str, Any]:
        if isinstance(self.density, ModelDensity):
            return self.density.constrain(position)
        free = self.density.layout.unflatten(position)
        return free | {name: own(free[name]) for name, own in self.transforms.items()}

    def position(self, state: ChainState) -> np.ndarray:
        return to_numpy(state.position)

    @_start.preparing()
    def energies(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self.density.layout.zeros().new_tensor(positions)
        terms, gradient = stacked([to_numpy(self.density.energy(row)) for row in rows])
        return terms.sum(1, float), gradient.astype(float)

    def constrain(self, positions: np.ndarray) -> Sites:
        return stacked([to_numpy(self._own_space(self._tensor(row))) for row in positions])

    def _over_draws(self, function: _simulation.PerDraw, draws: Sites, name: str) -> Sites:
        shape = next(iter(draws.values())).shape[:2]
        return _simulation.over_draws(function, self._model, draws, shape, name)

    def unconstrain(self, draws: Sites) -> Sites:
        if None in self._maps.values():
            return self._over_draws(_simulation.unconstrained, draws, "unconstrained_posterior")
        return {
            n: to_numpy(own.inv(self._tensor(draws[n]))) for n, own in self._maps.items() if own
        }

    def completed(self, draws: Sites) -> Sites:
        structure = self.density.structure
        if not (structure and structure.deterministic and set(structure.latent) <= set(draws)):
            return draws
        with seeded(0):
            first = _simulation.draw_at(self._model, draws, (0, 0))
            names = _simulation.whole_deterministic_sites(self._model, first)
            function = partial(_simulation.deterministic, names)
            return {**draws, **(self._over_draws(function, draws, "posterior") if names else {})}

    def log_likelihood(self, draws: Sites) -> Sites:
        return self._over_draws(_simulation.log_likelihood, draws, "log_likelihood")
