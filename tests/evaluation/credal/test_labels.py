from itertools import product

import numpy as np
import pytest

from pp_bounded import evaluation as ev


def test_smallest_set_of_the_hull_has_three_labels(hull):
    found = ev.credal_label_set(hull, prob=0.9)
    assert found.labels == [0, 1, 2]
    assert found.mass.item() == pytest.approx(0.97)


@pytest.mark.parametrize("num_classes", [5, 13])
def test_no_smaller_or_likelier_set_exists(rng, num_classes):
    probs = rng.dirichlet(np.full(num_classes, 0.4), (3, 8))
    found = ev.credal_label_set(list(probs[:, None, None]), prob=0.7)
    subsets = np.array(list(product([0, 1], repeat=num_classes)))
    for lower, width, mass in zip((probs @ subsets.T).min(0), found.width, found.mass, strict=True):
        assert width == subsets.sum(1)[lower >= 0.7].min()
        assert mass.item() == pytest.approx(lower[subsets.sum(1) == width.item()].max())
