"""The sampler's settings and their checks, for every back end."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pp_bounded._arguments import one_of, positive, whole


class _Unset(float):
    """A default that can be told from the same number given by the user."""


DEFAULT_BETA: float = _Unset(2.0)

REGIONS = ("ball", "ellipsoid")
BOUNDARIES = ("reflect", "reject", "project")
CURVATURES = ("auto", "full", "fisher", "diagonal")
CORRECTIONS = ("auto", "full", "batch", "none")


class InexactWarning(UserWarning):
    """The chosen settings do not leave the restricted posterior invariant."""


@dataclass(frozen=True, eq=False)
class Options:
    """The arguments of ``BoundedMALA``, checked as far as they can be without the model."""

    beta: float = DEFAULT_BETA
    radius: float | None = None
    region: str = "ball"
    curvature: Any = "auto"
    boundary: str = "reflect"
    num_steps: int | str = "auto"
    correction: str = "auto"
    temperature: float = 1.0
    step_size: float | None = None
    adapt_step_size: bool | None = None
    inverse_mass_matrix: Any = None
    adapt_mass_matrix: bool | None = None
    dense_mass: bool | Sequence[Sequence[str]] | None = None
    target_accept_prob: float | None = None

    def __post_init__(self) -> None:
        one_of("region", self.region, REGIONS)
        one_of("boundary", self.boundary, BOUNDARIES)
        one_of("correction", self.correction, CORRECTIONS)
        if isinstance(self.curvature, str) or self.curvature is None:
            one_of("curvature (unless it gives the scales)", self.curvature, CURVATURES)
        if not (isinstance(self.num_steps, str) and self.num_steps == "auto"):
            self._set("num_steps", whole('num_steps (unless it is "auto")', self.num_steps))
        self._check_numbers()
        self._check_adaptation()
        self._warn()

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(self) -> None:
        no_wall = 'For no wall, pass radius=float("inf").'
        if not isinstance(self.beta, _Unset):
            self._set("beta", positive("beta", self.beta, no_wall))
        if self.radius is not None:
            self._set("radius", positive("radius", self.radius, no_wall, infinite=True))
        self._set("temperature", positive("temperature", self.temperature, "1 is the posterior."))
        if self.step_size is not None:
            remedy = "Leave it out to have it chosen."
            self._set("step_size", positive("step_size", self.step_size, remedy))
        if self.target_accept_prob is not None:
            remedy = "It is a probability, such as 0.8."
            target = positive("target_accept_prob", self.target_accept_prob, remedy)
            if target >= 1:
                raise ValueError(f"target_accept_prob must be below 1, not {target}. {remedy}")
            self._set("target_accept_prob", target)

    def _check_adaptation(self) -> None:
        for name in ("adapt_step_size", "adapt_mass_matrix"):
            if not isinstance(getattr(self, name), bool | np.bool_ | None):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.dense_mass, bool | np.bool_ | list | tuple | None):
            raise TypeError(
                "dense_mass must be True, False or a list of tuples of site names, "
                f"not {self.dense_mass!r}."
            )
        if self.approximate and (self.adapt_step_size or self.step_size is None):
            raise ValueError(
                f"With correction={self.correction!r} acceptance says nothing about the error, so "
                "the step cannot be adapted. Give a step_size and leave adapt_step_size out, or "
                'use correction="full".'
            )
        if self.target_accept_prob is not None and not self.adapts_step:
            raise ValueError(
                "target_accept_prob has no effect, because the step size is not adapted. Drop it."
            )

    def _warn(self) -> None:
        if self.radius is not None and not isinstance(self.beta, _Unset):
            warnings.warn("beta has no effect, because radius is given.", stacklevel=5)
        if self.boundary == "project":
            warnings.warn(
                'boundary="project" is biased: it piles draws up on the wall. "reflect" is exact.',
                InexactWarning,
                stacklevel=5,
            )
        if self.approximate:
            warnings.warn(
                f"correction={self.correction!r} is biased: mini-batch noise and the step size "
                'widen the draws, and the acceptance rate does not show it. "full" is exact.',
                InexactWarning,
                stacklevel=5,
            )

    @property
    def bounded(self) -> bool:
        return self.radius != math.inf

    @property
    def ellipsoid(self) -> bool:
        return self.bounded and self.region == "ellipsoid"

    @property
    def default_wall(self) -> bool:
        """Whether there is a wall that the user did not ask for."""
        return self.radius is None and isinstance(self.beta, _Unset)

    @property
    def region_needs_curvature(self) -> bool:
        return self.radius is None or self.ellipsoid

    @property
    def approximate(self) -> bool:
        """Whether the Metropolis test sees less than all the data."""
        return self.correction in ("batch", "none")

    @property
    def exact(self) -> bool:
        return not self.approximate and not (self.bounded and self.boundary == "project")

    @property
    def adapts_step(self) -> bool:
        return not self.approximate if self.adapt_step_size is None else bool(self.adapt_step_size)

    @property
    def adapts_metric(self) -> bool:
        """By default not under a fixed step that no test guards: the metric sets its meaning."""
        if self.adapt_mass_matrix is None:
            return not self.approximate
        return bool(self.adapt_mass_matrix)

    @property
    def fixed_steps(self) -> int | None:
        """The number of steps per test, or None if warm-up chooses it."""
        if isinstance(self.num_steps, int):
            return self.num_steps
        # A wall that does not reflect stops long trajectories, and "batch" tests single steps.
        blocked = self.bounded and self.boundary != "reflect"
        return 1 if blocked or self.correction == "batch" else None

    @property
    def target_acceptance(self) -> float:
        if self.target_accept_prob is not None:
            return self.target_accept_prob
        # 0.574 is MALA's optimum in high dimensions (Roberts and Rosenthal, 1998).
        return {1: 0.574, None: 0.85}.get(self.fixed_steps, 0.75)

    def describe(self) -> Mapping[str, str | float | int]:
        """The settings in types that netCDF can store."""
        wall = {"beta": float(self.beta)} if self.radius is None else {"radius": self.radius}
        return {
            "sampler": "BoundedMALA",
            **wall,
            "default_wall": int(self.default_wall),
            "region": "ellipsoid" if self.ellipsoid else "ball",
            "curvature": self.curvature if isinstance(self.curvature, str) else "given",
            "boundary": self.boundary,
            "num_steps": self.num_steps,
            "correction": "full" if self.correction == "auto" else self.correction,
            "temperature": self.temperature,
            "adapt_step_size": int(self.adapts_step),
            "adapt_mass_matrix": int(self.adapts_metric),
            "exact": int(self.exact),
        }
