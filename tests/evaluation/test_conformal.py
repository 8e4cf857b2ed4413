import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LinearRegression, LogisticRegression

from pp_bounded.evaluation import conformal

RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 3))
CLASSES, VALUES = (X + RNG.gumbel(size=X.shape)).argmax(1), X[:, 0] + RNG.normal(size=900)
FIT, SET, NEW = slice(200), slice(200, 399), slice(399, None)


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("prob", [0.5, 0.9])
def test_label_sets_are_mapies_with_the_likeliest_class_added(prob, by_class):
    peer = pytest.importorskip("mapie.classification").SplitConformalClassifier
    net = LogisticRegression().fit(X[FIT], CLASSES[FIT])
    x, y, probs = X[SET], CLASSES[SET], net.predict_proba(X[NEW])

    def theirs(rows):
        fitted = peer(net, prob, conformity_score="lac").conformalize(x[rows], y[rows])
        return fitted.predict_set(X[NEW])[1][..., 0]

    expected = np.c_[*(theirs((y == k) | (not by_class))[:, k] for k in range(3))]
    assert prob > 0.5 or not expected.any(axis=1).all()
    expected[np.arange(len(probs)), probs.argmax(1)] = True
    rule = conformal(net.predict_proba(x)[None, None], y, prob, by_class=by_class)
    ours = rule.label_sets(probs[None, None]).values
    assert ours.any(axis=1).all()
    # MAPIE rounds its quantile up to the next held-out score, so its sets are never smaller.
    assert (ours <= expected).all()
    assert (ours != expected).mean() < (0.03 if by_class else 0.01)


def test_a_rule_by_class_covers_a_rare_class_that_the_plain_rule_gives_up():
    rng = np.random.default_rng(1)
    probs = special.softmax(rng.normal(size=(40_000, 2)) + np.array([3, 0]), -1)
    y, probs = (rng.random(40_000) < probs[:, 1]).astype(int), probs[None, None]

    def covered(**options):
        sets = conformal(probs[:, :, ::2], y[::2], **options).label_sets(probs[:, :, 1::2])
        return sets.values[y[1::2] == 1, 1].mean()

    assert covered() < 0.5
    # The rare class has 1,800 rows in each half, which gives an sd of 0.01.
    assert covered(by_class=True) == pytest.approx(0.9, abs=0.03)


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
    # The truth is never the likeliest class, which is in every set.
    y = probs.mean((0, 1)).argmin(-1)
    in_set, in_interval = 0, 0
    for row in range(20):
        rest = np.arange(20) != row
        sets = conformal(probs[:, :, rest], y[rest], 0.8).label_sets(probs)
        rule = conformal(mu[..., rest], VALUES[:20][rest], 0.8, sigma=sd[..., rest])
        ends = rule.intervals(mu, sigma=sd)
        in_set += bool(sets[row, y[row]])
        in_interval += bool(ends["lower"][row] <= VALUES[row] <= ends["upper"][row])
    assert in_set == in_interval == 16
    widths = (ends["upper"] - ends["lower"]) / np.sqrt(mu.var((0, 1)) + (sd**2).mean((0, 1)))
    np.testing.assert_allclose(widths, 2 * rule.limit)


def test_too_few_rows_and_the_other_task_are_refused():
    with pytest.raises(ValueError, match="at least 9 held-out targets, but there are 8"):
        conformal(np.zeros((1, 1, 8)), VALUES[:8], sigma=1.0)
    with pytest.raises(ValueError, match="set for regression"):
        conformal(np.zeros((1, 1, 9)), VALUES[:9], sigma=1.0).label_sets(np.ones((1, 1, 1, 1)))
    probs, y = np.full((1, 1, 30, 3), 1 / 3), np.arange(30) // 25
    with pytest.raises(ValueError, match="but class 1 has 5, class 2 has 0"):
        conformal(probs, y, by_class=True)
    with pytest.raises(ValueError, match="by_class is for a classifier"):
        conformal(np.zeros((1, 1, 9)), VALUES[:9], sigma=1.0, by_class=True)
    with pytest.raises(ValueError, match="set for 3 classes"):
        conformal(probs, np.arange(30) % 3, by_class=True).label_sets([[[[0.5, 0.5]]]])
