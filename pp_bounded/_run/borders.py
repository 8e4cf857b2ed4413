"""Checking the cells by letting their chains go free, and moving the borders that cut mass off."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

import numpy as np

from pp_bounded._ensemble.chains import Chains
from pp_bounded._mixture.cells import MOST_UNREACHED, Visits, further, regained
from pp_bounded._mixture.search import fitted

from .modes import Modes

_LOOKS, _ROUNDS, _REDRAWINGS = 2, 8, 4


def _roamed(modes: Modes, free: dict[int, Chains], weights: np.ndarray) -> Iterator[Visits]:
    """All the visits so far, after each round. The ``free`` chains move on."""
    goal, width, size = modes.call.goal, modes.density.width, modes.density.size
    wanted = min(goal.num_chains * goal.num_samples / 4, 2**20 / size, max(8 * width, 128))
    count, positions, labels = 2 * math.ceil(wanted / width / 2), np.empty((0, size)), []
    for turn in range(_ROUNDS):
        for number, chains in free.items():
            walk = modes.walk(number, None, 11, modes.state.redrawn, turn)
            free[number], block = walk(chains, count, chains.thinning)
            positions = np.vstack([positions, *block.in_model(chains)[0].swapaxes(0, 1)])
            labels += [number] * (count * width)
        held_out = np.arange(len(labels)) // (count * width // 2) % 2 == 1
        yield Visits(positions, np.array(labels), weights[labels], held_out)


def redrawn(modes: Modes, chains: Mapping[int, Chains], weights: np.ndarray) -> bool:
    """Whether the cells had to change, which makes the draws so far void.

    ``weights`` has an entry for each place. Half of the chains propose new borders and the others
    judge them, since some border can always be drawn round the few that strayed.
    """
    state, width, generator = modes.state, modes.density.width, modes.generator(12)
    if modes.cell(next(iter(chains))) is None:
        return False
    fit = partial(fitted, modes.density, generator=generator)
    free = {
        number: own.rows(np.arange(width) * (own.width // width))._replace(compiled=False)
        for number, own in chains.items()
    }
    rounds, landmarks = _roamed(modes, free, weights), modes.landmarks()
    for visits in islice(rounds, _LOOKS):
        more = further(landmarks, visits.only(~visits.held_out), fit, generator)
        state.unreached = regained(landmarks, more, visits.only(visits.held_out))
        if not more or state.unreached >= MOST_UNREACHED:
            break
    if state.unreached < MOST_UNREACHED or state.redrawn == _REDRAWINGS:
        return False
    for visits in islice(rounds, 1, None, 2):
        for owner, gaussian, _ in further(modes.landmarks(), visits, fit, generator):
            state.places[owner].landmarks.append(gaussian)
    state.redrawn += 1
    for number, own in free.items():
        place = state.places[number]
        place.chains, place.sums, place.mark = own, None, (0, 0)
    return True
