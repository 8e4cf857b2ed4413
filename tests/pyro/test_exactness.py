"""The Pyro kernel, with torch's own noise, against closed forms and exact draws."""

import dataclasses

import numpy as np
import pytest
from pyro_targets import (
    BoundedMALA,
    dist,
    draws_of,
    normal_mean,
    pyro,
    run,
    standard_normal,
    start,
    statistics,
    torch,
)  # fmt: skip
from targets import INF, PLAIN, assert_mean, assert_normal

from pp_bounded import InexactWarning, to_inference_data
from pp_bounded.pyro import _chain

COVARIANCE = np.array([[1.0, 0.9, 0.1], [0.9, 2.25, -0.3], [0.1, -0.3, 0.49]])
PRECISION = np.linalg.inv(COVARIANCE)
CENTER = np.array([0.4, -0.3, 0.2])
RADIUS = 1.4
COUNT = 600


def distance(x, region):
    form = PRECISION if region == "ellipsoid" else np.eye(3)
    return np.sqrt(np.einsum("ni,ij,nj->n", x - CENTER, form, x - CENTER)) / RADIUS


def exact_draws(region, count, seed):
    x = np.random.default_rng(seed).multivariate_normal(np.zeros(3), COVARIANCE, 6 * count)
    return x[distance(x, region) < 0.999999][:count]


def features(x, region):
    r = distance(x, region)
    return np.c_[x, x**2, x * np.roll(x, 1, axis=1), r, r > 0.97]


def faults(region, **settings):
    """Move exact draws three times, and list what is wrong with the result."""
    before, reference = exact_draws(region, COUNT, 0), exact_draws(region, 100 * COUNT, 1)
    precision = torch.tensor(PRECISION, dtype=torch.float32)
    kernel = BoundedMALA(
        potential_fn=lambda z: 0.5 * z["x"] @ precision @ z["x"], center={"x": CENTER.astype("f4")},
        radius=RADIUS, region=region, adapt_step_size=False, adapt_mass_matrix=False, **settings,
    )  # fmt: skip
    start(kernel)
    one, density, after = kernel._state, kernel._density, []
    for x in torch.tensor(before, dtype=torch.float32):
        point = one.dynamics.correction.settle(density, one.region, one.region.offset(x), None)
        state = dataclasses.replace(one, point=point)
        for _ in range(3):
            state = _chain.step(kernel._sampler, density, state)
        after.append(state.position.numpy())
    after, truth = np.array(after, float), features(reference, region)
    error = truth.std(axis=0) * np.sqrt(1.01 / COUNT)
    checks = {
        "outside": distance(after, region).max() > 1 + 1e-5,
        "law": np.any(np.abs(features(after, region).mean(0) - truth.mean(0)) > 4.5 * error),
        "still": any(np.corrcoef(a, b)[0, 1] > 0.9 for a, b in zip(before.T, after.T, strict=True)),
    }
    return [name for name, failed in checks.items() if failed]


@pytest.mark.parametrize(
    ("boundary", "region", "num_steps", "metric"),
    [
        ("reflect", "ball", 1, np.array([0.5, 1.5, 0.3])),
        ("reflect", "ellipsoid", 2, None),
        ("reject", "ball", 1, 0.8),
    ],
)
def test_exact_draws_keep_their_law_and_move(boundary, region, num_steps, metric):
    step_size = 0.9 if boundary == "reflect" else 0.7
    assert not faults(
        region, boundary=boundary, num_steps=num_steps, step_size=step_size,
        inverse_mass_matrix=metric,
    )  # fmt: skip


def test_projection_fails_the_invariance_test():
    with pytest.warns(InexactWarning, match="biased"):
        assert "law" in faults("ball", boundary="project", step_size=0.7, curvature=1.0)


@pytest.mark.parametrize(("size", "beta", "gap"), [(2, 0.7, 0.36257), (100, 0.5, 0.06473)])
def test_mean_gap_to_the_wall_is_that_of_a_truncated_chi(size, beta, gap):
    kernel = BoundedMALA(potential_fn=standard_normal, center={"x": torch.zeros(size)}, beta=beta)
    mcmc, radius = run(kernel, draws=900), beta * size**0.5
    r = np.linalg.norm(draws_of(mcmc, "x").astype(float), axis=-1)
    assert_mean(radius - r, gap)
    np.testing.assert_allclose(statistics(mcmc)["distance"], r[0] / radius, rtol=1e-5)


def test_unit_normal_in_a_unit_ball_has_variance_0_2911_at_a_large_step():
    kernel = BoundedMALA(
        potential_fn=standard_normal, center={"x": 0}, radius=1, step_size=2.5, num_steps=1, **PLAIN
    )
    assert_mean(draws_of(run(kernel, warmup=0, draws=1500), "x") ** 2, 0.2911)


def test_a_flat_density_fills_the_ball_and_the_step_stays_finite():
    kernel = BoundedMALA(
        potential_fn=lambda z: torch.zeros(()), center={"x": torch.zeros(5)}, radius=2
    )
    mcmc = run(kernel, draws=700)
    assert_mean((draws_of(mcmc, "x") ** 2).sum(-1), 4 * 5 / 7)
    assert statistics(mcmc)["step_size"].max() < 5
    assert not statistics(mcmc)["diverging"].any()


def test_constrained_sites_have_their_laws_even_where_a_bound_is_another_site():
    def model():
        pyro.sample("shares", dist.Dirichlet(torch.tensor([2.0, 3.0, 5.0])))
        top = pyro.sample("top", dist.Gamma(6.0, 2.0))
        pyro.sample("below", dist.Uniform(0.0, top))

    mcmc = run(BoundedMALA(model, radius=INF), draws=700)
    assert_mean(draws_of(mcmc, "shares"), [0.2, 0.3, 0.5])
    assert_normal(draws_of(mcmc, "top"), 3, 1.5**0.5)
    share = draws_of(mcmc, "below") / draws_of(mcmc, "top")
    assert 0 < share.min() < share.max() < 1
    assert_normal(share, 0.5, 12**-0.5)
    free = to_inference_data(mcmc).unconstrained_posterior["below"]
    np.testing.assert_allclose(1 / (1 + np.exp(-free)), share, atol=1e-5)


def test_the_full_correction_is_exact_on_sorted_data_with_a_short_last_chunk():
    y = torch.tensor([0.0] * 25 + [10.0] * 25)
    mcmc = run(BoundedMALA(normal_mean, radius=INF, num_steps=1), y, 20, warmup=50, draws=1000)
    assert_normal(draws_of(mcmc, "mean"), 250 / 50.01, 50.01**-0.5)


def test_float32_stays_exact_when_the_potential_is_too_large_to_subtract():
    # The terms average 50, so the total is 10⁷ and its spacing in float32 is a whole nat.
    y = 10 * torch.randn(200_000)
    kernel = BoundedMALA(
        normal_mean, center={"mean": 0.0}, radius=INF, num_steps=1, step_size=0.3 / len(y) ** 0.5,
        **PLAIN,
    )  # fmt: skip
    assert statistics(run(kernel, y - y.mean(), warmup=0, draws=60))["accept_prob"].mean() > 0.96


@pytest.mark.parametrize(
    ("curvature", "size", "batch_size", "rtol"),
    [
        ("full", 3, 7, 1e-4),
        ("diagonal", 3, None, 1e-4),
        ("fisher", 3, 7, 0.4),
        ("auto", 1100, 10, 0.5),
    ],
)
def test_the_mode_and_scales_are_those_of_a_linear_regression(
    curvature, size, batch_size, rtol, monkeypatch
):
    monkeypatch.setattr("pp_bounded.pyro._derivatives.adam_steps", lambda plate: 100)
    x, y = torch.randn(30, size) / size**0.5, torch.randn(30)

    def model():
        w = pyro.sample("w", dist.Normal(torch.zeros(size), 2.0).to_event(1))
        with pyro.plate("row", 30, subsample_size=batch_size):
            pyro.sample(
                "y",
                dist.Normal(pyro.subsample(x, event_dim=1) @ w, 0.5),
                obs=pyro.subsample(y, event_dim=0),
            )

    kernel = BoundedMALA(model, curvature=curvature, temperature=4.0)
    hessian = (x.T @ x / 0.25 + torch.eye(size) / 4).double()
    mode = torch.linalg.solve(hessian, (x.T @ y / 0.25).double())
    variances = hessian.inverse().diag() if curvature == "full" else 1 / hessian.diag()
    np.testing.assert_allclose(start(kernel)["w"], mode, atol=0.05 if size > 3 else 1e-3)
    np.testing.assert_allclose(kernel._state.fit.sigma, (4 * variances).sqrt(), rtol=rtol)
