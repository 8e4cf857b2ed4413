"""Halved steps of chains in lockstep, on a funnel whose exact draws are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from pp_bounded._ensemble.lockstep import LOCKSTEP
from pp_bounded._sampler import boundary, harmonic
from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.correction import Correction
from pp_bounded._sampler.integrator import TOLERANCE, Trajectory
from pp_bounded._sampler.region import Region
from pp_bounded._sampler.scale import Scale
from pp_bounded._sampler.transition import Dynamics, Transition

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
UNIT = Scale(np.ones(2))


def estimate(position, _):
    v, x = position[:, :1], position[:, 1:]
    terms = v**2 / 18 + v / 2 + x**2 * np.exp(-v) / 2
    return Energy(terms, np.hstack([v / 9 + 0.5 - x**2 * np.exp(-v) / 2, x * np.exp(-v)]))


def step(position, velocity):
    density = SimpleNamespace(backend=LOCKSTEP, plate=None, estimate=estimate, batch=lambda _: None)
    dynamics = Dynamics(
        boundary.choose(None, isotropic=True, fitted=True), Correction, None, True, True
    )
    region, noise = Region(np.zeros(2), UNIT, np.inf), SimpleNamespace(normal=lambda _: velocity)
    transition = Transition(dynamics, density, region, UNIT, lambda _: True)
    trajectory = Trajectory(0.8, 1, harmonic.fitted(LOCKSTEP.xp, 0.8, 1.0), 1.0)
    path = transition.begin(trajectory, Correction.settle(density, region, position, None), noise)
    return LOCKSTEP.while_loop(transition.running, lambda path: transition.leap(path, noise), path)


@pytest.fixture(scope="module")
def taken():
    v, x, *velocity = np.random.default_rng(0).normal(size=(4, 500))
    return step(np.c_[3 * v, np.exp(1.5 * v) * x], np.transpose(velocity))


def test_a_step_followed_by_its_reverse_returns_to_the_start_with_as_many_parts(taken):
    end = taken.phase.particle
    assert {1, 2, 4, 8, 16} <= set(taken.halving.extra_parts.ravel() + 1)
    assert (end.offset == taken.start.offset).all(axis=1).any()
    back = step(end.offset, -end.velocity)
    np.testing.assert_array_equal(back.halving.extra_parts, taken.halving.extra_parts)
    np.testing.assert_allclose(back.phase.particle.offset, taken.start.offset, atol=1e-8)
    np.testing.assert_allclose(back.phase.particle.velocity, -taken.launch, atol=1e-8)


def test_the_energy_stays_within_the_tolerance_and_the_error_accounts_for_it(taken):
    rise = taken.phase.energy.terms - taken.start.terms
    kinetic = np.sum(taken.phase.particle.velocity**2 - taken.launch**2, axis=1, keepdims=True) / 2
    assert abs(rise + kinetic).max() < TOLERANCE
    np.testing.assert_allclose(taken.phase.error, kinetic, atol=1e-9)
