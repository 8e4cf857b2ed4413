"""Checks before sampling: of the names and shapes that the user gave, and then of values.

Those of values are made in compiled code, and raised outside it.
"""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from pp_bounded._arguments import check_names
from pp_bounded._placement.curvature import FULL_HESSIAN
from pp_bounded._placement.faults import Faults, check_region, refuse
from pp_bounded._refusals import FREE_SPACE, OWN_SPACE

from . import sites
from .convolution import loop_safe
from .density import Density, Rows
from .layout import Layout, as_array, check_sites

Flags = dict[str, Any]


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


class Findings(NamedTuple):
    """Faults of one chain's start. ``by_site`` has the kinds that ``refuse`` knows, in order."""

    by_site: list[dict[str, Flags]]
    region: Faults | None
    blame: Flags


def _site_totals(density: Density, position: jax.Array, rows: Rows | None, **choice: Any) -> Flags:
    def totals(position: jax.Array) -> Flags:
        return jax.tree.map(jnp.sum, density.site_terms(position, rows, **choice))

    return loop_safe(totals)(position)


def _differ(a: Any, b: Any) -> Any:
    return ~jnp.all(jnp.isclose(a, b, rtol=1e-6, atol=0, equal_nan=True))


def _random_sites(density: Density, position: jax.Array, rows: Rows | None) -> Flags:
    """Sites that change between two runs at one point, as under dropout or a learning BatchNorm."""
    structure = density.structure
    if structure is None or not structure.stateful:
        return {}
    first = sites.Repeatable(density.target.function, rows.indices if rows else None)
    trace = density.trace(position, rows, first)
    found = {}
    for name, initial in first.initial.items():
        pairs = zip(jax.tree.leaves(initial), jax.tree.leaves(trace[name]["value"]), strict=True)
        changes = [_differ(a, b) for a, b in pairs if jnp.issubdtype(a.dtype, jnp.number)]
        found[name] = jnp.any(jnp.asarray(changes))
    # A module's initial weights may depend on the key too, so they are held fixed.
    weights = {name: site["value"] for name, site in trace.items() if site["type"] == "param"}
    weights |= first.initial
    model = sites.Repeatable(density.target.function, first.indices, seed=1)
    again = _site_totals(density, position, rows, model=handlers.substitute(model, weights))
    return found | jax.tree.map(_differ, _site_totals(density, position, rows), again)


def examine(
    density: Density,
    faults: Faults | None,
    position: jax.Array,
    gradient: jax.Array,
    *,
    every_row: bool,
) -> Findings:
    """Look at the chain's first ``position``, and at the placement that it came from."""

    def not_finite(values: Flags) -> Flags:
        return {name: ~jnp.all(jnp.isfinite(value)) for name, value in values.items()}

    split, rows = density.layout.split, density.batch(jax.random.key(0))
    follows_batch = {}
    if density.plate is None:
        totals = _site_totals(density, position, None)
    else:
        # A pass over the data can cost a big net more than a whole chain that never needs one. A
        # bad row that is missed here still shows, as a divergence.
        whole = every_row or density.layout.size <= FULL_HESSIAN
        chunks = jnp.arange(density.num_chunks if whole else min(density.num_chunks, 8))
        totals = jax.lax.map(lambda i: _site_totals(density, position, density.chunk(i)), chunks)
        pair = (rows, density.batch(jax.random.key(1)))
        shared = [_site_totals(density, position, batch, part="shared") for batch in pair]
        follows_batch = jax.tree.map(_differ, *shared)
    center, start = (faults.center, faults.start) if faults else (None, position)
    by_site = {
        "bad_center": {} if center is None else not_finite(split(center)),
        "bad_start": not_finite(split(start)),
        "bad_density": not_finite(totals),
        "bad_gradient": not_finite(split(gradient)),
        "random": _random_sites(density, position, rows),
        "follows_batch": follows_batch,
    }
    # As a list, because JAX sorts a dict's keys.
    ordered = [{kind: flags} for kind, flags in by_site.items()]
    return region_findings(density, faults)._replace(by_site=ordered)


def region_findings(density: Density, faults: Faults | None) -> Findings:
    if faults is None:
        return Findings([], None, {})
    blame = {name: part.max(initial=0) for name, part in density.layout.split(faults.blame).items()}
    return Findings([], faults._replace(center=None, start=None, blame=None), blame)


def _raise_for(findings: Findings) -> None:
    for each in findings.by_site:
        for kind, flags in each.items():
            refuse(kind, (name for name, bad in flags.items() if bad), "init_params")
    if findings.region is not None:
        check_region(findings.region, findings.blame, "init_params")


def require(findings: Findings, guarded: jax.Array) -> jax.Array:
    """Raise for the first fault in any chain, and return ``guarded`` otherwise.

    Parallel chains are traced, so there the check is a callback on which ``guarded`` depends.
    That puts it before the first step; JAX wraps its error in one of its own.
    """

    def check(findings: Findings) -> np.ndarray:
        findings = jax.tree.map(np.asarray, findings)
        for chain in np.ndindex(jax.tree.leaves(findings)[0].shape):
            _raise_for(jax.tree.map(itemgetter(chain), findings))
        return np.zeros((), guarded.dtype)

    if not (leaves := jax.tree.leaves(findings)):
        return guarded
    if not isinstance(leaves[0], jax.core.Tracer):
        check(findings)
        return guarded
    zero = jax.ShapeDtypeStruct((), guarded.dtype)
    return guarded + jax.pure_callback(check, zero, findings, vmap_method="sequential")
