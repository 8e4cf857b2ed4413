import numpy as np
import pytest

from pp_bounded import evaluation as ev


@pytest.mark.parametrize(
    ("mean", "sd", "message"),
    [(0, 0, "positive"), (np.nan, 1, "NaN"), ({"a": 0}, {"b": 1}, "same sites")],
)
def test_bad_parameters_are_refused(mean, sd, message):
    with pytest.raises(ValueError, match=message):
        ev.Gaussian(mean, sd)


def test_a_site_that_the_prior_lacks_is_named():
    with pytest.raises(ValueError, match="no site 'b'"):
        ev.divergence(ev.Gaussian({"a": 0, "b": 0}, 1), ev.Gaussian({"a": 0}, 1))
