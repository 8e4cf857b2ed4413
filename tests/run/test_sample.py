"""``sample`` under either host."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hosts import host_named
from posteriors import normal
from targets import assert_normal

from pp_bounded import SamplingWarning, diagnose
from pp_bounded._run import convergent

SHORT = {"num_chains": 2, "num_warmup": 105, "num_samples": 50, "ess": 20}


@pytest.fixture(autouse=True)
def _one_process(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)


@pytest.fixture(scope="module")
def model(host):
    """The posterior of the log of x is N(y/2, 1/2)."""

    def model(y):
        x = host.ppl.sample("x", host.dist.LogNormal(0.0, 1.0))
        host.ppl.sample("y", host.dist.Normal(host.xp.log(x), 1.0), obs=y)

    return model


def draw(host, model, y=3.0, **options):
    return host.sample(model, host.array(y), **host.seed, **{"progress_bar": False} | options)


@pytest.mark.filterwarnings("error::pp_bounded.SamplingWarning")
def test_chains_go_on_until_they_are_healthy(host, model, capsys):
    idata = draw(
        host, model, num_warmup=150, num_samples=40, log_likelihood=True, progress_bar=True
    )
    x = idata.posterior["x"].values
    assert len(x) == 4
    assert 100 < x.shape[1] == idata.log_likelihood.sizes["draw"] < 2000
    assert len({chain.tobytes() for chain in x}) == 4
    assert diagnose(idata).healthy
    assert_normal(np.log(x), 1.5, 0.5**0.5)
    np.testing.assert_allclose(idata.unconstrained_posterior["x"], np.log(x), atol=1e-5)
    assert "R-hat=1.0" in capsys.readouterr().err


@pytest.mark.parametrize("shown", [True, False])
def test_a_slow_export_has_a_bar_only_if_the_run_has(host, model, shown, capsys, monkeypatch):
    monkeypatch.setattr("pp_bounded._progress.PATIENCE", 0)
    draw(host, model, **SHORT, log_likelihood=True, progress_bar=shown)
    printed = capsys.readouterr().err
    assert "log_likelihood" in printed if shown else not printed


def test_the_cap_ends_chains_that_cannot_agree_with_a_warning(host):
    def potential(values):
        return 20 * ((values["x"] ** 2 - 4) ** 2).sum()

    options = SHORT | {"max_samples": 120, "init_params": {"x": host.array([[-2.1], [2.1]])}}
    with pytest.warns(SamplingWarning, match="not mixed in the 120 draws.*'x'") as caught:
        idata = host.sample(potential_fn=potential, **host.seed, **options, progress_bar=False)
    assert caught[0].filename == __file__
    assert "sample_mixture" in str(diagnose(idata))


def test_the_kernels_settings_are_taken_and_others_refused(host, model):
    idata = draw(host, model, **SHORT, radius=0.1)
    assert abs(np.log(idata.posterior["x"]) - 1.5).max() < 0.11
    for bad, message in [
        ({"thinning": 2}, "Unknown keywords"),
        ({"max_samples": 5}, "max_samples"),
        ({"init_params": {"x": host.array([0.0])}}, "leading axis of 4, one per chain"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            draw(host, model, **bad)


def test_the_draws_are_the_same_on_workers_and_after_an_interruption(host, model, tmp_path):
    def same(**options):
        found = draw(host, model, **SHORT, **options)
        for group, name in [("posterior", "x"), ("sample_stats", "lp"), ("region", "acceptance")]:
            np.testing.assert_array_equal(found[group][name], unbroken[group][name])

    unbroken = draw(host, model, **SHORT)
    with ThreadPoolExecutor(2) as executor:
        same(executor=executor)
    save = convergent.Journal.save

    def dying(journal, done, *args, **header):
        save(journal, done, *args, **header)
        if done > 120:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convergent.Journal, "save", dying)
        patch.setattr(convergent.Journal, "due", True)
        patch.setattr(convergent, "_SLICE_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            draw(host, model, **SHORT, checkpoint=tmp_path)
    same(checkpoint=tmp_path)
    same(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="data"):
        draw(host, model, 2.0, **SHORT, checkpoint=tmp_path)


def test_on_several_cores_the_draws_are_the_same(host, model, monkeypatch):
    alone = draw(host, model, **SHORT)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    np.testing.assert_array_equal(draw(host, model, **SHORT).posterior["x"], alone.posterior["x"])


def test_new_data_compiles_nothing_but_a_changed_closure_is_seen():
    h, prior, compiled = host_named("numpyro"), {"mean": np.zeros(2)}, []

    def model(y):
        scale = h.ppl.sample("unused", h.dist.HalfNormal(1.0))
        x = normal(h, "x", prior["mean"] + 0 * scale, 1.0, 2)
        h.ppl.sample("y", h.dist.Normal(x, 1.0), obs=y)

    def listen(event, duration, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    draw(h, model, [0.0, 0.0])
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        second = draw(h, model, [8.0, 8.0], ess=5000)
        assert not compiled
        prior["mean"] += 4
        third = draw(h, model, [8.0, 8.0])
        prior["mean"] = prior["mean"] + 4
        fourth = draw(h, model, [8.0, 8.0])
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert_normal(second.posterior["x"].values, 4, 0.5**0.5)
    assert_normal(third.posterior["x"].values, 6, 0.5**0.5)
    assert_normal(fourth.posterior["x"].values, 8, 0.5**0.5)


def test_threads_keep_the_callers_precision(float64):
    h = host_named("numpyro")
    idata = h.sample(lambda: normal(h, "x", 1e9, 1.0), **h.seed, progress_bar=False)
    assert_normal(idata.posterior["x"].values, 1e9, 1)
