"""Pyro models whose data is on a GPU, against a regression's closed form."""

import numpy as np
import pytest
from pyro_targets import MCMC, BoundedMALA, dist, pyro, torch

from pp_bounded import diagnose, predict, to_inference_data
from pp_bounded import evaluation as ev
from pp_bounded.models import fit_priors
from pp_bounded.pyro import sample, sample_mixture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch on a GPU")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
Y = 1 + X @ [1, -2, 0.5] + RNG.normal(size=200)
DESIGN = np.c_[np.ones(200), X]
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(4))
MEAN = COVARIANCE @ DESIGN.T @ Y


def on_gpu(*arrays):
    return [torch.tensor(array, dtype=torch.float32, device="cuda") for array in arrays]


def regression(x, y=None, batch_size=None, one=1.0):
    """As people write it: the priors of single numbers are on the CPU, unless ``one`` is not."""
    a, spread = pyro.sample("a", dist.Normal(0, one)), pyro.sample("spread", dist.HalfNormal(one))
    b = pyro.sample("b", dist.Normal(x.new_zeros(3), 1).to_event(1))
    pyro.deterministic("scaled", spread * b)
    with pyro.plate("row", len(x), subsample_size=batch_size, device=x.device) as rows:
        pyro.sample("y", dist.Normal(a + x[rows] @ b, 1), obs=None if y is None else y[rows])


def assert_right(idata):
    draws = np.dstack([idata.posterior["a"], idata.posterior["b"]])
    errors = (draws - MEAN) / np.diag(COVARIANCE) ** 0.5
    ess = min(len(draws[0]), diagnose(idata).ess)
    assert np.abs(errors.mean(axis=(0, 1))).max() < 4 / ess**0.5
    np.testing.assert_allclose(errors.std(axis=(0, 1)), 1, atol=4 / (2 * ess) ** 0.5)


def test_sample_gives_the_posterior_and_leaves_the_generator():
    before = torch.cuda.get_rng_state()
    groups = {"log_likelihood": True, "posterior_predictive": True}
    idata = sample(regression, *on_gpu(X, Y), seed=0, num_samples=200, progress_bar=False, **groups)
    assert_right(idata)
    assert idata.posterior_predictive["y"].shape[2:] == (200,)
    new = predict(regression, idata, *on_gpu(X[:5]), seed=0).predictions["y"]
    np.testing.assert_allclose(new.mean(["chain", "draw"]), DESIGN[:5] @ MEAN, atol=4 / 400**0.5)
    assert torch.cuda.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("options", "batch_size"), [({}, None), ({"beta": 10}, None), ({}, 100)], ids=str
)
def test_so_does_the_kernel_under_mcmc(options, batch_size):
    mcmc = MCMC(BoundedMALA(regression, **options), 400, 150, disable_progbar=True)
    # MCMC joins all the sites into one tensor.
    mcmc.run(*on_gpu(X, Y), batch_size, *on_gpu(1))
    assert mcmc.get_samples()["b"].device == on_gpu(X)[0].device
    assert_right(to_inference_data(mcmc))


def test_two_modes_get_their_masses():
    def model(y):
        x = pyro.sample("x", dist.Normal(y.new_tensor(2), 5))
        pyro.sample("y", dist.Normal(x**2, 1), obs=y)

    idata = sample_mixture(BoundedMALA(model), *on_gpu(64), seed=0, modes=16, progress_bar=False)
    assert float((idata.posterior["x"] > 0).mean()) == pytest.approx(0.782, abs=0.03)


def test_a_prior_in_conflict_is_told_from_one_that_is_not():
    priors = {"own": {}, "far": {"a": dist.Normal(-3, 0.1)}}
    fits = fit_priors(priors, *on_gpu(X, Y), model=regression, seed=0, progress_bar=False)
    assert_right(fits["own"])
    assert ev.prior_conflict(fits["far"]).p_value < 0.01 < ev.prior_conflict(fits["own"]).p_value
