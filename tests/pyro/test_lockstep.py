"""Models that ``vmap`` refuses as they stand still run all their chains in one call."""

import numpy as np
import pytest

pyro = pytest.importorskip("pyro", reason="needs the pyro extra")

import pyro.distributions as dist  # noqa: E402
import torch  # noqa: E402
from pyro.infer.mcmc.util import initialize_model  # noqa: E402

from pp_bounded.pyro._host import Host  # noqa: E402

Y, LABELS = torch.tensor([0.3, -1.2, 2.0]), torch.tensor([0, 2, 1])


def chain_of_states(x):
    state = 0
    for time in pyro.markov(range(3)):
        # From the first state it cannot reach the last.
        moves = torch.tensor([[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0.1, 0.1, 0.8]])
        state = pyro.sample(f"state {time}", dist.Categorical(moves[state]))
        pyro.sample(f"y {time}", dist.Normal(x[state], 1.0), obs=Y[time])


def multinomial(x):
    pyro.sample("y", dist.Multinomial(3, logits=x), obs=LABELS.float())


def ordered(x):
    pyro.sample("y", dist.OrderedLogistic(x, x[:2].exp().cumsum(0)).to_event(1), obs=LABELS)


def filled_in(x):
    means = torch.ones(3)
    for time in (1, 2):
        means[time] = x[time] + 0.5 * means[time - 1]
    pyro.sample("y", dist.Normal(means, 1.0).to_event(1), obs=Y)


@pytest.mark.parametrize("likelihood", [chain_of_states, multinomial, ordered, filled_in])
def test_one_run_gives_each_chain_pyros_own_potential_and_gradient(likelihood):
    def model():
        runs.append(None)
        likelihood(pyro.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1)))

    runs = []
    own, host = initialize_model(model)[1], Host.of(model, (), {})
    points = np.random.default_rng(0).normal(size=(4, 3))
    with host.setting():
        density, before = host.batched(4), len(runs)
        found = density.at(points)
    assert len(runs) == before + 1
    for point, potential, gradient in zip(points, *found, strict=True):
        (value := own({"x": (x := torch.tensor(point).float().requires_grad_())})).backward()
        np.testing.assert_allclose(potential, value.item(), rtol=1e-5)
        np.testing.assert_allclose(gradient, x.grad, rtol=1e-4, atol=1e-5)
