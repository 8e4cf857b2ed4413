"""``sample`` and ``sample_mixture``: the posterior of a NumPyro model in one call."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import jax

from pp_bounded._arguments import PathLike, jax_key
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._run.call import Call, Goal, Wanted, held_out_host, split_keywords
from pp_bounded._run.driver import TURN, run
from pp_bounded.evaluation._mixing import MIN_ESS

from .backend import compiler_sharded
from .kernel import BoundedMALA, settings_of
from .noise import derived


def sample(
    model: Callable[..., Any] | None = None,
    *model_args: Any,
    key: jax.Array | None = None,
    seed: int | None = None,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    ess: int = MIN_ESS,
    max_samples: int | None = None,
    init_params: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    progress_bar: bool = True,
    **settings: Any,
) -> InferenceData:
    """Sample a model's posterior, with each of its modes at its true mass.

    Searches from the prior and from near zero find the modes, and many short chains run in each.
    They go on until every R-hat is under 1.01 and every bulk and tail effective sample size has
    reached ``ess``. If they stop short of that, or diverge, a ``SamplingWarning`` says so. A later
    call that computes the same from other numbers reuses the compiled code.

    Args:
        model: A NumPyro model, or None with a ``potential_fn`` among the settings.
        *model_args: The model's positional arguments.
        key: The random key.
        seed: In place of ``key``, a number.
        num_chains: Of the result. Each is several short chains, end to end.
        num_warmup: The transitions before a short chain's draws. By default as many as it needs.
        num_samples: The fewest draws of each chain.
        ess: The effective sample size to reach, over all the chains.
        max_samples: The most draws of each chain. By default 20,000, or ``num_samples`` if that
            is more.
        init_params: The only starts from which to look for modes: unconstrained, with a leading
            axis of ``num_chains``.
        model_kwargs: The model's keyword arguments.
        executor: Draws from each mode elsewhere: a
            ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder to which draws go as they come. The same call goes on where a run that
            was stopped left off, or to a higher ``ess`` or ``max_samples``.
        progress_bar: Whether to show progress.
        **settings: The keywords of :class:`BoundedMALA` and of :func:`to_inference_data`.

    Example:
        >>> import jax, numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1), obs=y)
        >>> idata = sample(model, 4.0, seed=0, progress_bar=False)
        >>> round(float(idata.posterior["x"].mean()))
        2
    """
    own, groups = split_keywords(settings)
    options, center, strategy, bind = settings_of(BoundedMALA(model, **own))
    goal = Goal.to_mix(num_chains, num_warmup, num_samples, max_samples, ess)
    args, kwargs = compiler_sharded((model_args, model_kwargs or {}))
    run_key, export_key = derived(jax_key(key, seed), 0, 1)
    request = Request.of(groups, export_key)
    wanted = Wanted.unasked(center, init_params, num_chains, jax.tree.map)
    with TURN:
        return run(
            Call(bind(args, kwargs, run_key, *wanted.first), options, goal, wanted, request),
            executor=executor,
            checkpoint=checkpoint,
            progress_bar=progress_bar,
            data=(args, kwargs),
            num_chains=num_chains,
            center=center,
            init_params=init_params,
            init_strategy=strategy,
        )


def sample_mixture(
    kernel: BoundedMALA,
    *model_args: Any,
    key: jax.Array | None = None,
    seed: int | None = None,
    modes: int | Sequence[Any],
    num_warmup: int | None = None,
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
    """As :func:`sample`, for a fixed number of draws, with a choice of the modes and their weights.

    Modes that coincide are merged, and one whose search fails or whose chains blow up is left out
    with a ``ModeWarning``. The result visits each mode as often as it weighs, and is as long as it
    can be without repeating a draw. ``sample_stats["mode"]`` says where each draw is from.

    Args:
        kernel: The settings for every mode, without a ``center``.
        *model_args: The model's positional arguments.
        key: The random key.
        seed: In place of ``key``, a number.
        modes: How many searches to run, or a list of centres.
        num_warmup: As for :func:`sample`.
        num_samples: As for ``MCMC``, for each chain of each mode.
        thinning: As for ``MCMC``.
        chains_per_mode: The chains of each mode, and so of the result.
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
        >>> idata = sample_mixture(BoundedMALA(model), seed=0, modes=6, progress_bar=False)
        >>> idata.region["chain_weight"].values.round(1)
        array([0.5, 0.5])
    """
    if not isinstance(kernel, BoundedMALA):
        raise TypeError(f"kernel must be a BoundedMALA, not {type(kernel).__name__}.")
    options, center, strategy, bind = settings_of(kernel)
    goal = Goal.fixed(chains_per_mode, num_warmup, num_samples, thinning)
    args, kwargs, held_out = compiler_sharded((model_args, model_kwargs or {}, held_out))
    run_key, export_key = derived(key := jax_key(key, seed), 0, 1)
    request = Request.of(groups, export_key)
    wanted = Wanted.of(center, modes, init_params, mode_weights, held_out, jax.tree.map)
    with TURN:
        host = bind(args, kwargs, run_key, *wanted.first)
        other = held_out_host(held_out, wanted, bind if host.density.structure else None)
        return run(
            Call(host, options, goal, wanted, request, other),
            executor=executor,
            checkpoint=checkpoint,
            progress_bar=progress_bar,
            key=key,
            data=(args, kwargs),
            modes=wanted.centers or modes,
            chains_per_mode=chains_per_mode,
            num_samples=num_samples,
            thinning=thinning,
            init_params=init_params,
            init_strategy=strategy,
            held_out=held_out,
        )
