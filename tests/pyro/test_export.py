import numpy as np
import pytest
import xarray as xr
from pyro_targets import MCMC, BoundedMALA, dist, draws_of, normal_mean, pair, pyro, run, torch
from scipy import stats
from targets import INF

from pp_bounded import diagnose, to_inference_data
from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import groups_of

Y = torch.tensor([0.3, 1.9, 1.2, 0.4, 2.2, 1.0, 0.1])
EVERYTHING = {"log_likelihood": True, "log_prior": True, "posterior_predictive": True, "seed": 0}


def model(y):
    mean, sd = (
        pyro.sample("net/mean", dist.Normal(0.0, 2.0)),
        pyro.sample("sd", dist.Gamma(3.0, 3.0)),
    )
    pyro.deterministic("variance", sd**2)
    with pyro.plate("row", len(y), subsample_size=4) as rows:
        pyro.deterministic("residual", y[rows] - mean)
        pyro.sample("y", dist.Normal(mean, sd), obs=y[rows])


@pytest.fixture(scope="module")
def mcmc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.multiprocessing.cpu_count", lambda: 1)
        return run(BoundedMALA(model, beta=1.5, num_steps=1), Y, warmup=30, draws=40, chains=2)


@pytest.fixture(scope="module")
def idata(mcmc):
    coords, constant = {"row": list("abcdefg")}, {"x": torch.ones(3)}
    return to_inference_data(
        mcmc, coords=coords, constant_data=constant, prior_predictive=200, **EVERYTHING
    )


def test_densities_cover_all_the_rows_of_a_subsampled_model_and_match_scipy(idata):
    posterior = idata.posterior
    mean, sd = posterior["net.mean"].values, posterior["sd"].values
    expected = stats.norm(mean[..., None], sd[..., None]).logpdf(Y.numpy())
    np.testing.assert_allclose(idata.log_likelihood["y"], expected, atol=1e-5)
    np.testing.assert_allclose(
        idata.log_prior["sd"], stats.gamma(3, scale=1 / 3).logpdf(sd), atol=1e-5
    )
    assert idata.observed_data["y"].sel(row="e") == Y[4].item()
    np.testing.assert_allclose(posterior["variance"], sd**2, rtol=1e-6)
    assert "residual" not in posterior


def test_the_statistics_describe_the_draws(idata, mcmc):
    found, free = idata.sample_stats, np.log(idata.posterior["sd"])
    assert set(found) == {
        "lp", "acceptance_rate", "step_size", "diverging", "num_gradients", "num_reflections",
        "distance", "energy",
    }  # fmt: skip
    density = idata.log_likelihood["y"].sum("row") + sum(idata.log_prior.data_vars.values())
    np.testing.assert_allclose(found["lp"], density + free, atol=1e-4)
    np.testing.assert_allclose(idata.unconstrained_posterior["sd"], free, atol=1e-6)
    offsets = (
        idata.posterior["net.mean"] - idata.center["net.mean"],
        free - np.log(idata.center["sd"]),
    )
    np.testing.assert_allclose(
        found["distance"], np.hypot(*offsets) / idata.region["radius"], atol=1e-5
    )
    assert idata.posterior.attrs["exact"] == 0, "the wall cuts the posterior"
    assert diagnose(mcmc) == diagnose(idata)
    assert diagnose(idata).shared_mode


def test_predictives_follow_the_model_and_the_seed_and_leave_the_generator_alone(idata, mcmc):
    for name, source in (
        ("posterior_predictive", idata.posterior),
        ("prior_predictive", idata.prior),
    ):
        noise = (idata[name]["y"] - source["net.mean"]) / source["sd"]
        assert stats.kstest(noise.values.ravel(), "norm").pvalue > 1e-4
    assert stats.kstest(idata.prior["net.mean"].values[0] / 2, "norm").pvalue > 1e-4
    before = torch.get_rng_state()
    again = to_inference_data(mcmc, posterior_predictive=True, seed=0)
    np.testing.assert_array_equal(again.posterior_predictive["y"], idata.posterior_predictive["y"])
    assert torch.equal(before, torch.get_rng_state())


def test_evaluation_and_arviz_read_the_result(idata, mcmc):
    import arviz

    assert ev.hdr(idata.posterior["net.mean"]).contains(1.0)
    assert ev.prior_conflict(idata, statistic="mean").p_value > 0.2
    assert set(arviz.summary(idata).index) == {"net.mean", "sd", "variance"}


@pytest.mark.filterwarnings("ignore:Could not get vectorized trace")
def test_arviz_own_converter_works_where_it_exists():
    import arviz

    mcmc = run(BoundedMALA(normal_mean, radius=INF), Y, warmup=5, draws=10)
    if not hasattr(arviz, "from_pyro"):
        pytest.skip("ArviZ 1.x has no from_pyro")
    np.testing.assert_array_equal(arviz.from_pyro(mcmc).posterior["mean"], draws_of(mcmc, "mean"))


def test_under_arviz_1_it_is_a_data_tree_with_the_same_groups(mcmc, monkeypatch, tmp_path):
    expected = groups_of(to_inference_data(mcmc))
    monkeypatch.setattr("pp_bounded._io.inference_data.version", lambda name: "1.3.0")
    tree = to_inference_data(mcmc)
    assert isinstance(tree, xr.DataTree)
    tree.to_netcdf(tmp_path / "run.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "run.nc", engine="h5netcdf") as saved:
        assert set(saved.children) == set(expected)
        for name, group in groups_of(saved).items():
            xr.testing.assert_equal(group, expected[name])
        assert diagnose(saved).moved


def test_a_nuts_run_converts_too():
    mcmc = run(pyro.infer.NUTS(normal_mean), Y, warmup=5, draws=5)
    idata = to_inference_data(mcmc, log_likelihood=True)
    expected = stats.norm(draws_of(mcmc, "mean")[..., None]).logpdf(Y.numpy())
    np.testing.assert_allclose(idata.log_likelihood["y"], expected, atol=1e-5)
    assert idata.sample_stats["diverging"].shape == (1, 5)


def test_what_cannot_be_exported_is_refused(mcmc):
    with pytest.raises(ValueError, match="no draws yet"):
        to_inference_data(MCMC(BoundedMALA(pair), 5))
    with pytest.raises(TypeError, match=r"pyro\.infer\.MCMC, not BoundedMALA"):
        to_inference_data(mcmc.kernel)
    with pytest.raises(ValueError, match="Pass a seed"):
        to_inference_data(mcmc, prior_predictive=True)
    with pytest.raises(TypeError, match="A Pyro model takes seed="):
        to_inference_data(mcmc, key=0)
    partial = run(BoundedMALA(pair, beta=1), warmup=0, draws=2, save_params=["loc"])
    assert list(to_inference_data(partial).posterior) == ["loc"]
    with pytest.raises(ValueError, match="every latent site"):
        to_inference_data(partial, log_prior=True)
