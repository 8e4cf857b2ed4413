"""One member of a credal set: its fit by each method, and the groups that are added to it."""

import importlib
import math
import shutil
import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import pp_bounded
from pp_bounded._io import migrations
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import Groups, groups_of, storable
from pp_bounded._run.checkpoint import RESULT, Checkpoint
from pp_bounded._workflow.bound import REPLACED, along, without_prior
from pp_bounded.evaluation._conflict.sites import SCORES_GROUP, can_check_sites, check_sites
from pp_bounded.evaluation._mixing import mixing_of_draws
from pp_bounded.models._net.mode import Mode

from .problem import NETS, Problem, Start
from .site_scores import site_scores

LENGTHS = {"num_warmup": 1000, "num_samples": 1000, "thinning": 1, "num_chains": 4}

_CORE = {"numpyro": "pp_bounded", "pyro": "pp_bounded.pyro"}
_STRATEGIES = {"numpyro": "numpyro.infer", "pyro": "pyro.infer.autoguide"}
_NET_MODES = 4
_MOST_DIVERGENT = 0.001  # of the draws
_FALSE_ALARM = 0.05
_MOST_REFITTED = 20  # elements of a site. A larger one is judged as a whole.
_MOST_LOG_DENSITIES = 2**24


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The checked arguments of :func:`fit_priors`. ``lengths`` has only those that were given."""

    problems: dict[str, Problem]
    requests: dict[str, Request]
    by_default: set[str]
    method: str
    options: dict[str, Any]
    lengths: dict[str, int]
    start: Start
    predict_at: Any
    key: Any
    progress_bar: bool
    checkpoint: Checkpoint | None = None

    def folder_in(self, run: Checkpoint, name: str) -> str:
        number = sorted(self.problems).index(name) + 1
        return migrations.member_folder(run.folder, f"prior-{number}")

    def job(self, name: str) -> Groups:
        """A member's groups; none if they go to the checkpoint."""
        if self.checkpoint is None:
            return self._member(name, None)
        with self.checkpoint.job(self.folder_in(self.checkpoint, name)) as own:
            if not own.has(RESULT):
                begun = migrations.unfinished_member(own, is_sampled=self.method != "vi")
                fitting = self._going_on() if begun else self
                own.write(RESULT, fitting._member(name, begun or own.folder / "fit"), {})
                shutil.rmtree(own.folder / "fit", ignore_errors=True)
        return {}

    def _going_on(self) -> "Fitting":
        """For chains that have draws already: those are thinned, and NUTS cannot take them up."""
        if self.method == "langevin":
            return self
        lengths = LENGTHS | self.lengths
        lengths["num_samples"] //= lengths.pop("thinning")
        del lengths["num_warmup"]
        options = {} if self.method == "nuts" else self.options
        return replace(self, method="bounded_mala", lengths=lengths, options=options)

    def _member(self, name: str, folder: Path | None) -> Groups:
        problem = self.problems[name]
        own = problem.host.derived_key(self.key, zlib.crc32(name.encode()))
        fit_key, key = (problem.host.derived_key(own, number) for number in range(2))
        request = replace(self.requests[name], key=key)
        fit = {
            "bounded_mala": self._sampled,
            "langevin": self._langevin,
            "nuts": self._nuts,
            "vi": self._variational,
        }[self.method]
        groups = fit(problem, fit_key, request, folder)
        posterior = groups.setdefault("posterior", xr.Dataset())
        for site in set(map(storable, problem.by_site)) & set(posterior):
            posterior[site].attrs[REPLACED] = 1
        size = math.prod(posterior.sizes.get(dim, 0) for dim in ("chain", "draw"))
        if size * problem.structure.num_terms > _MOST_LOG_DENSITIES:
            unasked: Any = dict.fromkeys(self.by_default & {"log_likelihood", "log_prior"}, False)
            request = replace(request, **unasked)
        groups = judged(problem, _added(problem, groups, request, self.progress_bar) | groups)
        if SCORES_GROUP in groups:
            self._ask_the_data(problem, groups, key)
        if self.predict_at is None:
            return groups
        return groups | problem.predicted(groups, self.predict_at, key, self.progress_bar)

    def _ask_the_data(self, problem: Problem, groups: Groups, key: Any) -> None:
        """For each site at fault, what a refit under a flat prior says of it.

        No formula takes a prior out of a posterior that it has dragged far from the likelihood.
        """
        checks = check_sites(groups) if can_check_sites(groups) else None
        at_fault = checks.at_fault(_FALSE_ALARM) if checks else ()
        lengths = {"max_samples": 2 * LENGTHS["num_samples"]}
        brief = replace(self, lengths=lengths, options={}, start=None)
        for name, site in problem.structure.latent.items():
            if storable(name) not in at_fault or math.prod(site.shape) > _MOST_REFITTED:
                continue
            flat = replace(problem, model=without_prior(problem.model, name, problem.library))
            # If the data leave the site unbounded, the refit is refused or does not converge.
            try:
                with warnings.catch_warnings(action="ignore"):
                    refit = brief._sampled(flat, key, Request(), None)
            except ValueError:
                continue
            if judged(flat, refit)["posterior"].attrs["converged"]:
                draws = refit["posterior"][storable(name)].values
                moments = np.stack([np.median(draws, (0, 1)), np.std(draws, (0, 1))])
                groups[SCORES_GROUP][storable(name)][1:] = moments

    def _init_strategy(self, problem: Problem) -> dict[str, Any]:
        if self.start is None:
            return {}
        values = problem.start_values(self.start)
        if problem.library == "pyro":
            like = problem.host.density.layout.zeros()
            values = {name: like.new_tensor(problem.host.to_numpy(v)) for name, v in values.items()}
        strategies = importlib.import_module(_STRATEGIES[problem.library])
        return {"init_strategy": strategies.init_to_value(values=values)}

    def _sampled(self, problem: Problem, key: Any, request: Request, folder: Any) -> Groups:
        options = self.lengths | self.options | self._init_strategy(problem)
        thinning = options.pop("thinning", 1)
        with warnings.catch_warnings():
            if problem.net:
                # No chain mixes over weights that can trade places, however long it runs.
                warnings.simplefilter("ignore", pp_bounded.SamplingWarning)
                options.setdefault("max_samples", (LENGTHS | options)["num_samples"])
                if "modes" in options:
                    options["num_chains"] = options.pop("modes")
            idata = importlib.import_module(_CORE[problem.library]).sample(
                problem.model,
                *problem.args,
                model_kwargs=problem.kwargs,
                checkpoint=folder,
                progress_bar=self.progress_bar,
                **problem.seeded(key) | _labels(request) | options,
            )
        kept = {"draw": slice(thinning - 1, None, thinning)}
        return {name: g.isel(kept, missing_dims="ignore") for name, g in groups_of(idata).items()}

    def _langevin(self, problem: Problem, key: Any, request: Request, folder: Any) -> Groups:
        # The net's own weights know nothing of this prior, so it is trained under it.
        options: dict[str, Any] = {"modes": _NET_MODES, "preset": "steady", "beta": math.inf}
        options |= {n.replace("num_chains", "chains_per_mode"): v for n, v in self.lengths.items()}
        if self.start is not None:
            weights = problem.net.weights | problem.start_values(self.start)
            options["modes"] = [Mode(weights, problem.net.frozen)]
        idata = importlib.import_module(NETS[problem.library]).sample_net(
            problem.net,
            *problem.args,
            checkpoint=folder,
            progress_bar=self.progress_bar,
            **problem.seeded(key) | dict(problem.kwargs) | options | self.options,
        )
        return groups_of(idata)

    def _nuts(self, problem: Problem, key: Any, request: Request, folder: Any) -> Groups:
        from numpyro.infer import MCMC, NUTS

        model = problem.host.density.target.on_all_rows
        kernel = NUTS(model, **self.options | self._init_strategy(problem))
        lengths: Any = LENGTHS | self.lengths
        mcmc = MCMC(kernel, **lengths, chain_method="sequential", progress_bar=self.progress_bar)
        mcmc.run(key, *problem.args, extra_fields=["potential_energy"], **problem.kwargs)
        return groups_of(pp_bounded.to_inference_data(mcmc, **_labels(request)))

    def _variational(self, problem: Problem, key: Any, request: Request, folder: Any) -> Groups:
        from .variational import Settings, fitted

        settings, count = Settings(**self.options), (LENGTHS | self.lengths)["num_samples"]
        return fitted(problem, settings, key, self.start, count, request, self.progress_bar)


def judged(problem: Problem, groups: Groups) -> Groups:
    """With a note of how any tested chains mixed, and the scores that the check of a site reads."""
    posterior, stats = groups.get("posterior"), groups.get("sample_stats", xr.Dataset())
    if posterior is None or "diverging" not in stats or "converged" in posterior.attrs:
        return groups
    # No chain mixes over a net's weights, which can trade places, so its density is judged.
    watched = () if problem.net else problem.structure.latent
    draws = {name: posterior[storable(name)].values for name in watched}
    mixing = mixing_of_draws(stats["lp"].values, draws)
    diverged = stats["diverging"].mean() > _MOST_DIVERGENT
    posterior.attrs["converged"] = int(mixing is not None and mixing.good and not diverged)
    if mixing is not None:
        posterior.attrs |= {"r_hat": mixing.r_hat, "ess": mixing.least}
    if watched and "prior" in groups:
        return groups | {SCORES_GROUP: site_scores(problem, posterior)}
    return groups


def _labels(request: Request) -> dict[str, Any]:
    return {name: getattr(request, name) for name in ("coords", "dims", "constant_data")}


def _added(problem: Problem, groups: Groups, request: Request, progress_bar: bool) -> Groups:
    """The groups of the request. Each chain of a net may have its own BatchNorm statistics."""
    posterior, frozen = groups["posterior"], groups.get("frozen", xr.Dataset())
    if not any("chain" in array.dims for array in frozen.values()):
        return problem.groups(groups, request, progress_bar)
    parts = []
    for chain in np.arange(posterior.sizes["chain"]):
        arrays = frozen.isel(chain=chain)
        own = {n: arrays[storable(n)].values for n in problem.net.frozen if storable(n) in arrays}
        wanted = replace(
            request,
            key=problem.host.derived_key(request.key, int(chain)),
            prior_predictive=False if chain else request.prior_predictive,
        )
        fit = groups | {"posterior": posterior.isel(chain=[chain])}
        net = problem.with_net(mode=Mode(problem.net.weights, problem.net.frozen | own))
        parts.append(net.groups(fit, wanted, progress_bar))
    by_chain = {"posterior_predictive", "log_likelihood", "log_prior"} & set(parts[0])
    return parts[0] | {
        name: along(posterior, xr.concat([part[name] for part in parts], "chain"))
        for name in by_chain
    }
