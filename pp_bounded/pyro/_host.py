"""Pyro as a ``Host``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyro
import torch
from torch.distributions import Transform

from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._host import Sites
from pp_bounded._io.groups import stacked
from pp_bounded._placement.mode_search import Mode
from pp_bounded._run.fingerprint import probe_point
from pp_bounded._sampler.options import Options

from . import _checks, _lockstep, _simulation, _start
from ._backend import Promoting, new_seed, seeded, to_numpy
from ._density import Density, ModelDensity, PotentialDensity
from ._sites import Call


def bind(call: Call, temperature: float) -> ModelDensity:
    """A model's density. A net's model brings one that runs without Pyro's handlers."""
    with _start.preparing(), _checks.evaluation_mode_required():
        if hasattr(type(call.model), "_density"):
            model: Any = call.model
            return model._density(temperature, *call.args, **call.kwargs)
        return ModelDensity(*call, temperature)


@dataclass(frozen=True)
class Host:
    """See ``pp_bounded._host.Host``. Torch's global generator is left as it was.

    ``strategy`` is an ``init_strategy``. ``transforms`` take a potential's parameters to their own
    space. A ``wide`` host computes in float64, though its model was written for float32.
    """

    density: Density
    seed: int = 0
    strategy: Any = None
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    # A model reads these from its process, so a worker must be given the caller's.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    params: Any = field(default_factory=lambda: pyro.get_param_store().get_state())
    wide: bool = False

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
            return cls(bind(call, temperature), seed)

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
        return self.density.layout.zeros().new_tensor(values)

    @contextmanager
    def setting(self) -> Iterator[None]:
        before, store = torch.get_default_dtype(), pyro.get_param_store()
        # Other tensors, since Pyro gives each that it uses a reference which cannot be pickled.
        values = {name: value.detach() for name, value in self.params["params"].items()}
        params: Any = {"params": values, "constraints": dict(self.params["constraints"])}
        torch.set_default_dtype(self.default_dtype)
        try:
            with (
                store.scope(params),
                pyro.validation_enabled(False),
                seeded(self.seed),
                Promoting() if self.wide else nullcontext(),
            ):
                yield
        finally:
            torch.set_default_dtype(before)

    @contextmanager
    def widened(self) -> Iterator[Self]:
        host = replace(self, density=self.density.widened(), default_dtype=torch.float64, wide=True)
        with host.setting():
            yield host

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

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

    @_start.preparing()
    def program(self) -> str:
        return _lockstep.recorded(self.density).digest.hexdigest()

    def batched(self, multiple: int) -> Batched:
        return _lockstep.batched(self.density, multiple)

    def flattened(self, start: Any) -> np.ndarray:
        return to_numpy(_checks.checked_start(self.density, start)).astype(float)

    @_start.preparing()
    def starts(self, defaults: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        _checks.check_strategy(self._model, self.strategy)
        with seeded(int(generator.integers(2**62))):
            rows = [_start.proposed(self._model, self.strategy, self._tensor(x)) for x in defaults]
        return to_numpy(torch.stack(rows)).astype(float)

    @_start.preparing()
    def examine(self, position: np.ndarray, *, usable: bool) -> None:
        _checks.examine(self.density, self._tensor(position), exact=True)

    def locate(self, options: Options, center: Any = None, start: np.ndarray | None = None) -> Mode:
        if self.density.structure and self.density.structure.objection:
            raise ValueError(self.density.structure.objection)
        initial = None if start is None else self.density.layout.unflatten(self._tensor(start))
        with seeded(self.seed):
            return _start.locate(options, self.density, self.strategy, center, initial)[0]

    def constrain(self, positions: np.ndarray) -> Sites:
        density, maps = self.density, self._maps
        # A net's density has more to do than map its sites.
        if None in maps.values() or type(density) not in (ModelDensity, PotentialDensity):
            return stacked([to_numpy(self._model.constrain(self._tensor(x))) for x in positions])
        like = density.layout.unflatten(density.layout.zeros())
        free = {n: torch.tensor(x).to(like[n]) for n, x in density.layout.split(positions).items()}
        return to_numpy(free | {name: own(free[name]) for name, own in maps.items() if own})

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
            first = _simulation.draw_at(structure.origin, draws, (0, 0))
            names = _simulation.whole_deterministic_sites(self._model, first)
            function = partial(_simulation.deterministic, names)
            return {**draws, **(self._over_draws(function, draws, "posterior") if names else {})}
