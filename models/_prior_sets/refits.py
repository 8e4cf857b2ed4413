"""The refits behind the prior-to-posterior divergence check of Nott et al."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._jax import simulation, sites
from pp_bounded._jax.density import Density
from pp_bounded.evaluation import ConflictCheck, divergence_conflict
from pp_bounded.evaluation._conflict.divergence import refitted_conflict

from .elbo import surprises
from .numpyro_problem import NumPyroProblem
from .problem import Start
from .svi import Settings, optimise, warn_of_unfinished


def refit_conflict(
    model: Callable[..., Any],
    *model_args: Any,
    key: jax.Array,
    num_refits: int = 99,
    options: Mapping[str, Any] | None = None,
    start: Start = None,
    false_alarm: float = 0.05,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
) -> ConflictCheck:
    """How often data drawn from the prior move it at least as far as the real data do.

    The real data and each simulated data set are fitted alike, by mean-field VI, and scored by
    KL(fit ‖ prior) and, for each site, by how unlikely its prior finds the fit. So without
    conflict the p-value is uniform, however rough the fits.

    Args:
        model: Any NumPyro model with a proper prior on continuous sites.
        *model_args: Its positional arguments, the observations among them.
        key: The random key.
        num_refits: The number of simulated data sets. The least p-value is 1/(num_refits + 1).
        options: ``num_steps``, ``learning_rate``, ``initial_sd`` and ``kl_scale``, as for
            :func:`fit_vi`.
        start: As for :func:`fit_vi`. All fits share it, so it must not come from the real data.
        false_alarm: The p-value at or under which the verdict is ``"misplaced"``.
        model_kwargs: The model's keyword arguments.
        progress_bar: Whether to show one.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        >>> check = refit_conflict(model, np.full(10, 6.0), key=jax.random.key(0), num_refits=19,
        ...                        progress_bar=False)
        >>> check.p_value, check.verdict
        (0.05, 'misplaced')
    """
    NumPyroProblem.checked_key(key)
    whole("num_refits", num_refits)
    # Refuses too few refits for this false_alarm before any is made.
    divergence_conflict(0.0, np.zeros(num_refits), false_alarm=false_alarm)
    settings = Settings.of(options or {})
    problem = NumPyroProblem.of(model, model_args, model_kwargs)
    problem.check()
    if not (problem.structure.observed and problem.structure.simulable):
        raise ValueError(
            "Refits need observed sites that can be drawn from. Pass the observations, and write "
            "the likelihood with numpyro.sample, not numpyro.factor."
        )
    fits = _refits(problem, settings, key, start, num_refits)
    bar = tqdm(fits, "refits", num_refits + 1, unit="fit", disable=not progress_bar)
    divergences, by_site = map(np.array, zip(*bar, strict=True))
    by_name = dict(zip(problem.density.layout.names, by_site.T, strict=True))
    return refitted_conflict(divergences, by_name, false_alarm)


def _refits(
    problem: NumPyroProblem, settings: Settings, key: jax.Array, start: Start, num_refits: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The surprises of the real data, and then those of each simulated data set."""
    binder, density = problem.program.binder, problem.density
    start_key, kl_key, key = jax.random.split(key, 3)
    point = problem.first_point(start_key, problem.start_values(start))
    simulate, score = binder.jit("simulate", _simulate), binder.jit("surprises", surprises)
    # Before any fit, so that an improper prior is refused at once.
    shapes = simulate.eval_shape(density, key)
    # With its placeholders: the model's masks hide the same entries of every data set.
    real = binder.jit("given", simulation.observations)(density)
    unfinished: set[str] = set()
    for number in range(num_refits + 1):
        data_key, fit_key = jax.random.split(jax.random.fold_in(key, number))
        data = simulate(density, data_key) if number else _like(real, shapes)
        overrides = dataclasses.replace(problem.overrides, observations=data)
        try:
            optimum = optimise(
                dataclasses.replace(problem, overrides=overrides), settings, fit_key, point
            )
        except (FloatingPointError, ValueError) as error:
            if number:
                error.add_note("These data were drawn from the prior, which may be far too wide.")
            raise
        unfinished.update(optimum.unfinished)
        yield jax.device_get(score(density, optimum.field, kl_key))
    if unfinished:
        warn_of_unfinished(sorted(unfinished), "Some of the fits")


def _like(real: sites.Values, shapes: sites.Values) -> sites.Values:
    """The real data in the form of simulated data, so that both share one compiled program."""
    return {
        name: jnp.broadcast_to(value, shapes[name].shape).astype(
            jnp.result_type(value, shapes[name].dtype)
        )
        for name, value in real.items()
    }


def _simulate(density: Density, key: jax.Array) -> sites.Values:
    prior_key, data_key = jax.random.split(key)
    return simulation.predictive(density, (simulation.prior(density, prior_key), data_key))
