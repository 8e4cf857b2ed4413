"""Modules as people have them."""

import copy
import pickle
from functools import partial
from types import MethodType

import numpy as np
import pytest
from back_ends import Torch
from pyro_targets import torch
from torch import nn

from pp_bounded.models.torch import as_model, as_predictor

NETS = Torch()
GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(80, 2, generator=GENERATOR), torch.arange(80) % 3
TOKENS = torch.randint(6, (80, 5), generator=GENERATOR)


def mlp():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3))


def closing_over(net):
    original = net.forward
    net.forward = lambda x: 2 * original(x)
    return net, 2


def compiled_forward(net):
    net.forward = torch.compile(net.forward, backend="eager")
    return net, 1


def as_method(net):
    net.forward = MethodType(lambda self, x: 3 * net[2](self[1](self[0](x))), net)
    return net, 3


def as_partial(net):
    net[0].forward = partial(lambda layer, x: nn.Linear.forward(layer, x), net[0])
    return net, 1


def accelerated(net):
    accelerate = pytest.importorskip("accelerate")
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(net), 1


@pytest.mark.parametrize(
    "wrap",
    [
        closing_over,
        compiled_forward,
        as_method,
        as_partial,
        accelerated,
        lambda net: (torch.compile(net, backend="eager"), 1),
        lambda net: (nn.DataParallel(net), 1),
    ],
)
def test_a_replaced_forward_gets_the_draws(wrap):
    other, (net, factor) = mlp(), wrap(mlp())
    model = as_model(net)
    model._density(1.0, X, Y)
    expected = (factor * other(X)).softmax(-1).detach()
    for one in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(as_predictor(one, [other])(X).mean, expected)


class Moody(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x) + 1, 0.5, training=True)


def test_a_net_that_cannot_be_run_with_the_draws_is_refused_by_name():
    net = mlp()
    hidden = {"layer": net[0]}
    net.forward = lambda x: net[2](hidden["layer"](x))
    with pytest.raises(ValueError, match=r"do not move the net's output.*: 0.bias, 0.weight\."):
        NETS.sample_briefly(as_model(net), X, Y)
    with pytest.raises(ValueError, match="does not give the net's own output"):
        NETS.sample_briefly(as_model(moody := Moody(2, 9)), X, Y)
    assert moody.training
    with pytest.raises(TypeError, match="TorchScript"):
        as_model(torch.jit.trace(mlp(), X))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_net_in_half_precision_is_sampled_in_float32(dtype):
    net = mlp().to(dtype)
    model, expected = as_model(net), copy.deepcopy(net).float()(X.to(dtype).float()).softmax(-1)
    np.testing.assert_allclose(NETS.own_probs(model, X.to(dtype)), expected.detach(), atol=1e-6)
    idata = NETS.sample_briefly(model, X.to(dtype), Y, modes=net)
    assert idata.posterior["0.weight"].dtype == np.float32
    assert idata.posterior["0.weight"].std("draw").min() > 0
    assert net[0].weight.dtype == dtype


class Text(nn.Module):
    def __init__(self, body=None, **options):
        super().__init__()
        self.words, self.body, self.head = nn.Embedding(6, 4, **options), body, nn.Linear(4, 3)

    def forward(self, tokens):
        hidden = self.words(tokens) if self.body is None else self.body(self.words(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


def test_the_padding_row_stays_as_each_checkpoint_has_it():
    first, second = Text(padding_idx=1), Text(padding_idx=1)
    second.words.weight.data[1] = 0.5
    model = as_model(first)
    idata = NETS.sample_briefly(model, TOKENS, Y, modes=[first, second], fine_tune_epochs=1)
    table = idata.posterior["words.weight"].values
    assert (table[0, :, 1] == 0).all()
    assert (table[1, :, 1] == 0.5).all()
    assert np.delete(table, 1, axis=2).std(axis=1).min() > 0
    moved = model.weights | {
        "words.weight": model.weights["words.weight"].index_fill(0, torch.tensor(1), 9)
    }
    assert NETS.log_likelihood(
        model.replace(mode=model.mode._replace(weights=moved)), TOKENS, Y
    ) == NETS.log_likelihood(model, TOKENS, Y)


@pytest.mark.parametrize(
    ("make", "curvature"),
    [
        (partial(Text, sparse=True), "diagonal"),
        (partial(Text, max_norm=0.5), "diagonal"),
        (lambda: Text(nn.GRU(4, 4, 2, batch_first=True, dropout=0.5)), "fisher"),
        (lambda: Text(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)), "diagonal"),
        (lambda: Text(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)), "fisher"),
    ],
    ids=["sparse", "max_norm", "recurrent", "attention", "attention by layers"],
)
def test_layers_with_gradients_of_their_own_kind_predict_as_the_net_does(make, curvature):
    net = make()
    model = as_model(net)
    short = {"num_warmup": 0, "num_samples": 1, "thinning": 1, "fine_tune_epochs": 0}
    NETS.sample(model, TOKENS, Y, modes=net, preset="paper", curvature=curvature, **short)
    idata = NETS.sample_briefly(model, TOKENS, Y, modes=net, predict_at=TOKENS)
    assert idata.posterior["words.weight"].std("draw").max() > 0
    net.load_state_dict({n: torch.tensor(v.values[0, -1]) for n, v in idata.posterior.items()})
    expected = net.eval()(TOKENS).softmax(-1).detach()
    np.testing.assert_allclose(idata.predictions["probs"][0, -1], expected, atol=1e-5)


def test_without_labels_an_images_classes_come_first_and_a_sequences_go_by_their_number():
    for net, x, axis in [
        (nn.Conv2d(1, 3, 1), torch.randn(2, 1, 3, 3), 1),
        (nn.Conv1d(1, 3, 1), torch.randn(2, 1, 7), 1),
        (nn.Linear(2, 3), torch.randn(2, 7, 2), 2),
    ]:
        expected = net(x).softmax(axis).movedim(axis, -1).detach()
        np.testing.assert_allclose(NETS.own_probs(as_model(net), x), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="class_axis=1 or class_axis=-1"):
        NETS.own_probs(as_model(nn.Linear(2, 3)), torch.randn(2, 3, 2))
