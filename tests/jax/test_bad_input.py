import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import nnx
from jax._src.dispatch import runtime_tokens
from numpyro.contrib.module import random_nnx_module
from numpyro.infer import MCMC, init_to_median, init_to_value
from targets import INF, PLAIN, normal_mean, run, standard_normal

from pp_bounded import BoundedMALA

KEY = jax.random.key(0)
NAN = float("nan")
CENTER = {"loc": np.zeros(2), "scale": 1.0}


def model():
    numpyro.sample("loc", dist.Normal().expand([2]))
    numpyro.sample("scale", dist.LogNormal())


@pytest.mark.parametrize("name", ["radius", "beta", "step_size", "temperature"])
@pytest.mark.parametrize("value", [0, -1.0, NAN, "2", [1, 2], True])
def test_a_number_that_is_not_positive_is_refused_by_name(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must be"):
        BoundedMALA(model, **{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": INF}, 'Leave it at "auto"'),
        ({"region": "cube"}, "'ball', 'ellipsoid'"),
        ({"boundary": "wrap"}, "'reflect'"),
        ({"curvature": "hessian"}, "'diagonal'"),
        ({"correction": "some"}, "'full'"),
        ({"num_steps": 0}, "num_steps"),
        ({"num_steps": 2.5}, "num_steps"),
        ({"target_accept_prob": 1}, "below 1"),
        ({"target_accept_prob": 0.8, "adapt_step_size": False}, "no effect"),
        ({"correction": "none"}, "Give a step_size"),
        ({"correction": "batch", "step_size": 1, "adapt_step_size": True}, "cannot be adapted"),
        ({"potential_fn": standard_normal}, "either"),
        ({"adapt_mass_matrix": "no"}, "True or False"),
        ({"init_strategy": "median"}, "init_to_"),
    ],
)
def test_impossible_settings_are_refused_at_once(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BoundedMALA(model, **settings)


def test_beta_beside_a_radius_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="beta has no effect") as caught:
        BoundedMALA(model, beta=2.0, radius=1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"center": CENTER | {"scael": 1.0}}, r"center names \['scael'\]"),
        ({"center": {"loc": np.zeros(2)}}, r"center lacks .*\['scale'\]"),
        ({"center": CENTER | {"loc": 0.0}}, r"center\['loc'\] has shape \(\), not \(2,\)"),
        ({"center": CENTER | {"scale": 1j}}, r"center\['scale'\] must hold real"),
        ({"center": np.zeros(3)}, "center must be a dict"),
        ({"center": CENTER | {"scale": -1.0}, **PLAIN}, "center .* support, at 'scale'"),
        ({"center": CENTER | {"loc": [0, NAN]}, **PLAIN}, "center is not finite.*at 'loc'"),
        ({"init_strategy": init_to_value(values={"lock": 1})}, r"init_strategy names \['lock'\]"),
        ({"init_strategy": init_to_value(values={"loc": 1})}, r"init_strategy\['loc'\] has shape"),
        ({"curvature": {"loc": 1}}, "Give one entry for each"),
        ({"curvature": [1, 0, 1]}, "positive, finite scales"),
        ({"curvature": [1, 1]}, r"shape \(3,\)"),
        ({"inverse_mass_matrix": np.ones(2)}, r"\(3,\) or \(3, 3\)"),
        ({"inverse_mass_matrix": np.ones((3, 3)) * 2 - np.eye(3)}, "positive definite"),
        ({"dense_mass": [("loc", "other")], "curvature": 1.0}, r"dense_mass names \['other'\]"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused_by_site(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BoundedMALA(model, **settings).init(KEY, 0)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ({"loc": np.ones(2), "scale": 0.0}, "outside the region"),
        ({"loc": np.zeros(2), "scale": NAN}, "start is not finite.*'scale'"),
        ({"loc": np.zeros(2)}, r"init_params lacks .*\['scale'\]"),
        ({"loc": np.zeros(2), "scale": 0.0, "x": 1}, r"init_params names \['x'\]"),
    ],
)
def test_a_bad_start_is_refused(start, message):
    with pytest.raises(ValueError, match=message):
        BoundedMALA(model, center=CENTER, radius=1, **PLAIN).init(KEY, 0, start)


@pytest.mark.parametrize("method", ["sequential", "vectorized", "parallel"])
def test_an_unbatched_start_of_length_two_is_not_split_over_two_chains(method):
    def pair():
        numpyro.sample("x", dist.Normal().expand([2]))

    with pytest.raises(ValueError, match="leading chain axis"):
        run(BoundedMALA(pair), chains=2, chain_method=method, init_params={"x": np.zeros(2)})


@pytest.mark.parametrize("method", ["sequential", "parallel", jax.vmap])
def test_nan_in_the_data_is_an_error_that_names_the_site_even_in_traced_chains(method):
    kernel = BoundedMALA(normal_mean, center={"mean": 0.0}, radius=1, num_steps=1, **PLAIN)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"NaN or infinite.*'y'"):
        run(kernel, np.array([1, NAN]), chains=2, chain_method=method)
    # JAX would raise the callback's error again at every later effects_barrier.
    runtime_tokens.clear()


def test_a_nan_gradient_is_an_error_that_names_the_site():
    kernel = BoundedMALA(
        potential_fn=lambda z: jnp.sqrt(z["x"] ** 2) + z["y"] ** 2, center={"x": 0, "y": 0}, **PLAIN
    )
    with pytest.raises(ValueError, match=r"gradient is NaN.*to 'x'\."):
        kernel.init(KEY, 0)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: numpyro.sample("k", dist.Poisson(2)), "'k' is discrete.*too many values"),
        (lambda: numpyro.sample("d", dist.Delta(2.0)), "'d' is a Delta"),
        (lambda: numpyro.sample("y", dist.Normal(numpyro.param("p", 0.0)), obs=1), "no latent"),
    ],
)
def test_a_model_without_continuous_latent_sites_is_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        BoundedMALA(bad).init(KEY, 0)


@pytest.mark.parametrize(
    ("settings", "start", "data", "message"),
    [
        ({}, None, (), "give init_params"),
        ({"center": np.zeros(2)}, np.zeros(3), (), "must match"),
        ({}, np.zeros(3), (1,), "takes no data"),
        ({"curvature": "fisher"}, np.zeros(3), (), "simulates"),
        ({"potential_fn": jnp.square}, np.zeros(3), (), "one number"),
        ({"init_strategy": init_to_median}, np.zeros(3), (), "needs a model"),
    ],
)
def test_misuse_of_a_potential_is_refused(settings, start, data, message):
    with pytest.raises(ValueError, match=message):
        BoundedMALA(**{"potential_fn": standard_normal} | settings).init(KEY, 0, start, data)


def net_model(layer, prior, train):
    net = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), layer)
    net.train() if train else net.eval()
    x = np.random.default_rng(0).normal(size=(6, 2))

    def model():
        numpyro.sample("y", dist.Normal(random_nnx_module("net", net, prior)(x)), obs=1.0)

    return model


LAYERS = {
    "dropout": lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(1)),
    "batch norm": lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(1)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_net_must_be_in_evaluation_mode(layer):
    def start(train):
        model = net_model(LAYERS[layer](), dist.Normal(), train)
        return BoundedMALA(model, radius=1, **PLAIN).init(KEY, 0)

    assert not any("mean" in name or "count" in name for name in start(train=False).z)
    with pytest.raises(ValueError, match="evaluation mode"):
        start(train=True)


def test_a_model_that_draws_its_own_noise_is_refused():
    def noisy():
        numpyro.sample("x", dist.Normal(jax.random.normal(numpyro.prng_key())))

    with pytest.raises(ValueError, match="not the same twice, at 'x'"):
        BoundedMALA(noisy, center={"x": 0}, radius=1, **PLAIN).init(KEY, 0)


def test_a_layer_left_fixed_by_a_misspelt_prior_is_named():
    prior = {"layers.0.kernel": dist.Normal(), "layers.0.bais": dist.Normal()}
    with pytest.warns(UserWarning, match="not sampled.*'bias'") as caught:
        BoundedMALA(net_model(nnx.relu, prior, False), radius=1, **PLAIN).init(KEY, 0)
    assert "kernel" not in str(caught[0].message)


def test_a_field_that_only_nuts_has_is_refused_with_those_that_there_are():
    kernel = BoundedMALA(lambda: numpyro.sample("x", dist.Normal()))
    mcmc = MCMC(kernel, num_warmup=20, num_samples=5, progress_bar=False)
    with pytest.raises(ValueError, match=r"no field 'num_steps'.*extra_fields.*num_gradients"):
        mcmc.run(jax.random.key(0), extra_fields=("num_steps",))
    mcmc.run(jax.random.key(0), extra_fields=("accept_prob", "adapt_state.step_size"))
    assert mcmc.get_extra_fields()["adapt_state.step_size"].shape == (5,)
