"""One call that fits a model under each of a set of priors."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import jax
import numpyro.distributions as dist
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.inference_data import assemble, groups_of
from pp_bounded._io.labels import DRAWS
from pp_bounded._jax import export
from pp_bounded._jax.sharding import compiler_sharded
from pp_bounded._run.checkpoint import RESULT, opened
from pp_bounded._run.jobs import checked_executor, run_jobs
from pp_bounded.evaluation import CredalSet
from pp_bounded.models._jax.checks import check_key, checked_rows
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._net.priors import Prior

from .binding import Problem, Program, problem_of
from .member import Fitting, new_inputs
from .overrides import net_priors
from .svi import Settings, Start, start_values
from .variational import request_of

Model = Callable[..., Any]
Member = Model | Prior | Mapping[str, dist.Distribution]

_METHODS = ["vi", "bounded_mala", "nuts"]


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
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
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
        executor: Runs the fits as jobs: a ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder to which the fits go as they proceed, and from which the members are
            read as they are used. The same call goes on where a run that was stopped left off.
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
    whole("num_samples", num_samples)
    executor = checked_executor(executor)
    model_args, model_kwargs, predict_at = compiler_sharded((model_args, model_kwargs, predict_at))
    options = dict(options or {})
    schedule: dict[str, Any] = {
        "num_warmup": num_warmup,
        "num_chains": num_chains,
        "thinning": thinning,
    }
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

    fitting = Fitting(
        problems=problems,
        requests=requests,
        key=key,
        method=method,
        options=options,
        settings=settings,
        start=start,
        predict_at=predict_at,
        progress_bar=progress_bar and executor is None,
        num_samples=num_samples,
        **schedule,
    )

    def fitted(fitting: Fitting, names: list[str]) -> dict[str, export.Groups]:
        fits = run_jobs(Fitting.fit, fitting, {name: name for name in names}, executor=executor)
        hidden = executor is None or not progress_bar
        return dict(tqdm(fits, "fitting", len(names), unit="prior", disable=hidden))

    if checkpoint is None:
        fits = fitted(fitting, list(problems))
    else:
        with opened(checkpoint, "fit_priors", fitting.fingerprint()) as run:
            folders = {name: run.inner(fitting.folder(name)) for name in problems}
            if missing := [name for name, folder in folders.items() if not folder.has(RESULT)]:
                run.check_room(*fitting.room())
                fitted(replace(fitting, checkpoint=run), missing)
            fits = {name: folder.read(RESULT).groups for name, folder in folders.items()}
    return CredalSet(dict(extend or {}) | {name: assemble(fits[name]) for name in problems})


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
        data[name] = new_inputs(problem, predict_at) | {
            "observed_data": labels.dataset(problem.observations(), ()),
            "constant_data": labels.dataset(requests[name].constant_data or {}, ()),
        }
    if any(one.prior_predictive or one.posterior_predictive for one in requests.values()):
        # The predictives will have the observations' dimensions, whose names must then agree.
        for groups in data.values():
            observed = groups.get("observed_data", xr.Dataset())
            groups["prior_predictive"] = observed.expand_dims(list(DRAWS))
    CredalSet({name: assemble(groups) for name, groups in data.items()})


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
    new = replace(problem, args=predict_at).structure
    if given := [name for name in problem.structure.observed if name not in new.latent]:
        raise ValueError(f"With predict_at the model does not draw {given}. Leave their data out.")
    for name, site in problem.structure.latent.items():
        if name in new.latent and new.latent[name].shape != site.shape:
            raise ValueError(
                f"The latent site {name!r} changes shape with the inputs, so its draws do not "
                "carry over to predict_at. Predict with numpyro.infer.Predictive."
            )
