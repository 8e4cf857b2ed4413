"""A traced net, cut where the sampled weights first enter it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import Cut


def cut(output: Callable[..., Any], mode: Mode, sites: Any, row: Inputs) -> Cut | None:
    """``output(weights, frozen, inputs)`` is traced on one ``row``, and then mapped over rows.

    None if no frozen layer, of those in ``sites``, lies below the cut.
    """
    traced, shapes = jax.make_jaxpr(output, return_shape=True)(*mode, row)
    jaxpr, count = traced.jaxpr, len(mode.weights)
    arrays = jaxpr.invars[: count + len(mode.frozen)]
    moving, varying = set(map(id, arrays[:count])), set(map(id, jaxpr.invars[len(arrays) :]))
    lower: list[Any] = []
    upper: list[Any] = []
    for equation in jaxpr.eqns:
        read = set(map(id, equation.invars))
        reached = moving if read & moving else varying if read & varying else set()
        reached.update(map(id, equation.outvars))
        (lower if reached is varying else upper).append(equation)

    layers = {id(v) for n, v in zip(sorted(mode.frozen), arrays[count:], strict=True) if n in sites}
    for equation in upper:
        if not layers.isdisjoint(map(id, equation.invars)):
            layers.update(set(map(id, equation.outvars)) - moving)
    used = [*(v for equation in upper for v in equation.invars), *jaxpr.outvars]
    features = list({id(v): v for v in used if id(v) in varying}.values())
    if not features or layers.isdisjoint(id(v) for equation in lower for v in equation.invars):
        return None
    below = jaxpr.replace(outvars=features), traced.consts
    above = jaxpr.replace(invars=[*arrays, *features], eqns=upper), traced.consts
    return Cut(
        jax.jit(partial(_below, below, mode.weights)),
        partial(_above, above, jax.tree.structure(shapes)),
    )


def _below(program: Any, weights: Arrays, frozen: Arrays, inputs: Inputs) -> list[jax.Array]:
    def of_row(row: Inputs) -> list[jax.Array]:
        leaves = jax.tree.leaves((weights, frozen, row.map(lambda array: array[None])))
        return jax.core.eval_jaxpr(*program, *leaves)

    return jax.vmap(of_row)(inputs)


def _above(program: Any, tree: Any, weights: Arrays, frozen: Arrays, features: Any) -> Any:
    def of_row(row: Any) -> Any:
        outputs = jax.core.eval_jaxpr(*program, *jax.tree.leaves((weights, frozen)), *row)
        return tree.unflatten(output[0] if output.ndim else output for output in outputs)

    return jax.vmap(of_row)(features)
