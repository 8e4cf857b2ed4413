"""Factors, masks and reparameterised or discrete sites, as either host exports them."""

import numpy as np
from posteriors import MIXED, discrete_mixture, normal
from scipy import stats

from pp_bounded import to_inference_data

Y = np.array([0.3, -1.2, 0.8])


def exported(host, model, **groups):
    mcmc = host.run(host.BoundedMALA(model), warmup=20, draws=10)
    return to_inference_data(mcmc, log_likelihood=True, **groups)


def test_censored_rows_are_in_the_log_likelihood(host):
    def model():
        law = host.dist.Normal(normal(host, "mean", 0.0, 1.0), 1.0)
        with host.ppl.plate("seen", 3):
            host.ppl.sample("y", law, obs=host.array(Y))
        with host.ppl.plate("unseen", 2):
            host.ppl.factor("censored", host.xp.log(1 - law.cdf(host.array([1.0, 1.5]))))

    idata = exported(host, model)
    law = stats.norm(idata.posterior["mean"].values[..., None])
    np.testing.assert_allclose(idata.log_likelihood["y"], law.logpdf(Y), atol=1e-4)
    np.testing.assert_allclose(idata.log_likelihood["censored"], law.logsf([1, 1.5]), atol=1e-3)
    assert list(idata.observed_data) == ["y"]


def test_a_masked_placeholder_is_no_observation(host):
    def model():
        mean = normal(host, "mean", 0.0, 1.0)
        with host.ppl.plate("row", 3), host.mask(host.array([True, False, True])):
            host.ppl.sample("y", host.dist.Normal(mean, 1.0), obs=host.array([0.3, -999.0, 0.8]))

    idata = exported(host, model)
    np.testing.assert_allclose(idata.observed_data["y"], [0.3, np.nan, 0.8])
    assert (idata.log_likelihood["y"].values[..., 1] == 0).all()


def test_a_reparameterised_site_is_a_draw_and_not_data(host):
    def centred():
        host.ppl.sample(
            "y", host.dist.Normal(normal(host, "x", 5.0, 2.0), 1.0), obs=host.array(4.0)
        )

    idata = exported(host, host.handlers.reparam(centred, {"x": host.reparam.LocScaleReparam(0.0)}))
    assert list(idata.observed_data) == list(idata.log_likelihood) == ["y"]
    drawn = idata.posterior
    np.testing.assert_allclose(drawn["x"], 5 + 2 * drawn["x_decentered"], atol=1e-5)


def test_the_log_likelihood_sums_each_rows_discrete_site_out(host):
    idata = exported(host, discrete_mixture(host)[0])
    p, shift = (idata.posterior[name].values[..., None] for name in ("p", "shift"))
    expected = np.log(p * stats.norm.pdf(MIXED, shift) + (1 - p) * stats.norm.pdf(MIXED))
    np.testing.assert_allclose(idata.log_likelihood["y"], expected, atol=1e-4)
    assert "z" not in idata.posterior
