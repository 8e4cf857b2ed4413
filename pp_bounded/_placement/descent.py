"""Descent to a mode, in loops that can be traced, as parallel chains require."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pp_bounded._sampler.backend import Backend, Density, Energy, Plate
from pp_bounded._sampler.scale import Array, Namespace, Scale, dot, norm

ADAM_RATE = 0.01
"""The first rate of Adam, used where a pass over the data is costly. It falls along a cosine."""


def adam_steps(plate: Plate) -> int:
    """Five epochs, or more on little data."""
    return max(2000, 5 * plate.size // plate.batch_size)


class Descent(NamedTuple):
    """Where a descent ended, and whether it ``converged`` there or ran out of gradients."""

    position: Array
    energy: Energy
    fall: Array
    converged: Array


class _Memory(NamedTuple):
    """L-BFGS's last moves and changes of slope, the latest first. Empty rows have zero weight."""

    moves: Array
    changes: Array
    weights: Array
    length: Array

    def remember(self, xp: Namespace, move: Array, change: Array) -> "_Memory":
        bend = dot(xp, move, change)
        convex = bend > 1e-6 * norm(xp, move) * norm(xp, change)
        moves, changes, weights = (
            xp.concat([xp.stack([new]), old[:-1]])
            for new, old in zip((move, change, 1 / bend), self, strict=False)
        )
        # Where the potential is not convex, forget everything and take longer steps.
        length = xp.where(convex, bend / dot(xp, change, change), 2 * self.length)
        return _Memory(moves, changes, xp.where(convex, weights, 0), length)

    def direction(self, backend: Backend, slope: Array) -> Array:
        """The two-loop recursion (Nocedal, 1980)."""
        xp, count = backend.xp, self.weights.shape[0]

        def backward(row: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            vector, amounts = carry
            amount = self.weights[row] * dot(xp, self.moves[row], vector)
            return vector - amount * self.changes[row], backend.put(amounts, row, amount)

        def forward(number: Any, vector: Array) -> Array:
            row = count - 1 - number
            amount = amounts[row] - self.weights[row] * dot(xp, self.changes[row], vector)
            return vector + amount * self.moves[row]

        vector, amounts = backend.repeat(count, backward, (-slope, xp.zeros_like(self.weights)))
        return backend.repeat(count, forward, self.length * vector)


class _State(NamedTuple):
    best: Descent
    memory: _Memory
    direction: Array
    stride: Array
    evaluations: Array
    idle: Array


def _tamed(xp: Namespace, slope: Array) -> Array:
    """The slope, shortened if its square would overflow, as it can at a random start."""
    return slope / xp.clip(xp.max(xp.abs(slope)) / 1e14, min=1)


def _trusted(xp: Namespace, position: Array, shift: Array) -> Array:
    """The share of a shift in which no parameter much more than doubles.

    On an even slope L-BFGS leaps without limit. Forty units out on a log scale a model's terms
    cancel to mere rounding, which may be far lower than any true mode.
    """
    room = 2 * xp.abs(position) + 2 - xp.sign(shift) * position
    return 1 / xp.clip(xp.max(xp.abs(shift) / room), min=1)


def lbfgs(
    density: Density,
    start: Array,
    scale: Scale,
    budget: Array,
    *,
    tolerance: float = 1e-8,
    visit: Callable[[Array], Any] | None = None,
) -> Descent:
    """L-BFGS with backtracking, preconditioned by ``scale``, for at most ``budget`` gradients.

    ``optax.lbfgs`` compiles the model several times over and stops at a NaN. Here one loop serves
    the first evaluation, the line search and the iterations, and backs away from NaN. It ends
    when steps promise less than ``tolerance``. ``visit`` sees the points after 2, 4, 8, … of them.
    """
    backend, xp = density.backend, density.backend.xp
    eps = xp.finfo(getattr(density, "dtype", start.dtype)).eps

    def advance(state: _State) -> _State:
        best, first = state.best, state.evaluations == 0
        shift = scale.times(state.direction)
        stride = state.stride * _trusted(xp, best.position, shift)
        move, position = stride * state.direction, best.position + stride * shift
        trial = density.energy(position)
        old, new = (_tamed(xp, scale.transpose_times(e.gradient)) for e in (best.energy, trial))
        fall = xp.where(first, 0, xp.sum(best.energy.terms - trial.terms))
        promised = -dot(xp, old, move)
        # Near the mode the fall drowns in rounding, and only the slope can tell (Hager and Zhang).
        noise = 4 * eps * norm(xp, trial.terms)
        flatter = (xp.abs(fall) <= noise) & (xp.abs(dot(xp, new, move)) < 0.9 * promised)
        finite = xp.isfinite(fall + dot(xp, new, new))
        taken = first | (finite & ((fall > 1e-4 * promised) | flatter))

        def go_on() -> tuple[Descent, _Memory, Array]:
            memory = state.memory.remember(xp, move, new - old)
            opening = 1 / xp.clip(norm(xp, new), min=1)
            memory = memory._replace(length=xp.where(first, opening, memory.length))
            descent = best._replace(position=position, energy=trial, fall=best.fall + fall)
            return descent, memory, memory.direction(backend, new)

        best, memory, direction = backend.cond(taken, go_on, lambda: state[:3])
        idle = xp.where(promised > tolerance, 0, state.idle + 1)
        stride = xp.where(taken, 1, state.stride / 4)
        if visit is not None and (number := int(state.evaluations.max())) & (number - 1) == 0:
            visit(best.position)
        converged = (idle >= 6) | ~(stride > 1e-12)
        best = best._replace(converged=converged)
        return _State(best, memory, direction, stride, state.evaluations + 1, idle)

    def running(state: _State) -> Array:
        return (state.evaluations < budget) & ~state.best.converged

    zeros = xp.zeros_like(start)
    zero = xp.sum(zeros)
    none, count = xp.astype(zero, xp.int32), 10 if start.shape[-1] <= 10**6 else 3
    moves, changes, weights = (
        xp.zeros_like(xp.broadcast_to(like, (count, *like.shape))) for like in (zeros, zeros, zero)
    )
    blank = Energy(xp.broadcast_to(zero, (*start.shape[:-1], density.num_sums)), zeros)
    memory = _Memory(moves, changes, weights, zero)
    state = _State(Descent(start, blank, zero, zero > 0), memory, zeros, zero + 1, none, none)
    return backend.while_loop(running, advance, state).best
