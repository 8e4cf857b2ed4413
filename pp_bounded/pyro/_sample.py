"""``sample``: the posterior of a Pyro model in one call."""

import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import cloudpickle
import joblib
from joblib.externals.loky import get_reusable_executor

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._mixture.call import starts_of
from pp_bounded._run.convergent import Goal, Sampling, split_keywords
from pp_bounded._run.mixing import MIN_ESS

from ._host import Host
from ._kernel import BoundedMALA, settings_of
from ._layout import by_site
from ._noise import new_seed, seeded


def _processes(host: Host, num_chains: int) -> Executor | None:
    """A process for each core, if the model is on the CPU and can be sent to one.

    Threads would not do: a Pyro model runs in Python, one thread at a time.
    """
    cores = joblib.cpu_count()
    count = min(cores, num_chains)
    if count == 1 or host.density.layout.device.type != "cpu":
        return None
    try:
        cloudpickle.dumps(host)
    except (pickle.PicklingError, TypeError):
        return None
    return get_reusable_executor(count, timeout=60, env={"OMP_NUM_THREADS": str(cores // count)})


def sample(
    model: Callable[..., Any] | None = None,
    *model_args: Any,
    seed: int,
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
    """Sample a Pyro model's posterior with several chains, for as long as they need to mix.

    The arguments and the result are those of ``pp_bounded.sample``, with a ``seed`` for its key.
    The chains run in a process for each core. Torch's global generator is left as it was.

    Example:
        >>> import pyro, pyro.distributions as dist, torch
        >>> def model(y):
        ...     pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), 1), obs=y)
        >>> idata = sample(model, torch.tensor(4.0), seed=0, num_chains=1, progress_bar=False)
        >>> round(float(idata.posterior["x"].mean()))
        2
    """
    own, groups = split_keywords(settings)
    options, center, strategy, bind = settings_of(BoundedMALA(model, **own))
    goal, kwargs = (
        Goal.of(num_chains, num_warmup, num_samples, max_samples, ess),
        model_kwargs or {},
    )
    starts = starts_of(init_params, num_chains, "chain", by_site)
    host = bind(model_args, kwargs, seed, center, starts[0])
    with seeded(seed):
        request = Request.of(groups, new_seed())
    return Sampling(host, options, goal, center, starts, request, threaded=False).run(
        executor=_processes(host, num_chains) if executor is None else executor,
        checkpoint=checkpoint,
        progress_bar=progress_bar,
        data=(model_args, kwargs),
        init_params=init_params,
        init_strategy=strategy,
    )
