"""Second derivatives, simulated scores and Adam, for the search for a mode and its curvature."""

import copy
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor

from pp_bounded._placement.curvature import differenced
from pp_bounded._placement.descent import ADAM_RATE, adam_steps
from pp_bounded._sampler.backend import Backend

from ._backend import new_seed
from ._density import Density, ModelDensity, Rows, gradient_of


def _has_own_backward(total: Tensor) -> bool:
    """Whether it comes through an ``autograd.Function``, whose curvature could be lost unseen."""
    seen: set[Any] = set()
    waiting: list[Any] = [total.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)


class Derivatives:
    """See ``pp_bounded._sampler.backend.Derivatives``."""

    def __init__(self, density: Density) -> None:
        # The search joins single flags with arrays of them, which torch does only for tensors.
        self.density = copy.copy(density)
        self.density.backend = Backend(array_api_compat.torch)
        self._latest: tuple[Any, ...] = (None, None, None)
        self._graph: tuple[Tensor, ...] = ()
        self._one_derivative: set[str] = set()

    def _product(self, position: Tensor, vector: Tensor, rows: Rows | None, part: str) -> Tensor:
        if part not in self._one_derivative:
            try:
                return self._exact_product(position, vector, rows, part)
            except RuntimeError:
                # As torch.cdist and fused attention have it. Any other fault shows again below.
                self._one_derivative.add(part)

        def gradient(at: Tensor) -> Tensor:
            return self.density.estimate(at, rows, part).gradient

        return differenced(self.density.backend, gradient, position, vector)

    @torch.enable_grad()
    def _exact_product(
        self, position: Tensor, vector: Tensor, rows: Rows | None, part: str
    ) -> Tensor:
        # Products come in long series at one point, which can share the gradient's graph.
        if not (
            self._latest[0] is position and self._latest[1] is rows and self._latest[2] == part
        ):
            self._graph, leaf = (), position.detach().requires_grad_()
            total = self.density.potential(leaf, rows, part)
            if _has_own_backward(total):
                raise NotImplementedError("A user's backward pass need not be differentiable.")
            self._graph = gradient_of(total, leaf, create_graph=True), leaf
            self._latest = position, rows, part
        return gradient_of(*self._graph, grad_outputs=vector, retain_graph=True)

    def hessian_times(self, position: Tensor, vector: Tensor) -> Tensor:
        return self.density.over_data(
            lambda rows, part: self._product(position, vector, rows, part)
        )

    def prior_times(self, position: Tensor, vector: Tensor) -> Tensor:
        return self._product(position, vector, None, "prior")

    def probe(self, position: Tensor, number: int, part: str) -> Tensor:
        signs = 2 * torch.randint_like(position, 2) - 1
        rows = None if part == "prior" else self.density.batch(new_seed())
        return signs * self._product(position, signs, rows, part)

    @torch.enable_grad()
    def score(self, position: Tensor, number: int) -> Tensor:
        density, leaf = self.density, position.detach().requires_grad_()
        assert isinstance(density, ModelDensity)
        total = position.new_zeros(())
        for values, weight in density.simulated_terms(leaf, density.batch(new_seed())).values():
            total = total + (values * (weight / density.temperature) ** 0.5).sum()
        return gradient_of(total, leaf)

    def approach(self, start: Tensor) -> Tensor:
        density, position = self.density, start.clone()
        assert density.plate is not None
        steps = adam_steps(density.plate)
        optimiser = torch.optim.Adam([position], ADAM_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            gradient = density.estimate(position, density.batch(new_seed())).gradient
            position.grad = gradient.nan_to_num(0, 0, 0)
            optimiser.step()
            schedule.step()
        return position.detach()
