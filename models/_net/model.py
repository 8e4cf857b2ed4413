"""A net's arrays, prior and likelihood: all of a net model that needs no back end."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import cloudpickle

from pp_bounded._arguments import whole

from .mode import NOISE_SITE, OBSERVED_SITE, PLATE, Arrays, Mode, count_of
from .priors import GaussianPrior, Moments, Prior, Site, check_prior

STANDARD_NORMAL = GaussianPrior()

Net = TypeVar("Net")


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel(ABC, Generic[Net]):
    """``sigma`` is None, a float, or the back end's distribution under which it is learned."""

    _network: Net
    _values: Arrays
    likelihood: Any
    sigma: Any
    prior: Prior
    layers: Any
    batch_size: int | None
    _moments: dict[str, Moments] = field(init=False)

    def __post_init__(self) -> None:
        check_prior(self.prior, "prior")
        if self.batch_size is not None:
            whole("batch_size", self.batch_size)
        if self.layers is not None:
            layers = (self.layers,) if isinstance(self.layers, str) else tuple(self.layers)
            if not layers:
                raise ValueError("layers is empty. Name a layer, or leave it out to sample all.")
            object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "_moments", self.prior._moments(self._sampled_sites()))

    @abstractmethod
    def _sampled_sites(self) -> Mapping[str, Site]:
        """The net's arrays that ``layers`` chooses."""

    @abstractmethod
    def _checked_mode(self, mode: Any, what: str) -> Mode:
        """Whatever the back end takes for a mode, as a complete one that fits this model."""

    @property
    def weights(self) -> Arrays:
        """Site → present value of all that is sampled: a sampler's ``center``."""
        return {name: value for name, value in self._values.items() if self._is_sampled(name)}

    @property
    def frozen(self) -> Arrays:
        """Name → present value of the unsampled layers and the BatchNorm statistics."""
        return {name: value for name, value in self._values.items() if not self._is_sampled(name)}

    @property
    def mode(self) -> Mode:
        """``weights`` and ``frozen`` together."""
        return Mode(self.weights, self.frozen)

    def replace(self, **changes: Any) -> Self:
        """This model with another ``prior``, ``batch_size``, ``layers`` or ``mode``.

        No array is copied.
        """
        if unknown := sorted(set(changes) - {"prior", "batch_size", "layers", "mode"}):
            raise TypeError(
                f"replace takes prior, batch_size, layers and mode, not {', '.join(unknown)}. "
                "Call as_model again for anything else."
            )
        if "mode" in changes:
            weights, frozen = self._checked_mode(changes.pop("mode"), "mode")
            changes["_values"] = self._values | weights | frozen
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        likelihood = getattr(self.likelihood, "__name__", self.likelihood)
        return (
            f"NetModel(weights=<{count_of(self.weights)}>, frozen=<{count_of(self.frozen)}>, "
            f"likelihood={likelihood!r}, prior={self.prior}, batch_size={self.batch_size})"
        )

    def __getstate__(self) -> bytes:
        # Plain pickle refuses what nets commonly hold: lambdas, jax.nn.relu, a notebook's classes.
        return cloudpickle.dumps(self._portable())

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(cloudpickle.loads(state))

    def _portable(self) -> dict[str, Any]:
        return self.__dict__

    def _is_sampled(self, name: str) -> bool:
        return name in self._moments or (name == NOISE_SITE and self._learns_noise)

    @property
    def _learns_noise(self) -> bool:
        return not isinstance(self.sigma, float | None)


def check_free_names(names: Collection[str], learned: Collection[str]) -> None:
    if clash := sorted({OBSERVED_SITE, PLATE, *learned} & set(names)):
        raise ValueError(f"The model needs the name {clash[0]!r} itself. Rename the net's array.")
