"""Any net as a pure function of named arrays, whichever library built it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pp_bounded._jax.convolution import loop_safe
from pp_bounded.models._net.priors import Site

Arrays: TypeAlias = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Network:
    """A net without its floating-point arrays.

    Attributes:
        evaluate: ``(tree, x) -> output``, in evaluation mode.
        normalize: ``(tree, x) -> (output, tree)``, with BatchNorm on the batch's own statistics,
            which the new tree holds; None if there are none to update.
        treedef: Rebuilds the tree from its leaves.
        names: The name of each leaf; None for a leaf that is no floating-point array.
        constants: Those other leaves, by position.
        sites: The named leaves that are weights. The rest are statistics.
    """

    evaluate: Callable[[Any, Any], Any]
    normalize: Callable[[Any, Any], Any] | None
    treedef: Any
    names: tuple[str | None, ...]
    constants: Mapping[int, Any]
    sites: Mapping[str, Site]

    def __call__(self, arrays: Arrays, x: Any) -> jax.Array:
        """The output on a batch, each input on its own."""
        output = loop_safe(lambda arrays, x: self.evaluate(self._tree(arrays), x))(arrays, x)
        if not isinstance(output, jax.Array) or output.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"The net must return one array with a row for each of its {len(x)} inputs, not "
                f"{jax.tree.map(jnp.shape, output)}. Wrap a net for single inputs in jax.vmap."
            )
        return output

    def with_batch_statistics(self, arrays: Arrays, x: Any) -> tuple[jax.Array, Arrays]:
        """The output when BatchNorm uses this batch's statistics, and those statistics."""

        def run(arrays: Arrays, x: Any) -> tuple[jax.Array, Arrays]:
            assert self.normalize is not None
            output, tree = self.normalize(self._tree(arrays), x)
            leaves = zip(self.names, jax.tree.leaves(tree), strict=True)
            return output, {name: leaf for name, leaf in leaves if name and name not in self.sites}

        return loop_safe(run)(arrays, x)

    def initial_weights(self, key: jax.Array, present: Arrays) -> Arrays:
        """Weights to train from: LeCun normal kernels, zero biases and unit scales.

        A vector whose name does not give away its role keeps its ``present`` value.
        """
        weights = {}
        keys = jax.random.split(key, len(self.sites))
        for subkey, (name, site) in zip(keys, self.sites.items(), strict=True):
            value, role = present[name], name.rpartition(".")[2]
            if role == "bias":
                value = jnp.zeros_like(value)
            elif len(site.shape) >= 2 and role != "scale":
                value = jax.random.normal(subkey, site.shape, value.dtype) / math.sqrt(site.fan_in)
            elif role == "scale" or (role == "weight" and site.shape):
                value = jnp.ones_like(value)
            weights[name] = value
        return weights

    def _tree(self, arrays: Arrays) -> Any:
        leaves = [arrays[name] if name else self.constants[i] for i, name in enumerate(self.names)]
        return self.treedef.unflatten(leaves)


def from_module(module: nnx.Module) -> tuple[Network, Arrays]:
    """Take a copy of an NNX module apart. Its ``nnx.Param`` variables are the weights."""
    module = nnx.clone(module)
    module.eval()
    graphdef, state = nnx.split(module)

    norms = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.BatchNorm)]
    for norm in norms:
        # Without momentum, the stored statistics are those of the last batch alone.
        norm.use_running_average, norm.momentum = False, 0.0
    normalize = partial(_normalize_module, nnx.graphdef(module)) if norms else None

    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    labels = [
        (_name(path + inner[1:]), isinstance(node, nnx.Param))
        for path, node in nodes
        for inner, _ in jax.tree.leaves_with_path(node)
    ]
    leaves, treedef = jax.tree.flatten(state)
    return _assemble(partial(_evaluate_module, graphdef), normalize, treedef, leaves, labels)


def from_function(apply_fn: Callable[[Any, Any], Any], params: Any) -> tuple[Network, Arrays]:
    """Name the leaves of ``params``. Of Linen's collections, only "params" holds weights."""
    collections = isinstance(params, Mapping) and "params" in params
    with_paths, treedef = jax.tree.flatten_with_path(params)
    leaves, labels = [], []
    for path, leaf in with_paths:
        is_weight = not collections or _name(path[:1]) == "params"
        name = _name(path[1:] if collections and is_weight else path) or "weights"
        labels.append((name, is_weight))
        # Equinox's layers keep the switch for evaluation mode in a leaf of this name.
        leaves.append(True if leaf is False and _name(path[-1:]) == "inference" else leaf)
    return _assemble(apply_fn, None, treedef, leaves, labels)


def _assemble(
    evaluate: Callable[[Any, Any], Any],
    normalize: Callable[[Any, Any], Any] | None,
    treedef: Any,
    leaves: list[Any],
    labels: list[tuple[str, bool]],
) -> tuple[Network, Arrays]:
    names: list[str | None] = []
    arrays, constants, sites = {}, {}, {}
    for i, (leaf, (name, is_weight)) in enumerate(zip(leaves, labels, strict=True)):
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        if not (is_array and jnp.issubdtype(leaf.dtype, jnp.floating)):
            names.append(None)
            constants[i] = leaf
            continue
        if name in arrays:
            raise ValueError(f"Two of the net's arrays would be called {name!r}. Rename one.")
        names.append(name)
        # NumPyro samples in JAX's default precision, whatever the checkpoint's.
        arrays[name] = jnp.array(leaf, dtype=float)
        if is_weight:
            sites[name] = Site(leaf.shape, _fan_in(name, leaf.shape))
    if not sites:
        raise ValueError("The net has no floating-point arrays of weights, so nothing to sample.")
    return Network(evaluate, normalize, treedef, tuple(names), constants, sites), arrays


def _name(path: tuple[Any, ...]) -> str:
    # ArviZ reads a "/" as a path to another group.
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")


def _fan_in(name: str, shape: tuple[int, ...]) -> int:
    if name.rpartition(".")[2] in ("bias", "scale", "embedding"):
        return 1
    return math.prod(shape[1:] if has_outputs_first(name) else shape[:-1])


def has_outputs_first(name: str) -> bool:
    """Equinox's "weight" does; Flax's "kernel", and the w of x @ w, have them last."""
    return name.rpartition(".")[2].startswith("weight")


def _evaluate_module(graphdef: Any, state: Any, x: Any) -> Any:
    before = jax.tree.leaves_with_path(state)
    module = nnx.merge(graphdef, state)
    output = module(x)
    after = dict(jax.tree.leaves_with_path(nnx.state(module)))
    for path, leaf in before:
        if after.get(path, leaf) is not leaf and isinstance(after[path], jax.core.Tracer):
            raise ValueError(
                f"The net changes {_name(path[:-1])!r} even after .eval(), so its output is no "
                "fixed function of each input. Let dropout and BatchNorm follow .eval(): do not "
                "pass them deterministic=False or use_running_average=False in __call__."
            )
    return output


def _normalize_module(graphdef: Any, state: Any, x: Any) -> tuple[Any, Any]:
    module = nnx.merge(graphdef, state)
    return module(x), nnx.state(module)
