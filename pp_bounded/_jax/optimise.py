"""Descent to a mode, in loops that can be traced, as parallel chains require."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from pp_bounded._jax.density import Density, Energy
from pp_bounded._scale import Scale


class Descent(NamedTuple):
    """Where a descent ended, and by how much the potential fell on the way."""

    position: jax.Array
    energy: Energy
    fall: jax.Array


class _Memory(NamedTuple):
    """L-BFGS's last moves and changes of slope, in rings. Empty rows have zero weight."""

    moves: jax.Array
    changes: jax.Array
    weights: jax.Array
    stored: jax.Array
    length: jax.Array

    def remember(self, move: jax.Array, change: jax.Array) -> "_Memory":
        bend = jnp.sum(move * change)
        convex = bend > 1e-6 * jnp.linalg.norm(move) * jnp.linalg.norm(change)
        row = self.stored % self.weights.size
        # Where the potential is not convex, forget everything and take longer steps.
        return _Memory(
            self.moves.at[row].set(move),
            self.changes.at[row].set(change),
            jnp.where(convex, self.weights.at[row].set(1 / bend), 0),
            self.stored + 1,
            jnp.where(convex, bend / jnp.sum(change**2), 2 * self.length),
        )

    def direction(self, slope: jax.Array) -> jax.Array:
        """The two-loop recursion (Nocedal, 1980)."""
        oldest_first = (self.stored + jnp.arange(self.weights.size)) % self.weights.size

        def backward(vector: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            amount = self.weights[row] * jnp.sum(self.moves[row] * vector)
            return vector - amount * self.changes[row], amount

        def forward(vector: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            row, amount = pair
            amount -= self.weights[row] * jnp.sum(self.changes[row] * vector)
            return vector + amount * self.moves[row], None

        vector, amounts = jax.lax.scan(backward, -slope, oldest_first, reverse=True)
        return jax.lax.scan(forward, self.length * vector, (oldest_first, amounts))[0]


class _State(NamedTuple):
    best: Descent
    memory: _Memory
    direction: jax.Array
    stride: jax.Array
    evaluations: jax.Array
    idle: jax.Array


def lbfgs(
    energy: Callable[[jax.Array], Energy], start: jax.Array, scale: Scale, budget: int
) -> Descent:
    """L-BFGS with backtracking, preconditioned by ``scale``, for at most ``budget`` gradients.

    ``optax.lbfgs`` compiles the model several times over and stops at a NaN. Here one loop serves
    the first evaluation, the line search and the iterations, and backs away from NaN.
    """
    eps = jnp.finfo(start.dtype).eps

    def advance(state: _State) -> _State:
        best, first = state.best, state.evaluations == 0
        move = state.stride * state.direction
        position = best.position + scale.times(move)
        trial = energy(position)
        old, new = (scale.transpose_times(e.gradient) for e in (best.energy, trial))
        fall = jnp.where(first, 0, jnp.sum(best.energy.terms - trial.terms))
        promised = -jnp.sum(old * move)
        # Near the mode the fall drowns in rounding, and only the slope can tell (Hager and Zhang).
        noise = 4 * eps * jnp.linalg.norm(trial.terms)
        flatter = (jnp.abs(fall) <= noise) & (jnp.abs(jnp.sum(new * move)) < 0.9 * promised)
        finite = jnp.isfinite(fall + jnp.sum(new**2))
        taken = first | (finite & ((fall > 1e-4 * promised) | flatter))

        def go_on() -> tuple[Descent, _Memory, jax.Array]:
            memory = state.memory.remember(move, new - old)
            opening = 1 / jnp.maximum(1, jnp.linalg.norm(new))
            memory = memory._replace(length=jnp.where(first, opening, memory.length))
            return Descent(position, trial, best.fall + fall), memory, memory.direction(new)

        best, memory, direction = jax.lax.cond(taken, go_on, lambda: state[:3])
        return _State(
            best,
            memory,
            direction,
            stride=jnp.where(taken, 1, state.stride / 4),
            evaluations=state.evaluations + 1,
            idle=jnp.where(promised > 1e-8, 0, state.idle + 1),
        )

    def running(state: _State) -> jax.Array:
        return (state.evaluations < budget) & (state.idle < 6) & (state.stride > 1e-12)

    size, zero = start.size, jnp.zeros((), start.dtype)
    rows = jnp.zeros((10 if size <= 10**6 else 3, size), start.dtype)
    memory = _Memory(rows, rows, rows[:, 0], jnp.int32(0), zero)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(energy, start))
    state = _State(Descent(start, blank, zero), memory, rows[0], zero + 1, *jnp.zeros(2, jnp.int32))
    return jax.lax.while_loop(running, advance, state).best


def adam(density: Density, start: jax.Array, key: jax.Array) -> jax.Array:
    """Five epochs of Adam on mini-batches, where a pass over the data per step costs too much."""
    assert density.plate is not None
    steps = max(2000, 5 * density.plate.size // density.plate.batch_size)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    def advance(step: jax.Array, carry: tuple[jax.Array, optax.OptState]) -> optax.OptState:
        position, moments = carry
        rows = density.batch(jax.random.fold_in(key, step))
        gradient = density.estimate(position, rows).gradient
        update, moments = optimiser.update(jnp.where(jnp.isfinite(gradient), gradient, 0), moments)
        return position + update, moments

    return jax.lax.fori_loop(0, steps, advance, (start, optimiser.init(start)))[0]
