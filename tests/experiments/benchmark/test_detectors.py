import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from pp_bounded.experiments._benchmark.detectors import DETECTORS, Pass, passed
from pp_bounded.models import CNN, as_model

RNG = np.random.default_rng(0)
Y, KERNEL, BIAS = np.arange(200) % 2, RNG.normal(size=(4, 2)), RNG.normal(size=2)
SEEN = Pass(RNG.normal(size=(200, 4)) * [5, 4, 3, 0.1] + Y[:, None], KERNEL, BIAS, [])
NEW = SEEN._replace(features=RNG.normal(size=(9, 4)))


@pytest.mark.usefixtures("quick_compilation")
def test_a_pass_has_the_nets_logits_and_the_row_sums_of_each_layers_gram_matrices():
    net, x = CNN(2, key=jax.random.key(0), input_shape=(8, 8, 2)), RNG.random((70, 8, 8, 2), "f4")
    model = as_model(net)
    found = passed(model, model.mode, x, 2)
    np.testing.assert_allclose(found.logits, net(x), atol=1e-5)
    assert [sums.shape for sums in found.grams] == [(70, 2 * n) for n in (2, 16, 32, 64)]
    squares = x[-1].reshape(-1, 2) ** 2
    np.testing.assert_allclose(found.grams[0][-1, 2:] ** 2, (squares.T @ squares).sum(1), 1e-4)


def test_mahalanobis_and_the_neighbours_are_scipys_distances():
    means = np.array([SEEN.features[label == Y].mean(0) for label in range(2)])
    precision = np.linalg.inv(np.cov((SEEN.features - means[Y]).T, bias=True))
    squares = cdist(NEW.features, means, "mahalanobis", VI=precision) ** 2
    np.testing.assert_allclose(DETECTORS["mahalanobis"](SEEN, Y)(NEW), squares.min(1), 1e-4)
    chords = np.sqrt(2 * np.sort(cdist(NEW.features, SEEN.features, "cosine")))
    np.testing.assert_allclose(DETECTORS["knn"](SEEN, Y, k=3)(NEW), chords[:, 2])


def test_vims_virtual_logit_is_on_average_the_top_one_and_reads_the_narrow_direction():
    seen = SEEN._replace(features=SEEN.features - Y[:, None], bias=np.zeros(2))
    score = DETECTORS["vim"](seen, Y, share=0.75)
    virtual = score(seen) + logsumexp(seen.logits, axis=1)
    assert virtual.mean() == pytest.approx(seen.logits.max(1).mean())
    assert np.corrcoef(virtual, abs(seen.features[:, 3]))[0, 1] > 0.95


def test_grams_detector_counts_only_what_leaves_the_predicted_classs_range():
    # Class 0 has the range 1 to 2, and class 1 the range 10 to 20.
    sums = np.where(np.arange(200) % 4 < 2, 1.0, 2.0) * 10**Y
    seen = Pass(np.eye(2)[Y], np.eye(2), np.zeros(2), [sums[:, None]])
    new = seen._replace(features=np.eye(2)[[0, 0, 1, 1]], grams=[np.c_[[1.5, 15, 15, 5]]])
    found = DETECTORS["gram"](seen, Y, orders=1, image=True)(new)
    np.testing.assert_allclose(found, [0, 13 / 2, 0, 5 / 10], 1e-5)


def test_the_odds_against_the_top_class_rank_as_its_probability_does():
    odds = DETECTORS["max_softmax"](SEEN, Y)(NEW)
    np.testing.assert_allclose(1 / (1 + np.exp(odds)), softmax(NEW.logits, axis=1).max(1))
