"""The trainer's steps in JAX, with optax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pp_bounded.models._net.data import Data
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._pipeline.training import SGD, SQUARES_DECAY, STRETCH, Descent, Objective

from .network import SEED


class OptaxDescent(Descent):
    """Rates, lengths and data are arguments, and so compile nothing anew."""

    def begin(self, trained: Arrays, fixed: Arrays) -> None:
        if not isinstance(self.optimizer, optax.GradientTransformation | SGD | None):
            raise TypeError(f"optimizer must be like optax.sgd(1e-3), not {self.optimizer!r}.")
        if isinstance(self.optimizer, SGD):
            self.optimizer = self.optimizer._replace(rate=1.0)
        self.trained, self.fixed, self._moments = trained, fixed, None

    def advance(self, batches: list[Any], shares: np.ndarray) -> np.ndarray:
        if self._moments is None:
            begin = self.model._jit(_begin, static_argnums=0)
            self.trained, self._moments = begin(self.optimizer, self.trained)
        # The number of steps is a value, not a shape, so that a short last call compiles nothing.
        filled = (batches * STRETCH)[:STRETCH]
        if isinstance(batches[0], Data):
            data = joined(filled)
            rows = np.arange(data.size).reshape(STRETCH, -1)
        else:
            data, rows = self.data, np.stack(filled)
        steps = rows, np.resize(shares, STRETCH), self.generator.integers(2**31, size=STRETCH)
        take_steps = self.model._jit(_take_steps, static_argnums=(0, 1), donate_argnums=2)
        (self.trained, self._moments), losses = take_steps(
            self.objective, self.optimizer, (self.trained, self._moments), self.fixed, data, steps,
            len(batches), dict(self.rates), self.data.size,
        )  # fmt: skip
        return np.asarray(losses)[: len(batches)]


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


def _begin(model: Any, optimizer: Any, trained: Arrays) -> Any:
    """The steps overwrite their state, so each of its arrays needs memory of its own."""
    return jax.tree.map(jnp.copy, (trained, _built(optimizer).init(trained)))


def _take_steps(
    model: Any,
    objective: Objective,
    optimizer: Any,
    state: Any,
    fixed: Arrays,
    data: Data,
    steps: Any,
    count: int,
    rates: dict[str, float],
    size: int,
) -> tuple[Any, jax.Array]:
    update = optax.with_extra_args_support(_built(optimizer)).update

    def step(number: jax.Array, carry: Any) -> Any:
        (trained, moments), losses = carry
        rows, share, seed = (part[number] for part in steps)

        def loss_of(trained: Arrays) -> jax.Array:
            return objective(model, trained, fixed | {SEED: seed}, data.take(rows), size)

        loss, grad = jax.value_and_grad(loss_of)(trained)
        # The extra arguments are those of optax's line searches.
        changes, moments = update(grad, moments, trained, value=loss, grad=grad, value_fn=loss_of)
        changes = {name: share * rates[name] * change for name, change in changes.items()}
        return (optax.apply_updates(trained, changes), moments), losses.at[number].set(loss)

    return jax.lax.fori_loop(0, count, step, (state, jnp.zeros(STRETCH)))
