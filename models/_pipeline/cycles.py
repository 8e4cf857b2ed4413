"""The default preset. A cycle is one flight, and then a training, both inside a wall.

Each array's prior is a Gaussian with the centre and the spread that its entries have at the mode.
Without the likelihood, Langevin dynamics under it has an exact solution for any length of time,

    θ ← centre + ρ (θ − centre) + √(1 − ρ²) spread ξ,

which in many dimensions ends √(2 − 2ρ) spreads from its start, as a root mean square. So a flight
of length L has ρ = 1 − L²/2. No cycle's end is a posterior's draw.

A cycle goes on from the last one's end. Short flights then add up to draws that differ, and short
trainings to a fit that none of them would reach alone.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._arguments import positive, whole
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._net.priors import Moments

from .calibration import Fit
from .chain import Chain, Job, Preset, Record, beta_of
from .modes import with_fitted_noise
from .selection import best
from .training import STRETCH, Descent, Training

# Shared among a run's modes. With the trial, they cost about four usual trainings.
_CYCLES, _LEAST_CYCLES = 7, 2
# The trial tries these multiples of the usual rate, each for this share of a cycle.
_TRIAL_FACTORS, _TRIAL_SHARE = (1, 0.4, 2.5), 1 / 8
# A shorter training needs a higher rate, by the root of the ratio, up to this factor.
_MOST_HASTE = 4
# A cycle lasts twice as long as the first trial whose misfit is under this.
_IN_SIGHT = 2
# If the first cycle fails to learn again what it forgot, later ones are longer by this factor.
_LENGTHENING = 1.5
# At a temperature of one and β = 1, the flights during a training last this long in all. They
# end at this share of it, so that the rest can settle.
_HEAT, _HOT_SHARE = 0.5, 0.8
# Without held-out data, a cycle fails if it fits a target this many nats worse than its mode.
_MOST_EXCESS_LOSS = 0.5
# Losses far under this are all alike: the training rows have been learned by heart.
_SLIGHT_LOSS = 0.002
_LEAST_NORMALIZED = 8


class _Task(NamedTuple):
    """Adam's peak ``rate`` in an array's spreads, inside a wall at β = 1 or more.

    A cycle on N rows sees ``rows`` × √N of them, about half as many as a usual training.
    """

    rate: float
    rows: float


_CLASSIFICATION, _REGRESSION = _Task(0.06, 660), _Task(0.12, 2000)


class _Reach(NamedTuple):
    """The length of a cycle's ``flight``, and the wall's distance from the mode."""

    flight: float
    beta: float


# A long flight suits a net that overfits, and a short one a net that was hard to train. The last
# is for a net that knows more than the rows at hand can teach it again.
_REACHES = _Reach(1.1, 2.0), _Reach(0.3, 2.0), _Reach(0.1, 0.1)
# With held-out rows, the first cycles try so many of them, each from the mode.
_TRIED_REACHES = 2


@dataclass(frozen=True, kw_only=True)
class Cycles(Preset):
    cycles: int | None = None
    cycle_epochs: float | None = None
    beta: float | None = None
    radius: float | None = None
    temperature: float = 0.0
    loss: Callable[[Any, Any], Any] | None = None
    optimizer: Any = None

    name, watched_rows, calibrates = "cycles", 1024, True

    def __post_init__(self) -> None:
        if self.cycle_epochs is not None:
            positive("cycle_epochs", self.cycle_epochs)
        if self.temperature:
            positive("temperature", self.temperature, "0 is allowed too.")
        if not (self.loss is None or callable(self.loss)):
            raise TypeError(f"loss must be a function of the output and y, not {self.loss!r}.")

    @property
    def training(self) -> Training:  # type: ignore[override]
        return Training(optimizer=self.optimizer, loss=self.loss, dropout=True)

    def count(self, modes: int) -> int:
        default = max(_LEAST_CYCLES, math.ceil(_CYCLES / modes))
        return 1 + whole("cycles", default if self.cycles is None else self.cycles)

    def is_cautious(self, job: Job) -> bool:
        """Only held-out rows can show whether cycles learn again what the user's weights knew."""
        return job.validation is None and not job.fresh and self.beta is self.radius is None

    def draws(self, chain: Chain) -> Iterator[Record]:
        cycling = _Cycling(self, chain)
        if not chain.done:
            first = chain.record(chain.mode)
            if not math.isfinite(loss := cycling.loss_of(first)):
                raise FloatingPointError(f"Its training loss is {loss}. Train it again.")
            yield first | {"cycles": _Cycle(0.0, 0.0, 0.0, 0.0, 0, True, 1.0)._asdict()}
        if len(chain.done) < chain.job.count:
            rate, steps = cycling.pace()
        while len(chain.done) < chain.job.count:
            yield cycling.cycle(rate, steps)


class _Cycle(NamedTuple):
    """What is recorded of one. Its ``misfit`` is its loss on the training data over the mode's."""

    flight: float
    beta: float
    temperature: float
    rate: float
    steps: int
    accepted: bool
    misfit: float


class _Cycling:
    """One chain's cycles. All that they have learned is in the records of its draws."""

    def __init__(self, settings: Cycles, chain: Chain) -> None:
        self.settings, self.chain, job = settings, chain, chain.job
        self.model = model = job.model
        self.size = model._batch_size(job.data)
        self.task = _CLASSIFICATION if model._likelihood.classifies else _REGRESSION
        self.spreads = model._spreads(chain.mode.weights)
        self.cautious = cautious = settings.is_cautious(job)
        self.reaches: tuple[_Reach, ...] = _REACHES[-1:] if cautious else _REACHES
        if beta := beta_of(model, settings.beta, settings.radius):
            flights = (min(reach.flight, beta) for reach in _REACHES[:_TRIED_REACHES])
            self.reaches = tuple(_Reach(flight, beta) for flight in dict.fromkeys(flights))
        # BatchNorm's statistics are a part of what the weights knew.
        self.training = replace(
            settings.training, batch_size=self.size, prior=model.prior is not None,
            normalize=not cautious and self.size >= _LEAST_NORMALIZED, bar=chain.bar, cuts=False,
        )  # fmt: skip
        data = job.data if settings.loss is None else job.own_data
        moving = model._in_training(data, dropout=True, normalize=False)
        upper, rows = self.training.above_frozen_layers(moving, chain.mode.frozen, data, self.size)
        self.trained: tuple[BaseModel[Any], Data] = (model if upper is moving else upper), rows

    def pace(self) -> tuple[float, int]:
        """The rate and the length of every cycle, by a short trial."""
        for record in self.chain.done:
            if record["cycles"].get("steps"):
                return float(record["cycles"]["rate"]), int(record["cycles"]["steps"])
        usual, epochs = self._usual_steps(), self.settings.cycle_epochs
        steps = math.ceil(
            usual if epochs is None else epochs * self.chain.job.data.size / self.size
        )
        # Little is to be learned again after a fine-tuning or inside a narrow wall, and further
        # steps would only overfit. So the length is doubled until the mode's fit is in sight.
        fine_tuned = self.model.pretrained or self.model._has_frozen_layers
        searches = epochs is None and (fine_tuned or self.cautious)
        trial = min(steps, max(STRETCH, round(steps * _TRIAL_SHARE / (4 if searches else 1))))

        def rate(factor: float, steps: int) -> float:
            haste = 1 if self.cautious else np.clip(math.sqrt(usual / steps), 1, _MOST_HASTE)
            return float(factor * haste * self.task.rate)

        @cache
        def tried(factor: float, steps: int) -> np.ndarray:
            end = self._end(self.chain.mode.weights, self.reaches[0], rate(factor, steps), steps, 1)
            return -self.chain.watched.plain(end) if end else np.array([math.inf])

        factor = min(_TRIAL_FACTORS) if self.cautious else 1.0
        if self.settings.optimizer is None and not self.cautious:
            factor = _TRIAL_FACTORS[best([tried(one, trial) for one in _TRIAL_FACTORS], margin=2)]
        while searches and 2 * trial < steps:
            if (
                self._misfit(float(tried(factor, trial).mean()) / self._targets_in_a_row)
                < _IN_SIGHT
            ):
                steps = 2 * trial
            trial *= 2
        return rate(factor, steps), steps

    def _usual_steps(self) -> float:
        """Never under 2.5 epochs or 100 steps. A tiny net gets more."""
        rows = self.chain.job.data.size
        seen = max(2.5 * rows, self.task.rows * math.sqrt(rows))
        return max(seen / self.size, min(1500, max(100, 7.5e6 / self.model._num_weights)))

    def cycle(self, rate: float, steps: int) -> Record:
        """One that is rejected gives the mode again, as a rejected proposal would."""
        chain, earlier = self.chain, self.chain.done[1:]
        reach, state = self._next_reach(earlier), chain.done[-1].get("state")
        tries = chain.job.validation is not None and len(earlier) < _TRIED_REACHES
        # A flight that reaches the wall by itself has no use for a start that is there already.
        walks = reach.flight < reach.beta
        failed = earlier and not earlier[0]["cycles"]["accepted"]
        if failed and walks and self.settings.cycle_epochs is None:
            steps = round(_LENGTHENING * steps)
        left = (chain.job.count - len(chain.done)) * (2 if self.cautious else 1)
        chain.bar.total = chain.bar.n + steps * left
        start = state if state and walks and not tries else chain.mode.weights
        end = self._end(start, reach, rate, steps, stream=2)
        if end and self.cautious:
            end = self._without_drift(end, reach, rate, steps)
        if end and (self.settings.loss is not None or self.model.likelihood == "gaussian"):
            # The owner's loss has no noise, and dropout would inflate ours.
            end = with_fitted_noise(self.model, end, chain.job.data)
        record = chain.record(end) if end else None
        loss = self.loss_of(record) if record else math.inf
        if record is None or not math.isfinite(loss):
            accepted = False
        elif "held_out" in record:
            accepted = best([self._held_out([record]), self._held_out([])], margin=2) == 0
        else:
            accepted = loss <= self.loss_of(chain.done[0]) + _MOST_EXCESS_LOSS
        cycle = _Cycle(*reach, self.settings.temperature, rate, steps, accepted, self._misfit(loss))
        kept = record if record and accepted else chain.record(chain.mode)
        kept["cycles"] = cycle._asdict()
        lost = tries and earlier and self._next_reach([*earlier, kept]) != reach
        if end and accepted and walks and not lost:
            # If the record holds these very weights, they need no memory of their own.
            as_kept = "posterior" in kept and not chain.job.fine_tuning.epochs
            state = kept["posterior"] if as_kept else self.model._library.on_host(end.weights)
        return kept | ({"state": state} if state else {})

    def _next_reach(self, cycles: list[Record]) -> _Reach:
        """The widest that has not failed. On held-out rows, a narrower one may also win."""
        kept = [bool(cycle["cycles"]["accepted"]) for cycle in cycles]
        tried = self.reaches[:_TRIED_REACHES]
        if self.chain.job.validation is None:
            return self.reaches[min(kept.count(False), len(self.reaches) - 1)]
        if len(cycles) < len(tried):
            return tried[len(cycles)]
        if not (good := np.flatnonzero(kept[: len(tried)])).size:
            return self.reaches[-1]
        return tried[good[best([self._held_out([cycles[n]]) for n in good], margin=1)]]

    def _without_drift(self, end: Mode, reach: _Reach, rate: float, steps: int) -> Mode | None:
        """Less the change that the same training makes without a flight.

        That change fits the rows at hand, at the cost of what else the mode knew. What is left is
        the part of the flight that those rows could not undo.
        """
        own = self.chain.mode.weights
        if (idle := self._end(own, reach._replace(flight=0.0), rate, steps, stream=2)) is None:
            return None
        moved = own | {n: own[n] + end.weights[n] - idle.weights[n] for n in self.spreads}
        return end._replace(weights=self._inside(moved, reach.beta) or moved)

    def _inside(self, weights: Arrays, beta: float) -> Arrays | None:
        """Projected back onto the wall; None if they have not passed it."""
        model, own = self.model, self.chain.mode.weights
        distance = math.sqrt(model._jit(_squares)(weights, own, self.spreads) / model._num_weights)
        if distance > beta:
            return model._jit(_towards)(weights, own, self.spreads, beta / distance)
        return None

    def _end(
        self, start: Arrays, reach: _Reach, rate: float, steps: int, stream: int
    ) -> Mode | None:
        """None if the training diverges."""
        job, generator = self.chain.job, self.chain.generator(stream)
        room, visits = min(reach.beta, 1), math.ceil(steps / STRETCH)

        def visit(descent: Descent, done: float) -> None:
            fading = max(1 - done / _HOT_SHARE, 0) * 2 / (_HOT_SHARE * visits)
            time = _HEAT * self.settings.temperature * room**2 * fading
            kept = math.exp(-time) if done else 1 - reach.flight**2 / 2
            # Drawn in any case, so that a training without a flight gets the same batches.
            seed = int(generator.integers(2**31))
            if kept < 1:
                descent.trained = self.model._jit(_flown)(descent.trained, self.spreads, kept, seed)
            if math.isfinite(reach.beta) and (inside := self._inside(descent.trained, reach.beta)):
                descent.trained = inside

        if self.settings.optimizer is None:
            units = {name: spread.sd for name, spread in self.spreads.items()}
            rates = {name: rate * room * units.get(name, 1.0) for name in start}
        else:
            rates = dict.fromkeys(start, room)
        training = replace(self.training, epochs=steps * self.size / job.data.size, rates=rates)
        try:
            first = Mode(start, self.chain.mode.frozen)
            return training.run(*self.trained, generator, first, visit, visits)
        except FloatingPointError:
            return None

    def _held_out(self, records: list[Record]) -> np.ndarray:
        """Each row's loss under the calibrated mixture of the mode and these draws."""
        scores = [one["held_out"]["tempered"] for one in (self.chain.done[0], *records)]
        return Fit.of(scores).losses

    def loss_of(self, record: Record) -> float:
        """Of a training target, on average."""
        return -float(record["training_fit"][OBSERVED_SITE].mean()) / self._targets_in_a_row

    def _misfit(self, loss: float) -> float:
        own, loss = self.loss_of(self.chain.done[0]), loss if math.isfinite(loss) else math.inf
        if self.model._likelihood.classifies:
            return (loss + _SLIGHT_LOSS) / (own + _SLIGHT_LOSS)
        # For Gaussian noise this is the ratio of the squared errors.
        return math.exp(np.clip(2 * (loss - own), -20, 20))

    @property
    def _targets_in_a_row(self) -> float:
        model, data = self.model, self.chain.watched.data
        y = model._library.numpy(data.y)
        soft = model.likelihood == "categorical" and y.dtype.kind == "f"
        counted = 1 if data.weights is None else (model._library.numpy(data.weights) > 0).mean()
        return float(counted * math.prod(y.shape[1 : -1 if soft else None]))


def _flown(
    model: BaseModel[Any], weights: Arrays, spreads: dict[str, Moments], kept: Any, seed: Any
) -> Arrays:
    """After a flight in which the share ``kept`` of each deviation remains. Noise stays."""
    moved = {name: weights[name] for name in spreads}
    noise = model._library.normal(seed, moved)
    return weights | {
        name: center + kept * (moved[name] - center) + (1 - kept**2) ** 0.5 * sd * noise[name]
        for name, (center, sd) in spreads.items()
    }


def _squares(model: BaseModel[Any], weights: Arrays, mode: Arrays, spreads: Arrays) -> Any:
    """The squared distance from the mode, in spreads."""
    return sum(((weights[n] - mode[n]) ** 2).sum() / sd**2 for n, (_, sd) in spreads.items())


def _towards(
    model: BaseModel[Any], weights: Arrays, mode: Arrays, spreads: Arrays, share: Any
) -> Arrays:
    """With this share of their offset from the mode."""
    return weights | {name: mode[name] + share * (weights[name] - mode[name]) for name in spreads}
