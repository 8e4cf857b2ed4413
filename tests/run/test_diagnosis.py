import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import PLAIN, assert_mean, eight_schools, run, standard_normal

from pp_bounded import BoundedMALA, WallWarning, diagnose, to_inference_data
from pp_bounded._io.inference_data import assemble, groups_of


def test_a_fixed_wall_that_binds_is_reported_with_the_sites_that_press_on_it():
    mcmc = run(BoundedMALA(eight_schools, beta=2.0), warmup=500, chains=4)
    idata = to_inference_data(mcmc)
    np.testing.assert_allclose(idata.center["tau"], 29, rtol=0.02)
    diagnosis = diagnose(idata)
    assert diagnosis == diagnose(mcmc)
    assert diagnosis.wall_binds
    # The other two each have about the tenth of the pressure at which a site is named.
    assert diagnosis.sites[0] == "mu"
    assert (diagnosis.moved, diagnosis.shared_mode, diagnosis.mode_converged) == (True,) * 3
    assert "narrower than the full one" in " ".join(str(diagnosis).split())


def quietly(kernel, **options):
    with warnings.catch_warnings(action="error", category=WallWarning):
        return diagnose(to_inference_data(run(kernel, **options)))


@pytest.fixture(scope="module")
def gaussian():
    kernel = BoundedMALA(potential_fn=standard_normal, center=np.zeros(5), curvature=1.0)
    return to_inference_data(run(kernel, chains=2))


def test_a_default_run_is_healthy_and_its_figures_are_those_of_arviz(gaussian):
    diagnosis = diagnose(gaussian)
    assert diagnosis.healthy
    assert not diagnosis.wall_binds
    assert diagnosis.mode_converged is None
    assert "cuts nothing" in str(diagnosis)
    columns = [
        gaussian.sample_stats["lp"].values,
        *gaussian.posterior["Param:0"].values.T.swapaxes(1, 2),
    ]
    assert diagnosis.r_hat == pytest.approx(max(map(az.rhat, columns)), abs=1e-4)
    assert diagnosis.ess == pytest.approx(min(map(az.ess, columns)), rel=0.02)
    tails = [az.ess(column, method="tail", prob=(0.05, 0.95)) for column in columns]
    assert diagnosis.tail_ess == pytest.approx(min(tails), rel=0.02)


def test_the_energy_is_the_potential_plus_a_chi_square_over_two(gaussian):
    stats = gaussian.sample_stats
    assert_mean((stats["energy"] + stats["lp"]).values, 5 / 2)
    assert_mean(stats["energy"].values, 5)


@pytest.mark.parametrize("fault", ["short", "shifted", "tail"])
def test_chains_that_fall_short_of_todays_standard_are_not_healthy(gaussian, fault):
    groups = {name: group.copy(deep=True) for name, group in groups_of(gaussian).items()}
    x = groups["posterior"]["Param:0"].values[..., 0]
    if fault == "short":
        groups = {n: g.isel(draw=slice(150), missing_dims="ignore") for n, g in groups.items()}
    elif fault == "shifted":
        x[0] += 0.4
    else:
        # The same values, but those of the lowest 5% come in ten runs.
        for chain in x:
            low, runs = chain < np.quantile(chain, 0.05), np.arange(1000) % 200 < 10
            chain[runs], chain[~runs] = chain[low][: runs.sum()], np.resize(chain[~low], 950)
    diagnosis = diagnose(assemble(groups))
    assert not diagnosis.healthy
    assert diagnosis.r_hat < 1.05
    assert diagnosis.ess > (400 if fault == "tail" else 0)


def test_a_wall_that_the_user_set_is_diagnosed():
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=0.0, beta=2.0, step_size=1.2, num_steps=1, **PLAIN
    )
    diagnosis = quietly(kernel, draws=20_000)
    assert diagnosis.wall_binds
    # P(1.8 < |x| < 2) / P(|x| < 2), within 4.5 binomial errors at an ESS of 10,000.
    assert diagnosis.near_wall == pytest.approx(0.0276, abs=0.0074)


def test_the_papers_tiny_step_is_reported_as_a_chain_that_hardly_moved():
    kernel = BoundedMALA(
        potential_fn=standard_normal, center=np.zeros(100), step_size=1e-6, num_steps=1, **PLAIN
    )
    diagnosis = quietly(kernel)
    assert not diagnosis.moved
    assert "hardly moved" in str(diagnosis)
    assert "adapt the step" in diagnosis.advice[0]


def test_chains_in_different_modes_are_pointed_to_the_mixture():
    kernel = BoundedMALA(potential_fn=lambda x: 5 * (x**2 - 4) ** 2, beta=5)
    diagnosis = quietly(kernel, chains=3, init_params=jnp.array([-1.0, 1, 3]))
    assert not diagnosis.shared_mode
    assert "2 different modes" in str(diagnosis)
    assert "sample_mixture" in str(diagnosis)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="MCMC or inference data"):
        diagnose({"x": [1]})


def test_a_step_holds_no_callback_that_would_slow_each_call():
    kernel = BoundedMALA(potential_fn=lambda x: (x**2).sum())
    step = jax.make_jaxpr(kernel.sample)(kernel.init(jax.random.key(0), 10, np.zeros(2)))
    assert "callback" not in str(step)
