"""The map between tensors by site and one flat vector."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pp_bounded._refusals import not_real

Values = dict[str, Tensor]


class Layout:
    """Sites sorted by name, as in NumPyro. Each keeps its own dtype; the vector has the widest."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.shapes = {name: tuple(values[name].shape) for name in sorted(values)}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        ends = list(accumulate(self.sizes, initial=0))
        self.slices = dict(zip(self.shapes, map(slice, ends, ends[1:]), strict=False))
        self.size = ends[-1]
        kinds = {name: (values[name].device, values[name].dtype) for name in self.shapes}
        for name, (_, dtype) in kinds.items():
            if dtype not in (torch.float32, torch.float64):
                raise TypeError(
                    f"{name!r} is {dtype}, in which energies cannot be compared. Use float32 or "
                    "float64."
                )
        self.dtype = reduce(torch.promote_types, (d for _, d in kinds.values()), torch.float32)
        held: Counter[torch.device] = Counter()
        for (device, _), size in zip(kinds.values(), self.sizes, strict=True):
            held[device] += size
        # The other sites are copied at every gradient, and a scalar's prior is often on the CPU.
        self.device = max(held, key=held.__getitem__, default=torch.device("cpu"))
        self._others = {n: kind for n, kind in kinds.items() if kind != (self.device, self.dtype)}

    def zeros(self) -> Tensor:
        return torch.zeros(self.size, dtype=self.dtype, device=self.device)

    def flatten(self, values: Mapping[str, Any]) -> Tensor:
        parts = (
            torch.as_tensor(values[n], dtype=self.dtype, device=self.device) for n in self.shapes
        )
        return torch.cat([part.reshape(-1) for part in parts])

    def unflatten(self, vector: Tensor) -> Values:
        # One split, whose gradient is one concatenation. Each slice's would be a padded vector.
        parts = vector.split_with_sizes(self.sizes) if len(self.sizes) > 1 else [vector]
        values = {
            name: part if len(shape) == 1 else part.view(shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }
        for name, kind in self._others.items():
            values[name] = values[name].to(*kind)
        return values

    def split(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """Name → part of ``vectors``, which may have leading axes."""
        return {
            name: vectors[..., part].reshape(vectors.shape[:-1] + self.shapes[name])
            for name, part in self.slices.items()
        }


def by_site(function: Callable[[Any], Any], params: Any) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise TypeError(f"init_params must be a dict of tensors, not {type(params).__name__}.")
    return {name: function(value) for name, value in params.items()}


def as_tensor(argument: str, value: Any, dtype: torch.dtype | None = None) -> Tensor:
    """``value`` as a tensor of floats without a history, or an error that names the argument.

    Integers and Python's numbers have no precision of their own, and take ``dtype``.
    """
    dtype = dtype or torch.get_default_dtype()
    if not isinstance(value, Tensor):
        array = np.array(value)
        if array.dtype.kind not in "fiu":
            raise not_real(argument, array.dtype)
        value = (
            torch.from_numpy(array)
            if hasattr(value, "dtype")
            else torch.from_numpy(array).to(dtype)
        )
    if value.is_complex() or value.dtype == torch.bool:
        raise not_real(argument, value.dtype)
    return value.detach() if value.is_floating_point() else value.to(dtype)
