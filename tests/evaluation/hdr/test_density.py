import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from pp_bounded import evaluation as ev

Z = stats.norm.ppf(0.975)
UNEQUAL = [[-1.984721, 1.984721], [4.046742, 5.952735]]


def test_equal_mixture_has_the_exact_endpoints():
    expected = [[-4.959238, -1.039767], [1.039767, 4.959238]]
    assert_allclose(ev.hdr([-3.0, 3.0], sigma=1).intervals, expected, atol=1e-4)


def test_unequal_mixture_has_the_exact_endpoints_from_mode_weights(make_idata):
    predictions = {"mu": [[[0.0]], [[5.0]]], "sigma": [[1.0], [0.5]]}
    region = ev.hdr(make_idata(predictions=predictions, weight=[0.7, 0.3]))
    assert_allclose(region.isel(input=0).intervals, UNEQUAL, atol=1e-4)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (stats.expon(), [[0, 2.995732]]),
        (stats.cauchy(), [[-12.706205, 12.706205]]),
        (stats.uniform(), [[0, 1]]),
        (stats.arcsine(), [[0, np.sin(0.2375 * np.pi) ** 2], [np.cos(0.2375 * np.pi) ** 2, 1]]),
        (
            stats.Mixture([stats.Normal(), stats.Normal(mu=5, sigma=0.5)], weights=[0.7, 0.3]),
            UNEQUAL,
        ),
    ],
)
def test_scipy_distributions_have_the_exact_endpoints(distribution, expected):
    assert_allclose(ev.hdr(distribution).intervals, expected, atol=1e-4)


def test_modes_a_billion_sds_apart_keep_their_own_intervals():
    region = ev.hdr([0.0, 1e6], sigma=1e-3)
    assert_allclose((region.intervals - [[0], [1e6]]) * 1e3, [[-Z, Z], [-Z, Z]], atol=1e-3)


def test_bounds_restrict_the_density():
    assert_allclose(ev.hdr([0.0], sigma=1, bounds=(0, np.inf)).intervals, [[0, Z]], atol=1e-4)
    assert_allclose(ev.hdr(stats.norm(), bounds=(0, np.inf)).intervals, [[0, Z]], atol=1e-4)
    with pytest.raises(ValueError, match="no mass within bounds"):
        ev.hdr([0.0], sigma=1, bounds=(50, 60))


@given(
    st.lists(st.tuples(st.floats(-30, 30), st.floats(0.01, 10)), min_size=1, max_size=5),
    st.floats(0.05, 0.999),
)
def test_a_mixtures_region_holds_prob_and_has_one_density_at_all_its_ends(parts, prob):
    mu, sd = np.transpose(parts)
    z = (ev.hdr(mu, prob, sigma=sd).intervals[..., None] - mu) / sd
    assert np.diff(stats.norm.cdf(z).mean(-1)).sum() == pytest.approx(prob, abs=1e-3)
    density = (stats.norm.pdf(z) / sd).mean(-1)
    assert_allclose(density, density.mean(), rtol=5e-3)


@pytest.mark.parametrize(("spread", "unevenness"), [(0.3, 0.1), (2, 0.4), (300, 0)])
def test_many_components_at_many_inputs_hold_prob_at_one_density(rng, spread, unevenness):
    mu = 1e4 + spread * rng.normal(size=(1, 300, 5)) + 8 * (rng.random((1, 300, 1)) < 0.3)
    sd = np.exp(unevenness * rng.normal(size=(1, 300, 1)))
    region = ev.hdr(mu, sigma=sd)
    for row in range(5):
        z = (region.isel(dim_0=row).intervals[..., None] - mu[0, :, row]) / sd.ravel()
        assert np.diff(stats.norm.cdf(z).mean(-1)).sum() == pytest.approx(0.95, abs=1e-4)
        density = (stats.norm.pdf(z) / sd.ravel()).mean(-1)
        assert_allclose(density, density.mean(), rtol=3e-3)
