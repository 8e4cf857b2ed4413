"""What a block of NumPyro's ``Gibbs`` kernel needs beyond a chain of its own."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.gibbs import GIBBS_SITES_KWARG

from . import sites
from .arguments import Arguments
from .programs import dependents


def siblings(kwargs: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The other blocks' values; None outside Gibbs."""
    return kwargs.get(GIBBS_SITES_KWARG)


def free_siblings(kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments that hold only the discrete siblings fixed, and the others' values."""
    values = kwargs[GIBBS_SITES_KWARG]
    free = {n: v for n, v in values.items() if jnp.issubdtype(jnp.result_type(v), jnp.floating)}
    held = {name: value for name, value in values.items() if name not in free}
    if held:
        warnings.warn(
            f"The region is fitted with the discrete sites {list(held)} at their first values, "
            "and stays there. Give center and radius, or leave out beta and radius.",
            stacklevel=2,
        )
    return {**kwargs, GIBBS_SITES_KWARG: held}, free


def constrain_block(model: sites.Model, arguments: Arguments, values: sites.Values) -> sites.Values:
    """A block's own sites in the model's space. Gibbs asks for these without the siblings."""
    complete = sites.constrain(sites.filled(model, jax.random.key(0)), arguments, values)
    return {name: complete[name] for name in values}


def check_supports(model: sites.Model, arguments: Arguments, kwargs: Mapping[str, Any]) -> None:
    """Refuse a block whose supports move with another block, which Gibbs cannot follow."""

    def supports(values: Mapping[str, Any]) -> sites.Values:
        args, concrete = arguments.unpack()
        filled = sites.filled(model, jax.random.key(0))
        trace = handlers.trace(filled).get_trace(*args, **{**concrete, GIBBS_SITES_KWARG: values})
        latent = {name: site for name, site in trace.items() if sites.is_latent(site)}
        return {n: biject_to(s["fn"].support).inv(s["value"]) for n, s in latent.items()}

    if moving := dependents(supports, dict(kwargs[GIBBS_SITES_KWARG])):
        raise ValueError(
            f"The supports of {moving} depend on other Gibbs blocks. Put those sites in one block."
        )
