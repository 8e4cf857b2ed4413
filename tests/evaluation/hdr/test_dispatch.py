import ml_dtypes
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from pp_bounded import evaluation as ev

Z = 1.959964


def test_a_union_keeps_its_gap():
    region = ev.ihdr([stats.norm(0), stats.norm(5)])
    assert_allclose(region.intervals, [[-Z, Z], [3.040036, 6.959964]], atol=1e-4)
    assert region.width == pytest.approx(4 * Z, abs=1e-3)
    assert region.contains(2.5) is False


def test_overlapping_regions_join():
    assert_allclose(ev.ihdr([[0.0], [1.0]], sigma=1).intervals, [[-Z, 2.959964]], atol=1e-4)


def test_inference_data_is_read_as_density_draws_or_labels(rng, make_idata):
    mu = rng.normal(size=(1, 4000, 1))
    idata = make_idata(predictions={"mu": mu, "sigma": np.full((1, 4000), np.sqrt(3))})
    assert ev.hdr(idata).width.item() == pytest.approx(4 * Z, rel=0.02)
    assert ev.hdr(idata, var_name="mu").width.item() == pytest.approx(2 * Z, rel=0.06)
    sampled = make_idata(posterior={"theta": 9 * mu}, posterior_predictive={"y": mu})
    assert ev.hdr(sampled).width.item() == pytest.approx(2 * Z, rel=0.06)
    assert ev.hdr(sampled, group="posterior").width.item() == pytest.approx(18 * Z, rel=0.06)
    probs = np.array([[[[0.9, 0.1, 0.0]]], [[[0.0, 0.1, 0.9]]]])
    classifier = make_idata(predictions={"probs": probs}, weight=[0.05, 0.95])
    assert ev.hdr(classifier, 0.9).labels == [[1, 2]]


def test_a_label_set_stops_as_soon_as_it_reaches_prob():
    assert ev.label_set([[[0.1, 0.7, 0.2]]], 0.9).labels == [1, 2]


def test_union_of_label_sets_reports_its_lower_probability(hull):
    union = ev.ihdr([ev.label_set(member, 0.85) for member in hull], 0.85)
    assert [member.labels for member in union.members.values()] == [[0, 1], [0, 1], [0, 2]]
    assert union.labels == [0, 1, 2]
    assert union.mass.item() == pytest.approx(0.97)
    assert union.disagreement == pytest.approx(2 / 3)


def test_a_conflicting_prior_is_flagged_and_the_union_restores_coverage(rng, make_idata):
    """Conjugate regression through the origin with true slope 2 and unit noise."""
    x, new_x = np.linspace(-1, 1, 20), rng.uniform(-3, 3, 400)
    y = 2 * x + rng.normal(size=20)
    members = {}
    for name, (mean, sd) in {"wrong": (-2.0, 0.1), "right": (2.0, 1.0)}.items():
        precision = sd**-2 + x @ x
        slope = rng.normal((mean / sd**2 + x @ y) / precision, precision**-0.5, (1, 50, 1))
        members[name] = make_idata(
            predictions={"mu": slope * new_x, "sigma": np.ones((1, 50))},
            prior_predictive={"y": rng.normal(rng.normal(mean, sd, (1, 999, 1)) * x)},
            observed_data={"y": y},
            constant_data={"x": x},
        )
    assert ev.prior_conflict(members["wrong"]).p_value < 0.01
    assert ev.prior_conflict(members["right"]).p_value > 0.01
    union = ev.ihdr(ev.CredalSet(members))

    def exact_coverage(region):
        ends = region.intervals.values - 2 * new_x[:, None, None]
        return np.nansum(np.diff(stats.norm.cdf(ends))) / len(new_x)

    assert exact_coverage(union.members["wrong"]) < 0.5
    assert exact_coverage(union) >= 0.95


DRAWS = np.linspace(0, 1, 100)


@pytest.mark.parametrize(
    ("draws", "options", "message"),
    [
        (DRAWS, {"prob": 95}, "between 0 and 1"),
        (DRAWS, {"prob": 0}, "between 0 and 1"),
        (DRAWS, {"prob": np.nan}, "between 0 and 1"),
        (DRAWS[:10], {}, "at least 20"),
        (DRAWS, {"prob": 0.999}, "at least 1000"),
        (np.append(DRAWS, np.nan), {}, "NaN"),
        (DRAWS, {"bounds": (0.5, 1)}, "outside bounds"),
        (DRAWS, {"bounds": (1, 0)}, "lower < upper"),
        (DRAWS, {"weights": [1, 2]}, "one per chain"),
        (DRAWS, {"var_name": "y"}, "var_name applies only"),
        (DRAWS, {"group": "prior"}, "group applies only"),
        (stats.norm(), {"sigma": 1}, "sigma cannot apply"),
        (stats.norm([0, 1]), {}, "one univariate"),
    ],
)
def test_bad_input_is_refused(draws, options, message):
    with pytest.raises(ValueError, match=message):
        ev.hdr(draws, **options)


def test_a_union_needs_members_with_the_same_inputs_and_prob():
    a = xr.DataArray([[0.0, 1.0]], dims=["draw", "input"], coords={"input": [0, 1]})
    with pytest.raises(ValueError, match="empty"):
        ev.ihdr([])
    for other in (a.assign_coords(input=[0, 2]), a[:, :1]):
        with pytest.raises(ValueError, match="inputs of members '0' and '1' differ"):
            ev.ihdr([a, other], sigma=1)
    with pytest.raises(ValueError, match=r"prob=0\.5"):
        ev.ihdr([ev.hdr(DRAWS, 0.5)])


# Even quantiles, because 6 and 18 are too nearly equally likely for random draws to rank them.
POISSON = stats.poisson.ppf((np.arange(200_000) + 0.5) / 200_000, 12)


@pytest.mark.parametrize("dtype", [int, np.float32, float])
def test_counts_have_one_region_whatever_their_type(dtype):
    counts = POISSON.astype(dtype)
    assert ev.hdr(counts, 0.9).intervals.tolist() == [[7, 18]]


def test_counts_and_real_values_may_stand_side_by_side(rng):
    # In float32, values of this size are all whole, but they are no counts.
    columns = [rng.normal(1e9, 1e7, 200_000), POISSON]
    region = ev.hdr(np.stack(columns, -1, dtype="f4")[None], 0.9).intervals.values[:, 0]
    assert (region[0] - 1e9) / 1e7 == pytest.approx([-1.645, 1.645], abs=0.05)
    assert region[1].tolist() == [7, 18]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "tensor"])
def test_label_sets_follow_the_precision_of_the_probabilities(rng, dtype):
    def typed(values):
        if dtype == "tensor":
            torch = pytest.importorskip("torch", reason="needs the pyro extra")
            return torch.tensor(values, dtype=torch.bfloat16, requires_grad=True)
        return np.array(values).astype(getattr(ml_dtypes, dtype, dtype))

    probs = typed([[[0.9, 0.06, 0.04]]])
    assert ev.label_set(probs, 0.9).labels == [0]
    assert ev.credal_label_set([probs, probs], 0.9).labels == [0]
    assert ev.label_set(probs, 0.905).labels == [0, 1]
    assert ev.entropy(typed(rng.dirichlet(np.ones(10), (1, 50, 20)))).total.shape == (20,)
    with pytest.raises(ValueError, match="sum to one"):
        ev.label_set(typed([[[0.9, 0.1, 0.1]]]))


@pytest.mark.parametrize("form", [np.ma.masked_invalid, lambda y: xr.DataArray(y, dims="dim_0")])
def test_masked_observations_count_in_no_score(form):
    y, mu = form(np.array([0.0, np.nan, 3.0])), np.zeros((1, 1, 3))
    assert ev.hdr(mu, sigma=1).coverage(y) == 0.5
    assert ev.regression_metrics(mu, y, sigma=1) == ev.regression_metrics(
        mu[..., :2], [0, 3], sigma=1
    )
    labels, probs = form(np.array([0, np.nan, 1])), np.tile([0.97, 0.03], (1, 1, 3, 1))
    assert ev.label_set(probs).coverage(labels) == 0.5
    assert ev.classification_metrics(probs, labels).accuracy == 0.5


@pytest.mark.parametrize(("draws", "inputs"), [(1000, 5), (100, 300), (10, 50)])
def test_an_array_laid_out_by_draw_and_input_is_refused_and_not_pooled(rng, draws, inputs):
    for mean, sd in [(np.linspace(0, 20, inputs), 1), (0, np.geomspace(0.1, 10, inputs) ** 2)]:
        values = rng.normal(mean, sd, (draws, inputs))
        for call in (ev.hdr, lambda v: ev.ihdr([v]), lambda v: ev.compare_priors([v])):
            with pytest.raises(ValueError, match=r"\(draw, input, ...\).*draws\[None\]"):
                call(values)


def test_many_slow_chains_are_not_taken_for_inputs(autoregressive):
    assert ev.hdr(autoregressive(0.99, (32, 100))).intervals.ndim == 2
