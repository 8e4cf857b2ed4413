"""A traced net, cut where the sampled weights first enter it, so that what lies below runs once."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pp_bounded._jax.convolution import loop_safe
from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.network import Cut
from pp_bounded.models._serving.features import gives_the_same

Output = Callable[[Arrays, Arrays, Inputs], Any]

# Above frozen layers, draws run as one batch while they have no more rows than this together.
_ROWS_TOGETHER = 16


class _Parts:
    """``output`` for inputs of one shape. ``skips`` says whether a frozen layer lies below."""

    def __init__(self, output: Output, mode: Mode, sites: Any, inputs: Inputs) -> None:
        traced, shapes = jax.make_jaxpr(output, return_shape=True)(*mode, inputs)
        jaxpr, count = traced.jaxpr, len(mode.weights)
        arrays = jaxpr.invars[: count + len(mode.frozen)]
        moving, varying = set(map(id, arrays[:count])), set(map(id, jaxpr.invars[len(arrays) :]))
        frozen = zip(sorted(mode.frozen), arrays[count:], strict=True)
        layers = {id(variable) for name, variable in frozen if name in sites}
        self.skips, upper = False, []
        for equation in jaxpr.eqns:
            read = set(map(id, equation.invars))
            reached = moving if read & moving else varying if read & varying else None
            if reached is varying:
                self.skips |= bool(read & layers)
            else:
                upper.append(equation)
            if reached is not None or read & layers:
                (layers if reached is None else reached).update(map(id, equation.outvars))
        used = [*(v for equation in upper for v in equation.invars), *jaxpr.outvars]
        features = list({id(v): v for v in used if id(v) in varying}.values())
        self._below = jaxpr.replace(outvars=features), traced.consts
        self._above = jaxpr.replace(invars=[*arrays, *features], eqns=upper), traced.consts
        self._weights, self._tree = mode.weights, jax.tree.structure(shapes)

    def below(self, frozen: Arrays, inputs: Inputs) -> list[jax.Array]:
        return jax.core.eval_jaxpr(*self._below, *jax.tree.leaves((self._weights, frozen, inputs)))

    def above(self, weights: Arrays, frozen: Arrays, features: Any) -> Any:
        leaves = jax.tree.leaves((weights, frozen, features))
        return jax.tree.unflatten(self._tree, jax.core.eval_jaxpr(*self._above, *leaves))


def each_draw(
    predict: Output, draws: Arrays, frozen: Arrays, sites: Any, inputs: Inputs, *, watched: bool
) -> Arrays:
    """What ``predict`` gives for each of the stacked draws.

    If the last is ``watched`` it runs outside the loop, where the compiler shares its pass.
    """
    last, count = jax.tree.map(lambda a: a[-1], draws), len(next(iter(draws.values())))
    parts = _Parts(predict, Mode(last, frozen), sites, inputs)
    above = partial(parts.above, frozen=frozen, features=parts.below(frozen, inputs))
    found = [jax.tree.map(lambda a: a[None], above(last))] if watched or count == 1 else []
    if count > len(found):
        # Whole nets go one after another: vmap over them is slower on a CPU.
        few = parts.skips and isinstance(inputs.rows, int) and 2 * inputs.rows <= _ROWS_TOGETHER
        others = jax.tree.map(lambda a: a[: count - len(found)], draws)
        together = _ROWS_TOGETHER // inputs.rows if few else None
        found.insert(0, jax.lax.map(loop_safe(above), others, batch_size=together))
    return jax.tree.map(lambda *arrays: jnp.concat(arrays), *found)


def cut(output: Output, mode: Mode, sites: Any, batch: Inputs) -> Cut | None:
    """The net is traced on one row, and then mapped over rows.

    None if no frozen layer, of those in ``sites``, lies below the cut, or the trial fails.
    """

    def below(frozen: Arrays, inputs: Inputs) -> list[jax.Array]:
        return jax.vmap(lambda row: parts.below(frozen, row.take(None)))(inputs)

    def above(weights: Arrays, frozen: Arrays, features: Any) -> Any:
        found = jax.vmap(partial(parts.above, weights, frozen))(features)
        return jax.tree.map(lambda array: array[:, 0] if array.ndim > 1 else array, found)

    def tried(function: Output) -> Callable[[Any], list[Any]]:
        # At other weights than the mode's, which may be all zero.
        moved, run = jax.tree.map(lambda w: 0.9 * w + 0.01, mode.weights), jax.jit(function)
        return lambda inputs: jax.device_get(jax.tree.leaves(run(moved, mode.frozen, inputs)))

    # The net has run before, so a failure is the single row's, and the whole net still serves.
    with suppress(Exception):
        parts, rows = _Parts(output, mode, sites, batch.take(slice(1))), batch.take(slice(8))
        found, rows = Cut(jax.jit(below), above), jax.device_get(rows)
        features = jax.device_get(found.below(mode.frozen, rows)) if parts.skips else None
        if features and gives_the_same(tried(output), tried(above), rows, features):
            return found
    return None
