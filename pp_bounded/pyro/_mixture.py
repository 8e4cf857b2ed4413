"""``sample_mixture``: bounded chains in several modes of any Pyro model."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._mixture.call import Mixture, guesses_of, held_out_host
from pp_bounded._run.schedule import Schedule

from ._checks import checked_center
from ._kernel import BoundedMALA, settings_of
from ._layout import by_site
from ._noise import new_seed, seeded


def sample_mixture(
    kernel: BoundedMALA,
    *model_args: Any,
    seed: int,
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
    """Sample a Pyro posterior that has several modes: each mode apart, weighted by its mass.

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
        >>> idata.posterior["chain_weight"].values.round(1)
        array([0.5, 0.5])
    """
    if not isinstance(kernel, BoundedMALA):
        raise TypeError(f"kernel must be Pyro's BoundedMALA, not {type(kernel).__name__}.")
    options, center, strategy, bind = settings_of(kernel)
    schedule, kwargs = Schedule(num_warmup, num_samples, thinning), model_kwargs or {}
    guesses = guesses_of(center, modes, init_params, by_site)
    host = bind(model_args, kwargs, seed, *guesses[0])
    with seeded(seed):
        request = Request.of(groups, new_seed())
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
            "data": (model_args, kwargs),
            "modes": [(*guess, {}) for guess in guesses],
            "init_strategy": strategy,
        },
        held_out=held_out,
    )
