"""Where the searches for modes begin."""

import numpy as np

from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._host import Host
from pp_bounded._placement.placement import ATTEMPTS

_MOST_RISE = 30
"""Of the potential. A Gaussian prior alone rises so far within eight sds."""

_FAR = 10


def drawn_starts(
    host: Host, density: Batched, count: int, generator: np.random.Generator
) -> np.ndarray:
    """Starts from the user's strategy, or else near zero and from the prior by turns."""
    size = density.size
    starts = generator.uniform(-2, 2, (count, size))
    if host.strategy is not None:
        return host.starts(starts, generator)
    # These stand in for a prior that cannot be drawn from.
    starts[1::2] *= 10 ** generator.uniform(0, 2, (count // 2, 1))
    if host.density.structure and count > 1:
        starts[1::2] = host.starts(starts[1::2], generator)
    bad = np.arange(count)
    for attempt in range(ATTEMPTS):
        potential, gradient = density.at(starts[bad])
        if not (bad := bad[~(np.isfinite(potential) & (abs(gradient).max(1) < 1e18))]).size:
            break
        # Close to zero, even the exponential of a raw input is finite.
        starts[bad] = generator.uniform(-2, 2, (bad.size, size)) * 0.6 ** (attempt % 2 * attempt)
    real = [part for name, part in density.slices.items() if name not in host.constrained]
    if host.density.structure and count > 3 and (real := [p for p in real if p.stop > p.start]):
        starts[1::2] = _in_the_tails(density, starts[1::2], real, generator.spawn(1)[0])
    return starts


def _in_the_tails(
    density: Batched, draws: np.ndarray, sites: list[slice], generator: np.random.Generator
) -> np.ndarray:
    """Each of the prior's ``draws``, moved far out along one parameter if the density allows it.

    Where data conflict with a heavy-tailed prior they have a mode of their own, which no draw of
    the prior comes near. The way is taken in steps, so that no model meets an absurd value.
    """
    rows, order = np.arange(len(draws)), generator.permutation(len(sites))
    parts = [sites[number] for number in order[rows // 2 % len(sites)]]
    columns = [generator.integers(part.start, part.stop) for part in parts]
    sd = 1.5 * np.median(np.abs(draws - np.median(draws, axis=0)), axis=0)
    moves, reached = np.zeros_like(draws), np.zeros((len(draws), 1))
    moves[rows, columns] = sd[columns] * (-1) ** rows
    highest = density.at(draws)[0] + _MOST_RISE
    for length in 2 * 1.5 ** np.arange(16):
        if rows.size:
            rows = rows[density.at(draws[rows] + length * moves[rows])[0] < highest[rows]]
            reached[rows] = length
    return draws + (reached > _FAR) * reached * moves
