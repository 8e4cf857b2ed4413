"""All that NumPyro or Pyro must supply: a model with its data, read, placed, run and simulated.

Mixtures, pipelines and the export are written once, on this protocol.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from ._ensemble.lockstep import Batched
from ._placement.mode_search import Mode
from ._sampler.options import Options

Sites = Mapping[str, np.ndarray]
"""Site → values. Draws have the leading axes (chain, draw)."""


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

    @property
    def strategy(self) -> Any:
        """The user's ``init_strategy``, or None."""

    def setting(self) -> AbstractContextManager[Any]:
        """Whatever of the library's global state a job needs, wherever it runs."""

    def widened(self) -> AbstractContextManager["Host"]:
        """The same in float64, within its setting. A model that refuses may do so only when run."""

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

    def program(self) -> str:
        """A digest of all that the potential computes, under these releases of the libraries."""

    def batched(self, multiple: int) -> Batched:
        """The density for as many chains as it can afford, which is a ``multiple`` of this."""

    def flattened(self, start: Any) -> np.ndarray:
        """One chain's ``init_params`` as a position, or an error that says what is wrong."""

    def starts(self, defaults: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """For each default position, one from the ``init_strategy`` or else from the prior."""

    def examine(self, position: np.ndarray, *, usable: bool) -> None:
        """Raise a ``StartError`` that names the sites at fault, if no chain can start here.

        ``usable`` says that the potential and its gradient are known to be finite.
        """

    def locate(self, options: Options, center: Any = None, start: np.ndarray | None = None) -> Mode:
        """A mode and its curvature. ``center`` is in the model's own space."""

    def constrain(self, positions: np.ndarray) -> Sites:
        """Each row's sites in the model's own space, as the library's ``MCMC`` stores them."""

    def unconstrain(self, draws: Sites) -> Sites:
        """The ``constrained`` sites in the unconstrained space."""

    def completed(self, draws: Sites) -> Sites:
        """With any deterministic sites that the library's ``MCMC`` does not keep."""
