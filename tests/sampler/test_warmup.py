import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import INF, assert_normal, run, standard_normal

from pp_bounded import BoundedMALA
from pp_bounded._sampler.adaptation import MAX_STEPS_PER_DRAW

SD = np.array([0.01, 1, 30, 2])
CORRELATION = np.eye(4)
CORRELATION[1, 2] = CORRELATION[2, 1] = 0.99
COVARIANCE = CORRELATION * SD * SD[:, None]
CENTER = {"a": 0.0, "b": np.zeros(2), "c": 0.0}


def potential(z):
    x = jnp.hstack([z["a"], z["b"], z["c"]]) / SD
    return 0.5 * x @ np.linalg.inv(CORRELATION) @ x


def kernel(**settings):
    return BoundedMALA(potential_fn=potential, center=CENTER, radius=INF, **settings)


def covariance(metric):
    factor = np.asarray(metric.factor, float)
    return factor @ factor.T if metric.dense else np.diag(factor**2 * np.ones(4))


@pytest.mark.parametrize("dense_mass", [True, [("b",)]])
def test_warmup_learns_a_dense_metric_from_the_identity(dense_mass):
    settings = {"dense_mass": dense_mass, "target_accept_prob": 0.9, "num_steps": 2}
    mcmc = run(kernel(curvature=1.0, **settings), warmup=600, draws=3000)
    learnt = covariance(mcmc.last_state.metric) / SD / SD[:, None]
    np.testing.assert_allclose(learnt, CORRELATION, atol=0.1)
    assert dense_mass is True or np.abs(learnt[0, 1:]).max() < 1e-4
    assert mcmc.get_extra_fields()["accept_prob"].mean() == pytest.approx(0.9, abs=0.05)
    assert_normal(mcmc.get_samples(True)["b"], 0, SD[1:3], min_ess=300)


def test_trajectories_lengthen_to_cross_what_a_diagonal_metric_leaves():
    mcmc = run(kernel(curvature=1.0, dense_mass=False), warmup=600, chains=8)
    assert not mcmc.last_state.metric.dense
    # The long axis is √199 times the short one.
    steps = mcmc.get_extra_fields(True)["num_gradients"].mean(axis=1)
    assert 8 < steps.min() <= steps.max() < 1.25 * MAX_STEPS_PER_DRAW
    assert_normal(mcmc.get_samples(True)["b"], 0, SD[1:3], min_ess=2000)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, COVARIANCE),
        ({"dense_mass": False}, np.diag(SD**2)),
        ({"curvature": {"a": 1, "b": [2, 3], "c": 4}}, np.diag([1, 4, 9, 16])),
        ({"curvature": 1.0, "inverse_mass_matrix": COVARIANCE}, COVARIANCE),
        (
            {"curvature": 1.0, "inverse_mass_matrix": {("c", "a"): np.array([[4, 1], [1, 2]])}},
            [[2, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 4]],
        ),
    ],
)
def test_the_first_metric_is_the_given_one_or_the_curvatures(settings, expected):
    metric = kernel(**settings).init(jax.random.key(0), 0).metric
    np.testing.assert_allclose(covariance(metric), expected, rtol=1e-3, atol=1e-5)


def test_warmup_leaves_the_region_and_fixed_settings_alone():
    fixed = BoundedMALA(
        potential_fn=potential, center=CENTER, beta=1, curvature=SD, step_size=0.05,
        adapt_step_size=False, adapt_mass_matrix=False,
    )  # fmt: skip
    first, last = fixed.init(jax.random.key(0), 300), run(fixed).last_state
    jax.tree.map(
        np.testing.assert_array_equal, (first.region, first.metric), (last.region, last.metric)
    )
    assert last.step_size == np.float32(0.05)


def test_trajectories_do_not_lengthen_with_the_dimension():
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=np.zeros(2000), radius=INF, curvature=1.0
    )
    state = run(kernel, warmup=500, draws=1, chains=4).last_state
    # Successive draws are uncorrelated at about 2; the next such length is beyond 5.
    assert 1.2 < state.adapt_state.duration.min() <= state.adapt_state.duration.max() < 3.2
