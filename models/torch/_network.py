"""A module as a pure function of named tensors."""

import copy
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvTransposeNd
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.outputs import logits_in
from pp_bounded.models._net.priors import Site

from ._copying import private_copy, unwrapped
from ._library import HALVES

IN_USE = threading.RLock()
"""Held while a module has one draw's tensors in place of its own."""

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

Switches = list[tuple[nn.Module, str, Any]]
"""Attributes of layers, and the values that they have while the net is called."""


class Network:
    """A private copy of a module, in evaluation mode and at least single precision. See ``Net``.

    Attributes:
        sites: The parameters. One that several layers share has the first of its names.
        padding: An embedding's site → its padding row, and the frozen array that holds that row.
        norms: The layers that keep running statistics.
        shifts_labels: Whether the net's own loss scores each token on the next label, once known.
    """

    def __init__(self, net: nn.Module) -> None:
        self.module = module = private_copy(net).eval()
        self._original: Any = weakref.ref(unwrapped(net)), repr(unwrapped(net))
        module._apply(lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor)
        parameters = {n: p for n, p in module.named_parameters() if p.is_floating_point()}
        if not parameters:
            raise ValueError("The net has no floating-point parameters, so nothing to sample.")
        trainable = [name for name, value in parameters.items() if value.requires_grad]
        self.default_sites = trainable or _adapters(module, parameters) or list(parameters)
        module.requires_grad_(False).zero_grad()
        self.sites = {name: _site(module, name) for name in sorted(parameters)}
        self.signature = inspect.signature(module.forward)
        self.shifts_labels: bool | None = None

        first: dict[int, str] = {}
        self._names = {
            name: first.setdefault(id(value), name)
            for named in (module.named_parameters, module.named_buffers)
            for name, value in named(remove_duplicate=False)
            # BatchNorm's counter has no effect on the output.
            if not name.endswith("num_batches_tracked")
        }
        self.aliases = {name: site for name, site in self._names.items() if site in self.sites}
        # Where each tensor is kept. A layer that is registered twice appears once.
        places = {}
        for name, first_name in self._names.items():
            path, _, attribute = name.rpartition(".")
            places[id(module.get_submodule(path)), attribute] = name, first_name
        self._places = dict(places.values())
        self._own = self._tensors()
        self._attends = any(isinstance(m, nn.MultiheadAttention) for m in module.modules())
        norms = (layer for layer in module.modules() if isinstance(layer, _NormBase))
        self.norms: list[nn.Module] = [norm for norm in norms if norm.track_running_stats]
        self.has_norms = bool(self.norms)
        self._make_layers_differentiable()
        self.optional = {n for n, value in self._own.items() if not value.is_floating_point()}
        self.optional |= {row for _, row in self.padding.values()}

    def _make_layers_differentiable(self) -> None:
        self.padding: dict[str, tuple[int, str]] = {}
        self._max_norms: dict[str, tuple[float, float]] = {}
        self._switches: Switches = []
        self._recurrent_dropout: dict[nn.Module, float] = {}
        for path, layer in self.module.named_modules():
            site = self.aliases.get(f"{path}.weight".lstrip("."))
            if isinstance(layer, _EMBEDDINGS) and site:
                if layer.padding_idx is not None:
                    self.padding[site] = layer.padding_idx, f"{site}_padding_row"
                if layer.max_norm is not None:
                    self._max_norms[site] = layer.norm_type, layer.max_norm
                # The first two change only the gradient, and the last writes into the weights.
                layer.sparse, layer.scale_grad_by_freq, layer.max_norm = False, False, None
            elif isinstance(layer, nn.RNNBase):
                # cuDNN has no backward pass in evaluation mode. Without dropout, the modes agree.
                self._recurrent_dropout[layer] = layer.dropout
                layer.training, layer.dropout = True, 0.0
            if getattr(layer, "gradient_checkpointing", False) is True:
                # Its second pass would come after the draw's tensors have left the module.
                layer.gradient_checkpointing = False  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_original": (lambda: None, "")}

    def _tensors(self) -> Arrays:
        tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {name: tensors[name].detach() for name in sorted(set(self._names.values()))}

    @property
    def values(self) -> Arrays:
        values = self._tensors()
        return values | self.padding_rows(values)

    def padding_rows(self, arrays: Arrays) -> Arrays:
        return {row: arrays[site][index].clone() for site, (index, row) in self.padding.items()}

    def with_padding(self, weights: Arrays, frozen: Arrays) -> Arrays:
        """The weights with each padding row put back, since training never moves one."""
        return weights | {
            site: weights[site].select_scatter(frozen[row], 0, index)
            for site, (index, row) in self.padding.items()
            if site in weights and row in frozen
        }

    @torch.no_grad()
    def net_with(self, arrays: Arrays) -> nn.Module:
        """A module of the user's class that holds these arrays."""
        net = private_copy(self.module).eval()
        for name, tensor in (*net.named_parameters(), *net.named_buffers()):
            tensor.copy_(arrays.get(name, tensor)).requires_grad_(name in self.default_sites)
            if name in self._max_norms:
                net.get_submodule(name.rpartition(".")[0]).max_norm = self._max_norms[name][1]  # type: ignore[assignment]
        return net

    def has_channels_first(self, ndim: int) -> bool:
        homes = (type(module).__module__ for module in self.module.modules())
        return ndim > 3 or not any(home.startswith("transformers.") for home in homes)

    def __call__(self, arrays: Arrays, inputs: Inputs) -> Any:
        return logits_in(self.whole_output(arrays, inputs))

    def whole_output(self, arrays: Arrays, inputs: Inputs) -> Any:
        like = arrays[next(iter(self.sites))]
        arrays = arrays | {
            name: torch.renorm(arrays[name], power, 0, limit)
            for name, (power, limit) in self._max_norms.items()
        }
        tensors = {
            name: arrays[first] if first in arrays else self._own[first].to(like.device)
            for name, first in self._places.items()
        }
        return self._call(self.module, tensors, inputs, like)

    def _call(self, module: nn.Module, tensors: Arrays, inputs: Inputs, like: Tensor) -> Any:
        def moved(x: Tensor) -> Tensor:
            # A copy, or a layer that works in place would change the caller's data.
            return x.to(like.device, like.dtype if x.is_floating_point() else None, copy=True)

        with IN_USE, ExitStack() as restoring:
            for layer, name, value in self._switches:
                restoring.callback(vars(layer).__setitem__, name, getattr(layer, name))
                vars(layer)[name] = value
            if self._attends:
                # The fast path, taken only without gradients, differs at padded positions.
                attention = torch.backends.mha
                restoring.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
                attention.set_fastpath_enabled(False)
            return torch.func.functional_call(
                module, tensors, *inputs.map(moved), tie_weights=False
            )

    def before_activation(self, arrays: Arrays, inputs: Inputs) -> Tensor | None:
        with _LastActivation() as last:
            output = self(arrays, inputs)
        if last.result is output:
            return last.logits
        # An exported tensor has no address.
        exporting = torch.compiler.is_exporting()
        if exporting or last.result is None or last.result.data_ptr() != output.data_ptr():
            return None
        if last.result.stride() != last.logits.stride():
            last.logits = torch.empty_like(last.result).copy_(last.logits)
        # The output is a view of the activation's result, so the same view gives its logits.
        return last.logits.as_strided(output.shape, output.stride())

    @torch.no_grad()
    def check_against_original(self, inputs: Inputs) -> None:
        """Refuse a copy that differs from the user's module, if that is still as it was."""
        net, then = self._original[0](), self._original[1]
        if net is None or repr(net) != then:
            return
        theirs = dict(net.named_parameters(remove_duplicate=False)) | dict(
            net.named_buffers(remove_duplicate=False)
        )
        if not set(self._places) <= set(theirs):
            return
        ours, like = self(self._own, inputs), theirs[next(iter(self.sites))]
        tensors = {
            n: self._own[first].to(theirs[n], copy=True) for n, first in self._places.items()
        }
        with _evaluating(net):
            own = logits_in(self._call(net, tensors, inputs, like))
        if not isinstance(ours, Tensor):
            return
        coarse = any(t.dtype in HALVES for t in tensors.values()) or hasattr(
            net, "_original_forward"
        )
        room = (0.1 if coarse else 1e-3) * float(ours.nan_to_num(0, 0, 0).abs().max()) + 1e-6
        if not torch.allclose(own.to(ours), ours, 0, room, equal_nan=True):
            raise ValueError(
                "With the same weights, a copy of the net does not give the net's own output. The "
                "net is random even in evaluation mode, keeps a state from call to call, or has a "
                "hook that reads another module. Make its output depend on the input alone."
            )

    @property
    def spectral_norms(self) -> list[nn.Module]:
        """Their buffers follow the weights' largest singular value, but only in training mode."""
        return [
            layer
            for layer in self.module.modules()
            if isinstance(layer, _SpectralNorm)
            or any(isinstance(hook, SpectralNorm) for hook in layer._forward_pre_hooks.values())
        ]

    def fresh_values(self) -> Arrays:
        """What each layer's own initialiser gives. A layer that has none keeps its values."""
        other = copy.copy(self)
        other.module = private_copy(self.module)
        for layer in reversed(list(other.module.modules())):
            with parametrize.cached():
                for name in ("reset_parameters", "_reset_parameters"):
                    getattr(layer, name, lambda: None)()
                weight: Any = getattr(layer, "weight", None)
            # A normalised weight is computed from parameters that the initialiser does not know.
            if parametrize.is_parametrized(layer, "weight"):
                layer.weight = weight
            for name in {"weight_v", "weight_orig"} & set(layer._parameters):
                getattr(layer, name).copy_(weight)
        return other.values

    def in_training(self, layers: Collection[nn.Module], *, normalize: bool) -> "Network":
        """With these layers in training mode. The norms leave their statistics as they are."""
        norms, recurrent = self.norms, self._recurrent_dropout
        training = {*layers, *self.spectral_norms} - {*norms}
        switches: Switches = [(layer, "training", True) for layer in training]
        switches += [(layer, "dropout", recurrent[layer]) for layer in training & {*recurrent}]
        for norm in norms if normalize else ():
            switches += [(norm, "training", True), (norm, "track_running_stats", False)]
        return self._switched(switches)

    def averaging(self, count: int) -> "Network":
        """Its norms take the batch's statistics as the ``count``-th into their averages."""
        settings = {"training": True, "momentum": 1 / count}.items()
        return self._switched([(norm, *setting) for norm in self.norms for setting in settings])

    def layers_above(self, arrays: Arrays, inputs: Inputs) -> list[nn.Module]:
        """Those whose output depends on an array that requires gradients."""
        found = []

        def note(layer: nn.Module, _: Any, output: Any) -> None:
            if tracked(output):
                found.append(layer)

        with IN_USE, ExitStack() as hooks:
            for layer in self.module.modules():
                hooks.enter_context(layer.register_forward_hook(note))
            self(arrays, inputs)
        return found

    def _switched(self, switches: Switches) -> "Network":
        other = copy.copy(self)
        other._switches, other._original = switches, self._original
        return other


def tracked(output: Any) -> list[Tensor]:
    """Those tensors of an output, in any form, that require gradients."""
    parts = pytree.tree_leaves(getattr(output, "__dict__", None) or output)
    return [part for part in parts if getattr(part, "requires_grad", False)]


class _LastActivation(TorchFunctionMode):
    logits: Tensor
    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("softmax", "sigmoid", "special_expit", "exp"):
            self.logits, self.result = args[0], result
        return result


@contextmanager
def _evaluating(net: nn.Module) -> Iterator[None]:
    """In evaluation mode for a while, and without compiling anything."""
    modes = [(module, module.training) for module in net.modules()]
    with ExitStack() as eager:
        if "torch._dynamo" in sys.modules:
            eager.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            net.eval()
            yield
        finally:
            for module, training in modes:
                module.training = training


def _adapters(net: nn.Module, names: Collection[str]) -> list[str]:
    """PEFT freezes a reloaded model whole, but an adapter's name is in those of its weights."""
    adapters = {name for module in net.modules() for name in vars(module).get("peft_config", ())}
    adapters = {getattr(net, "active_adapter", None)} & adapters or adapters
    return [
        name
        for name in names
        if adapters & set(name.split(".")) or (not adapters and "lora_" in name)
    ]


def _site(net: nn.Module, name: str) -> Site:
    path, _, role = name.rpartition(".")
    module, shape = net.get_submodule(path), tuple(net.get_parameter(name).shape)
    if role.startswith("bias") or isinstance(module, (*_EMBEDDINGS, nn.LayerNorm)):
        return Site(shape, 1)
    if isinstance(module, _ConvTransposeNd):
        return Site(shape, shape[0] // module.groups * math.prod(shape[2:]), True)
    if type(module).__name__ == "Conv1D" and len(shape) == 2:
        # GPT-2's dense layer, which stores its matrix the other way round.
        return Site(shape, shape[0])
    return Site(shape, math.prod(shape[1:]), True)
