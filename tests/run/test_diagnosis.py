import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from targets import PLAIN, eight_schools, run, standard_normal

from pp_bounded import BoundedMALA, WallWarning, diagnose, to_inference_data


def test_eight_schools_with_the_defaults_gives_the_notice_that_the_wall_binds():
    notice = r"""wall binds.*'tau'.*radius=float\("inf"\)"""
    with pytest.warns(WallWarning, match=notice):
        mcmc = run(BoundedMALA(eight_schools), warmup=500, chains=4)
    with pytest.warns(WallWarning, match=notice) as caught:
        idata = to_inference_data(mcmc)
    assert [w.filename for w in caught if w.category is WallWarning] == [__file__]
    np.testing.assert_allclose(idata.center["tau"], 29, rtol=0.02)
    diagnosis = diagnose(idata)
    assert diagnosis == diagnose(mcmc)
    assert diagnosis.wall_binds
    assert set(diagnosis.sites) == {"mu", "tau"}
    assert (diagnosis.moved, diagnosis.shared_mode, diagnosis.mode_converged) == (True,) * 3
    assert "narrower than the full one" in " ".join(str(diagnosis).split())


def quietly(kernel, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        diagnosis = diagnose(to_inference_data(run(kernel, **options)))
    assert not [w for w in caught if w.category is WallWarning]
    return diagnosis


def test_a_default_wall_that_is_never_reached_raises_no_notice():
    kernel = BoundedMALA(potential_fn=standard_normal, center=np.zeros(30), curvature=1.0)
    diagnosis = quietly(kernel, chains=2)
    assert not diagnosis.wall_binds
    assert diagnosis.mode_converged is None
    assert diagnosis.r_hat < 1.02
    assert "never touched" in str(diagnosis)
    assert not diagnosis.advice


def test_a_wall_that_the_user_set_is_diagnosed_but_raises_no_notice():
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


def test_the_default_walls_notice_is_no_effect_that_would_slow_each_call_of_a_step():
    kernel = BoundedMALA(potential_fn=lambda x: (x**2).sum())
    step = jax.make_jaxpr(kernel.sample)(kernel.init(jax.random.key(0), 10, np.zeros(2)))
    assert "callback" in str(step)
    assert not step.effects
