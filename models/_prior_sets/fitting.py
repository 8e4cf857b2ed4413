"""The work of :func:`fit_priors`: a job for each prior, run again for longer if it must be."""

import zlib
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._io.groups import Groups, Request
from pp_bounded._io.inference_data import assemble, groups_of
from pp_bounded._io.labels import DRAWS, Labels, storable
from pp_bounded._io.windows import write_windows
from pp_bounded._memory import check_fits
from pp_bounded._run.checkpoint import RESULT, Checkpoint
from pp_bounded._run.jobs import Workers
from pp_bounded._run.mixing import MIN_ESS, mixing_of
from pp_bounded._run.store import CHAIN_FILES
from pp_bounded.evaluation._conflict.sites import SCORES_GROUP

from .methods import Chains, Export, Job, Method, fit_net
from .problem import Problem, Start
from .site_scores import site_scores

_LONGER = 4
_MOST_DIVERGENT = 0.001  # of the draws


@dataclass(frozen=True)
class Attempt:
    """``method`` is None for a net that goes to ``sample_net``."""

    prior: str
    method: Method | None
    number: int = 0


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The checked arguments of :func:`fit_priors`, which all its jobs share."""

    problems: dict[str, Problem]
    requests: dict[str, Request]
    methods: dict[str, Method | None]
    net_options: dict[str, Any]
    most_attempts: int
    key: Any
    start: Start
    predict_at: Any
    progress_bar: bool
    checkpoint: Checkpoint | None = None

    def run(self, executor: Executor | None) -> dict[str, Groups]:
        """Each prior's groups. A sampled posterior's attributes say whether it ``converged``."""
        self._check_room()
        shared = replace(self, progress_bar=self.progress_bar and executor is None)
        pending = {name: Attempt(name, method) for name, method in self.methods.items()}
        fits: dict[str, Groups] = {}
        with Workers(executor, shared) as workers:
            while pending:
                missing = {n: one for n, one in pending.items() if not self._is_saved(one)}
                hidden = executor is None or not self.progress_bar
                done = workers.run(Fitting.fit, missing)
                fits |= dict(tqdm(done, "fitting", len(missing), unit="prior", disable=hidden))
                if self.checkpoint:
                    fits |= {n: self._folder(a).read(RESULT).groups for n, a in pending.items()}
                again = {name: self._judge(one, fits[name]) for name, one in pending.items()}
                pending = {name: one for name, one in again.items() if one is not None}
        return {name: self._with_scores(name, fits[name]) for name in self.problems}

    def fit(self, attempt: Attempt) -> Groups:
        """The groups of one fit; none if they go to the checkpoint."""
        name, method = attempt.prior, attempt.method
        problem = self.problems[name]
        fit_key, export_key, predict_key = problem.keys(self.key, zlib.crc32(name.encode()))
        label = f"the prior {name!r}" + ", for longer" * bool(attempt.number)
        request = replace(self.requests[name], key=export_key)
        job = Job(problem, fit_key, request, self.start, label, self.progress_bar)

        def part(fit: Export, length: int, window: slice) -> Groups:
            return self._with_predictions(problem, fit(window), predict_key, window, length)

        def net(job: Job) -> Groups:
            groups = fit_net(job, self.net_options, self.predict_at)
            return groups | problem.new_inputs(self.predict_at)

        if self.checkpoint is None:
            if method is None:
                return net(job)
            return part(method.fit(job), method.shape[1], slice(0, method.shape[1]))
        with self.checkpoint.job(self._folder(attempt).folder.name) as folder:
            job = replace(job, checkpoint=folder)
            if not folder.has(RESULT) and method is None:
                folder.write(RESULT, net(job), {})
            elif not folder.has(RESULT) and method is not None:
                chains, length = method.shape
                size = chains * self._bytes_per_draw(name)
                write_windows(folder, RESULT, length, size, partial(part, method.fit(job), length))
            folder.remove(*CHAIN_FILES)
        return {}

    def _judge(self, attempt: Attempt, groups: Groups) -> Attempt | None:
        """Note how the chains mixed, and give the next attempt if one is called for."""
        method, net = attempt.method, self.problems[attempt.prior].net
        if not isinstance(method, Chains):
            return None
        # No chain mixes over a net's weights, which can trade places, so its density is judged.
        posterior = groups["posterior"]
        watched = xr.Dataset() if net else groups.get("scale", posterior)
        mixing = mixing_of(groups | {"scale": watched}, [np.arange(method.count)])
        diverged = bool(groups["sample_stats"]["diverging"].mean() > _MOST_DIVERGENT)
        converged = mixing is not None and mixing.good and not diverged
        posterior.attrs["converged"] = int(converged)
        if mixing is not None:
            posterior.attrs |= {"r_hat": mixing.r_hat, "ess": min(mixing.ess, mixing.tail_ess)}
        # However long the chains, so few draws could not pass.
        hopeless = np.prod(method.shape) < 1.5 * MIN_ESS
        if converged or hopeless or net or attempt.number + 1 == self.most_attempts:
            return None
        return Attempt(attempt.prior, method.longer(_LONGER, diverged=diverged), attempt.number + 1)

    def _with_scores(self, name: str, groups: Groups) -> Groups:
        problem = self.problems[name]
        if not isinstance(self.methods[name], Chains) or problem.net or "prior" not in groups:
            return groups
        scores = site_scores(problem, groups, self.requests[name].labels(problem.host()))
        return groups if scores is None else groups | {SCORES_GROUP: scores}

    def _folder(self, attempt: Attempt) -> Checkpoint:
        assert self.checkpoint is not None
        name = f"prior-{sorted(self.problems).index(attempt.prior) + 1}"
        return self.checkpoint.inner(name + f"-longer-{attempt.number}" * bool(attempt.number))

    def _is_saved(self, attempt: Attempt) -> bool:
        return self.checkpoint is not None and self._folder(attempt).has(RESULT)

    def _check_room(self) -> None:
        """For every fit, and for one more while it is being exported."""
        counts = {
            name: int(np.prod(method.shape))
            for name, method in self.methods.items()
            if method is not None and not self._is_saved(Attempt(name, method))
        }
        sizes = [count * self._bytes_per_draw(name) for name, count in counts.items()]
        size, what = sum(sizes) + max(sizes, default=0), f"Keeping {sum(counts.values()):,} draws"
        if self.checkpoint is not None:
            self.checkpoint.check_room(size, what)
            return
        remedy = "Lower num_samples, pass posterior_predictive=False, or give checkpoint=FOLDER."
        check_fits(size, what, remedy)

    def _bytes_per_draw(self, name: str) -> int:
        problem = self.problems[name]
        host = problem.host()
        size = host.density.stored_bytes() + self.requests[name].derived_bytes(host)
        if self.predict_at is None:
            return size
        if problem.net:
            # Ten outputs for each input: the number decides only the length of a window.
            return size + 40 * len(self.predict_at)
        return size + replace(problem, args=self.predict_at).host().density.stored_bytes()

    def _with_predictions(
        self, problem: Problem, fit: Groups, key: Any, window: slice, length: int
    ) -> Groups:
        inputs = self.predict_at
        if inputs is None:
            return fit
        if problem.net:
            idata = assemble(fit | problem.new_inputs(inputs))
            return groups_of(problem.net_predictions(idata, inputs, progress_bar=self.progress_bar))
        structure, posterior = problem.structure, fit["posterior"]
        draws = {name: posterior[storable(name)].values for name in structure.latent}
        values = problem.predictions(draws, inputs, key, window, length)
        predictions = Labels(plates=structure.dims).dataset(values, DRAWS)
        return fit | {"predictions": predictions.assign_attrs(posterior.attrs)}
