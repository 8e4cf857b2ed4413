import numpy as np
import pytest
from scipy import special, stats

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.array([[0.5, -1.0], [2.0, 0.0], [-1.0, 1.5]], "float32")
Y = np.array([1.0, 0.0, 1.0])
COLUMN = X[:, 0]
LOG_PROBS = special.log_softmax(X, 1)
OWN = LOG_PROBS[[0, 1, 2], [1, 0, 1]]
SOFT = np.array([[0.2, 0.8], [1.0, 0.0], [0.5, 0.5]])
YES, NO = special.log_expit(COLUMN), special.log_expit(-COLUMN)
BERNOULLI, GAUSSIAN = {"likelihood": "bernoulli"}, {"likelihood": "gaussian", "sigma": 2}


def identity(nets, **options):
    """A net whose output is its input. A function among the options is given the back end."""
    options = {name: v(nets) if callable(v) else v for name, v in options.items()}
    return nets.model(lambda w, x: w * x, np.ones(()), **options)


def poisson(nets):
    return lambda output: nets.dist.Poisson(nets.xp.exp(output))


def student(nets):
    return lambda output, sigma: nets.dist.StudentT(4, output, sigma)


def weighted(values, weights):
    """The weighted mean, as a loss has it, times the number of terms."""
    return 3 * np.sum(values * weights) / np.sum(weights)


CASES = {
    "categorical": ({}, X, Y, OWN),
    "bernoulli": (BERNOULLI, X[:, :1], Y > 0, np.where(Y, YES, NO)),
    "gaussian": (GAUSSIAN, X[:, :1], Y, stats.norm.logpdf(Y, COLUMN, 2)),
    "a column of targets": (GAUSSIAN, X[:, :1], Y[:, None], stats.norm.logpdf(Y, COLUMN, 2)),
    "two outputs": (GAUSSIAN, X, -X, stats.norm.logpdf(-X, X, 2)),
    "own": ({"likelihood": poisson}, COLUMN, Y, stats.poisson.logpmf(Y, np.exp(COLUMN))),
    "own with noise": (
        {"likelihood": student, "sigma": 3},
        COLUMN,
        Y,
        stats.t.logpdf(Y, 4, COLUMN, 3),
    ),
    "an ignored label": ({}, X, [1, -100, 1], OWN[[0, 2]]),
    "an ignored yes or no": (BERNOULLI, COLUMN, [1, -100, 0], YES[0] + NO[2]),
    "soft labels": ({}, X, SOFT, SOFT * LOG_PROBS),
    "soft yes or no": (BERNOULLI, COLUMN, SOFT[:, 1], SOFT[:, 1] * YES + SOFT[:, 0] * NO),
    "class weights": ({"class_weight": [1e-3, 5e-3]}, X, Y, weighted(OWN, np.array([5, 1, 5]))),
    "by class": ({"class_weight": {1: 5}}, X, Y, weighted(OWN, np.array([5, 1, 5]))),
    "balanced": ({"class_weight": "balanced"}, X, Y, weighted(OWN, np.array([1, 2, 1]))),
    "a class without weight": ({"class_weight": [0, 1]}, X, Y, OWN[[0, 2]]),
    "weighted soft labels": ({"class_weight": [1, 5]}, X, SOFT, weighted(LOG_PROBS, SOFT * [1, 5])),
    "weighted yes": (
        BERNOULLI | {"class_weight": [1, 5]},
        COLUMN,
        Y,
        weighted(np.where(Y, YES, NO), np.array([5, 1, 5])),
    ),
}


@pytest.mark.parametrize(("options", "x", "y", "expected"), CASES.values(), ids=CASES)
def test_the_likelihood_is_scipys(nets, options, x, y, expected):
    found = nets.log_likelihood(identity(nets, **options), x, y)
    assert found == pytest.approx(np.sum(expected), rel=1e-5)


def test_row_weights_count_by_their_ratios_and_with_the_class_weights(nets):
    rows = np.array([30.0, 10.0, 20.0])
    found = nets.log_likelihood(identity(nets, class_weight=[1, 5]), X, Y, sample_weight=rows)
    assert found == pytest.approx(weighted(OWN, rows * [5, 1, 5]), rel=1e-5)
    found = nets.log_likelihood(identity(nets, **GAUSSIAN), X, -X, sample_weight=rows)
    assert found == pytest.approx(weighted(stats.norm.logpdf(-X, X, 2).sum(1), rows), rel=1e-5)
    with pytest.raises(ValueError, match="finite weight for each of the 3 rows"):
        nets.log_likelihood(identity(nets), X, Y, sample_weight=-rows)


def test_learned_noise_is_a_site(nets):
    model = identity(nets, likelihood="gaussian", sigma=lambda nets: nets.dist.HalfCauchy(2.0))
    expected = stats.norm.logpdf(Y, COLUMN, 0.3).sum()
    assert nets.log_likelihood(model, COLUMN, Y, {"sigma": 0.3}) == pytest.approx(
        expected, rel=1e-5
    )
    assert 0 < model.weights["sigma"] < np.inf


def test_bernoulli_predicts_two_classes_and_keeps_small_probabilities(nets):
    probs = nets.own_probs(identity(nets, **BERNOULLI), np.array([30.0]))
    np.testing.assert_allclose(probs[0], special.expit([-30, 30]), rtol=1e-5)


def test_an_own_likelihood_predicts_its_mean_and_sd(nets):
    model = identity(nets, likelihood=poisson)
    group = nets.predict(model, model.mode, X)["predictions"]
    assert group["mu"].dims == ("chain", "draw", "input", "output")
    np.testing.assert_allclose(group["mu"][0, 0], np.exp(X), rtol=1e-5)
    np.testing.assert_allclose(group["sigma"][0, 0], np.exp(X / 2), rtol=1e-5)


def with_a_site(nets):
    return lambda out: nets.dist.Normal(out, nets.ppl.sample("spread", nets.dist.Exponential(1.0)))


@pytest.mark.parametrize(
    ("options", "x", "y", "message"),
    [
        ({"likelihood": "normal"}, X, Y, "one of"),
        ({"sigma": 1.0}, X, Y, "has no noise"),
        ({}, X[:, :1], Y, "one output"),
        ({}, X, [-100] * 3, "label -100"),
        ({}, X, np.ones((3, 2)), "row 0 are not probabilities.*bernoulli"),
        ({"class_weight": [1, 2, 3]}, X, Y, "the net has 2 classes"),
        ({"class_weight": [1, -2]}, X, Y, "not negative"),
        ({"class_axis": 0}, X, Y, "such as 1 or -1"),
        (GAUSSIAN | {"class_weight": [1, 2]}, X, X, "Give sample_weight"),
        (BERNOULLI, COLUMN, 2 * Y - 1, "label -1"),
        (GAUSSIAN | {"sigma": -1}, COLUMN, Y, "positive"),
        (GAUSSIAN | {"sigma": lambda nets: nets.dist.Normal(0.0, 1.0)}, COLUMN, Y, "positive"),
        ({"likelihood": poisson}, X[:, :1], Y, r"broadcast.*output\[\.\.\., 0\]"),
        ({"likelihood": poisson}, COLUMN, -Y, "support"),
        ({"likelihood": lambda n: lambda out: n.dist.Normal(out.sum(), 1.0)}, X, Y, "batch shape"),
        ({"likelihood": lambda nets: lambda out: out}, X, Y, "must return a (Num)?Pyro distrib"),
        ({"likelihood": with_a_site}, COLUMN, Y, "declares the site 'spread'"),
    ],
)
def test_a_likelihood_that_does_not_fit_is_refused(nets, options, x, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nets.log_likelihood(identity(nets, **options), x, y)
