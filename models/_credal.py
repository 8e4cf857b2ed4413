"""One call that fits a model under each of a set of priors."""

import dataclasses
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import xarray as xr
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from tqdm.auto import tqdm

from pp_bounded._inference_data import InferenceData, assemble, groups_of
from pp_bounded._jax import export, simulation, sites
from pp_bounded._jax.density import Density
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._labels import DRAWS, Labels, storable
from pp_bounded._options import whole
from pp_bounded.evaluation import CredalSet

from ._binding import Problem, Program, problem_of
from ._checks import check_count, check_key, checked_rows
from ._model import NetModel
from ._overrides import AllRows, net_priors
from ._prediction import predict
from ._priors import Prior
from ._variational import (
    Settings,
    Start,
    first_position,
    request_of,
    start_values,
    variational_groups,
)

Model = Callable[..., Any]
Member = Model | Prior | Mapping[str, dist.Distribution]

_METHODS = ["vi", "bounded_mala", "nuts"]
_NUM_WARMUP = 500


def fit_priors(
    priors: Mapping[str, Member],
    *model_args: Any,
    key: jax.Array,
    model: Model | None = None,
    method: str = "vi",
    options: Mapping[str, Any] | None = None,
    start: Start = None,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    num_chains: int | None = None,
    thinning: int | None = None,
    predict_at: Any = None,
    extend: CredalSet | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    **groups: Any,
) -> CredalSet:
    """Fit the same data under each prior, and return the posteriors as a credal set.

    Args:
        priors: Name → a NumPyro model; or site → distribution, in place of those of ``model``; or,
            for a net, a :class:`GaussianPrior` or :class:`ConflictingPrior`.
        *model_args: The models' positional arguments.
        key: The random key. A member's draws depend on it and on the member's name alone.
        model: The model whose priors are replaced.
        method: ``"vi"``, ``"bounded_mala"`` or ``"nuts"``. NUTS takes all the data at each step.
        options: The kernel's keywords; for VI, ``num_steps``, ``learning_rate``, ``initial_sd``
            and ``kl_scale``, as for :func:`fit_vi`.
        start: Site → value, or a mode: where each fit begins. A net's present weights by default.
        num_warmup: For a sampler, as for ``MCMC``; 500 by default.
        num_samples: Draws from VI, or as for ``MCMC``.
        num_chains: For a sampler; 1 by default. Chains run one after another.
        thinning: For a sampler, as for ``MCMC``.
        predict_at: Adds ``predictions``. For a net, new inputs. For another model, a tuple of its
            positional arguments at new inputs, without the observations.
        extend: A credal set for the same data, whose members join the result as they are.
        model_kwargs: The models' keyword arguments.
        progress_bar: Whether to show progress.
        **groups: As for :func:`fit_vi`, but ``prior_predictive`` and ``posterior_predictive`` are
            on by default.

    Example:
        >>> import numpy as np, numpyro
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        >>> priors = {"own": {}, "high": {"mean": dist.Normal(8, 1)}}
        >>> credal = fit_priors(priors, np.full(3, 4.0), model=model, key=jax.random.key(0),
        ...                     prior_predictive=False, posterior_predictive=False,
        ...                     progress_bar=False)
        >>> {name: round(float(fit["posterior"]["mean"].mean())) for name, fit in credal.items()}
        {'own': 3, 'high': 5}
    """
    check_key(key)
    check_count(num_samples, "num_samples")
    options = dict(options or {})
    schedule = {"num_warmup": num_warmup, "num_chains": num_chains, "thinning": thinning}
    schedule = {name: value for name, value in schedule.items() if value is not None}
    _check_method(method, schedule, start, options)
    settings = Settings.of(options) if method == "vi" else None
    problems = _problems(priors, model, model_args, model_kwargs)

    # Whatever can be refused is refused before the first fit.
    groups = {"prior_predictive": True, "posterior_predictive": True} | groups
    requests = {name: request_of(problem, groups, key) for name, problem in problems.items()}
    for problem in problems.values():
        start_values(problem, start)
        _check_new_inputs(problem, predict_at)
    _check_members(problems, requests, extend, predict_at)

    members = dict(extend or {})
    for name, problem in problems.items():
        own = jax.random.fold_in(key, zlib.crc32(name.encode()))
        fit_key, export_key, predict_key = jax.random.split(own, 3)
        request = dataclasses.replace(requests[name], key=export_key)
        if settings is not None:
            label = name if progress_bar else None
            fit = variational_groups(problem, settings, fit_key, start, num_samples, request, label)
        else:
            if progress_bar:
                tqdm.write(f"Prior {name!r}", file=sys.stderr)
            run = {"num_warmup": _NUM_WARMUP, "num_samples": num_samples} | schedule
            mcmc = MCMC(
                _kernel(problem, method, options),
                chain_method="sequential",
                progress_bar=progress_bar,
                **run,
            )
            start_key, run_key = jax.random.split(fit_key)
            first = _first_point(problem, start_key, start, options, mcmc.num_chains)
            mcmc.run(run_key, *problem.args, init_params=first, **problem.all_kwargs)
            fit = export.groups_of_run(mcmc, request)
        members[name] = _with_predictions(problem, fit, predict_at, predict_key, progress_bar)
    return CredalSet(members)


def _check_method(method: str, schedule: dict[str, Any], start: Start, options: Any) -> None:
    if method not in _METHODS:
        raise ValueError(f"method must be one of {_METHODS}, not {method!r}.")
    if method == "vi" and schedule:
        raise ValueError(
            f"{' and '.join(schedule)} cannot apply to VI. Choose a sampler as the method, or give "
            'options={"num_steps": …}.'
        )
    for name, value in schedule.items():
        whole(name, value, 0 if name == "num_warmup" else 1)
    if start is not None and "init_strategy" in options:
        raise ValueError("Give start or the option init_strategy, not both.")


def _problems(
    priors: Mapping[str, Member], model: Model | None, args: tuple[Any, ...], kwargs: Any
) -> dict[str, Problem]:
    if not isinstance(priors, Mapping) or not all(isinstance(name, str) for name in priors):
        raise TypeError("priors must be a dict of name → prior. Give the model as model=.")
    if not priors:
        raise ValueError("priors is empty. Supply at least one, as {name: prior}.")
    if model is not None and all(map(_is_model, priors.values())):
        raise ValueError("Every prior is a model of its own, so leave model out.")
    shared = None if model is None else Program.of(model)
    problems = {}
    for name, prior in priors.items():
        by_site: Any = prior
        if _is_model(prior):
            problems[name] = problem_of(Program.of(by_site), args, kwargs)
            continue
        if isinstance(prior, Prior):
            if not isinstance(model, NetModel):
                raise TypeError(f"The prior {name!r} is for a net. Pass model=as_model(net).")
            by_site = net_priors(model, prior)
        if not isinstance(by_site, Mapping) or not all(
            isinstance(value, dist.Distribution) for value in by_site.values()
        ):
            raise TypeError(
                f"The prior {name!r} must be a model, a dict of site → NumPyro distribution, or a "
                f"net's prior, not {prior!r}."
            )
        if shared is None:
            raise ValueError(f"The prior {name!r} replaces a model's own. Pass that as model=.")
        problems[name] = problem_of(shared, args, kwargs, by_site)
    return problems


def _is_model(prior: Any) -> bool:
    return callable(prior) and not isinstance(prior, dist.Distribution)


def _check_members(
    problems: dict[str, Problem],
    requests: dict[str, export.Request],
    extend: CredalSet | None,
    predict_at: Any,
) -> None:
    """Let the credal set compare the data of its members to be."""
    if extend is not None and not isinstance(extend, CredalSet):
        raise TypeError("extend must be a CredalSet. Make one with CredalSet({name: idata}).")
    if taken := [name for name in problems if name in (extend or ())]:
        raise ValueError(f"The set already has the members {taken}. Give only the new priors.")
    data = {}
    for name, member in (extend or {}).items():
        if isinstance(member, xr.DataTree) or callable(getattr(member, "groups", None)):
            data[name] = {k: v for k, v in groups_of(member).items() if k.endswith("_data")}
    for name, problem in problems.items():
        if not problem.structure.observed:
            raise ValueError(f"The model of {name!r} observes nothing. Pass the observations.")
        labels = requests[name].labels(problem.density)
        data[name] = _new_inputs(problem, predict_at) | {
            "observed_data": labels.dataset(problem.observations(), ()),
            "constant_data": labels.dataset(requests[name].constant_data or {}, ()),
        }
    if any(one.prior_predictive or one.posterior_predictive for one in requests.values()):
        # The predictives will have the observations' dimensions, whose names must then agree.
        for groups in data.values():
            observed = groups.get("observed_data", xr.Dataset())
            groups["prior_predictive"] = observed.expand_dims(list(DRAWS))
    CredalSet({name: assemble(groups) for name, groups in data.items()})


def _kernel(problem: Problem, method: str, options: dict[str, Any]) -> Any:
    model: Model = problem.program.function
    if method == "nuts":
        return NUTS(AllRows(model) if problem.structure.plate else model, **options)
    return BoundedMALA(model, **options)


def _first_point(
    problem: Problem, key: jax.Array, start: Start, options: dict[str, Any], num_chains: int
) -> Any:
    """A sampler's ``init_params``; None leaves the choice to the kernel."""
    if start is None and (not problem.net or {"center", "init_strategy"} & set(options)):
        return None
    position = first_position(problem, key, start)
    chains = (num_chains,) if num_chains > 1 else ()
    return problem.density.layout.unflatten(jnp.tile(position, (*chains, 1)))


def _check_new_inputs(problem: Problem, predict_at: Any) -> None:
    if predict_at is None:
        return
    if problem.net:
        if "frozen" in problem.kwargs:
            raise ValueError("To predict, put frozen in the model: model.replace(mode=mode).")
        x = checked_rows(predict_at, "predict_at")
        jax.eval_shape(problem.net._targets, problem.net.weights, problem.net.frozen, x)
        return
    if not isinstance(predict_at, tuple):
        raise TypeError("predict_at must be a tuple of the model's arguments, such as (new_x,).")
    new = dataclasses.replace(problem, args=predict_at).structure
    if given := [name for name in problem.structure.observed if name not in new.latent]:
        raise ValueError(f"With predict_at the model does not draw {given}. Leave their data out.")
    for name, site in problem.structure.latent.items():
        if name in new.latent and new.latent[name].shape != site.shape:
            raise ValueError(
                f"The latent site {name!r} changes shape with the inputs, so its draws do not "
                "carry over to predict_at. Predict with numpyro.infer.Predictive."
            )


def _new_inputs(problem: Problem, predict_at: Any) -> export.Groups:
    if predict_at is None or not problem.net:
        return {}
    labels = Labels(dims={"x": ["input"]})
    return {"predictions_constant_data": labels.dataset({"x": predict_at}, ())}


def _with_predictions(
    problem: Problem, fit: export.Groups, predict_at: Any, key: jax.Array, progress_bar: bool
) -> InferenceData:
    if predict_at is None:
        return assemble(fit)
    if problem.net:
        fit = fit | _new_inputs(problem, predict_at)
        return predict(problem.net, assemble(fit), predict_at, progress_bar=progress_bar)

    structure, posterior = problem.structure, fit["posterior"]

    def simulate(_: Density, draw: tuple[sites.Values, jax.Array]) -> sites.Values:
        model = handlers.substitute(problem.program.function, draw[0])
        model = handlers.seed(sites.Repeatable(model), draw[1])
        trace = handlers.trace(model).get_trace(*predict_at, **problem.all_kwargs)
        return {name: trace[name]["value"] for name in structure.observed}

    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    latent = {name: posterior[storable(name)].values for name in structure.latent}
    draws = (latent, jax.random.split(key, shape))
    values = simulation.over_draws(simulate, problem.density, draws, shape, "predictions")
    predictions = Labels(plates=structure.dims).dataset(values, DRAWS)
    return assemble(fit | {"predictions": predictions.assign_attrs(posterior.attrs)})
