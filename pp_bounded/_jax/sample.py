"""``sample``: the posterior of a NumPyro model in one call."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import jax

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._mixture.call import starts_of
from pp_bounded._run.convergent import Goal, Sampling, split_keywords
from pp_bounded._run.mixing import MIN_ESS

from .kernel import BoundedMALA, settings_of
from .noise import derived
from .reuse import forget_changed_arrays, with_earlier_code
from .sharding import compiler_sharded


def sample(
    model: Callable[..., Any] | None = None,
    *model_args: Any,
    key: jax.Array,
    num_chains: int = 4,
    num_warmup: int = 1000,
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
    """Sample a model's posterior with several chains, for as long as they need to mix.

    The chains run side by side on the cores there are. They go on until every R-hat is under 1.01
    and every bulk and tail effective sample size has reached ``ess``. If they stop short of that,
    or diverge, a ``SamplingWarning`` says so. A later call with data of the same shapes reuses the
    compiled code.

    Args:
        model: A NumPyro model, or None with a ``potential_fn`` among the settings.
        *model_args: The model's positional arguments.
        key: The random key.
        num_chains: Each has its own start and its own search for a mode.
        num_warmup: As for ``MCMC``, for each chain.
        num_samples: The fewest draws of each chain.
        ess: The effective sample size to reach, over all the chains.
        max_samples: The most draws of each chain. By default 20,000, or ``num_samples`` if that
            is more.
        init_params: The chains' starts: unconstrained, with a leading axis of ``num_chains``.
        model_kwargs: The model's keyword arguments.
        executor: Runs the chains elsewhere: a ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder to which draws go as they come. The same call goes on where a run that
            was stopped left off.
        progress_bar: Whether to show progress.
        **settings: The keywords of :class:`BoundedMALA` and of :func:`to_inference_data`.

    Example:
        >>> import jax, numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1), obs=y)
        >>> idata = sample(model, 4.0, key=jax.random.key(0), progress_bar=False)
        >>> round(float(idata.posterior["x"].mean()))
        2
    """
    own, groups = split_keywords(settings)
    forget_changed_arrays(model or own.get("potential_fn"))
    options, center, strategy, bind = settings_of(BoundedMALA(model, **own))
    goal = Goal.of(num_chains, num_warmup, num_samples, max_samples, ess)
    args, kwargs = compiler_sharded((model_args, model_kwargs or {}))
    run_key, export_key = derived(key, 0, 1)
    request = Request.of(groups, export_key)
    starts = starts_of(init_params, num_chains, "chain", jax.tree.map)
    host = with_earlier_code(bind(args, kwargs, run_key, center, starts[0]))
    return Sampling(host, options, goal, center, starts, request, threaded=True).run(
        executor=executor,
        checkpoint=checkpoint,
        progress_bar=progress_bar,
        data=(args, kwargs),
        init_params=init_params,
        init_strategy=strategy,
    )
