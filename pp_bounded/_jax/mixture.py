"""``sample_mixture``: bounded chains in several modes of any NumPyro model."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpyro.infer import init_to_uniform

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._mixture.call import Mixture, guesses_of, held_out_host
from pp_bounded._run.schedule import Schedule

from .checks import checked_center
from .kernel import BoundedMALA, settings_of
from .sharding import compiler_sharded


def sample_mixture(
    kernel: BoundedMALA,
    *model_args: Any,
    key: jax.Array,
    modes: int | Sequence[Any],
    num_warmup: int = 500,
    num_samples: int = 1000,
    thinning: int = 1,
    chains_per_mode: int = 1,
    mode_weights: str | Sequence[float] = "mass",
    held_out: tuple[Any, ...] | Mapping[str, Any] | None = None,
    init_params: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    **groups: Any,
) -> InferenceData:
    """Sample a posterior that has several modes: each mode apart, weighted by its mass.

    Modes that coincide are merged, and the space is divided among the rest, so that each point
    counts once. One whose search fails or whose chain blows up is left out with a ``ModeWarning``.
    The chains carry ``mode`` and ``chain_weight`` coordinates, which ``pp_bounded.evaluation``
    honours; for ArviZ, see :func:`resample`.

    Args:
        kernel: The settings for every mode, without a ``center``.
        *model_args: The model's positional arguments.
        key: The random key.
        modes: How many searches to run, or a list of centres.
        num_warmup: As for ``MCMC``, for each chain.
        num_samples: As for ``MCMC``.
        thinning: As for ``MCMC``.
        chains_per_mode: Chains that share each mode's region.
        mode_weights: ``"mass"``, the posterior's, estimated from the draws; ``"equal"``;
            ``"evidence"``, the Laplace approximation to the mass; ``"stacking"`` on ``held_out``;
            or a number for each mode.
        held_out: The model's arguments for other data, as a tuple or a dict.
        init_params: The searches' starts: unconstrained, with a leading axis of ``modes``.
        model_kwargs: The model's keyword arguments.
        executor: Runs the modes as jobs: a ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder to which draws go as they come, and from which the result is read as
            it is used. The same call goes on where a run that was stopped left off.
        progress_bar: Whether to show progress.
        **groups: The keywords of :func:`to_inference_data`, but for ``key``.

    Example:
        >>> import jax, numpyro, numpyro.distributions as dist
        >>> def model():
        ...     x = numpyro.sample("x", dist.Normal(0, 3))
        ...     numpyro.sample("y", dist.Normal(x**2, 0.5), obs=4.0)
        >>> idata = sample_mixture(BoundedMALA(model), key=jax.random.key(0), modes=6,
        ...                        progress_bar=False)
        >>> idata.posterior["chain_weight"].values.round(1)
        array([0.5, 0.5])
    """
    if not isinstance(kernel, BoundedMALA):
        raise TypeError(f"kernel must be a BoundedMALA, not {type(kernel).__name__}.")
    options, center, strategy, bind = settings_of(kernel)
    args, kwargs, held_out = compiler_sharded((model_args, model_kwargs or {}, held_out))
    run_key, export_key = jax.random.split(key)
    request, schedule = Request.of(groups, export_key), Schedule(num_warmup, num_samples, thinning)
    guesses = guesses_of(center, modes, init_params, jax.tree.map)
    host = bind(args, kwargs, run_key, *guesses[0])
    # A checkpoint's modes are searched for again, so these starts may not change between releases.
    if host.density.structure and not any(guess.center is not None for guess in guesses):
        host = replace(host, strategy=strategy or init_to_uniform)
    for guess in guesses:
        checked_center(host.density, guess.center)
    other = held_out_host(held_out, mode_weights, bind if host.density.structure else None)
    return Mixture(options, guesses, schedule, request, other).sample(
        host,
        chains_per_mode=chains_per_mode,
        mode_weights=mode_weights,
        executor=executor,
        checkpoint=checkpoint,
        progress_bar=progress_bar,
        settings={
            "key": key,
            "data": (args, kwargs),
            "modes": [guess.center for guess in guesses] if np.iterable(modes) else modes,
            "init_params": init_params,
            "init_strategy": strategy,
        },
        held_out=held_out,
    )
