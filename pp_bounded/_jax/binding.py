"""A model or potential bound to its data, with the compiled functions that a kernel reuses."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._sampler.backend import T, num_sums

from . import sites
from .arguments import Arguments
from .density import Density, Target
from .layout import Layout
from .programs import Program, is_traced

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
    """Remembers how a model was traced, for one call or one run of ``MCMC``.

    What it holds includes whatever the model closed over then, so it must not outlast that.
    """

    def __init__(self) -> None:
        self._structures: dict[Hashable, sites.Structure | None] = {}
        self._made: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Binder, ()

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def jit(self, name: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function`` compiled, or the one that was first given under this name."""

        def call(*inputs: Any) -> Any:
            if is_traced(inputs):
                return self.once(name, lambda: jax.jit(partial(function)))(*inputs)
            leaves, tree = jax.tree.flatten(inputs)
            kinds = tuple((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
            key = name, tree, kinds
            return self.once(key, lambda: Program(function, *inputs).compiled(*inputs))(*inputs)

        return call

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
