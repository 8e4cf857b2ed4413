"""``sample`` and ``sample_mixture``: the posterior of a Pyro model in one call."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from itertools import islice, repeat
from typing import Any

from pp_bounded._arguments import PathLike
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._run.call import Call, Goal, Wanted, held_out_host, split_keywords
from pp_bounded._run.driver import TURN, run
from pp_bounded.evaluation._mixing import MIN_ESS

from ._backend import new_seed, seeded
from ._kernel import BoundedMALA, settings_of
from ._layout import by_site


def _request(groups: Mapping[str, Any], seed: int) -> Request:
    with seeded(seed):
        return Request.of(groups, new_seed())


def sample(
    model: Callable[..., Any] | None = None,
    *model_args: Any,
    seed: int,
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
    """Sample a Pyro model's posterior with each of its modes at its true mass.

    The arguments and the result are those of ``pp_bounded.sample``, with a ``seed`` for its key.
    Torch's global generator is left as it was.

    Example:
        >>> import pyro, pyro.distributions as dist, torch
        >>> def model(y):
        ...     pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), 1), obs=y)
        >>> idata = sample(model, torch.tensor(4.0), seed=0, progress_bar=False)
        >>> round(float(idata.posterior["x"].mean()))
        2
    """
    own, groups = split_keywords(settings)
    options, center, strategy, bind = settings_of(BoundedMALA(model, **own))
    goal, kwargs = (
        Goal.to_mix(num_chains, num_warmup, num_samples, max_samples, ess),
        model_kwargs or {},
    )
    wanted = Wanted.unasked(center, init_params, num_chains, by_site)
    with TURN:
        request = _request(groups, seed)
        return run(
            Call(bind(model_args, kwargs, seed, *wanted.first), options, goal, wanted, request),
            executor=executor,
            checkpoint=checkpoint,
            progress_bar=progress_bar,
            data=(model_args, kwargs),
            num_chains=num_chains,
            center=center,
            init_params=init_params,
            init_strategy=strategy,
        )


def sample_mixture(
    kernel: BoundedMALA,
    *model_args: Any,
    seed: int,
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

    The arguments and the result are those of ``pp_bounded.sample_mixture``, with a ``seed`` for
    its key. Torch's global generator is left as it was.

    Example:
        >>> import pyro, pyro.distributions as dist, torch
        >>> def model():
        ...     x = pyro.sample("x", dist.Normal(0.0, 3.0))
        ...     pyro.sample("y", dist.Normal(x**2, 0.5), obs=torch.tensor(4.0))
        >>> starts = {"x": torch.tensor([-1.0, 1.0, 3.0])}
        >>> idata = sample_mixture(BoundedMALA(model), seed=0, modes=3, num_warmup=100,
        ...                        num_samples=200, init_params=starts, progress_bar=False)
        >>> idata.region["chain_weight"].values.round(1)
        array([0.5, 0.5])
    """
    if not isinstance(kernel, BoundedMALA):
        raise TypeError(f"kernel must be Pyro's BoundedMALA, not {type(kernel).__name__}.")
    options, center, strategy, bind = settings_of(kernel)
    goal, kwargs = (
        Goal.fixed(chains_per_mode, num_warmup, num_samples, thinning),
        model_kwargs or {},
    )
    wanted = Wanted.of(center, modes, init_params, mode_weights, held_out, by_site)
    with TURN:
        request, host = _request(groups, seed), bind(model_args, kwargs, seed, *wanted.first)
        other = held_out_host(held_out, wanted, bind if host.density.structure else None)
        guesses: Any = zip(
            wanted.centers or repeat(None), wanted.starts or repeat(None), repeat({})
        )
        return run(
            Call(host, options, goal, wanted, request, other),
            executor=executor,
            checkpoint=checkpoint,
            progress_bar=progress_bar,
            data=(model_args, kwargs),
            modes=list(islice(guesses, wanted.searches)),
            chains_per_mode=chains_per_mode,
            num_samples=num_samples,
            thinning=thinning,
            init_strategy=strategy,
            held_out=held_out,
        )
