"""Which data a trajectory's gradients see, and which its Metropolis test sees."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .backend import Density, Energy, Noise
from .energy import Verdict, judge
from .region import Region
from .scale import Array, Scale


class Point(NamedTuple):
    """What the chain carries: its offset, R² − ‖offset‖², and the energy there."""

    offset: Array
    slack: Array
    terms: Array
    gradient: Array


@dataclass
class Correction:
    """Gradients and test on all the data, for one trajectory from ``start``.

    A slope is the potential's gradient in the metric's coordinates. Steps are numbered from one.
    """

    density: Density
    region: Region
    metric: Scale
    noise: Noise
    start: Point

    adjusted: ClassVar[bool] = True
    """Whether a proposal is tested at all."""

    sees_all_data: ClassVar[bool] = True
    """Whether a point's ``terms`` are the potential on all the data."""

    @classmethod
    def settle(cls, density: Density, region: Region, offset: Array, key: Any) -> Point:
        """The point at ``offset``, with everything that it caches computed afresh."""
        slack = region.radius**2 - density.backend.xp.sum(offset**2)
        return Point(offset, slack, *cls._cached(density, region, offset, key))

    @staticmethod
    def _cached(density: Density, region: Region, offset: Array, key: Any) -> Energy:
        return density.estimate(region.position(offset), density.batch(key))

    @staticmethod
    def gradient_at(density: Density, region: Region, point: Point) -> Array:
        """The best gradient at the point itself, for adapting the metric."""
        return point.gradient

    def first(self) -> tuple[Energy, Array]:
        """The energy and slope with which the trajectory begins."""
        return self._with_slope(Energy(self.start.terms, self.start.gradient))

    def before(
        self, offset: Array, number: Array, energy: Energy, slope: Array
    ) -> tuple[Energy, Array]:
        """The energy and slope with which a step begins, given those at the last one's end."""
        return energy, slope

    def evaluate(self, offset: Array, number: Any) -> tuple[Energy, Array]:
        position = self.region.position(offset)
        return self._with_slope(self.density.estimate(position, self._rows(number)))

    def after_step(self, error: Array, before: Energy, after: Energy) -> Array:
        return error

    def judge(self, end: Point, error: Array) -> tuple[Point, Verdict]:
        """The proposal, and whether to take it. ``error`` is what the steps added to the energy."""
        return end, self._verdict(end, error + self._rise(self.start, end))

    def cost(self, num_steps: Array) -> Array:
        """In gradients."""
        return num_steps

    def _rows(self, number: Any) -> Any:
        subsampled = self.density.plate is not None
        return self.density.batch(self.noise.batch_key(number)) if subsampled else None

    def _with_slope(self, energy: Energy) -> tuple[Energy, Array]:
        return energy, self.metric.transpose_times(energy.gradient)

    def _rise(self, before: Energy | Point, after: Energy | Point) -> Array:
        return self.density.backend.xp.sum(after.terms - before.terms)

    def _verdict(self, end: Point, error: Array) -> Verdict:
        xp, inside = self.density.backend.xp, ~(end.slack < 0)
        return judge(xp, error, inside, self.noise.uniform, adjusted=self.adjusted)


class NoTest(Correction):
    """Takes every finite proposal. Biased."""

    adjusted = sees_all_data = False


class BatchTest(Correction):
    """The paper's: each step is tested on its own batch, at both its ends. Biased."""

    sees_all_data = False

    def before(
        self, offset: Array, number: Array, energy: Energy, slope: Array
    ) -> tuple[Energy, Array]:
        return self.evaluate(offset, number)

    def after_step(self, error: Array, before: Energy, after: Energy) -> Array:
        return error + self._rise(before, after)

    def judge(self, end: Point, error: Array) -> tuple[Point, Verdict]:
        return end, self._verdict(end, error)

    def cost(self, num_steps: Array) -> Array:
        return 2 * num_steps


class ControlVariate(Correction):
    """Steps see batches, and the test sees all the data.

    Any kick that depends only on the position and an independent batch keeps the test exact. This
    one has far less noise near the centre, whose full gradient a point carries in place of its own.
    """

    @staticmethod
    def _cached(density: Density, region: Region, offset: Array, key: Any) -> Energy:
        terms = density.terms(region.position(offset))
        return Energy(terms, density.energy(region.center).gradient)

    @staticmethod
    def gradient_at(density: Density, region: Region, point: Point) -> Array:
        return density.energy(region.position(point.offset)).gradient

    def first(self) -> tuple[Energy, Array]:
        return self.evaluate(self.start.offset, 0)

    def evaluate(self, offset: Array, number: Any) -> tuple[Energy, Array]:
        rows = self._rows(number)
        terms, gradient = self.density.estimate(self.region.position(offset), rows)
        shift = self.start.gradient - self.density.estimate(self.region.center, rows).gradient
        return self._with_slope(Energy(terms, gradient + shift))

    def judge(self, end: Point, error: Array) -> tuple[Point, Verdict]:
        terms = self.density.terms(self.region.position(end.offset))
        return super().judge(end._replace(terms=terms, gradient=self.start.gradient), error)

    def cost(self, num_steps: Array) -> Array:
        return 2 * (num_steps + 1)


def choose(name: str, *, subsampled: bool) -> type[Correction]:
    full = ControlVariate if subsampled else Correction
    return {"full": full, "batch": BatchTest, "none": NoTest}[name]
