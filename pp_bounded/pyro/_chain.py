"""One chain in torch: its steps, and what is reported of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from pp_bounded._io.report import Summary
from pp_bounded._sampler import chain as _chain
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.state import FIELDS, ChainState

from ._backend import to_numpy
from ._density import Density
from ._noise import Noise


@contextmanager
def arithmetic() -> Iterator[None]:
    """Gradients only inside the density, whatever the caller's mode, and NaN without a warning."""
    with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        yield


def step(options: Options, density: Density, state: ChainState) -> ChainState:
    with arithmetic():
        return _chain.step(options, density, state, state.clock, Noise(state.point.offset))


def statistics(state: ChainState) -> dict[str, Any]:
    """What is collected with a draw, in the types that the NumPyro kernel gives it."""
    real = np.float64 if state.point.offset.dtype == torch.float64 else np.float32
    types = {"diverging": np.bool_, "num_gradients": np.int32, "num_reflections": np.int32}
    return {name: types.get(name, real)(getattr(state, name).item()) for name in FIELDS}


def by_field(draws: Sequence[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([draw[name] for draw in draws]) for name in FIELDS}


def summary(state: ChainState) -> Summary:
    """On the host, because tensors cannot leave a process that is about to end."""
    return to_numpy(Summary(state.tally, state.fit, state.region.center, state.region.radius))


def stacked(chains: Sequence[Any]) -> Any:
    """Alike nests of arrays, joined along a new first axis."""
    first = chains[0]
    if isinstance(first, dict):
        return {name: stacked([chain[name] for chain in chains]) for name in first}
    if isinstance(first, tuple):
        return type(first)(*map(stacked, zip(*chains, strict=True)))
    return None if first is None else np.stack(chains)


def progress(options: Options, state: ChainState) -> dict[str, str]:
    """For a progress bar."""
    tally = state.tally._replace(means=to_numpy(state.tally.means))
    shown = {"step size": f"{state.step_size.item():.2e}"}
    shown["acc. prob"] = f"{float(tally.mean('acceptance')):.2f}"
    return shown | ({"wall": f"{float(tally.mean('contact')):.0%}"} if options.bounded else {})
