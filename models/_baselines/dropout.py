"""MC dropout (Gal and Ghahramani, 2016), in weight space, so that it suits any net.

To drop a unit is to zero the weights that read it. A mask is then a draw of the weights, and one
mask serves a whole batch.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from pp_bounded._arguments import positive
from pp_bounded._io.inference_data import InferenceData
from pp_bounded.models._jax.model import NetModel
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.layers import belongs, check_layers
from pp_bounded.models._net.mode import Arrays, Mode

from .task import Task, mixture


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
    shapes = {name: _mask_shape(model, name) for name in _kernels(model, task.data.inputs, layers)}

    def masks(generator: np.random.Generator, count: int) -> Arrays:
        return {
            name: (generator.random((count, *shape)) >= rate) / np.float32(1 - rate)
            for name, shape in shapes.items()
        }

    chains = []
    for number in range(len(task.wanted.given)):
        draw_masks = partial(masks, task.generator(number))
        weights, frozen = task.train(number, optimizer, draw_masks)
        drawn = draw_masks(task.num_draws).items()
        masked = [{name: weights[name] * m[i] for name, m in drawn} for i in range(task.num_draws)]
        chains.append([Mode(weights | part, frozen) for part in masked])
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
