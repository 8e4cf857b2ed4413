"""The chain as NumPyro sees it: with a key, named sites, and data that may change between runs.

A kernel is told neither the thinning nor the number of draws. It needs them to count gradients
and divergences between kept draws, and to refuse a run that cannot fit in memory. ``MCMC`` offers
no other way, so this module, and no other, looks for that object on the caller's stack and reads
its private attributes.
"""

import inspect
import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC

from pp_bounded._sampler.correction import Point
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.state import FIELDS, ChainState, Clock

from .backend import JAX, full_precision
from .density import Density
from .noise import Noise
from .programs import is_traced

_PACKED = 2048


class Call(NamedTuple):
    """A run's number of transitions and thinning, the draws that it stores, and sites left out.

    ``compiles`` says that NumPyro will compile its loop anew, whatever the state's form.
    """

    length: int = 0
    thinning: int = 1
    stored: int = 0
    dropped: tuple[str, ...] = ()
    progress_bar: bool = False
    mcmc: MCMC | None = None
    compiles: bool = False


def current_call() -> Call:
    """The run that is calling; under any other driver, one without end that keeps every draw."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "run" and isinstance(mcmc := frame.f_locals.get("self"), MCMC):
            stored = mcmc.num_chains * (mcmc.num_samples // mcmc.thinning)
            earlier = {math.prod(leaf.shape[:2]) for leaf in jax.tree.leaves(mcmc._states)}
            return Call(
                mcmc._collection_params["upper"],
                mcmc.thinning,
                stored if mcmc.postprocess_fn is None else 0,
                tuple(f.removeprefix("~z.") for f in frame.f_locals["extra_fields"]),
                mcmc.progress_bar,
                mcmc,
                not mcmc.progress_bar or earlier != {stored},
            )
        frame = frame.f_back
    return Call()


def arguments_of(mcmc: MCMC) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model arguments of the last run."""
    return mcmc._args, mcmc._kwargs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain(ChainState):
    """``z`` is the position in the unconstrained space, by site."""

    z: Any
    rng_key: jax.Array


@dataclass(frozen=True)
class _Place:
    """Where a leaf lies: from ``begin`` in the vector of this ``number``, or alone if None."""

    number: int
    begin: int | None
    shape: tuple[int, ...]
    dtype: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundedMALAState:
    """A ``Chain``, whose attributes it has, with its small arrays end to end in two vectors.

    With its bar, ``MCMC`` returns to Python after each draw. Each array that passes then costs
    more than a small model's gradient, and a chain has some sixty.
    """

    arrays: tuple[jax.Array, ...]
    form: Any = field(metadata={"static": True})
    places: tuple[_Place, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, chain: Chain) -> "BoundedMALAState":
        (leaves, form), lead = jax.tree.flatten(chain), np.shape(chain.distance)
        xp: Any = jnp if is_traced(chain) else np
        kinds, alone, places = (chain.distance.dtype, np.int32), list[Any](), []
        packed: tuple[list[Any], ...] = [], []
        for leaf in leaves:
            shape, number = leaf.shape[len(lead) :], int(leaf.dtype != kinds[0])
            if math.prod(shape) > _PACKED or leaf.dtype not in (*kinds, np.bool_):
                places.append(_Place(2 + len(alone), None, shape, leaf.dtype))
                alone.append(leaf)
                continue
            begin = sum(part.shape[-1] for part in packed[number])
            places.append(_Place(number, begin, shape, leaf.dtype))
            packed[number].append(xp.asarray(leaf).astype(kinds[number]).reshape(*lead, -1))
        vectors = [xp.concatenate(parts, axis=-1) for parts in packed]
        return cls(
            (*(vectors if xp is jnp else map(jax.device_put, vectors)), *alone), form, (*places,)
        )

    def _read(self, place: _Place) -> jax.Array:
        array = self.arrays[place.number]
        if place.begin is None:
            return array
        span = np.s_[..., place.begin : place.begin + math.prod(place.shape)]
        shape = array.shape[:-1] + place.shape
        if is_traced(array):
            return array[span].reshape(shape).astype(place.dtype)
        # Outside compiled code, JAX would compile each slice.
        part = np.asarray(array)[span].reshape(shape).astype(place.dtype)
        return jax.device_put(part, array.sharding if getattr(array, "committed", 0) else None)

    @property
    def chain(self) -> Chain:
        return self.form.unflatten(map(self._read, self.places))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "form" not in vars(self):
            raise AttributeError(name)
        return jax.tree.map(self._read, getattr(self.form.unflatten(self.places), name))

    def __getitem__(self, name: str) -> NoReturn:
        """``MCMC`` tries this for one of its ``extra_fields`` that is not an attribute."""
        raise ValueError(
            f"BoundedMALA has no field {name!r}, so remove it from extra_fields. These are always "
            f"collected: {', '.join(FIELDS)}."
        )

    def _replace(self, *, rng_key: jax.Array) -> "BoundedMALAState":
        """Begin a new run. ``MCMC`` calls this, and nothing else, before it continues a chain."""
        call, chain = current_call(), self.chain
        clock, lead = chain.clock, np.shape(chain.distance)
        clock = clock._replace(
            remaining=np.full(lead, call.length, np.int32),
            thinning=np.full(lead, call.thinning, np.int32),
            stale=np.ones(lead, bool),
        )
        chain = replace(chain, rng_key=rng_key, clock=clock)
        known = call.compiles and not is_traced(clock)
        over = known and np.all(np.asarray(clock.done) >= np.asarray(clock.num_warmup))
        return self.of(chain.warmed_up() if over else chain)


def refresh(density: Density, state: Chain) -> Chain:
    """Recompute what the state caches, for data that may have changed."""
    settle = state.dynamics.correction.settle
    point = settle(density, state.region, state.point.offset, state.rng_key)
    energy = jnp.sum(point.terms) * density.temperature
    return replace(state, point=point._replace(slack=state.point.slack), potential_energy=energy)


def _resume(density: Density, state: Chain, stale: jax.Array) -> tuple[Point, jax.Array]:
    """The point to go on from, and whether the data is no longer what the region was built on."""

    def recompute() -> tuple[Point, jax.Array]:
        point = refresh(density, state).point
        if density.plate is not None and not state.dynamics.correction.sees_all_data:
            return point, state.data_changed
        old = state.point.terms
        rounding = 1e3 * jnp.finfo(old.dtype).eps * (1 + jnp.linalg.norm(old))
        changed = ~(jnp.linalg.norm(point.terms - old) <= rounding)
        # On the same data, keep the old values to the last bit, as an unbroken run would.
        return JAX.select(changed, point, state.point), state.data_changed | changed

    return jax.lax.cond(stale, recompute, lambda: (state.point, state.data_changed))


def _advance(sampler: Sampler, density: Density, state: Chain, clock: Clock) -> Chain:
    layout = density.layout
    key, noise = Noise.draw(state.rng_key, layout.size, layout.dtype)
    # Mini-batch noise is far above that of a fast product.
    with full_precision() if sampler.correction == "full" else nullcontext():
        state = sampler.step(density, replace(state, rng_key=key), clock, noise)
        return replace(state, z=layout.unflatten(state.position))


def step(sampler: Sampler, density: Density, state: Chain) -> Chain:
    """Advance one chain, or a batch of them, on data that may have changed."""

    def advance(state: Chain, clock: Clock) -> Chain:
        with full_precision():
            point, data_changed = _resume(density, state, clock.stale)
        state = replace(state, point=point, data_changed=data_changed)
        return _advance(sampler, density, state, clock)

    if not state.distance.ndim:
        return advance(state, state.clock)
    return jax.vmap(advance, (0, None))(state, jax.tree.map(lambda a: a[0], state.clock))
