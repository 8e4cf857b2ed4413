"""A Flax NNX module as a ``Network``. It is imported only for such a net."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays

from .network import Leaf, Network, assemble, name_of


def from_module(module: Any) -> tuple[Network, Arrays]:
    """Take a copy of the module apart. Its ``nnx.Param`` variables are the weights."""
    first = module = nnx.clone(module)
    module.eval()
    graphdef, state = nnx.split(module)

    has_norms = any(isinstance(node, nnx.BatchNorm) for _, node in nnx.iter_graph(module))
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    leaves = [
        Leaf(
            None if isinstance(node, nnx.RngState) else name_of(path + inner[1:]),
            value,
            isinstance(node, nnx.Param),
        )
        for path, node in nodes
        for inner, value in jax.tree.leaves_with_path(node)
    ]
    while isinstance(first, nnx.Sequential) and first.layers:
        first = first.layers[0]
    signature, treedef = inspect.signature(first), jax.tree.structure(state)
    calls = partial(_evaluate, graphdef), partial(_train, graphdef), has_norms
    network, arrays = assemble(calls, signature, treedef, leaves)
    return replace(network, merge=partial(nnx.merge, graphdef)), arrays


def _evaluate(graphdef: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = jax.tree.leaves_with_path(state)
    module = nnx.merge(graphdef, state)
    output = module(*args, **kwargs)
    after = dict(jax.tree.leaves_with_path(nnx.state(module)))
    changed = [
        path
        for path, leaf in before
        if after.get(path, leaf) is not leaf and isinstance(after[path], jax.core.Tracer)
    ]
    if changed and not _is_random(graphdef, state, args, kwargs):
        # A recurrent layer draws a key for its first state, even if that is all zeros.
        streams = dict(jax.tree.leaves_with_path(nnx.filter_state(state, nnx.RngState)))
        changed = [path for path in changed if path not in streams]
    if changed:
        raise ValueError(
            f"The net changes {name_of(changed[0][:-1])!r} even after .eval(), so its output is no "
            "fixed function of each input. Let dropout and BatchNorm follow .eval(): do not "
            "pass them deterministic=False or use_running_average=False in __call__."
        )
    return output


def _is_random(graphdef: Any, state: Any, args: Any, kwargs: Any) -> bool:
    """Whether the traced output depends on the module's random numbers."""
    streams, rest = nnx.split_state(state, nnx.RngState, ...)

    def output(streams: Any) -> Any:
        return nnx.merge(graphdef, streams, rest, copy=True)(*args, **kwargs)

    jaxpr = jax.make_jaxpr(output)(streams).jaxpr
    return any(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])


def _train(graphdef: Any, state: Any, key: Any, normalize: bool, inputs: Inputs) -> tuple[Any, Any]:
    module = nnx.merge(graphdef, state)
    for number, (_, node) in enumerate(list(nnx.iter_graph(module))):
        if normalize and isinstance(node, nnx.BatchNorm):
            # Without momentum, the stored statistics are those of the last batch alone.
            node.use_running_average, node.momentum = False, 0.0
        elif key is not None and isinstance(node, nnx.RngKey):
            keys = jax.random.split(jax.random.fold_in(key, number), node.shape or 1)
            node.set_value(keys.reshape(node.shape))
        elif key is not None and hasattr(node, "deterministic"):
            # A layer that is handed its random numbers at each call cannot have any here.
            node.deterministic = getattr(node, "rngs", True) is None
    return module(*inputs.args, **inputs.kwargs), nnx.state(module)
