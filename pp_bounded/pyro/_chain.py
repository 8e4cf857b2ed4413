"""One chain in torch: its steps, its progress, and its state as arrays that can be stored."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pp_bounded._run.driver import Codec
from pp_bounded._run.store import Saved
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import ChainState

from ._backend import to_numpy
from ._density import Density
from ._noise import Noise


@contextmanager
def arithmetic() -> Iterator[None]:
    """Gradients only inside the density, whatever the caller's mode, and NaN without a warning."""
    with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Products and convolutions in float32 proper on a GPU, where TF32 keeps only ten bits.

    That is noise to an energy test, and a flight under it is not reversible.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Torch 2.9 renamed these switches, and raises if the old and the new are mixed.
    if hasattr(cudnn, "conv"):
        holders, name, exact = [matmul, cudnn.conv, cudnn.rnn], "fp32_precision", "ieee"  # type: ignore[attr-defined]
    else:
        holders, name, exact = [matmul, cudnn], "allow_tf32", False  # type: ignore[assignment]
    with ExitStack() as exits:
        for holder in holders:
            exits.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, exact)
        yield


def precision_for(sampler: Sampler, density: Density) -> AbstractContextManager[None]:
    exact = sampler.correction == "full" and density.layout.device.type == "cuda"
    return full_precision() if exact else nullcontext()


def step(sampler: Sampler, density: Density, state: ChainState) -> ChainState:
    with arithmetic(), precision_for(sampler, density):
        return sampler.step(density, state, state.clock, Noise(state.point.offset))


def steps(sampler: Sampler, density: Density, state: ChainState, count: int) -> ChainState:
    for _ in range(count):
        state = step(sampler, density, state)
    return state


def progress(sampler: Sampler, state: ChainState) -> dict[str, str]:
    """For a progress bar."""
    averages = state.averages._replace(means=to_numpy(state.averages.means))
    return sampler.progress(state.step_size.item(), averages)


def _mapped(function: Callable[[str, Any], Any], nest: Any, path: str = "state") -> Any:
    """A state with ``function`` applied to each of its arrays' paths and that array."""
    if isinstance(nest, Tensor | np.generic):
        return function(path, nest)
    if isinstance(nest, ChainState):
        parts = {n: _mapped(function, part, f"{path}.{n}") for n, part in vars(nest).items()}
        return dataclasses.replace(nest, **parts)
    if isinstance(nest, tuple | list):
        names = getattr(nest, "_fields", range(len(nest)))
        items = [_mapped(function, p, f"{path}.{n}") for n, p in zip(names, nest, strict=True)]
        return getattr(nest, "_make", type(nest))(items)
    return nest


def _arrays(nest: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    _mapped(tensors.setdefault, nest)
    return to_numpy(tensors)


def _with_arrays(nest: Any, saved: Saved) -> Any:
    def read(path: str, like: Any) -> Any:
        return like.new_tensor(saved.arrays[path]) if like.ndim else saved.arrays[path][()]

    return _mapped(read, nest)


def _snapshot(both: tuple[ChainState, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that a chain needs to go on, the generators' states and the driver's notes included."""
    state, notes = both
    device, tensors = state.position.device, {"generator": torch.get_rng_state()}
    if device.type != "cpu":
        tensors["device generator"] = torch.get_device_module(device).get_rng_state(device)
    return to_numpy(tensors) | _arrays(state) | ({} if notes is None else {"notes": notes}), {}


def _restored(both: tuple[ChainState, Any], saved: Saved) -> tuple[ChainState, Any]:
    state, arrays = both[0], saved.arrays
    torch.set_rng_state(torch.tensor(arrays["generator"], device="cpu"))
    if (device := state.position.device).type != "cpu":
        generator = torch.tensor(arrays["device generator"], device="cpu")
        torch.get_device_module(device).set_rng_state(generator, device)
    return _with_arrays(state, saved), arrays.get("notes")


CODEC = Codec(_snapshot, _restored)

STATES = Codec(lambda states: (_arrays(states), {}), _with_arrays)
"""For chains that are seeded as they go."""
