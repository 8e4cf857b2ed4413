"""``curvature="layers"``: a region that is wide where the training inputs never point.

A kernel meets its inputs h as hᵀW, so a change δW matters as far as δWᵀ E[h hᵀ] δW. The axes of
E[h hᵀ] give an ellipsoid in which the outputs on the training data all change about equally little.
A diagonal curvature cannot see them: each single input is commonly active, but many combinations
never are.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace
from scipy.linalg import eigh

from pp_bounded.models._net.data import Data, Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from .recipes import beta_for_logits

PROBES = 128
# Added to a layer's curvature, as a share of its mean.
DAMPING = 3e-3
# The axes cost the cube of this to find. A kernel with more inputs keeps the coordinate axes.
MOST_INPUTS = 2048


class Block(NamedTuple):
    """An array's place in the flat vector, and how to read it as a matrix (inputs, outputs)."""

    name: str
    start: int
    stop: int
    inputs: int
    outputs_first: bool

    def matrix(self, values: Any) -> Any:
        if self.outputs_first:
            return values.reshape(-1, self.inputs).T
        return values.reshape(self.inputs, -1)

    def flat(self, matrix: Any) -> Any:
        return (matrix.T if self.outputs_first else matrix).reshape(-1)


@dataclass(frozen=True)
class Blocks:
    """In the sampler's order. To JAX this is a constant, and no tree of arrays."""

    each: tuple[Block, ...]

    @classmethod
    def of(cls, model: BaseModel[Any]) -> "Blocks":
        blocks, start = [], 0
        for name in sorted(model.weights):
            shape, inputs, outputs_first = model._network.sites[name]
            blocks.append(
                Block(name, start, start := start + math.prod(shape), inputs, outputs_first)
            )
        return cls(tuple(blocks))


class LayerScale(NamedTuple):
    """A ``Scale`` Q diag(factor), where Q turns each block's inputs by its ``axes``, if any."""

    factor: Any
    axes: Arrays
    blocks: Blocks

    @property
    def inverse(self) -> None:
        return None

    @property
    def dense(self) -> bool:
        return False

    def times(self, vector: Any) -> Any:
        return self._turn(self.factor * vector, back=False)

    def transpose_times(self, vector: Any) -> Any:
        return self.factor * self._turn(vector, back=True)

    def solve(self, vector: Any) -> Any:
        return self._turn(vector, back=True) / self.factor

    def transpose_solve(self, vector: Any) -> Any:
        return self._turn(vector / self.factor, back=False)

    def sd(self, xp: Any) -> Any:
        squares = {name: axes**2 for name, axes in self.axes.items()}
        return xp.sqrt(LayerScale(self.factor**2, squares, self.blocks).times(1))

    def _turn(self, vector: Any, *, back: bool) -> Any:
        parts = []
        for block in self.blocks.each:
            part = vector[block.start : block.stop]
            if (axes := self.axes.get(block.name)) is not None:
                part = block.flat((axes.T if back else axes) @ block.matrix(part))
            parts.append(part)
        return array_namespace(vector).concat(parts)


def layer_region(
    model: BaseModel[Any],
    mode: Mode,
    data: Data,
    generator: np.random.Generator,
    beta: float | None,
    temperature: float = 1.0,
) -> tuple[LayerScale, float]:
    """The region's shape, and its β: the given one, or else the rule's.

    The shape is a Laplace scale without the prior: the Gauss-Newton matrix's, as one factor over
    each array's inputs. Every row gets the data's mean Fisher information. With its own, the few
    rows near a decision boundary would set the shape, and the ordinary ones would look strange.
    """
    blocks, like = Blocks.of(model), next(iter(mode.weights.values()))
    moments, information = _mean_moments(model, mode, data, generator)
    information = max(data.size * information, 1.0)
    factors, all_axes, squared_change = [], {}, 0.0
    for block in blocks.each:
        values = moments[block.name]
        if values.ndim == 2:
            values, axes = eigh(values, driver="evd")
            all_axes[block.name] = model._cast(axes, like)
        values = np.maximum(values.astype(float), 0)
        # An array that the outputs do not depend on is left to the prior's bound.
        variances = 1 / (information * (values + DAMPING * values.mean() + 1e-30))
        outputs = (block.stop - block.start) // block.inputs
        squared_change += outputs * float(values @ variances)
        factors.append(block.flat(np.repeat(np.sqrt(variances)[:, None], outputs, axis=1)))
    heat = math.sqrt(temperature)
    beta = beta or beta_for_logits(heat * math.sqrt(squared_change))
    # No axis of the region is longer than the prior is wide, or the prior would be stiff.
    factor = heat * np.minimum(np.concatenate(factors), prior_sds(model) / min(beta, 1))
    return LayerScale(model._cast(factor, like), all_axes, blocks), beta


def prior_sds(model: BaseModel[Any]) -> np.ndarray:
    blocks = Blocks.of(model).each
    return np.concatenate([np.full(b.stop - b.start, model._moments[b.name].sd) for b in blocks])


def _mean_moments(
    model: BaseModel[Any], mode: Mode, data: Data, generator: np.random.Generator
) -> tuple[dict[str, np.ndarray], float]:
    library, like = model._library, next(iter(mode.weights.values()))
    size, information = model.batch_size or data.size, 0.0
    totals: dict[str, Any] = {}
    shapes: dict[Any, tuple[int, ...]] = {}
    for _ in range(PROBES):
        inputs = data.inputs.take(library.array(generator.integers(data.size, size=size)))
        key = tuple(tuple(array.shape) for array in inputs.arrays)
        if key not in shapes:
            output = model._dry_run(lambda i=inputs: {"logits": model._output(*mode, i)})  # type: ignore[misc]
            shapes[key] = output["logits"].shape
        mix = model._cast(generator.standard_normal(shapes[key], np.float32), like)
        moments, share = model._jit(_moments)(mode, inputs, mix)
        totals = {name: totals.get(name, 0) + value for name, value in moments.items()}
        information += float(share) / size / PROBES
    means = {name: total / PROBES for name, total in library.on_host(totals).items()}
    if not all(np.isfinite(mean).all() for mean in means.values()):
        raise FloatingPointError("The net's gradient is not finite at the mode. Train it again.")
    return means, information


def _moments(model: BaseModel[Any], mode: Mode, inputs: Inputs, mix: Any) -> tuple[Arrays, Any]:
    """Each block's G Gᵀ, for G the gradient of a unit mix of the logits, and their information.

    That is E[h hᵀ] up to each row's weight, for any net and without a look inside it. The rows'
    combinations are independent, so one gradient of a batch serves them all.
    """
    library, xp = model._library, model._library.xp
    logits, pull = model._pullback(*mode, inputs)
    if model.likelihood == "categorical":
        # Adding a constant to all the logits changes nothing.
        mix = mix - xp.mean(mix, axis=-1, keepdims=True)
        probs = xp.exp(library.log_softmax(logits, -1))
    else:
        probs = library.sigmoid(logits)
    gradient, moments = pull(mix / xp.sqrt(xp.sum(mix**2))), {}
    for block in Blocks.of(model).each:
        g = block.matrix(gradient[block.name])
        square = g @ g.T if 1 < block.inputs <= MOST_INPUTS else xp.sum(g**2, axis=1)
        moments[block.name] = square / g.shape[1]
    return moments, xp.sum(probs * (1 - probs))
