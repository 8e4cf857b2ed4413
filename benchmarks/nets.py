"""From one checkpoint: ``sample_net``'s defaults against a deep ensemble and other methods.

    python benchmarks/nets.py --data-dir FOLDER --out FOLDER

The data folder holds mnist/, fashion-mnist/ and uci/{airfoil,bikesharing}.csv. It needs the
``pyro`` extra, huggingface_hub, safetensors and laplace-torch. Each finished piece is kept in
``--out``, so a second call goes on from there. The means over the seeds are printed at the end.
"""

import argparse
import itertools
import json
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from flax import nnx
from net_tasks import BATCH_SIZE, TASKS, Rows, trainer
from scipy.optimize import minimize_scalar

from pp_bounded import evaluation as ev
from pp_bounded.models import Mode, as_model, best_draws, fit_posterior, predict, sample_net

Predictor = Callable[[np.ndarray], xr.Dataset]
MEMBERS = 5


def scores(predictor: Predictor, rows: Rows) -> dict[str, float]:
    found = predictor(rows[0])
    if "probs" in found:
        fit = ev.classification_metrics(found, rows[1])
        return {"nll": fit.nll, "accuracy": fit.accuracy}
    errors = ev.regression_metrics(found, rows[1], 0.9)
    return {"nll": errors.nll, "rmse": errors.rmse, "coverage": errors.coverage}


def warmer(found: xr.Dataset, temperature: float) -> xr.Dataset:
    if "probs" not in found:
        return found.assign(sigma=found["sigma"] * temperature)
    powers = found["probs"].astype(float) ** (1 / temperature)
    return found.assign(probs=powers / powers.sum("class"))


class Study:
    """One task. Each method takes a seed, and gives a predictor and its cost in trainings."""

    def __init__(self, name: str, folder: Path) -> None:
        self.task = task = TASKS[name]
        self.splits = task.splits(folder)
        self.fit = trainer(task, self.splits.train)
        net = task.net(nnx.Rngs(0))
        self.model = as_model(net, likelihood=task.likelihood, batch_size=BATCH_SIZE)
        self.net, self.run = cache(self._net), cache(self._run)

    @cached_property
    def owners_settings(self) -> tuple[float, float]:
        """The rate and the weight decay that do best on the held-out rows."""

        def nll(settings: tuple[float, float]) -> float:
            net = self.fit(self.task.net(nnx.Rngs(99)), 99, self.task.epochs, *settings)
            return scores(self.predictor([self.mode(net)]), self.splits.held_out)["nll"]

        return min(itertools.product((0.003, 0.01), (0.02, 0.2)), key=nll)

    def _net(self, seed: int, member: int = 0) -> Any:
        seed = MEMBERS * seed + member
        return self.fit(
            self.task.net(nnx.Rngs(seed)), seed, self.task.epochs, *self.owners_settings
        )

    def mode(self, net: Any) -> Mode:
        """A regression's noise is the size of its residuals on the training data."""
        mode = as_model(net, likelihood=self.task.likelihood).mode
        if "sigma" in mode.weights:
            error = scores(self.predictor(mode), self.splits.train)["rmse"]
            mode.weights["sigma"] = np.float32(error)
        return mode

    def modes(self, seed: int, count: int) -> list[Mode]:
        return [self.mode(self.net(seed, member)) for member in range(count)]

    def predictor(self, draws: Any) -> Predictor:
        def predictions(x: np.ndarray) -> xr.Dataset:
            found = predict(self.model, draws, x, batch_size=500, progress_bar=False)["predictions"]
            return found.to_dataset() if isinstance(found, xr.DataTree) else found

        return predictions

    def trained(self, count: int, seed: int) -> tuple[Predictor, float]:
        return self.predictor(self.modes(seed, count)), count - 1

    def scaled(self, count: int, seed: int) -> tuple[Predictor, float]:
        plain, held_out = self.trained(count, seed)[0], self.splits.held_out
        found = plain(held_out[0])
        best = minimize_scalar(
            lambda t: scores(lambda _: warmer(found, t), held_out)["nll"], bounds=(0.3, 8)
        )
        return lambda x: warmer(plain(x), best.x), count - 1

    def _run(self, seed: int, count: int, held_out: bool, **options: Any) -> Any:
        return sample_net(
            self.model, *self.splits.train, key=jax.random.key(seed), modes=self.modes(seed, count),
            held_out=self.splits.held_out if held_out else None, progress_bar=False, **options,
        )  # fmt: skip

    def sampled(self, count: int, held_out: bool, seed: int, **options: Any) -> Any:
        idata = self.run(seed, count, held_out, **options)
        region = idata["region"]
        steps = region.sizes["chain"] * region.attrs["cycles"] * region.attrs["steps_per_cycle"]
        rows = self.task.epochs * len(self.splits.train[1])
        return self.predictor(idata), count - 1 + steps * BATCH_SIZE / rows

    def best(self, count: int, seed: int) -> tuple[Predictor, float]:
        idata = self.run(seed, 1, True)
        count = min(count, idata["posterior"].sizes["draw"])
        few = best_draws(self.model, idata, self.splits.held_out, count=count, progress_bar=False)
        return self.predictor(few), self.sampled(1, True, seed)[1]

    def further(self, seed: int) -> tuple[Predictor, float]:
        net = self.fit(self.net(seed, 0), seed, 4 * self.task.epochs, *self.owners_settings)
        return self.predictor(self.mode(net)), 4

    def swag(self, seed: int) -> tuple[Predictor, float]:
        """A training's length at each of two rates, of which the held-out rows choose one."""
        found = []
        for rate in (0.05, 0.01) if self.task.likelihood == "categorical" else (0.002, 0.0005):
            with suppress(FloatingPointError):
                draws = fit_posterior(
                    self.model, *self.splits.train, method="swag", key=jax.random.key(seed),
                    modes=self.modes(seed, 1), swag_epochs=self.task.epochs, learning_rate=rate,
                    num_draws=16, progress_bar=False,
                )  # fmt: skip
                found.append((scores(self.predictor(draws), self.splits.held_out)["nll"], draws))
        return self.predictor(min(found, key=lambda pair: pair[0])[1]), 2

    def laplace(self, seed: int) -> tuple[Predictor, float]:
        """Of the last layer, by laplace-torch. The held-out rows choose the prior's precision."""
        import torch
        from laplace import Laplace

        net, (x, y) = nnx.clone(self.net(seed, 0)), self.splits.train
        net.eval()
        kernel, bias = (np.array(p[...]) for p in (net.output.kernel, net.output.bias))
        last, regression = torch.nn.Linear(*kernel.shape), self.task.likelihood == "gaussian"
        last.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        noise = float(self.modes(seed, 1)[0].weights["sigma"]) if regression else 1.0
        kind = "regression" if regression else "classification"
        head = torch.nn.Sequential(torch.nn.Identity(), last)
        fitted = Laplace(head, kind, "last_layer", "kron", sigma_noise=noise)

        def features(x: np.ndarray) -> Any:
            return torch.tensor(np.asarray(net.features(x)))

        targets = torch.tensor(y)[:, None] if regression else torch.tensor(y).long()
        rows = torch.utils.data.TensorDataset(features(x), targets)
        fitted.fit(torch.utils.data.DataLoader(rows, 2000))

        def predictions(precision: float, x: np.ndarray) -> xr.Dataset:
            fitted.prior_precision = precision
            parts, dims = (
                [fitted(part) for part in features(x).split(250)],
                ("chain", "draw", "input"),
            )
            if not regression:
                return xr.Dataset(
                    {"probs": ((*dims, "class"), torch.cat(parts).numpy()[None, None])}
                )
            mu, spread = (
                torch.cat(one).numpy().reshape(1, 1, -1) for one in zip(*parts, strict=True)
            )
            return xr.Dataset({"mu": (dims, mu), "sigma": (dims, np.sqrt(spread + noise**2))})

        tried = [partial(predictions, precision) for precision in np.logspace(-1, 4, 6).tolist()]
        return min(tried, key=lambda one: scores(one, self.splits.held_out)["nll"]), 0

    def methods(self) -> dict[str, Callable[[int], tuple[Predictor, float]]]:
        return {
            "checkpoint": partial(self.trained, 1),
            "checkpoint, scaled": partial(self.scaled, 1),
            "ensemble": partial(self.trained, MEMBERS),
            "ensemble, scaled": partial(self.scaled, MEMBERS),
            "sample_net": partial(self.sampled, 1, False),
            "sample_net, held_out": partial(self.sampled, 1, True),
            "sample_net, five modes, held_out": partial(self.sampled, MEMBERS, True),
            "sample_net, no wall": partial(self.sampled, 1, False, radius=float("inf")),
            "further training": self.further,
            "SWAG": self.swag,
            "Laplace": self.laplace,
            **{f"best {count}": partial(self.best, count) for count in (1, 2, 4, 8)},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", help="by default all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=["test", "development"], default="test")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Sampling did not help")

    for name in args.tasks:
        study = Study(name, args.data_dir)
        for seed, (method, run) in itertools.product(range(args.seeds), study.methods().items()):
            path = args.out / f"{args.split}-{name}-{seed}-{method}.json"
            if path.exists() or method not in (args.methods or [method]):
                continue
            began = time.process_time()
            predictor, cost = run(seed)
            row = {"task": name, "method": method, "seed": seed, "trainings": cost}
            row |= {"seconds": time.process_time() - began}
            row |= scores(predictor, getattr(study.splits, args.split))
            if args.split == "test":
                row |= {"shifted_nll": scores(predictor, study.splits.shifted)["nll"]}
            path.write_text(json.dumps(row))
            print(*(f"{v:.4g}" if isinstance(v, float) else v for v in row.values()), flush=True)

    rows = [json.loads(path.read_text()) for path in args.out.glob(f"{args.split}-*.json")]
    results = pd.DataFrame(rows).sort_values(["task", "method", "seed"])
    results.to_csv(args.out / f"{args.split}.csv", index=False, float_format="%.5g")
    print(results.drop(columns="seed").groupby(["task", "method"]).mean().round(4).to_string())


if __name__ == "__main__":
    main()
