import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from pp_bounded import evaluation as ev

Z = 1.959964


@pytest.fixture
def union():
    mu = xr.DataArray([[0.0, 1.0, 10.0]], dims=["draw", "x"], coords={"x": ["a", "b", "c"]})
    return ev.ihdr({"still": 0 * mu, "moving": mu}, sigma=1)


def test_summaries_keep_the_inputs_labels(union):
    assert union.count.to_series().to_dict() == {"a": 1, "b": 1, "c": 2}
    assert_allclose(union.width.sel(x=["a", "b", "c"]), [2 * Z, 2 * Z + 1, 4 * Z], atol=1e-3)


def test_disagreement_runs_from_equal_to_disjoint_regions(union):
    assert_allclose(union.disagreement, [0, 2 / (2 * Z + 1), 1], atol=1e-4)


def test_membership_respects_gaps_and_ignores_padding(union):
    assert union.contains([5, 2.5, 5]).values.tolist() == [False, True, False]
    assert union.coverage(10) == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        union.contains(np.zeros((3, 2)))


def test_one_input_can_be_taken_out_and_read(union):
    assert union.isel(x=0).intervals.shape == (1, 2)
    assert "[-1.96, 1.96] ∪ [8.04, 11.96]" in repr(union.isel(x=2))


def test_label_sets_give_width_and_coverage():
    sets = ev.label_set([[[[0.97, 0.02, 0.01], [0.5, 0.01, 0.49]]]])
    assert sets.width.values.tolist() == [1, 2]
    assert sets.contains([1, 2]).values.tolist() == [False, True]
    assert sets.coverage([1, 2]) == 0.5
