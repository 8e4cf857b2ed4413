"""The search for modes: descents from many starts, and a Gaussian for each basin that they find."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pp_bounded._ensemble.causes import MOST_ROUNDING
from pp_bounded._ensemble.centring import shared
from pp_bounded._ensemble.lockstep import Batched
from pp_bounded._placement.descent import lbfgs
from pp_bounded._sampler.scale import Scale

from .gaussians import Gaussian, best_along, log_volume, raised, reach, span

MOST_BASINS = 32
"""How many basins get a Gaussian, the highest first. A few more do if their heights are new."""

_MOST_OTHERS = 8

_MOST_CURVED = 2000
"""The most parameters whose Hessian takes less time than giving a basin its chains."""

_BUDGETS = (30, 60, 100)
_ALONG = np.array([1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 15 / 16])


class Basin(NamedTuple):
    """The ``bottom`` that a descent reached, and the numbers of the ``starts`` that led there.

    A descent that never came to rest is no sign of another mode, but may be on its way to one. The
    ``strays`` are points of such descents, or of arms that the Gaussian misses. Some of this
    basin's chains begin there, so that R-hat shows if they stay apart.
    ``share`` is a first guess at its part of the mass, if it converged.
    """

    gaussian: Gaussian
    bottom: np.ndarray
    converged: bool
    starts: list[int]
    strays: list[np.ndarray]
    share: float = 1.0


class Survey(NamedTuple):
    """The basins that may matter, by falling evidence, from so many ``searches``.

    ``unexamined`` searches ended in other basins, past the most that are looked at. The search
    with the number ``last`` led to the last of those.
    """

    basins: list[Basin]
    searches: int
    unexamined: int
    last: int


def _laplace(density: Batched, basin: Basin) -> float:
    """The evidence by the curvature at its bottom, less the same constant as a Gaussian's bound.

    No Gaussian follows a valley that bends, as on a ring or a shell, so the bound misses nearly all
    of its mass. The curvature along it is slight however it bends.
    """
    size, scale = density.size, basin.gaussian.scale
    if size > _MOST_CURVED:
        return np.inf
    steps = scale.times(np.eye(size)) / 100
    ahead, behind = (density.at(basin.bottom + sign * steps)[1] for sign in (1, -1))
    log_curvature = np.linalg.slogdet(50 * scale.transpose_times(ahead - behind))[1]
    return log_volume(scale) - (size + log_curvature) / 2 - density.at(basin.bottom[None])[0][0]


def _weighed(density: Batched, basins: list[Basin]) -> Iterator[Basin]:
    """Those that may matter, each with its ``share``. The first has the highest bound."""
    bounds = [basin.gaussian.evidence for basin in basins]
    yield basins[0]
    for basin, bound in zip(basins[1:], bounds[1:], strict=True):
        hope = max(bound, _laplace(density, basin)) if basin.converged else bound
        # The bound of a skewed or heavy-tailed mode can be low by half a nat for each parameter.
        if max(hope, bound + density.size / 2) >= bounds[0] - 7:
            share = np.exp(min(hope - np.logaddexp.reduce(bounds), 0))
            yield basin._replace(share=float(share)) if basin.converged else basin


def _add_strays(
    density: Batched, basins: list[Basin], paths: np.ndarray, slides: list[int]
) -> None:
    """Where descents first came among the potentials of the best Gaussian's draws.

    Further on they may be in a neck, which chains are slow to leave. Besides the ``slides``, those
    count that did so far from every Gaussian, since they show an arm of the posterior.
    """
    (_, scale, evidence), size, most = basins[0].gaussian, density.size, max(density.width // 8, 1)
    level, strays = log_volume(scale) - evidence, list[np.ndarray]()
    for row in slides[:most]:
        path = paths[:, row]
        if (below := density.at(path)[0] <= level).any():
            between = np.linspace(path[max(int(below.argmax()) - 1, 0)], path[below.argmax()], 16)
            strays.append(between[np.argmax(density.at(between)[0] <= level)])
    points = paths[:, : density.width].reshape(-1, size)
    far = np.min([basin.gaussian.distance(points) for basin in basins], axis=0) > 2 * size**0.5 + 4
    below = np.zeros(len(points), bool)
    below[far] = density.at(points[far])[0] <= level + 2
    below = below.reshape(len(paths), -1)
    strays += [paths[own.argmax(), row] for row, own in enumerate(below.T) if own.any()]
    for stray in strays[:most]:
        min(basins, key=lambda basin: basin.gaussian.distance(stray)).strays.append(stray)


class _Descents(NamedTuple):
    """Some points of each descent as (point, start, parameter), and how each ended."""

    paths: np.ndarray
    potential: np.ndarray
    converged: np.ndarray


def _descend(
    density: Batched, starts: np.ndarray, scale: Scale | None, generator: np.random.Generator
) -> tuple[_Descents, Scale]:
    """From one batch of starts, in stages that are preconditioned by the best Gaussian so far."""
    path, own = [starts], scale is None
    for stage, budget in enumerate(_BUDGETS):
        frame = Scale(np.ones(density.size)) if scale is None else scale
        descent = lbfgs(density, path[-1], frame, budget, tolerance=1e-6, visit=path.append)
        potential = descent.energy.terms.sum(axis=1)
        potential = np.where(np.isfinite(potential), potential, np.inf)
        path.append(descent.position)
        if descent.converged.all() and (stage or not own):
            break
        if own and stage + 1 < len(_BUDGETS):
            # The lowest may have leapt into a neck, whose widths would hold all descents still.
            lowest, middle = np.argsort(potential)[[0, np.isfinite(potential).sum() // 2]]
            rows = [lowest] if potential[middle] < potential[lowest] + 1 else [lowest, middle]
            scale = next(best_along(density, np.stack(path)[:, rows], generator)).scale
    assert scale is not None
    # Down a neck, a descent stops where the density becomes too narrow or rough for its numbers.
    nudge = 16 * np.finfo(density.dtype).eps * path[-1] * generator.normal(size=starts.shape)
    nudged, gradient = density.at(path[-1] + nudge)
    bend = np.sum(nudge * (gradient - descent.energy.gradient), axis=1)
    smooth = (bend < 1) & (np.abs(nudged - potential) < MOST_ROUNDING)
    found = _Descents(np.stack(path), potential, descent.converged[:, 0] & smooth)
    return _without_stalls(density, found, descent.energy.gradient, scale.sd(np) / 4), scale


def _without_stalls(
    density: Batched, descents: _Descents, gradient: np.ndarray, steps: np.ndarray
) -> _Descents:
    """An end is no mode if a step in one shared parameter lowers it, as far as its slope says.

    L-BFGS stalls so in a hierarchy's neck, where the scale alone is free to fall further.
    """
    resting = descents.converged.copy()
    for place in shared(density.shapes):
        promised = np.abs(gradient[:, place]) * steps[place]
        if (rows := np.flatnonzero(resting & (promised > 0.1))).size:
            moved = descents.paths[-1, rows]
            moved[:, place] -= np.sign(gradient[rows, place]) * steps[place]
            resting[rows] = descents.potential[rows] - density.at(moved)[0] < promised[rows] / 2
    return descents._replace(converged=resting)


def _joined(density: Batched, descents: _Descents, head: int, rows: np.ndarray) -> np.ndarray:
    """Which of these ends have no ridge between them and the end ``head``."""
    ends, potential = descents.paths[-1], descents.potential
    between = ends[rows] + _ALONG[:, None, None] * (ends[head] - ends[rows])
    ridge = density.at(np.vstack(between))[0].reshape(len(_ALONG), -1).max(axis=0)
    return (ridge < np.maximum(potential[rows], potential[head]) + 0.05) | (rows == head)


def _explored(
    density: Batched,
    starts: Callable[[int], np.ndarray],
    count: int | None,
    generator: np.random.Generator,
) -> _Descents:
    """From ``count`` starts or, for None, until new ones seldom find a new basin."""
    width, scale, done = density.width, None, 0
    rounds: list[_Descents] = []
    heights: list[float] = []
    while True:
        new = width if count is None else min(width, count - done)
        found, scale = _descend(
            density, np.resize(starts(new), (width, density.size)), scale, generator
        )
        rounds.append(_Descents(found.paths[:, :new], found.potential[:new], found.converged[:new]))
        done, resting = done + new, np.flatnonzero(found.converged & np.isfinite(found.potential))
        if count is None and resting.size:
            lowest = resting[np.argmin(found.potential[resting])]
            apart = resting[~_joined(density, found, lowest, resting)]
            heights += found.potential[apart].round(1).tolist()
        # Good and Turing: the share of the basins that were seen once is the chance of another.
        levels, counts = np.unique(heights, return_counts=True)
        # Rounding can stop a descent high up a narrow valley, so in time those cease to count.
        highest = (
            min(one.potential.min() for one in rounds) + span(density)
            if len(rounds) > 3
            else np.inf
        )
        seen_once = np.count_nonzero((counts == 1) & (levels < highest))
        enough = done >= 8 and (seen_once <= done / 100 or done >= width**2 / 4)
        if done == count or (count is None and enough):
            break
    longest = max(len(one.paths) for one in rounds)
    paths = [one.paths[np.minimum(np.arange(longest), len(one.paths) - 1)] for one in rounds]
    _, potentials, flags = zip(*rounds, strict=True)
    return _Descents(np.hstack(paths), np.concatenate(potentials), np.concatenate(flags))


def find_basins(
    density: Batched,
    starts: Callable[[int], np.ndarray],
    count: int | None,
    generator: np.random.Generator,
    *,
    every: bool,
) -> Survey:
    """``starts(n)`` gives the next n. Unless ``every`` basin is wanted, negligible ones go."""
    descents = paths, potential, converged = _explored(density, starts, count, generator)
    left = np.argsort(potential)[: np.count_nonzero(np.isfinite(potential))]
    basins: list[Basin] = []
    slides, heads, last = list[int](), list[int](), -1
    while left.size and len(basins) < MOST_BASINS + _MOST_OTHERS * (not every):
        # A ring has bottoms without number, all of one height, which must not hide a wider mode.
        news = np.abs(potential[left, None] - potential[heads]).min(axis=1, initial=np.inf)
        if (full := len(basins) >= MOST_BASINS) and news.max() < 0.1:
            break
        heads.append(head := int(left[news.argmax() * full]))
        last = last if full else head
        # Where the lowest has slid on, others may have passed closer to the mass.
        rows = [head] if converged[head] or every else left[:: max(left.size // 4, 1)][:3]
        gaussian = next(rivals := best_along(density, paths[:, rows], generator))
        if not (converged[head] or every):
            gaussian = raised(density, gaussian, generator.spawn(1)[0])
        # Round a pole of the density, ends that no chain could tell apart have ridges between them.
        apart = gaussian._replace(center=paths[-1, head]).distance(paths[-1, left])
        joined = _joined(density, descents, head, left) | (apart < 1e-3)
        basins.append(Basin(gaussian, paths[-1, head], converged[head], left[joined].tolist(), []))
        left = left[~joined]
        if not every:
            if converged[head] and count is None:
                basins[-1:-1] = [Basin(one, paths[-1, head], True, [], []) for one in rivals]
            slides += left[~converged[left]].tolist()
            left = left[converged[left] & (potential[left] < reach(density, gaussian))]
    basins.sort(key=lambda basin: -basin.gaussian.evidence)
    if basins and not every:
        basins = list(_weighed(density, basins))
        _add_strays(density, basins, paths, slides)
    unexamined = left.size * any(last in basin.starts for basin in basins)
    return Survey(basins, potential.size, unexamined, last)
