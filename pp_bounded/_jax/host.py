"""NumPyro as a ``Host``."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._host import Sites
from pp_bounded._placement.mode_search import Mode
from pp_bounded._run.fingerprint import probe_point
from pp_bounded._sampler.backend import T
from pp_bounded._sampler.metric import given_scales
from pp_bounded._sampler.options import Options

from . import checks, derivatives, lockstep, simulation, sites
from .backend import full_precision
from .binding import Binder
from .density import Density
from .programs import Constant
from .start import Given, Keys, locate


def _without_keys(tree: Any) -> Any:
    """With its random keys as plain integers."""

    def plain(leaf: Any) -> Any:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return jax.tree.map(plain, tree)


@contextmanager
def _in_float64() -> Iterator[None]:
    """JAX keeps a NumPy array in one precision for as long as any trace that read it lives.

    So the traces go: beforehand for the model's sake, and afterwards for the user's.
    """

    def forget() -> None:
        jax.clear_caches()
        gc.collect()

    forget()
    try:
        with jax.enable_x64():
            yield
    finally:
        forget()


def given_of(options: Options, density: Density, center: Any) -> Given:
    layout, scales = density.layout, None
    if not isinstance(options.curvature, str):
        scales = given_scales(
            options.curvature, dict(zip(layout.names, layout.shapes, strict=True))
        )
    return Given(checks.checked_center(density, center), scales)


@dataclass(frozen=True)
class Host:
    """See ``pp_bounded._host.Host``. Hosts with the same ``binder`` share compiled code.

    ``strategy`` is an ``init_strategy``. Only placing and running chains needs the ``key``.
    """

    binder: Binder
    density: Density
    key: Any = None
    strategy: Any = None

    @classmethod
    def of(
        cls,
        model: sites.Model,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        key: Any = None,
        *,
        temperature: float = 1.0,
        binder: Binder | None = None,
    ) -> Self:
        binder = binder or Binder()
        return cls(binder, binder.model(model, args, kwargs, temperature), key)

    @property
    def constrained(self) -> list[str]:
        latent = self.density.structure.latent if self.density.structure else {}
        return [name for name, site in latent.items() if site.constrained]

    def setting(self) -> AbstractContextManager[Any]:
        return jax.enable_x64() if self.density.layout.dtype == np.float64 else nullcontext()

    @contextmanager
    def widened(self) -> Iterator[Self]:
        def wide(leaf: Any) -> Any:
            is_narrow = isinstance(leaf, jax.Array) and leaf.dtype == np.float32
            return leaf.astype(float) if is_narrow else leaf

        binder, target = Binder(), self.density.target
        with _in_float64():
            if target.structure is None:
                layout = replace(target.layout, dtype=np.dtype(float))
                density = replace(self.density, target=replace(target, layout=layout))
            else:
                args, kwargs = jax.tree.map(wide, self.density.arguments.unpack())
                density = binder.model(
                    target.function, args, kwargs, target.temperature, target.forward
                )
            yield replace(self, binder=binder, density=density)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(np.asarray(jax.random.key_data(self.key)))

    def to_numpy(self, nest: Any) -> Any:
        return jax.tree.map(np.array, nest)

    def identity(self, **settings: Any) -> dict[str, Any]:
        settings = {"key": self.key, "precision": jnp.result_type(float).name, **settings}
        return {name: _without_keys(value) for name, value in settings.items()}

    def probe(self) -> dict[str, np.ndarray]:
        def terms(density: Density, position: jax.Array) -> dict[str, jax.Array]:
            if density.plate is None:
                return density.site_terms(position, None)
            chunks = jax.lax.map(
                lambda number: density.potential(density.chunk(number), "rows")(position),
                jnp.arange(density.num_chunks),
            )
            return density.site_terms(position, density.chunk(0)) | {"all the rows": chunks}

        layout = self.density.layout
        position = jnp.asarray(probe_point(layout.size), layout.dtype)
        with full_precision():
            return jax.device_get(self.binder.jit("probe", terms)(self.density, position))

    def derived_key(self, key: Any, number: int) -> Any:
        return jax.random.fold_in(key, number)

    def _once(self, name: Any, make: Callable[[], T]) -> T:
        return self.binder.once((name, Constant(self.density), Constant(self.strategy)), make)

    def program(self) -> str:
        return lockstep.traced(self.density).digest()

    def batched(self, multiple: int) -> Batched:
        return self._once(multiple, lambda: lockstep.batched(self.density, multiple))

    def flattened(self, start: Any) -> np.ndarray:
        start = checks.checked_start(self.density, start, (), constrained=False)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(start)], dtype=float)

    def starts(self, defaults: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        draw = self._once("starts", lambda: lockstep.starter(self.density, self.strategy))
        words = generator.integers(2**32, size=(len(defaults), 1), dtype=np.uint32)
        return draw(defaults.astype(self.density.layout.dtype), words).astype(float)

    def examine(self, position: np.ndarray, *, usable: bool) -> None:
        density = self.density
        if usable and not (density.structure and (density.plate or density.structure.stateful)):
            return

        def findings(density: Density, position: jax.Array) -> checks.Findings:
            gradient = density.energy(position).gradient
            return checks.examine(density, None, position, gradient, every_row=True)

        position = position.astype(density.layout.dtype)
        checks.require(self.binder.jit("findings", findings)(density, position), jnp.zeros(()))

    def locate(self, options: Options, center: Any = None, start: np.ndarray | None = None) -> Mode:
        density, layout = self.density, self.density.layout
        if density.structure and density.structure.objection:
            raise ValueError(density.structure.objection)
        given = given_of(options, density, center)
        initial = None if start is None else layout.unflatten(start.astype(layout.dtype))
        inputs = density, given, Keys.of(self.key), initial
        stage = partial(locate, options, self.strategy)
        with full_precision(), np.errstate(all="ignore"):
            if derivatives.suits(density):
                return stage(self.binder, *inputs)[0]
            return self.binder.jit(("locate", options), partial(stage, None))(*inputs)[0]

    def laplace(self, curvature: Any = "auto", center: Any = None) -> Mode:
        """:meth:`locate`, for no chain. Hosts with one binder share what is traced for it."""
        options = self.binder.once(Constant(curvature), lambda: Options(curvature=curvature))
        return self.locate(options, center)

    def constrain(self, positions: np.ndarray) -> Sites:
        density = self.density
        positions = positions.astype(density.layout.dtype)
        stored = density.structure.stored_sizes if density.structure else ()
        if not self.constrained and len(stored) <= len(density.slices):
            return density.layout.split(positions)
        return self._once("stored", lambda: lockstep.constrainer(density))(positions)

    def unconstrain(self, draws: Sites) -> Sites:
        shape, name = jax.tree.leaves(draws)[0].shape[:2], "unconstrained_posterior"
        return simulation.over_draws(simulation.unconstrained, self.density, draws, shape, name)

    def completed(self, draws: Sites) -> Sites:
        return draws
