"""The refits behind the prior-to-posterior divergence check of Nott et al."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro
import xarray as xr
from scipy.stats import norm
from tqdm.auto import tqdm

from pp_bounded._arguments import jax_key, whole
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import storable
from pp_bounded._workflow.bound import Model
from pp_bounded.evaluation import ConflictCheck, divergence_conflict
from pp_bounded.evaluation._conflict.divergence import refitted_conflict

from .problem import Problem, Start
from .variational import MeanField, Settings, numpyro_problem, warn_of_unfinished

_DRAWS_FOR_KL = 256


def refit_conflict(
    model: Model,
    *model_args: Any,
    key: Any = None,
    seed: int | None = None,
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
        key: A JAX key in place of ``seed``.
        seed: The seed.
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
        >>> y = np.full(10, 6.0)
        >>> check = refit_conflict(model, y, seed=0, num_refits=19, progress_bar=False)
        >>> check.p_value, check.verdict
        (0.05, 'misplaced')
    """
    key = jax_key(key, seed)
    whole("num_refits", num_refits)
    # Refuses too few refits for this false_alarm before any is made.
    divergence_conflict(0.0, np.zeros(num_refits), false_alarm=false_alarm)
    settings = Settings.of(options or {})
    problem = numpyro_problem(model, model_args, model_kwargs)
    structure = problem.structure
    if not structure.observed or structure.factors or structure.enumeration:
        raise ValueError(
            "Refits need observed sites that can be drawn from. Pass the observations, and write "
            "the likelihood with numpyro.sample, not numpyro.factor."
        )
    fits = _refits(problem, settings, key, start, num_refits)
    bar = tqdm(fits, "refits", num_refits + 1, unit="fit", disable=not progress_bar)
    divergences, by_site = map(np.array, zip(*bar, strict=True))
    by_name = dict(zip(problem.structure.latent, by_site.T, strict=True))
    return refitted_conflict(divergences, by_name, false_alarm)


def _data_sets(problem: Problem, count: int, key: Any) -> list[dict[str, Any]]:
    """The real observations, and then those of each draw from the prior, all of one type."""
    request = Request(prior_predictive=count, key=key)
    groups = problem.groups({"posterior": xr.Dataset()}, request, progress_bar=False)
    if "prior_predictive" not in groups:
        raise ValueError("An improper prior cannot be drawn from. Make it proper.")
    stacks = {}
    for name in problem.structure.observed:
        simulated = groups["prior_predictive"][storable(name)].values[0]
        real = groups["observed_data"][storable(name)].values
        # The model's masks hide the same entries of every data set, whatever stands there.
        real = np.where(np.isnan(real), simulated[0], real)
        if np.array_equal(real, same_type := real.astype(simulated.dtype)):
            real = same_type
        stacks[name] = np.concatenate([real[None], simulated])
    return [
        {n: jax.device_put(stack[at]) for n, stack in stacks.items()} for at in range(count + 1)
    ]


def _refits(
    problem: Problem, settings: Settings, key: Any, start: Start, num_refits: int
) -> Iterator[tuple[float, list[float]]]:
    """KL(fit ‖ prior) and each site's −E log prior: of the real data, then of the simulated."""
    host: Any = problem.host
    field, (args, kwargs) = MeanField(problem, settings, start), host.density.arguments.unpack()
    noise = (
        replace(host, key=key).generator().normal(size=(_DRAWS_FOR_KL, host.density.layout.size))
    )

    def observing(data: Mapping[str, Any]) -> None:
        def value(site: Any) -> Any:
            if site["type"] == "sample" and site["name"] in data:
                return numpyro.subsample(data[site["name"]], site["fn"].event_dim)
            return None

        numpyro.handlers.substitute(problem.model, substitute_fn=value)(*args, **kwargs)

    @jax.jit
    def priors(density: Any, positions: Any) -> dict[str, Any]:
        """The mean of each of the prior's potentials, the Jacobians among them."""
        terms = jax.vmap(lambda position: density.site_terms(position, None, "prior"))(positions)
        return {name: values.sum() / len(positions) for name, values in terms.items()}

    binder, unfinished = type(host.binder)(), set[str]()
    for number, data in enumerate(_data_sets(problem, num_refits, host.derived_key(key, 0))):
        try:
            own = host.of(observing, (data,), {}, host.derived_key(key, 1 + number), binder=binder)
            fit = field.fit(own, progress_bar=False)
        except (FloatingPointError, ValueError) as error:
            if number:
                error.add_note("These data were drawn from the prior, which may be far too wide.")
            raise
        unfinished.update(fit.unfinished)
        terms = jax.device_get(priors(own.density, fit.mean + fit.sd * noise))
        entropy = -norm.logpdf(noise).sum(axis=1).mean() + np.log(fit.sd).sum()
        yield sum(terms.values()) - entropy, [terms[name] for name in problem.structure.latent]
    if unfinished:
        warn_of_unfinished(sorted(unfinished), "Some of the fits")
