"""The default recipe: where its wall stands, how long it runs, and what happens between cycles.

Everything takes its scale from the mode. An array's unit is the sd of its own entries there, and β
is a root mean square over all the weights in those units.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pp_bounded._arguments import positive, whole
from pp_bounded._host import Host
from pp_bounded._placement.placement import Placement, given
from pp_bounded._placement.region import Region
from pp_bounded._run.driver import Chain
from pp_bounded._run.schedule import Schedule
from pp_bounded._sampler import wall
from pp_bounded._sampler.scale import Scale
from pp_bounded._sampler.state import MEANS
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import NOISE_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._net.priors import FlatPrior, is_default
from pp_bounded.models._serving.draws import Groups

from .calibration import NoGainWarning
from .cooling import STEPS, CoolingSampler
from .modes import knows_more_than
from .search import Cycle, Search, Verdict

SETTINGS = ("beta", "radius", "temperature")
"""Those of ``BoundedMALA`` that mean something here."""


class _Task(NamedTuple):
    """Adam's peak ``rate`` at β = 1, in an array's units, and the ``misfit`` to steer for."""

    rate: float
    misfit: float


# A mixture of classifiers is less sure than its members, which should make up for that by a closer
# fit. A regression's training residuals understate its noise, so a closer fit would do harm.
_CLASSIFICATION, _REGRESSION = _Task(0.06, 0.8), _Task(0.12, 1.2)
# Cycles for a run's modes together, and the fewest for each: without held-out data, and with it.
_CYCLES = {False: (8, 2), True: (16, 6)}
# A net that has learned more than these data could teach it again stays this near its weights.
_PRETRAINED_BETA = 0.1
_FIRST_TEMPERATURE = 0.25
# The unit of learned noise, in which no move of it counts towards the wall.
_UNBOUNDED = 1e8
_LEAST_NORMALIZED = 8
_FLAT = FlatPrior()

Judge = Callable[[Any], Verdict]
"""Of a chain's state."""


@dataclass(frozen=True)
class CycleSchedule(Schedule):
    """A cycle has ``thinning`` transitions. The one of the warm-up only keeps the mode."""

    @property
    def kept(self) -> int:
        return 1 + super().kept

    def blocks(self, done: int) -> Iterator[tuple[int, int | None]]:
        while done < self.length:
            left = self.thinning - (done - 1) % self.thinning if done else 1
            count = min(left, math.ceil(self.thinning / 10))
            done += count
            yield count, (done - 1) // self.thinning if count == left else None


@dataclass(frozen=True)
class Cycles:
    """``model`` has the prior that the density is to have. A β of infinity means no wall.

    ``normalizes`` says that BatchNorm works as in training, and each draw gets its own statistics.
    """

    model: BaseModel[Any]
    data: Data
    search: Search
    schedule: Schedule
    normalizes: bool

    exact: ClassVar[bool] = False
    temperature: ClassVar[float] = 1.0
    """Of the density. Adam's steps would not feel another."""

    @classmethod
    def of(
        cls,
        model: BaseModel[Any],
        data: Data,
        settings: Mapping[str, Any],
        *,
        first: Mode | None,
        num_modes: int,
        held_out: bool,
        cycles: int | None,
        cycle_epochs: float | None,
    ) -> "Cycles":
        """``first`` is the first mode, or what its training starts from, if that is known."""
        pretrained = first is not None and knows_more_than(model, first, data)
        search = _search(model, settings, _PRETRAINED_BETA if pretrained else 1.0)
        total, least = _CYCLES[held_out]
        count = max(least, math.ceil(total / num_modes)) if cycles is None else cycles
        batch_size = min(model.batch_size or data.size, data.size)
        if cycle_epochs is not None:
            steps = positive("cycle_epochs", cycle_epochs) * data.size / batch_size
        elif pretrained:
            steps = max(data.size / batch_size, 2 * STEPS)
        else:
            steps = _steps(data.size, batch_size, model._num_weights)
        length = max(2, round(steps / STEPS))
        schedule = CycleSchedule(1, whole("cycles", count) * length, length)
        flat = model._with(prior=_FLAT) if is_default(model.prior) else model
        every_layer = len(model._moments) == len(model._network.sites)
        normalizes = every_layer and not pretrained and batch_size >= _LEAST_NORMALIZED
        return cls(flat, data, search, schedule, normalizes and flat._normalizing() is not None)

    @property
    def sampler(self) -> CoolingSampler:
        # Runs of the usual lengths share one compiled program.
        shape = (max(self.schedule.kept, 32), len(Cycle._fields))
        return CoolingSampler(
            "project", "none", STEPS, None, False, adam=self.model._library.adam,
            history_shape=shape,
        )  # fmt: skip

    @property
    def _annulus(self) -> float:
        return _annulus(self.model)

    def describe(self) -> dict[str, Any]:
        return {
            "sampler": "cycles", "default_wall": 0, "region": "ellipsoid", "curvature": "prior",
            "boundary": "project", "num_steps": STEPS, "correction": "none", "exact": 0,
            "cycles": self.schedule.kept - 1, "steps_per_cycle": self.schedule.thinning * STEPS,
        }  # fmt: skip

    def identity(self) -> dict[str, Any]:
        return self.search._asdict()

    def place(self, mode: Mode, host: Host) -> Placement:
        density, units = host.density, _units(self.model, mode)
        xp, center = density.backend.xp, density.layout.flatten(_free(self.model, mode.weights))

        def vector(noise: float) -> Any:
            values = np.empty(center.shape, f"f{center.dtype.itemsize}")
            for name, part in density.slices.items():
                values[part] = units.get(name, noise)
            return density.backend.asarray(values, center)

        radius = self.search.beta * self._annulus * xp.ones_like(center[0])
        region, prior = Region(center, Scale(vector(_UNBOUNDED)), radius), Scale(vector(0))
        metric = Scale(vector(1))
        return given(
            xp, region, prior, metric=metric, sigma=min(self.search.beta, 1) * metric.factor
        )

    def supervised(self, chain: Chain, host: Host, judge: Judge) -> Chain:
        """The chain, sent out anew for each cycle, whose end is kept only if ``judge`` says so."""

        def advance(state: Any, count: int) -> Any:
            done, length = int(state.clock.done), self.schedule.thinning
            if not done:
                return replace(state, clock=state.clock._replace(done=state.clock.done + 1))
            number, phase = divmod(done - 1, length)
            state = chain.advance(state if phase else self._sent_out(state, host, number), count)
            return state if phase + count < length else self._judged(state, host, number, judge)

        return chain._replace(advance=advance)

    def _sent_out(self, state: Any, host: Host, number: int) -> Any:
        xp, cooling = host.density.backend.xp, state.adapt_state
        beta, temperature, _ = self.search.next(_history(host, state, number))
        reach = min(beta, 1)
        cooling = cooling._replace(
            step_size=_like(cooling.step_size, _task(self.model).rate * reach),
            beta=_like(cooling.beta, beta),
            heat=_like(cooling.heat, temperature * reach**2),
            first=xp.zeros_like(cooling.mean),
            second=xp.zeros_like(cooling.mean),
        )
        return replace(
            state,
            adapt_state=cooling,
            region=state.region._replace(radius=_like(state.region.radius, beta * self._annulus)),
            point=state.point._replace(offset=xp.zeros_like(cooling.mean)),
            num_gradients=_like(state.num_gradients, 0),
            num_reflections=_like(state.num_reflections, 0),
        )

    def _judged(self, state: Any, host: Host, number: int, judge: Judge) -> Any:
        """A rejected cycle leaves the chain at its mode, as a rejected proposal would."""
        backend, cooling, done = (
            host.density.backend,
            state.adapt_state,
            _history(host, state, number),
        )
        offset = host.to_numpy(state.point.offset)
        finite, distance = np.isfinite(offset).all(), float(np.linalg.norm(offset))
        verdict = judge(state)
        accepted = bool(verdict.accepted and finite)
        if not accepted:
            at_mode = state.point._replace(offset=backend.xp.zeros_like(cooling.mean))
            state, distance = replace(state, point=at_mode), 0.0
        history = np.zeros(cooling.history.shape)
        history[: number + 1] = [*done, (*self.search.next(done), accepted, *verdict[1:])]
        share = distance / float(state.region.radius)
        values = {
            "acceptance": accepted, "diverging": not finite, "near_wall": share > wall.NEAR,
            "contact": math.isfinite(self.search.beta), "squared_distance": distance**2,
            "squared_jump": 2 * distance**2,
        }  # fmt: skip
        means = host.to_numpy(state.averages.means)
        means = means + ([values.get(name, 0) for name in MEANS] - means) / (number + 1)
        return replace(
            state,
            accept_prob=_like(state.accept_prob, accepted),
            diverging=_like(state.diverging, not finite),
            distance=_like(state.distance, share),
            adapt_state=cooling._replace(history=backend.asarray(history, cooling.mean)),
            averages=state.averages._replace(
                count=_like(state.averages.count, number + 1),
                means=backend.asarray(means, cooling.mean),
            ),
        )

    def cycle_of(self, host: Host, state: Any) -> dict[str, np.ndarray]:
        """What is recorded of the cycle that has just ended. The mode's β is zero."""
        done = _history(host, state, (int(state.clock.done) - 1) // self.schedule.thinning)
        last = done[-1] if done else Cycle(0.0, 0.0, 0.0, *Verdict(1.0, 1.0))
        return {name: np.asarray(value) for name, value in last._asdict().items()}


def with_choices(groups: Groups, search: Search) -> Groups:
    """With each chain's β and temperature in the end, from what was recorded of its cycles."""
    columns = [groups["cycles"][name].values[:, 1:] for name in Cycle._fields]
    chains = [[Cycle(*row) for row in chain] for chain in np.stack(columns, axis=-1)]
    beta, temperature = np.transpose([search.choice(chain) for chain in chains])
    region = groups["region"].assign(beta=("chain", beta), temperature=("chain", temperature))
    region["radius"] = region["beta"] * region["annulus"]
    means = {"beta": float(beta.mean()), "temperature": float(temperature.mean())}
    return groups | {"region": region.assign_attrs(means)}


def warn_if_all_failed(groups: Groups) -> None:
    if not groups["region"]["acceptance"].any():
        warnings.warn(
            "No cycle came back to fit the training data as well as the checkpoint does, so every "
            "draw is the checkpoint. Give held_out, lower beta, or raise cycle_epochs.",
            NoGainWarning,
            stacklevel=4,
        )


def _search(model: BaseModel[Any], settings: Mapping[str, Any], beta: float) -> Search:
    chosen = {name: value for name, value in settings.items() if value is not None}
    if {"beta", "radius"} <= set(chosen):
        raise ValueError("Give beta or radius, not both: the radius is β √(number of weights).")
    if "beta" in chosen:
        beta = positive("beta", chosen["beta"], 'Try 0.1 to 1.3. For no wall, radius=float("inf").')
    elif "radius" in chosen:
        beta = positive("radius", chosen["radius"], infinite=True) / _annulus(model)
    temperature = chosen.get("temperature", _FIRST_TEMPERATURE)
    temperature = temperature and positive("temperature", temperature, "0 is allowed too.")
    fixed_beta = bool({"beta", "radius"} & set(chosen))
    return Search(
        beta, float(temperature), fixed_beta, "temperature" in chosen, _task(model).misfit
    )


def _task(model: BaseModel[Any]) -> _Task:
    return _CLASSIFICATION if model._likelihood.classifies else _REGRESSION


def _annulus(model: BaseModel[Any]) -> float:
    return math.sqrt(sum(math.prod(model._values[name].shape) for name in model._moments))


def _steps(rows: int, batch_size: int, weights: int) -> float:
    """About half of what it takes to train a net on so many rows. A tiny net gets more."""
    seen = max(2.5 * rows, 660 * math.sqrt(rows))
    return max(seen / batch_size, min(1500, max(100, 1e7 / weights)))


def _free(model: BaseModel[Any], weights: Arrays) -> Arrays:
    """With learned noise in the unconstrained space."""
    if not model._learns_noise:
        return weights
    transform = model._library.biject_to(model.sigma.support)
    return weights | {NOISE_SITE: transform.inv(weights[NOISE_SITE])}


def _units(model: BaseModel[Any], mode: Mode) -> dict[str, float]:
    """A bias or a scale may have hardly any spread, so it has at least that of a typical matrix."""
    arrays = model._library.on_host({name: mode.weights[name] for name in model._moments})
    sds = {name: float(values.std()) for name, values in arrays.items()}
    matrices = [sd for name, sd in sds.items() if arrays[name].ndim > 1 and sd > 0]
    sizes = [float(np.sqrt(np.mean(values**2))) for values in arrays.values() if values.any()]
    typical = float(np.median(matrices or sizes or [1.0]))
    return {n: sd if arrays[n].ndim > 1 and sd > 0 else max(sd, typical) for n, sd in sds.items()}


def _history(host: Host, state: Any, count: int) -> list[Cycle]:
    rows = host.to_numpy(state.adapt_state.history)[:count]
    # Rounded, so that a setting read back from float32 is the one that was tried.
    return [Cycle(*(float(f"{value:.6g}") for value in row)) for row in rows]


def _like(old: Any, value: Any) -> Any:
    """A single number of the type that the state has for it."""
    return np.dtype(old.dtype).type(value)
