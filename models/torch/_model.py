"""A module, a prior and a likelihood as an ordinary Pyro model."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyro.infer
import torch
from torch import Tensor, nn
from torch.distributions import biject_to
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from pp_bounded import to_inference_data
from pp_bounded._arguments import random_source
from pp_bounded.models._net.data import BATCH_SIZE, Data, Inputs, windows
from pp_bounded.models._net.labelled import training_rows
from pp_bounded.models._net.likelihoods import IGNORED
from pp_bounded.models._net.mode import NOISE_SITE, OBSERVED_SITE, Arrays, Mode
from pp_bounded.models._net.model import BaseModel, Seed
from pp_bounded.models._net.network import Cut
from pp_bounded.models._net.priors import Prior
from pp_bounded.pyro import BoundedMALA
from pp_bounded.pyro._backend import seeded
from pp_bounded.pyro._density import GaussianPriorDensity, Rows, Terms

from ._copying import unwrapped
from ._cutting import best_way, cut, each_draw
from ._layer_inputs import Watching
from ._library import TORCH
from ._loaders import read
from ._network import Network, tracked
from ._training import TorchDescent


@dataclass(frozen=True, eq=False, repr=False)
class NetModel(BaseModel[Network]):
    """A module as a Pyro model, ``model(x, y=None)``. :func:`as_model` makes one.

    Each sampled parameter is a site, and the targets are the site ``y`` in the plate ``data``.
    Wherever it takes a mode, a module or its ``state_dict`` will do.
    """

    _library, _descent, _learns_statistics = TORCH, TorchDescent, False

    @staticmethod
    def _cast(value: Any, like: Tensor) -> Tensor:
        plain = type(value) is Tensor and not value.requires_grad
        return (value if plain else TORCH.array(value).detach()).to(like)

    @contextmanager
    def _seeded(self, key: Any, seed: int | None) -> Iterator[Seed]:
        with seeded(seed := random_source("pyro", key, seed)):
            yield Seed([seed], {"seed": seed})

    def _read(self, x: Any, y: Any, *, scan: bool = True) -> Data:
        network = self._network
        pad_id = getattr(getattr(network.module, "config", None), "pad_token_id", None) or 0
        return read(x, y, network.signature, scan=scan, pad_id=pad_id)

    def _with_targets(self, data: Data, predicted: Any, class_weight: Any) -> Data:
        network = self._network
        per_token = data.y.ndim == 2 and not data.y.is_floating_point()
        if (
            per_token
            and self.likelihood == "categorical"
            and "labels" in network.signature.parameters
        ):
            if network.shifts_labels is None:
                network.shifts_labels = self._shifts_labels(data)
            data = data._replace(y=_shifted(data.y)) if network.shifts_labels else data
        return super()._with_targets(data, predicted, class_weight)

    @torch.no_grad()
    def _shifts_labels(self, data: Data) -> bool:
        """A causal language model takes its inputs as labels, and shifts them in its own loss."""
        inputs, y, *_ = data.take(slice(8))
        labelled = Inputs(inputs.args, inputs.kwargs | {"labels": y.long()})
        output = self._network.whole_output(self._values, labelled)
        if getattr(output, "loss", None) is None or output.logits.shape[:-1] != y.shape:
            return False
        logits, y = output.logits.flatten(0, 1), y.to(output.logits.device, torch.int64)
        plain, shifted = (
            nn.functional.cross_entropy(logits, t.flatten()) for t in (y, _shifted(y))
        )
        return bool(abs(shifted - output.loss) < abs(plain - output.loss))

    def _placed(self, data: Data, predicted: Any) -> Data:
        if data.y is None:
            return data
        y, like = TORCH.array(data.y).detach(), self._like
        numbered = isinstance(predicted, TORCH.categorical) and not y.is_floating_point()
        weights = None if data.weights is None else self._cast(data.weights, like)
        return data._replace(
            y=y.to(like.device, torch.int64 if numbered else like.dtype), weights=weights
        )

    def _digest(self, data: Data) -> int:
        total = 0
        for rows, _ in windows(data.size, BATCH_SIZE, overlap=False):
            batch = data.take(rows)
            for part in batch.inputs.arrays + ([] if batch.y is None else [batch.y]):
                total = zlib.crc32(part.double().numpy(force=True).tobytes(), total)
        return total

    def _jit(self, function: Callable[..., Any]) -> Any:
        return torch.no_grad()(partial(function, self))

    @torch.no_grad()
    def _dry_run(self, function: Callable[[], Any]) -> Any:
        return pytree.tree_map_only(Tensor, TORCH.numpy, function())

    def _trial(self, method: Callable[..., Any], inputs: Inputs) -> Callable[[Arrays], Any]:
        rows = inputs.take(slice(4))
        return lambda arrays: self._dry_run(lambda: method(self._like_own(arrays), rows))

    def _summaries(
        self, draws: Arrays, frozen: Arrays, inputs: Inputs, visit: Any = None
    ) -> tuple[Arrays, dict[str, Any]]:
        key, seen = ("way", *draws), dict[str, Any]()
        if key not in self._compiled and not torch.compiler.is_exporting():
            trial = partial(self._summary, frozen=frozen, inputs=inputs.take(slice(2)))
            self._compiled[key] = best_way(trial, {n: v[0] for n, v in draws.items()}, frozen)

        def watching(draw: Arrays) -> Any:
            return Watching(self._network, frozen | draw, visit, seen) if visit else nullcontext()

        predict = partial(self._summary, frozen=frozen, inputs=inputs)
        return each_draw(predict, draws, frozen, self._compiled.get(key, "whole"), watching), seen

    def _check_net(self, data: Data) -> None:
        if "checked" not in self._compiled and self._head is None:
            super()._check_net(data)
            self._network.check_against_original(data.inputs.take(slice(2)))
            self._compiled["checked"] = True

    def _unused_sites(self, data: Data) -> list[str]:
        """A layer may serve only some rows, so a suspect gets up to a thousand."""
        unused = list(self._moments)
        later = (rows for rows, _ in windows(min(data.size, 1024), 64, overlap=False))
        for rows in (slice(2), *later):
            with _tracking({name: self._values[name] for name in unused}) as leaves:
                output = self._network(self._values | leaves, data.inputs.take(rows))
                if not (sums := [part.sum() for part in tracked(output)]):
                    continue
                gradients = torch.autograd.grad(sums, [*leaves.values()], allow_unused=True)
            if not (unused := [n for n, g in zip(unused, gradients, strict=True) if g is None]):
                break
        return unused

    def _cut(self, frozen: Arrays, batch: Inputs) -> Cut | None:
        return cut(self._output, Mode(self.weights, frozen), self._network.sites, batch)

    @torch.no_grad()
    def _fresh_weights(self, generator: np.random.Generator) -> Arrays:
        """Only the sampled layers, so that a pretrained backbone is safe."""
        torch.manual_seed(generator.integers(2**62))
        values = self._network.fresh_values()
        return self._like_own({name: values[name] for name in self.weights if name in values})

    def _in_training(self, data: Data, *, dropout: bool, normalize: bool) -> "NetModel":
        """Frozen layers below the sampled ones stay in evaluation mode, to be run but once."""
        if self._head:
            return self
        if (key := ("training", dropout, normalize)) not in self._compiled:
            layers = []
            if dropout:
                with _tracking({name: self._values[name] for name in self._moments}) as leaves:
                    rows = data.inputs.take(slice(2))
                    layers = self._network.layers_above(self._values | leaves, rows)
            network = self._network.in_training(layers, normalize=normalize)
            self._compiled[key] = replace(self, _network=network)
        return self._compiled[key]

    def _mcmc(
        self, data: Data, mode: Mode, seed: int, kernel: Arrays, lengths: Arrays, shown: bool
    ) -> Any:
        torch.manual_seed(seed)
        count, thinning = lengths["num_samples"], lengths["thinning"]
        kept = _Thinned(self, center=mode.weights, **kernel)
        kept.counts = iter([1] * lengths["num_warmup"] + [thinning] * (count // thinning))
        mcmc = pyro.infer.MCMC(
            kept, count // thinning, lengths["num_warmup"], disable_progbar=not shown
        )
        mcmc.run(data, frozen=mode.frozen)
        return to_inference_data(mcmc)

    @torch.no_grad()
    def _statistics(self, mode: Mode, inputs: Any, batches: np.ndarray) -> Arrays:
        frozen = {name: value.clone() for name, value in mode.frozen.items()}
        for count, rows in enumerate(batches, 1):
            self._network.averaging(count)(self._arrays(mode.weights, frozen), inputs.take(rows))
        return frozen

    @property
    def _changes_buffers(self) -> bool:
        return super()._changes_buffers or bool(self._network.spectral_norms)

    def _arrays(self, weights: Arrays, frozen: Arrays) -> Arrays:
        return frozen | self._network.with_padding(weights, frozen)

    def _density(
        self,
        temperature: float,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        frozen: Arrays | None = None,
    ) -> "NetDensity":
        """What ``BoundedMALA`` samples: this model's density, without the cost of Pyro."""
        data = training_rows(self, x, y, sample_weight).settled()
        self._check_net(data)
        return NetDensity(self, data, self._checked_frozen(frozen, "frozen"), temperature)

    def _checked_mode(self, mode: Any, what: str) -> Mode:
        """Also from a module or its ``state_dict``, which lacks learned noise."""
        mode = unwrapped(mode).state_dict() if isinstance(mode, nn.Module) else mode
        if isinstance(mode, Mapping):
            state = {name.replace("_orig_mod.", ""): value for name, value in mode.items()}
            if set(state) == set(self._network.module.state_dict()):
                values = self._values | self._like_own(
                    {n: state[n] for n in self._values if n in state}
                )
                values |= self._network.padding_rows(values)
                mode = Mode(*({name: values[name] for name in part} for part in self.mode))
        return super()._checked_mode(mode, what)


class NetDensity(GaussianPriorDensity):
    """The density of ``model._run``. Through Pyro, a small net's prior costs as much as the net."""

    rows_are_checked = True

    def __init__(self, model: NetModel, data: Data, frozen: Arrays, temperature: float) -> None:
        super().__init__(model._run, (data, frozen, model.batch_size), {}, temperature)
        if extra := sorted(set(self.structure.latent) - set(model.weights)):
            raise ValueError(
                f"The net declares the sites {extra}. Give the model that has "
                "them to BoundedMALA itself, or learn a scale with sigma=<its prior>."
            )
        self.model, self.data, self.frozen = model, data, frozen
        self.set_prior(
            {n: (model._like_own({n: mean})[n], sd) for n, (mean, sd) in model._moments.items()}
        )

    def other_terms(self, position: Tensor, rows: Rows | None, part: str) -> Terms:
        model, weights, terms = self.model, self.layout.unflatten(position), Terms()
        if model._learns_noise:
            transform, free = biject_to(model.sigma.support), weights[NOISE_SITE]
            weights[NOISE_SITE] = sigma = transform(free)
            if part != "rows":
                jacobian = transform.log_abs_det_jacobian(free, sigma).sum()
                terms[NOISE_SITE] = model.sigma.log_prob(sigma) + jacobian, 1
        if part not in ("prior", "shared"):
            batch = self.data.take(slice(None) if rows is None else rows.indices)
            predicted = model._targets(weights, self.frozen, batch.inputs)
            values = model._likelihood.of_rows(predicted, batch.y, batch.weights)
            given = None if rows is None else rows.weights
            terms[OBSERVED_SITE] = values, self.data.size / len(values) if given is None else given
        return terms

    def potential(self, position: Tensor, rows: Rows | None, part: str = "all") -> Tensor:
        """For second derivatives, which fused attention and cuDNN's recurrent layers lack."""
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            return super().potential(position, rows, part)

    def constrain(self, position: Tensor) -> Arrays:
        weights = self.layout.unflatten(position)
        if self.model._learns_noise:
            weights[NOISE_SITE] = biject_to(self.model.sigma.support)(weights[NOISE_SITE])
        return self.model._network.with_padding(weights, self.frozen)


class _Thinned(BoundedMALA):
    """Each draw takes the next of ``counts`` transitions. Pyro's ``MCMC`` would keep them all."""

    counts: Iterator[int]

    def sample(self, params: Any) -> Any:
        for _ in range(next(self.counts)):
            params = super().sample(params)
        return params


@contextmanager
def _tracking(weights: Arrays) -> Iterator[Arrays]:
    """The weights as leaves of a new graph, whatever the caller's mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield {name: value.clone().requires_grad_() for name, value in weights.items()}


def _shifted(labels: Tensor) -> Tensor:
    return nn.functional.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)


def as_model(
    net: nn.Module,
    *,
    likelihood: str | Callable[..., Any] = "categorical",
    sigma: Any = None,
    prior: Prior | None = None,
    layers: str | Sequence[str] | None = None,
    batch_size: int | None = None,
    class_weight: Any = None,
    class_axis: int | None = None,
    pretrained: nn.Module | Mapping[str, Tensor] | None = None,
) -> NetModel:
    """Turn a module into a Pyro model ``model(x, y=None)``. The module itself is left unchanged.

    The other arguments are those of ``pp_bounded.models.as_model``, with Pyro's distributions.

    Args:
        net: Maps a batch of inputs to a batch of outputs, or to something that has ``logits``. A
            copy of it is put in evaluation mode, and half precision becomes float32.
        layers: The layers to sample. By default the parameters that require gradients. If none
            does, a PEFT model's adapters, or else all. The others keep their values.
        pretrained: The module or the ``state_dict`` from which the net was fine-tuned. It may lack
            the net's head, and the prefix of its names.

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
    if not isinstance(pretrained, nn.Module | Mapping | None):
        raise TypeError(f"pretrained must be a module or a state_dict, not {type(pretrained)}.")
    network = Network(net)
    base = unwrapped(pretrained).state_dict() if isinstance(pretrained, nn.Module) else pretrained
    return NetModel._of(
        network, network.values, likelihood, sigma, prior=prior, layers=layers,
        batch_size=batch_size, class_weight=class_weight, class_axis=class_axis, pretrained=base,
    )  # fmt: skip
