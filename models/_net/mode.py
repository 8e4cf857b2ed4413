"""A net's arrays by name, in either back end. A layer is any dotted prefix of such a name."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .library import Library

Arrays: TypeAlias = dict[str, Any]

NOISE_SITE = "sigma"
OBSERVED_SITE = "y"
PLATE = "data"
CALIBRATION = "calibration_temperature"
"""An attribute of a posterior. It reaches the model among a draw's frozen arrays."""


class Mode(NamedTuple):
    """One setting of everything in a net, such as training finds.

    Attributes:
        weights: Site → value for all that is sampled, learned noise included: a sampler's
            ``center``.
        frozen: Name → value for the unsampled layers, BatchNorm's statistics and other buffers.
    """

    weights: Arrays
    frozen: Arrays

    def __repr__(self) -> str:
        return f"Mode(weights=<{count_of(self.weights)}>, frozen=<{count_of(self.frozen)}>)"


def count_of(arrays: Arrays) -> str:
    return (
        f"{sum(math.prod(np.shape(value)) for value in arrays.values()):,} in {len(arrays)} arrays"
    )


def check_arrays(
    given: Any, expected: Mapping[str, Any], what: str, optional: Collection[str] = ()
) -> None:
    """Refuse a dict of arrays whose names or shapes are not those of ``expected``."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict of name → array, not {type(given).__name__}.")
    missing = [name for name in expected if name not in given and name not in optional]
    unknown = [name for name in given if name not in expected]
    if missing or unknown:
        raise ValueError(
            f"{what} does not fit this model: missing {missing}, unknown {unknown}. Take it from "
            "a model of the same net, with the same layers sampled."
        )
    for name, value in given.items():
        # A model has one noise until its data show that there are several targets.
        if name == NOISE_SITE and (np.ndim(value), np.ndim(expected[name])) == (1, 0):
            continue
        if tuple(np.shape(value)) != tuple(np.shape(expected[name])):
            raise ValueError(
                f"{what} has {name!r} of shape {tuple(np.shape(value))}, but the model's has shape "
                f"{tuple(np.shape(expected[name]))}. Give one value, from a model of the same net."
            )


def check_finite(library: Library, arrays: Arrays, sites: Collection[str], what: str) -> None:
    """What is not a weight may be infinite, as an attention mask is."""
    for name, value in arrays.items():
        known = library.known(value)
        if known is not None and (~np.isfinite(known) if name in sites else np.isnan(known)).any():
            raise ValueError(
                f"{what} holds NaN or infinity in {name!r}. Use weights from a run that did not "
                "diverge."
            )


def belongs(site: str, layer: str) -> bool:
    """Whether ``site`` is ``layer`` itself or one of the arrays under it."""
    return site == layer or site.startswith(layer + ".")


def checked_layers(names: Iterable[str], sites: Collection[str], argument: str) -> tuple[str, ...]:
    """From one name or several. One that selects nothing would otherwise be ignored in silence."""
    layers = (names,) if isinstance(names, str) else tuple(names)
    for layer in layers:
        if not (isinstance(layer, str) and any(belongs(site, layer) for site in sites)):
            known = dict.fromkeys(site.rpartition(".")[0] or site for site in sites)
            raise ValueError(
                f"{argument} names the unknown layer {layer!r}. Choose from: {', '.join(known)}."
            )
    return layers
