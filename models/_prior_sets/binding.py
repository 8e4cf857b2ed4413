"""Any NumPyro model bound to its data and a prior, so that fits can share compiled code."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._jax import simulation, sites
from pp_bounded._jax.binding import Binder
from pp_bounded._jax.density import Density
from pp_bounded.models._jax.checks import checked_data
from pp_bounded.models._jax.model import NetModel

from .overrides import OVERRIDES, Overridable, Overrides


@dataclass(frozen=True, eq=False)
class Program:
    """A model with all that has been compiled for it."""

    function: Overridable
    binder: Binder = field(default_factory=Binder)

    @staticmethod
    def of(model: Callable[..., Any]) -> "Program":
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model, not {type(model).__name__}.")
        if not isinstance(model, NetModel):
            # Not kept between calls: a function may read globals that have changed since.
            return Program(Overridable(model))
        if Program not in model._compiled:
            model._compiled[Program] = Program(Overridable(model))
        return model._compiled[Program]


@dataclass(frozen=True, eq=False)
class Problem:
    """One posterior: a model, its arguments, and what replaces its priors or observations."""

    program: Program
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    overrides: Overrides = field(default_factory=Overrides)

    @property
    def net(self) -> NetModel | None:
        model = self.program.function.model
        return model if isinstance(model, NetModel) else None

    @property
    def all_kwargs(self) -> dict[str, Any]:
        """The keywords for ``program.function``."""
        return {**self.kwargs, OVERRIDES: self.overrides}

    @property
    def density(self) -> Density:
        return self.program.binder.model(self.program.function, self.args, self.all_kwargs, 1.0)

    @property
    def structure(self) -> sites.Structure:
        structure = self.density.structure
        assert structure is not None
        return structure

    def check(self) -> None:
        """Refuse a problem that no gradient method can fit."""
        if self.net:
            x, y = checked_data(*self._net_data())
            if y is None:
                raise ValueError("Fitting a net needs the targets y, after x.")
            self.net._check(x, y)
        if objection := self.structure.objection:
            raise ValueError(objection.replace("BoundedMALA", "this fit"))

    def observations(self) -> dict[str, np.ndarray]:
        observe = self.program.binder.jit("observations", simulation.observations)
        return jax.device_get(observe(self.density))

    def inputs(self) -> dict[str, np.ndarray]:
        """The array arguments that are not observations, by name."""
        if self.net:
            return {"x": np.asarray(self._net_data()[0])}
        try:
            signature = inspect.signature(self.program.function.model)
            names = [
                name
                for name, parameter in signature.parameters.items()
                if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            ]
        except ValueError:
            names = []
        names += [f"argument_{place}" for place in range(len(names), len(self.args))]
        given = dict(zip(names, self.args, strict=False))
        observed, inputs = self.observations(), {}
        for name, value in (given | dict(self.kwargs)).items():
            if not isinstance(value, np.ndarray | jax.Array) or name in self.structure.dims:
                continue
            array = np.asanyarray(value)
            if array.dtype.kind not in "biuf" or not array.ndim:
                continue
            # An argument that feeds an observed site, even as obs=log(z), is no input: the
            # association of the data with themselves would look like a conflict.
            rolled = {name: np.roll(array, 1, axis=0)}
            if name in given:
                changed = replace(self, args=tuple((given | rolled).values()))
            else:
                changed = replace(self, kwargs={**self.kwargs, **rolled})
            after = changed.observations()
            if all(np.array_equal(v, after[site], equal_nan=True) for site, v in observed.items()):
                inputs[name] = array
        return inputs

    def _net_data(self) -> tuple[Any, Any]:
        assert self.net is not None
        arguments = inspect.signature(self.net).bind(*self.args, **self.kwargs).arguments
        return arguments["x"], arguments.get("y")


def problem_of(
    program: Program,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    priors: Mapping[str, Any] | None = None,
) -> Problem:
    """A checked problem."""
    # Numbers become arrays, which compiled code takes as inputs.
    arrays = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, float) if type(leaf) in (int, float) else leaf,
        dict(priors or {}),
    )
    problem = Problem(program, args, dict(kwargs or {}), Overrides(arrays, {}))
    problem.check()
    return problem
