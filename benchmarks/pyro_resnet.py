"""A pretrained ResNet18 from Hugging Face, with only its last block sampled.

The ImageNet net gets a new head for scikit-learn's digits, enlarged to 32 pixels. The chain is
short: this shows that the pipeline works at 4.7 million weights and what it costs, not how well it
can do. Needs the ``pyro`` extra, huggingface_hub and safetensors; it downloads 47 MB.

    python benchmarks/pyro_resnet.py
"""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from pp_bounded import evaluation as ev
from pp_bounded.models import GaussianPrior
from pp_bounded.models.torch import as_model, as_predictor, sample_net

TRAINING, TEST = slice(512), slice(512, 640)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        out += self.downsample(x)
        return out.relu_()


class ResNet18(nn.Module):
    """With the names that the checkpoint uses."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc: nn.Module = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def encoder() -> ResNet18:
    net = ResNet18().eval()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    net.fc = nn.Identity()
    return net


@torch.no_grad()
def pretrained(x: Tensor, y: Tensor) -> nn.Module:
    net = encoder()
    fit = LogisticRegression(max_iter=1000).fit(net(x).numpy(), y.numpy())
    net.fc = nn.Linear(512, 10)
    net.fc.load_state_dict(
        {"weight": torch.tensor(fit.coef_), "bias": torch.tensor(fit.intercept_)}
    )
    return net


@contextmanager
def timed(what: str) -> Iterator[None]:
    begin = time.process_time()
    yield
    print(f"{what}: {time.process_time() - begin:.1f} s", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    digits = load_digits()
    images, y = torch.tensor(digits.images[:, None] / 4 - 2).float(), torch.tensor(digits.target)
    x = nn.functional.interpolate(images, 32, mode="bilinear").expand(-1, 3, -1, -1)
    net = pretrained(x[TRAINING], y[TRAINING])
    before = copy.deepcopy(net.state_dict())

    model = as_model(net, layers="layer4.1")
    model = model.replace(prior=GaussianPrior(0.02, center=model.weights))
    print(model)
    loader = DataLoader(TensorDataset(x[TRAINING], y[TRAINING]), 32, shuffle=True)
    with timed("The curvature, and 70 steps for 6 draws"):
        idata = sample_net(
            model, loader, seed=0, num_steps=10, num_warmup=1, num_samples=6, thinning=1
        )
    print("Distance of the draws, in radii:", idata.sample_stats["distance"].values.round(2))

    predictor = as_predictor(model, idata)
    predictor(x[:1])
    with timed("The checkpoint at 128 inputs"), torch.no_grad():
        single = net(x[TEST]).softmax(-1)
    with timed("All 6 draws at those inputs"):
        mixture = predictor(x[TEST])
    for name, probs in (("checkpoint", single), ("mixture", mixture.mean)):
        accuracy = (probs.argmax(-1) == y[TEST]).float().mean()
        nll = nn.functional.nll_loss(probs.log(), y[TEST])
        print(f"{name}: accuracy {accuracy:.3f}, NLL {nll:.3f}")
    flipped = predictor(x[TEST].transpose(2, 3))
    auc = ev.ood_auc(mixture.total.numpy(), flipped.total.numpy())
    print(f"Epistemic entropy {mixture.epistemic.mean():.4f}; AUC on transposed digits {auc:.3f}")
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


if __name__ == "__main__":
    main()
