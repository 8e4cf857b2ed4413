"""A NumPyro model under one prior, in such a form that fits can share compiled code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import NUTS, init_to_median

from pp_bounded import models
from pp_bounded._host import Sites
from pp_bounded._jax import leaves, simulation, sites
from pp_bounded._jax.binding import Binder
from pp_bounded._jax.density import Density
from pp_bounded._jax.host import Host
from pp_bounded._jax.layout import check_sites
from pp_bounded._jax.sharding import compiler_sharded
from pp_bounded._run.driver import Chain
from pp_bounded.models._jax.checks import check_key
from pp_bounded.models._net.priors import Prior

from .overrides import OVERRIDES, AllRows, FamilyReader, Overridable, Overrides
from .problem import Model, Problem, Start


@dataclass(frozen=True, eq=False)
class Program:
    """A model with all that has been compiled for it."""

    function: Overridable
    binder: Binder = field(default_factory=Binder)

    @staticmethod
    def of(model: Model) -> "Program":
        # Only a net keeps it between calls: a function may read globals that have changed since.
        kept = getattr(model, "_compiled", {})
        return kept.setdefault(Program, Program(Overridable(model)))


@dataclass(frozen=True, eq=False)
class NumPyroProblem(Problem):
    """``overrides`` hand the prior, and any other observations, to the program as arguments."""

    program: Program
    overrides: Overrides

    library = "NumPyro"
    distribution = dist.Distribution
    arrays = (np.ndarray, jax.Array)

    @classmethod
    def of(cls, model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Self:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model, not {type(model).__name__}.")
        args, kwargs = compiler_sharded((args, dict(kwargs or {})))
        return cls(model, args, kwargs, {}, Program.of(model), Overrides())

    def with_prior(self, prior: Prior | Mapping[str, Any]) -> Self:
        problem = super().with_prior(prior)
        if not isinstance(prior, Prior):
            return replace(problem, overrides=Overrides.of(prior, self._families()))
        # All a net's priors have the same shapes, so one program serves them.
        normals = {
            name: dist.Normal(
                jnp.asarray(np.broadcast_to(mean, self.net.weights[name].shape), float),
                sd,
                validate_args=False,
            )
            for name, (mean, sd) in problem.net._moments.items()
        }
        return replace(problem, overrides=Overrides.of(normals, {}))

    def _families(self) -> dict[str, tuple[Any, Any]]:
        reader = FamilyReader(self.program.function)
        model = sites.filled(reader, jax.random.key(0))
        jax.eval_shape(
            lambda arguments: sites.run(model, arguments) and None, self.density.arguments
        )
        return reader.families

    @property
    def all_kwargs(self) -> dict[str, Any]:
        """The keywords for ``program.function``."""
        return {**self.kwargs, OVERRIDES: self.overrides}

    @property
    def density(self) -> Density:
        return self.host().density

    def host(self, key: Any = None, temperature: float = 1.0, strategy: Any = None) -> Host:
        function, binder = self.program.function, self.program.binder
        density = binder.model(function, self.args, self.all_kwargs, temperature)
        # On the device once, and not at each of the sampler's calls.
        return Host(binder, density if key is None else jax.device_put(density), key, strategy)

    @staticmethod
    def keys(key: Any, number: int) -> tuple[Any, Any, Any]:
        first, second, third = jax.random.split(jax.random.fold_in(key, number), 3)
        return first, second, third

    @staticmethod
    def checked_key(key: Any) -> Any:
        check_key(key)
        return key

    def check(self) -> None:
        if self.net:
            if (self.named_arguments() | dict(self.kwargs)).get("y") is None:
                raise ValueError("Fitting a net needs the targets y, after x.")
            # Compiled code hides the data's values, so the net's own checks get this one look.
            jax.eval_shape(lambda: handlers.seed(self.model, 0)(*self.args, **self.kwargs))
        super().check()
        sites.warn_of_fixed_weights(self.structure)

    def check_new_inputs(self, predict_at: Any) -> None:
        super().check_new_inputs(predict_at)
        if self.net and predict_at is not None:
            jax.eval_shape(lambda: handlers.seed(self.model, 0)(predict_at))

    def start_values(self, start: Start) -> dict[str, Any]:
        values, latent = super().start_values(start), self.structure.latent
        shapes = {name: latent[name].shape for name in values}
        values = check_sites("start", values, shapes, "Give it in the model's own space.")
        return {name: jnp.asarray(value, float) for name, value in values.items()}

    def first_point(self, key: Any, values: Mapping[str, Any]) -> Any:
        point = self.program.binder.jit("first point", _first_point)(self.density, values, key)
        if outside := [name for name, value in point.items() if not np.isfinite(value).all()]:
            raise ValueError(
                f"The start of {outside} is outside the prior's support. Give a start inside it."
            )
        return point

    def predictions(
        self, draws: Sites, args: tuple[Any, ...], key: Any, window: slice, length: int
    ) -> Sites:
        shape = jax.tree.leaves(draws)[0].shape[:2]
        keys = jax.random.split(key, (shape[0], length))[:, window]
        new, binder = replace(self, args=compiler_sharded(args)).density, self.program.binder
        found = simulation.over_draws(_rest, new, (draws, keys), shape, "predictions", binder)
        return {name: found[name] for name in self.structure.observed}

    def net_predictions(self, idata: Any, x: Any, *, progress_bar: bool) -> Any:
        return models.predict(self.net, idata, x, progress_bar=progress_bar)

    def derivatives(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(
            self.program.binder.jit("parts", _derivatives)(self.density, positions)
        )

    def sample_net(self, key: Any, **options: Any) -> Any:
        options = {**self.kwargs, **options}
        return models.sample_net(self.net, *self.args, key=key, **options)

    def nuts(self, options: Mapping[str, Any]) -> Callable[..., Any]:
        """What starts a chain of NUTS, on all the rows, for the one driver."""
        model: Any = self.program.function
        kernel = NUTS(AllRows(model) if self.structure.plate else model, **options)
        arguments = self.args, self.all_kwargs

        @jax.jit
        def advance(state: Any, count: int) -> Any:
            return jax.lax.fori_loop(0, count, lambda _, s: kernel.sample(s, *arguments), state)

        @contextmanager
        def chain(key: jax.Array, num_warmup: int, start: Any) -> Iterator[Chain]:
            state = kernel.init(key, num_warmup, start, *arguments)
            yield Chain(state, advance, kernel.get_diagnostics_str, leaves.CODEC)

        return chain


def _first_point(density: Density, values: sites.Values, key: jax.Array) -> sites.Values:
    def strategy(site: dict[str, Any]) -> Any:
        return values[site["name"]] if site["name"] in values else init_to_median(site)

    model = sites.filled(density.target.completed, key, strategy)
    found = sites.unconstrained_values(sites.run(model, density.arguments))
    return {name: found[name] for name in density.layout.names}


def _rest(density: Density, draw: tuple[sites.Values, jax.Array]) -> sites.Values:
    """The sites that a draw leaves open, drawn from the model."""
    values, key = draw
    model = sites.Repeatable(handlers.substitute(density.target.function, values))
    trace = sites.run(handlers.seed(model, key), density.arguments)
    return {
        n: site["value"] for n, site in trace.items() if sites.is_latent(site) and n not in values
    }


def _derivatives(density: Density, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    priors = [(name, f"_{name}_log_det") for name in density.layout.names]

    def likelihood(position: jax.Array) -> jax.Array:
        terms = density.site_terms(position, None)
        rest = [v.sum() for name, v in terms.items() if not any(name in own for own in priors)]
        return jnp.stack(rest).sum(keepdims=True)

    def prior(position: jax.Array) -> jax.Array:
        terms = density.site_terms(position, None, "prior")
        return jnp.stack([sum(terms[n].sum() for n in own if n in terms) for own in priors])

    def gradients(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        stack = jnp.concatenate([jax.jacrev(part)(position) for part in (likelihood, prior)])
        return stack, stack

    return jax.lax.map(jax.jacfwd(gradients, has_aux=True), positions)[::-1]
