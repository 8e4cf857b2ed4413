import numpy as np
import pytest
import xarray as xr
from clusters import loopback
from pyro_targets import BoundedMALA, dist, pyro, torch

from pp_bounded import ModeWarning
from pp_bounded.models.torch import as_model, sample_net
from pp_bounded.pyro import sample_mixture

SHORT = {"seed": 0, "num_warmup": 10, "num_samples": 20, "progress_bar": False}
CENTERS = [{"x": -5.0}, {"x": 5.0}]


def two_modes(y=None):
    shares = dist.Categorical(torch.tensor([0.25, 0.75]))
    x = pyro.sample(
        "x", dist.MixtureSameFamily(shares, dist.Normal(torch.tensor([-5.0, 5.0]), 0.5))
    )
    if y is not None:
        pyro.sample("y", dist.Normal(x, 1.0).expand([len(y)]), obs=y)


def test_searches_that_meet_are_merged_and_evidence_gives_the_modes_their_masses():
    before = torch.get_rng_state()
    idata = sample_mixture(
        BoundedMALA(two_modes, beta=2), modes=3, init_params={"x": torch.tensor([-4.0, 4, 6])},
        mode_weights="evidence", chains_per_mode=2, thinning=4, **SHORT,
    )  # fmt: skip
    x = idata.posterior["x"]
    np.testing.assert_allclose(idata.region["chain_weight"], [0.125] * 2 + [0.375] * 2, atol=1e-3)
    assert (abs(abs(x) - 5) <= 1.001).all()
    assert float((x > 0).mean()) == pytest.approx(0.75, abs=1 / x.size)
    assert idata.sample_stats["num_gradients"].min() >= 4
    assert idata.region.attrs["merged_modes"] == 1
    assert torch.equal(before, torch.get_rng_state())


def test_stacking_follows_the_held_out_data():
    held_out = (torch.tensor([-5.0, -5, -5, -5, 5]),)
    kernel = BoundedMALA(two_modes, beta=1)
    idata = sample_mixture(
        kernel, modes=CENTERS, mode_weights="stacking", held_out=held_out, **SHORT
    )
    np.testing.assert_allclose(idata.region["chain_weight"], [0.8, 0.2], atol=1e-3)


def test_a_mode_that_cannot_start_is_lost_alone():
    kernel = BoundedMALA(potential_fn=lambda z: z["x"] - z["x"].log(), beta=0.5)
    with pytest.warns(ModeWarning, match="Mode 1 is left out.*NaN"):
        idata = sample_mixture(kernel, modes=[{"x": -1.0}, {"x": 1.0}], **SHORT)
    assert idata.center["x"].values.tolist() == [1]


def test_a_worker_process_has_the_callers_precision_and_parameters_and_gives_its_draws():
    def shifted():
        pyro.sample("x", dist.Normal(pyro.param("shift", torch.zeros(())), 1.0))

    def both(**options):
        kernel = BoundedMALA(shifted, beta=1)
        with pytest.warns(UserWarning, match="shift"):
            mixture = sample_mixture(kernel, modes=2, **SHORT, **options)
        short = {"seed": 0, "modes": 2, "epochs": 2.5, "cycle_epochs": 3, "progress_bar": False}
        net = sample_net(model, x, x[:, 0] > 0, **short, **options)
        return mixture.posterior, net.posterior

    torch.set_default_dtype(torch.float64)
    try:
        with pyro.get_param_store().scope(), loopback(1) as client:
            pyro.param("shift", torch.tensor(40.0))
            x, model = torch.randn(30, 2), as_model(torch.nn.Linear(2, 2))
            here, there = both(), both(executor=client)
    finally:
        torch.set_default_dtype(torch.float32)
    assert abs(there[0]["x"] - 40).max() <= 1.001
    assert there[0]["x"].dtype == np.float64
    for pair in zip(here, there, strict=True):
        xr.testing.assert_equal(*pair)
