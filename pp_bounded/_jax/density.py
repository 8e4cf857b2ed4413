"""The potential, −log π / T, as a function of one flat vector: on all the data or on a batch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.infer.util import potential_energy

from pp_bounded._sampler.backend import Backend, Energy, Plate, fold

from . import sites
from .arguments import Arguments
from .backend import JAX
from .convolution import loop_safe
from .layout import Layout

Potential = Callable[[jax.Array], jax.Array]


def gradient_of(function: Callable[..., Any], forward: bool, **options: Any) -> Callable[..., Any]:
    if forward:
        return jax.jacfwd(function, **options)

    def gradient(position: jax.Array) -> Any:
        try:
            return jax.grad(function, **options)(position)
        except ValueError as error:
            if "Reverse-mode differentiation does not work" not in str(error):
                raise
            raise ValueError(
                "The model has a loop whose length is not fixed, which reverse-mode derivatives "
                "cannot follow. Pass forward_mode_differentiation=True."
            ) from error

    return gradient


class Rows(NamedTuple):
    """Rows of the subsampled plate, and how many times each counts."""

    indices: jax.Array
    weights: jax.Array


@dataclass(frozen=True)
class Target:
    """What is sampled, data aside: a model with its structure, or a bare potential.

    ``forward`` asks for forward-mode derivatives.
    """

    function: Callable[..., Any]
    structure: sites.Structure | None
    layout: Layout
    temperature: float
    num_sums: int
    forward: bool = False

    @property
    def completed(self) -> sites.Model:
        """The model with any discrete sites at arbitrary values, for what does not rest on them."""
        discrete = self.structure is not None and self.structure.enumeration is not None
        return handlers.seed(self.function, 0) if discrete else self.function

    @property
    def on_all_rows(self) -> sites.Model:
        """The model as a function of its latent values alone, with no plate subsampled."""
        return sites.Repeatable(self.function)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Density:
    """A target with its data."""

    arguments: Arguments
    target: Target = field(metadata={"static": True})

    @property
    def structure(self) -> sites.Structure | None:
        return self.target.structure

    @property
    def layout(self) -> Layout:
        return self.target.layout

    @property
    def backend(self) -> Backend:
        return JAX

    @property
    def slices(self) -> dict[str, slice]:
        return self.layout.slices

    @property
    def temperature(self) -> float:
        return self.target.temperature

    @property
    def num_sums(self) -> int:
        return self.target.num_sums

    @property
    def plate(self) -> Plate | None:
        return self.target.structure.plate if self.target.structure else None

    @property
    def chunk_size(self) -> int:
        """Rows per chunk of a pass over all the data: a batch, or more for a small model."""
        assert self.plate is not None
        return min(
            self.plate.size, max(self.plate.batch_size, min(2**20 // self.layout.size, 4096))
        )

    @property
    def num_chunks(self) -> int:
        return 1 if self.plate is None else math.ceil(self.plate.size / self.chunk_size)

    def stored_bytes(self, dropped: tuple[str, ...] = ()) -> int:
        """The size of one kept draw, its deterministic sites included."""
        structure = self.target.structure
        sizes = structure.stored_sizes if structure else {"": self.layout.size}
        return self.layout.dtype.itemsize * sum(
            n for name, n in sizes.items() if name not in dropped
        )

    def batch(self, key: jax.Array) -> Rows | None:
        """A mini-batch, drawn with replacement so that it costs O(batch) and not O(data)."""
        if self.plate is None:
            return None
        _, size, batch_size = self.plate
        indices = jax.random.randint(key, (batch_size,), 0, size)
        return Rows(indices, jnp.full(batch_size, size / batch_size, self.layout.dtype))

    def chunk(self, number: Any) -> Rows:
        assert self.plate is not None
        indices = number * self.chunk_size + jnp.arange(self.chunk_size)
        weights = (indices < self.plate.size).astype(self.layout.dtype)
        return Rows(indices % self.plate.size, weights)

    def trace(self, position: jax.Array, rows: Rows | None, model: Any = None) -> dict[str, Any]:
        """The model's sites at ``position``, the Jacobians among them as factors."""
        model = model or sites.Repeatable(self.target.completed, rows.indices if rows else None)
        args, kwargs = self.arguments.unpack()
        with handlers.trace() as trace:
            potential_energy(model, args, kwargs, self.layout.unflatten(position))
        return trace

    def constrain(self, values: sites.Values) -> sites.Values:
        """What is stored of a draw: its sites in the model's own space, and deterministic ones."""
        found = sites.constrain(self.target.completed, self.arguments, values)
        enumeration = self.structure and self.structure.enumeration
        return {n: v for n, v in found.items() if not (enumeration and n in enumeration.hidden)}

    def grad(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return gradient_of(function, self.target.forward, **options)

    def in_plate(self, site: Mapping[str, Any]) -> bool:
        name = self.plate and self.plate.name
        return any(frame.name == name for frame in site["cond_indep_stack"])

    def weight(self, site: Mapping[str, Any], rows: Rows | None) -> Any:
        """What each of a site's log densities is multiplied by in the potential."""
        scale = (1.0 if site["scale"] is None else site["scale"]) / self.target.temperature
        if self.plate is None or rows is None or not self.in_plate(site):
            return scale
        (dim,) = (f.dim for f in site["cond_indep_stack"] if f.name == self.plate.name)
        # The plate has scaled the site by size / rows already.
        weights = rows.weights * (rows.indices.size / self.plate.size)
        return scale * weights.reshape((-1,) + (1,) * (-dim - 1))

    def site_terms(
        self, position: jax.Array, rows: Rows | None, part: str = "all", model: Any = None
    ) -> dict[str, jax.Array]:
        """Pointwise potentials by site, of ``"all"``, ``"prior"``, ``"rows"`` or ``"shared"``."""
        structure = self.target.structure
        if structure is None:
            value = jnp.asarray(self.target.function(self.layout.unflatten(position)))
            return {"potential_fn": value / self.target.temperature}
        if structure.enumeration is not None and part != "prior":
            model = model or self.target.on_all_rows
            summed = sites.enumerated(model, structure.enumeration.nesting)
            free = self.layout.unflatten(position)
            value = potential_energy(summed, *self.arguments.unpack(), free, enum=True)
            return {"the sum over the discrete sites": value / self.target.temperature}
        jacobians = {f"_{name}_log_det" for name in structure.latent}
        wanted = {
            "all": lambda site: True,
            "prior": lambda site: site["name"] in structure.latent or site["name"] in jacobians,
            "rows": self.in_plate,
            "shared": lambda site: not self.in_plate(site),
        }[part]
        return {
            name: -self.weight(site, rows) * sites.log_prob(site)
            for name, site in self.trace(position, rows, model).items()
            if site["type"] == "sample" and wanted(site)
        }

    def sums(self, rows: Rows | None, part: str = "all") -> Callable[[jax.Array], Any]:
        """From a position to the potential and its partial sums."""

        def total_and_terms(position: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms = jnp.zeros(self.num_sums, self.layout.dtype)
            total = terms[0]
            for values in self.site_terms(position, rows, part).values():
                values = values.astype(terms.dtype)
                total, terms = total + jnp.sum(values), terms + fold(jnp, values, terms.size)
            return total, terms

        return loop_safe(total_and_terms)

    def potential(self, rows: Rows | None, part: str = "all") -> Potential:
        sums = self.sums(rows, part)
        return lambda position: sums(position)[0]

    def over_data(self, operation: Callable[[Potential], jax.Array]) -> jax.Array:
        """Apply something linear, such as a derivative, to the potential on all the data."""
        if self.plate is None:
            return operation(self.potential(None))

        def add(number: Any, total: jax.Array) -> jax.Array:
            return total + operation(self.potential(self.chunk(number), "rows"))

        shared = operation(self.potential(self.chunk(0), "shared"))
        return jax.lax.fori_loop(0, self.num_chunks, add, shared)

    def terms(self, position: jax.Array) -> jax.Array:
        """The potential on all the data, as partial sums."""
        if self.plate is None:
            return self.sums(None, "all")(position)[1]
        chunks = jax.lax.map(
            lambda number: self.potential(self.chunk(number), "rows")(position),
            jnp.arange(self.num_chunks),
        )
        return self.sums(self.chunk(0), "shared")(position)[1] + fold(jnp, chunks, self.num_sums)

    def estimate(self, position: jax.Array, rows: Rows | None) -> Energy:
        """The energy on a batch, which for a model that is not subsampled is all the data."""
        gradient, terms = self.grad(self.sums(rows, "all"), has_aux=True)(position)
        return Energy(terms, gradient)

    def energy(self, position: jax.Array) -> Energy:
        """The energy on all the data."""
        if self.plate is None:
            return self.estimate(position, None)
        gradient = self.over_data(lambda potential: self.grad(potential)(position))
        return Energy(self.terms(position), gradient)
