"""What ``sample_mixture`` does with its arguments and its result, under either host."""

from collections.abc import Callable, Mapping, Sized
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._arguments import whole
from pp_bounded._host import Host
from pp_bounded._io.atomic import PathLike
from pp_bounded._io.groups import Groups, Request, draw_groups, region_groups
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded._placement.placement import Placement
from pp_bounded._run.fingerprint import Fingerprint
from pp_bounded._run.jobs import checked_executor
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Record
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import ChainState

from .join import combine
from .plan import Chains, Plan, Resumable, sample_modes
from .weights import check_weighting, log_predictive


class Settings(NamedTuple):
    """What a kernel was given, for a caller that drives the sampler itself.

    ``bind(args, kwargs, key, center, start)`` gives a host. A potential takes its shapes from
    one of the last two.
    """

    options: Options
    center: Any
    strategy: Any
    bind: Callable[..., Any]


class Guess(NamedTuple):
    """One requested mode: its centre, or the start of its search, or neither."""

    center: Any
    start: Any


def guesses_of(
    center: Any, modes: Any, init_params: Any, map_arrays: Callable[..., Any]
) -> list[Guess]:
    """``center`` is the kernel's. ``map_arrays(function, params)`` is the back end's tree map."""
    if center is not None:
        raise ValueError("The kernel has a center. In a mixture, give the centres as modes.")
    if isinstance(modes, Mapping) or (isinstance(modes, Sized) and not len(modes)):
        raise ValueError("modes must be a number, or a list with one centre for each mode.")
    if np.iterable(modes):
        if init_params is not None:
            raise ValueError("init_params starts the searches, but modes gives the centres.")
        return [Guess(one, None) for one in modes]
    starts = starts_of(init_params, whole("modes", modes), "mode", map_arrays)
    return [Guess(None, start) for start in starts]


def starts_of(init_params: Any, count: int, each: str, map_arrays: Callable[..., Any]) -> list[Any]:
    """One start, or None, for ``each`` of ``count`` modes or chains."""

    def row(number: int, array: Any) -> Any:
        if np.shape(array)[:1] != (count,):
            raise ValueError(
                f"init_params must be arrays with a leading axis of {count}, one per {each}."
            )
        return array[number]

    if init_params is None:
        return [None] * count
    return [map_arrays(partial(row, number), init_params) for number in range(count)]


def held_out_host(
    held_out: Any, mode_weights: Any, bind: Callable[[Any, Any], Host] | None
) -> Host | None:
    """The model bound to ``held_out``, or None. ``bind`` is None for a potential."""
    if held_out is None:
        return None
    if not (isinstance(mode_weights, str) and mode_weights == "stacking") or bind is None:
        raise ValueError('held_out is for mode_weights="stacking", and needs a model.')
    if not isinstance(held_out, tuple | Mapping):
        raise TypeError("held_out must be a tuple of the model's arguments, or a dict of them.")
    host = bind((), held_out) if isinstance(held_out, Mapping) else bind(held_out, {})
    structure = host.density.structure
    if not (structure.observed or structure.factors):
        raise ValueError("With held_out the model observes nothing. Include the targets.")
    Request(log_likelihood=True).check(structure, structure.latent)
    return host


@dataclass(frozen=True)
class Mixture:
    """The modes that are asked for, and what is done with each of them and with their draws."""

    options: Options
    guesses: list[Guess]
    schedule: Schedule
    request: Request
    held_out: Host | None

    def _place(self, guess: Guess, host: Host) -> Placement:
        return host.place(self.options, *guess)

    def _prepare(self, number: int, _: Any) -> tuple[dict[str, Any], Callable[[Host], Placement]]:
        return {}, partial(self._place, self.guesses[number])

    def _keep(self, host: Host, state: ChainState) -> Record:
        return {"posterior": host.values(state)}

    def _finish(self, chains: Chains) -> tuple[Groups, Any]:
        number, host, kept, end, window = chains
        draws, labels, settings = (
            kept["posterior"],
            self.request.labels(host),
            self.options.describe(),
        )
        request = replace(self.request, key=host.derived_key(self.request.key, number))
        groups = draw_groups(host, draws, labels, request, window, self.schedule.kept)
        groups |= region_groups(host, settings, end, draws, labels)
        groups["posterior"].attrs["exact"] = settings["exact"]
        if not window.start:
            labels.warn_of_unused()
        if self.held_out is None:
            return groups, None
        values = self.held_out.log_likelihood({name: draws[name] for name in host.density.slices})
        return groups, np.concatenate([log_predictive(each) for each in values.values()])

    def sample(
        self,
        host: Host,
        *,
        chains_per_mode: int,
        mode_weights: Any,
        executor: Executor | None,
        checkpoint: PathLike | None,
        progress_bar: bool,
        settings: Mapping[str, Any],
        held_out: Any,
    ) -> InferenceData:
        """``settings`` and ``held_out`` are as the user gave them, to identify the call."""
        count, executor = len(self.guesses), checked_executor(executor)
        check_weighting(mode_weights, count, held_out=held_out is not None)
        self.request.check(host.density.structure, host.density.slices)
        plan = Plan(
            host=host,
            sampler=Sampler.of(self.options),
            count=count,
            schedule=self.schedule,
            chains_per_mode=whole("chains_per_mode", chains_per_mode),
            mode_weights=mode_weights,
            progress_bar=progress_bar,
            prepare=self._prepare,
            keep=self._keep,
            finish=self._finish,
            derived_bytes=self.request.derived_bytes(host),
        )
        resumable = None
        if checkpoint is not None:
            own = {**settings, **vars(self.schedule), **vars(self.options)}
            fingerprint = Fingerprint(
                host.identity(**own, chains_per_mode=chains_per_mode),
                {"the model": host.probe()},
                self.request.output | {"mode_weights": mode_weights, "held_out": held_out},
            )
            resumable = Resumable(checkpoint, "sample_mixture", fingerprint)
        groups = sample_modes(
            plan,
            partial(combine, weighting=mode_weights, requested=count, apart=plan.partitioned),
            bytes_per_draw=host.density.stored_bytes() + plan.derived_bytes,
            remedy="Raise thinning, or keep fewer draws or modes.",
            executor=executor,
            resumable=resumable,
        )
        return assemble(groups)
