import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pp_bounded.evaluation._hdr.intervals import covered

ENDS = st.lists(st.integers(0, 20), min_size=2, max_size=8, unique=True).map(sorted)


@given(st.lists(ENDS, min_size=1, max_size=4))
def test_union_and_intersection_agree_with_pointwise_membership(members):
    batches = [np.reshape(ends[: len(ends) // 2 * 2], (1, -1, 2)).astype(float) for ends in members]
    points = np.arange(-1, 21, 0.5)[:, None]

    def holds(batch):
        return ((batch[0, :, 0] <= points) & (points <= batch[0, :, 1])).any(-1)

    each = np.array([holds(batch) for batch in batches])
    union = covered(batches)
    assert np.array_equal(holds(union), each.any(0))
    assert np.array_equal(holds(covered(batches, len(batches))), each.all(0))
    assert np.all(np.diff(union.ravel()) > 0)
