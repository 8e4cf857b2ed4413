"""One chain in torch: its steps and its progress."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
import torch

from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import ChainState

from ._backend import Noise, to_numpy
from ._density import Density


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


def precision_for(density: Density, *, exact: bool) -> AbstractContextManager[None]:
    return full_precision() if exact and density.layout.device.type == "cuda" else nullcontext()


def step(sampler: Sampler, density: Density, state: ChainState) -> ChainState:
    with arithmetic(), precision_for(density, exact=sampler.correction == "full"):
        return sampler.step(density, state, state.clock, Noise(state.point.offset))


def progress(sampler: Sampler, state: ChainState) -> dict[str, str]:
    """For a progress bar."""
    averages = state.averages._replace(means=to_numpy(state.averages.means))
    return sampler.progress(state.step_size.item(), averages)
