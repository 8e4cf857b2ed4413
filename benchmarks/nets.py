"""From one checkpoint: ``sample_net``'s defaults against a deep ensemble and other methods.

    python benchmarks/nets.py --data-dir FOLDER --out FOLDER

The data folder holds mnist/, fashion-mnist/, uci/{airfoil,bikesharing}.csv and
clinc150/queries.csv.gz. It needs the extras ``pyro``, ``test-torch`` and ``benchmarks``. Each
finished piece is kept in ``--out``, so a second call goes on from there. The means over the seeds
are printed at the end.
"""

import argparse
import itertools
import json
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import xarray as xr
from net_tasks import TASKS, Owner
from scipy import special
from scipy.optimize import minimize_scalar

from pp_bounded import evaluation as ev
from pp_bounded.models import Mode, predict
from pp_bounded.models._pipeline.training import Training

Predictor = Callable[[str], xr.Dataset]
"""From the name of a split to the predictions there."""

MEMBERS = 5
DIMS = ("chain", "draw", "input")


def warmer(found: xr.Dataset, temperature: float) -> xr.Dataset:
    if "probs" not in found:
        return found.assign(sigma=found["sigma"] * temperature)
    powers = found["probs"].astype(float) ** (1 / temperature)
    return found.assign(probs=powers / powers.sum("class"))


class Study:
    """One task. Each method takes a seed, and gives a predictor.

    A seed has five nets of its own, of which the first is its checkpoint.
    """

    def __init__(self, owner: Owner, prefix: Path) -> None:
        self.owner, self._prefix = owner, prefix
        self.member = cache(lambda number: self.predictor(self.mode(number)))

    def mode(self, number: int) -> Mode:
        path = Path(f"{self._prefix}-net-{number}.pickle")
        if not path.exists():
            path.write_bytes(pickle.dumps(self.owner.trained(number)))
        return pickle.loads(path.read_bytes())

    def predictor(self, draws: Any) -> Predictor:
        @cache
        def predictions(split: str) -> xr.Dataset:
            x = self.owner.inputs(split)
            found = predict(self.owner.model, draws, x, progress_bar=False)["predictions"]
            return found.to_dataset() if isinstance(found, xr.DataTree) else found

        return predictions

    def scores(self, found: xr.Dataset, split: str) -> dict[str, float]:
        y = getattr(self.owner.splits, split)[1]
        if "probs" in found:
            fit = ev.classification_metrics(found, y)
            return {"nll": fit.nll, "error": 1 - fit.accuracy}
        errors = ev.regression_metrics(found, y, 0.9)
        return {"nll": errors.nll, "error": errors.rmse, "coverage": errors.coverage}

    def calibrated(self, *candidates: Predictor) -> Predictor:
        """The candidate and the temperature that do best on the held-out rows."""

        def nll(candidate: Predictor, temperature: float) -> float:
            return self.scores(warmer(candidate("held_out"), temperature), "held_out")["nll"]

        fits = {one: minimize_scalar(partial(nll, one), bounds=(0.125, 8)) for one in candidates}
        chosen = min(fits, key=lambda one: fits[one].fun)
        return lambda split: warmer(chosen(split), fits[chosen].x)

    def ensemble(self, seed: int) -> Predictor:
        members = [self.member(MEMBERS * seed + number) for number in range(MEMBERS)]

        def together(split: str) -> xr.Dataset:
            parts = [one(split).drop_vars(["mode", "chain_weight", "chain"]) for one in members]
            return xr.concat(parts, "chain")

        return self.calibrated(together)

    def checkpoint(self, seed: int) -> Predictor:
        return self.member(MEMBERS * seed)

    def _mode(self, seed: int) -> Mode:
        return self.mode(MEMBERS * seed)

    def sampled(self, seed: int, *, held_out: bool = True, **options: Any) -> Predictor:
        return self.predictor(self.owner.sample(self._mode(seed), seed, held_out, **options))

    def swag(self, seed: int) -> Predictor:
        return self.calibrated(*map(self.predictor, self.owner.swag(self._mode(seed), seed)))

    def laplace(self, seed: int) -> Predictor:
        """Of the last layer, with Kronecker factors and the probit rule."""
        mode = self._mode(seed)
        last = cache(partial(self.owner.last_layer, mode))
        features, outputs = last("train")
        noise = float(mode.weights.get("sigma", 0))
        probs = special.softmax(outputs, axis=1)
        hessian = [[noise**-2]] if noise else np.diag(probs.mean(0)) - probs.T @ probs / len(probs)
        of_inputs, inward = np.linalg.eigh(features.T @ features)
        of_outputs, outward = np.linalg.eigh(hessian)

        def predictions(precision: float, split: str) -> xr.Dataset:
            features, outputs = last(split)
            variances = 1 / (np.outer(of_inputs, of_outputs).clip(0) + precision)
            spread = (features @ inward) ** 2 @ variances @ outward.T**2
            if noise:
                parts = {"mu": outputs, "sigma": np.sqrt(spread + noise**2)}
                return xr.Dataset({n: (DIMS, part.reshape(1, 1, -1)) for n, part in parts.items()})
            probs = special.softmax(outputs / np.sqrt(1 + np.pi / 8 * spread), axis=1)
            return xr.Dataset({"probs": ((*DIMS, "class"), probs[None, None])})

        return self.calibrated(*(cache(partial(predictions, p)) for p in np.logspace(-1, 4, 6)))

    def methods(self) -> dict[str, Callable[[int], Predictor]]:
        return {
            "checkpoint": self.checkpoint,
            "checkpoint, calibrated": lambda seed: self.calibrated(self.checkpoint(seed)),
            "ensemble": self.ensemble,
            "sample_net": self.sampled,
            "sample_net, no wall": partial(self.sampled, beta=float("inf")),
            "sample_net, no held_out": partial(self.sampled, held_out=False),
            "Laplace": self.laplace,
            "SWAG": self.swag,
        }


@contextmanager
def counted_steps() -> Iterator[list[int]]:
    """The length of each training that the library runs, its trials included."""
    steps, descend = list[int](), Training._descend

    def counted(training: Training, descent: Any, batches: Any, total: int, *rest: Any) -> None:
        steps.append(total)
        descend(training, descent, batches, total, *rest)

    with mock.patch.object(Training, "_descend", counted):
        yield steps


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
    warnings.filterwarnings("ignore", "Sampling did not help|Without held_out")

    for name in args.tasks:
        study = Study(TASKS[name](args.data_dir), args.out / name)
        for seed, (method, run) in itertools.product(range(args.seeds), study.methods().items()):
            path = args.out / f"{args.split}-{name}-{seed}-{method}.json"
            if path.exists() or method not in (args.methods or [method]):
                continue
            with counted_steps() as steps:
                predictor = run(seed)
            row = {"task": name, "method": method, "seed": seed}
            row["trainings"] = (
                MEMBERS - 1 if method == "ensemble" else sum(steps) / study.owner.steps
            )
            row |= study.scores(predictor(args.split), args.split)
            path.write_text(json.dumps(row))
            print(*(f"{v:.4g}" if isinstance(v, float) else v for v in row.values()), flush=True)

    rows = [json.loads(path.read_text()) for path in args.out.glob(f"{args.split}-*.json")]
    results = pd.DataFrame(rows).sort_values(["task", "method", "seed"])
    results.to_csv(args.out / f"{args.split}.csv", index=False, float_format="%.5g")
    print(results.drop(columns="seed").groupby(["task", "method"]).mean().round(4).to_string())


if __name__ == "__main__":
    main()
