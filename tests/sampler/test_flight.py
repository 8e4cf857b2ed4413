import array_api_compat.numpy as xp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pp_bounded._sampler import flight
from pp_bounded._sampler.flight import Particle
from pp_bounded._sampler.scale import Scale

ONE = Scale(np.float64(1.0))
RADIUS = np.float64(1.5)


def particle(x, v, radius=RADIUS):
    x, v = np.asarray(x, float), np.asarray(v, float)
    return Particle(x, v, np.asarray(radius**2 - x @ x), np.asarray(0.0))


def closed_form(start, time):
    return flight.fly_in_ball(xp, start, np.float64(time), RADIUS)


def by_bounces(start, time, shape=ONE, metric=ONE):
    leg = flight.first_leg(xp, start, np.float64(time), RADIUS, shape, metric)
    while leg.leaves:
        leg = flight.bounce(xp, leg, shape, metric)
    return flight.land(leg)


def textbook(x, v, time):
    """Bounce by bounce with np.roots, sharing nothing with the code under test."""
    count = 0
    while (hit := np.roots([v @ v, 2 * x @ v, x @ x - RADIUS**2]).real.max()) < time:
        x, time, count = x + hit * v, time - hit, count + 1
        v = v - 2 * (v @ x) / (x @ x) * x
    return x + time * v, v, count


@st.composite
def flights(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    size = draw(st.sampled_from([1, 2, 3, 10, 200]))
    x = rng.normal(size=size)
    x *= RADIUS * draw(st.sampled_from([0, 1e-9, 0.3, 0.9, 0.9999])) / np.linalg.norm(x)
    v = rng.normal(size=size)
    if draw(st.booleans()) and x.any():
        v = x / np.linalg.norm(x) * draw(st.sampled_from([-2, 1]))
    return particle(x, v), draw(st.floats(0.001, 10)) * 1.0123, rng


def random_scale(rng, size, dense):
    if not dense:
        return Scale(np.exp(rng.normal(size=size) / 2))
    factor = np.eye(size) + rng.normal(size=(size, size)) / (4 * size**0.5)
    return Scale(factor, np.linalg.inv(factor))


@given(flights())
def test_closed_form_and_loop_equal_the_textbook_flight(flight):
    start, time, _ = flight
    x, v, count = textbook(start.offset, start.velocity, time)
    for end in (closed_form(start, time), by_bounces(start, time)):
        np.testing.assert_allclose(end.offset, x, atol=1e-7)
        np.testing.assert_allclose(end.velocity, v, atol=1e-7)
        assert end.contacts == count


def assert_billiard(fly, start, time, tolerance):
    end = fly(start, time)
    assert np.linalg.norm(end.offset) <= RADIUS * (1 + 1e-12)
    assert end.slack == pytest.approx(RADIUS**2 - end.offset @ end.offset, abs=1e-10)
    assert np.linalg.norm(end.velocity) == pytest.approx(np.linalg.norm(start.velocity), rel=1e-10)
    back = fly(end._replace(velocity=-end.velocity), time)
    np.testing.assert_allclose(back.offset, start.offset, atol=tolerance)
    np.testing.assert_allclose(-back.velocity, start.velocity, atol=tolerance)


@given(flights())
def test_flight_stays_inside_keeps_speed_and_reverses(flight):
    assert_billiard(closed_form, *flight[:2], 1e-8)


@given(flights(), st.booleans(), st.booleans())
def test_flight_under_a_metric_stays_inside_keeps_speed_and_reverses(flight, oval, dense):
    start, time, rng = flight
    scales = [random_scale(rng, start.offset.size, kind) for kind in (oval, dense)]
    assert_billiard(lambda p, t: by_bounces(p, t, *scales), start, time / 5, 1e-6)


@pytest.mark.parametrize(
    "fly", [closed_form, lambda p, t: by_bounces(p, t, ONE, Scale(np.r_[2, 0.5]))]
)
def test_flight_keeps_volume(fly):
    def flow(point):
        end = fly(particle(point[:2], point[2:]), 4.0)
        assert end.contacts >= 2
        return np.r_[end.offset, end.velocity]

    point = np.array([0.3, -0.8, 1.1, 0.9])
    jacobian = [(flow(point + h) - flow(point - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    assert abs(np.linalg.det(jacobian)) == pytest.approx(1, abs=1e-6)


def test_a_particle_that_slides_along_the_wall_follows_an_arc():
    end = closed_form(particle([RADIUS, 0], [0, 2]), 1.0)
    angle = 2 / RADIUS
    np.testing.assert_allclose(end.offset, RADIUS * np.r_[np.cos(angle), np.sin(angle)], atol=1e-9)


def test_a_particle_at_rest_stays():
    np.testing.assert_array_equal(closed_form(particle([1, 0], [0, 0]), 3.0).offset, [1, 0])


@pytest.mark.filterwarnings("error")
def test_without_a_wall_the_flight_is_straight():
    start = particle([1, 2], [3, -1], np.inf)
    end = flight.fly_in_ball(xp, start, np.float64(2), np.float64(np.inf))
    np.testing.assert_array_equal(end.offset, [7, 0])
    assert end.contacts == 0


def test_float32_flight_at_ten_million_dimensions_stays_inside_keeps_speed_and_reverses():
    size, rng = 10**7, np.random.default_rng(0)
    radius = np.float32(0.5 * size**0.5)
    # As a draw lies: R/d from the wall, which is below float32's resolution of ‖x‖.
    slack = 2 * float(radius) ** 2 / size
    x, v = rng.standard_normal((2, size), np.float32)

    def norm(array):
        return np.linalg.norm(np.asarray(array, float))

    x *= np.float32((float(radius) ** 2 - slack) ** 0.5 / norm(x))
    fly = jax.jit(lambda p: flight.fly_in_ball(jnp, p, jnp.float32(0.01), radius))
    end = fly(Particle(x, v, jnp.float32(slack), jnp.float32(0)))
    assert end.offset.dtype == np.float32
    assert end.contacts >= 10
    assert 0 <= end.slack < 100 * slack
    assert norm(end.offset) == pytest.approx(radius, rel=1e-6)
    assert norm(end.velocity) == pytest.approx(norm(v), rel=1e-6)
    assert norm(end.offset - x) == pytest.approx(0.01 * norm(v), rel=1e-3)

    back = fly(end._replace(velocity=-end.velocity, contacts=0 * end.contacts))
    assert back.contacts == end.contacts
    assert back.slack == pytest.approx(slack, rel=0.05)
    assert norm(back.offset - x) < 1e-6 * radius
    assert norm(back.velocity + v) < 1e-4 * norm(v)


def test_rounding_does_not_move_the_wall_over_many_float32_flights():
    def advance(state, key):
        state = state._replace(velocity=jax.random.normal(key, (100,)))
        state = flight.fly_in_ball(jnp, state, jnp.float32(0.3), jnp.float32(1))
        return state, jnp.sum(state.offset**2) + state.slack

    start = Particle(jnp.zeros(100), jnp.zeros(100), jnp.float32(1), jnp.float32(0))
    _, walls = jax.lax.scan(advance, start, jax.random.split(jax.random.key(0), 50_000))
    assert np.abs(walls - 1).max() < 3e-6
