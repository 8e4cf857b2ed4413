"""A NumPyro model at many points in one compiled call: gradients, stored sites and starts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from pp_bounded._ensemble.chains import Course, together
from pp_bounded._ensemble.lockstep import Batched, ByChain, first_width
from pp_bounded._sampler.backend import Backend, Energy, T
from pp_bounded._sampler.correction import Point

from . import sites
from .backend import JAX, full_precision
from .density import Density, gradient_of
from .noise import ROUGH, SharedNoise, roughly
from .programs import HOTTEST, ONCE, Program, on_cpu

_MICROSECONDS = 1.5e-4
"""Of a gradient on a CPU, for each number that the potential computes."""

_AT_ONCE = 1e8
"""The numbers that an accelerator computes in the time that it takes to launch a turn."""

_STARTS = 32


def _point(density: Density, *count: int) -> np.ndarray:
    return np.zeros((*count, density.layout.size), density.layout.dtype)


def traced(density: Density) -> Program:
    """The potential and its partial sums, on all the data or on one batch."""
    with full_precision():
        return Program(lambda x: density.sums(density.batch(jax.random.key(0)))(x), _point(density))


def _energies(forward: bool, sums: Callable[..., Any]) -> Callable[..., Any]:
    # As one array, because each that is fetched costs as much as a small model's gradients.
    return jax.vmap(lambda x: jnp.concat(gradient_of(sums, forward, has_aux=True)(x)))


_ENERGIES = {forward: partial(_energies, forward) for forward in (False, True)}


class _Lockstep(Backend):
    """See ``pp_bounded._ensemble.lockstep``."""

    shared = JAX

    def select(self, flag: Any, yes: T, no: T) -> T:
        return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), yes, no)

    def cond(self, flag: Any, yes: Callable[[], T], no: Callable[[], T]) -> T:
        return self.select(flag, yes(), no())

    def when(self, flag: Any, change: Callable[[T], T], value: T) -> T:
        return change(value)

    def put(self, array: jax.Array, row: Any, value: jax.Array) -> jax.Array:
        return array.at[row].set(value, unique_indices=True, mode="promise_in_bounds")

    def for_each(self, nest: T, like: jax.Array) -> T:
        """With each single number once for each chain, as a loop's state must have it."""
        return jax.tree.map(lambda x: x if jnp.ndim(x) else x + jnp.zeros_like(like), nest)


class _Traced(NamedTuple):
    """What a walk asks of a density that is not subsampled."""

    estimate: Callable[..., Energy]
    backend: Backend = _Lockstep(ByChain(jnp))
    plate: None = None


@cache
def _walking(dynamics: Any, forward: bool, shape: tuple[int, ...]) -> Callable[..., Any]:
    def transform(sums: Callable[..., Any]) -> Callable[..., Any]:
        each = jax.vmap(gradient_of(sums, forward, has_aux=True))
        density: Any = _Traced(lambda positions, _: Energy(*each(positions)[::-1]))

        def walk(course: Course, cell: Any, words: jax.Array) -> Any:
            def inside(positions: jax.Array) -> jax.Array:
                heights = jax.vmap(lambda peak: peak.height(jnp, positions))(cell[0])
                return cell[1][heights.argmax(axis=0)] > 0

            offsets = course.point.offset
            course = course._replace(falling=jnp.asarray(course.falling, bool))
            noise: Any = SharedNoise(words, np.uint32(0), offsets)
            rows = jnp.zeros(shape, offsets.dtype)
            return together(dynamics, density, course, noise, rows, cell and inside)

        return walk

    return transform


def _on_batches(density: Density, position: jax.Array, seed: jax.Array | None) -> jax.Array:
    if seed is None:
        return jnp.concat(density.energy(position)[::-1])
    rows = density.batch(jax.random.wrap_key_data(seed, impl="threefry2x32"))
    return jnp.concat(density.estimate(position, rows)[::-1])


def batched(density: Density, multiple: int) -> Batched:
    size, program = density.layout.size, traced(density)
    operations = program.operations() * (size if density.target.forward else 1)
    # An accelerator takes no longer for many chains than for one.
    cost = _MICROSECONDS * operations * (density.num_chunks if on_cpu() else 0.01)
    width = first_width(cost := cost + size / 10, multiple)
    points, on_all, on_batches = _point(density, width), None, None
    with full_precision():
        if density.plate is None:
            energies = _ENERGIES[density.target.forward]
            on_all = program.compiled(points, transform=energies, options=HOTTEST)
        else:
            seeds, each = np.zeros((width, 2), np.uint32), jax.vmap(partial(_on_batches, density))
            on_all = Program(lambda x: each(x, None), points).compiled(points)
            on_batches = Program(each, points, seeds).compiled(points, seeds)

    def evaluate(positions: np.ndarray, seeds: np.ndarray | None) -> Energy:
        count = len(positions)
        if on_batches is None or seeds is None:
            whole = (
                np.resize(positions, (-(-count // width) * width, size))
                if count % width
                else positions
            )
            parts = [on_all(part) for part in whole.reshape(-1, width, size)]
        else:
            parts = [on_batches(positions, seeds)]
        both = np.concatenate([np.asarray(part) for part in parts])[:count]
        return Energy(both[:, size:].astype(float), both[:, :size].astype(float))

    found = Batched.of(density, density.layout.shapes, evaluate, multiple, cost)
    if density.plate is not None:
        return found
    walks: dict[Any, Callable[..., Any]] = {}

    def compiled(dynamics: Any, course: Course, cell: Any, generator: Any, shape: Any) -> Any:
        course = course._replace(falling=bool(course.falling), patience=course.patience or np.inf)
        cell = cell and jax.tree.map(lambda *leaves: np.stack(leaves), *cell.peaks())
        given = jax.tree.map(lambda leaf: np.asarray(leaf, density.layout.dtype), (course, cell))
        inputs = *given, generator.integers(2**32, size=2, dtype=np.uint32)
        if (key := (dynamics, shape, str(jax.tree.map(np.shape, given)))) not in walks:
            transform = _walking(dynamics, density.target.forward, shape)
            with full_precision():
                walks[key] = program.compiled(*inputs, transform=transform)
        point, rows, _, turns = jax.device_get(walks[key](*inputs))
        return Point(*(part.astype(float) for part in point)), rows, int(turns)

    if on_cpu():
        return replace(found, compiled=compiled)
    widest = int(np.clip(_AT_ONCE / (operations + 30 * size), width, 4096))
    return replace(found, compiled=compiled, accelerated=True, widest=widest)


def _mapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """A loop compiles sooner on a CPU. On a GPU each of its turns would wait for the host."""
    if not on_cpu():
        return jax.vmap(function)
    return lambda *rows: jax.lax.map(lambda row: function(*row), rows)


def in_blocks(compiled: Callable[..., Any], block: int, *arrays: np.ndarray) -> Any:
    """What is compiled for ``block`` rows, on any number of them."""
    count, parts = len(arrays[0]), []
    for begin in range(0, count, block):
        rows = np.minimum(np.arange(begin, begin + block), count - 1)
        found = compiled(*(array[rows] for array in arrays))
        parts.append(jax.tree.map(lambda a, left=count - begin: np.asarray(a)[:left], found))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks), *parts)


def constrainer(density: Density) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """From rows of the unconstrained space to all that is stored of them."""
    block = int(np.clip(2**22 // density.stored_bytes(), 1, 1024))
    with full_precision():
        program = Program(lambda x: density.constrain(density.layout.unflatten(x)), _point(density))
        compiled = program.compiled(_point(density, block), transform=_mapped)
    return partial(in_blocks, compiled, block)


def starter(density: Density, strategy: Any) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """From default points and a random word for each, those of the strategy or the prior.

    A site whose prior cannot be drawn from keeps its default.
    """

    def start(default: jax.Array, word: jax.Array) -> jax.Array:
        free = density.layout.split(default)

        def from_prior(site: dict[str, Any]) -> Any:
            if not sites.is_latent(site):
                return None
            try:
                return site["fn"].sample(site["kwargs"]["rng_key"], site["kwargs"]["sample_shape"])
            except NotImplementedError:
                return biject_to(site["fn"].support)(free[site["name"]])

        key = jax.random.wrap_key_data(word, impl=ROUGH)
        model = handlers.seed(density.target.on_all_rows, key)
        model = handlers.substitute(model, substitute_fn=strategy or from_prior)
        values = roughly(lambda: sites.unconstrained_values(sites.run(model, density.arguments)))
        return density.layout.flatten(values)

    examples = _point(density, _STARTS), np.zeros((_STARTS, 1), np.uint32)
    program = Program(start, *(example[0] for example in examples))
    return partial(in_blocks, program.compiled(*examples, transform=_mapped, options=ONCE), _STARTS)
