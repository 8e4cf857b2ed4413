"""The driver of a chain: it hands over each kept draw, and can be stopped and resumed.

The hosts' own ``MCMC`` holds about three copies of all the draws, cannot be resumed, and cannot
share one region among chains.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .interrupt import deferred_interrupt
from .schedule import Schedule
from .store import Draws, Journal, Record, Saved

Steps = Callable[[int, Any], Iterator[tuple[int, Any]]]
"""Goes on from a state that has made so many steps, and now and then yields both anew."""


class Codec(NamedTuple):
    """How an array library's states are stored.

    ``snapshot`` gives a state's arrays by path, and a header. ``restored`` takes a state of the
    same form and what was saved. ``ready`` waits until a state has been computed.
    """

    snapshot: Callable[[Any], tuple[dict[str, Any], dict[str, Any]]]
    restored: Callable[[Any, Saved], Any]
    ready: Callable[[Any], Any] = lambda state: state


class Chain(NamedTuple):
    """A first state, and how to go on from it.

    ``advance`` makes some transitions, and may use up the state that it is given. ``describe``
    gives the progress bar its text.
    """

    state: Any
    advance: Callable[[Any, int], Any]
    describe: Callable[[Any], str]
    codec: Codec


def last_state(
    codec: Codec,
    steps: Steps,
    state: Any,
    length: int,
    journal_for: Callable[[Any], Journal] | None,
) -> Any:
    """Take all the steps. With a journal, go on from its state and save to it, also on Ctrl-C."""
    if journal_for is None:
        for _, reached in steps(0, state):
            state = reached
        return state
    done, journal = 0, journal_for(codec.snapshot(state)[0])
    if saved := journal.saved:
        done, state = saved.done, codec.restored(state, saved)
    with deferred_interrupt() as pressed:
        for count, reached in steps(done, state):
            # Or the loop would run far ahead of the device, and of the clock.
            state = codec.ready(reached)
            stop = pressed.is_set()
            if stop or journal.due or count == length:
                arrays, header = codec.snapshot(state)
                journal.save(count, arrays, **header)
            if stop:
                break
    return state


def run_chain(
    chain: Chain,
    schedule: Schedule,
    draws: Draws,
    number: int,
    keep: Callable[[int, Any], Record],
    bar: Any,
    notes: np.ndarray | None = None,
) -> Any:
    """Store what ``keep`` makes of each kept draw's number and state, and return the last state.

    ``notes`` is an array that ``keep`` fills in, which is saved and restored with the state.
    """

    def steps(done: int, both: Any) -> Iterator[tuple[int, Any]]:
        state, earlier = both
        if done and notes is not None:
            notes[...] = earlier
        bar.update(done)
        for count, draw in schedule.blocks(done):
            state, done = chain.advance(state, count), done + count
            if not bar.disable:
                bar.set_postfix_str(chain.describe(state), refresh=False)
                bar.update(count)
            if draw is not None:
                draws.put(number, draw, keep(draw, state))
            yield done, (state, notes)

    journal_for = draws.journal if draws.checkpoint else None
    return last_state(chain.codec, steps, (chain.state, notes), schedule.length, journal_for)[0]
