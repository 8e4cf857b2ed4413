"""What NumPyro's ``MCMC`` knows about a run and does not tell its kernel.

A kernel is told neither the thinning nor the number of draws. It needs them to count gradients
and divergences between kept draws, and to refuse a run that cannot fit in memory. ``MCMC`` offers
no other way, so this module, and no other, looks for that object on the caller's stack and reads
its private attributes.
"""

import inspect
import math
from typing import Any, NamedTuple

import jax
from numpyro.infer import MCMC


class Call(NamedTuple):
    """A run's number of transitions and thinning, the draws that it stores, and sites left out.

    ``compiles`` says that NumPyro will compile its loop anew, whatever the state's form.
    """

    length: int = 0
    thinning: int = 1
    stored: int = 0
    dropped: tuple[str, ...] = ()
    progress_bar: bool = False
    mcmc: MCMC | None = None
    compiles: bool = False


def current_call() -> Call:
    """The run that is calling; under any other driver, one without end that keeps every draw."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "run" and isinstance(mcmc := frame.f_locals.get("self"), MCMC):
            stored = mcmc.num_chains * (mcmc.num_samples // mcmc.thinning)
            earlier = {math.prod(leaf.shape[:2]) for leaf in jax.tree.leaves(mcmc._states)}
            return Call(
                mcmc._collection_params["upper"],
                mcmc.thinning,
                stored if mcmc.postprocess_fn is None else 0,
                tuple(f.removeprefix("~z.") for f in frame.f_locals["extra_fields"]),
                mcmc.progress_bar,
                mcmc,
                not mcmc.progress_bar or earlier != {stored},
            )
        frame = frame.f_back
    return Call()


def arguments_of(mcmc: MCMC) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model arguments of the last run."""
    return mcmc._args, mcmc._kwargs
