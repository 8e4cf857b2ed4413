import subprocess
import sys

import numpy as np
import pytest

from pp_bounded.models import ConflictingPrior, GaussianPrior
from pp_bounded.models._net.priors import Site

SITES = {"a.kernel": Site((4, 2), 4), "a.bias": Site((2,), 1), "ab.kernel": Site((9, 1), 9)}


def sds(prior):
    return [sd for _, sd in prior._moments(SITES).values()]


def test_fan_in_divides_only_the_kernels_sd():
    assert sds(GaussianPrior(6.0)) == [6, 6, 6]
    assert sds(GaussianPrior(6.0, fan_in=True)) == [3, 6, 2]


def test_the_longest_whole_name_sets_an_arrays_scale():
    assert sds(GaussianPrior({"a.bias": 5.0, "a": 1.0, "ab": 2.0})) == [1, 5, 2]


def test_a_conflict_is_measured_in_the_base_priors_sds():
    center = {name: np.ones(site.shape) for name, site in SITES.items()}
    base = GaussianPrior(6.0, fan_in=True, center=center)
    mean, sd = ConflictingPrior(base, shift=-2, narrowing=10)._moments(SITES)["a.kernel"]
    np.testing.assert_array_equal(mean, np.full((4, 2), 1 - 2 * 3))
    assert sd == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GaussianPrior(0.0), "positive"),
        (lambda: GaussianPrior({"a": np.nan}), "scale for 'a'"),
        (lambda: GaussianPrior({"a": 1.0, "ab": 1.0, "c": 1.0}), "unknown layer 'c'.*a, ab"),
        (lambda: GaussianPrior({"a": 1.0}), "no scale for 'ab.kernel'"),
        (lambda: GaussianPrior(center=np.zeros(3)), "number or a dict"),
        (lambda: GaussianPrior(center={"a.kernel": np.zeros((4, 2))}), "no 'a.bias'"),
        (lambda: GaussianPrior(center={"a.kernel": np.zeros(2)}), r"shape \(2,\)"),
        (lambda: GaussianPrior(center={"a.kernel": [np.nan]}), "NaN"),
        (lambda: ConflictingPrior(GaussianPrior(), narrowing=0), "narrowing"),
        (lambda: ConflictingPrior(GaussianPrior(), shift=np.inf), "shift"),
    ],
)
def test_a_bad_prior_is_refused_with_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()._moments(SITES)


def test_priors_load_without_jax_or_torch():
    code = (
        "import sys; from pp_bounded.models import ConflictingPrior, GaussianPrior;"
        "sys.exit(bool({'jax', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
