"""The trainer's steps in torch, with ``torch.optim``."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._pipeline.training import SGD, SQUARES_DECAY, Batch, Descent


class TorchDescent(Descent):
    """Dropout and augmentation draw from the global generator, which it seeds."""

    @torch.inference_mode(False)
    def begin(self, trained: Arrays, fixed: Arrays) -> None:
        torch.manual_seed(self.generator.integers(2**62))
        self._given, padding, sites = fixed, self.model._network.padding, self.model._network.sites
        self._padding = {name: padding[name] for name in trained if name in padding}
        # Given those rows, the whole net would copy each embedding at every step to put them back.
        rows = () if self.model._head else [row for _, row in self._padding.values()]
        self._fixed = {name: value for name, value in fixed.items() if name not in rows}
        self._leaves = {name: value.clone().requires_grad_() for name, value in trained.items()}
        # Copies, because a layer in training mode may write into its buffers.
        self._buffers = {n: v.clone() for n, v in self._fixed.items() if n not in sites}
        self._optimizer = _built(self.optimizer, self._leaves, self.rates)
        self._peaks = [group["lr"] for group in self._optimizer.param_groups]
        self._restore_padding()

    @property
    def trained(self) -> Arrays:
        return {name: leaf.detach() for name, leaf in self._leaves.items()}

    @trained.setter
    def trained(self, values: Arrays) -> None:
        for name, leaf in self._leaves.items():
            leaf.detach().copy_(values[name])
        self._restore_padding()

    def _restore_padding(self) -> None:
        for site, (index, row) in self._padding.items():
            self._leaves[site].detach()[index] = self._given[row]

    @property
    def fixed(self) -> Arrays:  # type: ignore[override]
        given = self._given
        return given | {n: value for n, value in self._buffers.items() if not value.equal(given[n])}

    @torch.inference_mode(False)
    def advance(self, batches: list[Batch], shares: np.ndarray) -> np.ndarray:
        losses: list[Any] = []
        for batch, share in zip(batches, shares.tolist(), strict=True):
            for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
                group["lr"] = peak * share
            losses.append(self._optimizer.step(partial(self._differentiated, batch)))
            self._restore_padding()
        self._optimizer.zero_grad()
        return torch.stack(losses).numpy(force=True)

    @torch.enable_grad()
    def _differentiated(self, batch: Batch) -> Any:
        for leaf in self._leaves.values():
            leaf.grad = None
        (loss := self._loss(batch)).backward()
        return loss.detach()

    def _loss(self, batch: Batch) -> Tensor:
        rows = batch if isinstance(batch, Data) else self.data.take(torch.from_numpy(batch))
        if self.objective.loss is not None:
            like = self.model._like
            y = torch.as_tensor(rows.y, device=like.device)
            rows = rows._replace(y=y.to(like.dtype) if y.is_floating_point() else y)
        fixed = self._fixed | self._buffers
        return self.objective(self.model, self._leaves, fixed, rows, self.data.size)


def _built(optimizer: Any, leaves: Arrays, rates: Mapping[str, float]) -> Optimizer:
    groups = [
        {"params": [leaf for name, leaf in leaves.items() if rates[name] == rate], "lr": rate}
        for rate in dict.fromkeys(rates.values())
    ]
    if optimizer is None:
        return torch.optim.Adam(groups, betas=(0.9, SQUARES_DECAY), fused=True)
    if isinstance(optimizer, SGD):
        return torch.optim.SGD(groups, momentum=optimizer.momentum)
    made = optimizer([*leaves.values()]) if callable(optimizer) else None
    if not isinstance(made, Optimizer):
        raise TypeError(
            "optimizer must be a function from parameters to an optimiser, such as "
            f"functools.partial(torch.optim.SGD, lr=1e-3), not {type(optimizer).__name__}."
        )
    # The owner's optimiser has one share for all the arrays.
    for group in made.param_groups:
        group["lr"] = group["lr"] * groups[0]["lr"]
    return made
