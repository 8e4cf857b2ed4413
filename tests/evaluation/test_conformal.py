import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LinearRegression, LogisticRegression

from pp_bounded.evaluation import conformal

RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 3))
CLASSES, VALUES = (X + RNG.gumbel(size=X.shape)).argmax(1), X[:, 0] + RNG.normal(size=900)
FIT, SET, NEW = slice(200), slice(200, 399), slice(399, None)


@pytest.mark.parametrize("prob", [0.8, 0.9])
def test_label_sets_are_mapies(prob):
    peer = pytest.importorskip("mapie.classification").SplitConformalClassifier
    net = LogisticRegression().fit(X[FIT], CLASSES[FIT])
    theirs = peer(net, prob, conformity_score="lac").conformalize(X[SET], CLASSES[SET])
    rule = conformal(net.predict_proba(X[SET])[None, None], CLASSES[SET], prob)
    ours = rule.label_sets(net.predict_proba(X[NEW])[None, None])
    # MAPIE rounds its quantile up to the next held-out score, so its sets are never smaller.
    expected = theirs.predict_set(X[NEW])[1][..., 0]
    assert (ours.values <= expected).all()
    assert (ours.values != expected).mean() < 0.01


@pytest.mark.parametrize("prob", [0.8, 0.9])
def test_intervals_under_a_constant_noise_are_mapies(prob):
    peer = pytest.importorskip("mapie.regression").SplitConformalRegressor
    net = LinearRegression().fit(X[FIT], VALUES[FIT])
    theirs = peer(net, prob).conformalize(X[SET], VALUES[SET]).predict_interval(X[NEW])[1][..., 0]
    rule = conformal(net.predict(X[SET])[None, None], VALUES[SET], prob, sigma=3.0)
    ours = rule.intervals(net.predict(X[NEW])[None, None], sigma=3.0)
    np.testing.assert_allclose(np.c_[ours["lower"], ours["upper"]], theirs, atol=1e-6)


def test_each_of_exchangeable_rows_is_covered_as_often_as_promised_however_wrong_the_model():
    """Left out in turn, exactly 16 of 20 rows are covered by the rule from the other 19."""
    probs = special.softmax(5 * RNG.normal(size=(2, 3, 20, 3)), -1)
    mu, sd = RNG.normal(size=(2, 3, 20)), RNG.uniform(0.1, 2, (2, 3, 20))
    in_set, in_interval = 0, 0
    for row in range(20):
        rest = np.arange(20) != row
        sets = conformal(probs[:, :, rest], CLASSES[:20][rest], 0.8).label_sets(probs)
        rule = conformal(mu[..., rest], VALUES[:20][rest], 0.8, sigma=sd[..., rest])
        ends = rule.intervals(mu, sigma=sd)
        in_set += bool(sets[row, CLASSES[row]])
        in_interval += bool(ends["lower"][row] <= VALUES[row] <= ends["upper"][row])
    assert in_set == in_interval == 16
    widths = (ends["upper"] - ends["lower"]) / np.sqrt(mu.var((0, 1)) + (sd**2).mean((0, 1)))
    np.testing.assert_allclose(widths, 2 * rule.limit)


def test_too_few_rows_and_the_other_task_are_refused():
    with pytest.raises(ValueError, match="at least 9 held-out targets, but there are 8"):
        conformal(np.zeros((1, 1, 8)), VALUES[:8], sigma=1.0)
    with pytest.raises(ValueError, match="set for regression"):
        conformal(np.zeros((1, 1, 9)), VALUES[:9], sigma=1.0).label_sets(np.ones((1, 1, 1, 1)))
