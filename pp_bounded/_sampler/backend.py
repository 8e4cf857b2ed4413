"""What the sampler asks of a back end: loops, a density with its derivatives, and noise.

Everything else is written once, on these protocols. JAX's side is in ``_jax``, torch's in ``pyro``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from .scale import Array, Namespace

T = TypeVar("T")


@dataclass(frozen=True)
class Backend:
    """An array namespace with Python's own control flow. A compiling back end overrides that."""

    xp: Namespace

    def draw_cost(self, size: int, sums: int) -> float:
        """About what a host spends on one draw, in steps of a model with so many partial sums."""
        return 2

    def while_loop(self, running: Callable[[T], Array], advance: Callable[[T], T], state: T) -> T:
        while running(state):
            state = advance(state)
        return state

    def repeat(self, count: int, advance: Callable[[Any, T], T], state: T) -> T:
        for number in range(count):
            state = advance(number, state)
        return state

    def map(self, function: Callable[[Array], Array], rows: Array) -> Array:
        return self.xp.stack([function(row) for row in rows])

    def cond(self, flag: Array, yes: Callable[[], T], no: Callable[[], T]) -> T:
        return yes() if flag else no()

    def when(self, flag: Array, change: Callable[[T], T], value: T) -> T:
        """``value``, changed if ``flag`` is set. Its arrays are not copied otherwise."""
        return change(value) if flag else value

    def select(self, flag: Array, yes: T, no: T) -> T:
        """One of two alike nests of arrays."""
        return yes if flag else no

    def put(self, array: Array, row: Any, value: Array) -> Array:
        """``array`` with a row replaced. The old array may not be used again."""
        array[row] = value
        return array

    def asarray(self, values: Any, like: Array) -> Array:
        """Values from the host, with the type and on the device of ``like``."""
        return self.xp.asarray(values, dtype=like.dtype, device=like.device)


class Energy(NamedTuple):
    """The potential as partial sums, and its gradient.

    Two potentials are compared partial sum by partial sum. In float32 the difference of two
    totals near 10⁶ would be mostly rounding.
    """

    terms: Array
    gradient: Array


TERMS_PER_SUM = 64


def num_sums(num_terms: int) -> int:
    """How many partial sums a potential of this many pointwise terms is kept in."""
    return 1 if num_terms < 4096 else min(num_terms // TERMS_PER_SUM, 2**14)


def fold(xp: Namespace, values: Array, count: int) -> Array:
    """``count`` partial sums of ``values``."""
    values = xp.reshape(values, (-1,))
    whole = values.shape[0] // count * count
    return xp.sum(xp.reshape(values[:whole], (count, -1)), axis=1) + xp.sum(values[whole:]) / count


class Plate(NamedTuple):
    """The subsampled plate."""

    name: str
    size: int
    batch_size: int


class Density(Protocol):
    """The potential, −log π / T, as a function of one flat, unconstrained vector."""

    @property
    def backend(self) -> Backend: ...

    @property
    def slices(self) -> Mapping[str, slice]:
        """Where each site lies in the vector."""

    @property
    def temperature(self) -> float: ...

    @property
    def plate(self) -> Plate | None: ...

    @property
    def num_chunks(self) -> int:
        """How many evaluations a pass over all the data takes."""

    @property
    def num_sums(self) -> int: ...

    @property
    def structure(self) -> Any:
        """What a model is made of, or None for a potential."""

    def batch(self, key: Any) -> Any:
        """A mini-batch, or None without a subsampled plate."""

    def estimate(self, position: Array, rows: Any) -> Energy:
        """The energy on a batch, which for a model that is not subsampled is all the data."""

    def energy(self, position: Array) -> Energy:
        """The energy on all the data."""

    def terms(self, position: Array) -> Array:
        """The potential on all the data, as partial sums."""


class Derivatives(Protocol):
    """What the mode search needs beyond the gradient. Each ``number`` has randomness of its own."""

    @property
    def density(self) -> Density: ...

    def hessian_times(self, position: Array, vector: Array) -> Array:
        """H v, on all the data."""

    def prior_times(self, position: Array, vector: Array) -> Array:
        """H v for the prior alone, with its Jacobians; zero for a bare potential."""

    def probe(self, position: Array, number: Any, part: str) -> Array:
        """s ⊙ H s for random signs s, of ``"all"`` the potential on a batch or the ``"prior"``."""

    def score(self, position: Array, number: Any) -> Array:
        """The gradient of Σ √weight · log p(y), for observations y simulated on a batch."""

    def approach(self, start: Array) -> Array:
        """A point near a mode, found on mini-batches."""


class Noise(Protocol):
    """The random numbers of one transition. Steps are numbered from zero."""

    @property
    def uniform(self) -> Array:
        """For the Metropolis test."""

    @property
    def jitter(self) -> Array:
        """A uniform number for the trajectory's length."""

    def repeat(self, number: Array) -> "Noise":
        """The noise of one of a draw's transitions. That of the first is this."""

    def normal(self, step: Array) -> Array:
        """A standard normal vector."""

    def at_wall(self, contact: Array) -> Array:
        """A uniform number in (0, 1) for the trajectory's contact of this number."""

    def batch_key(self, step: Any) -> Any:
        """What ``Density.batch`` takes."""
