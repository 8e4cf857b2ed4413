"""A NumPyro model and JAX's settings, for a checkpoint's fingerprint."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._run.fingerprint import probe_point
from pp_bounded._sampler.options import Options

from .density import Density
from .leaves import without_keys


def _terms(density: Density, position: jax.Array) -> dict[str, jax.Array]:
    if density.plate is None:
        return density.site_terms(position, None)
    first = density.site_terms(position, density.chunk(0))
    chunks = jax.lax.map(
        lambda number: density.potential(density.chunk(number), "rows")(position),
        jnp.arange(density.num_chunks),
    )
    return first | {"all the rows": chunks}


def probe(density: Density) -> dict[str, Any]:
    """Each site's log densities at a fixed point. They show data that the model closes over."""
    position = jnp.asarray(probe_point(density.layout.size), density.layout.dtype)
    # Through a function of its own, since JAX's cache would hold what a model closed over before.
    return jax.device_get(jax.jit(lambda *both: _terms(*both))(density, position))


def settings_of(key: jax.Array, **settings: Any) -> dict[str, Any]:
    """The settings with their keys as integers, and those of JAX on which draws depend."""
    return {
        "key": jax.random.key_data(key),
        "precision": jnp.result_type(float).name,
        **{name: without_keys(value) for name, value in settings.items()},
    }


def options_of(options: Options) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}


def output_of(request: Any) -> dict[str, Any]:
    """The keywords that choose groups and labels."""
    return {name: value for name, value in vars(request).items() if name != "key"}
