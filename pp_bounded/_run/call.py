"""What a call of ``sample`` or ``sample_mixture`` asks for, checked alike under either host."""

import math
from collections.abc import Callable, Mapping, Sized
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._arguments import whole
from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._host import Host
from pp_bounded._io.groups import Request
from pp_bounded._io.simulated import simulator_of
from pp_bounded._mixture.weights import check_weighting
from pp_bounded._sampler.options import Options
from pp_bounded.evaluation._mixing import MAX_R_HAT, MIN_ESS, Mixing

from .fingerprint import probe_point

MAX_SAMPLES = 20_000


class Settings(NamedTuple):
    """What a kernel was given, for a caller that drives the sampler itself.

    ``bind(args, kwargs, key, center, start)`` gives a host. A potential takes its shapes from
    one of the last two.
    """

    options: Options
    center: Any
    strategy: Any
    bind: Callable[..., Any]


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """``sample``'s spare keywords: those for the kernel, and those that choose groups."""
    known = {field.name for field in fields(Options)}
    known |= {"potential_fn", "center", "init_strategy", "forward_mode_differentiation"}
    own = {name: value for name, value in keywords.items() if name in known}
    return own, {name: value for name, value in keywords.items() if name not in known}


@dataclass(frozen=True)
class Goal:
    """How many chains each mode gets, how many draws they keep, and the ESS that ends them.

    None for ``num_warmup`` or ``thinning`` leaves it to the warm-up. Without an ``ess``, the
    chains end at ``num_samples`` whether they have mixed or not.
    """

    num_chains: int
    num_warmup: int | None
    num_samples: int
    max_samples: int
    ess: int | None
    thinning: int | None

    @classmethod
    def to_mix(
        cls, chains: int, warmup: int | None, least: int, most: int | None, ess: int
    ) -> "Goal":
        least = whole("num_samples", least)
        most = max(least, MAX_SAMPLES) if most is None else whole("max_samples", most, least)
        warmup = None if warmup is None else whole("num_warmup", warmup, 0)
        return cls(whole("num_chains", chains), warmup, least, most, whole("ess", ess), None)

    @classmethod
    def fixed(cls, chains: int, warmup: int | None, count: int, thinning: int) -> "Goal":
        kept = whole("num_samples", count, whole("thinning", thinning)) // thinning
        warmup = None if warmup is None else whole("num_warmup", warmup, 0)
        return cls(whole("chains_per_mode", chains), warmup, kept, kept, None, thinning)

    @property
    def slight(self) -> float:
        """Modes that together weigh less could hardly show beside the Monte Carlo error."""
        return 0.4 / self.ess**0.5 if self.ess else 0.0

    def _size(self, weight: float) -> float:
        """A mode's share of the ESS, and no less than it takes to judge the mode by itself."""
        return max(weight * (self.ess or 0), min(self.ess or 0, MIN_ESS))

    def met_by(self, mixing: Mixing | None, weight: float) -> bool:
        if self.ess is None:
            return True
        return (
            mixing is not None and mixing.r_hat < MAX_R_HAT and mixing.least >= self._size(weight)
        )

    def longer(self, count: int, mixing: Mixing | None, weight: float) -> tuple[int, int]:
        """The length to try after chains of ``count`` draws fell short, and a factor on thinning.

        So that ``max_samples`` does not keep chains that mix from a high ``ess``, their further
        draws are thinned, by no more than that ``ess`` is above the usual one.
        """
        if mixing is None:
            return min(2 * count, self.max_samples), 1
        # The least of many estimates is low, and the more so the fewer draws they rest on.
        factor = self._size(weight) / mixing.least
        factor *= 1.0 if factor > 2 else 1.15
        thinner = min(math.ceil(2 * count * factor / self.max_samples), (self.ess or 0) // MIN_ESS)
        thinner = max(thinner, 1) if 4 * count <= self.max_samples else 1
        factor = max(1 + (factor - 1) / thinner, 1.1 if mixing.r_hat < MAX_R_HAT else 1.6)
        return min(math.ceil(count * min(factor, 8)), self.max_samples), thinner


@dataclass(frozen=True)
class Wanted:
    """Which modes: those at ``centers``, or those that searches find, from ``starts`` if given.

    ``searches`` is None if they go on for as long as they find new ones. ``listed`` says that the
    user asked for modes, of which one may fail and leave the others.
    """

    centers: list[Any] | None
    starts: list[Any] | None
    searches: int | None
    weighting: Any = "mass"
    listed: bool = False

    @classmethod
    def unasked(cls, center: Any, init_params: Any, chains: int, map_arrays: Any) -> "Wanted":
        starts = _starts(init_params, chains, "chain", map_arrays)
        return cls(None if center is None else [center], starts, starts and chains)

    @classmethod
    def of(
        cls,
        center: Any,
        modes: Any,
        init_params: Any,
        weighting: Any,
        held_out: Any,
        map_arrays: Any,
    ) -> "Wanted":
        """``center`` is the kernel's. ``map_arrays(function, params)`` is the host's tree map."""
        if center is not None:
            raise ValueError("The kernel has a center. In a mixture, give the centres as modes.")
        if isinstance(modes, Mapping) or (isinstance(modes, Sized) and not len(modes)):
            raise ValueError("modes must be a number, or a list with one centre for each mode.")
        centers = list(modes) if np.iterable(modes) else None
        if centers and init_params is not None:
            raise ValueError("init_params starts the searches, but modes gives the centres.")
        count = len(centers) if centers else whole("modes", modes)
        check_weighting(weighting, count, held_out=held_out is not None)
        return cls(centers, _starts(init_params, count, "mode", map_arrays), count, weighting, True)

    @property
    def first(self) -> tuple[Any, Any]:
        """A centre and a start, either of which may be None."""
        return self.centers and self.centers[0], self.starts and self.starts[0]

    def weighs_by(self, name: str) -> bool:
        return isinstance(self.weighting, str) and self.weighting == name


def _starts(init_params: Any, count: int, each: str, map_arrays: Any) -> Any:
    def row(number: int, array: Any) -> Any:
        if np.shape(array)[:1] != (count,):
            raise ValueError(
                f"init_params must be arrays with a leading axis of {count}, one per {each}."
            )
        return array[number]

    if init_params is None:
        return None
    return [map_arrays(partial(row, number), init_params) for number in range(count)]


def held_out_host(held_out: Any, wanted: Wanted, bind: Callable[..., Host] | None) -> Host | None:
    """The model bound to ``held_out``, or None. ``bind`` is None for a potential."""
    if held_out is None:
        return None
    if not wanted.weighs_by("stacking") or bind is None:
        raise ValueError('held_out is for mode_weights="stacking", and needs a model.')
    if not isinstance(held_out, tuple | Mapping):
        raise TypeError("held_out must be a tuple of the model's arguments, or a dict of them.")
    host = bind((), held_out) if isinstance(held_out, Mapping) else bind(held_out, {})
    structure = host.density.structure
    if not (structure.observed or structure.factors):
        raise ValueError("With held_out the model observes nothing. Include the targets.")
    Request(log_likelihood=True).check(structure, structure.latent)
    return host


class Call(NamedTuple):
    """A model with its data, and all that is to be done with it.

    It is ``final`` if it has been widened, or has been found not to allow that.
    """

    host: Host
    options: Options
    goal: Goal
    wanted: Wanted
    request: Request
    held_out: Host | None = None
    final: bool = False

    def density(self) -> Batched:
        density = self.host.batched(self.goal.num_chains)
        return replace(density, widens=density.dtype == np.float32 and not self.final)

    def widened(self, exits: ExitStack) -> "Call":
        """In float64 until ``exits`` closes, if the model allows that and its data are whole."""
        # It has run in float32, so any error is a refusal of the type.
        with suppress(RuntimeError, TypeError, ValueError), ExitStack() as trial:
            host, held_out = (
                h and trial.enter_context(h.widened()) for h in (self.host, self.held_out)
            )
            assert host is not None
            density = host.batched(self.goal.num_chains)
            density.at(probe_point(density.size)[None])
            observed = simulator_of(host).observations()[0] if density.structure else {}
            if not any(map(_has_lost_digits, observed.values())):
                exits.push(trial.pop_all())
                return self._replace(host=host, held_out=held_out, final=True)
        return self._replace(final=True)


def _has_lost_digits(values: np.ndarray) -> bool:
    """Whether they were rounded to float32 and hardly differ in it, which nothing can undo."""
    known = values[np.isfinite(values)].astype(float)
    narrow = known.astype(np.float32)
    if not known.size or (narrow != known).any():
        return False
    return bool(0 < known.std() < 100 * np.spacing(np.abs(narrow).max()))
