"""What a model says about draws: densities and simulated data, in blocks of bounded memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from pp_bounded._host import Sites, Stream
from pp_bounded._io.simulated import Outline
from pp_bounded._memory import check_fits
from pp_bounded._progress import late_bar

from . import sites
from .backend import compiler_sharded
from .convolution import loop_safe
from .density import Density
from .programs import Program

_BLOCK_BYTES, _BLOCK_ROWS = 2**25, 4096

PerDraw = Callable[[Any, Any], sites.Values]


class Intercepting(Messenger):
    """Shows each sample site to a function, which may change it."""

    def __init__(self, change: Callable[[Any], None], fn: sites.Model | None = None) -> None:
        super().__init__(fn)
        self.change = change

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample":
            self.change(msg)


def _unobserve(site: Any) -> None:
    """Have an observed site drawn anew, in the shape of its observations."""
    if site["is_observed"] and not sites.is_factor(site):
        shape = jnp.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
        site["fn"] = site["fn"].expand(shape[: len(shape) - site["fn"].event_dim])
        site["value"], site["is_observed"] = None, False


def _scale(site: Mapping[str, Any], plate: Any = None) -> Any:
    """What ``handlers.scale`` gave a site, without the factor of a subsampled ``plate``."""
    scale = 1 if site["scale"] is None else site["scale"]
    batches = [f.size for f in site["cond_indep_stack"] if plate and f.name == plate.name]
    return scale / (plate.size / batches[0]) if batches else scale


def _log_density(site: Mapping[str, Any], plate: Any = None) -> Any:
    return _scale(site, plate) * sites.log_prob(site)


def _observed(density: Density, model: sites.Model, key: jax.Array | None) -> sites.Values:
    """The log densities of observed sites and factors or, with a ``key``, new observations."""
    structure, plate = density.structure, density.plate
    assert structure is not None
    axes: dict[str, int] = {}

    @loop_safe
    def on_rows(number: Any) -> sites.Values:
        run = sites.Repeatable(model, density.chunk(number).indices if plate else None)
        if key is not None:
            run = handlers.seed(Intercepting(_unobserve, run), jax.random.fold_in(key, number))
        trace, found = sites.run(run, density.arguments), {}
        for name in structure.observed + (structure.factors if key is None else ()):
            site = trace[name]
            found[name] = _log_density(site, plate) if key is None else site["value"]
            for frame in site["cond_indep_stack"]:
                if plate and frame.name == plate.name:
                    axes[name] = frame.dim - (0 if key is None else site["fn"].event_dim)
        return found

    if plate is None:
        return on_rows(0)
    chunks = jax.lax.map(on_rows, jnp.arange(density.num_chunks))

    def joined(name: str) -> jax.Array:
        rows = jnp.moveaxis(chunks[name], axes[name], 1)
        return jnp.moveaxis(rows.reshape(-1, *rows.shape[2:])[: plate.size], 0, axes[name])

    return {name: joined(name) if name in axes else chunks[name][0] for name in chunks}


def _at(density: Density, values: sites.Values) -> sites.Model:
    return handlers.substitute(density.target.function, values)


def log_likelihood(density: Density, values: sites.Values) -> sites.Values:
    structure = density.structure
    assert structure is not None
    if (summed := structure.enumeration) is None:
        return _observed(density, _at(density, values), None)
    trace = sites.run_enumerated(
        sites.Repeatable(_at(density, values)), density.arguments, summed.nesting
    )
    scored = structure.observed + structure.factors
    found = {name: _log_density(trace[name]) for name in scored + summed.sites}
    marginal = summed.marginal(jax.nn.logsumexp, found)
    return {name: marginal if name == summed.observed else found[name] for name in scored}


def predictive(density: Density, draw: tuple[sites.Values, jax.Array]) -> sites.Values:
    values, key = draw
    return _observed(density, _at(density, values), key)


def log_prior(density: Density, values: sites.Values) -> sites.Values:
    model = handlers.substitute(density.target.completed, values)
    trace = sites.run(sites.Repeatable(model), density.arguments)
    return {name: _log_density(trace[name]) for name in values}


def unconstrained(density: Density, values: sites.Values) -> sites.Values:
    assert density.structure is not None
    free = sites.unconstrain(density.target.completed, density.arguments, values)
    return {name: free[name] for name, site in density.structure.latent.items() if site.constrained}


def _fill_if_flat(site: Any) -> None:
    if site["value"] is not None:
        return
    parts = sites._wrappers(site["fn"])
    masked = any(getattr(part, "_mask", True) is False for part in parts)
    if masked or isinstance(parts[-1], dist.ImproperUniform) or sites.why_undrawn({"": site}):
        site["value"] = jnp.full(site["fn"].shape(site["kwargs"]["sample_shape"]), jnp.nan)


def prior(density: Density, key: jax.Array) -> sites.Values:
    assert density.structure is not None
    model = Intercepting(_fill_if_flat, density.target.on_all_rows)
    trace = sites.run(handlers.seed(model, key), density.arguments)
    return {
        name: site["value"]
        for name, site in trace.items()
        if name in density.structure.latent or _kind(site) == "deterministic"
    }


def observations(density: Density) -> tuple[sites.Values, sites.Values]:
    assert density.structure is not None
    trace = sites.run(sites.filled(density.target.function, jax.random.key(0)), density.arguments)
    observed = {name: trace[name] for name in density.structure.observed}
    scales = {
        name: jnp.asarray(_scale(site))[(..., *[None] * site["fn"].event_dim)]
        for name, site in observed.items()
    }
    values = {name: sites.unmasked(site) for name, site in observed.items()}
    return values, scales


def _parts(density: Density, position: jax.Array) -> jax.Array:
    """The potential of the likelihood, and then that of each latent site's prior."""
    terms = {name: values.sum() for name, values in density.site_terms(position, None).items()}
    priors = [terms.pop(name) + terms.pop(f"_{name}_log_det", 0) for name in density.layout.names]
    return jnp.stack([sum(terms.values()), *priors])


def _derivatives(parts: Callable[[Any], jax.Array]) -> Callable[[Any], Any]:
    """One part at a time, which compiles in half the time that all at once would."""

    def both(position: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradient = jax.grad(lambda position: parts(position) @ weights)
        return gradient(position), jax.jacfwd(gradient)(position)

    def at(position: jax.Array) -> Any:
        return jax.lax.map(partial(both, position), jnp.eye(jax.eval_shape(parts, position).size))

    return partial(jax.lax.map, at)


@dataclass(frozen=True)
class Simulator:
    """See ``pp_bounded._io.simulated.Simulator``."""

    host: Any

    def _over_draws(self, function: PerDraw, draws: Any, name: str) -> Sites:
        shape = jax.tree.leaves(draws)[0].shape[:2]
        return over_draws(function, self.host.density, draws, shape, name)

    def observations(self) -> tuple[Sites, Sites]:
        return jax.device_get(self.host.binder.jit("scaled", observations)(self.host.density))

    def log_likelihood(self, draws: Sites) -> Sites:
        return self._over_draws(log_likelihood, draws, "log_likelihood")

    def log_prior(self, draws: Sites) -> Sites:
        return self._over_draws(log_prior, draws, "log_prior")

    def predictive(self, draws: Sites, stream: Stream, name: str) -> Sites:
        shape = jax.tree.leaves(draws)[0].shape[:2]
        return self._over_draws(predictive, (draws, _keys(stream, shape)), name)

    def prior(self, count: int, stream: Stream) -> Sites:
        return self._over_draws(prior, _keys(stream, (1, count)), "prior")

    def derivatives(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions = positions.astype(self.host.density.layout.dtype)
        program = Program(partial(_parts, self.host.density), positions[0])
        return jax.device_get(program.compiled(positions, transform=_derivatives)(positions))


def _keys(stream: Stream, shape: tuple[int, ...]) -> np.ndarray:
    """A raw key for each draw, whichever window it is simulated in. NumPy need not compile."""
    generator = np.random.default_rng([stream.number, *jax.random.key_data(stream.key).tolist()])
    length = shape[1] if stream.window is None else stream.length
    keys = generator.integers(2**32, size=(shape[0], length, 2), dtype=np.uint32)
    return keys[:, stream.window or slice(None)]


def placed(arguments: Any) -> Any:
    """With any sharding left to the compiler, so that a model can index them."""
    return compiler_sharded(arguments)


def host_of(model: sites.Model, args: Any, kwargs: Any, key: Any = None) -> Any:
    # Here, because the host imports this module.
    from .host import Host

    return Host.of(model, args, kwargs, key)


def _kind(site: Mapping[str, Any]) -> str | None:
    if site["type"] == "deterministic" and hasattr(site["value"], "shape"):
        return "deterministic"
    if site["type"] != "sample" or sites.is_factor(site):
        return None
    return (
        "observed" if site["is_observed"] else "continuous" if sites.is_latent(site) else "discrete"
    )


def outline(model: sites.Model, args: Any, kwargs: Any) -> dict[str, Outline]:
    found = {}

    def look() -> None:
        trace = handlers.trace(sites.filled(model, jax.random.key(0))).get_trace(*args, **kwargs)
        for name, site in trace.items():
            if kind := _kind(site):
                joint = 0 if kind == "deterministic" else sites._wrappers(site["fn"])[-1].event_dim
                found[name] = Outline(kind, jnp.shape(site["value"]), joint, sites._dims(site))

    jax.eval_shape(look)
    return found


def predictions(
    model: sites.Model, args: Any, kwargs: Any, draws: Sites, names: list[str], stream: Stream
) -> Sites:
    """The named sites, with ``draws`` as the first entries of their own sites."""

    def one(_: None, draw: tuple[sites.Values, jax.Array]) -> sites.Values:
        values, key = draw

        def complete(site: Any) -> None:
            _unobserve(site)
            given = values.get(site["name"])
            # A scan goes on by itself where the given values end.
            if given is None or site.get("_control_flow_done") or given.shape == site["fn"].shape():
                return
            fresh = site["fn"].sample(jax.random.fold_in(key, sorted(values).index(site["name"])))
            site["value"] = fresh.at[tuple(map(slice, given.shape))].set(given)

        run = Intercepting(complete, sites.Repeatable(handlers.substitute(model, values)))
        seeded = handlers.seed(run, jax.random.fold_in(key, len(values)))
        trace = handlers.trace(seeded).get_trace(*args, **kwargs)
        return {name: trace[name]["value"] for name in names}

    shape = jax.tree.leaves(draws)[0].shape[:2]
    return over_draws(one, None, (draws, _keys(stream, shape)), shape, "predictions")


def over_draws(
    function: PerDraw,
    density: Density | None,
    draws: Any,
    shape: tuple[int, int],
    name: str,
) -> Mapping[str, np.ndarray]:
    """Apply ``function`` to each of ``draws``, whose leaves have the leading axes ``shape``."""
    count = math.prod(shape)
    draws = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[2:]), draws)
    first = jax.tree.map(lambda leaf: leaf[0], draws)
    # One draw's program, so that the numbers in it are inputs, and other priors share its code.
    program = Program(partial(function, density), first)
    outputs = program.shapes

    def size(tree: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    check_fits(count * size(outputs), f"The {name} of {count:,} draws", "Thin the draws first.")
    results = {n: np.empty((count, *leaf.shape), leaf.dtype) for n, leaf in outputs.items()}
    block = min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // (size(first) + size(outputs) + 1)))
    like = jax.tree.map(itemgetter(np.zeros(block, int)), draws)
    compiled = program.compiled(like, np.int32(block), transform=_for_first_rows)
    for begin in late_bar(range(0, count, block), name):
        length = min(block, count - begin)
        rows = jax.tree.map(itemgetter(begin + np.minimum(np.arange(block), length - 1)), draws)
        for site, values in compiled(rows, np.int32(length)).items():
            results[site][begin : begin + length] = np.asarray(values)[:length]
    return {site: values.reshape(shape + values.shape[1:]) for site, values in results.items()}


def _for_first_rows(function: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """``function`` for the first ``count`` rows of a block. One program serves any count."""

    def mapped(block: Any, count: Any) -> Any:
        def at(row: Any) -> Any:
            return function(jax.tree.map(itemgetter(row), block))

        def fill(row: jax.Array, rows: Any) -> Any:
            return jax.tree.map(lambda rows, one: rows.at[row].set(one), rows, at(row))

        size, like = len(jax.tree.leaves(block)[0]), jax.eval_shape(at, 0)
        blank = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), like)
        return jax.lax.fori_loop(0, count, fill, blank)

    return mapped
