"""One call that fits a model under each of a set of priors."""

import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pp_bounded._arguments import one_of, whole
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import assemble, groups_of
from pp_bounded._io.labels import DRAWS
from pp_bounded._run.checkpoint import opened, saved_settings
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.jobs import checked_executor
from pp_bounded._run.schedule import Schedule
from pp_bounded._sampler.options import PAPER_BETA
from pp_bounded.evaluation import CredalSet

from .fitting import Fitting
from .methods import Chains, Method
from .problem import Model, Problem, Start

_METHODS = ("auto", "bounded_mala", "nuts", "vi")
_LENGTHS = {"num_warmup": 500, "num_samples": 1000, "thinning": 1, "num_chains": 4}
_MOST_LOG_DENSITIES = 2**24
_MOST_ATTEMPTS = 3


def fit_priors(
    priors: Mapping[str, Any],
    *model_args: Any,
    key: Any = None,
    seed: int | None = None,
    model: Model | None = None,
    method: str = "auto",
    options: Mapping[str, Any] | None = None,
    start: Start = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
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

    Chains that have not converged are run again, 4 and then 16 times as long. If that fails there
    is a warning, and the prior is listed in the set's ``unconverged``.

    Args:
        priors: Name → a model; or site → distribution, in place of those of ``model``; or, for a
            net, a :class:`GaussianPrior` or :class:`ConflictingPrior`.
        *model_args: The models' positional arguments.
        key: The random key, for NumPyro models and JAX nets. A fit's draws depend on it and on its
            prior's name alone.
        seed: In place of ``key``, for Pyro models and torch nets.
        model: The model whose priors are replaced.
        method: ``"auto"`` is ``sample_net`` for a net's priors, with four nets trained under each,
            and otherwise ``"bounded_mala"``. NumPyro also has ``"nuts"``, which takes all the data
            at each step, and ``"vi"``, the mean-field approximation of :func:`fit_vi`.
        options: The keywords of ``BoundedMALA``, ``sample_net`` or ``NUTS``; for VI,
            ``num_steps``, ``learning_rate``, ``initial_sd`` and ``kl_scale``.
        start: Site → value, or a mode: where each fit begins. ``sample_net`` takes it as its one
            trained mode.
        num_warmup: As for ``MCMC``; 500 by default. A net's lengths are those of ``sample_net``.
        num_samples: As for ``MCMC``, or the draws from VI; 1,000 by default.
        num_chains: 4 by default; for a net, the chains in each mode. They run one after another.
        thinning: As for ``MCMC``.
        predict_at: Adds ``predictions``. For a net, new inputs. For another model, a tuple of its
            positional arguments at new inputs, without the observations.
        extend: A credal set for the same data, whose members join the result as they are.
        model_kwargs: The models' keyword arguments.
        executor: Runs the fits as jobs: a ``concurrent.futures.Executor`` or a Dask ``Client``.
        checkpoint: A folder to which the fits go as they proceed, and from which they are read as
            they are used. The same call goes on where a run that was stopped left off.
        progress_bar: Whether to show progress.
        **groups: The keywords of :func:`pp_bounded.to_inference_data`. Both predictives are on by
            default, and so are a small sampled model's ``log_likelihood`` and ``log_prior``.
            ``constant_data`` defaults to the array arguments that are not observations.

    Example:
        >>> import jax, numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        >>> priors = {"own": {}, "high": {"mean": dist.Normal(8, 1)}}
        >>> credal = fit_priors(priors, np.full(3, 4.0), model=model, key=jax.random.key(0),
        ...                     progress_bar=False)
        >>> {name: round(float(fit["posterior"]["mean"].mean())) for name, fit in credal.items()}
        {'own': 3, 'high': 5}
    """
    one_of("method", method, _METHODS)
    # A run that an earlier release began goes on under the choices made then.
    begun = saved_settings(checkpoint)
    of_format_1 = "method" in begun and "attempts" not in begun
    if of_format_1:
        method = begun["method"] if method == "auto" else method
        num_chains = 1 if num_chains is None and method != "vi" else num_chains
        groups = {"log_likelihood": False, "log_prior": False} | groups
    kind, key = _library(key, seed, method)
    executor, options = checked_executor(executor), dict(options or {})
    given = zip(_LENGTHS, (num_warmup, num_samples, thinning, num_chains), strict=True)
    lengths = {
        name: whole(name, n, int(name != "num_warmup")) for name, n in given if n is not None
    }
    if start is not None and (clash := {"init_strategy", "modes"} & set(options)):
        raise ValueError(f"Give start or the option {clash.pop()}, not both.")

    # Whatever can be refused is refused before the first fit.
    problems = kind.each(priors, model, model_args, model_kwargs)
    # Members that were fitted in different ways would seem to disagree about the prior.
    by_recipe = method == "auto" and all(one.net and not one.by_site for one in problems.values())
    walled = of_format_1 and method == "bounded_mala" and "radius" not in options
    wall = {"beta": PAPER_BETA} if walled else {}
    methods = {
        name: None if by_recipe else _method(one, method, wall | options, lengths)
        for name, one in problems.items()
    }
    if chains := [one for one in methods.values() if isinstance(one, Chains) and not one.nuts]:
        chains[0].sampler_options().for_kernel()
    requests = {
        name: problem.request(_default_groups(problem, methods[name], options) | groups, key)
        for name, problem in problems.items()
    }
    for problem in problems.values():
        problem.start_values(start)
        problem.check_new_inputs(predict_at)
    _check_same_data(problems, requests, extend, predict_at)

    net_lengths = {n.replace("num_chains", "chains_per_mode"): v for n, v in lengths.items()}
    fitting = Fitting(
        problems=problems,
        requests=requests,
        methods=methods,
        net_options=options | net_lengths,
        most_attempts=1 if of_format_1 else _MOST_ATTEMPTS,
        key=key,
        start=start,
        predict_at=predict_at,
        progress_bar=progress_bar,
    )
    if checkpoint is None:
        fits = fitting.run(executor)
    else:
        with opened(
            checkpoint, "fit_priors", _fingerprint(fitting, method, options, lengths)
        ) as run:
            fits = replace(fitting, checkpoint=run).run(executor)
    credal = CredalSet(dict(extend or {}) | {name: assemble(fit) for name, fit in fits.items()})
    if unconverged := [name for name in credal.unconverged if name in fits]:
        advisor = "arviz.summary" if method == "nuts" else "pp_bounded.diagnose"
        warnings.warn(
            f"The chains under the priors {unconverged} have not converged, so those posteriors "
            f"may be wrong. {advisor}(credal[name]) says why.",
            stacklevel=2,
        )
    return credal


def _library(key: Any, seed: int | None, method: str) -> tuple[type[Problem], Any]:
    """Only the library in use is imported."""
    if (key is None) == (seed is None):
        raise TypeError("Give key=jax.random.key(…) for NumPyro, or seed=… for Pyro; one of them.")
    if seed is None:
        from .numpyro_problem import NumPyroProblem

        return NumPyroProblem, NumPyroProblem.checked_key(key)
    if method in ("nuts", "vi"):
        raise ValueError(f"method={method!r} is for NumPyro models. For Pyro, leave it out.")
    from .pyro_problem import PyroProblem

    return PyroProblem, whole("seed", seed, 0)


def _method(
    problem: Problem, name: str, options: dict[str, Any], lengths: dict[str, int]
) -> Method:
    if name == "vi":
        from .variational import Variational

        if extra := [length for length in lengths if length != "num_samples"]:
            raise ValueError(
                f"{' and '.join(extra)} cannot apply to VI. Leave method out to sample, or give "
                'options={"num_steps": …}.'
            )
        return Variational.of(options, (_LENGTHS | lengths)["num_samples"])
    *schedule, count = (_LENGTHS | lengths).values()
    chains = Chains(options, Schedule(*schedule), count, nuts=name == "nuts")
    chains.check(problem)
    return chains


def _default_groups(
    problem: Problem, method: Method | None, options: dict[str, Any]
) -> dict[str, bool]:
    """The log densities are what ArviZ's power-scaling and ``loo`` read."""
    structure = problem.structure
    densities = (
        isinstance(method, Chains)
        and not (problem.net or structure.enumeration)
        and bool(np.prod(method.shape) * structure.num_terms <= _MOST_LOG_DENSITIES)
    )
    predictives = {
        "prior_predictive": True,
        "posterior_predictive": options.get("keep_weights", True),
    }
    return predictives | {"log_likelihood": densities, "log_prior": densities}


def _fingerprint(
    fitting: Fitting, method: str, options: dict[str, Any], lengths: dict[str, int]
) -> Fingerprint:
    name, problem = min(fitting.problems.items())
    own: Any = fitting.methods[name]
    settings = problem.host(fitting.key).identity(
        priors=sorted(fitting.problems),
        data=(problem.args, problem.kwargs),
        method=method,
        options=own.settings if method == "vi" else options,
        start=fitting.start,
        attempts=fitting.most_attempts,
        **_LENGTHS | ({"num_chains": 1} if method == "vi" else {}) | lengths,
    )
    probes: dict[str, Any] = {}
    for prior, one in fitting.problems.items():
        probes[f"the model under the prior {prior!r}"] = one.host().probe()
        if one.net:
            probes["the net's initial values"] = one.host().to_numpy(
                one.net.weights | one.net.frozen
            )
    output = fitting.requests[name].output | {"predict_at": fitting.predict_at}
    return Fingerprint(settings, probes, output)


def _check_same_data(
    problems: Mapping[str, Problem],
    requests: dict[str, Request],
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
        host, request = problem.host(), requests[name]
        labels = request.labels(host)
        data[name] = problem.new_inputs(predict_at) | {
            "observed_data": labels.dataset(host.observations(), ()),
            "constant_data": labels.dataset(host.to_numpy(dict(request.constant_data or {})), ()),
        }
    if any(one.prior_predictive or one.posterior_predictive for one in requests.values()):
        # The predictives will have the observations' dimensions, whose names must then agree.
        for groups in data.values():
            observed = groups.get("observed_data", xr.Dataset())
            groups["prior_predictive"] = observed.expand_dims(list(DRAWS))
    CredalSet({name: assemble(groups) for name, groups in data.items()})
