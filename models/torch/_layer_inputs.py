"""Finding a module's layers among the functions that it calls, so that any module will do."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._serving.layer_inputs import LayerInput, Visit, Window
from pp_bounded.pyro._backend import tensors_in

from ._network import Network

_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "baddbmm")
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
# Of any other tensor, these take only the type or the shape.
_CASTS = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class Watching(TorchFunctionMode):
    """While a module runs on the ``arrays``, ``found`` gets ``visit(name, input)`` of each layer.

    ``fixed`` has each tensor that does not depend on the inputs, and its weights' name if any.
    It keeps them alive, so that no other tensor gets the same ``id``.
    """

    def __init__(self, network: Network, arrays: Arrays, visit: Visit, found: Arrays) -> None:
        super().__init__()
        self.fixed = {id(a): (a, n if n in network.sites else None) for n, a in arrays.items()}
        self.visit, self.found = visit, found
        self.last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = tensors_in(args[:1] if name in _CASTS else (*args, *kwargs.values()))
        sites = [self.site(tensor) for tensor in tensors if id(tensor) in self.fixed]
        if tensors and not sites:
            return func(*args, **kwargs)
        is_fixed = len(sites) == len(tensors)
        if not is_fixed and any(sites):
            self.look_at(name, args, kwargs)
        result = func(*args, **kwargs)
        for tensor in tensors_in([args[0] if name == "__setitem__" else result]):
            if is_fixed:
                self.fixed.setdefault(id(tensor), (tensor, next(filter(None, sites), None)))
            elif name.endswith("_"):
                # It was changed in place.
                self.fixed.pop(id(tensor), None)
        return result

    def site(self, tensor: Any) -> str | None:
        return self.fixed.get(id(tensor), (None, None))[1]

    def look_at(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name == "linear" or name.startswith("conv"):
            given = dict(zip(_CONVOLUTION, args, strict=False)) | kwargs
            if name == "linear":
                self.dense(given["weight"], given["input"], [-1])
            elif self.is_new(given["weight"], given["input"]):
                self.keep(given["weight"], _convolved(given, transposed="transpose" in name))
        elif name in _PRODUCTS:
            operands = [*args, *(kwargs[key] for key in ("mat1", "mat2", "other") if key in kwargs)]
            left, right = operands[-2:]
            self.dense(right, left, [-1])
            self.dense(left, right, [-min(2, right.ndim)])
        elif name == "einsum" and isinstance(args[0], str) and len(tensors_in(args)) == 2:
            self.einsum(args[0].replace(" ", ""), tensors_in(args))
        elif name == "multi_head_attention_forward":
            names = inspect.signature(functional.multi_head_attention_forward).parameters
            given = dict(zip(names, args, strict=False)) | kwargs
            packed = given["in_proj_weight"]
            self.dense(given["q_proj_weight"] if packed is None else packed, given["query"], [-1])

    def einsum(self, formula: str, operands: list[Tensor]) -> None:
        terms, _, result = formula.partition("->")
        side = int(id(operands[0]) in self.fixed)
        own, other = terms.split(",")[side], terms.split(",")[1 - side]
        summed = [
            letter
            for letter in own
            if letter.isalpha() and letter in other and letter not in result
        ]
        # Letters after an ellipsis are counted from the end.
        axes = [own.index(s) - len(own) * ("." in own[: own.index(s)]) for s in summed]
        if axes:
            self.dense(operands[1 - side], operands[side], axes)

    def dense(self, weights: Tensor, x: Tensor, axes: list[int]) -> None:
        if self.is_new(weights, x) and x is not self.last:
            self.last, ends = x, tuple(range(-len(axes), 0))
            self.keep(weights, LayerInput(x.movedim(tuple(axes), ends).flatten(ends[0])))

    def is_new(self, weights: Tensor, x: Tensor) -> bool:
        return self.site(weights) not in (None, *self.found) and id(x) not in self.fixed

    def keep(self, weights: Tensor, given: LayerInput) -> None:
        # At once: the net may go on to change these values, and all layers' would fill the memory.
        site = str(self.site(weights))
        self.found[site] = self.visit(site, given)


def _convolved(given: dict[str, Any], *, transposed: bool) -> LayerInput:
    sizes = given["weight"].shape[2:]
    x = given["input"].movedim(-1 - len(sizes), -1)
    if transposed or given.get("groups", 1) > 1:
        # Whole patches would cost many times what a grouped or transposed convolution does.
        return LayerInput(x)

    def for_each_axis(value: Any) -> list[int]:
        return np.broadcast_to(value, len(sizes)).tolist()

    strides, dilations = (for_each_axis(given.get(name, 1)) for name in ("stride", "dilation"))
    windows, padding = tuple(map(Window, sizes, strides, dilations)), given.get("padding", 0)
    if padding == "same":
        totals = [(window.size - 1) * window.dilation for window in windows]
    else:
        totals = [2 * side for side in for_each_axis(0 if padding == "valid" else padding)]
    edges = [edge for total in reversed(totals) for edge in (total // 2, total - total // 2)]
    x, native = (
        functional.pad(x, [0, 0, *edges]).contiguous(),
        getattr(functional, f"conv{len(sizes)}d"),
    )

    def convolve(matrix: Tensor) -> Tensor:
        kernel = matrix.T.reshape(matrix.shape[1], *sizes, -1).movedim(-1, 1)
        image = x.to(matrix.dtype).movedim(-1, -1 - len(sizes))
        return native(image, kernel, None, strides, 0, dilations).movedim(-1 - len(sizes), -1)

    return LayerInput(x, windows, convolve)
