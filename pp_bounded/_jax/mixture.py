"""``sample_mixture``: bounded chains in several modes of any NumPyro model."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from pp_bounded._arguments import whole
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import InferenceData
from pp_bounded._mixture.call import held_out_density, run_mixture, seeds_of
from pp_bounded._mixture.join import Groups
from pp_bounded._mixture.plan import Chains, Resumable
from pp_bounded._mixture.weights import check_weighting, log_predictive
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.jobs import checked_executor
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Record

from . import export, identity, inputs, simulation
from .density import Density
from .kernel import BoundedMALA
from .modes import Plan
from .sharding import compiler_sharded
from .state import BoundedMALAState


def _predictive_density(density: Density, samples: Mapping[str, np.ndarray]) -> np.ndarray:
    """The log of each held-out observation's likelihood, averaged over the draws."""
    latent = {name: samples[name] for name in density.layout.names}
    shape = next(iter(latent.values())).shape[:2]
    values = simulation.over_draws(simulation.log_likelihood, density, latent, shape, "stacking")
    return np.concatenate([log_predictive(pointwise) for pointwise in values.values()])


def derived_bytes(density: Density, request: export.Request) -> int:
    """About how much the groups that were asked for add to each draw."""
    copies, structure = (
        request.log_likelihood + request.posterior_predictive,
        density.structure,
    )
    if not (copies and structure):
        return 0
    observed = jax.eval_shape(simulation.observations, density).values()
    return copies * density.layout.dtype.itemsize * sum(value.size for value in observed)


@dataclass(frozen=True)
class _Mixture:
    """What is done with each kept draw and each mode."""

    kernel: BoundedMALA
    arguments: tuple[tuple[Any, ...], Mapping[str, Any]]
    request: export.Request
    held_out: Density | None
    num_draws: int
    _names: list[str] = dataclasses.field(default_factory=list)

    @cached_property
    def _constrain(self) -> Any:
        return self.kernel.postprocess_fn(*self.arguments)

    def keep(self, density: Density, state: BoundedMALAState) -> Record:
        values = self._constrain(state.z)
        if not self._names:
            self._names.extend(export.named_leaves(values))
        return {"posterior": dict(zip(self._names, jax.tree.leaves(values), strict=True))}

    def finish(self, chains: Chains) -> tuple[Groups, Any]:
        samples, density, request = chains.kept["posterior"], chains.density, self.request
        assert request.key is not None
        labels = request.labels(density)
        own = dataclasses.replace(request, key=jax.random.fold_in(request.key, chains.number))
        found = export.draw_groups(density, samples, labels, own, chains.window, self.num_draws)
        found |= export.region_groups(self.kernel, density, chains.end, samples, labels)
        found["posterior"].attrs["exact"] = int(self.kernel._options.exact)
        if not chains.window.start:
            labels.warn_of_unused()
        return found, None if self.held_out is None else _predictive_density(self.held_out, samples)


def sample_mixture(
    kernel: BoundedMALA,
    *model_args: Any,
    key: jax.Array,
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
    """Sample a bounded region around each of several modes, and weight them.

    Modes that coincide are merged. One whose search fails or whose chain blows up is left out with
    a ``ModeWarning``. The chains carry ``mode`` and ``chain_weight`` coordinates, which
    ``pp_bounded.evaluation`` honours; for ArviZ, see :func:`resample`.

    Args:
        kernel: The settings for every mode, without a ``center``.
        *model_args: The model's positional arguments.
        key: The random key.
        modes: How many searches to run, or a list of centres.
        num_warmup: As for ``MCMC``, for each chain.
        num_samples: As for ``MCMC``.
        thinning: As for ``MCMC``.
        chains_per_mode: Chains that share each mode's region.
        mode_weights: ``"equal"``; ``"evidence"``, the Laplace evidence times the Gaussian's mass
            inside the region; ``"stacking"`` on ``held_out``; or a number for each mode.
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
        >>> idata = sample_mixture(BoundedMALA(model, beta=3), key=jax.random.key(0), modes=6,
        ...                        num_samples=100, progress_bar=False)
        >>> idata.posterior["chain_weight"].values
        array([0.5, 0.5])
    """
    if not isinstance(kernel, BoundedMALA):
        raise TypeError(f"kernel must be a BoundedMALA, not {type(kernel).__name__}.")
    # Code compiled in an earlier call holds what the model closed over then.
    kernel._binder.forget()
    executor = checked_executor(executor)
    args, kwargs, held_out = compiler_sharded((model_args, model_kwargs or {}, held_out))
    run_key, export_key = jax.random.split(key)
    request = export.Request.of(groups, export_key)
    schedule = Schedule(num_warmup, num_samples, thinning)
    seeds = seeds_of(kernel._center, modes, init_params, jax.tree.map)
    for center in [seed.center for seed in seeds] if np.iterable(modes) else ():
        inputs.checked_center(kernel._first_density(center, None, (), args, kwargs), center)
    check_weighting(mode_weights, len(seeds), held_out=held_out is not None)
    other = held_out_density(held_out, mode_weights, kernel._bind if kernel._is_model else None)
    chains = whole("chains_per_mode", chains_per_mode)
    density = kernel._first_density(seeds[0].center, seeds[0].init_params, (), args, kwargs)

    resumable = None
    if checkpoint is not None:
        settings = identity.settings_of(
            key,
            data=(args, kwargs),
            modes=[seed.center for seed in seeds] if np.iterable(modes) else len(seeds),
            init_params=init_params,
            chains_per_mode=chains,
            init_strategy=kernel._strategy,
            **vars(schedule),
            **identity.options_of(kernel._options),
        )
        output = identity.output_of(request) | {"mode_weights": mode_weights, "held_out": held_out}
        fingerprint = Fingerprint(settings, {"the model": identity.probe(density)}, output)
        resumable = Resumable(checkpoint, "sample_mixture", fingerprint)

    mixture = _Mixture(kernel, (args, kwargs), request, other, schedule.kept)
    plan = Plan(
        kernel=kernel,
        key=run_key,
        args=args,
        kwargs=kwargs,
        count=len(seeds),
        seed_of=lambda number, _: seeds[number],
        schedule=schedule,
        chains_per_mode=chains,
        mode_weights=mode_weights,
        progress_bar=progress_bar,
        keep=mixture.keep,
        finish=mixture.finish,
        derived_bytes=0 if checkpoint is None else derived_bytes(density, request),
    )
    return run_mixture(plan, density.stored_bytes(), executor, resumable)
