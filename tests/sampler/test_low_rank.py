import array_api_compat.numpy as xp
import jax.numpy as jnp
import numpy as np
import pytest
from hosts import draws_of, host_named
from posteriors import normal
from targets import assert_mean, assert_normal, run

from pp_bounded import BoundedMALA
from pp_bounded._sampler import low_rank
from pp_bounded._sampler.low_rank import LowRank, Rows

SIZE = 320


def test_the_map_is_its_matrix():
    rng = np.random.default_rng(0)
    axes, lengths = np.linalg.qr(rng.normal(size=(6, 2)))[0].T, np.array([5, 0.1])
    metric, v = LowRank(rng.uniform(1, 3, 6), axes, lengths), rng.normal(size=6)
    matrix = np.diag(metric.factor) @ (np.eye(6) + axes.T @ np.diag(lengths - 1) @ axes)
    np.testing.assert_allclose(metric.times(v), matrix @ v)
    np.testing.assert_allclose(metric.transpose_times(v), matrix.T @ v)
    np.testing.assert_allclose(metric.solve(v), np.linalg.solve(matrix, v))
    np.testing.assert_allclose(metric.transpose_solve(v), np.linalg.solve(matrix.T, v))
    np.testing.assert_allclose(metric.sd(xp) ** 2, np.diag(matrix @ matrix.T))


def estimated(draws, gradients):
    return low_rank.estimate(xp, np.ones(SIZE), Rows(draws, gradients), len(draws))


def test_a_wide_and_a_narrow_direction_are_found():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    sd, noise = np.r_[30, 1 / 30, np.ones(SIZE - 2)], rng.normal(size=(192, SIZE))
    metric = estimated(noise * sd @ axes.T, noise / sd @ axes.T)
    widths = np.linalg.svd([metric.solve(column) for column in (axes * sd).T], compute_uv=False)
    assert np.sum(metric.lengths != 1) == 2
    assert widths[0] / widths[-1] < 900 / 50


@pytest.mark.parametrize("count", [192, 12])
def test_noise_gives_no_axis(count):
    # Gradients that say nothing of the draws are the worst case for an estimate from few rows.
    draws, gradients = np.random.default_rng(0).normal(size=(2, 192, SIZE))
    metric = low_rank.estimate(xp, np.ones(SIZE), Rows(draws, gradients), count)
    assert np.abs(np.log(metric.lengths)).max() < (1e-9 if count == 192 else 1.2)
    assert np.isfinite(metric.axes).all()


def test_a_chain_at_a_binding_wall_is_exact_under_it():
    wide, radius = np.ones(SIZE) / SIZE**0.5, 19.0

    def potential(x):
        return (jnp.sum(x**2) - (1 - 1 / 100) * (x @ wide) ** 2) / 2

    kernel = BoundedMALA(
        potential_fn=potential, center=np.zeros(SIZE), radius=radius, curvature=1.0
    )
    mcmc = run(kernel, warmup=1000, draws=4000)
    assert mcmc.last_state.metric.lengths.max() > 1.6
    rng = np.random.default_rng(0)
    along, rest = 100 * rng.chisquare(1, 10**6), rng.chisquare(SIZE - 1, 10**6)
    inside, x = along + rest < radius**2, np.asarray(mcmc.get_samples())[None]
    assert inside.mean() < 0.6
    assert_mean((x @ wide) ** 2, along[inside].mean())
    assert_mean(np.sum(x**2, axis=-1), (along + rest)[inside].mean())


def test_a_chain_in_torch_learns_a_narrow_direction():
    h = host_named("pyro")

    def model():
        total = normal(h, "x", 0.0, 1.0, SIZE).sum() / SIZE**0.5
        h.ppl.sample("y", h.dist.Normal(total, 0.05), obs=h.array(1.0))

    mcmc = h.run(h.BoundedMALA(model), warmup=400, draws=800)
    x = draws_of(mcmc)["x"]
    assert_normal(x.sum(axis=-1) / SIZE**0.5, 400 / 401, 401**-0.5)
    assert_normal((x[..., 0] - x[..., 1]) / 2**0.5, 0, 1)
    # Without an axis for the total, a trajectory would need some twenty steps.
    assert mcmc.diagnostics()["sample stats"]["chain 0"]["num_gradients"].mean() < 8
