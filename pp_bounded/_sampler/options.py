"""The sampler's settings and their checks, for every back end."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pp_bounded._arguments import flag, one_of, positive, whole

ADAPTIVE = "adaptive"
"""The wall of ``beta="auto"``, which never cuts the posterior."""

PAPER_BETA = 2.0

REGIONS = ("ball", "ellipsoid")
BOUNDARIES = ("reflect", "reject", "project")
CURVATURES = ("auto", "full", "fisher", "diagonal")
CORRECTIONS = ("auto", "full", "batch", "none")


class InexactWarning(UserWarning):
    """The chosen settings do not leave the restricted posterior invariant."""


@dataclass(frozen=True, eq=False)
class Options:
    """The arguments of ``BoundedMALA``, checked as far as they can be without the model.

    A ``beta`` of None stands for a fixed wall whose radius each placement brings with it.
    """

    beta: Any = "auto"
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

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(self) -> None:
        no_wall = 'For no wall, pass radius=float("inf").'
        if self.beta is not None and not self._default_beta:
            remedy = 'Leave it at "auto" for the full posterior.'
            self._set("beta", positive("beta", self.beta, remedy))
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
            if getattr(self, name) is not None:
                flag(name, getattr(self, name))
        if not isinstance(self.dense_mass, bool | np.bool_ | list | tuple | None):
            raise TypeError(
                "dense_mass must be True, False or a list of tuples of site names, "
                f"not {self.dense_mass!r}."
            )
        if self.approximate and self.adapt_step_size:
            raise self._no_step()
        if self.target_accept_prob is not None and not self.adapts_step:
            raise ValueError(
                "target_accept_prob has no effect, because the step size is not adapted. Drop it."
            )

    def _no_step(self) -> ValueError:
        return ValueError(
            f"With correction={self.correction!r} acceptance says nothing about the error, so "
            "the step cannot be adapted. Give a step_size and leave adapt_step_size out, or "
            'use correction="full".'
        )

    def for_kernel(self) -> "Options":
        """These options, if they need nothing from a placement, after any warnings about them."""
        if self.beta is None:
            raise TypeError('beta must be one number or "auto", not None.')
        if self.approximate and self.step_size is None:
            raise self._no_step()
        self.warn(stacklevel=4)
        return self

    def warn(self, stacklevel: int) -> None:
        """Of settings that are biased or have no effect."""
        warn = partial(warnings.warn, stacklevel=stacklevel)
        if self.radius is not None and not self._default_beta and self.beta is not None:
            warn("beta has no effect, because radius is given.")
        if self.boundary != "reflect" and not self.bounded:
            warn(f"boundary={self.boundary!r} has no effect without a number for beta or radius.")
        elif self.boundary == "project":
            warn(
                'boundary="project" is biased: it piles draws up on the wall. "reflect" is exact.',
                InexactWarning,
            )
        if self.approximate:
            warn(
                f"correction={self.correction!r} is biased: mini-batch noise and the step size "
                'widen the draws, and the acceptance rate does not show it. "full" is exact.',
                InexactWarning,
            )

    @property
    def _default_beta(self) -> bool:
        return isinstance(self.beta, str) and self.beta == "auto"

    @property
    def wall(self) -> str | None:
        """The boundary of a fixed wall, or ``ADAPTIVE``, or None without a wall."""
        if self.radius is None and self._default_beta:
            return ADAPTIVE
        return None if self.radius == math.inf else self.boundary

    @property
    def bounded(self) -> bool:
        """Whether there is a wall that may cut the posterior."""
        return self.wall not in (None, ADAPTIVE)

    @property
    def ellipsoid(self) -> bool:
        return self.wall is not None and self.region == "ellipsoid"

    @property
    def region_needs_curvature(self) -> bool:
        return self.bounded and (self.radius is None or self.ellipsoid)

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

    def describe(self) -> dict[str, str | float | int]:
        """The settings in types that netCDF can store."""
        wall = {"beta": self.beta} if self.radius is None else {"radius": self.radius}
        return {
            "sampler": "BoundedMALA",
            **{name: value for name, value in wall.items() if value is not None},
            "default_wall": int(self.wall == ADAPTIVE),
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
