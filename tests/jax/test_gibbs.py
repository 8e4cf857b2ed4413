import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.gibbs import DiscreteGibbs, Gibbs
from scipy import stats
from targets import INF, assert_mean, assert_normal, run

from pp_bounded import BoundedMALA, to_inference_data


def chain_of_two():
    """log b = a + noise, seen through y. A posteriori both are normal."""
    a = numpyro.sample("a", dist.Normal(0, 100))
    b = numpyro.sample("b", dist.LogNormal(a / 100, 1))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("log_b", jnp.log(b)), 1), obs=6.0)


def test_blocks_sample_the_joint_and_centre_their_walls_on_its_mode():
    kernel = Gibbs(
        [(BoundedMALA(chain_of_two, beta=5), ["b"]), (BoundedMALA(chain_of_two, radius=INF), None)]
    )
    mcmc = run(kernel, draws=3000)
    draws = mcmc.get_samples(True)
    assert_normal(draws["a"], 200, 100 * (2 / 3) ** 0.5)
    assert_normal(draws["log_b"], 4, (2 / 3) ** 0.5)
    region = mcmc.last_state.block_states[0].region
    assert region.center == pytest.approx(4, abs=0.01)
    assert region.radius == pytest.approx(5 * (2 / 3) ** 0.5, rel=0.01)
    assert to_inference_data(mcmc).posterior["b"].shape == (1, 3000)


def switch():
    on = numpyro.sample("on", dist.Bernoulli(0.3))
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(on, 1)), 1), obs=2.0)


def test_a_block_beside_a_discrete_one_samples_the_joint():
    kernel = Gibbs([(DiscreteGibbs(switch), ["on"]), (BoundedMALA(switch, radius=INF), None)])
    weights = np.array([0.7, 0.3]) * stats.norm([0, 1], 2**0.5).pdf(2)
    on = weights[1] / weights.sum()
    draws = run(kernel, draws=4000).get_samples(True)
    assert_mean(draws["on"], on)
    assert_mean(draws["x"], 1 + on / 2)


def test_a_wall_fitted_beside_a_discrete_block_warns():
    kernel = Gibbs([(DiscreteGibbs(switch), ["on"]), (BoundedMALA(switch, beta=4), None)])
    with pytest.warns(UserWarning, match=r"discrete sites \['on'\]"):
        kernel.init(jax.random.key(0), 0, None, (), {})


def test_a_support_that_moves_with_another_block_is_refused():
    def model():
        numpyro.sample("below", dist.Uniform(0, numpyro.sample("top", dist.LogNormal())))

    blocks = [(BoundedMALA(model, radius=INF), [name]) for name in ("below", "top")]
    with pytest.raises(ValueError, match=r"\['below'\] depend on other Gibbs blocks"):
        run(Gibbs(blocks))
