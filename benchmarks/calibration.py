"""Simulation-based calibration of ``sample`` (Talts et al., 2018), on three models.

Parameters and data are drawn from the model. If the posterior is right, each true value's rank
among its draws is uniform. The table has each parameter's p-value under Kolmogorov's test.
"""

import argparse
import warnings
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from tqdm import trange

from pp_bounded import SamplingWarning, sample

X = np.linspace(-2, 2, 20)


def regression(y: Any = None) -> None:
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("y", dist.StudentT(4, slope * X, noise), obs=y)


def hierarchy(y: Any = None) -> None:
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    offsets = numpyro.sample("offsets", dist.Normal().expand([6]))
    numpyro.sample("y", dist.Normal(mean + spread * offsets, 1), obs=y)


def two_roots(y: Any = None) -> None:
    root = numpyro.sample("root", dist.Normal(1, 3))
    numpyro.sample("y", dist.Normal(root**2, 0.5), obs=y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    print("| Model | Site | p-value | Runs that warned |")
    for model in (regression, hierarchy, two_roots):
        ranks: dict[str, list[float]] = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SamplingWarning)
            for seed in trange(runs, desc=model.__name__):
                truth = numpyro.handlers.trace(numpyro.handlers.seed(model, seed)).get_trace()
                idata = sample(
                    model, np.asarray(truth["y"]["value"]), seed=seed, progress_bar=False
                )
                for name, draws in idata.posterior.items():
                    below = np.mean(draws.values < np.asarray(truth[name]["value"]), axis=(0, 1))
                    ranks.setdefault(name, []).append(below.flat[0])
        for name, found in ranks.items():
            p_value = stats.kstest(found, "uniform").pvalue
            print(f"| {model.__name__} | {name} | {p_value:.2f} | {len(caught)} |", flush=True)


if __name__ == "__main__":
    main()
