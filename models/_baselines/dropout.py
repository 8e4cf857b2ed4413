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
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._jax.network import SEED
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.layers import belongs, check_layers
from pp_bounded.models._net.mode import Arrays, Mode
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
        first = _first_kernel(model, x)
        chosen = [name for name in kernels if len(sites[name].shape) == 2 and name != first]
    else:
        layers = [layers] if isinstance(layers, str) else list(layers)
        for layer in layers:
            check_layers([layer], kernels, "layers")
        chosen = [name for name in kernels if any(belongs(name, layer) for layer in layers)]
    if not chosen:
        raise ValueError(
            "There is no dense layer after the first whose inputs could be dropped. Name some in "
            f"layers; the sampled kernels are {kernels}."
        )
    return chosen


def _first_kernel(model: NetModel, x: Inputs) -> str | None:
    """The first that the net uses. Names are sorted, and so say nothing of that."""
    network = model._network
    names = [name for name, site in network.sites.items() if len(site.shape) >= 2]

    def run(kernels: list[jax.Array], x: Inputs) -> Any:
        arrays = model._values | dict(zip(names, kernels, strict=True))
        return network.apply(arrays, x)

    # Without jit, which would hide the order inside a single equation.
    with jax.disable_jit():
        jaxpr = jax.make_jaxpr(run)([model._values[name] for name in names], x.take(slice(1))).jaxpr
    owners = dict(zip(map(id, jaxpr.invars), names, strict=False))
    used = (id(variable) for equation in jaxpr.eqns for variable in equation.invars)
    return next((owners[variable] for variable in used if variable in owners), None)
