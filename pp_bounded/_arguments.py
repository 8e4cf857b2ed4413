"""Checks of single arguments, whose errors name the argument."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np


def positive(name: str, value: Any, remedy: str = "", *, infinite: bool = False) -> float:
    """``value`` as a float, or an error that names the argument."""
    array = np.asarray(value)
    if array.shape != () or array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be one number, not {value!r}. {remedy}".strip())
    if not array > 0 or (np.isinf(array) and not infinite):
        limit = "positive" if infinite else "positive and finite"
        raise ValueError(f"{name} must be {limit}, not {value}. {remedy}".strip())
    return float(array)


def whole(name: str, value: Any, least: int = 1) -> int:
    """``value`` as an int of at least ``least``, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_names(argument: str, names: Any, known: Any) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{argument} names {unknown}, which are not latent sites. Choose from {list(known)}."
        )


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
