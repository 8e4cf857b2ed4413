"""A model with other priors or other observations, which it takes as an argument."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._net.priors import Prior

OVERRIDES = "pp_bounded_overrides"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Overrides:
    """Latent site → its new prior, and observed site → all its new rows."""

    priors: Mapping[str, dist.Distribution] = field(default_factory=dict)
    observations: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Overridable:
    """``model``, with :class:`Overrides` as one more keyword."""

    model: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        overrides = kwargs.pop(OVERRIDES)
        handler = _Override(overrides)
        with handler:
            result = self.model(*args, **kwargs)
        if unknown := sorted(set(overrides.priors) - set(handler.latent)):
            raise ValueError(
                f"The model has no latent sites {unknown}. Give priors for any of {handler.latent}."
            )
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
            msg["fn"] = _shaped_like(self.overrides.priors[name], msg["fn"], name)

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] == "plate" and len(msg["value"]) < msg["args"][0]:
            self.rows[msg["name"]] = msg["value"]

    def _batch(self, values: Any, msg: Any) -> Any:
        for frame in msg["cond_indep_stack"]:
            if frame.name in self.rows:
                values = jnp.take(values, self.rows[frame.name], frame.dim - msg["fn"].event_dim)
        return values


def _shaped_like(new: dist.Distribution, old: dist.Distribution, name: str) -> dist.Distribution:
    shape, batch_dim = old.shape(), len(old.shape()) - new.event_dim
    sizes = zip(new.batch_shape[::-1], shape[:batch_dim][::-1], strict=False)
    if (
        new.event_dim > old.event_dim
        or len(new.shape()) > len(shape)
        or new.event_shape != shape[batch_dim:]
        or any(size not in (1, wanted) for size, wanted in sizes)
    ):
        raise ValueError(
            f"The new prior of {name!r} has batch shape {new.batch_shape} and event shape "
            f"{new.event_shape}, but the site has {old.batch_shape} and {old.event_shape}. Give a "
            "distribution that broadcasts to the site's, or a model of its own."
        )
    return new.expand(shape[:batch_dim]).to_event(old.event_dim - new.event_dim)


def net_priors(model: NetModel, prior: Prior) -> dict[str, dist.Distribution]:
    """A net's prior by site. All have the same shapes, so one compiled program serves them."""
    return {
        name: dist.Normal(
            jnp.asarray(np.broadcast_to(mean, model.weights[name].shape), float),
            sd,
            validate_args=False,
        )
        for name, (mean, sd) in model.replace(prior=prior)._moments.items()
    }
