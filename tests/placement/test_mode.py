"""The centre, the scales and the radius, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from targets import EFFECTS, ERRORS, INF, eight_schools, run

from pp_bounded import BoundedMALA, diagnose
from pp_bounded._placement.faults import Curvature, Search

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 4)
RNG = np.random.default_rng(0)


def regression(x, y):
    w = numpyro.sample("w", dist.Normal(0, 100).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


def posterior(x, y):
    precision = x.T @ x / 0.25 + np.eye(x.shape[1]) / 100**2
    return np.linalg.solve(precision, x.T @ y / 0.25), precision


# An intercept beside a year: the correlation is 0.999996, and the scales span five decades.
X = np.c_[np.ones(60), 2000 + 5 * RNG.normal(size=60), 0.01 * RNG.normal(size=60)]
Y = X @ [1, 0.01, 30] + 0.5 * RNG.normal(size=60)


@pytest.mark.parametrize("curvature", ["auto", "diagonal"])
def test_the_radius_is_beta_times_the_norm_of_the_marginal_or_conditional_scales(curvature):
    mean, precision = posterior(X, Y)
    marginal = np.sqrt(np.diag(np.linalg.inv(precision)))
    sigma = marginal if curvature == "auto" else np.diag(precision) ** -0.5
    state = BoundedMALA(regression, beta=1.5, curvature=curvature).init(KEYS, 0, None, (X, Y))
    np.testing.assert_allclose(state.fit.sigma, [sigma] * 4, rtol=0.01)
    np.testing.assert_allclose(state.region.radius, 1.5 * np.linalg.norm(sigma), rtol=0.01)
    if curvature == "auto":
        assert np.all(np.abs(state.region.center - mean) < 0.1 * marginal)
        assert np.all(state.fit.search == Search.CONVERGED)


def test_the_centre_is_the_mode_of_the_unconstrained_density():
    def model():
        numpyro.sample("x", dist.Gamma(3, 2))

    # The Jacobian moves the mode from (3 − 1) / 2 to 3 / 2, where the curvature is 3.
    state = BoundedMALA(model, beta=2, region="ellipsoid").init(KEY, 0)
    assert np.exp(state.region.center) == pytest.approx(1.5, rel=1e-3)
    assert state.fit.sigma == pytest.approx(3**-0.5, rel=1e-3)
    assert state.region.radius == 2


def test_a_large_model_gets_the_fisher_diagonal_in_linear_memory():
    x = RNG.normal(size=(40, 1200)) * np.geomspace(1e-4, 1, 1200)
    center = {"w": np.zeros(1200)}
    state = BoundedMALA(regression, center=center).init(KEY, 0, None, (x, np.zeros(40)))
    # A mean of 64 squared normals: log σ has a standard error of at most √(2/64) / 2.
    error = np.log(state.fit.sigma * np.diag(posterior(x, np.zeros(40))[1]) ** 0.5)
    assert np.abs(error).max() < 5 * 0.09
    assert np.abs(error[:100]).max() < 0.02
    assert max(leaf.size for leaf in jax.tree.leaves(state)) <= 192 * 1200


def test_a_large_potential_gets_a_probed_diagonal():
    sd = np.geomspace(0.01, 10, 1500)
    kernel = BoundedMALA(potential_fn=lambda x: 0.5 * jnp.sum(((x - 1) / sd) ** 2))
    state = kernel.init(KEY, 0, np.zeros(1500))
    np.testing.assert_allclose(state.fit.sigma, sd, rtol=1e-3)
    assert np.abs((state.region.center - 1) / sd).max() < 0.01


def test_a_relu_net_gets_a_region_although_its_hessian_is_indefinite():
    x = np.random.default_rng(1).normal(size=(100, 5))

    def net():
        first = numpyro.sample("first", dist.Normal().expand([5, 10]))
        second = numpyro.sample("second", dist.Normal().expand([10]))
        numpyro.sample("y", dist.Normal(jax.nn.relu(x @ first) @ second, 0.1), obs=x[:, 1] ** 2)

    state = BoundedMALA(net, beta=2).init(KEYS, 0)
    assert np.any(state.fit.curvature == Curvature.INDEFINITE)
    assert np.all((state.region.radius > 0) & (state.region.radius < 100))


def flat(name):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), ()))


def separable():
    numpyro.sample("fine", dist.Normal(1, 2))
    x = np.array([-2.0, -1, 1, 2])
    numpyro.sample("y", dist.Bernoulli(logits=flat("slope") * x), obs=x > 0)


def no_counts():
    numpyro.sample("fine", dist.Normal())
    numpyro.sample("y", dist.Poisson(jnp.exp(flat("log_rate"))), obs=np.zeros(5))


def unidentified():
    numpyro.sample("fine", dist.Normal())
    numpyro.sample("y", dist.Normal(flat("a") + flat("b"), 1), obs=EFFECTS)


def shrinking():
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.sample("theta", dist.Normal(0, tau).expand([8]))
    numpyro.sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: eight_schools(centred=True), "no finite mode.*'theta'"),
        (separable, "no finite mode.*'slope'"),
        (no_counts, "no finite mode.*'log_rate'"),
        (unidentified, "along 'a', 'b'[,.]"),
    ],
)
def test_without_a_mode_or_a_size_a_fixed_wall_is_refused_and_the_default_has_none(model, message):
    with pytest.raises(ValueError, match=message + ".*[Ll]eave out beta and radius"):
        BoundedMALA(model, beta=2).init(KEY, 0)
    assert BoundedMALA(model).init(KEY, 1000).radius == INF


def test_a_mode_with_a_cliff_on_one_side_is_a_mode():
    def model():
        numpyro.sample("precision", dist.Gamma(1e-3, 1e-3))

    state = BoundedMALA(model, beta=1).init(KEY, 0)
    assert state.fit.search == Search.CONVERGED
    assert abs(state.region.center) < 0.1 * 1e-3**-0.5


def test_a_mode_without_curvature_is_sampled():
    mcmc = run(BoundedMALA(lambda: numpyro.factor("density", -(flat("x") ** 4))), draws=4000)
    # The variance is Γ(3/4) / Γ(1/4), and x² has an sd of 0.37.
    assert np.mean(mcmc.get_samples()["x"] ** 2) == pytest.approx(0.338, abs=4 * 0.37 / 1000**0.5)


def test_the_search_leaves_a_start_whose_gradient_is_too_large_to_square():
    kernel = BoundedMALA(potential_fn=lambda x: jnp.sum(jnp.exp(x) - x))
    state = kernel.init(KEY, 0, np.array([60.0, 50, -3]))
    np.testing.assert_allclose(state.region.center, 0, atol=0.01)


def funnel():
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)).expand([9]))


@pytest.mark.parametrize(("model", "log_scale"), [(shrinking, "tau"), (funnel, "v")])
def test_an_unbounded_chain_never_starts_at_the_bottom_of_a_funnel(model, log_scale, float64):
    state = BoundedMALA(model, radius=INF).init(jax.random.split(KEY, 10), 0)
    assert np.all(state.fit.search == Search.NO_MODE)
    # Either prior has under 1e-4 of its mass below this.
    assert state.z[log_scale].min() > -12


def test_singular_curvature_is_no_error_when_centre_and_radius_are_given():
    center = {"a": 4.0, "b": 4.0, "fine": 0.0}
    state = BoundedMALA(unidentified, center=center, radius=1e4).init(KEY, 0)
    np.testing.assert_allclose(state.metric.factor, np.eye(3), atol=1e-5)


def test_a_search_that_found_no_mode_is_reported():
    diagnosis = diagnose(run(BoundedMALA(eight_schools), True, warmup=20, draws=20))
    assert diagnosis.mode_converged is False
    assert "no finite mode" in str(diagnosis)
