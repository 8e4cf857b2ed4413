"""``sample_mixture``: bounded chains in several modes of any Pyro model."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pp_bounded import _report
from pp_bounded._draw_store import Record
from pp_bounded._export import Request
from pp_bounded._inference_data import InferenceData, assemble
from pp_bounded._mixture import Groups, combine
from pp_bounded._options import whole
from pp_bounded._schedule import Schedule
from pp_bounded._sealed import PathLike
from pp_bounded._state import ChainState
from pp_bounded._weights import check_weighting, log_predictive

from . import _checks, _export, _simulation
from ._density import Density, ModelDensity
from ._kernel import BoundedMALA
from ._modes import Chains, Plan, Seed, sample_modes
from ._noise import new_seed, seeded


def _starts(kernel: BoundedMALA, modes: Any, initial: Any) -> list[tuple[Any, Any]]:
    """Each mode's centre, and the start of its search."""
    if kernel._center is not None:
        raise ValueError("The kernel has a center. In a mixture, give the centres as modes.")
    if isinstance(modes, Mapping) or (isinstance(modes, Sized) and not len(modes)):
        raise ValueError("modes must be a number, or a list with one centre for each mode.")
    if np.iterable(modes):
        if initial is not None:
            raise ValueError("initial_params starts the searches, but modes gives the centres.")
        return [(center, None) for center in modes]
    count = whole("modes", modes)
    if initial is None:
        return [(None, None)] * count
    if not isinstance(initial, Mapping) or any(
        np.shape(v)[:1] != (count,) for v in initial.values()
    ):
        raise ValueError(
            f"initial_params must be a dict of tensors with a leading axis of {count}, one for "
            "each mode."
        )
    return [(None, {name: value[i] for name, value in initial.items()}) for i in range(count)]


def _held_out_density(kernel: BoundedMALA, held_out: Any, weights: Any) -> ModelDensity | None:
    if held_out is None:
        return None
    if not (isinstance(weights, str) and weights == "stacking") or kernel.model is None:
        raise ValueError('held_out is for weights="stacking", and needs a model.')
    if not isinstance(held_out, tuple | Mapping):
        raise TypeError("held_out must be a tuple of the model's arguments, or a dict of them.")
    args, kwargs = ((), held_out) if isinstance(held_out, Mapping) else (held_out, {})
    density = kernel._bind(args, kwargs, None, None)
    if not (isinstance(density, ModelDensity) and density.structure.observed):
        raise ValueError("With held_out the model observes nothing. Include the targets.")
    return density


def _keep(density: Density, state: ChainState) -> Record:
    own = density.constrain if isinstance(density, ModelDensity) else density.layout.unflatten
    return {"posterior": own(state.position)}


def _finish(
    kernel: BoundedMALA, request: Request, held_out: ModelDensity | None, chains: Chains
) -> tuple[Groups, Any]:
    samples, density, first = chains.kept["posterior"], chains.density, not chains.window.start
    with seeded(request.key, chains.number, chains.window.start):
        prior = request.prior_predictive if first else False
        request = replace(request, key=new_seed(), prior_predictive=prior)
        labels = _export.labels_of(request, density)
        groups = _export.draw_groups(density, samples, labels, request)
    groups |= _export.region_groups(kernel._options, density, chains.summary, samples, labels)
    groups["posterior"].attrs["exact"] = int(kernel._options.exact)
    if first:
        labels.warn_of_unused()
    if held_out is None:
        return groups, None
    shape = _export.shape_of(samples)
    values = _simulation.over_draws(
        _simulation.log_likelihood, held_out, samples, shape, "stacking"
    )
    return groups, np.concatenate([log_predictive(pointwise) for pointwise in values.values()])


def sample_mixture(
    kernel: BoundedMALA,
    *model_args: Any,
    seed: int,
    modes: int | Sequence[Any],
    num_warmup: int = 500,
    num_samples: int = 1000,
    thinning: int = 1,
    chains_per_mode: int = 1,
    weights: str | Sequence[float] = "equal",
    held_out: tuple[Any, ...] | Mapping[str, Any] | None = None,
    initial_params: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    **groups: Any,
) -> InferenceData:
    """Sample a bounded region around each of several modes of a Pyro model, and weight them.

    The arguments and the result are those of ``pp_bounded.sample_mixture``, with a ``seed`` for
    its key and Pyro's name, ``initial_params``, for the searches' starts. Torch's global generator
    is left as it was.

    Example:
        >>> import pyro, pyro.distributions as dist, torch
        >>> def model():
        ...     x = pyro.sample("x", dist.Normal(0.0, 3.0))
        ...     pyro.sample("y", dist.Normal(x**2, 0.5), obs=torch.tensor(4.0))
        >>> starts = {"x": torch.tensor([-1.0, 1.0, 3.0])}
        >>> idata = sample_mixture(BoundedMALA(model, beta=3), seed=0, modes=3, num_warmup=20,
        ...                        num_samples=20, initial_params=starts, progress_bar=False)
        >>> idata.posterior["chain_weight"].values
        array([0.5, 0.5])
    """
    if not isinstance(kernel, BoundedMALA):
        raise TypeError(f"kernel must be Pyro's BoundedMALA, not {type(kernel).__name__}.")
    schedule, kwargs = Schedule(num_warmup, num_samples, thinning), model_kwargs or {}
    starts = _starts(kernel, modes, initial_params)
    check_weighting(weights, len(starts), held_out=held_out is not None)
    with seeded(seed):
        request = Request.of(groups, new_seed())
        density = kernel._bind(model_args, kwargs, *starts[0])
        other = _held_out_density(kernel, held_out, weights)
    request.check(density.structure, density.slices)
    for center, _ in starts:
        _checks.checked_center(density, center)

    itemsize, derived = density.layout.dtype.itemsize, 0
    if density.structure:
        copies = request.log_likelihood + request.posterior_predictive
        derived = copies * density.structure.num_terms * itemsize
    plan = Plan(
        kernel=kernel,
        seed=seed,
        seeds=[partial(lambda start, _: Seed(density, *start), start) for start in starts],
        schedule=schedule,
        chains_per_mode=whole("chains_per_mode", chains_per_mode),
        evidence=isinstance(weights, str) and weights == "evidence",
        progress_bar=progress_bar,
        keep=_keep,
        finish=partial(_finish, kernel, request, other),
        derived_bytes=derived,
    )
    resumable = None
    if checkpoint is not None:
        output = vars(request) | {"key": None, "weights": weights, "held_out": held_out}
        own = {"data": (model_args, kwargs), "modes": starts, "init_strategy": kernel._strategy}
        resumable = checkpoint, "sample_mixture", plan.fingerprint(density, output, **own)
    result = sample_modes(
        plan,
        partial(combine, weighting=weights, requested=len(starts)),
        bytes_per_draw=density.layout.size * itemsize + derived,
        remedy="Raise thinning, or keep fewer draws or modes.",
        resumable=resumable,
    )
    _report.warn_of_wall(result["region"])
    return assemble(result)
