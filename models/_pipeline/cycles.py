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
from functools import cache, cached_property, partial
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
# A cautious cycle has this multiple of the usual rate, and this share of the usual length. A higher
# rate would shake the draws apart even where there are rows.
_CAUTIOUS_FACTOR, _CAUTIOUS_SHARE = 0.08, 1 / 4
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
    """The length of a cycle's ``flight``, and the wall's distance from the mode.

    A training with ``decay`` has the trial's highest rate, and by itself would shrink each weight
    towards its centre by the factor exp(−decay).
    """

    flight: float
    beta: float
    decay: float = 0.0


# A long flight suits a net that overfits, and a short one a net that was hard to train. Weights
# that grow slow their own training, which decay prevents. Under BatchNorm that is all they do.
_LONG, _SHORT, _DECAYING = _Reach(1.1, 2.0), _Reach(0.3, 2.0), _Reach(1.1, 2.0, 1.5)
# Inside β = 1 the rate falls with the wall. The first is for a rate that has proved too high, and
# the second for a net that knows more than the rows at hand can teach it again.
_GENTLE, _CAUTIOUS = _Reach(0.3, 0.5), _Reach(0.1, 0.1)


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
            yield first | {"cycles": _Cycle()._asdict()}
        if len(chain.done) < chain.job.count:
            rate, steps = cycling.pace()
        while len(chain.done) < chain.job.count:
            yield cycling.cycle(rate, steps)


class _Cycle(NamedTuple):
    """What is recorded of one. Its ``misfit`` is its loss on the training data over the mode's."""

    flight: float = 0.0
    beta: float = 0.0
    decay: float = 0.0
    temperature: float = 0.0
    rate: float = 0.0
    steps: int = 0
    accepted: bool = True
    misfit: float = 1.0


class _Cycling:
    """One chain's cycles. All that they have learned is in the records of its draws."""

    def __init__(self, settings: Cycles, chain: Chain) -> None:
        self.settings, self.chain, job = settings, chain, chain.job
        self.model = model = job.model
        self.size = model._batch_size(job.data)
        self.task = _CLASSIFICATION if model._likelihood.classifies else _REGRESSION
        self.spreads = model._spreads(chain.mode.weights)
        self.cautious = cautious = settings.is_cautious(job)
        # BatchNorm's statistics are a part of what the weights knew.
        self.training = replace(
            settings.training, batch_size=self.size, prior=model.prior is not None,
            normalize=not cautious and self.size >= _LEAST_NORMALIZED, bar=chain.bar, cuts=False,
        )  # fmt: skip
        beta = beta_of(model, settings.beta, settings.radius) or _LONG.beta
        wide = [*dict.fromkeys(_Reach(min(one.flight, beta), beta) for one in (_LONG, _SHORT))]
        narrow = [_GENTLE, _CAUTIOUS] if settings.beta is settings.radius is None else []
        self.reaches = [_CAUTIOUS] if cautious else wide + narrow
        # With held-out rows the first cycles try these, each from the mode.
        self.tried, self.won = [] if job.validation is None else wide, 0
        if self.tried and settings.optimizer is None and beta > _DECAYING.flight:
            decaying = _DECAYING._replace(beta=beta)
            normalized = model._network.has_norms and not model._has_frozen_layers
            self.tried = [decaying, wide[1]] if normalized else [*wide, decaying]
        for number, draw in enumerate(chain.done[1 : 1 + len(self.tried)], 1):
            self._judge_trial(number, draw)
        self.drift: Arrays | None = None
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
        # Little is to be learned again after a fine-tuning, and further steps would only overfit.
        # So the length is doubled from a short one until the mode's fit is in sight.
        searches = epochs is None and bool(self.model.pretrained or self.model._has_frozen_layers)
        trial = min(steps, max(STRETCH, round(steps * _TRIAL_SHARE / (4 if searches else 1))))

        def rate(factor: float, steps: int) -> float:
            return factor * min(max(math.sqrt(usual / steps), 1), _MOST_HASTE) * self.task.rate

        if self.cautious:
            if epochs is None:
                steps = trial if searches else math.ceil(_CAUTIOUS_SHARE * steps)
            return rate(_CAUTIOUS_FACTOR, steps), steps

        @cache
        def tried(factor: float, steps: int) -> np.ndarray:
            own, generator = self.chain.mode.weights, self.chain.generator(1)
            end = self._end(own, self.reaches[0], rate(factor, steps), steps, generator)
            return -self.chain.watched.plain(end) if end else np.array([math.inf])

        factor = 1.0
        if self.settings.optimizer is None:
            # So short a trial flatters a low rate. Held-out rows would catch one that does harm.
            margin = 2 if self.chain.job.validation is None else 3
            factor = _TRIAL_FACTORS[best([tried(one, trial) for one in _TRIAL_FACTORS], margin)]
        while searches and 2 * trial < steps:
            loss = float(tried(factor, trial).mean()) / self._targets_in_a_row
            if self._misfit(loss) < _IN_SIGHT:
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
        chain, model, number = self.chain, self.model, len(self.chain.done)
        (reach, tries), state = self._next_reach(), chain.done[-1].get("state")
        # A flight that reaches the wall by itself has no use for a start that is there already.
        walks = reach.flight < reach.beta
        failed = number > 1 and not chain.done[1]["cycles"]["accepted"]
        if failed and walks and self.settings.cycle_epochs is None:
            steps = round(_LENGTHENING * steps)
        if reach.decay:
            rate = max(rate, max(_TRIAL_FACTORS) * self.task.rate)
        left = chain.job.count - number + (self.cautious and self.drift is None)
        chain.bar.total = chain.bar.n + steps * left
        if self.cautious:
            end = self._cautious_end(rate, steps)
        else:
            start = state if state and walks and not tries else chain.mode.weights
            end = self._end(start, reach, rate, steps, chain.generator(2))
        if end and (self.settings.loss is not None or model.likelihood == "gaussian"):
            # The owner's loss has no noise, and dropout would inflate ours.
            end = with_fitted_noise(model, end, chain.job.data)
        record = chain.record(end) if end else None
        loss = self.loss_of(record) if record else math.inf
        if record is None or not math.isfinite(loss):
            accepted = False
        elif "held_out" in record:
            accepted = best([_losses(chain.done[0], record), self._own_losses], margin=2) == 0
        else:
            accepted = loss <= self.loss_of(chain.done[0]) + _MOST_EXCESS_LOSS
        cycle = _Cycle(*reach, self.settings.temperature, rate, steps, accepted, self._misfit(loss))
        kept = record if record and accepted else chain.record(chain.mode)
        kept["cycles"] = cycle._asdict()
        if tries:
            self._judge_trial(number, kept)
        if end and accepted and walks and (self.won == number or not tries):
            state = model._library.on_host(end.weights)
            if "posterior" in kept and not chain.job.fine_tuning.epochs:
                # The record holds these very weights, so they need no memory of their own.
                state |= {name: kept["posterior"][name] for name in self.spreads}
        return kept | ({"state": state} if state else {})

    def _next_reach(self) -> tuple[_Reach, bool]:
        """The one that won on held-out rows, or else the widest that has not failed.

        The second result says that it is only being tried.
        """
        done = self.chain.done
        if self._is_trial(len(done)):
            return self.tried[len(done) - 1], True
        if self.won:
            return self.tried[self.won - 1], False
        failures = sum(not record["cycles"]["accepted"] for record in done)
        return self.reaches[min(failures, len(self.reaches) - 1)], False

    def _is_trial(self, number: int) -> bool:
        """Of the draw with this number. A third reach is tried only where the first is ahead."""
        return number <= len(self.tried) and (number < 3 or self.won == 1)

    def _judge_trial(self, number: int, draw: Record) -> None:
        """``won`` becomes its number, if it is the best so far."""
        if not (self._is_trial(number) and draw["cycles"]["accepted"]):
            return
        mode, leader = self.chain.done[0], self.chain.done[self.won]
        if self.tried[number - 1].flight < self.tried[0].flight:
            # A short flight must win clearly: one draw cannot show all that variety is worth.
            losses, margin = [_losses(mode, leader), _losses(mode, draw)], 1
        else:
            losses, margin = [_losses(leader), _losses(draw)], 0
        if not self.won or best(losses, margin):
            self.won = number

    @cached_property
    def _own_losses(self) -> np.ndarray:
        return _losses(self.chain.done[0])

    def _cautious_end(self, rate: float, steps: int) -> Mode | None:
        """A cycle's end, less the change that the same training makes without a flight.

        That change fits the rows at hand, at the cost of what else the mode knew. What is left is
        the part of the flight that those rows could not undo. A chain's flights sum to zero, so
        that to first order its draws together predict just what the mode does.
        """
        chain, own = self.chain, self.chain.mode.weights
        alike = partial(chain.job.generator, *chain.numbers, 0)
        if self.drift is None:
            if not (end := self._end(own, _CAUTIOUS._replace(flight=0.0), rate, steps, alike(2))):
                return None
            self.drift = {name: end.weights[name] - own[name] for name in self.spreads}
            del end
        seeds = alike(3).integers(2**31, size=max(chain.job.count - 1, 2))
        pair = np.roll(seeds, len(chain.done))[:2].tolist()
        if not (end := self._end(own, _CAUTIOUS, rate, steps, alike(2), pair)):
            return None
        moved = own | {name: end.weights.pop(name) - drift for name, drift in self.drift.items()}
        return end._replace(weights=self._inside(moved, _CAUTIOUS.beta) or moved)

    def _inside(self, weights: Arrays, beta: float) -> Arrays | None:
        """Projected back onto the wall; None if they have not passed it."""
        model, own = self.model, {name: self.chain.mode.weights[name] for name in self.spreads}
        distance = math.sqrt(model._jit(_squares)(weights, own, self.spreads) / model._num_weights)
        return model._jit(_towards)(weights, own, beta / distance) if distance > beta else None

    def _end(
        self,
        start: Arrays,
        reach: _Reach,
        rate: float,
        steps: int,
        generator: np.random.Generator,
        flight_seeds: list[int] | None = None,
    ) -> Mode | None:
        """None if the training diverges."""
        model, room, visits = self.model, min(reach.beta, 1), math.ceil(steps / STRETCH)
        # In a cautious cycle a wall would hold back the drift after a flight, and no other.
        walled = math.isfinite(reach.beta) and not self.cautious

        def visit(descent: Descent, done: float) -> None:
            fading = max(1 - done / _HOT_SHARE, 0) * 2 / (_HOT_SHARE * visits)
            time = _HEAT * self.settings.temperature * room**2 * fading
            kept = math.exp(-time) if done else 1 - reach.flight**2 / 2
            # Drawn in any case, so that a training without a flight gets the same batches.
            seeds = [int(generator.integers(2**31))]
            if kept < 1:
                seeds = seeds if done else flight_seeds or seeds
                descent.trained = model._jit(_flown)(descent.trained, self.spreads, kept, seeds)
            if reach.decay and 0 < done < 1:
                # It fades as the rate does.
                share = math.exp(-reach.decay * (1 + math.cos(math.pi * done)) / visits)
                centers = {name: spread.mean for name, spread in self.spreads.items()}
                descent.trained = model._jit(_towards)(descent.trained, centers, share)
            if walled and (inside := self._inside(descent.trained, reach.beta)):
                descent.trained = inside

        if self.settings.optimizer is None:
            units = {name: spread.sd for name, spread in self.spreads.items()}
            rates = {name: rate * room * units.get(name, 1.0) for name in start}
        else:
            rates = dict.fromkeys(start, room)
        epochs = steps * self.size / self.chain.job.data.size
        training = replace(self.training, epochs=epochs, rates=rates)
        try:
            first = Mode(start, self.chain.mode.frozen)
            return training.run(*self.trained, generator, first, visit, visits)
        except FloatingPointError:
            return None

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


def _losses(*draws: Record) -> np.ndarray:
    """Each held-out row's, under the calibrated mixture of these draws."""
    return Fit.of([draw["held_out"]["tempered"] for draw in draws]).losses


def _flown(
    model: BaseModel[Any], weights: Arrays, spreads: dict[str, Moments], kept: Any, seeds: list[Any]
) -> Arrays:
    """After a flight in which the share ``kept`` of each deviation remains. Noise stays.

    With two ``seeds``, it goes along the difference of their directions.
    """
    moved = {name: weights[name] for name in spreads}
    noise = model._library.normal(seeds[0], moved)
    for seed in seeds[1:]:
        noise = {n: (noise[n] - z) / 2**0.5 for n, z in model._library.normal(seed, moved).items()}
    return weights | {
        name: center + kept * (moved[name] - center) + (1 - kept**2) ** 0.5 * sd * noise[name]
        for name, (center, sd) in spreads.items()
    }


def _squares(model: BaseModel[Any], weights: Arrays, mode: Arrays, spreads: Arrays) -> Any:
    """The squared distance from the mode, in spreads."""
    return sum(((weights[n] - mode[n]) ** 2).sum() / sd**2 for n, (_, sd) in spreads.items())


def _towards(model: BaseModel[Any], weights: Arrays, anchors: Arrays, share: Any) -> Arrays:
    """With this share of their offset from the anchors."""
    return weights | {name: at + share * (weights[name] - at) for name, at in anchors.items()}
