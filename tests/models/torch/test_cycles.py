"""What the default recipe does with a module's frozen layers, BatchNorm and pretraining."""

import numpy as np
import pytest
from back_ends import Torch
from pyro_targets import torch
from torch import nn

from pp_bounded.models._pipeline.modes import knows_more_than
from pp_bounded.models._serving.features import above_frozen_layers
from pp_bounded.models.torch import as_model

NETS = Torch()
X = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_frozen_layers_see_no_more_rows_in_a_longer_run():
    seen = []

    class Counted(nn.Linear):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    def rows_seen(epochs):
        model = as_model(nn.Sequential(Counted(4, 8), nn.ReLU(True), nn.Linear(8, 2)), layers="2")
        seen.clear()
        mode = NETS.train(model, X, Y, epochs=epochs, learning_rate=0.03)
        NETS.sample(model, X, Y, modes=mode, cycles=epochs // 15, cycle_epochs=epochs)
        return sum(seen)

    assert rows_seen(15) == rows_seen(30) < 15 * len(X)


class Mixing(nn.Module):
    def __init__(self, upper):
        super().__init__()
        self.low, self.top, self.upper = nn.Linear(4, 4), nn.Linear(4, 4), upper

    def forward(self, x):
        return self.upper(self.top(self.low(x)), x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize(
    "upper",
    [
        lambda h, x: h if h.sum() > 0 else -h,
        lambda h, x: h if x[0, 0] > 0 else -h,
        lambda h, x: (h.T + x.T).T,
        lambda h, x: Reversed.apply(h),
    ],
    ids=["branch on weights", "branch on inputs", "rows not first", "own gradient"],
)
def test_a_net_that_a_replay_would_misread_is_run_whole(upper):
    model = as_model(Mixing(upper), layers="top")
    assert above_frozen_layers(model, model.frozen, model._labelled(X, Y, "data"), 16)[0] is model


def test_each_draw_has_the_statistics_of_its_own_weights():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    model = as_model(net)
    mode = NETS.train(model, X, Y, epochs=20, learning_rate=0.03)
    idata = NETS.sample(model, X, Y, modes=mode, cycles=2, cycle_epochs=25, predict_at=X)
    means, kernels = idata.frozen["1.running_mean"].values[0], idata.posterior["0.weight"].values[0]
    np.testing.assert_array_equal(means[0], mode.frozen["1.running_mean"])
    expected = kernels @ X.mean(0).numpy() + idata.posterior["0.bias"].values[0]
    np.testing.assert_allclose(means[1:], expected[1:], atol=1e-5)
    assert not np.allclose(means[1], means[0], atol=0.01)
    again = NETS.predict(model, idata, X).predictions["probs"]
    np.testing.assert_allclose(idata.predictions["probs"], again, atol=1e-5)


@torch.no_grad()
def test_only_a_deep_net_with_spread_spectra_is_taken_for_pretrained():
    net = nn.Sequential(nn.Linear(4, 240), *(nn.Linear(240, 240) for _ in range(10)))

    def pretrained():
        model = as_model(net)
        return knows_more_than(model, model.mode, model._labelled(X, Y, "data"))

    for layer in net[1:]:
        layer.weight += 0.05 * torch.randn(240, 3) @ torch.randn(3, 240)
    assert not pretrained()
    for layer in net[1:]:
        layer.weight.copy_(layer.weight @ torch.randn(240, 240) / 15)
    assert pretrained()
