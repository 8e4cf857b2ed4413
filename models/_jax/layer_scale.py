"""``curvature="layers"``: a region that is wide where the training inputs never point.

A kernel meets its inputs h as hᵀW, so a change δW matters as far as δWᵀ E[h hᵀ] δW. The axes of
E[h hᵀ] give an ellipsoid in which the outputs on the training data all change about equally little.
A diagonal curvature cannot see them: each single input is commonly active, but many combinations
never are.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import eigh

from pp_bounded._jax.layout import Layout
from pp_bounded.models._pipeline.recipes import beta_for_logits

from .model import Mode, NetModel
from .network import Arrays, has_outputs_first

PROBES = 128
# Added to a layer's curvature, as a share of its mean.
DAMPING = 3e-3
# The axes cost the cube of this to find. A kernel with more inputs keeps the coordinate axes.
MOST_INPUTS = 2048


class Block(NamedTuple):
    """An array's place in the flat vector, and how to read it as a matrix (inputs, outputs)."""

    start: int
    stop: int
    inputs: int
    outputs_first: bool

    def matrix(self, vector: Any) -> Any:
        part = vector[self.start : self.stop]
        if self.outputs_first:
            return part.reshape(-1, self.inputs).T
        return part.reshape(self.inputs, -1)

    def flat(self, matrix: Any) -> Any:
        return (matrix.T if self.outputs_first else matrix).reshape(-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerScale:
    """A ``Scale`` Q diag(factor), where Q turns each block's inputs by its ``axes``, if any."""

    factor: Any
    axes: tuple[Any, ...]
    blocks: tuple[Block, ...] = field(metadata={"static": True})

    inverse = None
    dense = False

    def times(self, vector: Any) -> Any:
        return self._turn(self.factor * vector, back=False)

    def transpose_times(self, vector: Any) -> Any:
        return self.factor * self._turn(vector, back=True)

    def solve(self, vector: Any) -> Any:
        return self._turn(vector, back=True) / self.factor

    def transpose_solve(self, vector: Any) -> Any:
        return self._turn(vector / self.factor, back=False)

    def sd(self, xp: Any) -> Any:
        squares = tuple(None if axes is None else axes**2 for axes in self.axes)
        return xp.sqrt(LayerScale(self.factor**2, squares, self.blocks).times(1))

    def _turn(self, vector: Any, *, back: bool) -> Any:
        parts = []
        for block, axes in zip(self.blocks, self.axes, strict=True):
            matrix = block.matrix(vector)
            if axes is not None:
                matrix = (axes.T if back else axes) @ matrix
            parts.append(block.flat(matrix))
        return (np if isinstance(vector, np.ndarray) else jnp).concatenate(parts)


def layer_region(
    model: NetModel,
    mode: Mode,
    x: jax.Array,
    key: jax.Array,
    beta: float | None,
    temperature: float = 1.0,
) -> tuple[LayerScale, float]:
    """The region's shape, and its β: the given one, or else the rule's."""
    (scale, logit_sd), heat = _curvature(model, mode, x, key), math.sqrt(temperature)
    beta = beta or beta_for_logits(heat * logit_sd)
    # No axis of the region is longer than the prior is wide, or the prior would be stiff.
    widest = prior_sds(model) / min(beta, 1)
    return replace(scale, factor=heat * jnp.minimum(scale.factor, widest)), beta


def prior_sds(model: NetModel) -> np.ndarray:
    parts = Layout.of(model.weights).slices.items()
    return np.concatenate([np.full(p.stop - p.start, model._moments[name].sd) for name, p in parts])


def _curvature(
    model: NetModel, mode: Mode, x: jax.Array, key: jax.Array
) -> tuple[LayerScale, float]:
    """A Laplace scale without the prior, and the rms change of a logit under its draws.

    It is the Gauss-Newton matrix's, as one factor over each array's inputs. Every row gets the
    data's mean Fisher information. With its own, the few rows near a decision boundary would set
    the shape, and the ordinary ones would look strange.
    """
    blocks = _blocks(model)
    moments, information = jax.device_get(model._jit(_moments)(*mode, x, key))
    if not all(np.isfinite(moment).all() for moment in moments):
        raise FloatingPointError("The net's gradient is not finite at the mode. Train it again.")
    information = max(len(x) * float(information), 1.0)
    factors, all_axes, change = [], [], 0.0
    for block, moment in zip(blocks, moments, strict=True):
        values, axes = eigh(moment, driver="evd") if moment.ndim == 2 else (moment, None)
        values = np.maximum(values.astype(float), 0)
        # An array that the outputs do not depend on is left to the caller's bound.
        variances = 1 / (information * (values + DAMPING * values.mean() + 1e-30))
        outputs = (block.stop - block.start) // block.inputs
        change += outputs * float(values @ variances)
        factors.append(block.flat(np.repeat(np.sqrt(variances)[:, None], outputs, axis=1)))
        all_axes.append(None if axes is None else jnp.asarray(axes))
    scale = LayerScale(jnp.asarray(np.concatenate(factors), float), tuple(all_axes), blocks)
    return scale, math.sqrt(change)


def _blocks(model: NetModel) -> tuple[Block, ...]:
    return tuple(
        Block(part.start, part.stop, model._network.sites[name].fan_in, has_outputs_first(name))
        for name, part in Layout.of(model.weights).slices.items()
    )


def _moments(
    model: NetModel, weights: Arrays, frozen: Arrays, x: jax.Array, key: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """Each block's E[G Gᵀ], for G a row's gradient of a random unit combination of the logits.

    That is E[h hᵀ] up to each row's weight, for any net and without a look inside it. The rows'
    combinations are independent, so one gradient of a batch serves them all.
    """
    blocks, layout, size = _blocks(model), Layout.of(weights), model.batch_size
    assert size is not None

    def probe(key: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        rows_key, mix_key = jax.random.split(key)
        inputs = x[jax.random.randint(rows_key, (size,), 0, len(x))]
        logits, pull = jax.vjp(lambda weights: model._network(frozen | weights, inputs), weights)
        mix = jax.random.normal(mix_key, logits.shape, logits.dtype)
        if model.likelihood == "categorical":
            # Adding a constant to all the logits changes nothing.
            mix, probs = mix - mix.mean(-1, keepdims=True), jax.nn.softmax(logits)
        else:
            probs = jax.nn.sigmoid(logits)
        gradient = layout.flatten(pull(mix / jnp.linalg.norm(mix.ravel()))[0])
        moments = []
        for block in blocks:
            g = block.matrix(gradient)
            square = g @ g.T if 1 < block.inputs <= MOST_INPUTS else jnp.sum(g**2, axis=1)
            moments.append(square / g.shape[1])
        return moments, jnp.sum(probs * (1 - probs)) / size

    def add(total: Any, key: jax.Array) -> Any:
        return jax.tree.map(lambda a, b: a + b / PROBES, total, probe(key)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(probe, key))
    return jax.lax.scan(add, zeros, jax.random.split(key, PROBES))[0]
