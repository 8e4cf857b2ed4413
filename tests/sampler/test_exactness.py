"""The kernel against closed forms and against exact draws from the restricted posterior."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from scipy import stats
from targets import INF, PLAIN, assert_mean, run, standard_error, standard_normal

from pp_bounded import BoundedMALA, InexactWarning
from pp_bounded._jax.noise import Noise

COVARIANCE = np.array([[1.0, 0.9, 0.1], [0.9, 2.25, -0.3], [0.1, -0.3, 0.49]])
PRECISION = np.linalg.inv(COVARIANCE)
CENTER = np.array([0.4, -0.3, 0.2])
RADIUS = 1.4
COUNT = 20_000


def gaussian(x):
    return 0.5 * x @ PRECISION @ x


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
    """Move exact draws eight times, and list what is wrong with the result."""
    before, reference = exact_draws(region, COUNT, 0), exact_draws(region, 10 * COUNT, 1)
    kernel = BoundedMALA(
        potential_fn=gaussian, center=CENTER, radius=RADIUS, region=region,
        adapt_mass_matrix=False, **{"adapt_step_size": False} | settings,
    )  # fmt: skip
    one = kernel.init(jax.random.key(0), 0, CENTER)

    @jax.jit
    @jax.vmap
    def move(key, x):
        offset = one.region.offset(x)
        state = one._replace(rng_key=key).chain
        point = state.point._replace(offset=offset, slack=RADIUS**2 - offset @ offset)
        state = kernel.refresh(one.of(dataclasses.replace(state, point=point)), (), {})
        return jax.lax.fori_loop(0, 8, lambda _, s: kernel.sample(s), state).z

    after = np.asarray(move(jax.random.split(jax.random.key(1), COUNT), before), float)
    truth = features(reference, region)
    error = truth.std(axis=0) * np.sqrt(1.1 / COUNT)
    checks = {
        "outside": distance(after, region).max() > 1 + 1e-5,
        "law": np.any(
            np.abs(features(after, region).mean(axis=0) - truth.mean(axis=0)) > 4.5 * error
        ),
        "still": any(np.corrcoef(a, b)[0, 1] > 0.8 for a, b in zip(before.T, after.T, strict=True)),
    }
    return [name for name, failed in checks.items() if failed]


# None is the metric under which the region is a ball, so reflection takes the closed form.
METRICS = {
    "isotropic": None,
    "diagonal": np.array([0.5, 1.5, 0.3]),
    "dense": np.array([[0.8, 0.3, 0.0], [0.3, 1.0, -0.2], [0.0, -0.2, 0.4]]),
}
CASES = [
    case
    for case in itertools.product(("reflect", "reject"), ("ball", "ellipsoid"), (1, 3), METRICS)
    if case[3] != ("dense" if case[2] == 1 else "diagonal")
]


@pytest.mark.parametrize(("boundary", "region", "num_steps", "metric"), CASES)
def test_exact_draws_keep_their_law_and_move(boundary, region, num_steps, metric):
    matrix = 0.8 if (region, metric) == ("ball", "isotropic") else METRICS[metric]
    step_size = 0.9 if boundary == "reflect" else 0.7 / num_steps**0.5
    assert not faults(
        region,
        boundary=boundary,
        num_steps=num_steps,
        step_size=step_size,
        inverse_mass_matrix=matrix,
        curvature="auto" if region == "ellipsoid" else 1.0,
    )


@pytest.mark.parametrize(
    ("region", "metric", "step_size"), [("ball", "dense", 2.0), ("ellipsoid", "diagonal", 0.6)]
)
def test_exact_draws_keep_their_law_under_steps_fitted_to_another_gaussian(
    region, metric, step_size
):
    settings = {"step_size": step_size, "inverse_mass_matrix": METRICS[metric]}
    assert not faults(region, adapt_step_size=True, **settings)


def test_projection_fails_the_invariance_test():
    with pytest.warns(InexactWarning, match="biased"):
        assert "law" in faults("ball", boundary="project", step_size=0.7, curvature=1.0)


def test_a_chain_that_hardly_moves_fails_the_invariance_test():
    assert faults("ball", step_size=1e-3, num_steps=1, curvature=1.0) == ["still"]


@pytest.mark.parametrize(
    ("size", "beta", "gap", "settings"),
    [
        (2, 0.7, 0.36257, {}),
        (2, 0.7, 0.36257, {"boundary": "reject", "region": "ellipsoid"}),
        (10, 0.5, 0.16956, {"boundary": "reject"}),
        (100, 0.5, 0.06473, {"region": "ellipsoid", "adapt_mass_matrix": False}),
        (1000, 0.5, 0.02101, {"num_steps": 1}),
    ],
)
def test_mean_gap_to_the_wall_is_that_of_a_truncated_chi(size, beta, gap, settings):
    radius = beta * size**0.5
    by_quadrature = stats.chi(size).expect(lambda r: radius - r, ub=radius, conditional=True)
    assert size == 1000 or by_quadrature == pytest.approx(gap, abs=1e-5)
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=np.zeros(size), beta=beta, curvature=1.0, **settings
    )
    mcmc = run(kernel, warmup=1500, draws=12_000, thinning=2)
    r = np.linalg.norm(np.asarray(mcmc.get_samples(group_by_chain=True), float), axis=-1)
    assert_mean(radius - r, gap)
    np.testing.assert_allclose(mcmc.get_extra_fields()["distance"], r[0] / radius, rtol=1e-5)


@pytest.mark.parametrize(("boundary", "step_size"), [("reflect", 2.5), ("reject", 1.5)])
def test_unit_normal_in_a_unit_ball_has_variance_0_2911_at_a_large_step(boundary, step_size):
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=0.0, radius=1, boundary=boundary,
        step_size=step_size, num_steps=1, **PLAIN,
    )  # fmt: skip
    assert_mean(run(kernel, draws=50_000).get_samples(group_by_chain=True) ** 2, 0.2911)


@pytest.mark.parametrize("boundary", ["reflect", "reject"])
def test_a_flat_density_fills_the_ball_and_the_step_stays_finite(boundary):
    kernel = BoundedMALA(
        potential_fn=lambda x: 0 * x.sum(), center=np.zeros(5), radius=2, boundary=boundary
    )
    mcmc = run(kernel, draws=20_000)
    assert_mean((mcmc.get_samples(group_by_chain=True) ** 2).sum(-1), 4 * 5 / 7)
    assert mcmc.last_state.step_size < 5
    assert mcmc.get_extra_fields()["num_reflections"].sum() > 1000
    assert not mcmc.get_extra_fields()["diverging"].any()


@pytest.mark.filterwarnings("ignore::pp_bounded.InexactWarning")
@pytest.mark.parametrize("radius", [INF, 1.0])
def test_one_step_is_the_papers_proposal_and_acceptance(radius, float64):
    """Eq. 10–12 without a wall, and Algorithm 1 with one."""

    def potential(x):
        return gaussian(x) + jnp.sum(x**4)

    def mean(x):
        return x - 0.6**2 / 2 * jax.grad(potential)(x)

    def log_q(start, end):
        return stats.norm(mean(start), 0.6).logpdf(end).sum()

    kernel = BoundedMALA(
        potential_fn=potential, center=CENTER, radius=radius, step_size=0.6, num_steps=1,
        boundary="reflect" if radius == INF else "project", **PLAIN,
    )  # fmt: skip
    state, sample, outcomes = kernel.init(jax.random.key(0), 0), jax.jit(kernel.sample), set()
    for _ in range(40):
        _, noise = Noise.draw(state.rng_key, 3, np.dtype("float64"))
        x, proposal = state.z, mean(state.z) + 0.6 * noise.normal(jnp.int32(0))
        shrink = min(1, radius / np.linalg.norm(proposal - CENTER))
        proposal = CENTER + shrink * (proposal - CENTER)
        log_ratio = potential(x) - potential(proposal) + log_q(proposal, x) - log_q(x, proposal)
        alpha = min(1, np.exp(log_ratio))
        state = sample(state)
        assert state.accept_prob == pytest.approx(alpha, rel=1e-9)
        np.testing.assert_allclose(state.z, proposal if noise.uniform < alpha else x, rtol=1e-9)
        outcomes.add((bool(noise.uniform < alpha), bool(shrink < 1)))
    assert {(True, radius < INF), (False, radius < INF)} <= outcomes


def test_unbounded_agrees_with_nuts_on_a_badly_scaled_correlated_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 4))
    x[:, 1] = x[:, 0] + 0.05 * x[:, 1]
    x = x * [1, 100, 0.01, 5] + [0, 0, 0, 50]
    y = x @ [1, 0.01, 50, 0.1] + rng.normal(size=100)

    def model():
        w = numpyro.sample("w", dist.Normal(0, 100).expand([5]))
        noise = numpyro.sample("noise", dist.HalfNormal(5))
        numpyro.sample("y", dist.Normal(x @ w[:4] + w[4], noise), obs=y)

    def draws(kernel, **options):
        samples = run(kernel, warmup=1000, **options).get_samples(group_by_chain=True)
        return np.concatenate([samples["w"], samples["noise"][..., None]], axis=-1)

    nuts = draws(NUTS(model, dense_mass=True), draws=3000)
    for num_steps in (1, "auto"):
        ours = draws(BoundedMALA(model, radius=INF, num_steps=num_steps), draws=8000)
        for moment in (lambda a: a, lambda a: (a - nuts.mean(axis=(0, 1))) ** 2):
            reference = moment(nuts)
            error = standard_error(reference)
            assert_mean(moment(ours), reference.mean(axis=(0, 1)), other_error=error, min_ess=700)


def test_float32_stays_exact_when_the_potential_is_too_large_to_subtract():
    # The terms average 50, so the total is 10⁷ and its spacing in float32 is a whole nat.
    y = np.random.default_rng(0).normal(0, 10, 200_000)
    y -= y.mean()

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 1), obs=y)

    sd = (y.size + 1) ** -0.5
    kernel = BoundedMALA(
        model, center={"mean": 0.0}, radius=INF, num_steps=1, step_size=0.3 * sd, **PLAIN
    )
    # At this step the true energy error is a few thousandths.
    assert run(kernel, y, warmup=0, draws=200).get_extra_fields()["accept_prob"].mean() > 0.96
