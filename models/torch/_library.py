"""Torch and Pyro as a ``Library``."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to, constraints

from pp_bounded.models._net.library import Library, refuse_site
from pp_bounded.models._net.mode import PLATE
from pp_bounded.pyro._backend import backend_for, has_fixed_bounds

HALVES = (torch.float16, torch.bfloat16)


class _NoSites(Messenger):
    def _process_message(self, msg: Any) -> None:
        refuse_site(msg)


class _Scored(dist.Independent):
    def __init__(self, base: Any, score: Callable[[Tensor], Tensor]) -> None:
        super().__init__(base, len(base.batch_shape) - 1, validate_args=False)
        self._score = score

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score(value)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        same = tuple(batch_shape) == tuple(self.batch_shape)
        return self if same else dist.ExpandedDistribution(self, batch_shape)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=["C", "W", "E"]))


def _known(array: Any) -> np.ndarray:
    if not isinstance(array, Tensor):
        return np.asarray(array)
    return (array.float() if array.dtype in HALVES else array).numpy(force=True)


def _in_support(predicted: Any, y: np.ndarray) -> np.ndarray | None:
    fixed = has_fixed_bounds(predicted.support)
    return _known(predicted.support.check(_tensor(y))) if fixed else None


def _normal(seed: int, like: dict[str, Tensor]) -> dict[str, Tensor]:
    generator = torch.Generator(next(iter(like.values())).device).manual_seed(seed)
    return {name: torch.empty_like(x).normal_(generator=generator) for name, x in like.items()}


def _value_and_gradient(function: Callable[[Tensor], Tensor], at: Tensor) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        value = function(leaf := at.clone().requires_grad_())
        return value.detach(), torch.autograd.grad(value, leaf)[0]


TORCH = Library(
    name="Pyro",
    xp=array_api_compat.torch,
    dist=dist,
    categorical=(dist.Categorical,),
    bernoulli=(dist.Bernoulli,),
    array=_tensor,
    known=_known,
    biject_to=biject_to,
    sigmoid=torch.sigmoid,
    log_softmax=torch.log_softmax,
    sample=pyro.sample,
    plate=lambda size, batch: pyro.plate(PLATE, size, subsample_size=batch, device="cpu"),
    scale=lambda scale: pyro.poutine.scale(scale=scale),
    scored=_Scored,
    in_support=_in_support,
    without_sites=_NoSites,
    map=lambda function, values: torch.stack([function(value) for value in values]),
    normal=_normal,
    value_and_gradient=_value_and_gradient,
    backend=lambda like: backend_for(like.dtype, like.device),
    spread_like=lambda array, _: array,
    unwraps_dicts=True,
    fixed_shapes=False,
)
