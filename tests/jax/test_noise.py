import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from pp_bounded._jax.noise import ROUGH, Noise, roughly, threefry


def test_the_generator_equals_jaxs_bit_for_bit():
    key = jnp.array([0x13198A2E, 0x03707344], jnp.uint32)
    counters = jax.random.bits(jax.random.key(1), (2, 100))
    expected = threefry_2x32(key, counters.ravel())
    np.testing.assert_array_equal(jnp.concatenate(threefry(key, *counters)), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_streams_have_their_laws_and_are_uncorrelated(dtype, float64):
    def advance(key, _):
        key, noise = Noise.draw(key, 2, np.dtype(dtype))
        normals = jnp.concatenate([noise.normal(jnp.int32(step)) for step in (0, 1)])
        batch = jax.random.uniform(noise.batch_key(0), dtype=dtype)
        uniforms = jnp.stack([noise.uniform, noise.jitter, batch])
        return key, jnp.concatenate([jax.scipy.stats.norm.cdf(normals), uniforms])

    count = 20_000
    draws = np.asarray(jax.lax.scan(advance, jax.random.key(0), length=count)[1])
    assert draws.dtype == dtype
    assert min(stats.kstest(column, "uniform").pvalue for column in draws.T) > 1e-4
    correlation = np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(14)
    assert np.abs(correlation).max() < 4.5 / count**0.5


@pytest.mark.parametrize(
    "key", [jax.random.key(3), jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")]
)
def test_the_next_key_is_of_the_same_kind(key):
    following, _ = Noise.draw(key, 1, np.dtype("float32"))
    assert (following.dtype, following.shape) == (key.dtype, key.shape)
    assert not np.array_equal(jax.random.key_data(following), jax.random.key_data(key))


@pytest.mark.parametrize("shape", [0.1, 1.0, 20.0])
def test_starts_follow_their_priors_closely(shape):
    def draw():
        first, second = jax.random.split(jax.random.key(0, impl=ROUGH))
        return jax.random.gamma(first, shape, (20_000,)), jax.random.normal(second, (20_000,))

    gammas, normals = roughly(draw)
    # Monte Carlo error is under 0.014 once in a thousand, and the cube's own is under 0.01.
    assert stats.kstest(gammas, stats.gamma(shape).cdf).statistic < 0.025
    assert stats.kstest(normals, "norm").statistic < 0.014
    assert abs(stats.spearmanr(gammas, normals).statistic) < 4 / 20_000**0.5
