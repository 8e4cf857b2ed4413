"""The job of :func:`fit_priors`: one fit under one prior."""

import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from tqdm.auto import tqdm

from pp_bounded._io import report
from pp_bounded._io.inference_data import assemble, groups_of
from pp_bounded._io.labels import DRAWS, Labels, storable
from pp_bounded._io.windows import write_windows
from pp_bounded._jax import export, identity, simulation, sites
from pp_bounded._jax.density import Density
from pp_bounded._jax.kernel import BoundedMALA
from pp_bounded._jax.mixture import derived_bytes
from pp_bounded._jax.modes import advance_of, summary
from pp_bounded._jax.runner import Runner, repeated, run_of
from pp_bounded._mixture.join import Groups
from pp_bounded._run.checkpoint import RESULT, Checkpoint
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import CHAIN_FILES, Draws, Record
from pp_bounded.models._jax.prediction import bytes_per_draw, predict

from .binding import Problem
from .overrides import AllRows
from .svi import Settings, Start, first_position
from .variational import variational_fit

Export = Callable[[slice], Groups]
"""A finished fit, which gives the groups of a window of its draws."""


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The checked arguments of :func:`fit_priors`. ``settings`` are VI's, and else None."""

    problems: dict[str, Problem]
    requests: dict[str, export.Request]
    key: jax.Array
    method: str
    options: dict[str, Any]
    settings: Settings | None
    start: Start
    predict_at: Any
    progress_bar: bool
    num_samples: int
    num_warmup: int = 500
    num_chains: int = 1
    thinning: int = 1
    checkpoint: Checkpoint | None = None

    def fit(self, name: str) -> Groups:
        """A member's groups; none if they go to the checkpoint."""
        problem, schedule = self.problems[name], self._schedule
        own = jax.random.fold_in(self.key, zlib.crc32(name.encode()))
        fit_key, export_key, predict_key = jax.random.split(own, 3)
        request = replace(self.requests[name], key=export_key)

        def fitted(job: Checkpoint | None) -> Export:
            if self.settings is not None:
                label = name if self.progress_bar else None
                arguments = (self.settings, fit_key, self.start, self.num_samples, request, label)
                return variational_fit(problem, *arguments, job)
            if self.progress_bar:
                tqdm.write(f"Prior {name!r}", file=sys.stderr)
            start_key, run_key = jax.random.split(fit_key)
            kernel, first = self._kernel(problem), self._first_point(problem, start_key)
            if job is None:
                return lambda _: self._by_mcmc(problem, kernel, run_key, first, request)
            return self._resumably(problem, kernel, run_key, first, request, job)

        def part(fit: Export, window: slice) -> Groups:
            return self._with_predictions(problem, fit(window), predict_key, window)

        if self.checkpoint is None:
            return part(fitted(None), slice(0, schedule.kept))
        with self.checkpoint.job(self.folder(name)) as job:
            if not job.has(RESULT):
                size = self.num_chains * self._bytes_per_draw(name)
                write_windows(job, RESULT, schedule.kept, size, partial(part, fitted(job)))
            job.remove(*CHAIN_FILES)
        return {}

    def folder(self, name: str) -> str:
        return f"prior-{sorted(self.problems).index(name) + 1}"

    def room(self) -> tuple[int, str]:
        """The disk space for every member, and for one more while it is being exported."""
        count = self.num_chains * self._schedule.kept
        sizes = [self._bytes_per_draw(name) for name in self.problems]
        return count * (sum(sizes) + max(sizes)), f"Keeping {count * len(sizes):,} draws"

    def fingerprint(self) -> Fingerprint:
        name, problem = min(self.problems.items())
        settings = identity.settings_of(
            self.key,
            priors=sorted(self.problems),
            data=(problem.args, problem.kwargs),
            method=self.method,
            options=self.settings or self.options,
            start=self.start,
            num_chains=self.num_chains,
            **vars(self._schedule),
        )
        probes = {}
        for member, one in self.problems.items():
            probes[f"the model under the prior {member!r}"] = identity.probe(one.density)
            if one.net:
                probes["the net's initial values"] = one.net.weights | one.net.frozen
        output = identity.output_of(self.requests[name]) | {"predict_at": self.predict_at}
        return Fingerprint(settings, probes, output)

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.num_warmup, self.num_samples, self.thinning)

    def _bytes_per_draw(self, name: str) -> int:
        problem = self.problems[name]
        size = problem.density.stored_bytes() + derived_bytes(problem.density, self.requests[name])
        if self.predict_at is None:
            return size
        if problem.net:
            return size + bytes_per_draw(problem.net, np.asarray(self.predict_at))
        return size + replace(problem, args=self.predict_at).density.stored_bytes()

    def _kernel(self, problem: Problem) -> Any:
        model: Any = problem.program.function
        if self.method == "nuts":
            return NUTS(AllRows(model) if problem.structure.plate else model, **self.options)
        return BoundedMALA(model, **self.options)

    def _first_point(self, problem: Problem, key: jax.Array) -> Any:
        """A sampler's ``init_params``; None leaves the choice to the kernel."""
        placed = {"center", "init_strategy"} & set(self.options)
        if self.start is None and (not problem.net or placed):
            return None
        position = first_position(problem, key, self.start)
        chains = (self.num_chains,) if self.num_chains > 1 else ()
        return problem.density.layout.unflatten(jnp.tile(position, (*chains, 1)))

    def _by_mcmc(
        self, problem: Problem, kernel: Any, key: jax.Array, first: Any, request: export.Request
    ) -> Groups:
        mcmc = MCMC(
            kernel,
            num_chains=self.num_chains,
            chain_method="sequential",
            progress_bar=self.progress_bar,
            **vars(self._schedule),
        )
        mcmc.run(key, *problem.args, init_params=first, **problem.all_kwargs)
        return export.groups_of_run(mcmc, request)

    def _resumably(
        self,
        problem: Problem,
        kernel: Any,
        key: jax.Array,
        first: Any,
        request: export.Request,
        job: Checkpoint,
    ) -> Export:
        """The chains that ``MCMC`` would run, which it can neither stream nor resume."""
        args, kwargs, schedule = problem.args, problem.all_kwargs, self._schedule
        bounded, chains = isinstance(kernel, BoundedMALA), self.num_chains
        draws, ends = Draws((chains, schedule.kept), job), []
        density = problem.density
        constrain = jax.jit(partial(sites.constrain, problem.program.function))
        sample = jax.jit(repeated(lambda _, state: kernel.sample(state, args, kwargs)))

        def keep(_: int, state: Any) -> Record:
            values = dict(constrain(density.arguments, state.z))
            stats = {name: getattr(state, name) for name in sorted(kernel.default_fields[1:])}
            return {"posterior": values, "sample_stats": stats}

        for chain, own in enumerate(jax.random.split(key, chains) if chains > 1 else [key]):
            start = first if chains == 1 else jax.tree.map(lambda a, c=chain: a[c], first)
            begin = (own, schedule.num_warmup, start, args, kwargs)
            if bounded:
                state = kernel._start(*begin, kernel._center, run_of(schedule)).state
                density = kernel._density(state, args, kwargs)
                advance = advance_of(kernel, density)
            else:
                state, advance = kernel.init(*begin), partial(sample, None)
            name = f"chain {chain + 1} of {chains}"
            with tqdm(total=schedule.length, desc=name, disable=not self.progress_bar) as bar:
                runner = Runner(schedule, advance, kernel.get_diagnostics_str, draws, bar)
                state = runner.run(chain, state, keep)
            ends.append(summary(state) if bounded else None)

        def groups_at(window: slice) -> Groups:
            kept, labels = draws.read(window), request.labels(density)
            samples = kept["posterior"]
            groups = export.draw_groups(density, samples, labels, request, window, schedule.kept)
            groups["sample_stats"] = report.sample_stats(kept["sample_stats"])
            if bounded:
                end = jax.tree.map(lambda *leaves: np.stack(leaves), *ends)
                groups |= export.region_groups(kernel, density, end, samples, labels)
            groups["posterior"].attrs["exact"] = int(not bounded or kernel._options.exact)
            if not window.start:
                labels.warn_of_unused()
            return groups

        return groups_at

    def _with_predictions(
        self, problem: Problem, fit: Groups, key: jax.Array, window: slice
    ) -> Groups:
        inputs = self.predict_at
        if inputs is None:
            return fit
        if problem.net:
            fit = fit | new_inputs(problem, inputs)
            shown = self.progress_bar
            return groups_of(predict(problem.net, assemble(fit), inputs, progress_bar=shown))

        structure, posterior = problem.structure, fit["posterior"]

        def simulate(_: Density, draw: tuple[sites.Values, jax.Array]) -> sites.Values:
            model = handlers.substitute(problem.program.function, draw[0])
            model = handlers.seed(sites.Repeatable(model), draw[1])
            trace = handlers.trace(model).get_trace(*inputs, **problem.all_kwargs)
            return {name: trace[name]["value"] for name in structure.observed}

        shape = posterior.sizes["chain"], posterior.sizes["draw"]
        latent = {name: posterior[storable(name)].values for name in structure.latent}
        draws = (latent, jax.random.split(key, (shape[0], self._schedule.kept))[:, window])
        values = simulation.over_draws(simulate, problem.density, draws, shape, "predictions")
        predictions = Labels(plates=structure.dims).dataset(values, DRAWS)
        return fit | {"predictions": predictions.assign_attrs(posterior.attrs)}


def new_inputs(problem: Problem, predict_at: Any) -> Groups:
    if predict_at is None or not problem.net:
        return {}
    labels = Labels(dims={"x": ["input"]})
    return {"predictions_constant_data": labels.dataset({"x": predict_at}, ())}
