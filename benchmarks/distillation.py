"""How much of the draws' gain one distilled net keeps, beside other ways to get one net.

Usage: python benchmarks/distillation.py [--split test] [--seeds 1 2] [--data-dir DATA] [NET ...]

Each net learns 2,000 digits of 14 × 14 pixels. A share is the gain in NLL over the calibrated
checkpoint, as a part of the mixture's. Every net is calibrated on the same held-out digits.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from pp_bounded import evaluation as ev
from pp_bounded.experiments import load_mnist
from pp_bounded.models.torch import as_model, best_draws, distill, predict, sample_net, train

QUIET = {"progress_bar": False}
NETS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10)),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(),
        nn.Linear(400, 10),
    ),
}  # fmt: skip


def nlls(name: str, seed: int, x: Any, y: Any, scored: slice) -> dict[str, float]:
    torch.manual_seed(seed)
    training, held_out = (x[:2000], y[:2000]), (x[2000:3000], y[2000:3000])
    model, options = as_model(NETS[name]()), {"seed": seed, **QUIET}
    model = model.replace(mode=train(model, *training, epochs=40, **options))
    idata = sample_net(model, *training, held_out=held_out, **options)
    single = {
        "checkpoint": model.mode,
        "trained for as long": train(model, *training, start=model.mode, **options),
        "best draw": idata,
        "distilled on the training inputs": distill(model, idata, x[:2000], **options),
        "and on 10,000 unlabelled ones": distill(
            model, idata, torch.cat([x[:2000], x[3000:13000]]), **options
        ),
    }
    results = {k: best_draws(model, one, held_out, count=1, **QUIET) for k, one in single.items()}
    return {
        label: ev.classification_metrics(predict(model, draws, x[scored], **QUIET), y[scored]).nll
        for label, draws in (results | {"mixture": idata}).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(NETS))
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--data-dir")
    args = parser.parse_args()
    images, labels = load_mnist("train", data_dir=args.data_dir)
    x = nn.functional.avg_pool2d(torch.tensor(images).reshape(-1, 1, 28, 28).float(), 2)
    x, y = x / x.max(), torch.tensor(labels).long()
    scored = slice(40_000, 50_000) if args.split == "validation" else slice(50_000, None)
    for name in args.nets:
        table = pd.DataFrame([nlls(name, seed, x, y, scored) for seed in args.seeds], args.seeds).T
        gain = table.mean(axis=1)["checkpoint"] - table.mean(axis=1)
        table["share"] = np.round(gain / gain["mixture"], 2)
        print(name, table.to_string(float_format="%.3f"), sep="\n", flush=True)


if __name__ == "__main__":
    main()
