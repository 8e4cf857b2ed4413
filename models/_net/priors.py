"""Priors on a net's weights, as plain values that any back end can read.

A back end describes its arrays with :class:`Site` and gets :class:`Moments` back, so nothing
here depends on an array library or on how the axes of a kernel are ordered.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pp_bounded._arguments import positive

from .library import Library
from .mode import Arrays, belongs, check_finite, checked_layers


class Site(NamedTuple):
    """One array of weights. ``fan_in`` is 1 for an array that sums no inputs, such as a bias."""

    shape: tuple[int, ...]
    fan_in: int
    outputs_first: bool = False


class Moments(NamedTuple):
    """The mean (a number, or an array of the site's shape) and sd of a Gaussian."""

    mean: Any
    sd: float


@dataclass(frozen=True, repr=False, eq=False)
class GaussianPrior:
    """Independent Gaussians on the weights.

    Args:
        scale: The sd of every weight, or layer → sd. Of the names that cover an array, the
            longest counts, so ``{"output": 1.0, "output.bias": 10.0}`` sets the bias apart.
        fan_in: Divide each kernel's sd by the square root of its number of inputs per unit.
        center: The mean of every weight, or site → array, such as ``model.weights``.

    Example:
        >>> GaussianPrior(2.0, fan_in=True)
        GaussianPrior(scale=2.0, fan_in=True, center=0.0)
    """

    scale: float | Mapping[str, float] = 1.0
    fan_in: bool = False
    center: float | Mapping[str, Any] = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.scale, Mapping):
            for layer, scale in self.scale.items():
                positive(f"The prior's scale for {layer!r}", scale)
        else:
            positive("The prior's scale", self.scale)
        if not isinstance(self.fan_in, bool):
            raise TypeError(f"fan_in must be True or False, not {self.fan_in!r}.")
        if isinstance(self.center, Mapping):
            for site, value in self.center.items():
                # A tensor on a GPU cannot become a NumPy array.
                array = value if hasattr(value, "all") else np.asarray(value)
                if not (abs(array) < np.inf).all():
                    raise ValueError(f"The prior's center for {site!r} holds NaN or infinity.")
        elif not _is_finite_number(self.center):
            raise ValueError(
                "The prior's center must be a finite number or a dict of site → array, such as "
                f"model.weights, not {self.center!r}."
            )

    def __repr__(self) -> str:
        center = f"<{len(self.center)} arrays>" if isinstance(self.center, Mapping) else self.center
        return f"GaussianPrior(scale={self.scale}, fan_in={self.fan_in}, center={center})"

    def _moments(self, sites: Mapping[str, Site]) -> dict[str, Moments]:
        """The mean and sd of each of the sampled ``sites``."""
        if isinstance(self.scale, Mapping):
            checked_layers(self.scale, sites, "The prior's scale")
        return {
            name: Moments(self._mean(name, site), self._sd(name, site))
            for name, site in sites.items()
        }

    def _mean(self, name: str, site: Site) -> Any:
        if not isinstance(self.center, Mapping):
            return float(self.center)
        # Other entries are allowed: a whole checkpoint may centre the prior of a few layers.
        if name not in self.center:
            raise ValueError(
                f"The prior's center has no {name!r}; it has {', '.join(self.center)}. "
                "Give a value for every sampled array, as model.weights does."
            )
        mean = self.center[name]
        if tuple(np.shape(mean)) != site.shape:
            raise ValueError(
                f"The prior's center for {name!r} has shape {tuple(np.shape(mean))}, but the "
                f"net's array has shape {site.shape}. Take the weights from the same net."
            )
        return mean

    def _sd(self, name: str, site: Site) -> float:
        scale = self.scale
        if isinstance(scale, Mapping):
            covering = [layer for layer in scale if belongs(name, layer)]
            if not covering:
                raise ValueError(
                    f"The prior has no scale for {name!r}. Give one for every sampled layer."
                )
            scale = scale[max(covering, key=len)]
        return float(scale) / math.sqrt(site.fan_in if self.fan_in else 1)


@dataclass(frozen=True, eq=False)
class ConflictingPrior:
    """Another prior, put in the wrong place or made too sure of itself by a stated amount.

    ``ConflictingPrior(GaussianPrior(2.0), shift=3, narrowing=4)`` has mean 6 and sd 0.5.

    Args:
        base: The prior to distort.
        shift: How far every weight's mean moves, in sds of ``base``.
        narrowing: What every sd is divided by.
    """

    base: "Prior"
    shift: float = 0.0
    narrowing: float = 1.0

    def __post_init__(self) -> None:
        check_prior(self.base, "base")
        if not _is_finite_number(self.shift):
            raise ValueError(f"shift must be a finite number of sds, not {self.shift!r}.")
        positive("narrowing", self.narrowing)

    def _moments(self, sites: Mapping[str, Site]) -> dict[str, Moments]:
        """The mean and sd of each of the sampled ``sites``."""
        return {
            name: Moments(mean + self.shift * sd, sd / self.narrowing)
            for name, (mean, sd) in self.base._moments(sites).items()
        }


Prior: TypeAlias = GaussianPrior | ConflictingPrior


def check_prior(prior: object, argument: str) -> None:
    """Refuse anything but one of the priors above."""
    if not isinstance(prior, Prior):
        raise TypeError(
            f"{argument} must be a GaussianPrior or a ConflictingPrior, such as "
            f"GaussianPrior(scale=1.0), not {prior!r}."
        )


def matched(library: Library, base: Arrays, values: Arrays, sites: Collection[str]) -> Arrays:
    """The pretrained value of each array that has one, whose name may lack the net's prefix."""
    found = {}
    for name in sites:
        parts = name.split(".")
        whole = (".".join(parts[first:]) for first in range(max(1, len(parts) - 1)))
        own = next((base[ending] for ending in whole if ending in base), None)
        if own is not None and tuple(own.shape) == tuple(values[name].shape):
            found[name] = library.numpy(own).astype(library.numpy(values[name]).dtype, copy=False)
    if not found:
        raise ValueError(
            f"pretrained has none of the net's arrays, such as {next(iter(sites))!r}. Give the "
            "same architecture, with the weights from which it was fine-tuned."
        )
    check_finite(library, found, sites, "pretrained")
    if all(np.array_equal(own, library.numpy(values[name])) for name, own in found.items()):
        raise ValueError(
            "pretrained has the net's present weights. Give those from before the fine-tuning: "
            "load them again, or copy them first, since training changes a net in place. For "
            "adapters on a frozen net, leave it out."
        )
    return found


def spreads_of(weights: Mapping[str, np.ndarray], centers: Mapping[str, Any]) -> dict[str, Moments]:
    """Each array's centre, and the root mean square of its entries about that.

    An array without one of the ``centers`` has its own mean. Such a bias or scale may have hardly
    any spread, so it has at least that of a typical matrix, as does any array with none at all.
    """
    means = {name: centers.get(name, float(value.mean())) for name, value in weights.items()}
    sds = {name: float(np.sqrt(np.mean((weights[name] - means[name]) ** 2))) for name in weights}
    matrices = [sd for name, sd in sds.items() if weights[name].ndim > 1 and sd > 0]
    sizes = [float(np.sqrt(np.mean(value**2))) for value in weights.values() if value.any()]
    typical = float(np.median(matrices or sizes or [1.0]))
    trusted = {
        name for name, sd in sds.items() if sd > 0 and (weights[name].ndim > 1 or name in centers)
    }
    return {n: Moments(means[n], sd if n in trusted else max(sd, typical)) for n, sd in sds.items()}


def _is_finite_number(value: Any) -> bool:
    try:
        return np.ndim(value) == 0 and math.isfinite(value)
    except (TypeError, ValueError):
        return False
