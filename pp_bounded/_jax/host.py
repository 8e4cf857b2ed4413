"""NumPyro as a ``Host``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._host import Collect, Sites
from pp_bounded._placement.mode_search import Mode
from pp_bounded._placement.placement import Origin, Placement, around
from pp_bounded._run.driver import Chain, Codec
from pp_bounded._run.fingerprint import probe_point
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Record, joined
from pp_bounded._sampler.metric import given_scales
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.scale import Scale
from pp_bounded._sampler.state import Clock

from . import blocks, chain, checks, eager, leaves, simulation, sites, start
from .backend import full_precision
from .binding import Binder
from .density import Density
from .layout import named_leaves
from .noise import derived

_BLOCK, _DRAWS = 64, 2048


def given_of(options: Options, density: Density, center: Any) -> start.Given:
    layout, scales = density.layout, None
    if not isinstance(options.curvature, str):
        scales = given_scales(
            options.curvature, dict(zip(layout.names, layout.shapes, strict=True))
        )
    return start.Given(checks.checked_center(density, center), scales)


def first_clock(num_warmup: int, length: int, thinning: int) -> Clock:
    return Clock._make([*np.array([0, num_warmup, length, thinning], np.int32), np.False_])


def describe(sampler: Sampler, state: chain.BoundedMALAState) -> str:
    # A progress bar asks at every step, and this takes a fraction of device_get's time.
    averages = state.averages._replace(means=np.asarray(state.averages.means))
    return ", ".join(map("=".join, sampler.progress(state.step_size.item(), averages).items()))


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

    def for_mode(self, number: int, **keywords: Any) -> Self:
        density, target = self.density, self.density.target
        if keywords:
            args, kwargs = density.arguments.unpack()
            density = self.binder.model(
                target.function, args, kwargs | keywords, target.temperature, target.forward
            )
        return replace(self, density=density, key=derived(self.key, number)[0])

    def setting(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(np.asarray(jax.random.key_data(self.key)))

    def derived_key(self, key: Any, number: int) -> Any:
        return jax.random.fold_in(key, number)

    def to_numpy(self, nest: Any) -> Any:
        return jax.tree.map(np.array, nest)

    def identity(self, **settings: Any) -> dict[str, Any]:
        settings = {"key": self.key, "precision": jnp.result_type(float).name, **settings}
        return {name: leaves.without_keys(value) for name, value in settings.items()}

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
        # Compiled anew, since a cache would hold what the model closed over before.
        return jax.device_get(jax.jit(terms)(self.density, position))

    @property
    def _eager(self) -> Binder | None:
        return self.binder if eager.suits(self.density) else None

    def _stage(self, name: Any, stage: Callable[..., Any], *inputs: Any, eagerly: bool) -> Any:
        with full_precision(), np.errstate(all="ignore"):
            if not eagerly:
                return self.binder.jit(name, partial(stage, None))(self.density, *inputs)
            return stage(self.binder, self.density, *inputs)

    def _located(self, options: Options, center: Any, initial: Any) -> tuple[Mode, Origin]:
        density = self.density
        if density.structure and density.structure.objection:
            raise ValueError(density.structure.objection)
        given = given_of(options, density, center)
        initial = checks.checked_start(density, initial, (), constrained=False)
        name = ("locate", options.curvature if given.scales is None else None, options.bounded)
        stage = partial(start.locate, options, self.strategy)
        keys = start.Keys.of(self.key)
        return self._stage(name, stage, given, keys, initial, eagerly=eager.suits(density))

    def locate(self, options: Options, center: Any = None, start: Any = None) -> Mode:
        return eager.to_device(self._located(options, center, start)[0], self.density.layout.dtype)

    def place(
        self, options: Options, center: Any = None, start: Any = None, *, starting: bool = False
    ) -> Placement:
        chosen = starting and (start is not None or self.strategy is not None)
        density = eager.density_for(self.density, self._eager)
        with np.errstate(all="ignore"):
            placement = around(
                options, density, *self._located(options, center, start), chosen=chosen
            )
        return eager.to_device(placement, self.density.layout.dtype)

    @contextmanager
    def chain(
        self, sampler: Sampler, placement: Placement, schedule: Schedule, number: int, count: int
    ) -> Iterator[Chain]:
        keys, dtype = start.Keys.of(self.key), self.density.layout.dtype
        keys = keys._replace(chain=derived(keys.chain, number)[0])
        clock = first_clock(schedule.num_warmup, schedule.length, schedule.thinning)
        # A shape of another kind than a Scale may compute with JAX itself.
        eagerly = eager.suits(self.density) and type(placement.region.shape) is Scale
        placement = eager.to_device(placement, dtype)
        inputs = (jax.device_get(placement) if eagerly else placement), clock, keys
        stage = partial(start.init, sampler)
        state, findings = self._stage(("init", sampler), stage, *inputs, eagerly=eagerly)
        checks.require(findings, state.point.slack)
        # Copies, because the chain gives its state's buffers away, and may do so only once.
        state = jax.tree.map(
            lambda leaf: jax.device_put(leaf, may_alias=False), eager.to_device(state, dtype)
        )
        steps = self.binder.jit(("steps", sampler), partial(chain.steps, sampler), donate_argnums=1)

        def advance(state: chain.BoundedMALAState, count: int) -> chain.BoundedMALAState:
            return steps(self.density, state, np.int32(count))

        yield Chain(state, advance, partial(describe, sampler), leaves.CODEC)

    @property
    def codec(self) -> Codec:
        return leaves.CODEC

    def collector(self, sampler: Sampler, like: Any) -> Collect:
        density, wide = self.density, jax.enable_x64.value
        size = min(max(2**21 // density.stored_bytes(), 1), _DRAWS)
        draws = self.binder.jit(("draws", sampler), partial(chain.draws, sampler, size))
        # Compiled here, because NumPyro's handlers cannot trace in several threads at once.
        compiled = draws.lower(density, like, np.int32(0)).compile()

        def collect(state: Any, count: int) -> tuple[Any, Record]:
            records = []
            with jax.enable_x64(wide):
                for begin in range(0, count, size):
                    length = min(size, count - begin)
                    state, rows = compiled(density, state, np.int32(length))
                    records.append(jax.tree.map(lambda a, n=length: np.asarray(a)[:n], rows))
            return state, joined(records, 0)

        return collect

    def values(self, state: Any) -> dict[str, Any]:
        if self.density.structure is None:
            return named_leaves(state.z)
        return dict(self.binder.jit("constrain", Density.constrain)(self.density, state.z))

    def position(self, state: Any) -> np.ndarray:
        return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(state.z)])

    def energies(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        layout = self.density.layout
        compiled = self.binder.jit("energies", partial(blocks.mapped, Density.energy))
        size = min(_BLOCK, max(2**22 // layout.size, 1))
        potential, gradient = np.empty(len(positions)), np.empty(positions.shape)
        for begin in range(0, len(positions), size):
            rows = slice(begin, begin + size)
            block, count = blocks.padded(positions[rows], size), len(positions[rows])
            terms, slopes = jax.device_get(
                compiled(self.density, block.astype(layout.dtype), count)
            )
            potential[rows], gradient[rows] = terms[:count].sum(1, float), slopes[:count]
        return potential, gradient

    def constrain(self, positions: np.ndarray) -> Sites:
        def own_space(density: Density, position: jax.Array) -> sites.Values:
            values = density.constrain(density.layout.unflatten(position))
            return {name: values[name] for name in density.layout.names}

        compiled = self.binder.jit("centers", jax.vmap(own_space, in_axes=(None, 0)))
        return jax.device_get(compiled(self.density, positions))

    def _over_draws(self, function: simulation.PerDraw, draws: Any, name: str) -> Sites:
        shape = jax.tree.leaves(draws)[0].shape[:2]
        return simulation.over_draws(function, self.density, draws, shape, name, self.binder)

    def unconstrain(self, draws: Sites) -> Sites:
        return self._over_draws(simulation.unconstrained, draws, "unconstrained_posterior")

    def completed(self, draws: Sites) -> Sites:
        return draws

    def log_likelihood(self, draws: Sites) -> Sites:
        return self._over_draws(simulation.log_likelihood, draws, "log_likelihood")
