import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from targets import INF, assert_mean, assert_normal, run

from pp_bounded import BoundedMALA, InexactWarning, diagnose, to_inference_data
from pp_bounded._placement.faults import Search

KEY = jax.random.key(0)
SORTED = np.repeat([0.0, 10.0], 500)
SD = 1000**-0.5


def unknown_mean(y):
    mean = numpyro.sample("mean", dist.Normal(0, 1000))
    with numpyro.plate("row", len(y), subsample_size=10) as rows:
        numpyro.sample("y", dist.Normal(mean, 1), obs=y[rows])


@pytest.fixture(scope="module")
def exact():
    return run(BoundedMALA(unknown_mean, radius=INF), SORTED, draws=2000)


def test_the_full_correction_is_exact_on_sorted_data(exact):
    assert_normal(exact.get_samples(True)["mean"], 5, SD, min_ess=500)
    assert exact.last_state.fit.sigma == pytest.approx(SD, rel=1e-3)


def test_arviz_sees_all_the_data(exact):
    ours = to_inference_data(exact, log_likelihood=True, posterior_predictive=True, key=KEY)
    for idata in (ours, az.from_numpyro(exact, log_likelihood=True)):
        np.testing.assert_array_equal(idata.observed_data["y"], SORTED)
        expected = stats.norm(idata.posterior["mean"].values[..., None]).logpdf(SORTED)
        np.testing.assert_allclose(idata.log_likelihood["y"], expected, rtol=1e-5)
    assert ours.posterior_predictive["y"].shape == (1, 2000, 1000)
    assert ours.posterior.attrs["exact"] == 1


RNG = np.random.default_rng(0)
X = RNG.standard_t(3, size=5003)
LABELS = RNG.random(5003) < special.expit(6 * X)


def logistic(x, y):
    slope = numpyro.sample("slope", dist.LogNormal())
    with numpyro.plate("row", len(y), subsample_size=8):
        x, y = numpyro.subsample(x, event_dim=0), numpyro.subsample(y, event_dim=0)
        numpyro.sample("y", dist.Bernoulli(logits=slope * x), obs=y)


def test_the_full_correction_matches_quadrature_with_noisy_gradients_and_a_wall():
    # 5,003 rows leave a partial last chunk. The centre is off the mode, and the wall binds.
    kernel = BoundedMALA(logistic, center={"slope": 5.6}, radius=0.1, num_steps=3)
    mcmc = run(kernel, X, LABELS, draws=6000)
    u = np.log(5.6) + np.linspace(-0.1, 0.1, 801)
    log_density = special.log_expit(np.exp(u)[:, None] * X * (2 * LABELS - 1)).sum(1) - u**2 / 2
    weights = special.softmax(log_density)
    mean = weights @ u
    draws = np.log(mcmc.get_samples(True)["slope"])
    assert_normal(draws, mean, (weights @ (u - mean) ** 2) ** 0.5, min_ess=300)
    assert diagnose(mcmc).wall_binds
    idata = to_inference_data(mcmc, log_likelihood=True)
    last = idata.posterior["slope"].values[0, -1] * X * (2 * LABELS - 1)
    np.testing.assert_allclose(idata.log_likelihood["y"][0, -1], special.log_expit(last), atol=1e-4)


@pytest.mark.parametrize("correction", ["batch", "none"])
def test_the_inexact_corrections_warn_keep_their_step_and_are_too_wide(correction):
    with pytest.warns(InexactWarning, match="biased"):
        kernel = BoundedMALA(
            unknown_mean, radius=INF, correction=correction, step_size=0.3, num_steps=1
        )
    mcmc = run(kernel, SORTED, draws=20_000)
    draws, fields = mcmc.get_samples(True)["mean"], mcmc.get_extra_fields()
    assert np.all(fields["step_size"] == np.float32(0.3))
    assert fields["accept_prob"].mean() > (0.999 if correction == "none" else 0.5)
    assert_mean(draws, 5)
    assert draws.std() > 3 * SD
    if correction == "none":
        # x' = a·x + ε²/2·n + ε·η with a = 1 − ε²/2 and gradient noise n of variance 2,500.
        assert_normal(draws, 5, SD * ((0.045**2 * 2500 + 0.09) / (1 - 0.955**2)) ** 0.5)
    assert to_inference_data(mcmc).posterior.attrs["exact"] == 0
    assert "biased" in str(diagnose(mcmc))


def test_a_large_model_finds_its_mode_and_curvature_in_batches():
    rng = np.random.default_rng(1)
    group = np.arange(12_000) % 1200
    y = rng.normal(size=1200)[group] + rng.normal(size=12_000)

    def model(group, y):
        means = numpyro.sample("means", dist.Normal().expand([1200]))
        with numpyro.plate("row", len(y), subsample_size=100) as rows:
            numpyro.sample("y", dist.Normal(means[group[rows]]), obs=y[rows])

    kernel = BoundedMALA(model)
    state = kernel.init(KEY, 0, None, (group, y))
    np.testing.assert_allclose(state.region.center, np.bincount(group, y) / 11, atol=0.01)
    assert state.fit.search == Search.CONVERGED
    assert np.mean(state.fit.sigma**-2.0) == pytest.approx(11, rel=0.08)
    # The data is an input of the compiled step, not a constant in it.
    program = jax.make_jaxpr(lambda s, *data: kernel.sample(s, data))(state, group, y)
    assert max((np.size(constant) for constant in program.consts), default=0) < 12_000


def local_latent():
    with numpyro.plate("row", 10, subsample_size=2):
        numpyro.sample("effect", dist.Normal())


def two_plates():
    x = numpyro.sample("x", dist.Normal())
    with numpyro.plate("a", 10, subsample_size=2), numpyro.plate("b", 10, subsample_size=2):
        numpyro.sample("y", dist.Normal(x), obs=1.0)


def outside_the_plate():
    x = numpyro.sample("x", dist.Normal())
    with numpyro.plate("row", 1000, subsample_size=10):
        batch = numpyro.subsample(jax.numpy.arange(1000.0), event_dim=0)
    numpyro.sample("y", dist.Normal(x), obs=batch)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (local_latent, "'effect' lies in the subsampled plate 'row'"),
        (two_plates, r"\['a', 'b'\] are all subsampled"),
        (outside_the_plate, "'y' depends on the mini-batch"),
    ],
)
def test_subsampling_that_cannot_be_made_exact_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        BoundedMALA(model, center={"x": 0}, curvature=1.0).init(KEY, 0)
