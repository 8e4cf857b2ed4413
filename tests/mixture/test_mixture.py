import json
import shutil
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import special, stats
from targets import INF, PLAIN, assert_mean, assert_normal

from pp_bounded import BoundedMALA, ModeWarning, diagnose, resample, sample_mixture
from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import assemble, with_weights
from pp_bounded._mixture.weights import log_mass_inside, stacking

KEY = jax.random.key(0)
MEANS, SDS, MASSES = np.array([-6.0, 5.0]), np.array([0.5, 1.0]), np.array([0.8, 0.2])
CENTERS = [{"x": mean} for mean in MEANS]


def two_humps(y=None):
    x = numpyro.sample(
        "x", dist.MixtureSameFamily(dist.Categorical(MASSES), dist.Normal(MEANS, SDS))
    )
    if y is not None:
        numpyro.sample("y", dist.Normal(x, 1), obs=y)


@pytest.fixture(scope="module")
def kernel():
    return BoundedMALA(two_humps, radius=1)


def mixture(kernel, *args, **options):
    return sample_mixture(kernel, *args, key=KEY, **{"progress_bar": False} | options)


@pytest.fixture(scope="module")
def found(kernel):
    starts = {"x": np.array([-8.0, 3, -5, 7, 6])}
    return mixture(
        kernel, modes=5, init_params=starts, chains_per_mode=2, mode_weights="evidence",
        num_samples=2000, thinning=2, log_prior=True, prior_predictive=50,
    )  # fmt: skip


def test_searches_that_coincide_merge_and_chains_share_their_modes_region(found):
    np.testing.assert_array_equal(found.region["mode"], [0, 0, 1, 1])
    np.testing.assert_allclose(found.center["x"], [-6, -6, 5, 5], atol=0.01)
    assert found.region.attrs["merged_modes"] == 3
    x, labels = found.posterior["x"].values, found.sample_stats["mode"].values
    assert found.log_prior["x"].shape == x.shape
    assert found.prior["x"].shape == (1, 50)
    assert found.sample_stats["num_gradients"].min() >= 2
    np.testing.assert_array_equal(labels, x > 0)
    np.testing.assert_allclose(np.sum(labels == 0, axis=1), 1000, atol=1)
    for mode, (mean, sd) in enumerate(zip(MEANS, SDS, strict=True)):
        own = np.stack(
            [chain[chosen == mode][:170] for chain, chosen in zip(x, labels, strict=True)]
        )
        assert_normal(own, mean, sd * stats.truncnorm(-1 / sd, 1 / sd).std())


def test_evidence_weights_are_the_posteriors_masses_inside_the_regions(found):
    masses = MASSES * (2 * stats.norm.cdf(1 / SDS) - 1)
    np.testing.assert_allclose(found.region["log_evidence"][::2], np.log(masses), atol=1e-3)
    weights = masses / masses.sum()
    np.testing.assert_allclose(found.region["chain_weight"], np.repeat(weights / 2, 2), atol=1e-3)
    assert found.region.attrs["effective_modes"] == pytest.approx(1 / np.sum(weights**2), rel=1e-2)
    assert not found.region["overlap"].any()
    diagnosis = diagnose(found)
    assert diagnosis.shared_mode
    assert diagnosis.r_hat < 1.02
    assert "2 modes, worth 1.3" in str(diagnosis)


def test_evaluation_reads_the_weights(found):
    assert ev.hdr(found.posterior["x"], prob=0.5).intervals.max() < 0


def test_resampling_gives_one_chain_in_which_each_mode_has_its_share(found):
    equal = resample(found, seed=0)
    x, weight = equal.posterior["x"].values, 2 * float(found.region["chain_weight"][0])
    assert x.shape == (1, found.posterior["x"].size)
    assert np.mean(x < 0) == pytest.approx(weight, abs=1 / x.size)
    np.testing.assert_array_equal(equal.sample_stats["mode"], x > 0)
    prior = special.logsumexp(stats.norm(MEANS, SDS).logpdf(x[..., None]), b=MASSES, axis=-1)
    np.testing.assert_allclose(equal.log_prior["x"], prior, atol=1e-4)


def test_resampling_follows_the_weights_of_chains():
    chains = xr.Dataset({"x": (("chain", "draw"), np.repeat([[0.0], [1]], 100, axis=1))})
    chains = with_weights(chains.assign_coords(chain=[0, 1], draw=range(100)), [0, 1], [0.8, 0.2])
    equal = resample(assemble({"posterior": chains}), seed=0)
    assert equal.posterior["x"].shape == (1, 125)
    assert float(equal.posterior["x"].mean()) == pytest.approx(0.2)
    np.testing.assert_array_equal(equal.sample_stats["mode"], equal.posterior["x"])


def test_weights_may_be_equal_or_given_and_stacking_follows_held_out_data(kernel):
    equal = mixture(kernel, modes=CENTERS, num_samples=50, mode_weights="equal")
    np.testing.assert_array_equal(equal.region["chain_weight"], [0.5, 0.5])
    given = mixture(kernel, modes=CENTERS + CENTERS[:1], num_samples=50, mode_weights=[1, 2, 5])
    np.testing.assert_allclose(given.region["chain_weight"], [0.75, 0.25])
    held_out = (np.repeat(MEANS, [3, 7]),)
    stacked = mixture(
        kernel, modes=CENTERS, num_samples=50, mode_weights="stacking", held_out=held_out
    )
    np.testing.assert_allclose(stacked.region["chain_weight"], [0.3, 0.7], atol=1e-4)


def test_overlap_is_the_share_of_draws_in_another_region():
    kernel = BoundedMALA(
        potential_fn=lambda x: 0 * x, radius=1, step_size=3.0, num_steps=1, **PLAIN
    )
    idata = mixture(kernel, modes=[0.0, 1.5], chains_per_mode=4, mode_weights="equal")
    # 4,000 nearly independent draws, a quarter of which lie in the other interval.
    assert float(idata.region["overlap"].mean()) == pytest.approx(0.25, abs=4.5 * 0.007)
    assert "counts the posterior twice" in " ".join(str(diagnose(idata)).split())


@pytest.mark.filterwarnings("ignore::pp_bounded.InexactWarning")
def test_a_chain_that_blows_up_says_so_and_loses_no_other_mode():
    def potential(x):
        gentle, stiff = 0.5 * (x + 50) ** 2, 1e4 * (x - 50) ** 4
        return jnp.where(
            x < -100, jnp.where(x < -1e3, jnp.nan, gentle), jnp.where(x < 0, gentle, stiff)
        )

    kernel = BoundedMALA(
        potential_fn=potential, radius=INF, correction="none", step_size=0.5, num_steps=1, **PLAIN
    )
    with pytest.warns(ModeWarning) as caught:
        idata = mixture(kernel, modes=[51.0, -50.0, -2e3], num_samples=4000)
    lost = sorted(str(w.message) for w in caught if w.category is ModeWarning)
    assert "Mode 1 is left out of the mixture. Its chain blew up" in lost[0]
    assert "Mode 3 is left out of the mixture. The log density is NaN" in lost[1]
    assert idata.region.attrs["lost_modes"] == 2
    assert_mean(idata.posterior["Param:0"].values, -50)
    with pytest.raises(FloatingPointError, match="Lower the step size"):
        mixture(kernel, modes=[51.0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modes": 0}, "modes must be a whole number"),
        ({"modes": []}, "one centre for each"),
        ({"modes": CENTERS[0]}, "one centre for each"),
        ({"modes": [CENTERS[0], {"z": 1}]}, r"center names \['z'\]"),
        ({"modes": 2, "mode_weights": "best"}, "'stacking'"),
        ({"modes": 2, "mode_weights": [1]}, "2 positive numbers"),
        ({"modes": 2, "mode_weights": "stacking"}, "needs data"),
        ({"modes": 2, "held_out": (np.zeros(2),)}, "held_out is for"),
        ({"modes": 2, "init_params": {"x": np.zeros(3)}}, "leading axis of 2"),
        ({"modes": 2, "y": 1}, "model_kwargs"),
        ({"modes": 2, "thinning": 0}, "thinning"),
        ({"modes": CENTERS, "num_samples": 2 * 10**9, "chains_per_mode": 1000}, "Raise thinning"),
    ],
)
def test_bad_requests_are_refused_before_sampling(kernel, options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        mixture(kernel, **options)


@pytest.mark.parametrize("share", [0.4, 1.0, 1.5])
def test_the_gaussians_mass_in_a_ball_matches_simulation(share):
    variances = np.array([9, 4, 1, 1, 0.1])
    squares = np.random.default_rng(0).chisquare(1, (400_000, 5)) @ variances
    radius = share * variances.sum() ** 0.5
    assert log_mass_inside(variances, radius) == pytest.approx(
        np.log(np.mean(squares < radius**2)), abs=0.04
    )


def test_the_mass_in_a_small_ball_stays_finite_in_high_dimensions():
    # The series P(a, x) = xᵃ e⁻ˣ / Γ(a + 1) · Σ xⁿ / ((a + 1)…(a + n)).
    a, x = 50_000, 12_500
    series = 1 + np.cumprod(x / (a + np.arange(1, 60))).sum()
    expected = a * np.log(x) - x - special.gammaln(a + 1) + np.log(series)
    assert log_mass_inside(np.ones(2 * a), (2 * x) ** 0.5) == pytest.approx(expected, abs=0.01)


def test_stacking_satisfies_the_conditions_for_an_optimum():
    y = np.random.default_rng(0).standard_t(3, 500)
    log_density = stats.norm([[0], [0], [30]], [[0.8], [3], [1]]).logpdf(y)
    weights = stacking(log_density)
    density = np.exp(log_density)
    np.testing.assert_allclose((density / (weights @ density)).mean(axis=1)[:2], 1, atol=1e-4)
    assert weights[2] < 1e-6


def test_sites_named_like_the_chains_labels_are_kept():
    values = {name: (("chain", "draw"), [[7.0], [8.0]]) for name in ("weight", "mode")}
    with pytest.warns(UserWarning, match="stored as 'mode_'"):
        labelled = with_weights(xr.Dataset(values), np.arange(2), np.array([0.9, 0.1]))
    assert labelled["weight"].values.tolist() == labelled["mode_"].values.tolist() == [[7], [8]]
    assert labelled["chain_weight"].values.tolist() == [0.9, 0.1]


def test_with_a_checkpoint_memory_stays_flat_in_the_length_of_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("pp_bounded._run.windows.WINDOW_BYTES", 2**19)
    monkeypatch.setattr("pp_bounded._io.netcdf.BLOCK_BYTES", 2**19)
    monkeypatch.setattr("pp_bounded._ensemble.lockstep.Batched.room", 2**18)
    monkeypatch.setattr("pp_bounded.evaluation._mixing._WATCHED_VALUES", 2**16)
    kernel, peaks = (
        BoundedMALA(potential_fn=lambda x: (x**2).sum() / 2, curvature=1.0, num_steps=1),
        [],
    )
    for length in (8, 300, 600):
        tracemalloc.start()
        options = {"num_samples": length, "num_warmup": 0, "checkpoint": tmp_path / str(length)}
        x = mixture(kernel, modes=[np.zeros(4096)], **options).posterior["Param:0"]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert x.shape == (1, 600, 4096)
    assert peaks[2] - peaks[1] < 0.1 * x.nbytes


@pytest.mark.parametrize("name", ["mixture", "stopped-mixture"])
def test_the_last_releases_checkpoints_keep_their_draws(name, tmp_path, recwarn):
    def roots():
        x = numpyro.sample("x", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(x**2, 0.5), obs=4.0)

    saved = Path(__file__).parents[1] / "run" / "saved"
    folder = shutil.copytree(saved / f"format-2-{name}", tmp_path / "run")
    options = {"modes": [{"x": 2.0}, {"x": -2.0}], "num_samples": 20, "mode_weights": "equal"}
    x = mixture(BoundedMALA(roots), checkpoint=folder, **options).posterior["x"].values
    first, second = json.loads((saved / "expected.json").read_text())["mixture"]
    stopped = name != "mixture"
    np.testing.assert_allclose(x[x > 0], first)
    np.testing.assert_allclose(x[x < 0][: 12 if stopped else 20], second[: 12 if stopped else 20])
    assert x.size == 40
    assert stopped == any("earlier release began" in str(one.message) for one in recwarn)
