"""What a NUTS user does, and the traps in NumPyro's driver."""

import os
import pickle
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, Predictive, init_to_value
from scipy import stats
from targets import INF, PLAIN, assert_mean, assert_normal, normal_mean, run, standard_normal

from pp_bounded import BoundedMALA, WallWarning, diagnose, to_inference_data

KEY = jax.random.key(0)
Y = np.linspace(-1, 3, 25)
SD = 25.01**-0.5


def constrained():
    numpyro.sample("simplex", dist.Dirichlet(np.array([2.0, 3, 5])))
    factor = numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
    top = numpyro.sample("top", dist.Gamma(3, 2))
    numpyro.sample("below", dist.Uniform(0, top))
    numpyro.deterministic("correlation", (factor @ factor.T)[0, 2])


@pytest.mark.parametrize("x64", [False, True])
def test_constrained_simplex_cholesky_and_deterministic_sites_have_their_laws(x64):
    with jax.enable_x64(x64):
        draws = run(BoundedMALA(constrained, radius=INF), draws=5000).get_samples(True)
    assert {value.dtype for value in draws.values()} == {np.dtype("f8" if x64 else "f4")}
    assert_mean(draws["simplex"], [0.2, 0.3, 0.5])
    assert_normal(draws["top"], 1.5, 0.75**0.5)
    assert_mean(draws["below"], 0.75)
    # Under LKJ(η) a correlation of an n × n matrix has variance 1 / (2η + n − 1).
    assert_normal(draws["correlation"], 0, 6**-0.5)


def pair():
    numpyro.sample("x", dist.Normal(np.array([5.0, -5.0]), 1))


@pytest.mark.parametrize(
    ("method", "make_key"),
    [
        ("sequential", jax.random.PRNGKey),
        ("vectorized", jax.random.PRNGKey),
        ("vectorized", jax.random.key),
        ("parallel", jax.random.PRNGKey),
        ("parallel", jax.random.key),
        (jax.vmap, jax.random.key),
    ],
)
def test_every_chain_method_and_key_style_gives_distinct_chains(method, make_key):
    kernel = BoundedMALA(pair, beta=5, curvature=1.0, adapt_mass_matrix=False)
    mcmc = MCMC(
        kernel, num_warmup=100, num_samples=500, num_chains=2, chain_method=method,
        progress_bar=False,
    )  # fmt: skip
    mcmc.run(make_key(0))
    assert mcmc.chain_method == method
    x = mcmc.get_samples(group_by_chain=True)["x"]
    assert x.shape == (2, 500, 2)
    assert abs(np.corrcoef(x[0, :, 0], x[1, :, 0])[0, 1]) < 0.3
    assert_normal(x, np.array([5, -5]), 1)
    np.testing.assert_allclose(to_inference_data(mcmc).center["x"], [[5, -5]] * 2, atol=0.01)


@pytest.fixture(scope="module")
def warmed():
    kernel = BoundedMALA(normal_mean, beta=8)
    mcmc = MCMC(kernel, num_warmup=300, num_samples=1000, progress_bar=False, jit_model_args=True)
    mcmc.warmup(KEY, Y)
    state = mcmc.post_warmup_state

    def resume(key=KEY, y=Y, start=state):
        mcmc.post_warmup_state = start
        mcmc.run(key, y)
        jax.effects_barrier()
        return mcmc

    return state, resume


def test_run_after_warmup_samples_with_the_warmups_tuning(warmed, capsys):
    state, resume = warmed
    mcmc = resume()
    assert_normal(mcmc.get_samples(True)["mean"], Y.sum() / 25.01, SD)
    fields = mcmc.get_extra_fields()
    assert set(fields) == {
        "potential_energy", "energy", "accept_prob", "step_size", "diverging", "num_gradients",
        "num_reflections", "distance",
    }  # fmt: skip
    assert np.all(fields["step_size"] == state.step_size)
    # Tuned steps are exact for this Gaussian, and one is a whole trajectory.
    assert fields["accept_prob"].mean() > 0.99
    assert fields["num_gradients"].mean() < 1.5 * state.adapt_state.repeats
    mean = mcmc.get_samples()["mean"]
    joint = stats.norm(0, 10).logpdf(mean) + stats.norm(mean[:, None]).logpdf(Y).sum(axis=1)
    np.testing.assert_allclose(fields["potential_energy"], -joint, rtol=1e-5)
    mcmc.print_summary()
    assert "Number of divergences: 0" in capsys.readouterr().out


def test_predictive_takes_the_draws(warmed):
    def unobserved():
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 10)), 1))

    y = Predictive(unobserved, warmed[1]().get_samples())(KEY)["y"]
    assert_normal(y[None], Y.sum() / 25.01, (1 + SD**2) ** 0.5)


def test_continuing_from_last_state_equals_an_unbroken_run(warmed):
    state, resume = warmed
    last = resume(state.rng_key).last_state
    continued = resume(last.rng_key, start=last).get_samples()["mean"]
    unbroken = run(BoundedMALA(normal_mean, beta=8), Y, draws=2000, jit_model_args=True)
    np.testing.assert_allclose(continued, unbroken.get_samples()["mean"][1000:], atol=1e-5)


def test_new_data_after_warmup_does_not_freeze_the_chain_and_is_reported(warmed):
    state, resume = warmed
    other = 3 * Y - 1.9
    mcmc = resume(state.rng_key, other)
    with pytest.warns(WallWarning, match="data changed"):
        to_inference_data(mcmc)
    assert_normal(mcmc.get_samples(True)["mean"], other.sum() / 25.01, SD)
    assert "other data" in str(diagnose(mcmc))


def test_jit_model_args_finds_each_data_sets_own_centre_with_the_same_compiled_search(warmed):
    mcmc, compiled = warmed[1](start=None), []

    def listen(event, duration, fun_name="", **_):
        compiled.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        mcmc.run(KEY, Y + 40)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    # Without a progress bar NumPyro compiles its own loop anew for each run, under NUTS too.
    assert set(compiled) <= {"jit(_fori_collect_loop)"}
    assert_normal(mcmc.get_samples(True)["mean"], (Y + 40).sum() / 25.01, SD)


def test_with_the_progress_bar_a_second_run_on_new_data_compiles_nothing(monkeypatch):
    for name in ("CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    kernel, compiled = BoundedMALA(normal_mean, radius=INF), []
    mcmc = run(kernel, Y, warmup=60, draws=60, progress_bar=True, jit_model_args=True)

    def listen(event, duration, fun_name="", **_):
        compiled.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        mcmc.run(jax.random.key(1), Y + 40)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
    assert mcmc.get_samples()["mean"].mean() == pytest.approx((Y + 40).sum() / 25.01, abs=SD)


def test_a_kernel_reused_in_a_new_mcmc_sees_what_its_model_closes_over_now():
    place = [0.0]

    def model():
        numpyro.sample("x", dist.Normal(place[0]))

    kernel = BoundedMALA(model, radius=1, num_steps=1, **PLAIN)
    run(kernel, draws=10)
    place[0] = 7.0
    assert run(kernel, draws=10).last_state.region.center == pytest.approx(7, abs=0.01)


def test_a_pickled_run_continues_as_the_original_does(warmed):
    mcmc = warmed[1]()
    copy = pickle.loads(pickle.dumps(mcmc))
    for each in (mcmc, copy):
        each.post_warmup_state = each.last_state
        each.run(jax.random.key(5), Y)
    np.testing.assert_array_equal(copy.get_samples()["mean"], mcmc.get_samples()["mean"])


def test_warmup_alone_has_nothing_to_export(warmed):
    mcmc = warmed[1]()
    mcmc.warmup(KEY, Y)
    with pytest.raises(ValueError, match="no draws"):
        to_inference_data(mcmc)


def test_thinned_counts_cover_every_transition_since_the_previous_kept_draw():
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=np.zeros(3), radius=1, step_size=0.8, num_steps=2,
        **PLAIN,
    )  # fmt: skip
    every, thinned = (run(kernel, warmup=7, draws=103, thinning=n) for n in (1, 10))
    np.testing.assert_array_equal(thinned.get_samples(), every.get_samples()[12::10])
    for name in ("num_gradients", "num_reflections"):
        expected = every.get_extra_fields()[name][3:].reshape(10, 10).sum(axis=1)
        assert expected.all()
        np.testing.assert_array_equal(thinned.get_extra_fields()[name], expected)


def test_a_thinned_run_of_many_weights_stores_only_its_draws():
    size = 10**5
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=np.zeros(size), beta=3, num_steps=1, curvature=1.0
    )
    jax.config.update("jax_disable_most_optimizations", False)
    mcmc = run(kernel, warmup=0, draws=2000, thinning=100)
    jax.config.update("jax_disable_most_optimizations", True)
    assert mcmc.get_samples().shape == (20, size)
    assert {field.shape for field in mcmc.get_extra_fields().values()} == {(20,)}
    assert sum(leaf.size for leaf in jax.tree.leaves(mcmc.last_state)) < 12 * size


def test_a_run_that_cannot_fit_in_memory_is_refused_at_the_start():
    kernel = BoundedMALA(potential_fn=standard_normal, center=np.zeros(10**6))
    with pytest.raises(MemoryError, match=r"TB.*thinning"):
        run(kernel, draws=10**7)


def test_the_progress_bar_shows_step_acceptance_and_wall_contact(monkeypatch, capsys):
    for name in ("CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delitem(os.environ, name, raising=False)
    monkeypatch.setattr("pp_bounded._progress.PATIENCE", 0)
    fixed = {"center": 0.0, "curvature": 1.0, "num_steps": 1, "beta": 2.0}
    kernel = BoundedMALA(potential_fn=standard_normal, **fixed)
    shown = run(kernel, warmup=50, draws=2000, progress_bar=True)
    bar = capsys.readouterr().err
    assert all(word in bar for word in ("Finding the mode", "step size", "acc. prob=0.", "wall="))
    hidden = run(kernel, warmup=50, draws=2000)
    np.testing.assert_allclose(shown.get_samples()[:20], hidden.get_samples()[:20], atol=1e-3)


def test_a_non_finite_proposal_is_rejected_and_counted():
    def potential(x):
        return x - 2 * jnp.log(x)

    kernel = BoundedMALA(
        potential_fn=potential, center=2.0, radius=INF, step_size=1.5, num_steps=1, **PLAIN
    )
    mcmc = run(kernel, draws=20_000)
    assert_normal(mcmc.get_samples(True), 3, 3**0.5)
    assert diagnose(mcmc).divergences == mcmc.get_extra_fields()["diverging"].sum() > 100


def test_temperature_widens_the_draws_and_the_radius_but_not_the_reported_energy():
    mcmc = run(BoundedMALA(normal_mean, beta=6, temperature=4), Y, draws=2000)
    assert_normal(mcmc.get_samples(True)["mean"], Y.sum() / 25.01, 2 * SD)
    assert mcmc.last_state.region.radius == pytest.approx(12 * SD, rel=1e-3)
    mean = mcmc.last_state.z["mean"]
    joint = stats.norm(0, 10).logpdf(mean) + stats.norm(mean).logpdf(Y).sum()
    assert mcmc.last_state.potential_energy == pytest.approx(-joint, rel=1e-5)


def test_a_model_may_use_scan_and_compute_on_its_data_with_numpy():
    def walk(groups):
        def step(position, _):
            return numpyro.sample("x", dist.LogNormal(jnp.log(position), 0.5)), None

        scan(step, 1.0, None, length=len(np.unique(groups)))

    draws = run(BoundedMALA(walk, radius=INF), np.array([0, 1, 1, 2]), draws=2000).get_samples(True)
    assert_normal(np.log(draws["x"]), 0, 0.5 * np.sqrt([1, 2, 3]))


@pytest.mark.parametrize("how", ["init_params", "init_strategy"])
def test_a_chain_with_a_centre_begins_where_the_user_says(how):
    def model():
        numpyro.sample("x", dist.LogNormal())

    kernel = partial(BoundedMALA, model, center={"x": np.e}, radius=3, **PLAIN)
    if how == "init_params":
        state = kernel().init(KEY, 0, {"x": 2})
    else:
        state = kernel(init_strategy=init_to_value(values={"x": np.e**2})).init(KEY, 0)
    assert state.z["x"] == pytest.approx(2)
    assert state.region.center == pytest.approx(1)


def test_a_pytree_potential_keeps_its_structure_and_dtype(float64):
    def potential(z):
        return standard_normal(z["a"][0] - 3) + standard_normal(z["b"] / 2)

    start = {"a": (np.zeros((2, 2), "f4"),), "b": np.zeros(2, "f4")}
    mcmc = run(BoundedMALA(potential_fn=potential, beta=4), chains=2, init_params=start)
    draws = mcmc.get_samples(True)
    assert draws["b"].dtype == np.float32
    assert_normal(draws["a"][0], 3, 1)
    assert_normal(draws["b"], 0, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", WallWarning)
        assert to_inference_data(mcmc).posterior["a.0"].shape == (2, 1000, 2)
