"""A net, a prior and a likelihood as an ordinary NumPyro model."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from flax import nnx

from ._checks import check_arrays, check_count, check_finite, checked_data
from ._layers import belongs, check_layers
from ._likelihoods import (
    Likelihood,
    Noise,
    checked_noise,
    checked_targets,
    distribution,
    initial_noise,
)
from ._mode import NOISE_SITE, OBSERVED_SITE, PLATE, Mode, count_of
from ._network import Arrays, Network, from_function, from_module
from ._priors import GaussianPrior, Moments, Prior, check_prior

_STANDARD_NORMAL = GaussianPrior()


@dataclass(frozen=True, eq=False, repr=False)
class NetModel:
    """A net as a NumPyro model, ``model(x, y=None, *, frozen=None)``. :func:`as_model` makes one.

    Each sampled array is a site, and the targets are the site ``y`` in the plate ``data``.
    """

    _network: Network
    _values: Arrays
    likelihood: Likelihood
    noise: Noise
    prior: Prior
    layers: tuple[str, ...] | None
    batch_size: int | None
    _moments: dict[str, Moments] = field(init=False)
    _compiled: dict[Callable[..., Any], Any] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        check_prior(self.prior, "prior")
        if self.batch_size is not None:
            check_count(self.batch_size, "batch_size")
        sites = self._network.sites
        if self.layers is not None:
            layers = (self.layers,) if isinstance(self.layers, str) else tuple(self.layers)
            if not layers:
                raise ValueError("layers is empty. Name a layer, or leave it out to sample all.")
            check_layers(layers, sites, "layers")
            sites = {k: v for k, v in sites.items() if any(belongs(k, name) for name in layers)}
            object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "_moments", self.prior.moments(sites))

    def __call__(self, x: Any, y: Any = None, *, frozen: Arrays | None = None) -> None:
        """Run the model. ``frozen`` stands in for :attr:`frozen`, as in another mode.

        Only a run with targets is subsampled, so that ``Predictive`` covers every input.
        """
        x, y = checked_data(x, y)
        if frozen is None:
            frozen = self.frozen
        check_arrays(frozen, self.frozen, "frozen")
        self._run(self._network, frozen, x, y, None if y is None else self.batch_size)

    @property
    def weights(self) -> Arrays:
        """Site → present value of all that is sampled: a sampler's ``center``."""
        return {name: value for name, value in self._values.items() if self._is_sampled(name)}

    @property
    def frozen(self) -> Arrays:
        """Name → present value of the unsampled layers and the BatchNorm statistics."""
        return {name: value for name, value in self._values.items() if not self._is_sampled(name)}

    @property
    def mode(self) -> Mode:
        """:attr:`weights` and :attr:`frozen` together."""
        return Mode(self.weights, self.frozen)

    def replace(self, **changes: Any) -> "NetModel":
        """This model with another ``prior``, ``batch_size``, ``layers`` or ``mode``.

        No array is copied.
        """
        unknown = sorted(set(changes) - {"prior", "batch_size", "layers", "mode"})
        if unknown:
            raise TypeError(
                f"replace takes prior, batch_size, layers and mode, not {', '.join(unknown)}. "
                "Call as_model again for anything else."
            )
        if "mode" in changes:
            weights, frozen = self._checked_mode(changes.pop("mode"), "mode")
            changes["_values"] = self._values | weights | frozen
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        likelihood = getattr(self.likelihood, "__name__", self.likelihood)
        return (
            f"NetModel(weights=<{count_of(self.weights)}>, frozen=<{count_of(self.frozen)}>, "
            f"likelihood={likelihood!r}, prior={self.prior}, batch_size={self.batch_size})"
        )

    def __getstate__(self) -> bytes:
        # Plain pickle refuses what nets commonly hold: lambdas, and even jax.nn.relu.
        return cloudpickle.dumps(self.__dict__ | {"_compiled": {}})

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(cloudpickle.loads(state))

    def _is_sampled(self, name: str) -> bool:
        return name in self._moments or (name == NOISE_SITE and self._learns_noise)

    @property
    def _learns_noise(self) -> bool:
        return isinstance(self.noise, dist.Distribution)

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
        sigma: Any = self.noise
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
        sigma = weights[NOISE_SITE] if self._learns_noise else self.noise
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
    noise: Noise = None,
    prior: Prior = _STANDARD_NORMAL,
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
        noise: The Gaussian's sd if it is known, or the prior under which it is learned as the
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

    noise = checked_noise(likelihood, noise)
    reserved = {OBSERVED_SITE, PLATE}
    if isinstance(noise, dist.Distribution):
        reserved.add(NOISE_SITE)
    if clash := sorted(reserved & set(values)):
        raise ValueError(f"The model needs the name {clash[0]!r} itself. Rename the net's array.")
    if isinstance(noise, dist.Distribution):
        values[NOISE_SITE] = initial_noise(noise)
    return NetModel(network, values, likelihood, noise, prior, layers, batch_size)  # type: ignore[arg-type]


def check_model(model: object) -> None:
    """Refuse anything that :func:`as_model` did not make."""
    if not isinstance(model, NetModel):
        raise TypeError(f"model must come from as_model(net); got {type(model).__name__}.")
