"""A private copy of a user's module, without the wrappers that only make it faster."""

import copy
import sys
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn


def unwrapped(net: nn.Module) -> nn.Module:
    """What ``torch.compile`` or a data-parallel wrapper was given."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(net.module)
    dynamo: Any = sys.modules.get("torch._dynamo")
    compiled = dynamo is not None and isinstance(net, dynamo.OptimizedModule)
    return unwrapped(net._orig_mod) if compiled else net  # type: ignore[arg-type]


def private_copy(net: nn.Module) -> nn.Module:
    if any(isinstance(module, torch.jit.ScriptModule) for module in net.modules()):
        raise TypeError(
            "A TorchScript module cannot be run with other weights. Give the module from which it "
            "was made, with this one's state_dict loaded."
        )
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise ValueError("The net has lazy layers without weights yet. Run it once first.")
    if any(parameter.is_meta for parameter in net.parameters()):
        raise ValueError("Some of the net's weights are offloaded. Load it whole on one device.")
    # A result that a module has cached, as weight_norm does, cannot be copied with its history.
    copies: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in net.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    copied = copy.deepcopy(unwrapped(net), copies)
    for module in list(copied.modules()):
        own = vars(module)
        for name, child in module.named_children():
            if unwrapped(child) is not child:
                setattr(module, name, unwrapped(child))
        # Accelerate's mixed precision, too coarse to sample in.
        if "_original_forward" in own:
            own["forward"] = own.pop("_original_forward")
        if "forward" in own and unwrapped(module) is module:
            own["forward"] = _rebound(own["forward"], copies)
    return copied


def _rebound(value: Any, copies: dict[int, Any], depth: int = 8) -> Any:
    """A ``forward`` that was set on the instance, reading the copy and no longer the original.

    ``deepcopy`` leaves functions as they are, with the layers that they close over.
    """
    if isinstance(value, nn.Module | Tensor):
        return copies.get(id(value), value)
    inner = partial(_rebound, copies=copies, depth=depth - 1)
    if not depth:
        return value
    if isinstance(value, MethodType):
        return MethodType(inner(value.__func__), inner(value.__self__))
    if isinstance(value, partial):
        return partial(inner(value.func), *map(inner, value.args), **value.keywords)
    if not isinstance(value, FunctionType):
        return value
    if hasattr(value, "_torchdynamo_orig_callable"):
        return inner(value._torchdynamo_orig_callable)
    cells = [CellType() for _ in value.__closure__ or ()]
    for new, old in zip(cells, value.__closure__ or (), strict=True):
        with suppress(ValueError):
            new.cell_contents = inner(old.cell_contents)
    read = {name: value.__globals__.get(name) for name in value.__code__.co_names}
    layers = {n: inner(v) for n, v in read.items() if isinstance(v, nn.Module | MethodType)}
    scope = value.__globals__ | layers if layers else value.__globals__
    defaults = value.__defaults__ and tuple(map(inner, value.__defaults__))
    function = FunctionType(value.__code__, scope, value.__name__, defaults, tuple(cells))
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update({name: inner(part) for name, part in vars(value).items()})
    return function
