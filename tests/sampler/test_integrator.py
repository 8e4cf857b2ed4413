"""Halved steps, in NumPy, on a funnel whose exact draws are known."""

import numpy as np
import pytest

from pp_bounded._jax.eager import NUMPY
from pp_bounded._sampler import harmonic
from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.energy import kick, work
from pp_bounded._sampler.flight import Particle
from pp_bounded._sampler.integrator import TOLERANCE, Phase, Trajectory, halving

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
XP, TIME = NUMPY.xp, np.float64(0.8)
TRAJECTORY = Trajectory(TIME, 1, harmonic.fitted(XP, TIME, 1.0, 1.0), 1.0)


def phase(position, velocity, error=0.0):
    v, x = position
    terms = np.array([v**2 / 18 + v / 2 + x**2 * np.exp(-v) / 2])
    slope = np.array([v / 9 + 0.5 - x**2 * np.exp(-v) / 2, x * np.exp(-v)])
    return Phase(Particle(position, velocity, 0.0, 0.0), Energy(terms, slope), slope, error)


def leap(at, step):
    velocity = kick(at.particle.velocity, at.slope, step.kick)
    end = phase(at.particle.offset + step.flight * velocity, velocity)
    added = work(XP, velocity, at.slope, step.kick) - work(XP, velocity, end.slope, -step.kick)
    return phase(end.particle.offset, kick(velocity, end.slope, step.kick), at.error + added)


def energy(at):
    return at.energy.terms[0] + at.particle.velocity @ at.particle.velocity / 2


@pytest.fixture(scope="module")
def steps():
    v, x, *velocity = np.random.default_rng(0).normal(size=(4, 500))
    starts = map(phase, np.c_[3 * v, np.exp(1.5 * v) * x], np.transpose(velocity))
    return [(start, halving(NUMPY, leap, TRAJECTORY, start)) for start in starts]


def test_a_step_followed_by_its_reverse_returns_to_the_start_with_as_many_parts(steps):
    assert {1, 2, 4, 8, 16} <= {int(taken.parts) for _, taken in steps}
    assert any((taken.end.particle.offset == start.particle.offset).all() for start, taken in steps)
    for start, taken in steps:
        back = halving(NUMPY, leap, TRAJECTORY, taken.end.reversed())
        assert back.parts == taken.parts
        np.testing.assert_allclose(back.end.reversed().particle[:2], start.particle[:2], atol=1e-8)


def test_the_energy_stays_within_the_tolerance_and_the_error_accounts_for_it(steps):
    for start, (end, _, _) in steps:
        change = energy(end) - energy(start)
        assert abs(change) < TOLERANCE
        assert end.error + (end.energy.terms - start.energy.terms)[0] == pytest.approx(
            change, abs=1e-9
        )
