"""A module, a prior and a likelihood as an ordinary Pyro model."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pp_bounded.models._net.layers import belongs, check_layers
from pp_bounded.models._net.mode import NOISE_SITE, OBSERVED_SITE, PLATE, Arrays, Mode, check_arrays
from pp_bounded.models._net.model import STANDARD_NORMAL, BaseModel, check_free_names
from pp_bounded.models._net.priors import Prior, Site

from ._data import Data, read
from ._density import NetDensity
from ._likelihoods import Likelihood, checked_noise, checked_targets, distribution, initial_noise
from ._network import Inputs, Network


@dataclass(frozen=True, eq=False, repr=False)
class NetModel(BaseModel[Network]):
    """A module as a Pyro model, ``model(x, y=None, *, frozen=None)``. :func:`as_model` makes one.

    Each sampled parameter is a site, and the targets are the site ``y`` in the plate ``data``.
    Wherever it takes a mode, a module or its ``state_dict`` will do.
    """

    # Fine-tuning leaves BatchNorm's statistics as they are.
    _learns_statistics = False

    def __call__(self, x: Any, y: Any = None, *, frozen: Arrays | None = None) -> None:
        """Run the model. ``frozen`` stands in for the model's own, as in another mode.

        Only a run with targets is subsampled, so that ``Predictive`` covers every input.
        """
        data = read(x, y, self._network.signature, scan=False)
        self._run(data, self._checked_frozen(frozen), checked=False)

    def _sampled_sites(self) -> dict[str, Site]:
        network, chosen = self._network, self._network.trainable or list(self._network.sites)
        if self.layers is not None:
            names = {n: first for n, first in network.aliases.items() if first in network.sites}
            check_layers(self.layers, names, "layers")
            chosen = [v for n, v in names.items() if any(belongs(n, k) for k in self.layers)]
        return {name: network.sites[name] for name in sorted(chosen)}

    @property
    def _like(self) -> Tensor:
        """A tensor with the weights' type, on their device."""
        return self._values[next(iter(self._moments))]

    def _run(self, data: Data, frozen: Arrays, *, checked: bool = True) -> None:
        weights = {}
        for name, (mean, sd) in self._moments.items():
            like = self._values[name]
            prior = dist.Normal(_like(mean, like), sd, validate_args=False).expand(like.shape)
            weights[name] = pyro.sample(name, prior.to_event())
        if self._learns_noise:
            weights[NOISE_SITE] = pyro.sample(NOISE_SITE, self.sigma)

        whole_data = data.y is None or (self.batch_size or data.size) >= data.size
        batch_size = None if whole_data else self.batch_size
        with pyro.plate(PLATE, data.size, subsample_size=batch_size, device="cpu") as indices:
            rows: Any = slice(None) if whole_data else indices
            targets, y = self._targets(weights, frozen, data.take(rows)), data.y
            if y is not None:
                y = (y if checked else checked_targets(targets, y, self._like))[rows]
            pyro.sample(OBSERVED_SITE, targets.to_event(len(targets.batch_shape) - 1), obs=y)

    def _targets(self, weights: Arrays, frozen: Arrays, inputs: Inputs) -> Any:
        """The distribution of the targets at ``inputs``, under one setting of the net."""
        sigma = weights[NOISE_SITE] if self._learns_noise else self.sigma
        output = self._network(frozen | weights, inputs)
        return distribution(self.likelihood, output, sigma, inputs.rows)

    def _labelled(self, x: Any, y: Any, name: str) -> Data:
        """Data whose targets are checked against the likelihood, and ready for it."""
        data = read(x, y, self._network.signature)
        if data.y is None:
            raise ValueError(
                f"{name} has no targets. Give y, or batches that end with them or name them labels."
            )
        with torch.no_grad():
            targets = self._targets(*self.mode, data.take(slice(2)))
        return dataclasses.replace(data, y=checked_targets(targets, data.y, self._like))

    def _density(
        self, temperature: float, x: Any, y: Any = None, *, frozen: Arrays | None = None
    ) -> NetDensity:
        """What ``BoundedMALA`` samples: this model's density, without the cost of Pyro."""
        data = self._labelled(x, y, "The training data")
        return NetDensity(self, data, self._checked_frozen(frozen), temperature)

    def _checked_frozen(self, frozen: Arrays | None) -> Arrays:
        if frozen is None:
            return self.frozen
        check_arrays(frozen, self.frozen, "frozen")
        return self._tensors(frozen)

    def _tensors(self, arrays: Mapping[str, Any]) -> Arrays:
        return {name: _like(value, self._values[name]) for name, value in arrays.items()}

    def _checked_mode(self, mode: Any, what: str) -> Mode:
        """A ``Mode``, its weights alone, a module or its ``state_dict``, as a complete mode."""
        mode = mode.state_dict() if isinstance(mode, nn.Module) else mode
        if isinstance(mode, Mapping):
            mode = self._of_state(mode)
        weights, frozen = mode if isinstance(mode, Mode) else (mode, self.frozen)
        check_arrays(weights, self.weights, what)
        check_arrays(frozen, self.frozen, f"The frozen part of {what}")
        mode = Mode(self._tensors(weights), self._tensors(frozen))
        check_finite(mode.weights | mode.frozen, self._network, what)
        return mode

    def _of_state(self, state: Mapping[str, Any]) -> Any:
        """A whole ``state_dict`` as a mode. It lacks learned noise, and repeats shared weights."""
        if set(state) != set(self._network.module.state_dict()):
            return state
        return Mode(*({n: state.get(n, value) for n, value in part.items()} for part in self.mode))


def _like(value: Any, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return value.detach().to(like)


def check_finite(arrays: Arrays, network: Network, what: str) -> None:
    """A buffer may be infinite, as an attention mask is."""
    for name, value in arrays.items():
        if (value.isnan() | (value.isinf() & (name in network.sites))).any():
            raise ValueError(
                f"{what} holds NaN or infinity in {name!r}. Use weights from a run that did not "
                "diverge."
            )


def as_model(
    net: nn.Module,
    *,
    likelihood: Likelihood = "categorical",
    sigma: Any = None,
    prior: Prior = STANDARD_NORMAL,
    layers: str | Sequence[str] | None = None,
    batch_size: int | None = None,
) -> NetModel:
    """Turn a module into a Pyro model ``model(x, y=None)``. The module itself is left unchanged.

    Args:
        net: Maps a batch of inputs to a batch of outputs, or to something that has ``logits``. A
            copy of it is put in evaluation mode.
        likelihood: ``"categorical"`` or ``"bernoulli"`` for outputs that are logits,
            ``"gaussian"`` for means, or a function from the output to a Pyro distribution.
        sigma: The noise's sd if it is known, or the prior under which it is learned as the
            site ``sigma``; by default LogNormal(0, 1). Given with a likelihood of your own, the
            sd is that function's second argument.
        prior: The prior of the sampled weights.
        layers: The layers to sample. By default the parameters that require gradients or, if none
            does, all. The others keep their values.
        batch_size: Subsample the data in batches of this size.

    Example:
        >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> model = as_model(net, layers="2")
        >>> list(model.weights), list(model.frozen)
        (['2.bias', '2.weight'], ['0.bias', '0.weight'])
    """
    if not isinstance(net, nn.Module):
        raise TypeError(
            f"net must be a torch.nn.Module, not {type(net).__name__}. Load a state_dict into its "
            "module first."
        )
    network = Network(net)
    values = network.values
    check_finite(values, network, "The net")
    like = values[next(iter(network.sites))]
    if like.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"The net is {like.dtype}, too coarse to sample in. Give net.float().")
    sigma = checked_noise(likelihood, sigma, like)
    learned = {NOISE_SITE: initial_noise(sigma).to(like)} if hasattr(sigma, "support") else {}
    check_free_names(values, learned)
    return NetModel(network, values | learned, likelihood, sigma, prior, layers, batch_size)


def check_model(model: object) -> None:
    """Refuse anything that :func:`as_model` did not make."""
    if not isinstance(model, NetModel):
        raise TypeError(
            "model must come from pp_bounded.models.torch.as_model(net); got "
            f"{type(model).__name__}."
        )
