"""The chains of one mode, which share a region, a metric and a pace, and how they advance."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._sampler.backend import Noise
from pp_bounded._sampler.correction import Point
from pp_bounded._sampler.region import Fit, Region
from pp_bounded._sampler.scale import Array, Namespace, Scale
from pp_bounded._sampler.transition import Dynamics, Info, Pace, Path, Transition

from .causes import MOST_ROUNDING
from .centring import Centred, Centring

REPORTS = (
    "potential", "kinetic_energy", "acceptance", "diverging", "num_gradients",
    "contacts", "halved", "squared_distance", "squared_jump",
)  # fmt: skip
"""What is noted of each transition. ``halved`` is the share of its steps that were."""


class Chains(NamedTuple):
    """Each chain's ``point``, and what they share. None of it changes once they are ``warm``.

    Attributes:
        warmed: The transitions that each chain has made in the warm-up.
        settled: Whether they forgot their starts within a window of the warm-up.
        thinning: The transitions for each draw.
        turns: The turns that their last walk took for each transition.
        spent: About the microseconds of Python's time that a compiled walk would have saved.
        rounding: The size of the potential's rounding errors, or of its ``jumps`` if it has any.
        centring: The coordinates of the metric, if they are not the model's own.
        runaway: For each parameter, whether the density fails to fall along it.
    """

    region: Region
    fit: Fit
    metric: Scale
    pace: Pace
    point: Point
    rounding: float
    runaway: np.ndarray
    warmed: int = 0
    warm: bool = False
    settled: bool = False
    thinning: int = 1
    turns: float = 1.0
    spent: float = 0.0
    centring: Centring | None = None
    jumps: bool = False

    @property
    def coarse(self) -> bool:
        """Whether the model's numbers are too coarse for any length of run to be right."""
        return self.rounding > MOST_ROUNDING and not self.jumps

    @property
    def width(self) -> int:
        return len(self.point.offset)

    @property
    def positions(self) -> np.ndarray:
        return self.region.position(self.point.offset)

    def rows(self, rows: np.ndarray) -> "Chains":
        """With copies of these chains."""
        return self._replace(point=Point(*(part[rows] for part in self.point)))


class Block(NamedTuple):
    """Some draws, as (draw, chain, …), and the ``reports`` of all the transitions behind them.

    They are in the chains' coordinates, which a ``centring`` turns into the model's. Only a
    warm-up has ``gradients``.
    """

    offsets: np.ndarray
    gradients: np.ndarray
    reports: dict[str, np.ndarray]

    def in_model(self, chains: Chains) -> tuple[np.ndarray, np.ndarray]:
        """The draws' positions and potentials."""
        thinning = len(self.reports["potential"]) // len(self.offsets)
        potential = self.reports["potential"][thinning - 1 :: thinning]
        positions = chains.region.position(self.offsets)
        if (centring := chains.centring) is None:
            return positions, potential
        flat = positions.reshape(-1, positions.shape[-1])
        potential = potential + centring.log_volume(flat).reshape(potential.shape)
        return centring.position(np, flat).reshape(positions.shape), potential

    def hardest(self, chains: Chains, most: int) -> np.ndarray:
        """The positions of the draws that took most gradients, each from another chain."""
        count, width, _ = self.offsets.shape
        costs = self.reports["num_gradients"].reshape(count, -1, width).sum(axis=1)
        some = np.argsort(-costs.max(axis=0), kind="stable")[:most]
        positions = chains.region.position(self.offsets[costs.argmax(axis=0)[some], some])
        return positions if chains.centring is None else chains.centring.position(np, positions)


class Course(NamedTuple):
    """Where the chains begin, what they share, and the number of transitions that each makes.

    In a warm-up a trajectory may be a fall, if ``falling`` is not None and is true. One that takes
    more than ``patience`` leaps for each step is given up, which is not exact.
    """

    region: Region
    metric: Scale
    pace: Pace
    point: Point
    length: Array
    falling: Array | None
    patience: Array | None
    centring: Centring | None


class _Progress(NamedTuple):
    """``rows`` is (transition, chain, …), with a last row for what is not to be kept."""

    path: Path
    moving: Array
    done: Array
    length: Array
    rows: Array
    turn: Array


def together(
    dynamics: Dynamics,
    density: Any,
    course: Course,
    noise: Noise,
    rows: Array,
    inside: Callable[[Array], Array] | None = None,
    tick: Callable[[Array], Any] | None = None,
    most_turns: float | None = None,
) -> tuple[Point, Array, Array, Array]:
    """The chains' last points, their ``rows`` filled in, how many each made, and the turns taken.

    In a turn every chain takes one gradient, wherever it is in its trajectory. Those that have
    ended theirs wait until they are a quarter of the unfinished, and are then tested together. A
    row has the offset, the gradient if there is room for it, and the ``REPORTS``. After
    ``most_turns`` no chain begins another trajectory.
    """
    region, metric, pace, first, count, falling, patience, centring = course
    backend, width = density.backend, first.offset.shape[0]
    xp, shared = backend.xp, backend.shared
    density = density if centring is None else Centred(density, centring, backend)

    def admits(offsets: Array) -> Any:
        if inside is None:
            return True
        positions = region.position(offsets)
        return inside(positions if centring is None else centring.position(xp, positions))[:, None]

    transition, chains = Transition(dynamics, density, region, metric, admits), xp.arange(width)
    gradient_at = partial(dynamics.correction.gradient_at, density, region)

    def begin(point: Point, noise: Noise) -> Path:
        trajectory = dynamics.trajectory(xp, pace, noise.jitter)
        if falling is not None:
            trajectory = trajectory._replace(summit=xp.where(falling, xp.sum(point.terms), -xp.inf))
        return backend.for_each(transition.begin(trajectory, point, noise), point.slack)

    def running(so_far: _Progress) -> Array:
        return transition.running(so_far.path) & (so_far.done < so_far.length)

    def leap(so_far: _Progress) -> _Progress:
        old, moving = so_far.path, so_far.moving
        new = transition.leap(old, noise.repeat(so_far.turn), ~moving)
        if patience is not None:
            slow = new.leaps > patience * (new.trajectory.num_steps + 8)
            new = new._replace(
                phase=new.phase._replace(error=xp.where(slow, xp.inf, new.phase.error))
            )
        path = backend.select(moving, new, old._replace(halving=new.halving))
        so_far = so_far._replace(path=path, turn=so_far.turn + 1)
        return so_far._replace(moving=running(so_far))

    def test(so_far: _Progress) -> _Progress:
        (path, moving, done, length, rows, turn), own = so_far, noise.repeat(so_far.turn)
        point, info = transition.finish(path, own)
        kept = ~moving & (done < length)
        vectors = [point.offset]
        if rows.shape[2] > first.offset.shape[1] + len(REPORTS):
            vectors.append(point.gradient if falling is None else gradient_at(point))
        row = xp.concat([*vectors, *_reports(xp, path, point, info)], axis=1)
        rows = backend.put(rows, (xp.where(kept, done, rows.shape[0] - 1)[:, 0], chains), row)
        if tick is not None:
            tick(xp.count_nonzero(kept))
        new = begin(point, own)
        if new.halving is not None and path.halving is not None:
            # Between steps their ends mean nothing, and they are many numbers to copy.
            halving = new.halving._replace(start=path.halving.start, origin=path.halving.origin)
            new = new._replace(halving=halving)
        if most_turns is not None and turn > most_turns:
            length = xp.where(kept, done + 1, length)
        path = backend.select(kept, new, path)
        so_far = _Progress(path, moving, done + kept, length, rows, turn + 1)
        return so_far._replace(moving=running(so_far))

    def advance(so_far: _Progress) -> _Progress:
        unfinished = xp.count_nonzero(so_far.done < so_far.length)

        def many_run(so_far: _Progress) -> Array:
            return 4 * xp.count_nonzero(so_far.moving) > 3 * unfinished

        return test(shared.while_loop(many_run, leap, so_far))

    none = xp.zeros((width, 1), dtype=xp.int32)
    path = begin(first, noise.repeat(none[0, 0]))
    start = _Progress(
        path, transition.running(path) & (count > 0), none, count, rows, none[0, 0] + 1
    )
    end = shared.while_loop(lambda so_far: (so_far.done < so_far.length).any(), advance, start)
    return end.path.start, end.rows, end.done, end.turn


def _reports(xp: Namespace, path: Path, point: Point, info: Info) -> list[Array]:
    _, probability, diverging = info.verdict
    return [
        xp.sum(point.terms),
        info.kinetic_energy,
        probability,
        diverging,
        info.num_gradients,
        info.contacts,
        info.halved / path.trajectory.num_steps,
        xp.sum(point.offset**2),
        xp.sum((point.offset - path.start.offset) ** 2),
    ]
