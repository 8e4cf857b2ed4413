"""A driver for one chain that hands over each kept draw, and can be stopped and resumed.

NumPyro's ``MCMC`` holds about three copies of all the draws and cannot share one region among
chains, which a mixture of nets needs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pp_bounded._run.interrupt import deferred_interrupt
from pp_bounded._run.schedule import Schedule
from pp_bounded._run.store import Draws, Journal, Record

from . import leaves
from .driver import Run

Steps = Callable[[int, Any], Iterator[tuple[int, Any]]]
"""Goes on from a state that has made so many steps, and now and then yields both anew."""


def run_of(schedule: Schedule) -> Run:
    return Run(schedule.length, schedule.thinning)


def last_state(
    steps: Steps, state: Any, length: int, journal_for: Callable[[Any], Journal] | None
) -> Any:
    """Take all the steps. With a journal, go on from its state and save to it, also on Ctrl-C."""
    if journal_for is None:
        for _, reached in steps(0, state):
            state = reached
        return state
    done, journal = 0, journal_for(leaves.by_path(state))
    if saved := journal.saved:
        done, state = saved.done, leaves.restored(state, saved.arrays, saved.header["weak"])
    with deferred_interrupt() as pressed:
        for count, reached in steps(done, state):
            # Or the loop would run far ahead of the device, and of the clock.
            state = jax.block_until_ready(reached)
            stop = pressed.is_set()
            if stop or journal.due or count == length:
                journal.save(count, leaves.by_path(state), weak=leaves.weak_paths(state))
            if stop:
                break
    return state


@dataclass(frozen=True)
class Runner:
    """Runs chains whose state is any pytree.

    ``advance`` makes some transitions, and may use up the state that it is given. ``describe``
    gives the progress bar its text.
    """

    schedule: Schedule
    advance: Callable[[Any, jax.Array], Any]
    describe: Callable[[Any], str]
    draws: Draws
    bar: Any

    def run(
        self,
        chain: int,
        state: Any,
        keep: Callable[[int, Any], Record],
        notes: np.ndarray | None = None,
    ) -> Any:
        """Store what ``keep`` makes of each kept draw's number and state; return the last state.

        ``notes`` is an array that ``keep`` fills in, which is saved and restored with the state.
        """

        def steps(done: int, both: Any) -> Iterator[tuple[int, Any]]:
            state, earlier = both
            if done and notes is not None:
                notes[...] = earlier
            self.bar.update(done)
            for count, draw in self.schedule.blocks(done):
                state, done = self.advance(state, jnp.int32(count)), done + count
                if not self.bar.disable:
                    self.bar.set_postfix_str(self.describe(state), refresh=False)
                    self.bar.update(count)
                if draw is not None:
                    self.draws.put(chain, draw, keep(draw, state))
                yield done, (state, notes)

        journal_for = self.draws.journal if self.draws.checkpoint else None
        return last_state(steps, (state, notes), self.schedule.length, journal_for)[0]


def repeated(step: Callable[[Any, Any], Any]) -> Callable[[Any, Any, jax.Array], Any]:
    """``step(data, state)`` a number of times that need not be known when it is compiled."""

    def advance(data: Any, state: Any, count: jax.Array) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, state: step(data, state), state)

    return advance
