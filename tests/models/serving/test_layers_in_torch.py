"""What is found in a torch module is what its weights are multiplied by."""

import numpy as np
import pytest
from pyro_targets import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pp_bounded import evaluation as ev
from pp_bounded.models.torch import as_model, as_predictor, fit_novelty, predict


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def vectors(net, x, visit=lambda one: one.vectors().clone()):
    model = as_model(net)
    inputs = model._read(x, None).inputs
    draws = {name: value[None] for name, value in model.weights.items()}
    return model._summaries(draws, model.frozen, inputs, lambda _, one: visit(one))[1]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same"},
        {"stride": (2, 1), "padding": (1, 0)},
        {"dilation": 2, "padding": 1, "padding_mode": "reflect"},
    ],
)
def test_a_convolution_is_its_patches_times_its_kernel(options):
    net, x = nn.Conv2d(3, 4, (3, 2), bias=False, **options), torch.randn(2, 3, 7, 6)
    kernel = net.weight.detach().permute(2, 3, 1, 0).reshape(-1, 4)
    given = vectors(net, x, lambda one: one)["weight"]
    for product in (given.vectors() @ kernel, given.times(kernel)):
        torch.testing.assert_close(product, net(x).permute(0, 2, 3, 1).reshape(-1, 4))
    torch.testing.assert_close(given.squared_lengths(), given.vectors().square().sum(1, True))


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
        self.left, self.summed = nn.Parameter(torch.randn(5, 4)), nn.Parameter(torch.randn(2, 5))

    def forward(self, x):
        h = torch.zeros(len(x), 4)
        h[:] = self.normed(x)
        return torch.einsum("oi,...i->...o", self.summed.type_as(x), (self.left @ h.T).T)


def test_layers_are_found_however_the_product_is_written():
    net, x = Unusual(), torch.randn(6, 3)
    first, second, third = vectors(net, x).values()
    torch.testing.assert_close(first, x)
    torch.testing.assert_close(second, net.normed(x))
    torch.testing.assert_close(third, net.normed(x) @ net.left.T)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 2)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens), src_key_padding_mask=tokens == 0)[:, 0])


def test_a_texts_score_depends_neither_on_its_batch_nor_on_its_padding():
    tokens = torch.randint(1, 10, (600, 8)) * (torch.arange(8) < torch.randint(4, 9, (600, 1)))
    model, loader = as_model(Encoder()), DataLoader(TensorDataset(tokens, tokens[:, 0] % 2), 32)
    idata = fit_novelty(model, model.mode, loader, progress_bar=False)
    predictions = predict(model, idata, tokens[:8], progress_bar=False)
    assert list(ev.novelty(predictions, by="layer")["layer"]) == [
        "block.self_attn.in_proj_weight", "block.linear1", "block.linear2", "head",
    ]  # fmt: skip
    predictor = as_predictor(model, idata).double()
    with torch.inference_mode():
        alone = torch.cat([predictor.novelty(text[text > 0][None]) for text in tokens[:8]])
        unseen_words = predictor.novelty(tokens[:50] + 10 * (tokens[:50] > 0))
    np.testing.assert_allclose(alone, ev.novelty(predictions), atol=0.01)
    assert unseen_words.median() > 5
