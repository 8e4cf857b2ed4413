"""The estimators against their peers, on three UCI tables and scikit-learn's own data sets.

    python benchmarks/estimators.py --uci FOLDER --results FOLDER [--methods ...] [--tables ...]

FOLDER holds airfoil.csv, yacht.csv and bikesharing.csv, each with its target in the last column.
Every method gets the same three random splits, with 80% of the rows for training. Each finished
fit is saved, and each runs in a process of its own, so that its time includes compiling. The peers
(``sklearn-contrib-bde`` and ``ngboost``) may be run from another environment into the same folder.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax
from scipy.stats import norm
from sklearn import datasets
from sklearn.model_selection import StratifiedKFold

REGRESSIONS = ("airfoil", "yacht", "bikesharing", "diabetes")
CLASSIFICATIONS = ("iris", "wine", "breast_cancer", "digits")
SPLITS = 3
# bde's time grows in step with the rows, so every method gets a random sample of a larger table.
MOST_ROWS = 2500


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    new_x: np.ndarray
    new_y: np.ndarray
    is_regression: bool

    def standardised(self) -> "Split":
        """For the peers, which expect it."""
        mean, sd = self.x.mean(axis=0), self.x.std(axis=0)
        sd = np.where(sd > 0, sd, 1)
        return self._replace(x=(self.x - mean) / sd, new_x=(self.new_x - mean) / sd)


def split(table: str, seed: int, uci: Path) -> Split:
    if hasattr(datasets, f"load_{table}"):
        x, y = getattr(datasets, f"load_{table}")(return_X_y=True)
    else:
        values = pd.read_csv(uci / f"{table}.csv").to_numpy(float)
        x, y = values[:, :-1], values[:, -1]
    rows = np.random.default_rng(seed).permutation(len(y))[:MOST_ROWS]
    inside, outside = np.split(rows, [int(0.8 * len(rows))])
    return Split(x[inside], y[inside], x[outside], y[outside], table in REGRESSIONS)


def gaussian_scores(mu: Any, sigma: Any, data: Split) -> dict[str, float]:
    """Of an equal mixture of Gaussians, (component, row), for the standardised target."""
    y = (data.new_y - data.y.mean()) / data.y.std()
    below = norm.cdf(y, mu, sigma).mean(axis=0)
    return {
        "rmse": np.sqrt(np.mean((mu.mean(axis=0) - y) ** 2)),
        "nll": -np.mean(logsumexp(norm.logpdf(y, mu, sigma), axis=0) - np.log(len(mu))),
        "coverage": np.mean(np.abs(below - 0.5) < 0.45),
    }


def label_scores(probs: Any, data: Split) -> dict[str, float]:
    return {
        "nll": -np.mean(np.log(np.maximum(probs[np.arange(len(probs)), data.new_y], 1e-15))),
        "accuracy": np.mean(probs.argmax(axis=1) == data.new_y),
    }


def worst_r_hat(model: Any) -> dict[str, float]:
    return {"r_hat": model.to_inference_data()["region"]["r_hat"].max()}


def ours(data: Split, seed: int) -> dict[str, float]:
    from pp_bounded.models import BoundedClassifier, BoundedRegressor

    if not data.is_regression:
        model = BoundedClassifier(random_state=seed).fit(data.x, data.y)
        return label_scores(model.predict_proba(data.new_x), data) | worst_r_hat(model)
    model = BoundedRegressor(random_state=seed).fit(data.x, data.y)
    mean, covered = model.predict(data.new_x), model.hdr(data.new_x, 0.9).contains(data.new_y)
    fifths = np.array_split(covered.values[np.argsort(mean)], 5)
    return {
        "rmse": np.sqrt(np.mean((mean - data.new_y) ** 2)) / data.y.std(),
        "nll": -model.log_density(data.new_x, data.new_y).mean() - np.log(data.y.std()),
        "coverage": covered.mean(),
        **{f"fifth {number}": part.mean() for number, part in enumerate(fifths, 1)},
        **worst_r_hat(model),
    }


def trained_logits(x: Any, y: Any, new_x: Any, scale: float, seed: int) -> np.ndarray:
    """Of four of the classifier's own nets, trained under its prior, as (net, row, class)."""
    from pp_bounded.models import BoundedClassifier
    from pp_bounded.models._estimators import net, sampling, scaling

    ones = np.ones(len(y))
    scaled = scaling.Input.learn(x, ones)
    x, (hidden, activation) = scaled(x), BoundedClassifier()._check_settings()
    shape = net.TableNet((x.shape[1], *hidden, y.max() + 1), activation)
    sds = shape.prior_sds(scale, x.var(axis=0).sum())
    settings = sampling.Settings(sds, 2.0, 4, 1000, 1, 1, 1, seed)
    chains = sampling.Chains(shape, sampling.Rows(x, y, ones, 0 * ones), settings)
    generator = np.random.default_rng(seed)
    modes = np.stack([chains.train(chains.problem, generator)[0] for _ in range(settings.modes)])
    return shape.output(np, chains.weights(modes), scaled(new_x)).mT


def ensemble(data: Split, seed: int) -> dict[str, float]:
    """With the prior's scale and a temperature chosen by cross-validation."""
    folds = list(StratifiedKFold(4, shuffle=True, random_state=seed).split(data.x, data.y))
    validation, trials = data._replace(new_y=np.hstack([data.y[out] for _, out in folds])), []
    for scale in (0.5, 1.0, 2.0, 4.0):
        parts = [trained_logits(data.x[i], data.y[i], data.x[out], scale, seed) for i, out in folds]
        for temperature in np.geomspace(0.2, 3, 25):
            probs = softmax(np.hstack(parts) / temperature, axis=-1).mean(axis=0)
            trials.append((label_scores(probs, validation)["nll"], scale, temperature))
    _, scale, temperature = min(trials)
    logits = trained_logits(data.x, data.y, data.new_x, scale, seed)
    return label_scores(softmax(logits / temperature, axis=-1).mean(axis=0), data)


def bde(data: Split, seed: int) -> dict[str, float]:
    from bde import BdeClassifier, BdeRegressor

    data = data.standardised()
    model = (BdeRegressor if data.is_regression else BdeClassifier)(
        n_members=4,
        hidden_layers=[16, 16, 16],
        seed=seed,
        epochs=1000,
        patience=20,
        warmup_steps=10_000,
        n_samples=10_000,
        n_thinning=10,
    )
    if not data.is_regression:
        return label_scores(np.asarray(model.fit(data.x, data.y).predict_proba(data.new_x)), data)
    model.fit(data.x, (data.y - data.y.mean()) / data.y.std())
    raw = np.asarray(model.predict(data.new_x, raw=True), float).reshape(-1, len(data.new_x), 2)
    return gaussian_scores(raw[..., 0], np.logaddexp(0, raw[..., 1]) + 1e-6, data)


def ngboost(data: Split, seed: int) -> dict[str, float]:
    """With the number of trees chosen on a fifth of the training rows."""
    from ngboost import NGBClassifier, NGBRegressor
    from ngboost.distns import k_categorical

    settings = {"n_estimators": 2000, "learning_rate": 0.03, "random_state": seed, "verbose": False}
    if data.is_regression:
        model, y = NGBRegressor(**settings), (data.y - data.y.mean()) / data.y.std()
    else:
        # With natural gradients it diverges once a leaf is pure.
        settings["natural_gradient"] = False
        model, y = NGBClassifier(k_categorical(data.y.max() + 1), **settings), data.y
    cut = int(0.8 * len(y))
    model.fit(data.x[:cut], y[:cut], data.x[cut:], y[cut:], early_stopping_rounds=30)
    trees = model.best_val_loss_itr + 1
    model = type(model)(Dist=model.Dist, **settings | {"n_estimators": trees}).fit(data.x, y)
    if not data.is_regression:
        return label_scores(model.predict_proba(data.new_x), data)
    found = model.pred_dist(data.new_x).params
    return gaussian_scores(found["loc"][None], found["scale"][None], data)


def linear(data: Split, seed: int) -> dict[str, float]:
    from sklearn.linear_model import BayesianRidge, LogisticRegressionCV

    data = data.standardised()
    if not data.is_regression:
        model = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000).fit(data.x, data.y)
        return label_scores(model.predict_proba(data.new_x), data)
    model = BayesianRidge().fit(data.x, (data.y - data.y.mean()) / data.y.std())
    mean, sd = model.predict(data.new_x, return_std=True)
    return gaussian_scores(mean[None], sd[None], data)


METHODS = {method.__name__: method for method in (ours, bde, ngboost, linear, ensemble)}


def measure(method: str, table: str, seed: int, uci: Path) -> dict[str, Any]:
    data, start = split(table, seed, uci), time.process_time()
    scores = {name: float(value) for name, value in METHODS[method](data, seed).items()}
    return {"table": table, "method": method, **scores, "seconds": time.process_time() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--uci", type=Path, required=True)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--methods", nargs="*", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--splits", nargs="*", type=int, default=range(SPLITS))
    parser.add_argument("--tables", nargs="*", default=[*REGRESSIONS, *CLASSIFICATIONS])
    args = parser.parse_args()
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    # bde redraws its progress bar at every step, which would count against it.
    os.environ["TQDM_DISABLE"] = "1"
    args.results.mkdir(exist_ok=True)
    for seed in args.splits:
        for table in args.tables:
            for method in args.methods:
                if method == "ensemble" and table in REGRESSIONS:
                    continue
                if not (file := args.results / f"{table}-{method}-{seed}.json").exists():
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                        found = process.submit(measure, method, table, seed, args.uci).result()
                    file.write_text(json.dumps(found))
                    print(found, flush=True)
    results = pd.DataFrame(json.loads(file.read_text()) for file in args.results.glob("*.json"))
    print(results.groupby(["table", "method"]).mean().round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
