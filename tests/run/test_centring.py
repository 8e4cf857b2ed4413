"""The coordinates that ``sample`` learns for a hierarchy, and a large model's axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hosts import host_named
from posteriors import _hierarchy, assert_agrees, funnel, normal
from scipy import stats

from pp_bounded import diagnose
from pp_bounded._ensemble.centring import Centring
from pp_bounded._mixture.gaussians import fitted
from pp_bounded._sampler.backend import Energy
from pp_bounded._sampler.scale import Scale

JAX = host_named("numpyro")


def run(host, model, **options):
    return host.sample(model, seed=0, progress_bar=False, **options)


def gradients_for_an_effective_draw(idata):
    diagnosis = diagnose(idata)
    return float(idata.sample_stats["num_gradients"].sum()) / min(diagnosis.ess, diagnosis.tail_ess)


def groups(host, count, error, sd, *, centred):
    effects = np.random.default_rng(1).normal(2, np.hypot(sd, error), count)
    return _hierarchy(host, effects, np.full(count, error), 1.0, centred=centred)


def test_the_energy_is_that_of_the_change_of_variables(float64):
    rng, effects = np.random.default_rng(0), np.array([0, 0, 1, 1, 1])
    powers, means = rng.normal(size=(2, 2, 5)) * effects
    centring = Centring(np.eye(2, 5), rng.normal(size=2), powers, means, 1.0 * effects)

    def potential(x):
        return jnp.sum(jnp.cos(x) * x[::-1])

    def changed(u):
        jacobian = jax.jacobian(lambda u: centring.position(jnp, u))(u)
        return potential(centring.position(jnp, u)) - jnp.linalg.slogdet(jacobian)[1]

    def energy(function, rows):
        terms, gradient = jax.vmap(jax.value_and_grad(function))(rows)
        return Energy(np.asarray(terms)[:, None], np.asarray(gradient))

    x = rng.normal(size=(3, 5))
    u, found = centring.inward(x, energy(potential, x))
    back, again = centring.outward(u, found)
    for ours, exact in zip(
        [*found, back, *again], [*energy(changed, u), x, *energy(potential, x)], strict=True
    ):
        np.testing.assert_allclose(ours, exact, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("error", "sd", "centred"), [(1.0, 0.1, True), (0.02, 1.0, False)], ids=["funnel", "ridge"]
)
def test_a_hierarchy_in_the_wrong_form_is_exact_and_cheap(host, error, sd, centred):
    model, exact = groups(host, 20, error, sd, centred=centred)
    idata = run(host, model)
    for site, truth in exact.items():
        assert_agrees(idata.posterior[site].values, truth)
    # In the model's own coordinates either takes over 1,000.
    assert gradients_for_an_effective_draw(idata) < 150


@pytest.mark.parametrize("compiling", [np.inf, 0], ids=["in NumPy", "compiled"])
def test_draws_and_their_log_density_are_the_models_own(compiling, monkeypatch, tmp_path):
    monkeypatch.setattr("pp_bounded._ensemble.walk._COMPILING", compiling)

    def model():
        normal(JAX, "x", 3.0, jnp.exp(normal(JAX, "y", 0.0, 3.0) / 2), 9)

    idata = run(JAX, model, checkpoint=tmp_path)
    x, y = (idata.posterior[name].values for name in "xy")
    lp = stats.norm.logpdf(y, 0, 3) + stats.norm.logpdf(x, 3, np.exp(y / 2)[..., None]).sum(-1)
    np.testing.assert_allclose(idata.sample_stats["lp"], lp, atol=0.02)
    longer = run(JAX, model, checkpoint=tmp_path, ess=6000)
    assert np.isin(y, longer.posterior["y"]).all()
    assert_agrees(longer.posterior["y"].values, stats.norm(0, 3).rvs(10**5, random_state=0))
    assert gradients_for_an_effective_draw(longer) < 20


def test_a_mean_that_a_thousand_effects_share_is_cheap(optimised):
    y = np.random.default_rng(0).normal(2, 1, 1000).astype("f4")

    def model():
        effects = normal(JAX, "mean", 0.0, 5.0) + normal(JAX, "z", 0.0, 1.0, 1000)
        JAX.ppl.sample("y", JAX.dist.Normal(effects, 0.1), obs=y)

    idata, precision = run(JAX, model), 1000 / 1.01 + 1 / 25
    exact = stats.norm(y.sum() / 1.01 / precision, precision**-0.5)
    assert_agrees(idata.posterior["mean"].values, exact.rvs(10**5, random_state=0))
    assert gradients_for_an_effective_draw(idata) < 30


def test_a_gaussian_narrower_than_rounding_is_no_evidence_of_a_mode():
    from pp_bounded._jax.host import Host

    def model():
        normal(JAX, "x", 8.0, jnp.exp(normal(JAX, "y", 0.0, 30.0)), 8)

    density = Host.of(model, (), {}).batched(4)
    center, scale = np.r_[[8.0] * 8, -40], Scale(np.r_[[1e-10] * 8, 1])
    with np.errstate(all="ignore"):
        found = fitted(density, center, scale, np.random.default_rng(0))
    # A proper model's evidence is one, less the constant of a Gaussian's entropy.
    assert found.evidence + 9 / 2 * np.log(2 * np.pi * np.e) < 1


def test_copies_of_chains_do_not_inflate_the_ess():
    model, exact = funnel(JAX)
    site = next(iter(exact))
    runs = [JAX.sample(model, seed=seed, ess=8000, progress_bar=False) for seed in range(12)]
    errors = [
        (float(one.posterior[site].mean()) - exact[site].mean()) * diagnose(one).ess ** 0.5
        for one in runs
    ]
    assert np.sum(np.square(errors)) / exact[site].var() < stats.chi2(12).ppf(0.999) * 1.2
