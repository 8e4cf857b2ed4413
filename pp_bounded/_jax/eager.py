"""A density whose evaluations are compiled, while NumPy does the mode search around them.

For a small model, compiling L-BFGS and the linear algebra takes far longer than running them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.lockstep import NUMPY

from .binding import Binder
from .density import Density
from .derivatives import Derivatives

_LARGEST = 10**5


def suits(density: Density) -> bool:
    """Whether a call and a copy for each evaluation cost next to nothing."""
    return density.plate is None and density.layout.size <= _LARGEST


@dataclass(frozen=True)
class _Density:
    """A ``Density`` that is not subsampled, on NumPy's arrays."""

    compiled: Density
    binder: Binder
    backend = NUMPY

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiled, name)

    def energy(self, position: np.ndarray) -> Energy:
        position = position.astype(self.compiled.layout.dtype)
        return jax.device_get(self.binder.jit("energy", Density.energy)(self.compiled, position))

    def estimate(self, position: np.ndarray, rows: None) -> Energy:
        return self.energy(position)

    def terms(self, position: np.ndarray) -> np.ndarray:
        return self.energy(position).terms


@dataclass(frozen=True)
class _Derivatives:
    """``Derivatives``, on NumPy's arrays."""

    density: _Density
    key: jax.Array

    def __getattr__(self, name: str) -> Callable[..., np.ndarray]:
        compiled, binder = self.density.compiled, self.density.binder

        def call(*arguments: Any, **fixed: str) -> np.ndarray:
            function = partial(getattr(Derivatives, name), **fixed)
            method = binder.jit((name, *fixed.values()), function)
            return np.asarray(method(Derivatives(compiled, self.key), *arguments))

        return call


def density_for(density: Density, binder: Binder | None) -> Any:
    """On NumPy's arrays if there is a ``binder``."""
    return density if binder is None else _Density(density, binder)


def derivatives_for(density: Density, binder: Binder | None, key: jax.Array) -> Any:
    if binder is None:
        return Derivatives(density, key)
    return _Derivatives(_Density(density, binder), key)


def to_device(tree: Any, dtype: np.dtype) -> Any:
    """Copies of NumPy's results, in the types that compiled code would have given them."""

    def put(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf
        kinds: dict[str, Any] = {"f": dtype, "i": np.int32, "b": np.bool_}
        return jax.device_put(np.array(leaf, kinds[np.asarray(leaf).dtype.kind]))

    return jax.tree.map(put, tree)
