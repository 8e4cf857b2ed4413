"""Checks of keys, and of data that is one array. Values are checked wherever they are known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded.models._net.data import Inputs, as_rows, check_finite_rows, checked_batch

from .library import JAX


def check_key(key: Any) -> None:
    """Refuse anything but one JAX key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.ndim == 0
    if not (typed or (dtype == np.uint32 and key.ndim == 1)):
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")


def checked_rows(values: Any, name: str) -> Any:
    """``values`` as a finite, numeric array of at least one row, without a copy if it is one."""
    array = as_rows(JAX, values, name)
    check_finite_rows(JAX, array, name)
    return array


def checked_data(x: Any, y: Any) -> tuple[Any, Any]:
    """Inputs and their targets, if any, as arrays of one length."""
    x = as_rows(JAX, x, "x")
    return x, checked_batch(JAX, Inputs((x,), {}), y, 0)
