"""Checks of values before sampling: made in compiled code, and raised outside it."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from pp_bounded._fit import StartError, check_fit
from pp_bounded._jax import sites
from pp_bounded._jax.convolution import loop_safe
from pp_bounded._jax.density import Density, Rows
from pp_bounded._jax.mode import Mode
from pp_bounded._jax.transition import Point
from pp_bounded._options import Options

Flags = dict[str, Any]


class Findings(NamedTuple):
    """Faults of one chain's start, by site where they have one."""

    bad_center: Flags
    bad_start: Flags
    bad_density: Flags
    bad_gradient: Flags
    random: Flags
    follows_batch: Flags
    search: Any
    curvature: Any
    blame: Flags
    outside: Any


def _site_totals(density: Density, position: jax.Array, rows: Rows | None, **choice: Any) -> Flags:
    def totals(position: jax.Array) -> Flags:
        return jax.tree.map(jnp.sum, density.site_terms(position, rows, **choice))

    return loop_safe(totals)(position)


def _differ(a: Any, b: Any) -> Any:
    return ~jnp.all(jnp.isclose(a, b, rtol=1e-6, atol=0, equal_nan=True))


def _random_sites(density: Density, position: jax.Array, rows: Rows | None) -> Flags:
    """Sites that change between two runs at one point, as under dropout or a learning BatchNorm."""
    structure = density.target.structure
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
) -> Findings:
    """Look at the chain's first ``position``, and at the ``center`` and ``start`` it was given."""

    def not_finite(values: Flags) -> Flags:
        return {name: ~jnp.all(jnp.isfinite(value)) for name, value in values.items()}

    split, rows = density.layout.split, density.batch(jax.random.key(0))
    follows_batch = {}
    if density.plate is None:
        totals = _site_totals(density, position, None)
    else:
        chunks = jnp.arange(density.num_chunks)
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


_MESSAGES = {
    "bad_center": (
        "center is not finite, or not strictly inside the support, at {}. Give it in the model's "
        "own (constrained) space."
    ),
    "bad_start": (
        "The start is not finite, or not inside the support, at {}. Check init_params, which are "
        "unconstrained, and the values of init_strategy, which are not."
    ),
    "bad_density": (
        "The log density is NaN or infinite at the start, in {}. Look for NaN in the data, "
        "observations outside the support and invalid parameters, or give another start."
    ),
    "bad_gradient": (
        "The gradient is NaN or infinite at the start, with respect to {}. Look for a root or a "
        "norm at zero, or NaN in the unused branch of jnp.where, or give another start."
    ),
    "random": (
        "The density is not the same twice, at {}. Put dropout and BatchNorm in evaluation mode."
    ),
    "follows_batch": (
        "The density of {} depends on the mini-batch but lies outside the subsampled plate. Move "
        "it into the plate."
    ),
}


def _raise_for(options: Options, findings: Findings) -> None:
    for kind, message in _MESSAGES.items():
        if names := [name for name, bad in getattr(findings, kind).items() if bad]:
            raise StartError(message.format(", ".join(map(repr, names))))
    blame = {name: np.nan_to_num(value, nan=np.inf) for name, value in findings.blame.items()}
    culprits = [name for name, value in blame.items() if value >= 0.3 * max(blame.values())]
    check_fit(
        options, int(findings.search), int(findings.curvature), ", ".join(map(repr, culprits))
    )
    if findings.outside:
        raise StartError(
            "The start (init_params or init_strategy) lies outside the region. Leave it out to "
            "start at the centre, or widen beta or radius."
        )


def require(options: Options, findings: Findings, guarded: jax.Array) -> jax.Array:
    """Raise for the first fault in any chain, and return ``guarded`` otherwise.

    Parallel chains are traced, so there the check is a callback on which ``guarded`` depends.
    That puts it before the first step; JAX wraps its error in one of its own.
    """

    def check(findings: Findings) -> np.ndarray:
        findings = jax.tree.map(np.asarray, findings)
        for chain in np.ndindex(np.shape(findings.search)):
            _raise_for(options, jax.tree.map(itemgetter(chain), findings))
        return np.zeros((), guarded.dtype)

    if not isinstance(findings.search, jax.core.Tracer):
        check(findings)
        return guarded
    zero = jax.ShapeDtypeStruct((), guarded.dtype)
    return guarded + jax.pure_callback(check, zero, findings, vmap_method="sequential")
