"""The two presets that run a Markov chain, each on one of the core's kernels."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from pp_bounded._arguments import positive, whole
from pp_bounded._io.inference_data import Labels, groups_of
from pp_bounded._sampler import langevin
from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from .chain import Chain, Preset, Record, beta_of
from .training import (
    SGD,
    Objective,
    Training,
    as_mode,
    shuffled_batches,
    unconstrained,
)

# On MNIST's validation digits, a wider wall gave the steady chain a worse NLL.
_STEADY_BETA = 0.25
_ALGORITHM_1 = {
    "beta": 2.0,
    "curvature": "diagonal",
    "boundary": "project",
    "correction": "batch",
    "num_steps": 1,
    "step_size": 1e-6,
    "adapt_step_size": False,
    "inverse_mass_matrix": 1.0,
    "adapt_mass_matrix": False,
}


@dataclass(frozen=True, kw_only=True)
class _Markov(Preset):
    num_warmup: int
    num_samples: int
    thinning: int

    def count(self, modes: int) -> int:
        whole("num_warmup", self.num_warmup, 0)
        thinning = whole("thinning", self.thinning)
        return whole("num_samples", self.num_samples, thinning) // thinning


@dataclass(frozen=True, kw_only=True)
class Steady(_Markov):
    """Langevin dynamics on batches. A transition is ``num_steps`` gradients."""

    num_warmup: int = 30
    num_samples: int = 150
    thinning: int = 15
    num_steps: int = 20
    beta: float | None = None
    radius: float | None = None
    temperature: float = 1.0
    step_size: float | None = None

    name, watched_rows = "steady", 128

    def __post_init__(self) -> None:
        whole("num_steps", self.num_steps)
        positive("temperature", self.temperature)
        if self.step_size is not None:
            positive("step_size", self.step_size)

    def draws(self, chain: Chain) -> Iterator[Record]:
        job, mode = chain.job, chain.mode
        size = job.model._batch_size(job.data)
        data = job.data if job.data.reread else job.data.settled()
        model, data = Training().above_frozen_layers(job.model, mode.frozen, data, size)
        beta, noise = beta_of(model, self.beta, self.radius) or _STEADY_BETA, data.size / size - 1
        # The kernel's wall is a ball in its units. Without one, the prior's sds suit it best.
        moments = model._spreads(mode.weights) if math.isfinite(beta) else model._moments
        units = {name: moments[name].sd if name in moments else 1.0 for name in mode.weights}
        frame = unconstrained(model, mode.weights), units, mode.frozen
        tuning = langevin.Tuning(
            self.step_size or langevin.default_step_size(noise), self.temperature, noise,
            beta * math.sqrt(model._num_weights) if math.isfinite(beta) else None,
        )  # fmt: skip
        like, library = model._like, model._library
        chain.groups["region"] = Labels().dataset({"beta": [beta]}, ["chain"])
        chain.bar.total = self.num_warmup + self.num_samples
        chain.bar.update(len(chain.done) and self.num_warmup + len(chain.done) * self.thinning)

        def rows(batches: Iterator[np.ndarray]) -> Any:
            return library.array(np.stack(list(itertools.islice(batches, self.num_steps))))

        state = None
        if chain.done and "state" in chain.done[-1]:
            saved = chain.done[-1]["state"]
            state = langevin.State(**{name: model._cast(saved[name], like) for name in saved})
        while len(chain.done) < job.count:
            generator, count = chain.generator(1), self.thinning
            batches = shuffled_batches(generator, data.size, size)
            if state is None:
                state = model._jit(_at_rest)(frame, data, rows(batches))
                count += self.num_warmup + self.num_samples % self.thinning
            for _ in range(count):
                seed = int(generator.integers(2**31))
                state = model._jit(_transition)(frame, data, rows(batches), tuning, state, seed)
                chain.bar.update()
            if not np.isfinite(library.numpy(state.offset)).all():
                raise FloatingPointError("Its chain blew up. Lower step_size, or train it again.")
            draw = as_mode(model, mode.frozen | _position(frame, state.offset))
            yield chain.record(draw) | {"state": library.on_host(state._asdict())}


_Frame = tuple[Arrays, dict[str, Any], Arrays]
"""A chain's centre, each array's unit, and the frozen arrays."""


def _position(frame: _Frame, offset: Any) -> Arrays:
    (center, units, _), position, stop = frame, {}, 0
    for name, value in sorted(center.items()):
        part = offset[stop : (stop := stop + math.prod(value.shape))]
        position[name] = value + units[name] * part.reshape(value.shape)
    return position


def _potential(model: BaseModel[Any], frame: _Frame, data: Data, rows: Any, offset: Any) -> Any:
    """A batch's estimate of the negative log posterior, and of its gradient."""
    batch = data.take(rows)
    return model._library.value_and_gradient(
        lambda at: data.size * Objective()(model, _position(frame, at), frame[2], batch, data.size),
        offset,
    )


def _at_rest(model: BaseModel[Any], frame: _Frame, data: Data, batches: Any) -> langevin.State:
    xp = model._library.xp
    zeros = xp.concat([xp.zeros_like(value).reshape(-1) for value in frame[0].values()])

    def add(step: Any, total: Any) -> Any:
        return total + _potential(model, frame, data, batches[step], zeros)[1] ** 2 / len(batches)

    return langevin.at_rest(xp, model._library.backend(zeros).repeat(len(batches), add, zeros))


def _transition(
    model: BaseModel[Any],
    frame: _Frame,
    data: Data,
    batches: Any,
    tuning: Any,
    state: Any,
    seed: Any,
) -> langevin.State:
    def potential(offset: Any, step: Any) -> Any:
        return _potential(model, frame, data, batches[step], offset)

    library = model._library
    backend, noise = library.backend(state.offset), library.normal(seed, {"": state.offset})[""]
    return langevin.advance(backend, potential, tuning, state, noise, len(batches))[0]


@dataclass(frozen=True, kw_only=True)
class Paper(_Markov):
    """The lbMALA paper's Algorithm 1, as settings of ``BoundedMALA`` under the host's ``MCMC``."""

    num_warmup: int = 1000
    num_samples: int = 400
    thinning: int = 80
    kernel: dict[str, Any] = field(default_factory=dict)

    name, watched_rows = "paper", 0
    training = Training(10, optimizer=SGD(1e-3, momentum=0.9))
    fine_tuning = Training(10, optimizer=SGD(1e-4, momentum=0.9))

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        """Any setting but the chain's length is the kernel's, which checks it."""
        given = {name: value for name, value in settings.items() if value is not None}
        lengths = {one.name: given.pop(one.name) for one in fields(_Markov) if one.name in given}
        others = ("center", "init_strategy", "cycles", "cycle_epochs", "loss", "optimizer")
        if refused := [name for name in given if name in others]:
            raise TypeError(
                f"The preset 'paper' has no {', '.join(refused)}. It takes num_warmup, "
                "num_samples, thinning and BoundedMALA's settings, and is centred on the modes."
            )
        kernel = dict(_ALGORITHM_1)
        if "radius" in given:
            del kernel["beta"]
        if given.get("radius") == math.inf:
            del kernel["boundary"]
        return cls(**lengths, kernel=kernel | given)

    def draws(self, chain: Chain) -> Iterator[Record]:
        """The host cannot be resumed, so a stopped run repeats the chain, but no fine-tuning."""
        job, mode = chain.job, chain.mode
        lengths = {one.name: getattr(self, one.name) for one in fields(_Markov)}
        seed = int(job.generator(*chain.numbers).integers(2**31))
        run = job.model._mcmc(job.data, mode, seed, self.kernel, lengths, not chain.bar.disable)
        groups = groups_of(run)
        posterior = groups.pop("posterior")
        chain.groups |= {n: g for n, g in groups.items() if "chain" in g.dims}
        chain.bar.total = job.count
        for number in range(len(chain.done), job.count):
            weights = {name: posterior[name].values[0, number] for name in mode.weights}
            yield chain.record(Mode(job.model._like_own(weights), mode.frozen))
            chain.bar.update()
