"""How often `prior_conflict` raises a false alarm, and how often it names a misplaced prior.

Usage: python benchmarks/conflict.py [--sets 200] [--models regression logistic hierarchy net]

In each data set one site has an informative prior, and the others have wide ones. That prior's sd
is from a quarter to four times the sd of what the data say. Without conflict, the truth is drawn
from the priors. With conflict, the informative prior lies four sds of the gap from the truth.
Every fit is a call of `fit_priors` with its defaults.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from tqdm.auto import trange

from pp_bounded import evaluation as ev
from pp_bounded.models import MLP, GaussianPrior, as_model, fit_priors

LEVEL = 0.05
SCALES = ("sigma", "tau")
GROUPS = 12
UNUSED = dict.fromkeys(
    ["posterior_predictive", "log_likelihood", "log_prior", "progress_bar"], False
)

Priors = dict[str, tuple[Any, Any]]
"""Site → mean and sd; for a scale, those of its logarithm."""


def unknown(name: str, priors: Priors) -> Any:
    return numpyro.sample(name, (dist.LogNormal if name in SCALES else dist.Normal)(*priors[name]))


def regression(priors: Priors, x: Any, y: Any = None) -> None:
    intercept, school, iq, sigma = (
        unknown(name, priors) for name in ("intercept", "school", "iq", "sigma")
    )
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(intercept + school * x[:, 0] + iq * x[:, 1], sigma), obs=y)


def logistic(priors: Priors, x: Any, y: Any = None) -> None:
    intercept, first, second = (unknown(name, priors) for name in ("intercept", "first", "second"))
    with numpyro.plate("row", len(x)):
        logits = intercept + first * x[:, 0] + second * x[:, 1]
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def hierarchy(priors: Priors, x: Any, y: Any = None) -> None:
    mean, tau, slope, sigma = (unknown(name, priors) for name in ("mean", "tau", "slope", "sigma"))
    with numpyro.plate("groups", GROUPS):
        level = numpyro.sample("level", dist.Normal(mean, tau))
    with numpyro.plate("row", len(x)):
        fitted = jnp.tile(level, len(x) // GROUPS) + slope * x[:, 0]
        numpyro.sample("y", dist.Normal(fitted, sigma), obs=y)


@dataclass(frozen=True)
class Case:
    """``truth`` is on the scale of the ``wide`` priors."""

    model: Callable[..., None]
    x: np.ndarray
    wide: Priors
    truth: dict[str, float]


def cases(rng: np.random.Generator) -> dict[str, Case]:
    school = rng.random(434) < 0.79
    return {
        "regression": Case(
            regression,
            np.stack([school, rng.normal(92 + 10 * school, 14)], 1),
            {"intercept": (0, 100), "school": (0, 50), "iq": (0, 5), "sigma": (3, 1)},
            {"intercept": 26, "school": 5.9, "iq": 0.56, "sigma": np.log(18)},
        ),
        "logistic": Case(
            logistic,
            rng.normal(size=(300, 2)) @ [[1, 0.5], [0, 0.85]],
            dict.fromkeys(["intercept", "first", "second"], (0, 2.5)),
            {"intercept": -0.5, "first": 1.0, "second": -0.7},
        ),
        "hierarchy": Case(
            hierarchy,
            rng.normal(size=(15 * GROUPS, 1)),
            {"mean": (0, 20), "tau": (0.5, 1), "slope": (0, 10), "sigma": (0, 1)},
            {"mean": 5, "tau": np.log(2), "slope": 1, "sigma": 0},
        ),
    }


def measure(case: Case, count: int, rng: np.random.Generator) -> dict[str, int]:
    def fit(key: jax.Array, priors: Priors, y: jax.Array) -> Any:
        return fit_priors({"": case.model}, priors, case.x, y, key=key, **UNUSED)[""]

    @jax.jit
    def simulate(key: jax.Array, priors: Priors) -> jax.Array:
        return handlers.trace(handlers.seed(case.model, key)).get_trace(priors, case.x)["y"][
            "value"
        ]

    def member(priors: Priors, source: Priors) -> Any:
        priors, source = (jax.tree.map(lambda v: np.array(v, "f4"), p) for p in (priors, source))
        data_key, key = jax.random.split(jax.random.key(rng.integers(2**31)))
        return fit(key, priors, simulate(data_key, source))

    truth = {name: (value, 1e-9) for name, value in case.truth.items()}
    pilots = [member(case.wide, truth)["posterior"] for _ in range(5)]
    data_sd = {
        name: np.mean([(np.log(p[name]) if name in SCALES else p[name]).std() for p in pilots])
        for name in truth
    }
    found = dict.fromkeys(["false alarms", "found", "named alone"], 0)
    for number in trange(count, leave=False, mininterval=20):
        site = list(truth)[number % len(truth)]
        value, sd = case.truth[site], data_sd[site] * 4 ** rng.uniform(-1, 1)
        right = case.wide | {site: (value, sd)}
        found["false alarms"] += ev.prior_conflict(member(right, right)).p_value <= LEVEL
        shift = rng.choice([-4, 4]) * np.hypot(sd, data_sd[site])
        check = ev.prior_conflict(member(case.wide | {site: (value + shift, sd)}, truth))
        found["found"] += check.verdict == "misplaced"
        found["named alone"] += check.sites == (site,)
    return found


def measure_net(count: int, rng: np.random.Generator) -> dict[str, int]:
    """Each data set comes from a net that is drawn from the prior."""
    prior, x = GaussianPrior(1.0, fan_in=True), rng.normal(size=(40, 2)).astype("f4")
    net = MLP([2, 8, 1], key=jax.random.key(0))
    model = as_model(net, likelihood="gaussian", sigma=0.2, prior=prior)
    alarms = 0
    for _ in trange(count, leave=False, mininterval=20):
        data_key, key = jax.random.split(jax.random.key(rng.integers(2**31)))
        y = handlers.trace(handlers.seed(model, data_key)).get_trace(x)["y"]["value"]
        credal = fit_priors({"": model}, x, y, key=key, **UNUSED)
        alarms += ev.prior_conflict(credal[""]).p_value <= LEVEL
    return {"false alarms": alarms}


def main() -> None:
    names = ["regression", "logistic", "hierarchy", "net"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in args.models:
        rng, start = np.random.default_rng([args.seed, names.index(name)]), time.process_time()
        if name == "net":
            found = measure_net(args.sets, rng)
        else:
            found = measure(cases(rng)[name], args.sets, rng)
        shares = ", ".join(f"{what} {number / args.sets:.1%}" for what, number in found.items())
        print(f"{name}: {shares} ({time.process_time() - start:.0f} CPU s)", flush=True)


if __name__ == "__main__":
    main()
