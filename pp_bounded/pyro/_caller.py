"""What Pyro's ``MCMC`` does not tell a kernel.

A kernel is told neither how many draws will be kept nor which worker it serves, and ``MCMC`` offers
no other way to learn them. So this module, and no other, looks for that object on the caller's
stack and reads its private attributes.
"""

import inspect
from typing import Any, NamedTuple

from pyro.infer.mcmc import api

from pp_bounded._io.export import NO_DRAWS


def _caller(kind: type) -> Any:
    """The nearest object of this kind from whose method the kernel was called, if any."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is vars(api) and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def start_holder(kernel: Any) -> Any:
    """The object on which a chain's ``initial_params`` wait for it.

    Parallel workers all set theirs on the one kernel before any of them starts, so on the kernel
    the last chain's would overwrite the others'.
    """
    return _caller(api._Worker) or kernel


class Call(NamedTuple):
    """How many draws will be kept, whether progress is shown, and the maps for the draws."""

    stored: int = 0
    progress_bar: bool = False
    transforms: Any = None


def current_call() -> Call:
    mcmc = _caller(api.AbstractMCMC)
    if mcmc is None:
        return Call()
    stored = mcmc.num_chains * mcmc.num_samples if isinstance(mcmc, api.MCMC) else 0
    return Call(stored, not getattr(mcmc.sampler, "disable_progbar", True), mcmc.transforms)


class Outcome(NamedTuple):
    """A run's arguments, its draws by chain, and each chain's ``diagnostics()``."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    samples: dict[str, Any]
    diagnostics: list[dict[str, Any]]


def finished(mcmc: Any) -> Outcome:
    """``StreamingMCMC`` has no draws. The public ``diagnostics()`` would compute every ESS."""
    if any(chain is None for chain in mcmc._diagnostics):
        raise ValueError(NO_DRAWS)
    return Outcome(mcmc._args, mcmc._kwargs, mcmc._samples or {}, mcmc._diagnostics)
