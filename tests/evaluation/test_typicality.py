import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pp_bounded import evaluation as ev

STANDARD = ev.Gaussian(0.0, 1.0)


def test_surprisal_and_entropy_are_scipys_in_the_unconstrained_space(rng, make_idata):
    w, log_s = rng.normal(size=(2, 30, 3)), rng.normal(size=(2, 30))
    center, scale = rng.normal(size=(2, 4)), rng.uniform(0.5, 2, (2, 4))
    idata = make_idata(
        posterior={"w": w, "s": np.exp(log_s), "derived": 2 * w},
        center={"w": center[:, :3], "s": np.exp(center[:, 3])},
        scale={"w": scale[:, :3], "s": scale[:, 3]},
        unconstrained_posterior={"s": log_s},
        unconstrained_center={"s": center[:, 3]},
    )
    result = ev.typicality(idata)
    for chain in range(2):
        gaussian = stats.multivariate_normal(center[chain], scale[chain] ** 2)
        draws = np.column_stack([w[chain], log_s[chain]])
        assert result.surprisal[chain] == pytest.approx(-gaussian.logpdf(draws).mean())
        assert result.entropy[chain] == pytest.approx(gaussian.entropy())


@pytest.mark.parametrize("rho", [0.0, 0.8])
def test_chains_from_the_gaussian_are_typical_at_the_stated_rate(autoregressive, rho):
    result = ev.typicality(autoregressive(rho, (300, 300, 10)), STANDARD, prob=0.8)
    assert result.share.item() == pytest.approx(0.8, abs=4 * np.sqrt(0.8 * 0.2 / 300))


def test_the_mode_is_atypical_by_half_the_dimension():
    at_mode = np.zeros((1, 1, 100))
    assert not ev.typicality(at_mode, STANDARD, epsilon=49.9).typical.item()
    assert ev.typicality(at_mode, STANDARD, epsilon=50.1).typical.item()


def test_profile_reads_the_wall_and_weighs_the_modes(make_idata):
    idata = make_idata(
        sample_stats={"distance": [[0.5, 0.99], [0.1, 0.3]]},
        region={"radius": [2.0, 10.0], "annulus": [4.0, 2.0]},
        weight=[0.8, 0.2],
    )
    profile = ev.radial_profile(idata)
    assert_allclose(profile.distance, [[1, 1.98], [1, 3]])
    assert profile.near_wall.item() == pytest.approx(0.4)
    assert profile.inside_annulus.item() == pytest.approx(0.9)


@pytest.mark.parametrize(("kind", "unit"), [("ball", 3.0), ("ellipsoid", 1.0), (None, 3.0)])
def test_without_a_wall_gaussian_distances_follow_the_chi_law(rng, make_idata, kind, unit):
    groups = {"posterior": {"w": rng.normal(7, 3, (1, 2000, 20))}}
    if kind:
        groups |= {
            "center": {"w": np.full((1, 20), 7.0)},
            "scale": {"w": np.full((1, 20), 3.0)},
            "sample_stats": {"distance": np.zeros((1, 2000))},
            "region": {"radius": [np.inf], "annulus": [unit * np.sqrt(20)]},
        }
    profile = ev.radial_profile(make_idata(region_kind=kind, **groups))
    assert stats.kstest(profile.distance[0] / unit, stats.chi(20).cdf).pvalue > 1e-3
    assert profile.annulus.item() == pytest.approx(unit * np.sqrt(20), rel=4 / np.sqrt(80000))
    assert profile.near_wall.item() == 0


def test_a_missing_reference_or_two_tolerances_are_refused():
    with pytest.raises(ValueError, match="Supply reference"):
        ev.typicality(np.zeros((1, 5, 2)))
    with pytest.raises(ValueError, match="not both"):
        ev.typicality(np.zeros((1, 5, 2)), STANDARD, epsilon=1, prob=0.9)
