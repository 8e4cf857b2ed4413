"""All that NumPyro or Pyro must supply: a model with its data, read, placed, run and simulated.

Mixtures, pipelines and the export are written once, on this protocol.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ._placement.mode_search import Mode
from ._placement.placement import Placement
from ._run.driver import Chain, Codec
from ._run.schedule import Schedule
from ._run.store import Record
from ._sampler.options import Options
from ._sampler.sampler import Sampler
from ._sampler.state import ChainState

Sites = Mapping[str, np.ndarray]
"""Site → values. Draws have the leading axes (chain, draw)."""

Collect = Callable[[Any, int], tuple[Any, Record]]
"""From a state and a count, a new state and that many draws, with their ``sample_stats``."""

STRETCH = 10
"""A chain's draws are the same however it is cut up, if the cuts are at multiples of this."""


class Stream(NamedTuple):
    """Random numbers for simulating: the user's ``key``, and which ``number`` of its streams.

    The draws in hand may be a ``window`` of chains that have ``length`` draws.
    """

    key: Any
    number: int
    window: slice | None = None
    length: int = 0


class Host(Protocol):
    """A model or a potential, bound to its data and to a source of random numbers."""

    @property
    def density(self) -> Any:
        """A ``Density``, with a ``layout``, and a ``structure`` unless it is a bare potential."""

    @property
    def constrained(self) -> list[str]:
        """The sites whose own space is not the unconstrained one."""

    def for_mode(self, number: int, **keywords: Any) -> Self:
        """With this mode's own random numbers, and any model keywords of its own."""

    def setting(self) -> AbstractContextManager[Any]:
        """Whatever of the library's global state a job needs, wherever it runs."""

    def generator(self) -> np.random.Generator:
        """For work that NumPy does."""

    def derived_key(self, key: Any, number: int) -> Any:
        """A key or seed that is independent of ``key`` and of those for other numbers."""

    def to_numpy(self, nest: Any) -> Any:
        """Copies on the host of the arrays in dicts and named tuples."""

    def identity(self, **settings: Any) -> dict[str, Any]:
        """For a checkpoint: ``settings``, and those of the library that decide the draws."""

    def probe(self) -> dict[str, np.ndarray]:
        """Log densities at a fixed point. They show data that the model closes over."""

    def locate(self, options: Options, center: Any = None, start: Any = None) -> Mode:
        """A mode and its curvature. ``center`` is in the model's own space; ``start`` is not."""

    def place(
        self, options: Options, center: Any = None, start: Any = None, *, starting: bool = False
    ) -> Placement:
        """The region that ``options`` put around that mode.

        Its chains start at the centre, unless ``starting`` gives a start the kernel's meaning.
        """

    def chain(
        self, sampler: Sampler, placement: Placement, schedule: Schedule, number: int, count: int
    ) -> AbstractContextManager[Chain]:
        """One of ``count`` chains, or a ``StartError`` that says why none can start here."""

    @property
    def codec(self) -> Codec:
        """For nests of this library's states."""

    def collector(self, sampler: Sampler, like: ChainState) -> Collect:
        """What draws in bulk from states like this one."""

    def values(self, state: ChainState) -> dict[str, Any]:
        """What is stored of a draw: its sites in the model's own space."""

    def position(self, state: ChainState) -> np.ndarray:
        """A draw as a flat vector in the unconstrained space."""

    def energies(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The potential and its gradient at each row, on all the data, in float64."""

    def constrain(self, positions: np.ndarray) -> Sites:
        """The latent sites of each row, in the model's own space."""

    def unconstrain(self, draws: Sites) -> Sites:
        """The ``constrained`` sites in the unconstrained space."""

    def completed(self, draws: Sites) -> Sites:
        """With any deterministic sites that the library's ``MCMC`` does not keep."""

    def log_likelihood(self, draws: Sites) -> Sites:
        """Pointwise, of the observed sites and the factors."""
