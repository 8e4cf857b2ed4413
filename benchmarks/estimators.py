"""The estimators against ensembles of the same nets, on scikit-learn's bundled data sets.

Five-fold cross-validation, so that every row is held out once. The defaults were chosen on other
data. "Ensemble" has the estimator's nets, prior and training, with a regression's noise learned
too. "Tuned" chooses the prior's scale, and the noise or a softmax temperature, on a fifth of each
training fold, and is then trained on the whole fold.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import norm
from sklearn import datasets
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from pp_bounded import evaluation as ev
from pp_bounded.models import BoundedClassifier, BoundedRegressor, Mode, train
from pp_bounded.models._estimators import sampling
from pp_bounded.models._estimators.net import noise_sd

NAMES = ("iris", "wine", "breast_cancer", "digits", "diabetes")
PROB = 0.9
SCALES = (0.5, 1.0, 2.0, 4.0)


def ensemble(fit: Any, x: Any, y: Any, new_x: Any, scale: float) -> tuple[Any, Any]:
    """The outputs, (net, row, output), and noise of as many trained nets as ``fit`` has modes."""
    net, prior = fit._net, fit._net.prior(scale)
    model, x, y, frozen = sampling.padded_problem(net, prior, fit._scaled(x), fit._encode(y))
    if not net.is_regression:
        # A factor on the logits that is trained too only makes the ensemble overconfident.
        frozen["sd.log_gain"] = sampling._pad(0, ())
    generator, members = np.random.default_rng(0), []
    for _ in range(fit.modes):
        start = sampling._start(net, generator)
        start = {name: sampling._pad(start[name], v.shape) for name, v in model.weights.items()}
        mode = train(
            model,
            x,
            y,
            key=jax.random.key(0),
            start=Mode(start, frozen),
            epochs=fit.epochs,
            learning_rate=sampling._LEARNING_RATE,
            progress_bar=False,
        )
        members.append({name: np.asarray(value, float) for name, value in mode.weights.items()})
    weights = {
        name: mean + sd * np.stack([m[name][tuple(map(slice, net.shapes[name]))] for m in members])
        for name, (mean, sd) in prior.items()
    }
    spread = noise_sd(np, weights)[:, None] if net.is_regression else 1.0
    return net.output(np, weights, fit._scaled(new_x)), spread


def scores(fit: Any, output: Any, spread: Any, y: Any) -> tuple[Any, Callable[[], Any]]:
    """Each row's NLL and, on demand, coverage. ``spread`` is the noise or the temperature."""
    y = fit._encode(y)
    if fit._net.is_regression:
        mu = output[..., 0]
        nll = np.log(len(mu) * fit.target_scale_) - logsumexp(norm.logpdf(y, mu, spread), axis=0)
        return nll, lambda: ev.hdr(mu[None], PROB, sigma=(spread + 0 * mu)[None]).contains(y).values
    probs = softmax(output / spread, axis=-1).mean(axis=0)
    return -np.log(probs[np.arange(len(y)), y]), lambda: exact_coverage(probs, y)


def exact_coverage(probs: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The chance that y is in the set of exactly ``PROB``, whose last label is drawn by lot."""
    own = probs[np.arange(len(y)), y]
    before = np.where(probs > own[:, None], probs, 0).sum(axis=1)
    return np.clip((PROB - before) / own, 0, 1)


def tuned(fit: Any, x: Any, y: Any, new_x: Any) -> tuple[Any, Any]:
    strata = None if fit._net.is_regression else y
    x1, x2, y1, y2 = train_test_split(x, y, test_size=0.2, random_state=0, stratify=strata)
    trials = []
    for scale in SCALES:
        output = ensemble(fit, x1, y1, x2, scale)[0]
        for spread in np.geomspace(0.2, 3, 25):
            trials.append((scores(fit, output, spread, y2)[0].mean(), scale, spread))
    _, scale, spread = min(trials)
    return ensemble(fit, x, y, new_x, scale)[0], spread


def measure(name: str, settings: dict[str, Any], baselines: bool) -> None:
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    is_regression = name == "diabetes"
    folds = (KFold if is_regression else StratifiedKFold)(5, shuffle=True, random_state=0)
    rows, seconds, sets = {}, [], []
    for inside, outside in folds.split(x, y):
        start = time.process_time()
        fit = (BoundedRegressor if is_regression else BoundedClassifier)(random_state=0, **settings)
        fit.fit(x[inside], y[inside])
        seconds.append(time.process_time() - start)
        region, new_y = fit.hdr(x[outside], PROB), y[outside]
        sets.append(region.contains(new_y).values)
        if is_regression:
            draws = fit.to_inference_data(x[outside])["predictions"]
            each = norm.logpdf(new_y, draws["mu"], draws["sigma"])
            weights = draws["chain_weight"].values[:, None, None] / draws.sizes["draw"]
            found = {"estimator": (-logsumexp(each, axis=(0, 1), b=weights), sets[-1])}
        else:
            probs = fit.predict_proba(x[outside])
            nll = -np.log(probs[np.arange(len(new_y)), new_y])
            found = {"estimator": (nll, exact_coverage(probs, new_y))}
        if baselines:
            data = fit, x[inside], y[inside], x[outside]
            for method, result in {"ensemble": ensemble(*data, 1.0), "tuned": tuned(*data)}.items():
                nll, coverage = scores(fit, *result, new_y)
                found[method] = nll, coverage()
        for method, columns in found.items():
            rows.setdefault(method, []).append(np.array(columns))
    rows = {method: np.hstack(parts) for method, parts in rows.items()}
    print(
        f"{name} {x.shape}: first fit {seconds[0]:.1f} s, then {np.median(seconds[1:]):.1f} s; "
        f"hdr covers {np.concatenate(sets).mean():.1%}"
    )
    for method, (nll, coverage) in rows.items():
        excess, root = nll - rows["estimator"][0], np.sqrt(len(nll))
        print(
            f"  {method:<10} NLL {nll.mean():.3f}",
            f"({excess.mean():+.3f} ± {excess.std() / root:.3f});",
            f"coverage at exactly {PROB:.0%}: {coverage.mean():.1%} ± {coverage.std() / root:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--beta", type=float, help="measure the estimator alone, at this β")
    args = parser.parse_args()
    for name in args.names:
        measure(name, {"beta": args.beta} if args.beta else {}, baselines=not args.beta)
