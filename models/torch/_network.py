"""A module as a pure function of named tensors."""

import copy
import inspect
import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvTransposeNd

from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.priors import Site

IN_USE = threading.RLock()
"""Held while a module has one draw's tensors in place of its own."""


class Inputs(NamedTuple):
    """One batch of a net's arguments."""

    args: tuple[Tensor, ...]
    kwargs: dict[str, Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.args, *self.kwargs.values()]

    @property
    def rows(self) -> int:
        return len(self.tensors[0])

    def map(self, function: Any) -> "Inputs":
        """Apply a function to each tensor, in the order of ``tensors``."""
        args = tuple(map(function, self.args))
        return Inputs(args, {name: function(value) for name, value in self.kwargs.items()})


class Network:
    """A private copy of a module, in evaluation mode.

    Attributes:
        sites: The parameters. One that several layers share has the first of its names.
        trainable: Those of them that required gradients.
        aliases: Each name of a parameter or floating-point buffer → the first of its names.
        replay_trials: Sampled sites → whether the other layers may be skipped for later draws.
    """

    def __init__(self, net: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, net.parameters())):
            raise ValueError("The net has lazy layers without weights yet. Run it once first.")
        # A result that a module has cached, as weight_norm does, cannot be copied with its history.
        cached = {
            id(value): value.detach().clone()
            for module in net.modules()
            for value in vars(module).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
        self.module = module = copy.deepcopy(net, cached).eval()
        parameters = {n: p for n, p in module.named_parameters() if p.is_floating_point()}
        if not parameters:
            raise ValueError("The net has no floating-point parameters, so nothing to sample.")
        self.trainable = [name for name, value in parameters.items() if value.requires_grad]
        module.requires_grad_(False).zero_grad()
        self.sites = {n: Site(tuple(p.shape), _fan_in(module, n)) for n, p in parameters.items()}
        first: dict[int, str] = {}
        self.aliases = {
            name: first.setdefault(id(value), name)
            for named in (module.named_parameters, module.named_buffers)
            for name, value in named(remove_duplicate=False)
            if value.is_floating_point()
        }
        self.signature = inspect.signature(module.forward)
        self.replay_trials: dict[tuple[str, ...], bool] = {}
        self._constants = {n: b for n, b in module.named_buffers() if not b.is_floating_point()}
        # Where each tensor is kept. A layer that is registered twice appears once.
        places = {}
        for name, first_name in self.aliases.items():
            path, _, attribute = name.rpartition(".")
            places[id(module.get_submodule(path)), attribute] = name, first_name
        self._places = dict(places.values())

    @property
    def values(self) -> Arrays:
        tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {name: tensors[name].detach() for name in sorted(set(self.aliases.values()))}

    def __call__(self, arrays: Arrays, inputs: Inputs) -> Any:
        """The output on a batch, or its ``logits`` if it carries them."""
        like = arrays[next(iter(self.sites))]

        def moved(x: Tensor) -> Tensor:
            # A copy, or a layer that works in place would change the caller's data.
            return x.to(like.device, like.dtype if x.is_floating_point() else None, copy=True)

        tensors = {name: arrays[first] for name, first in self._places.items()}
        tensors |= {name: value.to(like.device) for name, value in self._constants.items()}
        with IN_USE:
            output = torch.func.functional_call(
                self.module, tensors, *inputs.map(moved), tie_weights=False
            )
        if isinstance(output, Mapping) and "logits" in output:
            return output["logits"]
        return getattr(output, "logits", output)

    @property
    def norms(self) -> list[nn.Module]:
        """The layers that keep running statistics."""
        modules = self.module.modules()
        return [m for m in modules if isinstance(m, _NormBase) and m.track_running_stats]

    def fresh_values(self) -> Arrays:
        """What each layer's own initialiser gives. A layer that has none keeps its values."""
        other = Network(self.module)
        for module in reversed(list(other.module.modules())):
            for name in ("reset_parameters", "_reset_parameters"):
                getattr(module, name, lambda: None)()
        return other.values

    def averaging(self) -> "Network":
        """A copy that normalises by each batch's statistics, and averages them from now on."""
        other = Network(self.module)
        norm: Any
        for norm in other.norms:
            norm.train().reset_running_stats()
            norm.momentum = None
        return other


def _fan_in(net: nn.Module, name: str) -> int:
    path, _, role = name.rpartition(".")
    module, shape = net.get_submodule(path), net.get_parameter(name).shape
    if role.startswith("bias") or isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
        return 1
    if isinstance(module, _ConvTransposeNd):
        return shape[0] // module.groups * math.prod(shape[2:])
    return math.prod(shape[1:])
