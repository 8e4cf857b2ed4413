"""NumPy as a back end for many chains at once, whose gradients a host computes in one call.

A vector is a (chain, parameter) array and a single number a (chain, 1) array, so code that was
written for one chain serves them all. Branches and loops mean what they do under ``jax.vmap``, but
for ``when``: it changes all the chains if any has the flag. ``shared`` is the back end for a loop
that they all take together.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import array_api_compat.numpy
import numpy as np

from pp_bounded._sampler.backend import Backend, Energy, Plate, T
from pp_bounded._sampler.scale import Array, Namespace

NUMPY = Backend(array_api_compat.numpy)
"""For one chain, or for what all the chains share."""

TURN = 400
"""About the microseconds that Python takes for a turn, however many chains there are."""


@cache
def _ones(count: int) -> np.ndarray:
    return np.ones((count, 1))


class ByChain:
    """An array library's functions, with each reduction over one chain's values."""

    def __init__(self, xp: Namespace) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = getattr(self._xp, name)
        return vars(self)[name]

    def sum(self, x: Array) -> Array:
        return x.sum(axis=-1, keepdims=True)

    def max(self, x: Array) -> Array:
        return x.max(axis=-1, keepdims=True)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def astype(self, x: Any, dtype: Any) -> Array:
        return self.asarray(x, dtype)


class _NumPy(ByChain):
    def sum(self, x: np.ndarray) -> np.ndarray:
        # A product is several times as quick as a sum over a short axis.
        return x if x.shape[-1] == 1 else x @ _ones(x.shape[-1])


def _merged(flag: np.ndarray, rows: np.ndarray, few: Any, most: Any) -> Any:
    """``most``, with the chains from ``few`` that have the ``flag``, and so are these ``rows``."""
    if isinstance(few, tuple):
        parts = [a if a is b else _merged(flag, rows, a, b) for a, b in zip(few, most, strict=True)]
        return tuple.__new__(type(few), parts)
    if getattr(few, "ndim", 0) != 2 or few.shape[1] == 1 or few.shape != np.shape(most):
        return np.where(flag, few, most)
    merged = most.copy()
    merged[rows] = few[rows]
    return merged


class _Lockstep(Backend):
    shared = NUMPY

    def cond(self, flag: Any, yes: Callable[[], T], no: Callable[[], T]) -> T:
        count, size = np.count_nonzero(flag), np.size(flag)
        if count in (0, size):
            return yes() if count else no()
        if 2 * count > size:
            flag, yes, no = ~flag, no, yes
        return _merged(flag, flag.nonzero()[0], yes(), no())

    def select(self, flag: Any, yes: T, no: T) -> T:
        return self.cond(flag, lambda: yes, lambda: no)

    def when(self, flag: Any, change: Callable[[T], T], value: T) -> T:
        return change(value) if np.count_nonzero(flag) else value

    def while_loop(self, running: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
        while np.count_nonzero(flag := running(state)):
            state = self.select(flag, advance(state), state)
        return state

    def for_each(self, nest: T, like: Array) -> T:
        return nest


LOCKSTEP = _Lockstep(_NumPy(np))


@dataclass(frozen=True)
class Batched:
    """A ``Density`` for ``width`` chains at once.

    ``evaluate`` takes their positions, in the host's ``dtype``, and None or a seed for each one's
    mini-batch. Without mini-batches it takes any number, up to the ``widest``. Its results are in
    float64. A host that can compile a whole walk has ``compiled``. If it is ``accelerated``, that
    runs on a GPU. If it ``widens``, a call whose rounding is too coarse begins again in float64.
    """

    evaluate: Callable[[np.ndarray, np.ndarray | None], Energy]
    width: int
    widest: int
    shapes: Collection[tuple[int, ...]]
    dtype: np.dtype
    slices: Mapping[str, slice]
    temperature: float
    plate: Plate | None
    num_chunks: int
    num_sums: int
    structure: Any
    backend: Any = LOCKSTEP
    compiled: Callable[..., Any] | None = None
    accelerated: bool = False
    widens: bool = False

    @classmethod
    def of(cls, density: Any, shapes: Any, evaluate: Any, multiple: int, cost: float) -> "Batched":
        """For a ``multiple`` of so many chains, which each add ``cost`` microseconds to a turn."""
        shared = ("slices", "temperature", "plate", "num_chunks", "num_sums", "structure")
        dtype, width = np.dtype(f"f{density.layout.dtype.itemsize}"), first_width(cost, multiple)
        widest = width if density.plate else max(int(min(4 * TURN / cost, 512)), width)
        return cls(evaluate, width, widest, shapes, dtype, *(getattr(density, n) for n in shared))

    @property
    def room(self) -> int:
        """The numbers that a walk may note before it hands them over."""
        return 2**24 if self.accelerated else 2**20

    @property
    def size(self) -> int:
        return max(part.stop for part in self.slices.values())

    def remembering(self) -> "Batched":
        """For one walk. A chain that waits asks for its last point again, at no cost."""
        last: list[np.ndarray] = []

        def evaluate(positions: np.ndarray, seeds: np.ndarray | None) -> Energy:
            new = np.flatnonzero((positions != last[0]).any(axis=1)) if last else positions
            if 4 * len(new) > 3 * len(positions) or not len(new):
                last[:] = positions, *self.evaluate(positions, seeds)
            else:
                last[:] = positions, last[1].copy(), last[2].copy()
                last[1][new], last[2][new] = self.evaluate(positions[new], seeds)
            return Energy(*last[1:])

        return self if self.plate else replace(self, evaluate=evaluate)

    def batch(self, key: Any) -> Any:
        return key if self.plate else None

    def estimate(self, position: np.ndarray, rows: Any) -> Energy:
        count = max(self.width, len(np.atleast_2d(position)))
        positions = np.empty((count, position.shape[-1]), self.dtype)
        positions[:] = position
        return self.evaluate(positions, rows)

    def energy(self, position: np.ndarray) -> Energy:
        return self.estimate(position, None)

    def terms(self, position: np.ndarray) -> np.ndarray:
        return self.energy(position).terms

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The potential and gradient at any number of points. An unusable potential is infinite."""
        potential, gradient = np.empty(len(positions)), np.empty(positions.shape)
        for begin in range(0, len(positions), self.width):
            rows = np.minimum(np.arange(begin, begin + self.width), len(positions) - 1)
            terms, gradient[rows] = self.energy(positions[rows])
            potential[rows] = terms.sum(axis=1)
        usable = np.isfinite(potential + gradient.sum(axis=1))
        return np.where(usable, potential, np.inf), gradient


def first_width(cost: float, multiple: int) -> int:
    """Each chain needs its own warm-up, so they are added only while Python's share is the most."""
    return multiple * int(np.clip(TURN / cost, multiple, max(64, multiple)) // multiple)


class Noise:
    """See the sampler's ``Noise``. Every number is new, but for the batch of a step."""

    def __init__(self, generator: np.random.Generator, shape: tuple[int, int]) -> None:
        self._generator, self._shape = generator, shape
        self._seeds: np.ndarray | None = None

    @property
    def uniform(self) -> np.ndarray:
        return self._generator.random((self._shape[0], 1))

    @property
    def jitter(self) -> float:
        """Shared, so that trajectories which begin together end together."""
        return self._generator.random()

    def repeat(self, number: Any) -> "Noise":
        return Noise(self._generator, self._shape)

    def normal(self, step: Any) -> np.ndarray:
        return self._generator.standard_normal(self._shape)

    def at_wall(self, contact: Any) -> np.ndarray:
        return 1 - self.uniform

    def batch_key(self, step: Any) -> np.ndarray:
        if self._seeds is None:
            self._seeds = self._generator.integers(2**32, size=(self._shape[0], 2), dtype=np.uint32)
        return self._seeds
