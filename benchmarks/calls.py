"""CPU seconds of each public call of the evaluation, estimators, priors and commands on tables.

Usage: python benchmarks/calls.py [evaluation] [estimators] [priors] [commands]

Each call runs once on a small input, which includes its imports and compiling, and once on a large
one. Each part's first row is a yardstick on the same inputs.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import xarray as xr
from scipy.special import softmax
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor

import pp_bounded
from pp_bounded import evaluation as ev
from pp_bounded import models

Calls = Iterator[tuple[str, Callable[[], Any]]]
RNG = np.random.default_rng(0)


def evaluation(inputs: int) -> Calls:
    """4 chains of 50 draws at so many inputs, 10 classes, 3 priors, and 10 scores an input."""
    noise = RNG.normal(size=(3, 4, 50, inputs)).astype(np.float32)
    logits, y, labels = (
        RNG.normal(0, 3, (inputs, 10)),
        noise[0, 0, 0],
        RNG.integers(10, size=inputs),
    )
    probs = softmax(logits + RNG.normal(size=(3, 4, 50, inputs, 10)), -1).astype(np.float32)
    inside, outside = RNG.normal([[0], [1]], size=(2, 10 * inputs))
    draws, members, prior = noise[0], list(noise), ev.Gaussian(0.0, 2.0)
    simulated = RNG.normal(size=(1, 999, inputs))
    check, few = ev.prior_conflict(simulated[..., :9], y=y[:9]), [m[..., :20] for m in members]
    given = {
        "entropy label_set convergence": (probs[0],),
        "classification_metrics reliability conformal plot_reliability": (probs[0], labels),
        "credal_entropy credal_label_set": (list(probs),),
        "credal_decision": (list(probs), 1 - np.eye(10)),
        "ood_auc plot_roc": (inside, outside),
        "plot_entropy": (inside**2, outside**2),
        "ood_threshold": (inside,),
        "risk_coverage": (inside, outside),
        "novelty": (xr.Dataset({"novelty": ("input", inside)}),),
        "hdr plot_bands plot_layer_variance": (draws,),
        "ihdr plot_ihdr credal_expectation": (members,),
        "CredalSet": (dict(zip("abc", members, strict=True)),),
        "compare_priors plot_priors": (few,),
        "typicality radial_profile plot_radial_profile layer_summary divergence": (draws, prior),
        "divergence_conflict": (draws, [draws] * 19, prior),
        "plot_conflict": (check,),
    }
    yield "NumPy's log of the probabilities", partial(np.log, probs[0])
    for names, arguments in given.items():
        yield from ((name, partial(getattr(ev, name), *arguments)) for name in names.split())
    yield "ood_report", partial(ev.ood_report, inside, outside, seed=0)
    yield "variance", partial(ev.variance, draws, sigma=1.0)
    yield "regression_metrics", partial(ev.regression_metrics, draws, y, sigma=1.0)
    yield "hdr of Gaussians", partial(ev.hdr, draws, sigma=1.0)
    yield "hdr of counts", partial(ev.hdr, (3 * draws).astype(int))
    yield "prior_conflict", partial(ev.prior_conflict, simulated, y=y, x=logits)


def estimators(rows: int) -> Calls:
    """Friedman's first problem, its exponential, and its thirds as labels, with one mode."""
    x, y = make_friedman1(rows, noise=1, random_state=0)
    yield "scikit-learn's boosted trees", partial(HistGradientBoostingRegressor().fit, x, y)
    cases = {
        "regressor": (models.BoundedRegressor, y),
        "skewed regressor": (models.BoundedRegressor, np.exp(y / 5)),
        "classifier": (models.BoundedClassifier, np.digitize(y, [12, 17])),
    }
    for case, (kind, target) in cases.items():
        model = kind(modes=1, random_state=0)
        yield f"{case}: fit", partial(model.fit, x, target)
        for name in ("predict", "predict_proba", "uncertainty", "hdr", "to_inference_data"):
            if hasattr(model, name):
                yield f"{case}: {name}", partial(getattr(model, name), x)
        for name in ("log_density", "prior_conflict"):
            if hasattr(model, name):
                yield f"{case}: {name}", partial(getattr(model, name), x, target)


def line(x: Any, y: Any = None) -> None:
    slopes = numpyro.sample("slopes", dist.Normal().expand([x.shape[1]]).to_event())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(x @ slopes, sigma), obs=y)


def priors(rows: int) -> Calls:
    """A regression on five columns, under two priors."""
    x = RNG.normal(size=(rows, 5))
    y, fits = x.sum(axis=1) + RNG.normal(size=rows), {}
    quiet: dict[str, Any] = {"seed": 0, "progress_bar": False}
    both = {"own": {}, "wide": {"sigma": dist.HalfNormal(20)}}
    yield "sample", partial(pp_bounded.sample, line, x, y, **quiet)
    yield "fit_priors", lambda: fits.update(models.fit_priors(both, x, y, model=line, **quiet))
    yield "prior_conflict", lambda: ev.prior_conflict(fits["own"])
    yield "compare_priors", lambda: ev.compare_priors(fits)
    yield "sample_prior", partial(pp_bounded.sample_prior, line, x, y, seed=0)
    yield "predict", lambda: pp_bounded.predict(line, fits["own"], x, seed=0)
    yield "fit_vi", partial(models.fit_vi, line, x, y, **quiet)
    yield "refit_conflict", partial(models.refit_conflict, line, x, y, num_refits=19, **quiet)


def commands(rows: int) -> Calls:
    """A CSV file of Friedman's first problem. Each command is a new process."""
    x, y = make_friedman1(rows, noise=1, random_state=0)
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(f"{folder}/t.csv", index=False)
        run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
        code = "import pandas; pandas.read_csv('t.csv')"
        yield "pandas' read_csv", partial(run, [sys.executable, "-c", code])
        command = os.path.join(os.path.dirname(sys.executable), "pp-bounded")
        for words in ("--help", "fit t.csv --target y", "predict t-run t.csv", "report t-run"):
            yield words, partial(run, [command, *words.split()])


PARTS = {
    evaluation: (20, 10_000),
    estimators: (100, 10_000),
    priors: (50, 5000),
    commands: (100, 10_000),
}


def seconds(call: Callable[[], Any]) -> float:
    def now() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = now()
    call()
    plt.close("all")
    return now() - start


def main() -> None:
    warnings.simplefilter("ignore")
    for part, sizes in PARTS.items():
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            times = {f"{n:,}": {name: seconds(call) for name, call in part(n)} for n in sizes}
            print(f"\n{part.__name__}: {part.__doc__}")
            print(pd.DataFrame(times).to_string(float_format="{:.3f}".format), flush=True)


if __name__ == "__main__":
    main()
