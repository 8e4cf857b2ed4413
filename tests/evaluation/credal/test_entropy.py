import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize

from pp_bounded import evaluation as ev


def test_upper_entropy_lies_inside_the_hull(hull):
    bounds = ev.credal_entropy(hull)
    assert_allclose([bounds.lower, bounds.upper], [0.646520, 0.945751], atol=1e-6)


@pytest.mark.filterwarnings("error", "ignore:Values in x were outside bounds")
@pytest.mark.parametrize("concentration", [0.05, 1, 100])
def test_upper_entropy_matches_a_general_optimiser(rng, concentration):
    probs = rng.dirichlet(np.full(5, concentration), (4, 10))
    upper = ev.credal_entropy(list(probs[:, None, None])).upper.values
    for vertices, found in zip(probs.swapaxes(0, 1), upper, strict=True):
        best = minimize(
            lambda w, vertices=vertices: -stats.entropy(w @ vertices),
            np.full(4, 0.25),
            bounds=[(1e-12, 1)] * 4,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-12,
        )
        assert found == pytest.approx(-best.fun, abs=1e-6)
