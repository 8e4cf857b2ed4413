"""`fit_priors` with its defaults, beside NumPyro's NUTS.

Usage: python benchmarks/priors.py [time] [net]

time: five priors of a small regression with their checks, and one run of NUTS. Each is the first
call of a process of its own, so that compiling is counted. Imports are not.
net: a small net's predictive means and sds, inside and outside the range of its data.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import arviz  # noqa: F401
import jax
import numpy as np
import numpyro.distributions as dist
from conflict import cases
from numpyro.infer import MCMC, NUTS

from pp_bounded import evaluation as ev
from pp_bounded.models import MLP, GaussianPrior, as_model, fit_priors


def seconds(nuts: bool, progress_bar: bool = True) -> float:
    rng = np.random.default_rng(0)
    case = cases(rng)["regression"]
    data = case.wide, case.x, rng.normal(26 + case.x @ [5.9, 0.56], 18)
    start = time.process_time()
    if nuts:
        lengths = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
        mcmc = MCMC(
            NUTS(case.model), **lengths, chain_method="sequential", progress_bar=progress_bar
        )
        mcmc.run(jax.random.key(0), *data)
        jax.block_until_ready(mcmc.get_samples())
    else:
        priors = {str(n): {"school": dist.Normal(0, 5 + 10 * n)} for n in range(5)}
        for member in fit_priors(
            priors, *data, model=case.model, seed=0, progress_bar=progress_bar
        ).values():
            ev.prior_conflict(member)
    return time.process_time() - start


def timing() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for bar in (True, False):
            ours, nuts = fresh.map(seconds, [False, True], [bar, bar])
            print(f"progress_bar={bar}: five priors and checks {ours:.1f} CPU s, NUTS {nuts:.1f}")


def net() -> None:
    rng = np.random.default_rng(0)
    x, new = rng.uniform(-2, 2, 40), np.linspace(-4, 4, 41)
    y = np.sin(2 * x) + 0.2 * rng.normal(size=40)
    model = as_model(MLP([1, 16, 1], key=jax.random.key(0)), likelihood="gaussian", sigma=0.2)
    priors = {"sd 1": GaussianPrior(1.0), "sd 0.3": GaussianPrior(0.3)}
    shared = {"model": model, "seed": 0, "predict_at": new, "progress_bar": False}
    fits = []
    for settings in ({}, {"method": "nuts", "num_samples": 2000}):
        start = time.process_time()
        fits.append(fit_priors(priors, x, y, **shared, **settings))
        print(f"{settings or 'The default'}: {time.process_time() - start:.0f} CPU s")
    for name in priors:
        ours, nuts = (fit[name]["predictions"]["mu"].values.reshape(-1, len(new)) for fit in fits)
        shift, ratio = abs(ours.mean(0) - nuts.mean(0)) / nuts.std(0), ours.std(0) / nuts.std(0)
        for where, chosen in (("inside", abs(new) <= 2), ("outside", abs(new) > 2)):
            print(
                f"Prior {name}, {where}: means within {shift[chosen].max():.2f} sd; "
                f"sds {ratio[chosen].min():.2f} to {ratio[chosen].max():.2f} of NUTS's"
            )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["time", "net"]:
        {"time": timing, "net": net}[part]()
