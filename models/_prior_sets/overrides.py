"""A model with other priors or other observations, which it takes as an argument."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from .problem import check_replaced, shaped_like

# Distributions of one number that their arg_constraints describe fully.
_FAMILIES = (
    dist.Beta,
    dist.Cauchy,
    dist.Exponential,
    dist.Gamma,
    dist.HalfCauchy,
    dist.HalfNormal,
    dist.InverseGamma,
    dist.Laplace,
    dist.LogNormal,
    dist.Normal,
    dist.StudentT,
    dist.Uniform,
)

OVERRIDES = "pp_bounded_overrides"


class Parameters(NamedTuple):
    """Parameters for a site's own family, which count if it is ``replaced``."""

    replaced: Any
    values: Mapping[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Overrides:
    """Latent site → its new prior or parameters, and observed site → all its new rows."""

    priors: Mapping[str, dist.Distribution] = field(default_factory=dict)
    parameters: Mapping[str, Parameters] = field(default_factory=dict)
    observations: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(priors: Mapping[str, Any], families: Mapping[str, tuple[Any, Any]]) -> "Overrides":
        """Priors that keep to the model's ``families`` all get one form, and so one program."""
        others, parameters = dict(priors), {}
        for name, (family, shape) in families.items():
            new, values = others.get(name), dict.fromkeys(family.arg_constraints, 1.0)
            if new is not None:
                base = base_of(new)
                shaped_like(new, dist.Normal().expand(shape).to_event(), name)
                if type(base) is not family:
                    continue
                values = {key: getattr(base, key) for key in values}
                del others[name]
            real = jnp.result_type(float)
            arrays = {
                key: np.broadcast_to(value, shape).astype(real) for key, value in values.items()
            }
            parameters[name] = Parameters(np.array(new is not None), arrays)
        # Numbers become arrays, which compiled code takes as inputs.
        others = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, float) if type(leaf) in (int, float) else leaf, others
        )
        return Overrides(others, parameters)


def base_of(distribution: Any) -> Any:
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


class FamilyReader(Messenger):
    """Notes the family and shape of each latent site whose parameters can be replaced."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)
        self.families: dict[str, tuple[Any, Any]] = {}

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and msg["value"] is None:
            family = type(base_of(msg["fn"]))
            if family in _FAMILIES and not msg["kwargs"].get("sample_shape"):
                self.families[msg["name"]] = family, msg["fn"].shape()


@dataclass(frozen=True, eq=False)
class Overridable:
    """``model``, with :class:`Overrides` as one more keyword."""

    model: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        overrides = kwargs.pop(OVERRIDES)
        handler = _Override(overrides)
        with handler:
            result = self.model(*args, **kwargs)
        check_replaced(overrides.priors, handler.latent)
        return result


class AllRows(Messenger):
    """A model whose plates are not subsampled."""

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            size = msg["args"][0]
            msg["value"], msg["args"] = jnp.arange(size), (size, None)


class _Override(Messenger):
    def __init__(self, overrides: Overrides) -> None:
        super().__init__()
        self.overrides = overrides
        self.latent: list[str] = []
        self.rows: dict[str, Any] = {}

    def process_message(self, msg: Any) -> None:
        if msg["type"] != "sample":
            return
        name = msg["name"]
        if msg["is_observed"]:
            if name in self.overrides.observations:
                msg["value"] = self._batch(self.overrides.observations[name], msg)
            return
        self.latent.append(name)
        if name in self.overrides.priors:
            if msg["value"] is not None:
                raise ValueError(
                    f"The prior of {name!r} cannot be replaced from outside, as in a scan. Give "
                    "one model for each prior."
                )
            msg["fn"] = shaped_like(self.overrides.priors[name], msg["fn"], name)
        elif name in self.overrides.parameters and msg["value"] is None:
            (replaced, new), own = self.overrides.parameters[name], base_of(msg["fn"])
            values = {key: jnp.where(replaced, new[key], getattr(own, key)) for key in new}
            msg["fn"] = type(own)(**values, validate_args=False).to_event(msg["fn"].event_dim)

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] == "plate" and len(msg["value"]) < msg["args"][0]:
            self.rows[msg["name"]] = msg["value"]

    def _batch(self, values: Any, msg: Any) -> Any:
        for frame in msg["cond_indep_stack"]:
            if frame.name in self.rows:
                values = jnp.take(values, self.rows[frame.name], frame.dim - msg["fn"].event_dim)
        return values
