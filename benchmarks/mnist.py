"""The default recipe on the paper's CNN and full MNIST, against the ensemble of the same modes.

The last 6,000 training digits are left out, because the recipe was chosen on them.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pp_bounded import diagnose
from pp_bounded import evaluation as ev
from pp_bounded.experiments import load_fashion_mnist, load_mnist
from pp_bounded.models import CNN, Mode, as_model, fine_tune, predict, sample_net, train
from pp_bounded.models._recipes import PRESETS

TRAINING_ROWS = 54_000


def travel(idata: Any, modes: list[Mode]) -> float:
    """The mean Euclidean distance of the kept weights from their mode."""
    squares = 0
    for name in modes[0].weights:
        centers = np.stack([mode.weights[name] for mode in modes])[:, None]
        offsets = idata["posterior"][name].values - centers
        squares += (offsets**2).reshape(*offsets.shape[:2], -1).sum(axis=-1)
    return float(np.sqrt(squares).mean())


def row(name: str, idata: Any, modes: list[Mode], y: np.ndarray) -> np.ndarray:
    """Print a method's scores, and return each test digit's NLL."""
    probs = idata["predictions"]["probs"].values
    digits, clothes = probs[:, :, : len(y)], probs[:, :, len(y) :]
    fit = ev.classification_metrics(digits, y)
    auc = ev.ood_auc(ev.entropy(digits)["total"], ev.entropy(clothes)["total"])

    def disagreement(part: np.ndarray) -> float:
        """How often a draw's label differs from that of its own mode's average."""
        return float(np.mean(part.argmax(-1) != part.mean(1, keepdims=True).argmax(-1)))

    print(
        f"| {name} | {fit.accuracy:.4f} | {fit.nll:.4f} | {auc:.4f} | "
        f"{travel(idata, modes):.1f} | {disagreement(digits):.2%} | {disagreement(clothes):.1%} |",
        flush=True,
    )
    return -np.log(digits.mean(axis=(0, 1))[np.arange(len(y)), y])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    x, y = (part[:TRAINING_ROWS] for part in load_mnist("train", data_dir=args.data_dir))
    test_x, test_y = load_mnist("test", data_dir=args.data_dir)
    inputs = np.concatenate([test_x, load_fashion_mnist(data_dir=args.data_dir)[0]])
    net_key, chain_key, tune_key, *keys = jax.random.split(jax.random.key(args.seed), 8)
    model = as_model(CNN(key=net_key))

    begin = time.perf_counter()
    # As sample_net would train them; apart, so that the ensemble can have the same ones.
    modes = [train(model, x, y, key=key, epochs=PRESETS["default"].least_epochs) for key in keys]
    trained = time.perf_counter()
    idata = sample_net(model, x, y, key=chain_key, modes=modes, predict_at=inputs)
    end = time.perf_counter()
    print(diagnose(idata))
    norm = np.mean([np.sqrt(sum((w**2).sum() for w in mode.weights.values())) for mode in modes])
    print(f"\nβ = {idata['region'].attrs['beta']:.3f}, ‖θ‖ = {norm:.1f}")
    print(f"Training {trained - begin:.0f} s, sampling and prediction {end - trained:.0f} s\n")

    print("| Method | Accuracy | NLL | Fashion AUC | Distance | Disagreement | On Fashion |")
    ensemble = predict(model, modes, inputs)
    baseline = row("Ensemble of the modes", ensemble, modes, test_y)
    losses = {"Draws": row("Draws", idata, modes, test_y)}
    for name, start, count in (("Draws, fine-tuned", idata, 2), ("Modes, fine-tuned", ensemble, 1)):
        tuned = fine_tune(model, start, x, y, key=tune_key, num_draws=count)
        losses[name] = row(name, predict(model, tuned, inputs), modes, test_y)
    for name, loss in losses.items():
        change = loss - baseline
        error = change.std() / len(change) ** 0.5
        print(
            f"{name}: NLL minus the ensemble's {change.mean():+.4f} ± {error:.4f} (standard error)"
        )


if __name__ == "__main__":
    main()
