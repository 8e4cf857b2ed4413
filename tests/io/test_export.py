import subprocess
import sys
import warnings

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats
from targets import PLAIN, assert_normal, normal_mean, run, standard_normal

from pp_bounded import BoundedMALA, diagnose, to_inference_data

OLD = az.__version__.startswith("0.")
KEY = jax.random.key(1)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))
Y = X @ [2, -1] + 0.5 * RNG.normal(size=30)


def regression(x, y):
    w = numpyro.sample("net/w", dist.Normal(0, 3).expand([2]).to_event(1))
    noise = numpyro.sample("noise", dist.LogNormal(0, 0.5))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(x @ w, noise), obs=y)


@pytest.fixture(scope="module")
def mcmc():
    return run(BoundedMALA(regression, beta=4), X, Y, chains=2, draws=500)


@pytest.fixture(scope="module")
def idata(mcmc):
    return to_inference_data(
        mcmc, coords={"feature": ["a", "b"]}, dims={"net/w": ["feature"]}, constant_data={"x": X},
        log_likelihood=True, log_prior=True, prior_predictive=2000, posterior_predictive=True,
        key=KEY,
    )  # fmt: skip


def test_draws_statistics_and_labels_carry_over(mcmc, idata):
    w = mcmc.get_samples(True)["net/w"]
    np.testing.assert_array_equal(idata.posterior["net.w"].sel(feature="b"), w[..., 1])
    np.testing.assert_array_equal(
        idata.sample_stats["lp"], -mcmc.get_extra_fields(True)["potential_energy"]
    )
    assert "acceptance_rate" in idata.sample_stats
    assert "tree_depth" not in idata.sample_stats
    assert idata.observed_data["y"].dims == ("row",)
    np.testing.assert_allclose(idata.observed_data["y"], Y, rtol=1e-6)
    np.testing.assert_array_equal(idata.constant_data["x"], X)
    assert idata.posterior.attrs["exact"] == 1
    assert {"beta": 4, "boundary": "reflect"}.items() <= idata.region.attrs.items()


def test_centre_scales_and_radius_reproduce_each_draws_distance(idata):
    w = idata.posterior["net.w"] - idata.center["net.w"]
    noise = np.log(idata.posterior["noise"] / idata.center["noise"])
    free = idata.unconstrained_posterior["noise"] - idata.unconstrained_center["noise"]
    np.testing.assert_allclose(free, noise, atol=1e-5)
    distance = np.sqrt((w**2).sum("feature") + noise**2) / idata.region["radius"]
    np.testing.assert_allclose(distance, idata.sample_stats["distance"], atol=1e-4)
    norm = np.sqrt((idata.scale["net.w"] ** 2).sum("feature") + idata.scale["noise"] ** 2)
    np.testing.assert_allclose(idata.region["radius"], 4 * norm, rtol=1e-5)
    np.testing.assert_allclose(idata.region["annulus"], norm, rtol=1e-5)


def test_densities_equal_scipys_and_predictives_have_their_laws(idata):
    w, noise = idata.posterior["net.w"].values, idata.posterior["noise"].values
    law = stats.norm(w @ X.T, noise[..., None])
    np.testing.assert_allclose(idata.log_likelihood["y"], law.logpdf(Y), atol=1e-4)
    np.testing.assert_allclose(
        idata.log_prior["net.w"], stats.norm(0, 3).logpdf(w).sum(-1), atol=1e-4
    )
    assert stats.kstest(law.cdf(idata.posterior_predictive["y"]).ravel(), "uniform").pvalue > 1e-4
    assert_normal(idata.prior["net.w"].values, 0, 3)
    assert_normal(
        idata.prior_predictive["y"].values[..., 0], 0, (9 * X[0] @ X[0] + np.e**0.5) ** 0.5
    )


def test_arviz_summarises_and_plots_it(idata):
    assert list(az.summary(idata).index) == ["net.w[a]", "net.w[b]", "noise"]
    plt.close("all")
    az.plot_trace(idata)
    az.plot_ppc(idata, num_pp_samples=5) if OLD else az.plot_ppc_dist(idata, num_samples=5)
    assert len(plt.get_fignums()) == 2
    plt.close("all")
    if not OLD:
        assert len(az.psense_summary(idata)) == 3


def test_loo_and_compare_prefer_the_true_model_to_another_kernels_run(idata):
    other = run(NUTS(normal_mean), Y, chains=2, draws=500)
    table = az.compare({"flat": to_inference_data(other, log_likelihood=True), "line": idata})
    assert list(table.index) == ["line", "flat"]
    loo = az.loo(idata)
    assert 1 < (loo.p_loo if OLD else loo.p) < 5


def test_it_survives_netcdf(idata, tmp_path):
    path = str(tmp_path / "run.nc")
    idata.to_netcdf(path, engine="h5netcdf")
    loaded = az.from_netcdf(path, engine="h5netcdf")
    assert loaded.posterior["net.w"].equals(idata.posterior["net.w"])
    assert diagnose(loaded) == diagnose(idata)


def test_arviz_converts_runs_of_models_and_potentials_itself():
    settings = {"radius": 1, "num_steps": 1, **PLAIN}
    mcmc = run(BoundedMALA(normal_mean, center={"mean": 0}, **settings), Y, draws=10)
    converted = az.from_numpyro(mcmc)
    assert {"lp", "acceptance_rate", "num_reflections"} <= set(converted.sample_stats.data_vars)
    assert converted.observed_data["y"].shape == (30,)

    mcmc = run(BoundedMALA(potential_fn=standard_normal, center=np.zeros(3), **settings), draws=10)
    for convert in (az.from_numpyro, to_inference_data):
        np.testing.assert_array_equal(convert(mcmc).posterior["Param:0"][0], mcmc.get_samples())
    with pytest.raises(ValueError, match="need a model"):
        to_inference_data(mcmc, log_likelihood=True)


def test_bad_requests_are_refused(mcmc):
    with pytest.raises(ValueError, match="Pass a seed"):
        to_inference_data(mcmc, posterior_predictive=True)
    with pytest.raises(ValueError, match="give 30 labels"):
        to_inference_data(mcmc, coords={"row": [1, 2]})
    with pytest.raises(ValueError, match="at most 0 names"):
        to_inference_data(mcmc, dims={"noise": ["row"]})
    with pytest.raises(ValueError, match="no draws"):
        to_inference_data(MCMC(mcmc.sampler, num_warmup=1, num_samples=1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dims names")
        with pytest.raises(UserWarning, match=r"\['niose'\]"):
            to_inference_data(mcmc, dims={"niose": []})


def test_numpyro_stays_whole_when_arviz_is_imported_first():
    code = "import arviz, pp_bounded; pp_bounded.BoundedMALA; import numpyro; numpyro.infer.util"
    subprocess.run([sys.executable, "-c", code], check=True)
