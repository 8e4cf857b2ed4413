"""Checks of values before sampling: made in compiled code, and raised outside it."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from pp_bounded._placement.findings import Findings, Flags, raise_for
from pp_bounded._placement.fit import FULL_HESSIAN
from pp_bounded._placement.mode_search import Mode
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.transition import Point

from . import sites
from .convolution import loop_safe
from .density import Density, Rows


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
    mode: Mode,
    center: jax.Array | None,
    start: jax.Array,
    position: jax.Array,
    point: Point,
    outside: jax.Array,
    *,
    tests_all_data: bool,
) -> Findings:
    """Look at the chain's first ``position``, and at the ``center`` and ``start`` it was given."""

    def not_finite(values: Flags) -> Flags:
        return {name: ~jnp.all(jnp.isfinite(value)) for name, value in values.items()}

    split, rows = density.layout.split, density.batch(jax.random.key(0))
    follows_batch = {}
    if density.plate is None:
        totals = _site_totals(density, position, None)
    else:
        # A pass over the data can cost a big net more than a whole chain that never needs one. A
        # bad row that is missed here still shows, as a divergence.
        whole = tests_all_data or density.layout.size <= FULL_HESSIAN
        chunks = jnp.arange(density.num_chunks if whole else min(density.num_chunks, 8))
        totals = jax.lax.map(lambda i: _site_totals(density, position, density.chunk(i)), chunks)
        pair = (rows, density.batch(jax.random.key(1)))
        shared = [_site_totals(density, position, batch, part="shared") for batch in pair]
        follows_batch = jax.tree.map(_differ, *shared)
    return Findings(
        bad_center={} if center is None else not_finite(split(center)),
        bad_start=not_finite(split(start)),
        bad_density=not_finite(totals),
        bad_gradient=not_finite(split(point.gradient)),
        random=_random_sites(density, position, rows),
        follows_batch=follows_batch,
        search=mode.search,
        curvature=mode.curvature,
        blame={name: jnp.max(part, initial=0) for name, part in split(mode.blame).items()},
        outside=outside,
    )


def require(options: Options, findings: Findings, guarded: jax.Array) -> jax.Array:
    """Raise for the first fault in any chain, and return ``guarded`` otherwise.

    Parallel chains are traced, so there the check is a callback on which ``guarded`` depends.
    That puts it before the first step; JAX wraps its error in one of its own.
    """

    def check(findings: Findings) -> np.ndarray:
        findings = jax.tree.map(np.asarray, findings)
        for chain in np.ndindex(np.shape(findings.search)):
            raise_for(options, jax.tree.map(itemgetter(chain), findings), "init_params")
        return np.zeros((), guarded.dtype)

    if not isinstance(findings.search, jax.core.Tracer):
        check(findings)
        return guarded
    zero = jax.ShapeDtypeStruct((), guarded.dtype)
    return guarded + jax.pure_callback(check, zero, findings, vmap_method="sequential")
