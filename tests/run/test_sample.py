"""``sample`` under either host."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hosts import host_named
from numpyro.diagnostics import effective_sample_size
from posteriors import POSTERIORS, assert_agrees, eight_schools, funnel, normal
from scipy import special, stats
from targets import assert_mean, assert_normal

from pp_bounded import SamplingWarning, diagnose
from pp_bounded._ensemble import walk
from pp_bounded._run import store

SHORT = {"num_chains": 2, "num_samples": 200, "ess": 20}
FEW = {"num_samples": 100, "ess": 150, "num_warmup": 20}
SAVED = Path(__file__).parent / "saved"
JAX = host_named("numpyro")


@pytest.fixture(scope="module")
def model(host):
    """The posterior of the log of x is N(y/2, 1/2)."""

    def model(y):
        x = host.ppl.sample("x", host.dist.LogNormal(0.0, 1.0))
        host.ppl.sample("y", host.dist.Normal(host.xp.log(x), 1.0), obs=y)

    return model


def run(host, model, *args, **options):
    return host.sample(model, *args, **{"seed": 0, "progress_bar": False} | options)


def draw(host, model, y=3.0, **options):
    return run(host, model, host.array(y), **options)


def test_chains_go_on_until_they_are_healthy(host, model, capsys):
    idata = draw(host, model, num_samples=40, log_likelihood=True, progress_bar=True)
    x = idata.posterior["x"].values
    assert len(x) == 4
    assert 100 < x.shape[1] == idata.log_likelihood.sizes["draw"] < 2000
    assert len({chain.tobytes() for chain in x}) == 4
    assert diagnose(idata).healthy
    assert_normal(np.log(x), 1.5, 0.5**0.5)
    np.testing.assert_allclose(idata.unconstrained_posterior["x"], np.log(x), atol=1e-5)
    lp = stats.norm.logpdf(np.log(x)) + stats.norm.logpdf(3 - np.log(x))
    np.testing.assert_allclose(idata.sample_stats["lp"], lp, atol=1e-4)
    assert "R-hat=1.0" in capsys.readouterr().err


@pytest.mark.parametrize("name", POSTERIORS)
def test_means_sds_and_tails_are_the_exact_ones(host, name, optimised):
    model, exact = POSTERIORS[name](host)
    # The walk has hundreds of steps to a draw.
    slow = name == "random_walk"
    idata = run(host, model, **({"num_samples": 200, "max_samples": 200} if slow else {}))
    assert "mode" not in idata.sample_stats
    assert slow or diagnose(idata).healthy
    for site, truth in exact.items():
        # The variance of Student's t with three degrees of freedom has no finite error.
        assert_agrees(idata.posterior[site].values, truth, variance=name != "student")


@pytest.mark.filterwarnings("ignore:.*proposals diverged:pp_bounded.SamplingWarning")
@pytest.mark.parametrize("name", ["Neal's", "centred schools"])
def test_a_funnel_is_one_mode_whose_neck_is_reached(name, optimised):
    model, exact = funnel(JAX) if name == "Neal's" else eight_schools(JAX, centred=True)
    idata = run(JAX, model)
    assert "mode" not in idata.sample_stats
    for site, truth in exact.items():
        assert_agrees(idata.posterior[site].values, truth)


@pytest.mark.parametrize("shown", [True, False])
def test_a_slow_export_has_a_bar_only_if_the_run_has(host, model, shown, capsys, monkeypatch):
    monkeypatch.setattr("pp_bounded._progress.PATIENCE", 0)
    draw(host, model, **SHORT, log_likelihood=True, progress_bar=shown)
    printed = capsys.readouterr().err
    assert "log_likelihood" in printed if shown else not printed


def test_the_cap_ends_chains_that_have_not_mixed_with_a_warning(host, model):
    with pytest.warns(SamplingWarning, match="not mixed in the 40 draws") as caught:
        idata = draw(host, model, num_samples=20, max_samples=40)
    assert caught[0].filename == __file__
    assert not diagnose(idata).healthy


def test_the_kernels_settings_are_taken_and_others_refused(host, model):
    idata = draw(host, model, radius=0.5)
    inside = stats.truncnorm(-(0.5**0.5), 0.5**0.5, 1.5, 0.5**0.5)
    assert_agrees(np.log(idata.posterior["x"].values), inside.rvs(10**5, random_state=0))
    assert diagnose(idata).wall_binds
    assert not idata.posterior.attrs["exact"]
    for bad, message in [
        ({"thinning": 2}, "Unknown keywords"),
        ({"draws": 2}, "num_samples= in place of draws="),
        ({"max_samples": 5}, "max_samples"),
        ({"init_params": {"x": host.array([0.0])}}, "leading axis of 4, one per chain"),
        ({"center": {"x": -1.0}}, "center is not finite"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            draw(host, model, **bad)
    with pytest.raises(ValueError, match=r"NaN or infinite at the start, in .*'y'"):
        draw(host, model, np.nan)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_steps": 3, "temperature": 2.0},
        {"beta": 30.0, "region": "ellipsoid", "boundary": "reject"},
        {"center": {"x": 4.0}, "dense_mass": True, "num_warmup": 30},
        {"curvature": "diagonal", "inverse_mass_matrix": 0.5, "adapt_mass_matrix": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_exact_variant_of_the_kernel_is_exact_in_lockstep(host, model, settings):
    x = draw(host, model, **settings).posterior["x"].values
    assert_normal(np.log(x), 1.5, (settings.get("temperature", 1) / 2) ** 0.5)


def test_mini_batches_give_the_exact_posterior(host):
    y = host.array(np.repeat([0.0, 10.0], 20))

    def model():
        mean = normal(host, "mean", 0.0, 1e3)
        with host.ppl.plate("row", 40, subsample_size=20) as rows:
            host.ppl.sample("y", host.dist.Normal(mean, 1.0), obs=y[rows])

    assert_normal(run(host, model, **FEW).posterior["mean"].values, 5, 40**-0.5, min_ess=100)


def test_a_pyro_model_that_branches_on_a_value_is_sampled_chain_by_chain():
    h = host_named("pyro")

    def model():
        x = normal(h, "x", 0.0, 1.0)
        h.ppl.factor("f", -(x**2) if x > 0 else 0 * x)

    # Half-normals of sd 1 on the left and 1/√3 on the right.
    x = np.random.default_rng(0).normal(size=200_000)
    kept = np.random.default_rng(1).uniform(size=x.size) < np.exp(-(x**2) * (x > 0))
    assert_agrees(run(h, model, **FEW).posterior["x"].values, x[kept])


def test_a_compiled_walk_is_exact(monkeypatch, optimised):
    monkeypatch.setattr("pp_bounded._ensemble.walk._COMPILING", 0)
    model, exact = POSTERIORS["banana"](JAX)
    idata = run(JAX, model, ess=5000)
    for site, truth in exact.items():
        assert_agrees(idata.posterior[site].values, truth, min_ess=4000)


def test_a_walk_that_is_compiled_midway_goes_on_with_each_chain_where_it_was(monkeypatch):
    monkeypatch.setattr("pp_bounded._ensemble.walk._COMPILING", 1e6)
    made = []

    def noted(*args):
        made.append((found := together(*args))[2])
        return found

    def checked(self, chains, count, thinning=1, **options):
        if chains.warm:
            chains = chains._replace(spent=1e6 - 10 * walk.TURN)
        end, block = call(self, chains, count, thinning, **options)
        if chains.warm and thinning == 1 and chains.centring is None:
            path = np.concatenate([chains.point.offset[None], block.offsets])
            jumps = np.sum(np.diff(path, axis=0) ** 2, axis=-1)
            np.testing.assert_allclose(block.reports["squared_jump"], jumps, rtol=1e-3, atol=1e-5)
            np.testing.assert_allclose(end.point.offset, path[-1])
            uneven.append(np.ptp(made[-1]))
        return end, block

    together, call, uneven = walk.together, walk.Walk.__call__, []
    monkeypatch.setattr(walk, "together", noted)
    monkeypatch.setattr(walk.Walk, "__call__", checked)
    x = run(JAX, lambda: JAX.ppl.sample("x", dist.Gamma(0.3))).posterior["x"].values
    assert max(uneven) > 0
    assert_mean(x, 0.3)


def test_a_compiled_walk_keeps_each_modes_chains_in_their_cell(monkeypatch, optimised):
    """Chains that were free would pass from the narrow hump into the wide one that it overlaps."""
    monkeypatch.setattr("pp_bounded._ensemble.walk._COMPILING", 0)
    masses, means, sds = np.array([[0.3, 0.5, 0.2], [-2.0, 0, 3], [0.3, 1, 0.5]])

    def model():
        numpyro.sample(
            "x", dist.MixtureSameFamily(dist.Categorical(masses), dist.Normal(means, sds))
        )

    centers = [{"x": mean} for mean in means]
    idata = JAX.sample_mixture(JAX.BoundedMALA(model), modes=centers, seed=0, progress_bar=False)
    x, mode = idata.posterior["x"].values, idata.sample_stats["mode"].values
    assert x[mode == 0].max() < x[mode == 2].min()
    assert_mean(x, masses @ means)


def test_where_the_density_is_zero_chains_turn_round_at_little_cost(host):
    def model():
        x = normal(host, "x", 0.0, 1.0)
        host.ppl.factor("f", host.xp.where(x > 0.5, 0.0, -np.inf))

    idata = run(host, model)
    assert_agrees(idata.posterior["x"].values, stats.truncnorm(0.5, 99).rvs(10**5, random_state=0))
    assert idata.sample_stats["num_gradients"].mean() < 20


def test_constant_entries_do_not_count_as_slow():
    idata = run(JAX, lambda: JAX.ppl.sample("r", JAX.dist.LKJ(3, 2.0)))
    assert idata.posterior.sizes["draw"] == 1000
    assert diagnose(idata).healthy


def flat_ridge(h):
    a, b = (h.ppl.sample(n, h.dist.ImproperUniform(h.dist.constraints.real, (), ())) for n in "ab")
    h.ppl.sample("y", h.dist.Normal(a + b + normal(h, "c", 0.0, 1.0), 1.0), obs=h.array(1.0))


def test_the_sites_of_an_improper_posterior_are_named(host):
    with pytest.warns(SamplingWarning, match="improper in 'a', 'b'"):
        idata = run(host, flat_ridge, host, num_samples=100)
    assert idata.posterior.sizes["draw"] == 100
    assert "'a', 'b'" in diagnose(idata).advice[0]
    assert "longer" not in " ".join(diagnose(idata).advice)


def test_they_are_named_under_mcmc_too():
    mcmc = JAX.run(JAX.BoundedMALA(lambda: flat_ridge(JAX)), warmup=200, draws=200)
    assert "'a', 'b'" in diagnose(mcmc).advice[0]


@pytest.mark.filterwarnings("error::pp_bounded.SamplingWarning")
def test_the_time_of_a_change_has_its_exact_posterior():
    """Only jumps of the density hold it in, so its gradient is the prior's."""
    counts = np.random.default_rng(0).poisson(np.repeat([3.0, 1.0], [40, 60]))

    def model():
        time = numpyro.sample("time", dist.Uniform(0, 100))
        rates = numpyro.sample("rates", dist.Exponential().expand([2]))
        numpyro.sample("y", dist.Poisson(rates[(np.arange(100) >= time).astype(int)]), obs=counts)

    years, early = np.arange(1, 101), np.cumsum(counts)
    parts = (early + 1, years + 1), (early[-1] - early + 1, 101 - years)
    chances = special.softmax(sum(special.gammaln(a) - a * np.log(b) for a, b in parts))
    times = JAX.sample(model, seed=0).posterior["time"].values
    assert effective_sample_size(times) > 300
    assert_mean(times, chances @ (years - 0.5))


def test_two_threads_may_sample_at_once(host, model):
    with ThreadPoolExecutor(2) as threads:
        both = list(threads.map(lambda y: draw(host, model, y, **SHORT), [3.0, -3.0]))
    for idata, y in zip(both, [3.0, -3.0], strict=True):
        np.testing.assert_array_equal(
            idata.posterior["x"], draw(host, model, y, **SHORT).posterior["x"]
        )


def interrupted(call, saves):
    """Press Ctrl-C during the save of that number."""
    save, count = store.Journal.save, iter(range(1, 1000))

    def pressing(journal, state):
        save(journal, state)
        if next(count) == saves:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(store.Journal, "save", pressing)
        patch.setattr(store.Journal, "due", True)
        call()


def test_the_draws_are_the_same_on_workers_and_after_interruptions(host, tmp_path):
    def roots(y):
        host.ppl.sample("y", host.dist.Normal(normal(host, "x", 0.3, 3.0) ** 2, 0.5), obs=y)

    def same(**options):
        found = draw(host, roots, **SHORT, **options)
        for group, name in [("posterior", "x"), ("sample_stats", "lp"), ("region", "acceptance")]:
            np.testing.assert_array_equal(found[group][name], unbroken[group][name])

    unbroken = draw(host, roots, **SHORT)
    with ThreadPoolExecutor(2) as executor:
        same(executor=executor)
    for saves in (3, 6, 7):
        interrupted(lambda: draw(host, roots, **SHORT, checkpoint=tmp_path), saves)
    same(checkpoint=tmp_path)
    same(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="data"):
        draw(host, roots, 2.0, **SHORT, checkpoint=tmp_path)
    (tmp_path / "mode-1.draws").write_bytes(b"cut")
    with pytest.raises(ValueError, match="draws is damaged"):
        same(checkpoint=tmp_path)
    (tmp_path / "mode-1.draws").unlink()
    assert draw(host, roots, **SHORT, checkpoint=tmp_path).posterior.sizes["draw"] > 200


def test_a_checkpoint_goes_on_to_a_higher_cap_and_keeps_its_draws(host, model, tmp_path):
    with pytest.warns(SamplingWarning):
        first = draw(host, model, num_samples=32, max_samples=32, checkpoint=tmp_path)
    second = draw(host, model, num_samples=32, checkpoint=tmp_path)
    assert diagnose(second).healthy
    assert np.isin(first.posterior["x"], second.posterior["x"]).all()


def capped(h, cap):
    def model(y):
        x = h.ppl.sample("x", h.dist.LogNormal(0.0, 1.0))
        h.ppl.sample("y", h.dist.Normal(h.xp.minimum(x, h.array(cap)), 1.0), obs=y)

    return model


def test_a_checkpoint_refuses_a_model_that_differs_only_far_away(host, tmp_path):
    draw(host, capped(host, 900.0), **SHORT, checkpoint=tmp_path)
    draw(host, capped(host, 900.0), **SHORT, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in the model"):
        draw(host, capped(host, 800.0), **SHORT, checkpoint=tmp_path)


def test_a_worker_whose_model_is_another_is_refused(host):
    class Importing(ThreadPoolExecutor):
        """As a process that imports the model's module afresh."""

        def submit(self, *job):
            host.ppl.sd_of_the_test = 1.0
            return super().submit(*job)

    def model():
        normal(host_named(name), "x", 0.0, host_named(name).ppl.sd_of_the_test)

    name, host.ppl.sd_of_the_test = host.name, 3.0
    assert_normal(run(host, model).posterior["x"].values, 0, 3)
    with Importing(1) as executor, pytest.raises(ValueError, match="runs on a worker"):
        run(host, model, executor=executor)
    del host.ppl.sd_of_the_test


def test_the_last_releases_checkpoint_keeps_its_draws_and_goes_on(tmp_path):
    folder = shutil.copytree(SAVED / "format-2-sample", tmp_path / "run")
    options = {"key": jax.random.key(0), "num_chains": 2, "num_samples": 30, "checkpoint": folder}
    with pytest.raises(ValueError, match="another model"):
        JAX.sample(capped(JAX, 2.5), 3.0, **options, progress_bar=False)
    with pytest.warns(UserWarning, match="earlier release began"):
        idata = JAX.sample(capped(JAX, 9.0), 3.0, **options, progress_bar=False)
    stored = json.loads((SAVED / "expected.json").read_text())["sample"]
    np.testing.assert_allclose(idata.posterior["x"][:, :30], stored, rtol=1e-6)
    assert diagnose(idata).healthy
