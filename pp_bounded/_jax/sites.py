"""What a NumPyro model is made of, and ways to run it."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_feasible
from numpyro.infer.util import constrain_fn
from numpyro.primitives import Messenger

from pp_bounded._sampler.backend import Plate
from pp_bounded._sampler.refusals import latent_in_plate, only_plate

from .arguments import Arguments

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
    plate: Plate | None
    objection: str | None
    num_terms: int
    simulable: bool
    fixed_weights: tuple[str, ...]
    stateful: bool
    stored_sizes: Mapping[str, int]
    dims: Mapping[str, tuple[str | None, ...]]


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


def is_latent(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_factor(site: Mapping[str, Any]) -> bool:
    distribution = site["fn"]
    while isinstance(distribution, dist.ExpandedDistribution | dist.MaskedDistribution):
        distribution = distribution.base_dist
    return isinstance(distribution, dist.Unit)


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


def _can_simulate(site: Mapping[str, Any]) -> bool:
    try:
        site["fn"].sample(jax.random.key(0))
    except NotImplementedError:
        return False
    return not is_factor(site)


def _subsampled_plate(trace: Mapping[str, Any]) -> Plate | None:
    plates = [
        Plate(name, site["args"][0], site["batch_size"])
        for name, site in trace.items()
        if "batch_size" in site
    ]
    return only_plate(plates)


def _latent(site: Mapping[str, Any]) -> Latent:
    support, shape = site["fn"].support, jnp.shape(site["value"])
    if support.is_discrete:
        return Latent(shape, shape, constrained=False)
    base = support.base_constraint if isinstance(support, constraints.independent) else support
    free_shape = jnp.shape(biject_to(support).inv(site["value"]))
    return Latent(shape, free_shape, base != constraints.real)


def _objection(trace: Mapping[str, Any], plate: Plate | None) -> str | None:
    """Why ``BoundedMALA`` cannot sample this model, if it cannot."""
    latent = {name: site for name, site in trace.items() if is_latent(site)}
    for name, site in latent.items():
        if site["fn"].support.is_discrete:
            return (
                f"The latent site {name!r} is discrete, and BoundedMALA needs gradients. Sum it "
                "out with a mixture distribution, or give it to DiscreteGibbs in a Gibbs kernel."
            )
        if isinstance(site["fn"], dist.Delta):
            return f"The latent site {name!r} is a Delta. Use numpyro.deterministic for it."
        if plate and any(frame.name == plate.name for frame in site["cond_indep_stack"]):
            return latent_in_plate(name, plate)
    if not sum(math.prod(_latent(site).free_shape) for site in latent.values()):
        return (
            "The model has no latent sites, so there is nothing to sample. Give the unknowns a "
            "prior with numpyro.sample; numpyro.param, flax_module and nnx_module stay fixed."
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


def _structure(trace: Mapping[str, Any], drew_key: bool) -> Structure:
    plate = _subsampled_plate(trace)
    latent = {name: _latent(site) for name, site in trace.items() if is_latent(site)}
    samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
    observed = {name: site for name, site in samples.items() if name not in latent}
    named = {
        name: site
        for name, site in trace.items()
        if site["type"] in ("sample", "deterministic") and hasattr(site["value"], "shape")
    }
    return Structure(
        latent=dict(sorted(latent.items())),
        observed=tuple(name for name, site in observed.items() if not is_factor(site)),
        plate=plate,
        objection=_objection(trace, plate),
        num_terms=sum(jnp.size(log_prob(site)) for site in samples.values()),
        simulable=all(map(_can_simulate, observed.values())),
        fixed_weights=_fixed_weights(trace),
        stateful=drew_key or any(site["type"] == "mutable" for site in trace.values()),
        stored_sizes={n: jnp.size(s["value"]) for n, s in named.items() if n not in observed},
        dims={name: _dims(site) for name, site in named.items()},
    )


def inspect(model: Model, arguments: Arguments) -> Structure:
    """Trace the model once, without arithmetic."""
    found = []

    def look(arguments: Arguments) -> None:
        repeatable = Repeatable(model)
        trace = run(filled(repeatable, jax.random.key(0)), arguments)
        found.append(_structure(trace, repeatable.drew_key))

    jax.eval_shape(look, arguments)
    return found[0]


def warn_of_fixed_weights(structure: Structure) -> None:
    if structure.fixed_weights:
        warnings.warn(
            f"These parameters are not sampled and keep their initial values: "
            f"{', '.join(structure.fixed_weights)}. To sample them, give them a prior; with a "
            "random_*_module, check the spelling of the prior's keys.",
            stacklevel=2,
        )
