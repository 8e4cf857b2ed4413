"""The ways to fit under one prior by sampling. Each gives what exports the draws."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._io import groups as export
from pp_bounded._io.groups import Groups, Request
from pp_bounded._io.inference_data import groups_of
from pp_bounded._io.labels import storable
from pp_bounded._run.checkpoint import Checkpoint
from pp_bounded._run.driver import run_chain
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Draws, Record
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.refusals import check_correction
from pp_bounded._sampler.sampler import Sampler
from pp_bounded.models._net.mode import Mode

from .problem import Problem, Start

Export = Callable[[slice], Groups]
"""A finished fit, which gives the groups of a window of its draws."""

_CAREFUL_ACCEPTANCE = 0.95
_NET_MODES = 4


@dataclass(frozen=True)
class Job:
    """One fit. The ``label`` names it in its progress bar and its warnings."""

    problem: Problem
    key: Any
    request: Request
    start: Start
    label: str
    progress_bar: bool
    checkpoint: Checkpoint | None = None


class Method(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of chains and of draws in each."""

    def fit(self, job: Job) -> Export: ...


@dataclass(frozen=True)
class Chains:
    """Several chains of ``BoundedMALA``, or with ``nuts`` of NumPyro's NUTS."""

    options: Mapping[str, Any]
    schedule: Schedule
    count: int
    nuts: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, self.schedule.kept

    def longer(self, factor: int, *, diverged: bool) -> "Chains":
        """As many draws, from chains that are ``factor`` times as long."""
        schedule = Schedule(*(factor * length for length in vars(self.schedule).values()))
        options = self.options
        if diverged and options.get("adapt_step_size") is None:
            options = {"target_accept_prob": _CAREFUL_ACCEPTANCE, **options}
        return replace(self, schedule=schedule, options=options)

    def sampler_options(self) -> Options:
        given = {k: v for k, v in self.options.items() if k not in ("center", "init_strategy")}
        if unknown := sorted(set(given) - {field.name for field in fields(Options)}):
            raise TypeError(
                f'BoundedMALA has no options {unknown}. For variational inference pass method="vi".'
            )
        return Options(**given)

    def check(self, problem: Problem) -> None:
        if not self.nuts:
            check_correction(self.sampler_options(), problem.structure.plate)

    def fit(self, job: Job) -> Export:
        problem, schedule, draws = job.problem, self.schedule, Draws(self.shape, job.checkpoint)
        options = Options() if self.nuts else self.sampler_options()
        strategy = None if self.nuts else self.options.get("init_strategy")
        host: Any = problem.host(job.key, options.temperature, strategy)
        start, ends = None, []
        if job.start is not None or (
            problem.net and not {"center", "init_strategy"} & set(self.options)
        ):
            start = problem.first_point(job.key, problem.start_values(job.start))
        nuts = problem.nuts(self.options) if self.nuts else None  # type: ignore[attr-defined]

        def keep(_: int, state: Any) -> Record:
            if nuts is None:
                return {"posterior": host.values(state), "sample_stats": export.statistics(state)}
            stats = {name: getattr(state, name) for name in ("diverging", "potential_energy")}
            return {"posterior": host.values(state), "sample_stats": stats}

        total = self.count * schedule.length
        with tqdm(total=total, desc=job.label, disable=not job.progress_bar) as bar:
            for number in range(self.count):
                # Each chain looks for its own mode, so that a second one shows in R-hat.
                own = host.for_mode(number)
                with own.setting():
                    if nuts is None:
                        placement = own.place(options, self.options.get("center"), start)
                        begun = own.chain(Sampler.of(options), placement, schedule, 0, 1)
                    else:
                        begun = nuts(own.key, schedule.num_warmup, start)
                    with begun as chain:
                        last = run_chain(chain, schedule, draws, number, keep, bar)
                if nuts is None:
                    ends.append(host.to_numpy(export.Summary.of(last)))

        def groups_at(window: slice) -> Groups:
            kept, labels = draws.read(window), job.request.labels(host)
            values, settings = kept["posterior"], options.describe()
            groups = export.draw_groups(host, values, labels, job.request, window, schedule.kept)
            groups["sample_stats"] = export.sample_stats(kept["sample_stats"])
            if ends:
                groups |= export.region_groups(host, settings, export.stacked(ends), values, labels)
            groups["posterior"].attrs["exact"] = settings["exact"]
            if not window.start:
                labels.warn_of_unused()
            return groups

        return groups_at


def fit_net(job: Job, options: Mapping[str, Any], predict_at: Any) -> Groups:
    """What ``sample_net`` gives, with the groups that the checks of a prior need."""
    problem, request = job.problem, job.request
    # The net's own weights know nothing of this prior, so it is trained under it.
    defaults = {"modes": _NET_MODES, "predict_at": predict_at, "progress_bar": job.progress_bar}
    options = defaults | dict(options)
    if job.start is not None:
        mode = (
            job.start
            if isinstance(job.start, Mode)
            else Mode(problem.start_values(job.start), problem.net.frozen)
        )
        options["modes"] = [mode]
    # The default recipe's draws are no posterior's, and so could not show what a prior does.
    options.setdefault("preset", "steady")
    if job.checkpoint is not None:
        options["checkpoint"] = job.checkpoint.folder / "net"
    groups, host = groups_of(problem.sample_net(job.key, **options)), problem.host(job.key)
    posterior, frozen = groups.get("posterior", xr.Dataset()), groups.get("frozen", xr.Dataset())
    labels, parts = request.labels(host), []
    # Each chain may have its own BatchNorm statistics.
    for chain in range(posterior.sizes.get("chain", 1)):
        own = {str(n): v.isel(chain=chain, missing_dims="ignore").values for n, v in frozen.items()}
        draws = {
            n: posterior[storable(n)][[chain]].values
            for n in host.density.slices
            if storable(n) in posterior
        }
        wanted = replace(
            request,
            key=host.derived_key(request.key, chain),
            prior_predictive=False if chain else request.prior_predictive,
        )
        keywords = {"frozen": own} if own and set(own) == set(problem.net.frozen) else {}
        parts.append(export.draw_groups(host.for_mode(chain, **keywords), draws, labels, wanted))
        del parts[-1]["posterior"]
    added = parts[0]
    marks = {n: c.variable for n, c in posterior.coords.items() if c.dims == ("chain",)}
    for name in {"posterior_predictive", "log_likelihood", "log_prior"} & set(added):
        added[name] = xr.concat([part[name] for part in parts], "chain").assign_coords(marks)
    labels.warn_of_unused()
    return groups | {name: group for name, group in added.items() if name not in groups}
