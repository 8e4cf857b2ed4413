"""The search for modes: descents from many starts, and a Gaussian for each basin that they find.

A descent may run on into a funnel's neck, where the density is high and there is no mass. So, as
in Pathfinder (Zhang et al., 2022), a basin's Gaussian stands at whichever point of the descent
gives the highest lower bound on the evidence.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._ensemble.causes import MOST_ROUNDING
from pp_bounded._ensemble.centring import shared
from pp_bounded._ensemble.lockstep import NUMPY, Batched
from pp_bounded._ensemble.metric import next_metric
from pp_bounded._placement.descent import lbfgs
from pp_bounded._placement.placement import DENSE_METRIC
from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.scale import Scale, as_dense

from .weights import alike_in_width

MOST_BASINS = 32
"""How many basins get a Gaussian, the highest first. A few more do if their heights are new."""

_MOST_OTHERS = 8

_MOST_CURVED = 2000
"""The most parameters whose Hessian takes less time than giving a basin its chains."""

_BUDGETS = (30, 60, 100)
_ALONG = np.array([1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 15 / 16])


class Gaussian(NamedTuple):
    """``evidence`` is the lower bound that it gives, less a constant."""

    center: np.ndarray
    scale: Scale
    evidence: float

    def distance(self, positions: np.ndarray) -> np.ndarray:
        """In standard deviations."""
        return np.linalg.norm(self.scale.solve(positions - self.center), axis=-1)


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


def log_volume(scale: Scale) -> float:
    return np.linalg.slogdet(scale.factor)[1] if scale.dense else np.log(scale.factor).sum()


def fitted(
    density: Batched, center: np.ndarray, scale: Scale, generator: np.random.Generator
) -> Gaussian:
    """Match the scale to the gradients at its own draws. A Gaussian target needs one round."""
    best, size = Gaussian(center, scale, -np.inf), center.size
    count = max(density.width, 2 * size + 8 if scale.dense else 16)
    for _ in range(8):
        draws = center + scale.times(generator.normal(size=(count, size)))
        potential, gradient = density.at(draws)
        usable = np.isfinite(potential)
        if usable.mean() < 0.2 or usable.sum() < 4:
            scale = Scale(scale.factor / 30, None if scale.inverse is None else scale.inverse * 30)
            continue
        evidence = log_volume(scale) + np.log(usable.mean()) - potential[usable].mean()
        new = next_metric(scale, draws[usable], gradient[usable], None)
        # Draws that round to the centre pay nothing for their distance, and so bound nothing.
        if (scale.sd(np) < np.spacing(np.abs(center).astype(density.dtype))).any():
            evidence = -np.inf
        if evidence >= best.evidence:
            best = Gaussian(center, scale, evidence)
        change = np.log(np.linalg.norm(scale.solve(new.factor.T), axis=-1)) if scale.dense else None
        change = np.log(new.factor / scale.factor) if change is None else change
        if np.sqrt(np.mean(change**2)) < 0.15 + count**-0.5:
            break
        scale = new
    return best


def _span(density: Batched) -> float:
    """How far above another a basin can lie and matter. None is e⁷ times as wide all round."""
    return 30 + 7 * density.size


def _reach(density: Batched, gaussian: Gaussian) -> float:
    return log_volume(gaussian.scale) - gaussian.evidence + _span(density)


def _best_along(
    density: Batched, paths: np.ndarray, generator: np.random.Generator
) -> Iterator[Gaussian]:
    """The best Gaussian at any point of some descents, which are (point, descent, parameter).

    A second follows if it is nearly as good and of quite another width, as where a peak stands on
    a wide base. Chains may be unable to pass between those, though no ridge parts them.
    """
    size, centers = density.size, paths[::-1].swapaxes(0, 1).reshape(-1, density.size)
    found = [best := fitted(density, centers[0], Scale(np.full(size, 0.1)), generator)]
    for center, potential in zip(centers, density.at(centers)[0], strict=True):
        if found[-1].distance(center) > size**0.5 and potential < _reach(density, best):
            found.append(fitted(density, center, found[-1].scale, generator))
            best = max(best, found[-1], key=lambda one: one.evidence)
    yield _correlated(density, best, generator)

    def unlike(one: Gaussian) -> bool:
        return not alike_in_width(one.scale.factor, best.scale.factor)

    # A descent passes a base at its edge, where a Gaussian's bound is poor.
    if unlike(widest := max(found, key=lambda one: log_volume(one.scale))):
        found.append(fitted(density, best.center, widest.scale, generator.spawn(1)[0]))
    if rivals := [one for one in found if unlike(one) and one.evidence > best.evidence - 7]:
        yield _correlated(density, max(rivals, key=lambda one: one.evidence), generator)


def _correlated(density: Batched, gaussian: Gaussian, generator: np.random.Generator) -> Gaussian:
    if not 1 < density.size <= DENSE_METRIC:
        return gaussian
    scale = as_dense(NUMPY.xp, gaussian.scale, gaussian.center)
    full = fitted(density, gaussian.center, scale, generator)
    return full if full.evidence > gaussian.evidence - 1 else gaussian._replace(scale=scale)


class _Bound(NamedTuple):
    """Minus a Gaussian's bound on fixed ``noise``, as a density of its centre and its log sds."""

    density: Batched
    noise: np.ndarray
    backend: Any = NUMPY
    num_sums: int = 1

    def energy(self, both: np.ndarray) -> Energy:
        center, logs = np.split(both, 2)
        potential, gradient = self.density.at(center + (spread := np.exp(logs) * self.noise))
        slopes = gradient.mean(axis=0), np.mean(gradient * spread, axis=0) - 1
        return Energy(np.array([potential.mean() - logs.sum()]), np.concatenate(slopes))


def _raised(density: Batched, gaussian: Gaussian, generator: np.random.Generator) -> Gaussian:
    """Moved to where its bound is highest, if a descent gave it only a place on its way down.

    That may be in a neck, which the centre and the widths together leave far sooner than chains.
    """
    noise = generator.normal(size=(max(density.width // 2, 4), density.size))
    bound: Any = _Bound(density, np.vstack([noise, -noise]) / np.sqrt(np.mean(noise**2, axis=0)))
    sd = gaussian.scale.sd(np)
    start, frame = np.append(gaussian.center, np.log(sd)), Scale(np.append(sd, 0 * sd + 0.5))
    center, logs = np.split(lbfgs(bound, start, frame, _BUDGETS[1], tolerance=1e-2).position, 2)
    new = _correlated(density, fitted(density, center, Scale(np.exp(logs)), generator), generator)
    return max(gaussian, new, key=lambda one: one.evidence)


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
            scale = next(_best_along(density, np.stack(path)[:, rows], generator)).scale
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
            min(one.potential.min() for one in rounds) + _span(density)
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
        gaussian = next(rivals := _best_along(density, paths[:, rows], generator))
        if not (converged[head] or every):
            gaussian = _raised(density, gaussian, generator.spawn(1)[0])
        # Round a pole of the density, ends that no chain could tell apart have ridges between them.
        apart = gaussian._replace(center=paths[-1, head]).distance(paths[-1, left])
        joined = _joined(density, descents, head, left) | (apart < 1e-3)
        basins.append(Basin(gaussian, paths[-1, head], converged[head], left[joined].tolist(), []))
        left = left[~joined]
        if not every:
            if converged[head] and count is None:
                basins[-1:-1] = [Basin(one, paths[-1, head], True, [], []) for one in rivals]
            slides += left[~converged[left]].tolist()
            left = left[converged[left] & (potential[left] < _reach(density, gaussian))]
    basins.sort(key=lambda basin: -basin.gaussian.evidence)
    if basins and not every:
        basins = list(_weighed(density, basins))
        _add_strays(density, basins, paths, slides)
    unexamined = left.size * any(last in basin.starts for basin in basins)
    return Survey(basins, potential.size, unexamined, last)
