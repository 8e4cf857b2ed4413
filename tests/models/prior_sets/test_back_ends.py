"""``fit_priors`` gives the same answers for NumPyro and Pyro, and for nets of either library."""

import numpy as np
import pytest
from targets import assert_normal

from pp_bounded import evaluation as ev
from pp_bounded.models import GaussianPrior, fit_priors

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X = np.stack([RNG.random(60) < 0.7, RNG.normal(100, 15, 60)], 1).astype("f4")
NOISE = 6.0
Y = (X @ [6, 0.6] + RNG.normal(0, NOISE, 60)).astype("f4")
SEEN = np.arange(60) < 50
# The prior of the first slope is far narrower than the data, and 9 of their sds away.
PRIOR_MEAN, PRIOR_SD = np.array([-10.0, 0.0]), np.array([0.2, 5.0])


def regression(nets):
    def model(x, y=None, seen=True):
        school = nets.ppl.sample("school", nets.dist.Normal(0.0, 50.0))
        iq = nets.ppl.sample("iq", nets.dist.Normal(0.0, 5.0))
        with nets.ppl.plate("row", len(x)):
            fitted = nets.dist.Normal(school * x[:, 0] + iq * x[:, 1], NOISE)
            nets.ppl.sample("y", fitted.mask(seen), obs=y)

    return model


@pytest.fixture(scope="module")
def member(nets, quick_compilation):
    """Raw units, and placeholders under a mask."""
    x, y, seen = map(nets.xp.asarray, (X, np.where(SEEN, Y, np.float32(-999)), SEEN))
    return fit_priors(
        {"sure": {"school": nets.dist.Normal(-10.0, 0.2)}},
        *(x, y, seen),
        model=regression(nets),
        **nets.seed,
        num_warmup=100,
        num_samples=700,
        num_chains=2,
        prior_predictive=300,
        posterior_predictive=False,
        predict_at=(x[:2],),
        progress_bar=False,
    )["sure"]


def posterior(prior_sd):
    x, y = X[SEEN].astype(float), Y[SEEN]
    covariance = np.linalg.inv(x.T @ x / NOISE**2 + np.diag(prior_sd**-2))
    return covariance @ (x.T @ y / NOISE**2 + PRIOR_MEAN / prior_sd**2), covariance


def test_the_draws_and_predictions_are_the_posteriors(member):
    mean, covariance = posterior(PRIOR_SD)
    assert member["posterior"].attrs["converged"]
    for at, name in enumerate(["school", "iq"]):
        assert_normal(member["posterior"][name], mean[at], covariance[at, at] ** 0.5)
    sd = np.sqrt(X[0] @ covariance @ X[0] + NOISE**2)
    assert_normal(member["predictions"]["y"][..., 0], X[0] @ mean, sd)


def test_a_prior_too_narrow_to_move_is_named_with_what_the_data_say(member):
    mean, covariance = posterior(np.array([np.inf, 5.0]))
    check = ev.prior_conflict(member)
    row, sd = check.site_table.sel(site="school"), covariance[0, 0] ** 0.5
    assert check.sites == ("school",)
    # From a refit, whose draws are worth at least 1,000: four standard errors of each.
    assert row["data"].item() == pytest.approx(mean[0], abs=0.16 * sd)
    assert row["data_sd"].item() == pytest.approx(sd, rel=0.09)
    assert row["z"].item() == pytest.approx((mean[0] + 10) / np.hypot(sd, 0.2), rel=0.02)


def test_placeholders_under_a_mask_are_not_data(member):
    assert list(member["constant_data"].data_vars) == ["x"]
    np.testing.assert_array_equal(member["observed_data"]["y"].notnull(), SEEN)
    mean = ev.prior_conflict(member, "mean").table["observed"].item()
    assert mean == pytest.approx(Y[SEEN].mean(), rel=1e-5)
    assert not np.nan_to_num(member["log_likelihood"]["y"].values[..., ~SEEN]).any()


def test_a_net_is_trained_under_each_prior_and_the_layer_at_fault_is_named(nets):
    def apply(weights, x):
        return nets.xp.tanh(x @ weights["first"]) @ weights["second"]

    x = RNG.normal(size=(64, 2)).astype("f4")
    y = (3 * np.tanh(x[:, 0]) + 0.1 * RNG.normal(size=64)).astype("f4")
    weights = {"first": RNG.normal(size=(2, 4)), "second": RNG.normal(size=(4, 1))}
    model = nets.model(apply, weights, likelihood="gaussian", sigma=0.1)
    priors = {"wide": GaussianPrior(1.5), "narrow": GaussianPrior({"first": 1.5, "second": 0.02})}
    credal = fit_priors(
        priors, x, y, model=model, **nets.seed, options={"modes": 1}, predict_at=x[:20],
        num_warmup=20, num_samples=20, prior_predictive=200, progress_bar=False,
        method="langevin",
    )  # fmt: skip
    mean = credal["wide"]["predictions"]["mu"].mean(["chain", "draw"])
    np.testing.assert_allclose(mean, 3 * np.tanh(x[:20, 0]), atol=0.3)
    assert credal["wide"]["posterior_predictive"]["y"].shape[2:] == (64,)
    assert ev.prior_conflict(credal["wide"]).sites == ()
    assert ev.prior_conflict(credal["narrow"]).sites[0] == "second"


def test_a_small_nets_member_is_its_true_posterior_also_far_from_the_data(nets):
    x = np.linspace(-1, 1, 20, dtype="f4")[:, None]
    y, weights = 2 * x[:, 0], {"slope": np.zeros((1, 1))}
    model = nets.model(lambda w, x: x @ w["slope"], weights, likelihood="gaussian", sigma=1.0)
    bare = {"prior_predictive": False, "posterior_predictive": False, "progress_bar": False}
    priors = {"own": GaussianPrior(0.5)}
    member = fit_priors(priors, x, y, model=model, seed=0, predict_at=10 * x[-1:], **bare)["own"]
    precision = 0.5**-2 + np.sum(x**2)
    assert member["posterior"].attrs["exact"] == 1
    mean, sd = 10 * (y @ x[:, 0]) / precision, 10 * precision**-0.5
    assert_normal(member["predictions"]["mu"][..., 0], mean, sd)
