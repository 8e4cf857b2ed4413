"""A Pyro model or a torch net under one prior. Nothing here imports JAX."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pp_bounded._host import Sites
from pp_bounded.models import torch as torch_nets
from pp_bounded.pyro._host import Host
from pp_bounded.pyro._noise import seeded

from .problem import Model, Problem, check_replaced, shaped_like

_DRAWS_FOR_MEDIAN = 15


class _Replace(Messenger):
    def __init__(self, priors: Mapping[str, Any]) -> None:
        self.priors, self.latent = priors, list[str]()

    def _pyro_sample(self, msg: Any) -> None:
        if not (msg["is_observed"] or site_is_subsample(msg)):
            self.latent.append(name := msg["name"])
            if name in self.priors:
                msg["fn"] = shaped_like(self.priors[name], msg["fn"], name)


@dataclass(frozen=True)
class _WithPriors:
    model: Model
    priors: Mapping[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = _Replace(self.priors)
        with handler:
            result = self.model(*args, **kwargs)
        check_replaced(self.priors, handler.latent)
        return result


@dataclass(frozen=True, eq=False)
class PyroProblem(Problem):
    library = "Pyro"
    distribution = pyro.distributions.Distribution
    arrays = (np.ndarray, torch.Tensor)

    @property
    def _function(self) -> Model:
        return _WithPriors(self.model, self.by_site) if self.by_site else self.model

    @cached_property
    def _host(self) -> Host:
        return Host.of(self._function, self.args, self.kwargs)

    def host(self, key: Any = None, temperature: float = 1.0, strategy: Any = None) -> Host:
        host = self._host
        if temperature != 1:
            host = Host.of(self._function, self.args, self.kwargs, temperature=temperature)
        return replace(host, seed=key or 0, strategy=strategy)

    @staticmethod
    def keys(key: Any, number: int) -> tuple[Any, Any, Any]:
        first, second, third = np.random.SeedSequence([key, number]).generate_state(3).tolist()
        return first, second, third

    def first_point(self, key: Any, values: Mapping[str, Any]) -> Any:
        density: Any = self._host.density
        if self.net and not self.by_site and not self._host.constrained:
            return dict(values)

        def choose(site: Any) -> torch.Tensor:
            if site["name"] not in values:
                return pyro.infer.autoguide.init_to_median(site, _DRAWS_FOR_MEDIAN)
            return torch.as_tensor(values[site["name"]]).to(density.layout.zeros())

        with seeded(key):
            return density.run_at(choose).unconstrained()

    def predictions(
        self, draws: Sites, args: tuple[Any, ...], key: Any, window: slice, length: int
    ) -> Sites:
        shape, like = next(iter(draws.values())).shape[:2], self._host.density.layout.zeros()
        flat = {n: like.new_tensor(v.reshape(-1, *v.shape[2:])) for n, v in draws.items()}
        names, found = self.structure.observed, []
        with seeded(key, window.start), torch.no_grad():
            for row in range(shape[0] * shape[1]):
                model = pyro.condition(self._function, {n: v[row] for n, v in flat.items()})
                nodes = pyro.poutine.trace(model).get_trace(*args, **self.kwargs).nodes
                found.append(self._host.to_numpy({name: nodes[name]["value"] for name in names}))
        return {n: np.reshape([one[n] for one in found], shape + found[0][n].shape) for n in names}

    def net_predictions(self, idata: Any, x: Any, *, progress_bar: bool) -> Any:
        return torch_nets.predict(self.net, idata, x, progress_bar=progress_bar)

    def derivatives(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        density = self._host.density
        priors = [(name, f"{name}'s Jacobian") for name in density.slices]

        def gradients(position: torch.Tensor) -> torch.Tensor:
            parts = [0 * position.sum()] * (1 + len(priors))
            chunks = list(density.chunks())
            calls = [(chunks[0], "shared"), *((rows, "rows") for rows in chunks)]
            for rows, which in calls if density.plate else [(None, "all")]:
                for name, (values, weight) in density.log_terms(position, rows, which).items():
                    part = next((n + 1 for n, own in enumerate(priors) if name in own), 0)
                    parts[part] = parts[part] - (values * weight).sum()
            return torch.stack(
                [torch.autograd.grad(p, position, create_graph=True)[0] for p in parts]
            )

        with self._host.setting(), torch.enable_grad():
            rows = density.layout.zeros().new_tensor(positions)
            first = [gradients(row.clone().requires_grad_()).detach() for row in rows]
            second = [torch.autograd.functional.jacobian(gradients, row) for row in rows]
        return self._host.to_numpy(torch.stack(first)), self._host.to_numpy(torch.stack(second))

    def sample_net(self, key: Any, **options: Any) -> Any:
        options = {**self.kwargs, **options}
        return torch_nets.sample_net(self.net, *self.args, seed=key, **options)
