"""Checking the cells by letting their chains go free, and moving the borders that cut mass off."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from pp_bounded._ensemble.chains import Chains
from pp_bounded._mixture.cells import MOST_UNREACHED, Cell, Visits, further, regained
from pp_bounded._mixture.gaussians import fitted

from .modes import Modes
from .result import Mixture

_LOOKS, _ROUNDS, _REDRAWINGS = 2, 8, 4


def _roamed(modes: Modes, free: dict[int, Chains], settled: dict[int, Visits]) -> Iterator[Visits]:
    """After each round, the ``settled`` draws and those of ``free`` chains outside their cells."""
    goal, width, size = modes.call.goal, modes.density.width, modes.density.size
    wanted = min(goal.num_chains * goal.num_samples / 4, 2**20 / size, max(8 * width, 128))
    landmarks, draws = modes.landmarks(), {number: np.empty((width, 0, size)) for number in free}
    for turn in range(_ROUNDS):
        parts = [*settled.values()]
        for number, chains in free.items():
            walk = modes.walk(number, None, 11, modes.state.redrawn, turn)
            free[number], block = walk(chains, math.ceil(wanted / width), chains.thinning)
            draws[number] = np.hstack([draws[number], block.in_model(chains)[0].swapaxes(0, 1)])
            own = Visits.of(number, settled[number].weight(number), draws[number])
            parts.append(own.only(~Cell(landmarks, number)(own.positions)))
        yield Visits(*map(np.concatenate, zip(*parts, strict=True)))


def redrawn(mixture: Mixture) -> bool:
    """Whether the cells had to change, so that the draws must be made again.

    Half of the chains propose new borders and the others judge them, since some border can always
    be drawn round the few that strayed.
    """
    modes, state, width = mixture.modes, mixture.modes.state, mixture.modes.density.width
    # Only chains that have mixed show what they can reach. The others end with a warning.
    if modes.cell(mixture.strata[0].number) is None or any(mixture.shortfalls()):
        return False
    free, settled, generator = {}, {}, modes.generator(12)
    for one, weight in zip(mixture.strata, mixture.weights, strict=True):
        some = one.chains.rows(np.arange(width) * (one.chains.width // width))
        free[one.number] = some._replace(thinning=one.thinning)
        draws = one.witnesses(modes.call.goal.num_chains)
        settled[one.number] = Visits.of(one.number, weight, draws)
    fit = partial(fitted, modes.density, generator=generator)
    rounds, landmarks = _roamed(modes, free, settled), modes.landmarks()
    for visits in islice(rounds, _LOOKS):
        more = further(landmarks, visits.half(held_out=False), fit, generator)
        state.unreached = regained(landmarks, more, visits.half(held_out=True))
        if not more or state.unreached >= MOST_UNREACHED:
            break
    if state.unreached < MOST_UNREACHED or state.redrawn == _REDRAWINGS:
        return False
    for visits in islice(rounds, 1, None, 2):
        for owner, gaussian, _ in further(modes.landmarks(), visits, fit, generator):
            state.places[owner].landmarks.append(gaussian)
    state.redrawn, state.unreached = state.redrawn + 1, 0.0
    for number, chains in free.items():
        state.places[number].chains = chains
    return True
