"""A net, a prior and a likelihood as an ordinary NumPyro model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from flax import nnx

from pp_bounded.models._net.layers import belongs, check_layers
from pp_bounded.models._net.mode import NOISE_SITE, OBSERVED_SITE, PLATE, Mode, check_arrays
from pp_bounded.models._net.model import STANDARD_NORMAL, BaseModel, check_free_names
from pp_bounded.models._net.priors import Prior, Site

from .checks import check_finite, checked_data
from .likelihoods import (
    Likelihood,
    Noise,
    checked_noise,
    checked_targets,
    distribution,
    initial_noise,
)
from .network import Arrays, Network, from_function, from_module


@dataclass(frozen=True, eq=False, repr=False)
class NetModel(BaseModel[Network]):
    """A net as a NumPyro model, ``model(x, y=None, *, frozen=None)``. :func:`as_model` makes one.

    Each sampled array is a site, and the targets are the site ``y`` in the plate ``data``.
    """

    _compiled: dict[Callable[..., Any], Any] = field(init=False, default_factory=dict)

    def __call__(self, x: Any, y: Any = None, *, frozen: Arrays | None = None) -> None:
        """Run the model. ``frozen`` stands in for the model's own, as in another mode.

        Only a run with targets is subsampled, so that ``Predictive`` covers every input.
        """
        x, y = checked_data(x, y)
        if frozen is None:
            frozen = self.frozen
        check_arrays(frozen, self.frozen, "frozen")
        self._run(self._network, frozen, x, y, None if y is None else self.batch_size)

    def _sampled_sites(self) -> Mapping[str, Site]:
        sites = self._network.sites
        if self.layers is None:
            return sites
        check_layers(self.layers, sites, "layers")
        return {k: v for k, v in sites.items() if any(belongs(k, name) for name in self.layers)}

    def _portable(self) -> dict[str, Any]:
        return self.__dict__ | {"_compiled": {}}

    @property
    def _learns_statistics(self) -> bool:
        """Whether training from a mode updates BatchNorm, as it does if it trains every layer."""
        return self._network.normalize is not None and set(self._network.sites) <= set(
            self._moments
        )

    def _check(self, x: jax.Array, y: jax.Array) -> None:
        """Let the model see the data's values once; compiled code hides them."""
        jax.eval_shape(lambda: numpyro.handlers.seed(self, 0)(x, y))

    def _run(
        self,
        network: Callable[[Arrays, Any], jax.Array],
        frozen: Arrays,
        x: Any,
        y: Any,
        batch_size: int | None,
    ) -> None:
        """The model's statements, which training shares so that it has the same density."""
        weights = {}
        for name, (mean, sd) in self._moments.items():
            prior = dist.Normal(mean, sd, validate_args=False)
            shape = self._network.sites[name].shape
            weights[name] = numpyro.sample(name, prior.expand(shape).to_event())
        sigma: Any = self.sigma
        if self._learns_noise:
            sigma = numpyro.sample(NOISE_SITE, sigma)

        if batch_size is not None and batch_size >= len(x):
            batch_size = None
        with numpyro.plate(PLATE, len(x), subsample_size=batch_size) as rows:

            def batch(array: Any) -> jax.Array:
                array = jnp.asarray(array)
                return array if batch_size is None and len(rows) == len(x) else array[rows]

            targets = distribution(self.likelihood, network(frozen | weights, batch(x)), sigma)
            observed = None if y is None else batch(checked_targets(targets, y))
            targets = targets.to_event(len(targets.batch_shape) - 1)
            numpyro.sample(OBSERVED_SITE, targets, obs=observed)

    def _targets(self, weights: Arrays, frozen: Arrays, x: Any) -> dist.Distribution:
        """The distribution of the targets at ``x``, under one setting of the net."""
        sigma = weights[NOISE_SITE] if self._learns_noise else self.sigma
        return distribution(self.likelihood, self._network(frozen | weights, x), sigma)

    def _checked_mode(self, mode: Any, what: str) -> Mode:
        """A :class:`Mode`, or its weights alone, as a complete mode that fits this model."""
        weights, frozen = mode if isinstance(mode, Mode) else (mode, self.frozen)
        check_arrays(weights, self.weights, what)
        check_arrays(frozen, self.frozen, f"The frozen part of {what}")
        check_finite({**weights, **frozen}, what)
        return Mode(
            *({k: jnp.asarray(v, float) for k, v in part.items()} for part in (weights, frozen))
        )

    def _jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """``function(self, …)`` compiled once, and freed with the model."""
        if function not in self._compiled:
            self._compiled[function] = jax.jit(partial(function, self), **options)
        return self._compiled[function]


def as_model(
    net: nnx.Module | Callable[[Any, Any], Any],
    params: Any = None,
    *,
    likelihood: Likelihood = "categorical",
    sigma: Noise = None,
    prior: Prior = STANDARD_NORMAL,
    layers: str | Sequence[str] | None = None,
    batch_size: int | None = None,
) -> NetModel:
    """Turn a net into a NumPyro model ``model(x, y=None)``. The net itself is left unchanged.

    Args:
        net: An NNX module, whose dropout and BatchNorm are put in evaluation mode, or a function
            ``apply_fn(params, x)``. Either maps a batch of inputs to a batch of outputs.
        params: The function's parameters: a pytree, Linen's variables or an Equinox module.
        likelihood: ``"categorical"`` or ``"bernoulli"`` for outputs that are logits,
            ``"gaussian"`` for means, or a function from the output to a NumPyro distribution.
        sigma: The noise's sd if it is known, or the prior under which it is learned as the
            site ``sigma``; by default LogNormal(0, 1). Given with a likelihood of your own, the
            sd is that function's second argument.
        prior: The prior of the sampled weights.
        layers: The layers to sample; by default all. The others keep their values.
        batch_size: Subsample the data in batches of this size.

    Example:
        >>> from pp_bounded.models import MLP
        >>> model = as_model(MLP([4, 8, 3], key=jax.random.key(0)), layers="output")
        >>> list(model.weights), list(model.frozen)
        (['output.bias', 'output.kernel'], ['hidden.0.bias', 'hidden.0.kernel'])
    """
    if isinstance(net, nnx.Module):
        if params is not None:
            raise TypeError("An NNX module holds its own weights: leave params out.")
        network, values = from_module(net)
    elif callable(net) and params is not None:
        network, values = from_function(net, params)
    else:
        raise TypeError(
            f"net must be an NNX module, or a function with its params; got {type(net).__name__}"
            f"{' without params' * (params is None)}. For Linen: as_model(net.apply, variables). "
            "For Equinox: as_model(lambda net, x: jax.vmap(net)(x), net)."
        )
    check_finite(values, "The net")

    sigma = checked_noise(likelihood, sigma)
    learned = {NOISE_SITE: initial_noise(sigma)} if isinstance(sigma, dist.Distribution) else {}
    check_free_names(values, learned)
    return NetModel(network, values | learned, likelihood, sigma, prior, layers, batch_size)


def check_model(model: object) -> None:
    """Refuse anything that :func:`as_model` did not make."""
    if not isinstance(model, NetModel):
        raise TypeError(f"model must come from as_model(net); got {type(model).__name__}.")
