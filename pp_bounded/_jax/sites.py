"""What a NumPyro model is made of, and ways to run it."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_feasible
from numpyro.infer.util import _validate_model, constrain_fn
from numpyro.primitives import _PYRO_STACK, Messenger

from pp_bounded import _enumeration as enumeration
from pp_bounded._enumeration import Enumeration, Term
from pp_bounded._refusals import latent_in_plate, only_plate, undrawn
from pp_bounded._sampler.backend import Plate

from .arguments import Arguments
from .programs import dependents

Model = Callable[..., Any]
Values = dict[str, Any]


class Latent(NamedTuple):
    """A latent site's shape in the model's own space and in the unconstrained one."""

    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    constrained: bool


@dataclass(frozen=True, eq=False)
class Structure:
    """The facts about a model that do not depend on the values of its data."""

    latent: Mapping[str, Latent]
    observed: tuple[str, ...]
    factors: tuple[str, ...]
    enumeration: Enumeration | None
    plate: Plate | None
    objection: str | None
    num_terms: int
    undrawn: str | None
    fixed_weights: tuple[str, ...]
    stateful: bool
    stored_sizes: Mapping[str, int]
    dims: Mapping[str, tuple[str | None, ...]]

    def warn_of_omissions(self) -> None:
        enumeration.warn_of_hidden(self.enumeration)
        if self.fixed_weights:
            warnings.warn(
                f"These parameters are not sampled and keep their initial values: "
                f"{', '.join(self.fixed_weights)}. To sample them, give them a prior; with a "
                "random_*_module, check the spelling of the prior's keys.",
                stacklevel=2,
            )


class Repeatable(Messenger):
    """Make a model a function of its latent values: fix its subsample and its own keys.

    Without ``indices``, subsampled plates take all their rows.
    """

    def __init__(self, fn: Model, indices: Any = None, seed: int = 0) -> None:
        super().__init__(fn)
        self.indices, self.seed = indices, seed
        self.drew_key = False
        self.initial: Values = {}

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"], self.drew_key = jax.random.key(self.seed), True
        elif msg["type"] == "plate" and msg["value"] is None:
            size, batch_size = msg["args"]
            # Concrete even while ArviZ traces the model, so that it can index NumPy data.
            with jax.ensure_compile_time_eval():
                indices = jnp.arange(size) if self.indices is None else self.indices
            msg["value"], msg["args"] = indices, (size, indices.shape[0])
            msg["batch_size"] = batch_size

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] == "mutable":
            # A copy of the container, which the model updates in place.
            self.initial.setdefault(msg["name"], jax.tree.map(lambda leaf: leaf, msg["value"]))


def filled(model: Model, key: Any, strategy: Any = init_to_feasible) -> Model:
    """The model on all its data, with latent sites taken from an initialisation strategy."""
    model = model if isinstance(model, Repeatable) else Repeatable(model)
    return handlers.substitute(handlers.seed(model, key), substitute_fn=strategy)


def run(model: Model, arguments: Arguments) -> dict[str, Any]:
    args, kwargs = arguments.unpack()
    return handlers.trace(model).get_trace(*args, **kwargs)


def enumerated(model: Model, nesting: int) -> Model:
    """The model in which each discrete site takes all its values, as under NUTS."""
    # Only here, because funsor takes a second to import.
    from numpyro.contrib.funsor import config_enumerate, enum

    return enum(config_enumerate(model), -nesting - 1)


def run_enumerated(model: Model, arguments: Arguments, nesting: int) -> dict[str, Any]:
    from numpyro.contrib.funsor import plate_to_enum_plate

    with plate_to_enum_plate():
        return run(enumerated(model, nesting), arguments)


def _is_unobserved(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_latent(site: Mapping[str, Any]) -> bool:
    """Whether it is sampled. A discrete site is summed out instead."""
    return _is_unobserved(site) and not site["fn"].support.is_discrete


def _wrappers(distribution: Any) -> list[Any]:
    """The distribution, and each one that it masks, expands or reshapes."""
    chain = [distribution]
    while isinstance(
        chain[-1], dist.ExpandedDistribution | dist.MaskedDistribution | dist.Independent
    ):
        chain.append(chain[-1].base_dist)
    return chain


def is_factor(site: Mapping[str, Any]) -> bool:
    return isinstance(_wrappers(site["fn"])[-1], dist.Unit)


def unmasked(site: Mapping[str, Any]) -> Any:
    """An observed site's value, with NaN where a mask hides it."""
    value = site["value"]
    for each in _wrappers(site["fn"]):
        if isinstance(each, dist.MaskedDistribution):
            mask = jnp.asarray(each._mask)[(..., *[None] * each.event_dim)]
            value = jnp.where(mask, value, jnp.nan)
    return value


def log_prob(site: Mapping[str, Any]) -> Any:
    """A sample site's pointwise log density, before any scale."""
    extra = (site["intermediates"],) if site["intermediates"] else ()
    return site["fn"].log_prob(site["value"], *extra)


def unconstrained_values(trace: Mapping[str, Any]) -> Values:
    """A trace's latent values in the unconstrained space; NaN where one is not in its support."""
    values = {}
    for name, site in trace.items():
        if is_latent(site):
            support, value = site["fn"].support, jnp.asarray(site["value"], float)
            free = biject_to(support).inv(value)
            values[name] = jnp.where(jnp.all(support(value)), free, jnp.nan)
    return values


def unconstrain(model: Model, arguments: Arguments, values: Values) -> Values:
    return unconstrained_values(run(handlers.substitute(Repeatable(model), values), arguments))


def constrain(model: Model, arguments: Arguments, values: Values) -> Values:
    """Values in the model's own space, with its deterministic sites."""
    args, kwargs = arguments.unpack()
    return constrain_fn(Repeatable(model), args, kwargs, values, return_deterministic=True)


def why_undrawn(sites: Mapping[str, Any]) -> str | None:
    return undrawn({n: partial(site["fn"].sample, jax.random.key(0)) for n, site in sites.items()})


def _subsampled_plate(trace: Mapping[str, Any]) -> Plate | None:
    plates = [
        Plate(name, site["args"][0], site["batch_size"])
        for name, site in trace.items()
        if "batch_size" in site
    ]
    return only_plate(plates)


def _latent(site: Mapping[str, Any]) -> Latent:
    support, shape = site["fn"].support, jnp.shape(site["value"])
    base = support.base_constraint if isinstance(support, constraints.independent) else support
    free_shape = jnp.shape(biject_to(support).inv(site["value"]))
    return Latent(shape, free_shape, base != constraints.real)


def _objection(trace: Mapping[str, Any], plate: Plate | None, batched: set[str]) -> str | None:
    """Why ``BoundedMALA`` cannot sample this model. ``batched`` has every subsampled plate."""
    if hidden := sorted(batched - set(trace)):
        return (
            f"The subsampled plate {hidden[0]!r} lies inside scan or cond, where its batch cannot "
            "be renewed. Put the plate around that call, or drop subsample_size."
        )
    for name in _discrete(trace):
        enumerable = trace[name]["fn"].has_enumerate_support
        if reason := enumeration.objection(name, enumerable=enumerable, subsampled=bool(plate)):
            return reason
    latent = {name: site for name, site in trace.items() if is_latent(site)}
    for name, site in latent.items():
        if isinstance(site["fn"], dist.Delta):
            return f"The latent site {name!r} is a Delta. Use numpyro.deterministic for it."
        if plate and any(frame.name == plate.name for frame in site["cond_indep_stack"]):
            return latent_in_plate(name, plate)
    if not sum(math.prod(_latent(site).free_shape) for site in latent.values()):
        return (
            "The model has no latent sites that are continuous, so there is nothing to sample. "
            "Give the unknowns a prior with numpyro.sample; numpyro.param, flax_module and "
            "nnx_module stay fixed."
        )
    return None


def _dims(site: Mapping[str, Any]) -> tuple[str | None, ...]:
    """The names that plates give to the axes of a site's value."""
    shape = jnp.shape(site["value"])
    names: list[str | None] = [None] * len(shape)
    event = site.get("infer", {}).get("event_dims", ())
    end = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
    for frame in site["cond_indep_stack"]:
        if end + frame.dim >= 0 and shape[end + frame.dim] == frame.size:
            names[end + frame.dim] = frame.name
    if event and len(event) == len(shape) - end:
        names[end:] = event
    return tuple(names)


def _fixed_weights(trace: Mapping[str, Any]) -> tuple[str, ...]:
    """Parameters that stay at their initial values. A module's sampled ones are shapes by now."""
    return tuple(
        name + jax.tree_util.keystr(path, simple=False)
        for name, site in trace.items()
        if site["type"] == "param"
        for path, leaf in jax.tree.leaves_with_path(site["value"])
        if hasattr(leaf, "dtype") or isinstance(leaf, float)
    )


def _discrete(trace: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(n for n, site in trace.items() if _is_unobserved(site) and not is_latent(site))


def _enumeration(model: Model, arguments: Arguments, trace: Mapping[str, Any]) -> Enumeration:
    """``trace`` is of a run in which each discrete site has one value."""
    # An axis outside any plate would be taken for a discrete site's.
    _validate_model(trace, plate_warning="error")
    frames = (frame for site in trace.values() for frame in site.get("cond_indep_stack", ()))
    found = Enumeration(_discrete(trace), -min((frame.dim for frame in frames), default=0))
    values = {name: site["value"] for name, site in trace.items() if is_latent(site)}
    every = run_enumerated(handlers.substitute(Repeatable(model), values), arguments, found.nesting)

    def deterministic(discrete: Values) -> Values:
        sites = run(handlers.substitute(Repeatable(model), values | discrete), arguments)
        return {n: site["value"] for n, site in sites.items() if site["type"] == "deterministic"}

    hidden = tuple(dependents(deterministic, {name: trace[name]["value"] for name in found.sites}))
    if any(trace[name].get("_control_flow_done") for name in found.sites):
        return found._replace(hidden=hidden)
    terms = {
        name: Term(
            jnp.shape(log_prob(site)),
            frozenset(frame.name for frame in site["cond_indep_stack"]),
            site["is_observed"],
        )
        for name, site in every.items()
        if site["type"] == "sample"
    }
    return found._replace(hidden=hidden).with_terms(terms)


def _belongs_to_prior(name: str, trace: Mapping[str, Any]) -> bool:
    """Whether a factor is one with which NumPyro's reparameterisers stand in for a site's prior."""
    source = trace.get(name.removesuffix("_factor"), {})
    return source.get("type") == "deterministic" or name.startswith("_")


def _structure(
    trace: Mapping[str, Any], drew_key: bool, objection: str | None, summed: Enumeration | None
) -> Structure:
    plate = _subsampled_plate(trace)
    latent = {name: _latent(site) for name, site in trace.items() if is_latent(site)}
    samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
    observed = {name: site for name, site in samples.items() if site["is_observed"]}
    named = {
        name: site
        for name, site in trace.items()
        if site["type"] in ("sample", "deterministic") and hasattr(site["value"], "shape")
    }
    return Structure(
        latent=dict(sorted(latent.items())),
        observed=tuple(name for name, site in observed.items() if not is_factor(site)),
        factors=tuple(
            n for n, site in observed.items() if is_factor(site) and not _belongs_to_prior(n, trace)
        ),
        enumeration=summed,
        plate=plate,
        objection=objection,
        num_terms=sum(jnp.size(log_prob(site)) for site in samples.values()),
        undrawn=why_undrawn(observed),
        fixed_weights=_fixed_weights(trace),
        stateful=drew_key or any(site["type"] == "mutable" for site in trace.values()),
        stored_sizes={n: jnp.size(s["value"]) for n, s in named.items() if n not in observed},
        dims={name: _dims(site) for name, site in named.items()},
    )


def inspect(model: Model, arguments: Arguments) -> Structure:
    """Trace the model once, without arithmetic."""
    found = []

    def look(arguments: Arguments) -> None:
        batched = set[str]()

        def notice(site: Mapping[str, Any]) -> None:
            plates = (handler for handler in _PYRO_STACK if isinstance(handler, numpyro.plate))
            batched.update(one.name for one in plates if one.subsample_size < one.size)

        # Of all handlers, only a substitution is passed on into the bodies of scan and cond, and it
        # is shown no plates there. They are still on NumPyro's stack.
        repeatable = Repeatable(handlers.substitute(model, substitute_fn=notice))
        trace = run(filled(repeatable, jax.random.key(0)), arguments)
        objection = _objection(trace, _subsampled_plate(trace), batched)
        discrete = _discrete(trace) and not objection
        summed = _enumeration(model, arguments, trace) if discrete else None
        found.append(_structure(trace, repeatable.drew_key, objection, summed))

    jax.eval_shape(look, arguments)
    return found[0]
