"""Gaussians that stand for a basin, each judged by the lower bound that it gives on the evidence.

A descent may run on into a funnel's neck, where the density is high and there is no mass. So, as
in Pathfinder (Zhang et al., 2022), a Gaussian stands at whichever point of the descent gives the
highest bound.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pp_bounded._ensemble.lockstep import NUMPY, Batched
from pp_bounded._ensemble.metric import next_metric
from pp_bounded._placement.descent import lbfgs
from pp_bounded._placement.faults import StartError
from pp_bounded._placement.placement import DENSE_METRIC
from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.scale import Scale, as_dense

from .weights import alike_in_width

_ROUNDS, _EVALUATIONS = 12, 60
"""The most for which a Gaussian is moved, and the most evaluations of its bound in each."""


class Gaussian(NamedTuple):
    """``evidence`` is the lower bound that it gives, less a constant."""

    center: np.ndarray
    scale: Scale
    evidence: float

    def distance(self, positions: np.ndarray) -> np.ndarray:
        """In standard deviations."""
        return np.linalg.norm(self.scale.solve(positions - self.center), axis=-1)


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


def span(density: Batched) -> float:
    """How far above another a basin can lie and matter. None is e⁷ times as wide all round."""
    return 30 + 7 * density.size


def reach(density: Batched, gaussian: Gaussian) -> float:
    return log_volume(gaussian.scale) - gaussian.evidence + span(density)


def best_along(
    density: Batched, paths: np.ndarray, generator: np.random.Generator
) -> Iterator[Gaussian]:
    """The best Gaussian at any point of some descents, which are (point, descent, parameter).

    A second follows if it is nearly as good and of quite another width, as where a peak stands on
    a wide base. Chains may be unable to pass between those, though no ridge parts them.
    """
    size, centers = density.size, paths[::-1].swapaxes(0, 1).reshape(-1, density.size)
    found = [best := fitted(density, centers[0], Scale(np.full(size, 0.1)), generator)]
    for center, potential in zip(centers, density.at(centers)[0], strict=True):
        if found[-1].distance(center) > size**0.5 and potential < reach(density, best):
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


def _optimum(density: Batched, gaussian: Gaussian, generator: np.random.Generator) -> Gaussian:
    noise = generator.normal(size=(max(density.width // 2, 4), density.size))
    bound: Any = _Bound(density, np.vstack([noise, -noise]) / np.sqrt(np.mean(noise**2, axis=0)))
    sd = gaussian.scale.sd(np)
    start, frame = np.append(gaussian.center, np.log(sd)), Scale(np.append(sd, 0 * sd + 0.5))
    center, logs = np.split(lbfgs(bound, start, frame, _EVALUATIONS, tolerance=1e-2).position, 2)
    return _correlated(density, fitted(density, center, Scale(np.exp(logs)), generator), generator)


def raised(density: Batched, gaussian: Gaussian, generator: np.random.Generator) -> Gaussian:
    """Moved to where its bound is highest, if a descent gave it only a place on its way down.

    That may be in a neck, which the centre and the widths together leave far sooner than chains.
    If the bound rises until even float64 hardly resolves a width, the mass there has no limit.
    """
    for _ in range(_ROUNDS if density.size <= DENSE_METRIC else 1):
        new = _optimum(density, gaussian, generator)
        lost = new.scale.sd(np) < 1024 * np.spacing(np.abs(new.center))
        if sites := [repr(name) for name, at in density.slices.items() if lost[at].any()]:
            raise StartError(
                "The posterior is improper: its mass grows without limit as the width of "
                f"{', '.join(sites)} shrinks to nothing. That happens where a scale can go to zero "
                "on tied values. Give such a scale a lower bound, or an inverse gamma prior."
            )
        if not new.evidence > gaussian.evidence + 3:
            return max(gaussian, new, key=lambda one: one.evidence)
        gaussian = new
    return gaussian
