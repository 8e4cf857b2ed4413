"""A model or potential bound to its data, with the compiled functions that a kernel reuses."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._sampler.backend import num_sums

from . import sites
from .arguments import Arguments
from .density import Density, Target
from .layout import Layout

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    IndexError,
    TypeError,
    AttributeError,
)


class Binder:
    """Remembers a model's structure and compiled code for each shape of data, never the data."""

    def __init__(self) -> None:
        self._structures: dict[Hashable, sites.Structure | None] = {}
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._targets: dict[Hashable, Target] = {}
        self._served: Callable[[], Any] = lambda: None

    def forget(self) -> None:
        self._structures.clear()
        self._compiled.clear()
        self._targets.clear()

    def serve(self, mcmc: Any, arguments: Arguments) -> None:
        """Forget what was compiled for another ``MCMC``, or for arguments that may have changed.

        Compiled code holds whatever the model closes over, so it lasts only as long as NumPyro's.
        """
        if self._served() is not mcmc or arguments.mutable:
            self.forget()
        self._served = weakref.ref(mcmc)

    def __reduce__(self) -> tuple[Any, ...]:
        return Binder, ()

    def jit(self, name: Hashable, function: Callable[..., Any], **options: Any) -> Any:
        """``function`` compiled, or the one that was first given under this name."""
        if name not in self._compiled:
            # A new object, or JAX's own cache would keep the code after it is forgotten here.
            self._compiled[name] = jax.jit(partial(function), **options)
        return self._compiled[name]

    def adopted(self, density: Density) -> Density:
        """The same program with its data on the device, as this binder first met it."""
        target = self._targets.setdefault(density.arguments.frame, density.target)
        # Copies, because JAX may remember what a NumPy array held when it last saw it.
        arrays = (a.copy() if isinstance(a, np.ndarray) else a for a in density.arguments.arrays)
        return Density(replace(density.arguments, arrays=jax.device_put(tuple(arrays))), target)

    def _inspect(
        self, model: sites.Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Arguments, sites.Structure]:
        arguments = Arguments.of(args, kwargs)
        key = (arguments.signature, jnp.result_type(float))
        if key not in self._structures:
            try:
                self._structures[key] = sites.inspect(model, arguments)
            except _NEEDS_VALUES:
                self._structures[key] = None
        if structure := self._structures[key]:
            return arguments, structure
        # The model computes on its data with NumPy or Python, as it may under NUTS, so the data
        # has to be a constant. If the model is simply wrong, this raises its error.
        arguments = Arguments.of(args, kwargs, traceable=False)
        key = (arguments.signature, jnp.result_type(float))
        structure = self._structures.get(key) or sites.inspect(model, arguments)
        self._structures[key] = structure
        return arguments, structure

    def model(
        self,
        model: sites.Model,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        temperature: float,
        forward: bool = False,
    ) -> Density:
        arguments, structure = self._inspect(model, args, kwargs)
        shapes = tuple(site.free_shape for site in structure.latent.values())
        tree = jax.tree.structure(dict.fromkeys(structure.latent, 0))
        layout = Layout(tree, shapes, jnp.result_type(float))
        sums = 1 if structure.enumeration else num_sums(structure.num_terms)
        return Density(arguments, Target(model, structure, layout, temperature, sums, forward))


def potential(
    function: Callable[..., Any], layout: Layout, temperature: float, forward: bool
) -> Density:
    return Density(Arguments.of((), {}), Target(function, None, layout, temperature, 1, forward))


def with_sums(density: Density, count: int) -> Density:
    """The density with as many partial sums as a state holds that was made on other data."""
    return replace(density, target=replace(density.target, num_sums=count))
