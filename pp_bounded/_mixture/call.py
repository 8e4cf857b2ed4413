"""What ``sample_mixture`` does with its arguments and its result, in either back end."""

from collections.abc import Callable, Mapping, Sized
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._io.report import warn_of_wall

from .join import combine
from .plan import ModePlan, Resumable, Seed, sample_modes


def seeds_of(
    center: Any, modes: Any, init_params: Any, map_arrays: Callable[..., Any]
) -> list[Seed]:
    """``center`` is the kernel's. ``map_arrays(function, params)`` is the back end's tree map."""
    if center is not None:
        raise ValueError("The kernel has a center. In a mixture, give the centres as modes.")
    if isinstance(modes, Mapping) or (isinstance(modes, Sized) and not len(modes)):
        raise ValueError("modes must be a number, or a list with one centre for each mode.")
    if np.iterable(modes):
        if init_params is not None:
            raise ValueError("init_params starts the searches, but modes gives the centres.")
        return [Seed(one, None, {}) for one in modes]
    count = whole("modes", modes)
    if init_params is None:
        return [Seed(None, None, {})] * count

    def row(number: int, array: Any) -> Any:
        if np.shape(array)[:1] != (count,):
            raise ValueError(
                f"init_params must be arrays with a leading axis of {count}, one per mode."
            )
        return array[number]

    return [Seed(None, map_arrays(partial(row, n), init_params), {}) for n in range(count)]


def held_out_density(
    held_out: Any, mode_weights: Any, bind: Callable[[Any, Any], Any] | None
) -> Any:
    """The model bound to ``held_out``, or None. ``bind`` is None for a potential."""
    if held_out is None:
        return None
    if not (isinstance(mode_weights, str) and mode_weights == "stacking") or bind is None:
        raise ValueError('held_out is for mode_weights="stacking", and needs a model.')
    if not isinstance(held_out, tuple | Mapping):
        raise TypeError("held_out must be a tuple of the model's arguments, or a dict of them.")
    density = bind((), held_out) if isinstance(held_out, Mapping) else bind(held_out, {})
    if not density.structure.observed:
        raise ValueError("With held_out the model observes nothing. Include the targets.")
    return density


def run_mixture(
    plan: ModePlan, stored_bytes: int, executor: Executor | None, resumable: Resumable | None
) -> InferenceData:
    """``stored_bytes`` is the size of one draw's sites."""
    result = sample_modes(
        plan,
        partial(combine, weighting=plan.mode_weights, requested=plan.count),
        bytes_per_draw=stored_bytes + plan.derived_bytes,
        remedy="Raise thinning, or keep fewer draws or modes.",
        executor=executor,
        resumable=resumable,
    )
    warn_of_wall(result["region"])
    return assemble(result)
