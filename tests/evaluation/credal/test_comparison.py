import numpy as np
import pytest
from scipy import stats

from pp_bounded import evaluation as ev


def test_the_table_has_each_priors_mean_region_and_verdict_and_their_union(rng, make_idata):
    def member(mean, sd):
        """Ten observations of unit noise whose mean is 3; the other site meets no data."""
        precision = sd**-2 + 10
        after = rng.normal((mean / sd**2 + 30) / precision, precision**-0.5, (4, 1000))
        return make_idata(
            prior={"mean": rng.normal(mean, sd, (1, 1000)), "other": rng.normal(size=(1, 1000, 2))},
            posterior={"mean": after, "other": rng.normal(size=(4, 1000, 2))},
        )

    table = ev.compare_priors({"wrong": member(-3, 0.1**0.5), "wide": member(0, 100)})
    assert list(table.index.unique("quantity")) == ["mean", "other[0]", "other[1]"]
    rows = table.loc["mean"]
    assert rows["verdict"].tolist() == ["misplaced: mean", "compatible", "priors differ"]
    assert rows["mean"].values[:2] == pytest.approx([0, 3], abs=0.02)
    assert rows["lower"].values == pytest.approx([-0.438, 2.38, -0.438], abs=0.05)
    assert "∪" in rows.loc["union", "region"]
    assert table.loc[("other[1]", "union"), "verdict"] == "priors agree"


def test_too_many_quantities_and_unknown_names_are_refused(rng):
    with pytest.raises(ValueError, match="at most 500"):
        ev.compare_priors([rng.normal(size=(1, 30, 501))])
    with pytest.raises(ValueError, match=r"some of \['draws'\]"):
        ev.compare_priors([rng.normal(size=(1, 30))], var_name="slope")


@pytest.mark.parametrize("kind", ["draws", "counts", "gaussians"])
def test_one_posterior_under_four_names_does_not_disagree_but_a_shift_does(autoregressive, kind):
    def member(shift):
        draws = autoregressive(0.5, (4, 500, 100)) + shift
        return np.rint(4 * draws) if kind == "counts" else draws

    options = {"sigma": 1.0} if kind == "gaussians" else {}
    same = [member(0) for _ in range(4)]
    assert np.mean(ev.ihdr(same, **options).disagreement > 0) <= 0.03
    assert ev.credal_expectation(same).differs.mean() <= 0.03
    assert (ev.ihdr([*same, member(0.5)], **options).disagreement > 0).all()
    assert ev.credal_expectation([*same, member(0.5)]).differs.all()


def test_a_label_at_the_border_by_chance_is_no_disagreement(rng, make_idata):
    def member(first):
        probs = rng.dirichlet([100 * first, 100 * (1 - first)], (2, 200, 50))
        return make_idata(predictions={"probs": probs})

    union = ev.ihdr([member(0.9), member(0.9)], 0.9)
    assert (union.members["0"].width != union.members["1"].width).any()
    assert np.mean(union.disagreement > 0) <= 0.03
    assert (ev.ihdr([member(0.95), member(0.8)], 0.9).disagreement == 0.5).all()


@pytest.mark.parametrize("truth", [stats.cauchy(), stats.uniform(), stats.bernoulli(0.05)])
def test_draws_of_one_distribution_agree_whatever_its_shape(rng, truth):
    members = list(truth.rvs((3, 2, 300, 100), random_state=rng))
    assert np.mean(ev.ihdr(members).disagreement > 0) <= 0.03


def test_members_with_one_mean_disagree_by_their_width_skew_or_gap(rng):
    normal, skewed = rng.normal(size=(2, 4000)), rng.exponential(size=(2, 4000)) - 1
    split = 0.3 * normal[1] + rng.choice([-1.4, 1.4], 4000)
    for pair in ([normal[0], 1.2 * normal[1]], [skewed[0], -skewed[1]], [normal[0], split]):
        assert ev.ihdr(pair).disagreement > 0


def test_priors_differ_in_a_probability_although_their_regions_are_the_same(rng):
    table = ev.compare_priors([rng.random((4, 500)) < chance for chance in (0.3, 0.6)])
    assert table["region"].tolist() == ["[0, 1]"] * 3
    assert table.loc[("draws", "union"), "verdict"] == "priors differ"


def test_members_that_differ_only_in_the_last_of_many_peaks_disagree():
    generator = np.random.default_rng(0)
    peaks = 30 * generator.integers(6, size=(4, 6000))
    members = [generator.normal(peaks, np.where(peaks == 150, sd, 1.0)) for sd in (1.0, 3.0)]
    assert ev.ihdr(members).disagreement > 0
