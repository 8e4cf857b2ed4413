"""Checks of the names and shapes in ``center``, ``init_params`` and ``init_strategy``."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._arguments import check_names
from pp_bounded._sampler.refusals import FREE_SPACE, OWN_SPACE

from .density import Density
from .layout import Layout, as_array, check_sites


def layout_of_potential(center: Any, init_params: Any, chains: tuple[int, ...]) -> Layout:
    """A ``potential_fn`` takes its parameters' shapes from whichever of the two is given."""
    if center is None and init_params is None:
        raise ValueError("With a potential_fn, give init_params to run(), or center to the kernel.")
    name, values = ("center", center) if init_params is None else ("init_params", init_params)
    values = jax.tree.map(lambda leaf: as_array(name, leaf), values)
    layout = Layout.of(values, 0 if init_params is None else len(chains))
    if not layout.size:
        raise ValueError(f"{name} is empty, so there is nothing to sample.")
    return layout


def check_potential(density: Density) -> None:
    layout = density.layout
    vector = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    value = jax.eval_shape(lambda x: density.target.function(layout.unflatten(x)), vector)
    if getattr(value, "shape", None) != ():
        raise ValueError(f"potential_fn must return one number, not {value}. Sum it.")


def _like_layout(argument: str, values: Any, layout: Layout, chains: tuple[int, ...]) -> Any:
    values = jax.tree.map(lambda leaf: as_array(argument, leaf), values)
    found = [leaf.shape for leaf in jax.tree.leaves(values)]
    needed = [chains + shape for shape in layout.shapes]
    if jax.tree.structure(values) != layout.tree or found != needed:
        raise ValueError(
            f"{argument} has the structure {jax.tree.structure(values)} and shapes {found}, but "
            f"{layout.tree} and {needed} are needed. center and init_params must match, and with "
            "several chains init_params has a leading chain axis."
        )
    return values


def checked_center(density: Density, center: Any) -> Any:
    structure = density.structure
    if center is None:
        return None
    if structure is None:
        return _like_layout("center", center, density.layout, ())
    shapes = {name: site.shape for name, site in structure.latent.items()}
    values = check_sites("center", center, shapes, OWN_SPACE)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, density.layout.dtype), values)


def checked_start(
    density: Density, init_params: Any, chains: tuple[int, ...], *, constrained: bool
) -> Any:
    structure = density.structure
    if init_params is None:
        return None
    if structure is None:
        return _like_layout("init_params", init_params, density.layout, chains)
    shapes = {
        name: chains + (site.shape if constrained else site.free_shape)
        for name, site in structure.latent.items()
    }
    values = check_sites("init_params", init_params, shapes, FREE_SPACE)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, density.layout.dtype), values)


def check_strategy(density: Density, strategy: Any, siblings: Mapping[str, Any] | None) -> None:
    """``init_to_value`` itself passes over misspelt names and wrong shapes."""
    values = getattr(strategy, "keywords", {}).get("values")
    if not values or density.structure is None:
        return
    latent = density.structure.latent
    check_names("init_strategy", values, [*latent, *(siblings or ())])
    own = {name: value for name, value in values.items() if name in latent}
    shapes = {name: latent[name].shape for name in own}
    check_sites("init_strategy", own, shapes, OWN_SPACE)
