"""Compiled code that outlasts a call, for as long as the model computes the same."""

import gc
import hashlib
import inspect
import weakref
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from .arguments import Constant
from .binding import Binder
from .density import Density
from .host import Host

_CHECKSUMS: dict[int, int] = {}
"""Of the living NumPy arrays that models have closed over, by identity."""


@lru_cache(maxsize=8)
def _binder_of(*program: Any) -> Binder:
    return Binder()


def _program(density: Density, position: jax.Array) -> Any:
    """All that decides the draws. The test is exact whatever the gradient."""
    terms, structure = (
        density.site_terms(position, density.batch(jax.random.key(0))),
        density.structure,
    )
    if structure is None or set(structure.stored_sizes) == set(structure.latent):
        return terms
    return terms, density.constrain(density.layout.unflatten(position))


def with_earlier_code(host: Host) -> Host:
    """The host with whatever an earlier call compiled for the same program.

    A model may read variables that have changed since, so it is traced anew and compared.
    """
    density, layout = host.density, host.density.layout
    lowered = jax.jit(partial(_program)).lower(density, np.zeros(layout.size, layout.dtype))
    digest = hashlib.sha256(lowered.as_text().encode()).digest(), density.arguments.signature[1]
    binder = _binder_of(digest, Constant(density.target.function), Constant(host.strategy))
    return replace(host, binder=binder, density=binder.adopted(density))


def forget_changed_arrays(function: Callable[..., Any] | None) -> None:
    """Make JAX look again at any array that the function closes over and that was changed in place.

    It converts a float64 array to float32 only once, while code that was traced with it lives.
    """
    if not inspect.isfunction(function):
        return
    names, changed = inspect.getclosurevars(function), False
    for value in (*names.nonlocals.values(), *names.globals.values()):
        for array in value.values() if isinstance(value, dict) else [value]:
            if isinstance(array, np.ndarray):
                if id(array) not in _CHECKSUMS:
                    weakref.finalize(array, _CHECKSUMS.pop, id(array))
                checksum = zlib.crc32(array.tobytes())
                changed |= _CHECKSUMS.get(id(array), checksum) != checksum
                _CHECKSUMS[id(array)] = checksum
    if changed:
        _binder_of.cache_clear()
        jax.clear_caches()
        gc.collect()
