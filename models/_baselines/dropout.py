"""MC dropout (Gal and Ghahramani, 2016), in weight space, so that it suits any net.

To drop a unit is to zero the weights that read it. A mask is then a draw of the weights, and one
mask serves a whole batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import jax

from pp_bounded._arguments import positive
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._jax.layer_inputs import visit_layers
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._jax.network import SEED
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode, belongs, checked_layers
from pp_bounded.models._pipeline.training import Training

from .task import Task, mixture


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Dropping(NetModel):
    """In training, it drops a share ``rate`` of the units that these ``kernels`` read."""

    kernels: list[str]
    rate: float

    def masked(self, weights: Arrays, seed: Any) -> Arrays:
        keys, masked = jax.random.split(jax.random.key(seed), len(self.kernels)), dict(weights)
        for name, key in zip(self.kernels, keys, strict=True):
            kept = jax.random.bernoulli(key, 1 - self.rate, _mask_shape(self, name))
            masked[name] = weights[name] * kept / (1 - self.rate)
        return masked

    def _output(self, weights: Arrays, frozen: Arrays, inputs: Inputs, *, y: Any = None) -> Any:
        masked = self.masked(weights, frozen[SEED]) if SEED in frozen else weights
        return super()._output(masked, frozen, inputs, y=y)


def dropout(
    task: Task,
    *,
    rate: float = 0.3,
    layers: str | Sequence[str] | None = None,
    optimizer: Any = None,
) -> InferenceData:
    model = task.model
    if positive("rate", rate, "The paper's is 0.3.") >= 1:
        raise ValueError(f"rate is the share of units to drop, so it must be under 1, not {rate}.")
    own = {field.name: getattr(model, field.name) for field in fields(model) if field.init}
    dropping = _Dropping(**own, kernels=_kernels(model, task.data.inputs, layers), rate=rate)
    training = Training(task.epochs, optimizer=optimizer, progress_bar=task.progress_bar)
    masked, chains = dropping._jit(_Dropping.masked), []
    for number, given in enumerate(task.wanted.given):
        start = given or task.wanted.start
        weights, frozen = training.run(dropping, task.data, task.generator(number, 0), start)
        seeds = task.generator(number).integers(2**31, size=task.num_draws)
        chains.append([Mode(masked(weights, seed), frozen) for seed in seeds])
    return mixture(chains)


def _mask_shape(model: NetModel, name: str) -> tuple[int, ...]:
    """One entry for each of the kernel's input units or channels."""
    shape, _, outputs_first = model._network.sites[name]
    inputs = min(1, len(shape) - 1) if outputs_first else max(len(shape) - 2, 0)
    return tuple(size if axis == inputs else 1 for axis, size in enumerate(shape))


def _kernels(model: NetModel, x: Inputs, layers: str | Sequence[str] | None) -> list[str]:
    """By default the dense ones, but for the net's first layer, whose inputs are the data."""
    sites = model._network.sites
    kernels = [name for name in model._moments if len(sites[name].shape) >= 2]
    if layers is None:
        # In the order of their use. Names are sorted, and so say nothing of that.
        used = visit_layers(model._network, model._values, x.take(slice(1)), lambda *_: None)
        first = next(iter(used), None)
        chosen = [name for name in kernels if len(sites[name].shape) == 2 and name != first]
    else:
        layers = checked_layers(layers, kernels, "layers")
        chosen = [name for name in kernels if any(belongs(name, layer) for layer in layers)]
    if not chosen:
        raise ValueError(
            "There is no dense layer after the first whose inputs could be dropped. Name some in "
            f"layers; the sampled kernels are {kernels}."
        )
    return chosen
