"""Models whose log density float32 cannot compute, everywhere or in a tail."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hosts import host_named
from scipy import special, stats
from targets import assert_mean, assert_normal

from pp_bounded import SamplingWarning, add_groups, diagnose

JAX = host_named("numpyro")
QUIET = {"seed": 0, "progress_bar": False}
TRIALS, SUCCESSES = 30_000_000, 9e6
SD = (0.21 / TRIALS) ** 0.5


def huge_counts(h, seen=lambda p: p):
    p = h.ppl.sample("p", h.dist.Uniform(0.0, 1.0))
    h.ppl.sample("y", h.dist.Binomial(TRIALS, seen(p)), obs=h.array(SUCCESSES))


def test_huge_counts_have_their_posterior_and_their_densities(host):
    idata = host.sample(huge_counts, host, log_likelihood=True, **QUIET)
    p = idata.posterior["p"].values
    assert_normal(p, 0.3, SD)
    assert diagnose(idata).healthy
    added = add_groups(huge_counts, idata, host, log_likelihood=True, progress_bar=False)
    for fit in (idata, added):
        error = fit.log_likelihood["y"].values - stats.binom.logpmf(SUCCESSES, TRIALS, p)
        assert np.ptp(error) < 1e-4
    assert np.asarray(host.xp.ones(1)).dtype == np.float32


def test_such_a_run_has_the_same_draws_on_workers_and_from_its_checkpoint(host, tmp_path):
    def draws(**options):
        return host.sample(huge_counts, host, **QUIET, **options).posterior["p"].values

    plain = draws()
    with ThreadPoolExecutor(1) as executor:
        np.testing.assert_array_equal(draws(executor=executor, checkpoint=tmp_path), plain)
    made = (tmp_path / "mode-1.draws").read_bytes()
    np.testing.assert_array_equal(draws(checkpoint=tmp_path), plain)
    assert_normal(draws(checkpoint=tmp_path, ess=8000), 0.3, SD)
    assert (tmp_path / "mode-1.draws").read_bytes().startswith(made)


@pytest.mark.filterwarnings("error::pp_bounded.SamplingWarning")
def test_a_dispersion_without_overdispersion_has_its_tail_and_no_false_peak(host):
    """Its terms cancel to noise as it grows, and a long step of a descent would land there."""
    counts = np.random.default_rng(5).poisson(30, 100).astype(float)

    def model(y):
        mean = host.ppl.sample("mean", host.dist.LogNormal(2.0, 2.0))
        k = host.ppl.sample("k", host.dist.HalfCauchy(10.0))
        host.ppl.sample("y", host.dist.GammaPoisson(k, k / mean).expand([100]).to_event(1), obs=y)

    log_k, mean = np.linspace(2, 18, 400)[:, None], np.linspace(26, 34, 100)
    k = np.exp(log_k)
    grid = sum(stats.nbinom.logpmf(count, k, k / (k + mean)) for count in counts)
    grid += log_k + stats.halfcauchy.logpdf(k, scale=10) + stats.lognorm.logpdf(mean, 2, 0, np.e**2)
    mass = special.softmax(grid).sum(axis=1)
    idata = host.sample(model, host.array(counts), **QUIET)
    assert_mean(np.log(idata.posterior["k"].values), mass @ log_k[:, 0])


def test_a_model_that_keeps_to_float32_is_told_so():
    def refusing(p):
        return jax.lax.mul(p, jnp.float32(1))

    with pytest.warns(SamplingWarning, match="float32 is too coarse"):
        idata = JAX.sample(huge_counts, JAX, refusing, num_samples=100, **QUIET)
    assert idata.posterior.sizes["draw"] == 100
    assert "longer" not in " ".join(diagnose(idata).advice)


def test_data_that_were_rounded_away_are_not_taken_at_their_word(host):
    def model(times):
        mean = host.ppl.sample("mean", host.dist.Normal(1.7e9, 1e4))
        host.ppl.sample("y", host.dist.Normal(mean, 100.0).expand([50]).to_event(1), obs=times)

    times = np.random.default_rng(0).normal(1.7e9, 100, 50)
    with pytest.warns(SamplingWarning, match="float32 is too coarse"):
        host.sample(model, host.array(times), num_samples=100, **QUIET)
    if host is JAX:
        assert_normal(host.sample(model, times, **QUIET).posterior["mean"], times.mean(), 200**0.5)


def test_arrays_that_a_model_closes_over_have_each_runs_own_precision():
    """JAX would hand on those of whichever trace is still alive."""
    scales = np.linspace(0.9, 1.1, 3)

    def model():
        huge_counts(JAX, lambda p: jax.lax.scan(lambda c, s: (c * s / s, c), p, scales)[0])

    assert_normal(JAX.sample(model, **QUIET).posterior["p"], 0.3, SD)
    assert jax.make_jaxpr(lambda x: x * scales)(1.0).consts[0].dtype == np.float32


def test_mcmc_has_the_hosts_precision_and_names_it():
    mcmc = JAX.run(JAX.BoundedMALA(lambda: huge_counts(JAX)), warmup=200, draws=200)
    assert "Use float64" in diagnose(mcmc).advice[0]


def test_a_potential_is_widened_too():
    def potential(x):
        return -SUCCESSES * jnp.log(p := jax.nn.sigmoid(x)) - (TRIALS - SUCCESSES) * jnp.log1p(-p)

    idata = JAX.sample(potential_fn=potential, init_params=np.zeros(4, "f"), **QUIET)
    assert_normal(special.expit(idata.posterior["Param:0"].values), 0.3, SD)


def test_torch_promotes_what_it_reads_and_writes_where_it_was_told_to():
    torch = pytest.importorskip("torch", reason="needs the pyro extra")
    from pp_bounded.pyro._backend import Promoting

    data, wide = torch.zeros(2), torch.ones(2, dtype=torch.float64)
    with Promoting():
        data[0] = wide[0]
        data.add_(wide)
        data += wide
        results = data @ wide, data * wide[0], torch.stack([data, wide])
    assert data.tolist() == [3, 2]
    assert {result.dtype for result in results} == {torch.float64}
