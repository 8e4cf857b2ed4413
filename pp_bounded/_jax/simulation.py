"""What a model says about draws: densities and simulated data, in blocks of bounded memory."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from pp_bounded._io.export import IMPROPER_PRIOR
from pp_bounded._memory import check_fits
from pp_bounded._progress import late_bar

from . import blocks, sites
from .binding import Binder
from .convolution import loop_safe
from .density import Density

_BLOCK_BYTES, _BLOCK_ROWS = 2**25, 4096

PerDraw = Callable[[Density, Any], sites.Values]


class _Unobserved(Messenger):
    """Draw the observed sites anew, in the shape of their observations."""

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and not sites.is_factor(msg):
            shape = jnp.broadcast_shapes(jnp.shape(msg["value"]), msg["fn"].shape())
            msg["fn"] = msg["fn"].expand(shape[: len(shape) - msg["fn"].event_dim])
            msg["value"], msg["is_observed"] = None, False


def _observed(density: Density, model: sites.Model, key: jax.Array | None) -> sites.Values:
    """The log densities of observed sites and factors or, with a ``key``, new observations."""
    structure, plate = density.structure, density.plate
    assert structure is not None
    axes: dict[str, int] = {}

    @loop_safe
    def on_rows(number: Any) -> sites.Values:
        run = sites.Repeatable(model, density.chunk(number).indices if plate else None)
        if key is not None:
            run = handlers.seed(_Unobserved(run), jax.random.fold_in(key, number))
        trace, found = sites.run(run, density.arguments), {}
        for name in structure.observed + (structure.factors if key is None else ()):
            site = trace[name]
            found[name] = sites.log_prob(site) if key is None else site["value"]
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
    found = {name: sites.log_prob(trace[name]) for name in scored + summed.sites}
    marginal = summed.marginal(jax.nn.logsumexp, found)
    return {name: marginal if name == summed.observed else found[name] for name in scored}


def predictive(density: Density, draw: tuple[sites.Values, jax.Array]) -> sites.Values:
    values, key = draw
    return _observed(density, _at(density, values), key)


def log_prior(density: Density, values: sites.Values) -> sites.Values:
    model = handlers.substitute(density.target.completed, values)
    trace = sites.run(sites.Repeatable(model), density.arguments)
    return {name: sites.log_prob(trace[name]) for name in values}


def unconstrained(density: Density, values: sites.Values) -> sites.Values:
    assert density.structure is not None
    free = sites.unconstrain(density.target.completed, density.arguments, values)
    return {name: free[name] for name, site in density.structure.latent.items() if site.constrained}


def prior(density: Density, key: jax.Array) -> sites.Values:
    model = handlers.seed(sites.Repeatable(density.target.function), key)
    try:
        trace = sites.run(model, density.arguments)
    except NotImplementedError as error:
        raise ValueError(IMPROPER_PRIOR) from error
    return {name: site["value"] for name, site in trace.items() if sites.is_latent(site)}


def _observed_sites(density: Density) -> dict[str, Any]:
    trace = sites.run(sites.filled(density.target.function, jax.random.key(0)), density.arguments)
    assert density.structure is not None
    return {name: trace[name] for name in density.structure.observed}


def observations(density: Density) -> sites.Values:
    """As the model was given them, with whatever stands under a mask."""
    return {name: site["value"] for name, site in _observed_sites(density).items()}


def unmasked(density: Density) -> sites.Values:
    return {name: sites.unmasked(site) for name, site in _observed_sites(density).items()}


def over_draws(
    function: PerDraw,
    density: Density,
    draws: Any,
    shape: tuple[int, int],
    name: str,
    binder: Binder | None = None,
) -> Mapping[str, np.ndarray]:
    """Apply ``function`` to each of ``draws``, whose leaves have the leading axes ``shape``."""
    count = math.prod(shape)
    draws = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[2:]), draws)
    first = jax.tree.map(lambda leaf: leaf[0], draws)
    outputs = jax.eval_shape(function, density, first)

    def size(tree: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    check_fits(count * size(outputs), f"The {name} of {count:,} draws", "Thin the draws first.")
    results = {n: np.empty((count, *leaf.shape), leaf.dtype) for n, leaf in outputs.items()}
    block = min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // (size(first) + size(outputs))))
    compiled = (binder or Binder()).jit(function, partial(blocks.mapped, function))
    for begin in late_bar(range(0, count, block), name):
        part, length = slice(begin, begin + block), min(block, count - begin)
        rows = jax.tree.map(lambda leaf, part=part: blocks.padded(leaf[part], block), draws)
        for site, values in compiled(density, rows, length).items():
            results[site][part] = np.asarray(values)[:length]
    return {site: values.reshape(shape + values.shape[1:]) for site, values in results.items()}
