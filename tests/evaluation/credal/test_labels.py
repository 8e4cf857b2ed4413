from itertools import product

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp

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


@pytest.mark.parametrize("concentration", [0.1, 1.0])
def test_with_many_classes_the_set_holds_prob_and_a_claim_of_smallest_is_true(
    rng, concentration, capfd
):
    probs = rng.dirichlet(np.full(40, concentration), (4, 12))
    found = ev.credal_label_set(list(probs[:, None, None]), prob=0.8)
    assert capfd.readouterr() == ("", "")
    assert ((probs * found.included.values).sum(-1) >= 0.8).all()
    assert (
        found.width <= ev.ihdr([ev.label_set(one[None, None], 0.8) for one in probs], 0.8).width
    ).all()
    ones = np.ones(40)
    least = np.array(
        [
            milp(ones, constraints=LinearConstraint(row, 0.8), integrality=ones, bounds=(0, 1)).fun
            for row in probs.swapaxes(0, 1)
        ]
    ).round()
    assert found.smallest.any()
    assert (found.width.values == least)[found.smallest].all()
    assert (found.width.values <= least + 1).all()


def test_a_set_that_is_not_proved_the_smallest_says_so(rng):
    found = ev.credal_label_set(list(rng.dirichlet(np.full(100, 0.1), (5, 1, 1, 20))), prob=0.9)
    assert f"{int((~found.smallest).sum())} not proved the smallest" in repr(found)
