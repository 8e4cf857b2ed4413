"""The kernel under Pyro's drivers."""

import json
import pickle

import numpy as np
import pytest
from pyro_targets import (
    MCMC,
    BoundedMALA,
    dist,
    draws_of,
    normal_mean,
    pair,
    pyro,
    run,
    standard_normal,
    start,
    statistics,
    torch,
)  # fmt: skip
from targets import INF

from pp_bounded import diagnose, to_inference_data

SHORT = {"warmup": 20, "draws": 20}


def test_two_chains_differ_and_work_with_summary_diagnostics_and_predictive(capsys):
    logs = []
    mcmc = run(
        BoundedMALA(pair, beta=3), chains=2, hook_fn=lambda k, *_: logs.append(k.logging()), **SHORT
    )
    loc = draws_of(mcmc, "loc")
    assert loc.shape == (2, 20, 2)
    assert not np.allclose(loc[0], loc[1])
    assert draws_of(mcmc, "scale").min() > 0
    assert set(json.loads(json.dumps(logs[-1]))) == {"step size", "acc. prob", "wall"}
    mcmc.summary()
    assert "Number of divergences: 0" in capsys.readouterr().out
    assert mcmc.diagnostics()["acceptance rate"]["chain 1"] > 0.3
    again = pyro.infer.Predictive(pair, mcmc.get_samples(), return_sites=["loc"])()["loc"]
    np.testing.assert_array_equal(again.reshape(loc.shape), loc)


def test_a_seed_repeats_the_run_also_without_gradients_and_after_pickling():
    kernel = BoundedMALA(pair, beta=1)
    first = draws_of(run(kernel, **SHORT), "scale")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            second = draws_of(run(pickle.loads(pickle.dumps(kernel)), **SHORT), "scale")
        np.testing.assert_array_equal(first, second)


def test_an_unsorted_save_params_keeps_each_sites_own_draws():
    mcmc = run(BoundedMALA(pair, beta=1), save_params=["scale", "loc"], **SHORT)
    np.testing.assert_allclose(draws_of(mcmc, "loc").mean(axis=(0, 1)), [10, -10], atol=2)
    assert list(run(BoundedMALA(pair, beta=1), save_params=["scale"], **SHORT).get_samples()) == [
        "scale"
    ]
    with pytest.raises(ValueError, match=r"save_params names \['lock'\]"):
        run(BoundedMALA(pair), save_params=["lock"])


def test_a_reused_mcmc_takes_the_new_datas_region_and_bounds():
    def model(low):
        pyro.sample("x", dist.Uniform(low, low + 1))

    mcmc = run(BoundedMALA(model, beta=1), torch.tensor(0.0), **SHORT)
    mcmc.run(torch.tensor(5.0))
    assert 5 < draws_of(mcmc, "x").min() < draws_of(mcmc, "x").max() < 6
    assert to_inference_data(mcmc).center["x"].item() == pytest.approx(5.5, abs=1e-3)
    own = {"x": torch.distributions.biject_to(dist.Uniform(0.0, 1.0).support).inv}
    with pytest.raises(ValueError, match=r"constrains \['x'\] itself"):
        run(BoundedMALA(model), torch.tensor(0.0), transforms=own)


def test_setup_runs_the_model_once_and_leaves_the_transforms_for_after_cleanup():
    calls = []
    kernel = BoundedMALA(lambda: calls.append(pair()))
    for _ in range(2):
        kernel.setup(0)
    kernel.cleanup()
    assert len(calls) == 2
    assert kernel.transforms["scale"].inv(torch.zeros(())) == 1


def test_streaming_gives_the_means_of_the_same_draws_and_can_be_diagnosed():
    kept = run(BoundedMALA(pair, beta=1), **SHORT).get_samples()
    pyro.set_rng_seed(0)
    mcmc = pyro.infer.mcmc.api.StreamingMCMC(
        BoundedMALA(pair, beta=1), 20, 20, disable_progbar=True
    )
    mcmc.run()
    for name, found in mcmc.get_statistics(group_by_chain=False).items():
        torch.testing.assert_close(found["mean"], kept[name].mean(0))
    assert diagnose(mcmc).moved


def test_a_potential_from_initialize_model_takes_its_transforms_and_converts():
    first, potential, transforms, _ = pyro.infer.mcmc.util.initialize_model(pair)
    kernel = BoundedMALA(potential_fn=potential, beta=1)
    mcmc = run(kernel, initial_params=first, transforms=transforms, **SHORT)
    idata = to_inference_data(mcmc)
    assert idata.center["scale"].item() == pytest.approx(1, abs=1e-2)
    free = idata.unconstrained_posterior["scale"]
    np.testing.assert_allclose(np.exp(free), draws_of(mcmc, "scale"), rtol=1e-5)


def test_only_pyro_sample_attributes_are_sampled_and_the_rest_is_named():
    class Line(pyro.nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.layer = pyro.nn.PyroModule[torch.nn.Linear](1, 1)
            self.layer.weight = pyro.nn.PyroSample(dist.Normal(torch.zeros(1, 1), 100).to_event(2))

        def forward(self, x, y):
            pyro.sample("y", dist.Normal(self.layer(x), 0.01).to_event(2), obs=y)

    line, x = Line(), torch.linspace(-1, 1, 9)[:, None]
    with pyro.get_param_store().scope(), pytest.warns(UserWarning, match="sampled.*: layer.bias"):
        samples = run(BoundedMALA(line, beta=3), x, 2 * x, **SHORT).get_samples()
    assert list(samples) == ["layer.weight"]
    assert samples["layer.weight"].mean() == pytest.approx(2, abs=0.02)
    assert line.layer.bias.grad is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensors_keep_the_datas_type_and_device_whatever_torchs_defaults(dtype):
    y = torch.randn(10, dtype=dtype)
    kernel = BoundedMALA(normal_mean, beta=1)
    # Nothing can be computed on this device, so a tensor that took the default would fail.
    with torch.device("meta"):
        kernel.setup(55, y, 5)
        for _ in range(56):
            params = kernel.sample(kernel.initial_params)
    assert (params["mean"].dtype, params["mean"].device) == (dtype, y.device)


def test_a_fixed_wall_that_binds_is_reported_with_its_site():
    def model():
        pyro.sample("wide", dist.Normal(0.0, 10.0))
        pyro.sample("narrow", dist.Normal(0.0, 0.1))

    diagnosis = diagnose(run(BoundedMALA(model, beta=1), warmup=50, draws=250))
    assert diagnosis.wall_binds
    assert diagnosis.sites == ("wide",)


@pytest.mark.parametrize("validate", [False, True])
def test_an_invalid_parameter_is_a_divergence_not_an_error(validate):
    def model():
        x = pyro.sample("x", dist.Normal(0.5, 1.0))
        pyro.sample(
            "y", dist.MultivariateNormal(torch.zeros(1), x.reshape(1, 1)), obs=torch.ones(1)
        )

    kernel = BoundedMALA(model, radius=INF, num_steps=1, step_size=2.0, adapt_step_size=False)
    options = {"initial_params": {"x": torch.tensor(1.0)}, "disable_validation": not validate}
    mcmc = run(kernel, warmup=0, draws=40, **options)
    assert draws_of(mcmc, "x").min() > 0
    diverged = np.flatnonzero(statistics(mcmc)["diverging"]).tolist()
    assert diverged
    assert mcmc.diagnostics()["divergences"]["chain 0"] == diverged


def test_scale_mask_factor_and_condition_count_as_in_pyros_own_potential():
    def model():
        a = pyro.sample("a", dist.LKJCholesky(3, 2.0))
        with pyro.poutine.scale(scale=3.0), pyro.plate("row", 3):
            b = pyro.sample("b", dist.Beta(2.0, 3.0))
            with pyro.poutine.mask(mask=torch.tensor([True, False, True])):
                pyro.sample("y", dist.Exponential(b), obs=torch.tensor([1.0, -1.0, 2.0]))
        pyro.factor("tilt", a[1, 0] * pyro.sample("c", dist.Normal(0.0, 1.0)))

    model = pyro.poutine.condition(model, {"c": torch.tensor(0.7)})
    with pyro.validation_enabled(False):
        first, potential, _, _ = pyro.infer.mcmc.util.initialize_model(model)
        kernel = BoundedMALA(model, radius=INF)
        start(kernel, initial_params=first)
        assert kernel._state.potential_energy == pytest.approx(potential(first).item(), rel=1e-5)


def test_sample_refuses_values_that_are_not_the_chains():
    kernel = BoundedMALA(potential_fn=standard_normal, center={"x": 0.0})
    with pytest.raises(ValueError, match="call setup"):
        kernel.sample({"x": torch.ones(())})
    kernel.sample({"x": start(kernel)["x"].clone()})
    with pytest.raises(ValueError, match="set initial_params"):
        kernel.sample({"x": torch.tensor(9.0)})


def test_draws_that_cannot_fit_are_refused_before_the_search():
    with pytest.raises(MemoryError, match="StreamingMCMC"):
        MCMC(BoundedMALA(pair), 10**13, 0, disable_progbar=True).run()
