"""Any JAX net as a pure function of named arrays, whichever library built it."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._jax.convolution import loop_safe
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._net.outputs import logits_in
from pp_bounded.models._net.priors import Site

# What may come between a net's last exponential and its output.
_AFTER_ACTIVATION = (
    "div",
    "reshape",
    "squeeze",
    "slice",
    "broadcast_in_dim",
    "convert_element_type",
)
# Where a call keeps its program. From JAX 0.12, softmax has a derivative of its own.
_CALLED = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}

SEED = "dropout seed"
"""Among the arrays that a net in training is given, the whole number that seeds this step."""


class Leaf(NamedTuple):
    """A leaf of a net's tree. One without a ``name`` is a constant, whatever its type."""

    name: str | None
    value: Any
    is_weight: bool


@dataclass(eq=False)
class Network:
    """A net without its arrays. See ``Net`` for the rest.

    Attributes:
        evaluate: ``(tree, *args, **kwargs) -> output``, in evaluation mode.
        train: ``(tree, key, normalize, inputs) -> (output, tree)``, with dropout if there is a key,
            and with BatchNorm on the batch's own statistics, which the new tree holds. It is None
            for a function that has no such form.
        treedef: Rebuilds the tree from its leaves.
        names: The name of each leaf; None for a leaf that is no array.
        constants: By position, the leaves that are no floating-point arrays.
        merge: Makes the user's module of the tree.
        in_loops: Whether its convolutions take the form that is fast in a compiled loop.
        dropout: Whether it is called in training, with dropout.
        normalize: And with BatchNorm on each batch's own statistics.
    """

    evaluate: Callable[..., Any]
    train: Callable[..., Any] | None
    has_norms: bool
    signature: inspect.Signature
    treedef: Any
    names: tuple[str | None, ...]
    constants: Mapping[int, Any]
    sites: dict[str, Site]
    merge: Callable[[Any], Any] = lambda tree: tree
    in_loops: bool = True
    dropout: bool = False
    normalize: bool = False

    def __post_init__(self) -> None:
        self.aliases, self.default_sites = {name: name for name in self.sites}, list(self.sites)
        self.optional = {name for i in self.constants if (name := self.names[i])}

    def net_with(self, arrays: Arrays) -> Any:
        """The user's module, or a function's parameters, with these arrays."""
        return self.merge(self._tree(arrays))

    def has_channels_first(self, ndim: int) -> bool:
        return any(site.outputs_first and len(site.shape) > 1 for site in self.sites.values())

    def __call__(self, arrays: Arrays, x: Any) -> Any:
        inputs = x if isinstance(x, Inputs) else Inputs((x,), {})
        output = (loop_safe(self.apply) if self.in_loops else self.apply)(arrays, inputs)
        if isinstance(output, jax.Array) and output.shape[:1] != (inputs.rows,):
            raise ValueError(
                f"The net must return one array with a row for each of its {inputs.rows} inputs, "
                f"not one of shape {output.shape}. Wrap a net for single inputs in jax.vmap."
            )
        return output

    def apply(self, arrays: Arrays, inputs: Inputs) -> Any:
        """The output, with the net's convolutions as it wrote them."""
        key = jax.random.key(arrays[SEED]) if self.dropout and SEED in arrays else None
        if self.train and (self.normalize or key is not None):
            return logits_in(self.train(self._tree(arrays), key, self.normalize, inputs)[0])
        return logits_in(self.evaluate(self._tree(arrays), *inputs.args, **inputs.kwargs))

    def before_activation(self, arrays: Arrays, inputs: Inputs) -> jax.Array | None:
        program = jax.make_jaxpr(self)(arrays, inputs)
        (output,) = program.out_avals
        logits = _before_exponential(program, jax.tree.leaves((arrays, inputs)), 0)
        return (
            None if logits is None or logits.size != output.size else logits.reshape(output.shape)
        )

    def batch_statistics(self, arrays: Arrays, inputs: Inputs) -> Arrays:
        def run(arrays: Arrays, inputs: Inputs) -> Arrays:
            assert self.train is not None
            tree = self.train(self._tree(arrays), None, True, inputs)[1]
            leaves, fixed = zip(self.names, jax.tree.leaves(tree), strict=True), self.optional
            return {n: leaf for n, leaf in leaves if n and n not in self.sites and n not in fixed}

        return loop_safe(run)(arrays, inputs)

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
        return self.treedef.unflatten(
            arrays[name] if name in arrays else self.constants[i]  # type: ignore[index]
            for i, name in enumerate(self.names)
        )


def from_function(
    apply_fn: Callable[..., Any], params: Any, train_fn: Any = None
) -> tuple[Network, Arrays]:
    """Name the leaves of ``params``. Of Linen's collections, only "params" holds weights."""
    collections = isinstance(params, Mapping) and "params" in params
    with_paths, treedef = jax.tree.flatten_with_path(params)
    leaves, switched = [], []
    for path, leaf in with_paths:
        is_weight = not collections or name_of(path[:1]) == "params"
        name = name_of(path[1:] if collections and is_weight else path) or "weights"
        # Equinox's layers keep the switch for evaluation mode in a leaf of this name.
        switch = leaf is False and name_of(path[-1:]) == "inference"
        leaves.append(Leaf(name, True if switch else leaf, is_weight))
        switched.append(switch)

    def train(tree: Any, key: Any, normalize: bool, inputs: Inputs) -> tuple[Any, Any]:
        pairs = zip(jax.tree.leaves(tree), switched, strict=True)
        tree = jax.tree.unflatten(treedef, [False if switch else leaf for leaf, switch in pairs])
        return train_fn(tree, key, *inputs.args, **inputs.kwargs), tree

    calls = apply_fn, train_fn and train, False
    return assemble(calls, _signature_after_params(apply_fn), treedef, leaves)


def assemble(
    calls: tuple[Callable[..., Any], Any, bool],
    signature: inspect.Signature,
    treedef: Any,
    leaves: Iterable[Leaf],
) -> tuple[Network, Arrays]:
    names: list[str | None] = []
    arrays, constants, sites = {}, {}, {}
    for i, (name, leaf, is_weight) in enumerate(leaves):
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        is_real = is_array and jnp.issubdtype(leaf.dtype, jnp.floating)
        is_buffer = is_array and getattr(leaf.dtype, "kind", "") in ("b", "i", "u") and leaf.ndim
        names.append(name if is_real or is_buffer else None)
        if not is_real:
            constants[i] = leaf
        if name is None or names[-1] is None:
            continue
        if name in arrays:
            raise ValueError(f"Two of the net's arrays would be called {name!r}. Rename one.")
        # NumPyro samples in JAX's default precision, whatever the checkpoint's.
        arrays[name] = jnp.array(leaf, dtype=float if is_real else None)
        if is_weight and is_real:
            sites[name] = _site(name, leaf.shape)
    if not sites:
        raise ValueError("The net has no floating-point arrays of weights, so nothing to sample.")
    return Network(*calls, signature, treedef, tuple(names), constants, sites), arrays


def name_of(path: tuple[Any, ...]) -> str:
    # ArviZ reads a "/" as a path to another group.
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")


def _site(name: str, shape: tuple[int, ...]) -> Site:
    """Equinox's "weight" has its outputs first; Flax's "kernel", and the w of x @ w, last."""
    role = name.rpartition(".")[2]
    outputs_first = role.startswith("weight")
    fan_in = math.prod(shape[1:] if outputs_first else shape[:-1])
    return Site(shape, 1 if role in ("bias", "scale", "embedding") else fan_in, outputs_first)


def _signature_after_params(apply_fn: Any) -> inspect.Signature:
    inner: Any = apply_fn.func if isinstance(apply_fn, partial) else apply_fn
    try:
        # Linen's apply passes its arguments on to the module's __call__.
        if getattr(inner, "__name__", "") == "apply" and callable(getattr(inner, "__self__", None)):
            return inspect.signature(inner.__self__.__call__)
        return inspect.signature(partial(apply_fn, None))
    except ValueError:
        return inspect.signature(lambda x: x)


def values_in(program: Any, arguments: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """The values of some of a program's variables. The compiler drops what they do not need."""
    jaxpr = getattr(program, "jaxpr", program)
    part = jaxpr.replace(outvars=list(wanted), debug_info=jaxpr.debug_info.with_unknown_names())
    return jax.core.eval_jaxpr(part, getattr(program, "consts", ()), *arguments)


def _before_exponential(program: Any, arguments: list[Any], output: int) -> Any:
    """The argument of the ``exp`` or ``logistic`` from which a traced program's output comes."""
    jaxpr, values = program.jaxpr, partial(values_in, program, arguments)
    variable = jaxpr.outvars[output]
    for equation in reversed(jaxpr.eqns):
        if not (places := [i for i, made in enumerate(equation.outvars) if made is variable]):
            continue
        if equation.primitive.name in ("exp", "logistic"):
            return values(equation.invars)[0]
        if inner := _CALLED.get(equation.primitive.name):
            return _before_exponential(equation.params[inner], values(equation.invars), *places)
        if equation.primitive.name not in _AFTER_ACTIVATION:
            break
        variable = equation.invars[0]
    return None
