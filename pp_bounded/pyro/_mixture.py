"""``sample_mixture``: bounded chains in several modes of any Pyro model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pp_bounded._arguments import whole
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.export import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._mixture.call import held_out_density, run_mixture, seeds_of
from pp_bounded._mixture.join import Groups
from pp_bounded._mixture.plan import Chains, Resumable
from pp_bounded._mixture.weights import check_weighting, log_predictive
from pp_bounded._run.jobs import checked_executor
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Record
from pp_bounded._sampler.state import ChainState

from . import _checks, _export, _simulation
from ._density import Density, ModelDensity
from ._kernel import BoundedMALA
from ._modes import Plan
from ._noise import new_seed, seeded


def _by_site(function: Callable[[Any], Any], params: Any) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise TypeError(f"init_params must be a dict of tensors, not {type(params).__name__}.")
    return {name: function(value) for name, value in params.items()}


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
    groups |= _export.region_groups(kernel._options, density, chains.end, samples, labels)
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
    mode_weights: str | Sequence[float] = "equal",
    held_out: tuple[Any, ...] | Mapping[str, Any] | None = None,
    init_params: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    **groups: Any,
) -> InferenceData:
    """Sample a bounded region around each of several modes of a Pyro model, and weight them.

    The arguments and the result are those of ``pp_bounded.sample_mixture``, with a ``seed`` for
    its key. Torch's global generator is left as it was.

    Example:
        >>> import pyro, pyro.distributions as dist, torch
        >>> def model():
        ...     x = pyro.sample("x", dist.Normal(0.0, 3.0))
        ...     pyro.sample("y", dist.Normal(x**2, 0.5), obs=torch.tensor(4.0))
        >>> starts = {"x": torch.tensor([-1.0, 1.0, 3.0])}
        >>> idata = sample_mixture(BoundedMALA(model, beta=3), seed=0, modes=3, num_warmup=20,
        ...                        num_samples=20, init_params=starts, progress_bar=False)
        >>> idata.posterior["chain_weight"].values
        array([0.5, 0.5])
    """
    if not isinstance(kernel, BoundedMALA):
        raise TypeError(f"kernel must be Pyro's BoundedMALA, not {type(kernel).__name__}.")
    schedule, kwargs = Schedule(num_warmup, num_samples, thinning), model_kwargs or {}
    executor = checked_executor(executor)
    seeds = seeds_of(kernel._center, modes, init_params, _by_site)
    check_weighting(mode_weights, len(seeds), held_out=held_out is not None)
    with seeded(seed):
        request = Request.of(groups, new_seed())
        density = kernel._bind(model_args, kwargs, seeds[0].center, seeds[0].init_params)
        bind = None if kernel.model is None else partial(kernel._bind, center=None, initial=None)
        other = held_out_density(held_out, mode_weights, bind)
    request.check(density.structure, density.slices)
    for one in seeds:
        _checks.checked_center(density, one.center)

    itemsize, derived = density.layout.dtype.itemsize, 0
    if density.structure:
        copies = request.log_likelihood + request.posterior_predictive
        derived = copies * density.structure.num_terms * itemsize
    plan = Plan(
        kernel=kernel,
        seed=seed,
        bind=lambda: density,
        count=len(seeds),
        seed_of=lambda number, _: seeds[number],
        schedule=schedule,
        chains_per_mode=whole("chains_per_mode", chains_per_mode),
        mode_weights=mode_weights,
        progress_bar=progress_bar,
        keep=_keep,
        finish=partial(_finish, kernel, request, other),
        derived_bytes=derived,
    )
    resumable = None
    if checkpoint is not None:
        output = vars(request) | {"key": None, "held_out": held_out}
        own = {"data": (model_args, kwargs), "modes": seeds, "init_strategy": kernel._strategy}
        fingerprint = plan.fingerprint(density, output, **own)
        resumable = Resumable(checkpoint, "sample_mixture", fingerprint)
    return run_mixture(plan, density.layout.size * itemsize, executor, resumable)
