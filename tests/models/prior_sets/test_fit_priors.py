from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.stats import chi2, norm
from targets import assert_mean, assert_normal

from pp_bounded import add_groups, with_priors
from pp_bounded import evaluation as ev
from pp_bounded.models import MLP, ConflictingPrior, GaussianPrior, as_model, fit_priors
from pp_bounded.models._prior_sets.fitting import Fitting

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
X, NEW_X = np.linspace(-1, 1, 20), np.linspace(-4, 4, 17)
Y = 2 * X + np.random.default_rng(0).normal(size=20)
MOMENTS = {"wrong": (-2.0, 0.2), "right": (2.0, 1.0)}
PRIORS = {name: {"slope": dist.Normal(*moments)} for name, moments in MOMENTS.items()}
BARE = {"prior_predictive": False, "posterior_predictive": False}


def line(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(slope * x), obs=y)


def exact(mean, sd):
    precision = sd**-2 + X @ X
    return (mean / sd**2 + X @ Y) / precision, precision**-0.5


def fit(priors, *args, **options):
    options = {"model": line, "key": KEY, "progress_bar": False} | options
    return fit_priors(priors, *(args or (X, Y)), **options)


@pytest.fixture(scope="module")
def credal(quick_compilation):
    return fit(PRIORS | {"again": PRIORS["right"]}, predict_at=(NEW_X,))


@pytest.mark.parametrize("name", MOMENTS)
def test_each_member_has_its_own_prior_posterior_and_predictives(credal, name):
    member, (mean, sd) = credal[name], exact(*MOMENTS[name])
    assert member["posterior"].attrs["converged"]
    assert_normal(member["posterior"]["slope"], mean, sd)
    assert_normal(member["prior"]["slope"], *MOMENTS[name])
    prior_mean, prior_sd = MOMENTS[name]
    assert_normal(member["prior_predictive"]["y"][..., -1], prior_mean, np.hypot(prior_sd, 1))
    assert_normal(member["posterior_predictive"]["y"][..., -1], mean, np.hypot(sd, 1))
    assert_normal(member["predictions"]["y"][..., -1], 4 * mean, np.hypot(4 * sd, 1))


def test_the_check_finds_and_names_a_wrong_slope(credal):
    check = ev.prior_conflict(credal["wrong"])
    assert (check.verdict, check.sites) == ("misplaced", ("slope",))
    assert ev.prior_conflict(credal["wrong"], "association").verdict == "misplaced"
    assert ev.prior_conflict(credal["right"]).verdict == "compatible"


def test_one_prior_under_two_names_does_not_disagree_with_itself(credal):
    def verdict(*names):
        table = ev.compare_priors({name: credal[name] for name in names})
        return table.loc[("slope", "union"), "verdict"]

    assert verdict("right", "again") == "priors agree"
    assert verdict("right", "wrong") == "priors differ"


def test_members_hold_the_densities_that_power_scaling_reads(credal):
    member = credal["wrong"]
    slope = member["posterior"]["slope"].values
    expected = norm.logpdf(slope, *MOMENTS["wrong"]), norm.logpdf(Y, slope[..., None] * X)
    np.testing.assert_allclose(member["log_prior"]["slope"], expected[0], atol=1e-4)
    np.testing.assert_allclose(member["log_likelihood"]["y"], expected[1], atol=1e-4)


def test_members_that_have_not_converged_are_named():
    short = {"num_warmup": 5, "num_samples": 10, "options": {"max_samples": 10}}
    with pytest.warns(UserWarning, match=r"\['own'\] have not converged"):
        credal = fit({"own": {}}, **short, **BARE)
    assert credal.unconverged == ("own",)


def test_a_replaced_prior_is_not_taken_for_the_models_own_after_the_fit(credal):
    with pytest.raises(ValueError, match=r"other priors for \['slope'\].*with_priors"):
        add_groups(line, credal, X, Y, log_prior=True)
    again = add_groups(with_priors(line, PRIORS["wrong"]), credal["wrong"], X, Y, log_prior=True)
    assert again["log_prior"].equals(credal["wrong"]["log_prior"])


def test_adding_a_prior_keeps_the_others_and_gives_the_same_member_as_one_call(credal):
    first = ev.CredalSet({"wrong": credal["wrong"]})
    shown = {"method": "auto", "thinning": 1, "key": None, "seed": 0}
    grown = fit({"right": PRIORS["right"]}, extend=first, **shown, **BARE)
    assert list(grown) == ["wrong", "right"]
    assert grown["wrong"] is credal["wrong"]
    assert grown["right"]["posterior"]["slope"].equals(credal["right"]["posterior"]["slope"])


@pytest.mark.filterwarnings("error:subsample_size")
def test_nuts_fits_named_models_and_takes_all_rows_of_a_subsampled_one():
    def batched(x, y):
        slope = numpyro.sample("slope", dist.Normal(*MOMENTS["wrong"]))
        with numpyro.plate("row", len(x), subsample_size=5) as rows:
            numpyro.sample("y", dist.Normal(slope * jax.numpy.asarray(x)[rows]), obs=y[rows])

    member = fit({"own": batched}, X, jax.numpy.asarray(Y), model=None, method="nuts", **BARE)
    assert_normal(member["own"]["posterior"]["slope"], *exact(*MOMENTS["wrong"]))


def test_a_member_that_the_wall_truncates_is_named():
    with pytest.warns(UserWarning, match=r"wall truncates the members \['right'\]"):
        credal = fit(
            {"right": PRIORS["right"]},
            options={"beta": 1.0, "num_steps": 1},
            **BARE,
        )
    assert credal.truncated == ("right",)
    assert credal["right"]["posterior"].attrs["exact"] == 0
    mean, sd = exact(*MOMENTS["right"])
    z = (credal["right"]["posterior"]["slope"].values - mean) / sd
    assert_normal(z, 0, 0.2911**0.5)


def test_under_vi_a_conflicting_prior_on_a_net_is_flagged_and_the_union_restores_coverage():
    model = as_model(MLP([1, 1], key=KEY), likelihood="gaussian", sigma=1.0, batch_size=10)
    wide = GaussianPrior(2.0)
    priors = {"wide": wide, "wrong": ConflictingPrior(wide, shift=-1, narrowing=10)}
    credal = fit(priors, model=model, method="vi", predict_at=NEW_X, num_samples=200)
    # The inputs are centred, so the slope and the intercept are independent.
    found, (mean, sd) = credal["wrong"]["variational"]["output.kernel"].values, exact(-2.0, 0.2)
    # Four times the noise that 5,000 one-draw gradients leave.
    assert found[0].item() == pytest.approx(mean, abs=0.2 * sd)
    assert found[1].item() == pytest.approx(sd, rel=0.12)
    assert ev.prior_conflict(credal["wrong"]).p_value < 0.01
    assert ev.prior_conflict(credal["wide"]).verdict == "compatible"

    def coverage(region):
        mass = norm.cdf(np.asarray(region.intervals) - 2 * NEW_X[:, None, None])
        return np.nansum(np.diff(mass), axis=1).mean()

    union = ev.ihdr(credal)
    assert coverage(union.members["wrong"]) < 0.5
    assert coverage(union) >= 0.95


def other_plate(x, y):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("case", len(x)):
        numpyro.sample("y", dist.Normal(slope * x), obs=y)


def other_data(x, y):
    line(x, y + 1)


@pytest.mark.parametrize(
    ("priors", "options", "error", "message"),
    [
        ({}, {}, ValueError, "empty"),
        ([line], {}, TypeError, "name → prior"),
        ({"a": {"slop": dist.Normal()}}, {}, ValueError, r"\['slop'\].*\['slope'\]"),
        ({"a": {"y": dist.Normal()}}, {}, ValueError, "no latent sites"),
        ({"a": {"slope": dist.Normal(np.zeros(3))}}, {}, ValueError, "batch shape"),
        ({"a": dist.Normal()}, {}, TypeError, "dict of site"),
        ({"a": GaussianPrior()}, {}, TypeError, "as_model"),
        (PRIORS, {"model": None}, ValueError, "model="),
        ({"a": line}, {}, ValueError, "leave model out"),
        ({"a": {}, "b": other_data}, {}, ValueError, "members 'a' and 'b' differ"),
        ({"a": {}, "b": other_plate}, {}, ValueError, "'row'.*'case'"),
        (PRIORS, {"method": "laplace"}, ValueError, "bounded_mala"),
        (PRIORS, {"method": "vi", "num_warmup": 10}, ValueError, "num_warmup cannot apply"),
        (PRIORS, {"method": "vi", "options": {"beta": 1}}, TypeError, "no options"),
        (PRIORS, {"method": "langevin"}, ValueError, "for nets"),
        (PRIORS, {"draws": 10}, TypeError, "num_samples= in place of draws="),
        (PRIORS, {"seed": 0}, TypeError, "one of them"),
        (PRIORS, {"key": None}, TypeError, "one of them"),
        (PRIORS, {"predict_at": NEW_X}, TypeError, "tuple"),
    ],
)
def test_bad_input_is_refused_before_any_fit(priors, options, error, message, monkeypatch):
    monkeypatch.delattr("pp_bounded.models._prior_sets.fitting.Fitting.job")
    with pytest.raises(error, match=message):
        fit(priors, **options)


def test_a_set_is_extended_only_by_new_names_on_the_same_data(credal):
    with pytest.raises(ValueError, match="already has"):
        fit(PRIORS, extend=credal)
    with pytest.raises(ValueError, match=r"differ.*constant_data"):
        fit({"new": {}}, 2 * X, Y, extend=credal)


def test_what_the_data_say_of_a_scale_is_what_its_likelihood_says():
    def model(y):
        numpyro.sample("y", dist.Normal(0, numpyro.sample("sd", dist.HalfNormal(1))), obs=y)

    y = 11 * norm.ppf(np.arange(0.5, 50) / 50)
    member = fit({"own": {}}, y, model=model, posterior_predictive=False)["own"]
    assert member["posterior"]["sd"].mean() < 8
    row = ev.prior_conflict(member).site_table.sel(site="sd")
    # Under a flat prior, Σy²/sd² is χ² with 49 degrees of freedom. The median's error is 0.05.
    assert row["data"].item() == pytest.approx(np.sqrt(y @ y / chi2(49).median()), abs=0.2)
    assert row["data_sd"].item() == pytest.approx(1.12, rel=0.15)


def test_the_end_of_a_priors_range_is_not_passed_off_as_what_the_data_say():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Uniform(3, 5))), obs=y)

    member = fit({"own": {}}, norm.ppf(np.arange(0.5, 20) / 20), model=model)["own"]
    check = ev.prior_conflict(member)
    assert check.sites == ("mean",)
    assert np.isnan(check.site_table.sel(site="mean")["data"].item())


def test_a_fit_stands_though_it_would_be_improper_without_the_prior_at_fault():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal(1, 1))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.InverseGamma(5, 5))), obs=y)

    member = fit({"own": {}}, np.full(40, 1.5), model=model)["own"]
    assert ev.prior_conflict(member).sites == ("sd",)


def test_a_stopped_call_goes_on_in_a_worker_to_the_same_members(credal, tmp_path, monkeypatch):
    made, member = [], Fitting._member

    def stopping(fitting, name, folder):
        made.append(name)
        if len(made) == 2:
            raise KeyboardInterrupt
        return member(fitting, name, folder)

    monkeypatch.setattr(Fitting, "_member", stopping)
    with pytest.raises(KeyboardInterrupt):
        fit(PRIORS, checkpoint=tmp_path, **BARE)
    with pytest.raises(ValueError, match="differs in the model under the prior 'right'"):
        fit(PRIORS | {"right": {"slope": dist.Normal(2, 1.1)}}, checkpoint=tmp_path, **BARE)
    with ThreadPoolExecutor(1) as threads:
        resumed = fit(PRIORS, checkpoint=tmp_path, executor=threads, **BARE)
    assert made == ["wrong", "right", "right"]
    for name, found in resumed.items():
        np.testing.assert_array_equal(
            found["posterior"]["slope"], credal[name]["posterior"]["slope"]
        )


@pytest.mark.parametrize("kind", ["Binomial", "Multinomial"])
def test_counts_that_numpyro_cannot_draw_are_fitted_and_lack_only_their_predictives(kind):
    def model(counts):
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(2)))
        given = (shares, counts) if kind == "Multinomial" else (shares[0], counts[:, 0])
        numpyro.sample("y", getattr(dist, kind)(counts.sum(axis=1), given[0]), obs=given[1])

    counts = jax.numpy.array([[300.0, 600], [100, 200]])
    member = fit({"own": model}, counts, model=None)["own"]
    assert_mean(member["posterior"]["shares"].values[..., 0], 401 / 1202)
    with pytest.raises(ValueError, match=r"'y' cannot be drawn from.*integer.*total_count_max"):
        add_groups(model, member, counts, posterior_predictive=True, seed=0)
