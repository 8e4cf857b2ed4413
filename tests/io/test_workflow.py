"""What is added before and after a fit, under either host, against closed forms."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from targets import assert_normal

import pp_bounded as ppb
from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import assemble, groups_of

RNG = np.random.default_rng(0)
X = np.linspace(-1, 1, 12)
Y = 2 * X + RNG.normal(size=12)


def fit_of(**draws):
    """Inference data from draws laid out (draw, ...), as another sampler might give it."""
    arrays = {
        name: (["chain", "draw", *(f"{name}_{n}" for n in range(np.ndim(v) - 1))], np.float32([v]))
        for name, v in draws.items()
    }
    return assemble({"posterior": xr.Dataset(arrays)})


def line_in(h, prior=None):
    def line(x, y=None):
        slope = h.ppl.sample("slope", prior or h.dist.Normal(0.0, 3.0))
        with h.ppl.plate("row", len(x)):
            mu = h.ppl.deterministic("mu", slope * x)
            h.ppl.sample("y", h.dist.Normal(mu, 1.0), obs=y)

    return line


def hierarchy_in(h):
    def hierarchy(group, count, y=None):
        tau = h.ppl.sample("tau", h.dist.HalfNormal(0.3))
        with h.ppl.plate("groups", count):
            offset = h.ppl.sample("offset", h.dist.Normal(0.0, 1.0))
        with h.ppl.plate("row", len(group)):
            h.ppl.sample("y", h.dist.Normal(tau * offset[group], 0.1), obs=y)

    return hierarchy


def test_a_prior_is_drawn_and_checked_with_no_fit(host):
    data = host.array(X), host.array(Y)
    prior = ppb.sample_prior(line_in(host), *data, seed=0, num_samples=500)
    assert set(groups_of(prior)) == {"prior", "prior_predictive", "observed_data", "constant_data"}
    assert_normal(prior["prior_predictive"]["y"][..., -1], 0, 10**0.5)
    drawn = prior["prior"]
    np.testing.assert_allclose(drawn["mu"][..., -1], drawn["slope"])
    assert ev.prior_conflict(prior).verdict == "compatible"
    wrong = ppb.with_priors(line_in(host), {"slope": host.dist.Normal(-2.0, 0.2)})
    check = ev.prior_conflict(ppb.sample_prior(wrong, *data, seed=0, num_samples=200))
    assert (check.verdict, check.statistic) == ("misplaced", "association")


def test_groups_and_predictions_are_added_to_a_fit_and_to_a_set(host):
    slope, model, data = RNG.normal(2, 0.5, 500), line_in(host), (host.array(X), host.array(Y))
    wanted = {"log_likelihood": True, "posterior_predictive": True, "seed": 0}
    fit = ppb.add_groups(model, fit_of(slope=slope), *data, **wanted)
    expected = stats.norm.logpdf(Y, slope[:, None] * X)
    np.testing.assert_allclose(fit["log_likelihood"]["y"][0], expected, atol=1e-4)
    assert_normal(fit["posterior_predictive"]["y"][0, :, -1:].T - slope, 0, 1)
    new = host.array([4.0, 0.0])
    (found,) = ppb.predict(model, ev.CredalSet({"a": fit}), new, seed=0).values()
    assert list(found["predictions"]) == ["y"]
    assert_normal(found["predictions"]["y"][..., 0] - 4 * slope, 0, 1)
    means = ppb.predict(model, fit, new, seed=0, var_names=["mu"])["predictions"]["mu"]
    np.testing.assert_allclose(means[0, :, 0], 4 * slope, rtol=1e-5)
    with pytest.raises(ValueError, match="other observations"):
        ppb.add_groups(model, fit, data[0], data[1] + 1)
    with pytest.raises(TypeError, match="seed= in place of random_seed="):
        ppb.predict(model, fit, new, random_seed=0)


def test_a_new_group_is_drawn_from_the_hierarchy_and_an_old_one_keeps_its_value(host):
    fit = fit_of(tau=np.full(400, 2.0), offset=np.tile([1.0, -3.0], (400, 1)))
    model, group = hierarchy_in(host), host.array([1, 2, 2, 1, 0])
    y = ppb.predict(model, fit, group, 3, seed=0)["predictions"]["y"]
    assert_normal(y[..., 0], -6, 0.1)
    assert_normal(y[..., 1], 0, np.hypot(2, 0.1))
    assert_normal(y[..., 1] - y[..., 2], 0, 0.1 * 2**0.5)
    anew = ppb.predict(model, fit, group, 3, seed=0, redraw=["groups"])["predictions"]["y"]
    assert_normal(anew[..., 0], 0, np.hypot(2, 0.1))
    with pytest.raises(ValueError, match=r"shape \(2,\), and now has \(1,\)"):
        ppb.predict(model, fit, 0 * group, 1, seed=0)


def test_a_latent_site_for_each_row_is_not_carried_to_new_rows_unasked(host):
    def model(count):
        mean = host.ppl.sample("mean", host.dist.Normal(0.0, 1.0))
        with host.ppl.plate("row", count):
            own = host.ppl.sample("own", host.dist.Normal(mean, 1.0))
            host.ppl.sample("y", host.dist.Normal(own, 0.01))

    fit = fit_of(mean=np.zeros(5), own=np.full((5, 2), 50.0))
    with pytest.raises(ValueError, match=r"redraw=\['own'\]"):
        ppb.predict(model, fit, 2, seed=0)
    forecast = ppb.predict(model, fit, 3, seed=0, redraw=[])["predictions"]["y"].values
    assert (np.abs(forecast - [50, 50, 0]) < 6).all()


def test_scaled_observations_count_as_often_as_their_scale_says(host):
    values, counts = np.arange(10.0), np.rint(1000 * stats.poisson(1.5).pmf(np.arange(10))) + 1

    def model(y, counts):
        rate = host.ppl.sample("rate", host.dist.LogNormal(0.4, 0.1))
        with host.ppl.plate("row", len(y)), host.handlers.scale(scale=counts):
            host.ppl.sample("y", host.dist.Poisson(rate), obs=y)

    data, wanted = (host.array(values), host.array(counts)), {"log_likelihood": True, "seed": 0}
    fit = fit_of(rate=RNG.normal(1.5, 0.04, 200))
    fit = ppb.add_groups(model, fit, *data, prior_predictive=300, **wanted)
    expected = counts * stats.poisson.logpmf(values, fit["posterior"]["rate"][0, 0].item())
    np.testing.assert_allclose(fit["log_likelihood"]["y"][0, 0], expected, rtol=1e-4)
    check = ev.prior_conflict(fit, ["mean", np.median, "sites"])
    assert check.verdict == "compatible"
    assert check.table["observed"][:2].values == pytest.approx([values @ counts / counts.sum(), 1])
    assert ev.prior_conflict(fit).verdict == "compatible"


def test_a_scale_is_kept_apart_from_that_of_a_subsampled_plate(host):
    def model(y):
        mean = host.ppl.sample("mean", host.dist.Normal(0.0, 1.0))
        with host.ppl.plate("row", 12, subsample_size=5) as rows, host.handlers.scale(scale=3.0):
            host.ppl.sample("y", host.dist.Normal(mean, 1.0), obs=y[rows])

    fit = ppb.add_groups(model, fit_of(mean=[0.5]), host.array(Y), log_likelihood=True)
    expected = 3 * stats.norm.logpdf(Y, 0.5)
    np.testing.assert_allclose(fit["log_likelihood"]["y"][0, 0], expected, rtol=1e-5)
    np.testing.assert_allclose(fit["observed_data"]["y_scale"], 3, rtol=1e-6)


def test_a_non_centred_hierarchy_blames_its_scale_and_not_its_offsets(host):
    effects, grid = 3 * stats.norm.ppf(np.arange(0.5, 20) / 20), np.linspace(0.01, 5, 2000)
    # The scale's marginal posterior, by quadrature, and the effects' given it.
    density = stats.norm.logpdf(effects, 0, np.hypot(grid, 0.1)[:, None]).sum(1) - grid**2 / 0.18
    tau = RNG.choice(grid, 1000, p=np.exp(density) / np.exp(density).sum())[:, None]
    share = tau**2 / (tau**2 + 0.01)
    fit = fit_of(tau=tau[:, 0], offset=RNG.normal(share * effects, 0.1 * share**0.5) / tau)
    data = host.array(np.arange(20)), 20, host.array(effects)
    fit = ppb.add_groups(hierarchy_in(host), fit, *data, prior_predictive=400, seed=0)
    check = ev.prior_conflict(fit)
    assert check.site_table["p_value"].sel(site="offset") < 0.001
    assert check.sites == ("tau",)
    # The data say 3, and the posterior is near 2.
    assert np.isnan(check.site_table["data"].sel(site="tau"))


def test_offsets_that_all_lean_one_way_are_put_down_to_their_mean(host):
    def model(y):
        mean = host.ppl.sample("mean", host.dist.Normal(0.0, 0.01))
        tau = host.ppl.sample("tau", host.dist.LogNormal(0.0, 0.01))
        with host.ppl.plate("groups", len(y)):
            offset = host.ppl.sample("offset", host.dist.Normal(0.0, 1.0))
            host.ppl.sample("y", host.dist.Normal(mean + tau * offset, 0.1), obs=y)

    y, (mean, tau) = 1.5 + 0.3 * X, RNG.normal([0, 1], 0.01, (300, 2)).T
    fit = fit_of(mean=mean, tau=tau, offset=RNG.normal(y, 0.1, (300, 12)))
    fit = ppb.add_groups(model, fit, host.array(y), prior_predictive=300, seed=0)
    assert ev.prior_conflict(fit).sites == ("mean",)


def test_flat_overflowing_and_empty_sites_leave_the_others_checked(host):
    def model(x, y, flat):
        wide = host.dist.Normal(0.0, 1.0).mask(False) if flat else host.dist.Normal(0.0, 10.0)
        level = host.ppl.sample("level", wide)
        none = host.ppl.sample("none", host.dist.Normal(0.0, 1.0).expand([0]).to_event(1))
        slope = host.ppl.sample("slope", host.dist.Normal(-2.0, 0.5))
        precision = host.ppl.sample("precision", host.dist.Gamma(0.001, 0.001))
        fitted = level + none.sum() + slope * x
        host.ppl.sample("y", host.dist.Normal(fitted, precision**-0.5).to_event(1), obs=y)

    draws = {
        n: RNG.normal(m, 0.2, 300) for n, m in {"level": 0, "slope": 1, "precision": 2}.items()
    }
    fit, data = fit_of(**draws, none=np.zeros((300, 0))), (host.array(X), host.array(Y))
    check = ev.prior_conflict(
        ppb.add_groups(model, fit, *data, False, prior_predictive=300, seed=0)
    )
    assert (check.sites, list(check.skipped)) == (("slope",), ["precision"])
    with pytest.warns(UserWarning, match=r"lacks \['level'\]"):
        flat = ppb.add_groups(model, fit, *data, True, prior_predictive=300, seed=0)
    check = ev.prior_conflict(flat)
    assert (check.sites, list(check.skipped)) == (("slope",), ["level", "precision", "y"])
    assert "Not checked: 'level'" in repr(check)
    assert "not checked: level" in ev.compare_priors({"a": flat}).iloc[0]["verdict"]
