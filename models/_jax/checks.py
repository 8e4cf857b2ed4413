"""Checks of data and arguments. Shapes are checked always, and values wherever they are known."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_VALUES_PER_SCAN = 2**20


def check_key(key: Any) -> None:
    """Refuse anything but one JAX key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.ndim == 0
    if not (typed or (dtype == np.uint32 and key.ndim == 1)):
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")


def is_known(array: Any) -> bool:
    """Whether the array's values can be read, as they cannot under ``jit``."""
    return not isinstance(array, jax.core.Tracer)


def checked_rows(values: Any, name: str) -> Any:
    """``values`` as a finite, numeric array of at least one row, without a copy if it is one."""
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(
            f"{name} must be an array of numbers, not {type(values).__name__} of {array.dtype}. "
            "Encode text and categories as numbers first."
        )
    if array.ndim == 0 or array.size == 0:
        raise ValueError(
            f"{name} is empty or a single number (shape {array.shape}). Give at least one row."
        )
    if is_known(array) and jnp.issubdtype(array.dtype, jnp.inexact):
        known = np.asarray(array)
        # In slices, so that the check's own memory does not grow with the data.
        step = max(1, _VALUES_PER_SCAN // known[0].size)
        for start in range(0, len(known), step):
            finite = np.isfinite(known[start : start + step])
            if not finite.all():
                row = start + np.argwhere(~finite)[0, 0]
                raise ValueError(
                    f"{name} holds NaN or infinity, first in row {row}. Drop or impute such rows."
                )
    return array


def checked_data(x: Any, y: Any) -> tuple[Any, Any]:
    """Inputs and their targets, if any, as arrays of one length."""
    x = checked_rows(x, "x")
    if y is not None:
        y = checked_rows(y, "y")
        if len(x) != len(y):
            raise ValueError(f"x has {len(x)} rows but y has {len(y)}. Give one target per input.")
    return x, y


def check_finite(arrays: Mapping[str, Any], what: str) -> None:
    """Refuse named arrays that hold NaN or infinity."""
    for name, value in arrays.items():
        if is_known(value) and not np.isfinite(np.asarray(value)).all():
            raise ValueError(
                f"{what} holds NaN or infinity in {name!r}. Use weights from a run that did not "
                "diverge."
            )
