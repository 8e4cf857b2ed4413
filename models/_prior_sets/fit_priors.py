"""One call that fits a model under each of a set of priors."""

import math
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Any

import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._arguments import PathLike, one_of, random_source, refuse_foreign, whole
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import DRAWS, Groups, assemble, groups_of
from pp_bounded._memory import check_fits
from pp_bounded._run.checkpoint import RESULT, Checkpoint, opened, saved_settings
from pp_bounded._run.jobs import checked_executor, run_jobs
from pp_bounded._workflow.bound import Model
from pp_bounded.evaluation import CredalSet
from pp_bounded.models._net.mode import Mode

from .fitting import LENGTHS, Fitting, judged
from .problem import Problem, Start, problems_of

_METHODS = ("auto", "bounded_mala", "langevin", "nuts", "vi")
# Weights times rows. Up to here, a gradient on all the data takes about a millisecond.
_MOST_EXACT_WORK = 2**23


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

    If a member's chains have not converged there is a warning, and its name is in the set's
    ``unconverged``.

    Args:
        priors: Name → a model; or site → distribution, in place of those of ``model``; or, for a
            net, a :class:`GaussianPrior` or :class:`ConflictingPrior`.
        *model_args: The models' positional arguments.
        key: A JAX key in place of ``seed``, for NumPyro models and JAX nets.
        seed: The seed. A member's draws depend on it and on its prior's name alone.
        model: The model whose priors are replaced.
        method: ``"bounded_mala"`` is :func:`pp_bounded.sample`. ``"langevin"`` is ``sample_net``'s
            untested chain on mini-batches, with no wall, from four nets trained under each prior.
            ``"auto"`` is that for a large net, and otherwise the first. NumPyro also has
            ``"nuts"``, and ``"vi"``, the mean-field approximation of :func:`fit_vi`.
        options: The keywords of ``sample``, ``sample_net`` or ``NUTS``; for VI, ``num_steps``,
            ``learning_rate``, ``initial_sd`` and ``kl_scale``. For any sampled net, ``modes`` is
            the number of separate starts.
        start: Site → value, or a net's mode: where each fit begins.
        num_warmup: As for ``sample`` or ``sample_net``; for NUTS, 1,000 by default.
        num_samples: Likewise, or the number of draws from VI.
        num_chains: Likewise, and for NUTS 4. Under ``"langevin"``, the chains from each start.
        thinning: Keep every so-manyth draw.
        predict_at: Adds ``predictions``. For a net, new inputs. For another model, a tuple of its
            positional arguments at new inputs, as for :func:`pp_bounded.predict`.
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
        >>> import numpy as np, numpyro, numpyro.distributions as dist
        >>> def model(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)
        >>> priors = {"own": {}, "high": {"mean": dist.Normal(8, 1)}}
        >>> credal = fit_priors(priors, np.full(3, 4.0), model=model, seed=0, progress_bar=False)
        >>> {name: round(float(fit["posterior"]["mean"].mean())) for name, fit in credal.items()}
        {'own': 3, 'high': 5}
    """
    one_of("method", method, _METHODS)
    refuse_foreign([*groups, *(options or ())])
    if method == "auto":
        method = saved_settings(checkpoint).get("auto", method)
    executor, options = checked_executor(executor), dict(options or {})
    given = zip(LENGTHS, (num_warmup, num_samples, thinning, num_chains), strict=True)
    lengths = {
        name: whole(name, n, int(name != "num_warmup")) for name, n in given if n is not None
    }
    if start is not None and (clash := {"init_strategy", "modes"} & set(options)):
        raise ValueError(f"Give start or the option {clash.pop()}, not both.")

    # Whatever can be refused is refused before the first fit.
    problems = problems_of(priors, model, model_args, model_kwargs)
    chosen = _chosen_method(method, problems)
    if chosen == "vi":
        options = _vi_settings(options, lengths)
    for name, problem in problems.items():
        problem.start_values(start)
        if problem.net and isinstance(start, Mode):
            problems[name] = problem = problem.with_net(mode=start)
        if problem.net and (method, chosen) == ("auto", "bounded_mala") and not problem.by_site:
            problems[name] = problem.with_net(batch_size=None)
    key = random_source(problem.library, key, seed)
    requests = {}
    for name, problem in problems.items():
        defaults = _default_groups(problem, chosen, options)
        requests[name] = problem.request(defaults | groups, key)
        _check_request(problem, requests[name], predict_at)
    _check_same_data(problems, requests, extend, predict_at)
    _check_room(problems, requests, lengths, stored=checkpoint is not None, method=chosen)

    fitting = Fitting(
        problems=problems,
        requests=requests,
        by_default=set(defaults) - set(groups),
        method=chosen,
        options=options,
        lengths=lengths,
        start=start,
        predict_at=predict_at,
        key=key,
        progress_bar=progress_bar and executor is None,
    )
    if checkpoint is None:
        fits = _run(fitting, list(problems), executor, progress_bar)
    else:
        with _opened(checkpoint, fitting, method, groups) as run:
            folders = {name: run.inner(fitting.folder_in(run, name)) for name in problems}
            missing = [name for name, folder in folders.items() if not folder.has(RESULT)]
            _run(replace(fitting, checkpoint=run), missing, executor, progress_bar)
            fits = {name: folder.read(RESULT).groups for name, folder in folders.items()}
    members = {name: assemble(judged(one, fits[name])) for name, one in problems.items()}
    credal = CredalSet(dict(extend or {}) | members)
    if unconverged := [name for name in credal.unconverged if name in fits]:
        advisor = "arviz.summary" if method == "nuts" else "pp_bounded.diagnose"
        warnings.warn(
            f"The chains under the priors {unconverged} have not converged, so those posteriors "
            f"may be wrong. {advisor}(credal[name]) says why.",
            stacklevel=2,
        )
    return credal


def _run(fitting: Fitting, names: list[str], executor: Any, shown: bool) -> dict[str, Groups]:
    done = run_jobs(Fitting.job, fitting, {name: name for name in names}, executor=executor)
    return dict(tqdm(done, "priors", len(names), unit="prior", disable=not shown))


def _chosen_method(method: str, problems: Mapping[str, Problem]) -> str:
    every = problems.values()
    if len({problem.library for problem in every}) > 1:
        raise ValueError(
            "Some models are NumPyro's and some Pyro's. Fit each kind in its own call."
        )
    if method in ("nuts", "vi") and any(problem.library == "pyro" for problem in every):
        raise ValueError(f"method={method!r} is for NumPyro models. For Pyro, leave it out.")
    nets = all(problem.net and not problem.by_site for problem in every)
    if method == "langevin" and not nets:
        raise ValueError('method="langevin" is for nets whose priors are not given by site.')
    if method != "auto":
        return method
    return "langevin" if nets and any(map(_is_large, every)) else "bounded_mala"


def _is_large(net: Problem) -> bool:
    """Whether gradients on all the data would cost too much, and a batch's far less."""
    structure = net.structure
    if structure.plate and structure.plate.size <= 2 * structure.plate.batch_size:
        return False
    return bool(net.host.density.layout.size * structure.num_terms > _MOST_EXACT_WORK)


def _vi_settings(options: Mapping[str, Any], lengths: Mapping[str, int]) -> dict[str, Any]:
    from .variational import Settings

    if extra := [length for length in lengths if length != "num_samples"]:
        raise ValueError(
            f"{' and '.join(extra)} cannot apply to VI. Leave method out to sample, or give "
            'options={"num_steps": …}.'
        )
    return asdict(Settings.of(options))


def _default_groups(problem: Problem, method: str, options: Mapping[str, Any]) -> dict[str, bool]:
    """All that the model can give. ArviZ's power-scaling and ``loo`` read the log densities."""
    summed = problem.structure.enumeration
    local = summed is None or summed.observed is not None
    drawn = local and not problem.structure.undrawn
    densities = method != "vi" and not problem.net and local
    return {
        "prior_predictive": drawn,
        "posterior_predictive": drawn and options.get("keep_weights", True),
        "log_likelihood": densities,
        "log_prior": densities,
    }


def _check_request(problem: Problem, request: Request, predict_at: Any) -> None:
    structure = problem.structure
    if not structure.observed:
        raise ValueError("The model observes nothing. Pass the observations.")
    request.check(structure, structure.latent)
    if predict_at is None:
        return
    if problem.net:
        if "frozen" in problem.kwargs:
            raise ValueError("To predict, put frozen in the model: model.replace(mode=mode).")
        return
    if not isinstance(predict_at, tuple):
        raise TypeError("predict_at must be a tuple of the model's arguments, such as (new_x,).")
    # A rehearsal.
    posterior = request.labels(problem.host).dataset(problem.some_draw(), DRAWS)
    fit = {"posterior": posterior} | problem.data_groups(request)
    problem.predicted(fit, predict_at, request.key, progress_bar=False)


def _check_room(
    problems: Mapping[str, Problem],
    requests: Mapping[str, Request],
    lengths: Mapping[str, int],
    *,
    stored: bool,
    method: str,
) -> None:
    """A checkpoint takes each member out of memory. ``sample_net`` checks its own draws."""
    if method == "langevin":
        return
    full = LENGTHS | ({"num_chains": 1} if method == "vi" else {}) | dict(lengths)
    count = full["num_chains"] * math.ceil(full["num_samples"] / full["thinning"])
    sizes = []
    for name, problem in problems.items():
        predictive = Request(posterior_predictive=requests[name].posterior_predictive, key=0)
        sizes.append(problem.host.density.stored_bytes() + predictive.derived_bytes(problem.host))
    remedy = "Lower num_samples, pass posterior_predictive=False, or give checkpoint=FOLDER."
    check_fits(count * (max(sizes) if stored else sum(sizes)), f"Keeping {count:,} draws", remedy)


def _opened(
    folder: PathLike, fitting: Fitting, method: str, groups: Mapping[str, Any]
) -> AbstractContextManager[Checkpoint]:
    """Arguments count by name if they were given, and as a whole, which shows one left out."""
    problem = min(fitting.problems.items())[1]
    settings = problem.host.identity(
        **problem.seeded(fitting.key),
        priors=sorted(fitting.problems),
        data=(problem.args, problem.kwargs),
        method=method,
        options=fitting.options,
        start=fitting.start,
        lengths=fitting.lengths,
        **fitting.lengths,
    )
    probes: dict[str, Any] = {}
    for prior, one in fitting.problems.items():
        probes[f"the model under the prior {prior!r}"] = one.host.probe()
        if one.net:
            probes["the net's initial values"] = one.host.to_numpy(one.net.weights | one.net.frozen)
    output = {**groups, "groups": sorted(groups), "predict_at": fitting.predict_at}
    return opened(folder, "fit_priors", settings, probes, output)


def _check_same_data(
    problems: Mapping[str, Problem],
    requests: Mapping[str, Request],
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
        if hasattr(member, "groups"):
            data[name] = {k: v for k, v in groups_of(member).items() if k.endswith("_data")}
    for name, problem in problems.items():
        data[name] = problem.new_inputs(predict_at) | problem.data_groups(requests[name])
    if any(one.prior_predictive or one.posterior_predictive for one in requests.values()):
        # The predictives will have the observations' dimensions, whose names must then agree.
        for groups in data.values():
            observed = groups.get("observed_data", xr.Dataset())
            groups["prior_predictive"] = observed.expand_dims(list(DRAWS))
    CredalSet({name: assemble(groups) for name, groups in data.items()})
