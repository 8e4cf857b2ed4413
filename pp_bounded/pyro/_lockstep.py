"""A Pyro model at many points in one call, and a record of what one run of it computes."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from pyro.ops.einsum import torch_log
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._run.fingerprint import describe, probe_point
from pp_bounded._sampler.backend import Energy

from ._backend import to_numpy
from ._chain import precision_for
from ._density import Density, gradient_of
from ._start import preparing

_MICROSECONDS = 2e-3
"""Of a gradient, for each number that the potential computes."""

_PYTHON = 6
"""Python's share of a step is so many times what it is beside a compiled gradient."""

_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_BLANKS = (torch.zeros, torch.ones, torch.empty, torch.full)


class _Record(TorchFunctionMode):
    """Counts the numbers that torch computes and, if asked to, takes a digest of how it does."""

    def __init__(self, *, digested: bool) -> None:
        super().__init__()
        self.digest, self.numbers, self._digested = hashlib.sha256(), 0, digested
        self._made: dict[int, tuple[int, Tensor]] = {}

    def _named(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._named(part) for part in value]
        if isinstance(value, slice | torch.dtype):
            return str(value)
        return self._made[id(value)][0] if id(value) in self._made else describe(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._digested:
            call = [func.__name__, args, sorted(kwargs.items())]
            self.digest.update(json.dumps(self._named(call)).encode())
        result = func(*args, **kwargs)
        for part in result if isinstance(result, list | tuple) else [result]:
            if isinstance(part, Tensor):
                self.numbers += part.numel()
                self._made.setdefault(id(part), (len(self._made), part))
        return result


def recorded(density: Density, *, digested: bool = True) -> _Record:
    position = density.layout.zeros().new_tensor(probe_point(density.layout.size))
    rows = next(density.chunks())
    with _Record(digested=digested) as record:
        density.potential(position, rows)
    return record


class _Mappable(TorchFunctionMode):
    """Gives three idioms that ``vmap`` refuses an equal form that it takes.

    Pyro's enumeration reads ``data``, a multinomial assigns through a mask, and an ordered logistic
    fills in a tensor of zeros, which must therefore be each chain's own.
    """

    def __init__(self, position: Tensor) -> None:
        super().__init__()
        self._position = position

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DATA:
            return args[0].detach()
        if func is Tensor.__setitem__ and isinstance(args[2], int | float):
            target, index, value = args
            if getattr(index, "dtype", None) == torch.bool and index.shape == target.shape:
                return target.masked_fill_(index, value)
        result = func(*args, **(kwargs or {}))
        if func in _BLANKS and result.is_floating_point():
            return result + self._position.new_zeros((), dtype=result.dtype, device=result.device)
        return result


def _log(x: Tensor) -> Tensor:
    return torch.where(x == 0, -torch.inf, torch.where(x == 0, 1, x).log())


@contextmanager
def _mappable(position: Tensor) -> Iterator[None]:
    """Pyro sums out discrete sites with a logarithm of its own, which ``vmap`` cannot take."""
    own, torch_log.safe_log = torch_log.safe_log, _log
    try:
        with _Mappable(position):
            yield
    finally:
        torch_log.safe_log = own


@torch.enable_grad()
def _together(density: Density, mode: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    def sums(position: Tensor) -> tuple[Tensor, Tensor]:
        with mode(position):
            return density.sums(position, None, "all")

    positions.requires_grad_()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        totals, terms = torch.vmap(sums)(positions)
    return terms, gradient_of(totals.sum(), positions)


def _in_turn(density: Density, positions: Tensor, seeds: np.ndarray | None) -> tuple[Tensor, ...]:
    if seeds is None:
        energies = map(density.energy, positions)
    else:
        energies = map(density.estimate, positions, map(density.batch, seeds))
    return tuple(map(torch.stack, zip(*energies, strict=True)))


def _mode_for(density: Density) -> Any:
    """The quickest under which the model can be mapped, or None."""
    for mode in () if density.plate else (nullcontext, _mappable):
        # Any other fault shows again when the chains take turns.
        with suppress(RuntimeError, ValueError):
            _together(density, mode, density.layout.zeros().expand(2, -1) + 0.1)
            return mode
    return None


@preparing()
def batched(density: Density, multiple: int) -> Batched:
    """Under ``vmap`` if the model allows it, which one that branches on a value does not."""
    layout, mode, cost = density.layout, _mode_for(density), np.inf
    if mode:
        cost = _MICROSECONDS * recorded(density, digested=False).numbers + layout.size / 20
        cost /= _PYTHON if layout.device.type == "cpu" else 100

    @preparing()
    def evaluate(positions: np.ndarray, seeds: np.ndarray | None) -> Energy:
        rows = torch.from_numpy(positions).to(layout.device)
        with precision_for(density, exact=True):
            found: Any = _together(density, mode, rows) if mode else None
            # Where torch raises for one chain, it gives nothing for the others.
            if found is None or found[0].isnan().all():
                found = _in_turn(density, rows.detach(), seeds)
        return Energy(*(to_numpy(part).astype(float) for part in found))

    return Batched.of(density, layout.shapes.values(), evaluate, multiple, cost)
