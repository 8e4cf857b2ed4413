import numpy as np
import pytest
from scipy import stats

from pp_bounded import evaluation as ev

RNG = np.random.default_rng(1)
X = np.c_[np.ones(434), RNG.random(434) < 0.8, RNG.normal(100, 15, 434)]
NAMES, NOISE = ["intercept", "school", "iq"], 18.0
Y = X @ [26, 6, 0.56] + NOISE * RNG.normal(size=434)


@pytest.fixture
def regression(rng, make_idata):
    """Exact draws of a linear model in raw units, with each coefficient's exact score."""

    def fit(mean, sd, y=Y, predictive=True):
        mean, sd = np.array(mean, float), np.array(sd, float)
        covariance = np.linalg.inv(np.diag(sd**-2) + X.T @ X / NOISE**2)
        center = covariance @ (mean / sd**2 + X.T @ y / NOISE**2)
        before = rng.normal(mean, sd, (1, 1000, 3))
        after = rng.multivariate_normal(center, covariance, (4, 1000))
        groups = {
            "prior": dict(zip(NAMES, np.moveaxis(before, -1, 0), strict=True)),
            "posterior": dict(zip(NAMES, np.moveaxis(after, -1, 0), strict=True)),
        }
        if predictive:
            groups["prior_predictive"] = {"y": rng.normal(before @ X.T, NOISE)}
            groups |= {"observed_data": {"y": y}, "constant_data": {"x": X[:, 1:]}}
        return make_idata(**groups), (center - mean) / np.sqrt(sd**2 - np.diag(covariance))

    return fit


def test_a_slope_that_the_statistics_miss_is_found_named_and_described(regression):
    idata, exact = regression([0, -10, 0], [1000, 2, 100])
    assert ev.prior_conflict(idata, ["mean", "spread", "association"]).verdict != "misplaced"
    check = ev.prior_conflict(idata)
    assert (check.verdict, check.sites, check.statistic) == (
        "misplaced",
        ("school",),
        "site school",
    )
    row = check.site_table.sel(site="school")
    # The prior's variance comes from 1,000 draws, and the score allows for that error.
    assert row["z"] == pytest.approx(exact[1], rel=0.15)
    assert row["data"] == pytest.approx(np.linalg.lstsq(X, Y)[0][1], abs=2.0)
    assert row["data_sd"] == pytest.approx(NOISE * np.linalg.inv(X.T @ X)[1, 1] ** 0.5, rel=0.2)
    assert "school: the prior expected -1" in repr(check)
    assert "the data say" in repr(check)


def test_data_from_the_prior_seldom_raise_an_alarm(regression, rng):
    mean, sd = [20, 5, 0.5], [10, 2, 0.1]
    alarms = 0
    for _ in range(200):
        y = rng.normal(X @ rng.normal(mean, sd), NOISE)
        alarms += ev.prior_conflict(regression(mean, sd, y, False)[0], "sites").p_value <= 0.2
    assert stats.binom.ppf(0.001, 200, 0.1) <= alarms <= stats.binom.ppf(0.999, 200, 0.2)


def test_a_site_that_only_makes_up_for_the_wrong_one_is_not_named(regression):
    idata, exact = regression([26, -30, 0.56], [5, 1.5, 0.05])
    assert abs(exact[0]) > 3
    assert ev.prior_conflict(idata, "sites").sites == ("school",)


def check(make_idata, prior, posterior):
    return ev.prior_conflict(make_idata(prior=prior, posterior=posterior), "sites")


@pytest.mark.parametrize(
    ("prior", "value", "named"),
    [
        (stats.halfnorm(scale=1000), 0.1, False),
        (stats.halfnorm(), 5, True),
        (stats.halfcauchy(), 10, False),
        (stats.lognorm(0.5), 0.1, True),
        (stats.gamma(20), 5, True),
        (stats.beta(20, 5), 0.3, True),
        (stats.beta(2, 2), 0.7, False),
        (stats.t(3), 2.5, False),
    ],
)
def test_a_site_is_judged_on_its_priors_own_scale(make_idata, rng, prior, value, named):
    before, after = prior.rvs((1, 1000), rng), value * rng.normal(1, 0.02, (2, 500))
    found = check(make_idata, {"a": before}, {"a": after})
    assert bool(found.sites) == named
    # Beyond its draws, a prior's pull is not known.
    expected = value if before.min() < value < before.max() else np.nan
    assert found.site_table["data"].item() == pytest.approx(expected, rel=0.05, nan_ok=True)


def test_sites_that_the_data_do_not_inform_raise_no_alarm(make_idata, rng, autoregressive):
    before, after = rng.normal(size=(1, 1000, 60)), autoregressive(0.9, (2, 300, 60))
    assert check(make_idata, {"a": before}, {"a": after}).p_value > 0.5


def test_groups_are_not_blamed_for_their_misplaced_mean(make_idata, rng):
    mean = rng.normal(size=(1, 1000))
    prior = {"mean": mean, "group": rng.normal(mean[..., None], 0.5, (1, 1000, 8))}
    after = rng.normal(6, 0.2, (2, 500))
    posterior = {"mean": after, "group": rng.normal(rng.normal(6, 0.5, 8), 0.1, (2, 500, 8))}
    assert check(make_idata, prior, posterior).sites == ("mean",)


def test_groups_are_not_blamed_for_their_misplaced_scale(make_idata, rng):
    mean, scale = rng.normal(0, 2, (1, 1000)), abs(rng.normal(0, 0.05, (1, 1000)))
    groups = rng.normal(mean[..., None], scale[..., None], (1, 1000, 8))
    after = rng.normal([0, 0, 0, 0, 0, 0, 0, 9], 0.1, (2, 500, 8))
    posterior = {"scale": rng.normal(0.3, 0.02, (2, 500)), "group": after}
    assert check(make_idata, {"scale": scale, "group": groups}, posterior).sites == ("scale",)


def test_a_nets_layer_is_named_for_weights_that_are_too_large_but_not_too_small(make_idata, rng):
    shapes = {"first.kernel": (20, 30), "first.bias": (30,), "last.kernel": (30, 2)}
    prior = {name: rng.normal(size=(1, 1000, *shape)) for name, shape in shapes.items()}
    posterior = {
        name: rng.normal(0, 0.1 if "first" in name else 2, (3, 1, *shape))
        + rng.normal(0, 0.01, (3, 10, *shape))
        for name, shape in shapes.items()
    }
    assert check(make_idata, prior, posterior).sites == ("last",)


@pytest.mark.parametrize(
    ("exact", "width", "named"), [(1, 1.05, True), (0, 1.05, False), (0, 2, True)]
)
def test_an_approximate_chains_bias_in_a_large_layer_is_no_conflict(
    make_idata, rng, exact, width, named
):
    before, after = rng.normal(size=(1, 200, 10_000)), rng.normal(0, width, (2, 10, 10_000))
    idata = make_idata(prior={"first.kernel": before}, posterior={"first.kernel": after})
    idata["posterior"].attrs["exact"] = exact
    assert bool(ev.prior_conflict(idata, "sites").sites) == named


def test_placeholders_under_a_mask_change_nothing(make_idata, rng):
    x = np.linspace(-1, 1, 30)
    simulated = rng.normal(rng.normal(size=(1, 999, 1)) * x)
    y, kept = rng.normal(x), np.arange(30) % 3 > 0
    clean = ev.prior_conflict(simulated[..., kept], y=y[kept], x=x[kept])
    idata = make_idata(
        prior_predictive={"y": np.where(kept, simulated, np.nan)},
        observed_data={"y": np.where(kept, y, np.nan)},
        constant_data={"x": np.where(kept, x, np.nan)},
    )
    assert ev.prior_conflict(idata).table.equals(clean.table)
    masked = np.ma.array(np.where(kept, y, -999), mask=~kept)
    assert ev.prior_conflict(simulated, y=masked, x=x).table.equals(clean.table)


def test_each_column_has_its_own_mask(rng):
    y = np.ma.array([[1.0, 99], [2, 4], [99, 6], [6, 99]], mask=[[0, 1], [0, 0], [1, 0], [0, 1]])
    found = ev.prior_conflict(rng.normal(size=(1, 99, 4, 2)), ["mean", np.max], y=y)
    assert found.table["observed"].values.tolist() == [3, 5, 6]
