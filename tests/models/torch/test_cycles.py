"""What the default recipe does with a module's frozen layers, BatchNorm, dropout and loader."""

import numpy as np
import pytest
from back_ends import Torch
from pyro_targets import torch
from torch import nn
from torch.nn import utils
from torch.utils.data import DataLoader, Dataset

from pp_bounded import models
from pp_bounded.models._net.labelled import training_rows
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
    assert above_frozen_layers(model, model.frozen, training_rows(model, X, Y), 16)[0] is model


def test_each_draw_has_the_statistics_of_its_own_weights():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    model = as_model(net)
    mode = NETS.train(model, X, Y, epochs=20, learning_rate=0.03)
    idata = NETS.sample(model, X, Y, modes=mode, beta=1, cycles=2, cycle_epochs=25, predict_at=X)
    means, kernels = idata.frozen["1.running_mean"].values[0], idata.posterior["0.weight"].values[0]
    np.testing.assert_array_equal(means[0], mode.frozen["1.running_mean"])
    expected = kernels @ X.mean(0).numpy() + idata.posterior["0.bias"].values[0]
    np.testing.assert_allclose(means[1:], expected[1:], atol=1e-5)
    assert not np.allclose(means[1], means[0], atol=0.01)
    again = NETS.predict(model, idata, X).predictions["probs"]
    np.testing.assert_allclose(idata.predictions["probs"], again, atol=1e-5)


class Jittered(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.randn(4), Y[row]


def test_a_cycle_reads_an_augmenting_loader_anew_and_has_dropout_on():
    seen, dropped = [], []

    def loss(output, y):
        return nn.functional.cross_entropy(output, y)

    class Net(nn.Linear):
        def forward(self, x):
            if torch.is_grad_enabled() and len(x) == 32:
                seen.append(x)
                dropped.append(self.training)
            return super().forward(nn.functional.dropout(x, 0.1, self.training))

    model, loader = as_model(Net(4, 2)), DataLoader(Jittered(), 32, shuffle=True)
    mode = NETS.train(model, X, Y, epochs=10, learning_rate=0.1)
    options = {"loss": loss, "optimizer": NETS.sgd(0.5), "cycles": 1, "cycle_epochs": 3, "beta": 1}
    first = NETS.sample(model, loader, modes=mode, **options).posterior["weight"]
    assert len(torch.cat(seen).unique(dim=0)) == 3 * len(X)
    assert all(dropped)
    again = NETS.sample(model, loader, modes=mode, **options).posterior["weight"]
    np.testing.assert_array_equal(first, again)


def test_a_collate_fn_that_sorts_by_length_keeps_each_row_with_its_target():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = nn.Linear(4, 2)

        def forward(self, x, lengths):
            packed = utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
            return self.last(packed.data[: len(x)])

    def collate(rows):
        x, y = zip(*sorted(rows, key=lambda row: -len(row[0])), strict=True)
        padded = utils.rnn.pad_sequence(x, batch_first=True)
        return padded, torch.tensor([len(one) for one in x]), torch.stack(y)

    rows = [
        (x.expand(1 + number % 7, 4), y) for number, (x, y) in enumerate(zip(X, Y, strict=True))
    ]
    model, loader = as_model(Net()), DataLoader(rows, 16, shuffle=True, collate_fn=collate)
    mode = NETS.train(model, loader, epochs=10, learning_rate=0.1)
    idata = NETS.sample(
        model, loader, modes=mode, held_out=loader, predict_at=loader, cycles=2, cycle_epochs=10
    )
    assert idata.held_out.attrs["nll"] < 0.15
    probs = idata.predictions["probs"].values[0].mean(axis=0)
    assert (probs.argmax(-1) == Y.numpy()).mean() > 0.95
    with pytest.raises(ValueError, match="do not keep their rows in order"):
        NETS.sample(model, loader, sample_weight=np.arange(256))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("style", [utils, utils.parametrizations], ids=["old", "new"])
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_normalised_weights_are_trained_sampled_and_served(style, name, tmp_path):
    def make():
        return nn.Sequential(getattr(style, name)(nn.Linear(4, 8)), nn.ReLU(), nn.Linear(8, 2))

    model = as_model(net := make())
    idata = NETS.sample(model, X, Y, modes=2, epochs=60, cycle_epochs=30, predict_at=X)
    assert idata.cycles["accepted"].all()
    assert (idata.predictions["probs"].argmax("class") == Y.numpy()).mean("input").min() > 0.9
    last = {**idata.posterior.isel(chain=1, draw=-1)}
    last |= {**idata.frozen.isel(chain=1, draw=-1)} if name == "spectral_norm" else {}
    net.load_state_dict({n: torch.tensor(v.values) for n, v in last.items()})
    expected = net.eval()(X).softmax(-1).detach()
    np.testing.assert_allclose(idata.predictions["probs"][1, -1], expected, atol=1e-5)
    if name == "spectral_norm":
        assert torch.linalg.matrix_norm(net[0].weight, 2).item() == pytest.approx(1, abs=0.05)
    models.save(idata, tmp_path / "net.nc", model=model)
    served = models.load_predictor(tmp_path / "net.nc", make())(X).mean.detach()
    np.testing.assert_allclose(
        served, idata.predictions["probs"].mean(["chain", "draw"]), atol=1e-5
    )
