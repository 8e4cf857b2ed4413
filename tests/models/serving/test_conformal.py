"""A predictor's conformal sets and intervals are those of ``evaluation``, also from a file."""

import numpy as np
import pytest

from pp_bounded import evaluation as ev
from pp_bounded import models

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(2, 50, 3)).astype("f4")
MODES = [{"weights": RNG.normal(size=(3, 3))} for _ in range(2)]


def test_label_sets(nets, tmp_path):
    model = nets.model(lambda w, x: x @ w, np.eye(3))
    idata = nets.predict(model, MODES, X)
    rule = ev.conformal(idata, X.argmax(1), 0.6, by_class=True)
    models.save(idata, tmp_path / "net.nc", model=model, conformal=rule)
    predictor = models.load_predictor(tmp_path / "net.nc", model)
    expected = rule.label_sets(nets.predict(model, MODES, NEW))
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(predictor.label_sets(NEW), expected)
    with pytest.raises(ValueError, match="gives label_sets"):
        predictor.intervals(NEW)
    with pytest.raises(ValueError, match="no conformal rule"):
        nets.api.as_predictor(model, idata).label_sets(NEW)


def test_intervals(nets):
    model = nets.model(lambda w, x: x @ w, np.eye(3), likelihood="gaussian", sigma=0.5)
    rule = ev.conformal(nets.predict(model, MODES, X), X)
    lower, upper = nets.api.as_predictor(model, MODES, conformal=rule).intervals(NEW)
    expected = rule.intervals(nets.predict(model, MODES, NEW))
    np.testing.assert_allclose(lower, expected["lower"], atol=1e-4)
    np.testing.assert_allclose(upper, expected["upper"], atol=1e-4)
