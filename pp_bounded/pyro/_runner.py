"""A driver for one chain that hands over each kept draw, and can be stopped and resumed."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pp_bounded._run.interrupt import deferred_interrupt
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Draws, Record
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.state import ChainState

from . import _chain
from ._backend import to_numpy
from ._density import Density


def _mapped(function: Callable[[str, Any], Any], nest: Any, path: str = "state") -> Any:
    """A state with ``function`` applied to each of its arrays' paths and that array."""
    if isinstance(nest, Tensor | np.generic):
        return function(path, nest)
    if isinstance(nest, ChainState):
        parts = {n: _mapped(function, part, f"{path}.{n}") for n, part in vars(nest).items()}
        return dataclasses.replace(nest, **parts)
    if isinstance(nest, tuple):
        names = getattr(nest, "_fields", range(len(nest)))
        items = [_mapped(function, p, f"{path}.{n}") for n, p in zip(names, nest, strict=True)]
        return getattr(nest, "_make", tuple)(items)
    return nest


def _snapshot(state: ChainState, notes: np.ndarray) -> dict[str, np.ndarray]:
    """All that a chain needs to go on, the generators' states included."""
    device, tensors = state.position.device, {"generator": torch.get_rng_state()}
    if device.type != "cpu":
        tensors["device generator"] = torch.get_device_module(device).get_rng_state(device)
    _mapped(tensors.setdefault, state)
    return to_numpy(tensors) | {"notes": notes}


def _restored(state: ChainState, notes: np.ndarray, arrays: dict[str, np.ndarray]) -> ChainState:
    device, notes[...] = state.position.device, arrays["notes"]
    torch.set_rng_state(torch.tensor(arrays["generator"], device="cpu"))
    if device.type != "cpu":
        generator = torch.tensor(arrays["device generator"], device="cpu")
        torch.get_device_module(device).set_rng_state(generator, device)

    def read(path: str, like: Any) -> Any:
        return like.new_tensor(arrays[path]) if like.ndim else arrays[path][()]

    return _mapped(read, state)


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs the chains of one mode, one after another."""

    options: Options
    density: Density
    schedule: Schedule
    draws: Draws
    bar: Any

    def run(
        self,
        chain: int,
        state: ChainState,
        keep: Callable[[int, ChainState], Record],
        notes: np.ndarray,
    ) -> ChainState:
        """Store what ``keep`` makes of each kept draw's number and state; return the last state.

        ``notes`` is an array that ``keep`` fills in, which is saved and restored with the state.
        """
        schedule, done = self.schedule, 0
        remaining, thinning = np.array([schedule.length, schedule.thinning])
        clock = state.clock._replace(remaining=remaining, thinning=thinning)
        state = dataclasses.replace(state, clock=clock)
        journal = self.draws.journal(_snapshot(state, notes)) if self.draws.checkpoint else None
        if journal and journal.saved:
            done, state = journal.saved.done, _restored(state, notes, journal.saved.arrays)
            self.bar.update(done)
        with deferred_interrupt() if journal else nullcontext() as pressed:
            for count, draw in schedule.blocks(done):
                for _ in range(count):
                    state = _chain.step(self.options, self.density, state)
                    self.bar.update()
                done += count
                if not self.bar.disable:
                    self.bar.set_postfix(_chain.progress(self.options, state), refresh=False)
                if draw is not None:
                    self.draws.put(chain, draw, keep(draw, state))
                stop = pressed is not None and pressed.is_set()
                if journal and (stop or journal.due or done == schedule.length):
                    journal.save(done, _snapshot(state, notes))
                if stop:
                    break
        return state
