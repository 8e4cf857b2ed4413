"""The trainer's steps in JAX, with optax."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._pipeline.training import SGD, SQUARES_DECAY, STRETCH, Batch, Objective

from .network import SEED


class OptaxDescent:
    """See ``Descent``. Rates, lengths and data are arguments, and so compile nothing anew."""

    def __init__(
        self,
        model: Any,
        objective: Objective,
        trained: Arrays,
        fixed: Arrays,
        data: Data,
        optimizer: Any,
        rates: Mapping[str, float],
        generator: np.random.Generator,
    ) -> None:
        if not isinstance(optimizer, optax.GradientTransformation | SGD | None):
            raise TypeError(f"optimizer must be like optax.sgd(1e-3), not {optimizer!r}.")
        optimizer = optimizer._replace(rate=1.0) if isinstance(optimizer, SGD) else optimizer
        self.trained, self.fixed, self._moments = trained, fixed, _built(optimizer).init(trained)
        self._data, self._rates, self._generator = data, dict(rates), generator
        compiled = model._jit(_take_steps, static_argnames=("objective", "optimizer"))
        self._take_steps = partial(compiled, objective=objective, optimizer=optimizer)

    def loss(self, batch: Batch) -> float:
        return self._after([batch], np.zeros(1))[1]

    def advance(self, batches: list[Batch], shares: np.ndarray) -> float:
        (self.trained, self._moments), loss = self._after(batches, shares)
        return loss

    def _after(self, batches: list[Any], shares: np.ndarray) -> tuple[Any, float]:
        # The number of steps is a value, not a shape, so that a short last call compiles nothing.
        filled = (batches * STRETCH)[:STRETCH]
        if isinstance(batches[0], Data):
            data = joined(filled)
            rows = np.arange(data.size).reshape(STRETCH, -1)
        else:
            data, rows = self._data, np.stack(filled)
        steps = rows, np.resize(shares, STRETCH), self._generator.integers(2**31, size=STRETCH)
        state, loss = self._take_steps(
            (self.trained, self._moments), self.fixed, data, steps, len(batches), self._rates,
            self._data.size,
        )  # fmt: skip
        return state, float(loss)


def joined(batches: list[Data]) -> Data:
    """End to end, on the host. If some have weights, the others' targets count once."""
    if shapes := [batch.weights.shape for batch in batches if batch.weights is not None]:
        ones = np.ones(shapes[0], "f4")
        batches = [b._replace(weights=ones) if b.weights is None else b for b in batches]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def _built(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, SGD):
        return optax.sgd(*optimizer)
    return optimizer or optax.adam(1.0, b2=SQUARES_DECAY)


def _take_steps(
    model: Any,
    state: Any,
    fixed: Arrays,
    data: Data,
    steps: Any,
    count: int,
    rates: dict[str, float],
    size: int,
    *,
    objective: Objective,
    optimizer: Any,
) -> tuple[Any, jax.Array]:
    update = optax.with_extra_args_support(_built(optimizer)).update

    def step(number: jax.Array, carry: Any) -> Any:
        (trained, moments), total = carry
        rows, share, seed = (part[number] for part in steps)

        def loss_of(trained: Arrays) -> jax.Array:
            return objective(model, trained, fixed | {SEED: seed}, data.take(rows), size)

        loss, grad = jax.value_and_grad(loss_of)(trained)
        # The extra arguments are those of optax's line searches.
        changes, moments = update(grad, moments, trained, value=loss, grad=grad, value_fn=loss_of)
        changes = {name: share * rates[name] * change for name, change in changes.items()}
        return (optax.apply_updates(trained, changes), moments), total + loss

    state, total = jax.lax.fori_loop(0, count, step, (state, jnp.zeros(())))
    return state, total / count
