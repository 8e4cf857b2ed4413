"""The steps that ``num_steps="auto"`` takes, which are exact for a Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy import stats
from scipy.linalg import expm
from targets import INF, assert_mean, assert_normal, run, standard_normal

from pp_bounded import BoundedMALA
from pp_bounded._jax.derivatives import NUMPY
from pp_bounded._sampler import harmonic
from pp_bounded._sampler.flight import Particle
from pp_bounded._sampler.region import Region
from pp_bounded._sampler.scale import Scale


def test_a_gaussian_of_any_width_and_place_takes_about_one_gradient_a_transition():
    kernel = BoundedMALA(
        potential_fn=lambda x: standard_normal((x - 5) / 0.1), center=np.zeros(500), radius=INF,
        curvature=1.0, adapt_mass_matrix=False,
    )  # fmt: skip
    mcmc = run(kernel, warmup=400, init_params=np.full(500, 5.0))
    fields, x = mcmc.get_extra_fields(), mcmc.get_samples(True)
    assert mcmc.last_state.adapt_state.spring.frequency == pytest.approx(10, rel=1e-3)
    assert fields["accept_prob"].min() > 0.99
    repeats = mcmc.last_state.adapt_state.repeats
    assert repeats <= 4
    assert fields["num_gradients"].mean() < 1.3 * repeats
    assert_normal(x[..., :20], 5, 0.1, min_ess=400)


def test_at_a_binding_wall_a_gaussian_is_always_accepted_and_the_gap_mixes():
    size, radius = 1000, 0.5 * 1000**0.5
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=np.zeros(size), beta=0.5, curvature=1.0
    )
    mcmc = run(kernel, warmup=400, draws=3000)
    fields = mcmc.get_extra_fields()
    assert fields["accept_prob"].mean() > 0.99
    repeats = mcmc.last_state.adapt_state.repeats
    assert fields["num_gradients"].mean() < 3 * repeats < fields["num_reflections"].mean()
    x = np.asarray(mcmc.get_samples(True), float)
    gap = radius - np.linalg.norm(x, axis=-1)
    # Under a mirror, the energy of the motion along the radius would outlast each trajectory.
    assert effective_sample_size(gap) > 0.7 * gap.size
    r = np.linspace(radius - 1, radius, 10**5)
    weights = np.exp(stats.chi(size).logpdf(r) - stats.chi(size).logpdf(radius))
    assert_mean(gap, np.average(radius - r, weights=weights))
    assert_mean(x[..., :20], 0, min_ess=1000)


def test_a_wall_off_the_mode_gets_its_own_spring_and_keeps_long_exact_steps():
    size, radius, shift = 100, 5.0, 8.0
    mean = shift * np.eye(size)[0]
    kernel = BoundedMALA(
        potential_fn=lambda x: standard_normal(x - mean), center=np.zeros(size), radius=radius,
        curvature=1.0, adapt_mass_matrix=False,
    )  # fmt: skip
    mcmc = run(kernel, warmup=500, draws=3000)
    x = np.asarray(mcmc.get_samples(True), float)
    first = np.linspace(-radius, radius, 10**4)
    weights = stats.norm(shift).pdf(first) * stats.chi2(size - 1).cdf(radius**2 - first**2)
    exact = np.average(first, weights=weights)
    assert_mean(x[..., 0], exact, min_ess=500)
    assert_mean(x[..., 0] ** 2, np.average(first**2, weights=weights), min_ess=500)
    # The force along the normal x is (x − mean)·x, and the first spring's is x·x.
    share = mcmc.last_state.adapt_state.wall.share
    assert share == pytest.approx(1 - shift * exact / radius**2, abs=0.1)
    repeats = mcmc.last_state.adapt_state.repeats
    assert mcmc.get_extra_fields()["num_gradients"].mean() / repeats < 3


@pytest.mark.parametrize("at_wall", [0, 0.3, 1, 1.2, 50])
def test_away_from_the_wall_any_swing_between_its_pushes_is_the_straight_flight(at_wall):
    step = harmonic.fitted(np, np.float64(1.2), np.float64(1.3), np.float64(at_wall))
    push = np.array([[1, 0], [step.undo, 1]])
    swing = expm(step.time * np.array([[0, 1], [-(step.frequency**2), 0]]))
    np.testing.assert_allclose(push @ swing @ push, [[1, np.sin(1.56) / 1.3], [0, 1]], atol=1e-9)
    if at_wall < 50:
        assert step.undo == pytest.approx(step.kick * 1.3**2 * at_wall, abs=1e-8)


class _Noise:
    def at_wall(self, contact):
        return (0.37 * (contact + 1)) % 1


@pytest.mark.parametrize(("seed", "at_wall"), list(enumerate([1, 1, 0.3, 0])))
def test_a_swing_follows_the_springs_motion_in_small_steps(seed, at_wall):
    rng = np.random.default_rng(seed)
    factor = np.eye(3) + 0.3 * rng.normal(size=(3, 3))
    metric, widths = Scale(factor, np.linalg.inv(factor)), np.array([0.5, 1, 2])
    region = Region(np.zeros(3), Scale(widths), np.float64(0.6))
    offset, velocity = rng.uniform(-0.3, 0.3, 3), 2 * rng.normal(size=3)
    step = harmonic.fitted(np, np.float64(1.2), np.float64(1.3), np.float64(at_wall))
    start = Particle(offset, velocity, 0.36 - offset @ offset, np.float64(0))
    end, work = harmonic.fly(NUMPY, region, metric, start, step, _Noise())

    to_offset, undo = factor / widths[:, None], step.undo
    y = np.linalg.solve(to_offset, offset)
    v, contacts, heat, dt = velocity + undo * y, 0, 0.0, step.time / 20_000
    for _ in range(20_000):
        v = v - dt * step.frequency**2 * y
        y = y + dt * v
        normal = to_offset.T @ to_offset @ y
        if y @ normal > 0.36 and v @ normal > 0:
            normal /= np.linalg.norm(normal)
            speed = np.sqrt(-2 * np.log(_Noise().at_wall(contacts)))
            heat += (speed**2 - (v @ normal) ** 2) / 2
            v, contacts = v - (v @ normal + speed) * normal, contacts + 1
    v = v + undo * y
    assert end.contacts == contacts > 0
    np.testing.assert_allclose(np.r_[end.offset, end.velocity], np.r_[to_offset @ y, v], atol=0.01)
    assert end.slack == pytest.approx(0.36 - end.offset @ end.offset)
    assert work == pytest.approx((v @ v - velocity @ velocity) / 2 - heat, abs=0.02)


def test_a_small_model_starts_as_it_would_in_one_compiled_program():
    def potential(x):
        return standard_normal((x - 1) * jnp.arange(1, 4)) + jnp.sum(x) ** 4

    kernel, key = BoundedMALA(potential_fn=potential, beta=1), jax.random.key(0)
    on_host = kernel.init(key, 100, np.zeros(3))
    compiled = jax.jit(lambda key: kernel.init(key, 100, np.zeros(3)))(key)
    assert jax.tree.map(jax.typeof, on_host) == jax.tree.map(jax.typeof, compiled)
    for state in (on_host, compiled):
        assert np.abs(jax.grad(potential)(state.z)).max() < 1e-2
        covariance = np.linalg.inv(jax.hessian(potential)(state.z))
        assert state.region.radius == pytest.approx(np.trace(covariance) ** 0.5, rel=1e-3)
