"""Finding a JAX net's layers in its traced program, whichever library built it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._serving.detector import Layers
from pp_bounded.models._serving.layer_inputs import LayerInput, Visit, Window

from .network import Network, values_in

jax.tree_util.register_static(Layers)

# A value's origin is this if it depends on the inputs, else the name of its weights, else None.
_DATA = object()
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}

Found = list[tuple[str, LayerInput]]


def visit_layers(network: Network, arrays: Arrays, inputs: Inputs, visit: Visit) -> dict[str, Any]:
    """``visit(name, input)`` of each layer, in the order of their use."""
    program = jax.make_jaxpr(network.apply)(arrays, inputs)
    names = [name if name in network.sites else None for name in sorted(arrays)]
    given = jax.tree.leaves((arrays, inputs))
    origins, found = [*names, *[_DATA] * (len(given) - len(names))], {}
    for name, layer in _layers_in(program, given, origins):
        if name not in found:
            found[name] = visit(name, layer)
    return found


def _layers_in(program: Any, arguments: Sequence[Any], origins: Sequence[Any]) -> Found:
    jaxpr = getattr(program, "jaxpr", program)
    known, chosen = dict(zip(map(id, jaxpr.invars), origins, strict=True)), []
    for equation in jaxpr.eqns:
        sources: list[Any] = [known.get(id(variable)) for variable in equation.invars]
        weights = next((source for source in sources if isinstance(source, str)), None)
        known |= dict.fromkeys(map(id, equation.outvars), _DATA if _DATA in sources else weights)
        if weights and _DATA in sources:
            chosen.append((equation, sources))
    wanted = [v for equation, _ in chosen for v in equation.invars if not isinstance(v, Literal)]
    values = dict(zip(map(id, wanted), values_in(program, arguments, wanted), strict=True))

    found, seen = [], set()
    for equation, sources in chosen:
        kind, params = equation.primitive.name, equation.params
        operands = [v.val if isinstance(v, Literal) else values[id(v)] for v in equation.invars]
        side = sources.index(_DATA)
        if kind in _CALLS:
            found += _layers_in(params.get("jaxpr") or params["call_jaxpr"], operands, sources)
        elif kind == "scan":
            found += _layers_in_loop(equation, operands, sources)
        elif kind == "conv_general_dilated" and side == 0:
            found.append((sources[1], _convolved(operands[0], operands[1], params)))
        elif kind == "dot_general":
            axes = tuple(params["dimension_numbers"][0][side])
            if axes and (use := (id(equation.invars[side]), axes)) not in seen:
                seen.add(use)
                last = jnp.moveaxis(operands[side], axes, range(-len(axes), 0))
                width = math.prod(last.shape[-len(axes) :])
                found.append((sources[1 - side], LayerInput(last.reshape(-1, width))))
    return found


def _convolved(x: jax.Array, kernel: jax.Array, params: dict[str, Any]) -> LayerInput:
    (batch, channel, *space), (_, _, *taps), _ = params["dimension_numbers"]
    x = x.transpose(batch, *space, channel)
    if params["feature_group_count"] > 1 or max(params["lhs_dilation"], default=1) > 1:
        # Whole patches would cost many times what a grouped or transposed convolution does.
        return LayerInput(x)
    edges = [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)]
    sizes, x = [kernel.shape[axis] for axis in taps], jax.lax.pad(x, jnp.zeros((), x.dtype), edges)
    steps, axes = (params["window_strides"], params["rhs_dilation"]), "XYZUVW"[: len(sizes)]

    def convolve(matrix: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x.astype(matrix.dtype), matrix.reshape(*sizes, -1, matrix.shape[1]), steps[0], "VALID",
            None, steps[1], (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        )  # fmt: skip

    return LayerInput(x, tuple(map(Window, sizes, *steps)), convolve)


def _layers_in_loop(
    equation: Any, operands: list[Any], sources: list[Any]
) -> Iterator[tuple[str, LayerInput]]:
    """With stacked weights, each step is a layer of its own. Otherwise steps are positions."""
    program = equation.params["jaxpr"]
    body = getattr(program, "jaxpr", program)

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    stop = unstacked(equation.invars, body.invars)
    start = stop - unstacked(equation.outvars, body.outvars)
    origins = [*sources[:start], *(one or _DATA for one in sources[start:stop]), *sources[stop:]]
    layers: Found = []

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        arguments = [*operands[:start], *carry, *slices]
        layers[:] = _layers_in(program, arguments, origins)
        carry = values_in(program, arguments, body.outvars[: stop - start])
        return carry, [layer.values for _, layer in layers]

    options = {name: equation.params[name] for name in ("length", "reverse")}
    _, stacks = jax.lax.scan(step, operands[start:stop], operands[stop:], **options)
    pairs = list(zip(layers, stacks, strict=True))
    for index in range(options["length"]):
        for (name, layer), stack in pairs:
            if name.partition("[")[0] in sources[stop:]:
                yield f"{name}[{index}]", LayerInput(stack[index], layer.windows)
            elif not index:
                yield name, LayerInput(stack, layer.windows)
