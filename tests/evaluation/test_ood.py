import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import average_precision_score

from pp_bounded import evaluation as ev


def test_auc_is_the_mann_whitney_share_and_is_never_flipped(rng):
    inside, outside = rng.integers(3, 10, 40), rng.integers(0, 8, 30)
    auc = ev.ood_auc(inside, outside)
    assert type(auc) is float
    assert auc == pytest.approx(stats.mannwhitneyu(outside, inside).statistic / (40 * 30))
    assert auc < 0.5


def test_tied_scores_give_one_half():
    assert ev.ood_auc([1, 1, 1], [1, 1]) == 0.5


def test_inference_data_is_scored_by_its_entropy(make_idata):
    sure = make_idata(predictions={"probs": np.array([[[[0.9, 0.1], [0.01, 0.99]]]])})
    unsure = make_idata(predictions={"probs": np.array([[[[0.5, 0.5], [0.95, 0.05]]]])})
    assert ev.ood_auc(sure, unsure) == 0.75


@pytest.mark.parametrize(
    ("outside", "message"),
    [([], "outside is empty"), ([np.nan], "NaN"), ([[1, 2]], "one score per input")],
)
def test_bad_scores_are_refused(outside, message):
    with pytest.raises(ValueError, match=message):
        ev.ood_auc([1.0], outside)


def test_report_matches_direct_counts_and_delongs_standard_error(rng):
    inside, outside = rng.normal(0, 1, 300).round(1), rng.normal(1, 1, 200).round(1)
    report = ev.ood_report(inside, outside, prob=0.8, seed=1, num_resamples=300)
    wins = (outside[:, None] > inside) + 0.5 * (outside[:, None] == inside)
    assert report.auc.value == pytest.approx(wins.mean())
    precision = average_precision_score(np.arange(500) >= 300, np.append(inside, outside))
    assert report.aupr.value == pytest.approx(precision)
    assert report.fpr_at_95_tpr.value == np.mean(inside >= np.sort(outside)[10])
    error = np.sqrt(wins.mean(0).var() / 300 + wins.mean(1).var() / 200)
    # The width between two quantiles of 300 resamples has a relative error of 5%.
    assert report.auc.upper - report.auc.lower == pytest.approx(2 * 1.2816 * error, rel=0.2)
    assert report.auc.lower < report.auc.value < report.auc.upper


def test_the_seed_decides_the_intervals(rng):
    scores = rng.normal(size=(2, 30))
    a, b, c = (ev.ood_report(*scores, 0.5, seed=seed, num_resamples=10) for seed in (1, 1, 2))
    assert a == b != c


def test_threshold_flags_each_held_out_input_at_exactly_the_stated_rate(rng):
    scores = rng.normal(size=40)
    flags = [ev.ood_threshold(np.delete(scores, i), 0.1).flags(scores[i]) for i in range(40)]
    assert np.mean(flags) == 0.1


def test_flags_keep_labels_and_spare_ties():
    scores = xr.DataArray([1.0, 1.1], coords={"input": ["a", "b"]})
    flags = ev.ood_threshold(np.ones(30)).flags(scores)
    assert flags.to_series().to_dict() == {"a": False, "b": True}


def test_a_threshold_scores_new_inputs_as_it_scored_the_validation_data(rng):
    probs = (("chain", "draw", "input", "output", "class"), rng.dirichlet([9, 9], (1, 5, 39, 3)))
    idata = xr.DataTree.from_dict({"predictions": xr.Dataset({"probs": probs})})
    parts = ev.entropy(idata)
    threshold, summed = ev.ood_threshold(parts.epistemic, 0.1), parts.epistemic.values.sum(1)
    for scores in (idata, parts, parts.epistemic, summed):
        assert (
            np.asarray(threshold.flags(scores)).tolist() == (summed > np.sort(summed)[-4]).tolist()
        )
    with pytest.raises(ValueError, match="set on the epistemic score, but this is the total"):
        threshold.flags(parts.total)
    with pytest.raises(ValueError, match=r"set on 1 score.* each has 3"):
        ev.ood_threshold(parts.total.mean("output")).flags(idata)
    with pytest.raises(ValueError, match="plain numbers"):
        ev.ood_threshold(summed).flags(idata)


def test_a_rate_too_small_for_the_validation_set_is_refused():
    with pytest.raises(ValueError, match="at least 99"):
        ev.ood_threshold(np.arange(50), false_alarm=0.01)


def test_risk_is_the_mean_loss_under_each_threshold(rng):
    scores, loss = rng.integers(8, size=50), rng.random(50)
    curve = ev.risk_coverage(scores, loss)
    assert_allclose(curve.risk, [loss[scores <= t].mean() for t in curve.threshold.values])
    assert_allclose(curve.coverage, [np.mean(scores <= t) for t in curve.threshold.values])
    assert curve.area.item() == pytest.approx(np.mean([loss[scores <= s].mean() for s in scores]))
    with pytest.raises(ValueError, match="one loss per score"):
        ev.risk_coverage(scores, loss[1:])
