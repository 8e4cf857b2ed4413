"""Moving a mode's chains: from NumPy at first, and by compiled code once that repays its time.

Counts decide that and no clock, so that a key always gives the same draws.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.correction import Point
from pp_bounded._sampler.low_rank import LowRank
from pp_bounded._sampler.region import Region
from pp_bounded._sampler.scale import Array
from pp_bounded._sampler.transition import Dynamics

from . import lockstep
from .causes import MOST_ROUNDING, check_precision
from .centring import Centring
from .chains import REPORTS, Block, Chains, Course, together
from .lockstep import TURN, Batched

_COMPILING = 3.2e6
"""The microseconds of Python's time that cost about as much as compiling a walk."""

_LANE, _PARTING = 48, 5


class Walk(NamedTuple):
    """What moves chains. The ``cell`` confines them, and ``tick`` counts their transitions."""

    density: Batched
    dynamics: Dynamics
    generator: np.random.Generator
    cell: Any
    tick: Callable[[int], Any]

    def settled(self, region: Region, offsets: np.ndarray) -> Point:
        """The chains at these offsets."""
        key = lockstep.Noise(self.generator, offsets.shape).batch_key(0)
        return self.dynamics.correction.settle(self.density, region, offsets, key)

    def __call__(
        self, chains: Chains, count: int, thinning: int = 1, *, hasty: bool = False
    ) -> tuple[Chains, Block]:
        """Make ``count`` draws in each chain. A ``hasty`` walk gives up slow trajectories."""
        (width, size), total = chains.point.offset.shape, count * thinning
        # No halving would mend what is only rounding.
        halved = self.dynamics.halved and chains.rounding < MOST_ROUNDING
        walk = self._replace(dynamics=self.dynamics._replace(halved=halved))
        room = int(np.clip(self.density.room // (width * (2 * size + len(REPORTS))), 1, 512))
        chains = chains._replace(point=_mapped(chains, Centring.inward), turns=0)
        vectors, reports = [], []
        for begin in range(0, total, room):
            chains, rows = walk._stretch(chains, min(room, total - begin), room, hasty)
            kept = rows[(-begin - 1) % thinning :: thinning, :, : -len(REPORTS)]
            vectors.append(kept.copy() if thinning > 1 else kept)
            reports.append(rows[..., -len(REPORTS) :].copy())
        named = dict(zip(REPORTS, np.moveaxis(_joined(reports), -1, 0), strict=True))
        offsets, gradients = np.split(_joined(vectors), [size], axis=-1)
        block = Block(offsets, gradients, named)
        if halved and not hasty and named["halved"].any():
            hardest = block.hardest(chains, self.density.width)
            diverged = chains.warm and named["diverging"].any()
            check_precision(self.density, hardest, chains.metric, diverged)
        point = _mapped(chains, Centring.outward)
        return chains._replace(point=point, turns=chains.turns / total), block

    def _stretch(
        self, chains: Chains, count: int, room: int, hasty: bool
    ) -> tuple[Chains, np.ndarray]:
        """The rows of so many transitions. One chain in a neck may call for compiling midway."""
        density, dynamics, (width, size) = self.density, self.dynamics, chains.point.offset.shape
        columns = size if chains.warm else 2 * size
        compiled = density.compiled if dynamics.halved else None
        course = Course(
            chains.region, chains.metric, chains.pace, chains.point, np.full((width, 1), count),
            None if chains.warm else dynamics.fitted, 4 if hasty else None, chains.centring,
        )  # fmt: skip
        rows, made = np.empty((count + 1, width, columns + len(REPORTS))), 0 * course.length
        if compiled is None or not _is_compiled(chains):
            metric = chains.metric
            point, _, made, turns = together(
                dynamics,
                density.remembering(),
                course._replace(metric=metric.trimmed() if isinstance(metric, LowRank) else metric),
                lockstep.Noise(self.generator, (width, size)),
                rows,
                self.cell,
                self.tick,
                compiled and (_COMPILING - chains.spent) / _turn(chains),
            )
            spent = chains.spent + turns * _turn(chains) * bool(compiled)
            chains = chains._replace(point=point, turns=chains.turns + turns, spent=spent)
        if compiled and (left := count - made).any():
            # One compiled walk serves both the warm-up and the draws.
            shape = room + 1, width, 2 * size + len(REPORTS)
            course = course._replace(point=chains.point, length=left)
            point, more, turns = compiled(dynamics, course, self.cell, self.generator, shape)
            more = np.dstack([more[:count, :, :columns], more[:count, :, -len(REPORTS) :]])
            if made.any():
                later = (np.arange(count)[:, None] - made.T)[..., None]
                more = np.where(later < 0, rows[:count], np.take_along_axis(more, later, axis=0))
            self.tick(left.sum())
            return chains._replace(point=point, turns=chains.turns + turns), more
        return chains, rows[:count]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.asarray(parts[0] if len(parts) == 1 else np.concatenate(parts), float)


def _mapped(chains: Chains, change: Callable[..., tuple[Array, Energy]]) -> Point:
    point, region = chains.point, chains.region
    if chains.centring is None:
        return point
    energy = Energy(point.terms, point.gradient)
    position, energy = change(chains.centring, region.position(point.offset), energy)
    return Point(region.offset(position), point.slack, *energy)


def _turn(chains: Chains) -> float:
    return TURN + chains.point.offset.size / 15


def _is_compiled(chains: Chains) -> bool:
    return chains.spent >= _COMPILING


def expecting(chains: Chains, density: Batched, transitions: float) -> Chains:
    """Have the walk compiled from here on, if so many more transitions would repay that.

    On a GPU, no step of warm chains waits for the host.
    """
    wanted = chains.turns * transitions * _turn(chains) > 1.5 * _COMPILING
    wanted |= density.accelerated and chains.warm
    return chains._replace(spent=np.inf) if wanted and density.compiled else chains


def widened(walk: Walk, chains: Chains, draws: float) -> Chains:
    """With copies of each, so that more chains share Python's time for so many ``draws``.

    Copies lie side by side, so an ESS sees whatever they still have in common after they part.
    """
    density = walk.density
    copies = int(min(density.widest, draws / _LANE) / chains.width)
    if copies < 2 or (density.compiled and _is_compiled(chains) and not density.accelerated):
        return chains
    chains = chains.rows(np.repeat(np.arange(chains.width), copies))
    return walk(expecting(chains, density, 0), 1, _PARTING * chains.thinning)[0]
