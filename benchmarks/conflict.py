"""How often `prior_conflict` raises a false alarm, and how often it names a misplaced prior.

Usage: python benchmarks/conflict.py [--sets 200] [--models regression logistic hierarchy net]

In each data set one site has an informative prior, and the others have wide ones. That prior's sd
is from a quarter to four times the sd of what the data say. Without conflict, the truth is drawn
from the priors. With conflict, the informative prior lies four sds of the gap from the truth.

The chains are those of `fit_priors`, compiled whole so that hundreds of fits are quick. They are
not run again when they have not converged. `--through-fit-priors` calls that function itself.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import MCMC
from tqdm.auto import trange

from pp_bounded import BoundedMALA
from pp_bounded import evaluation as ev
from pp_bounded._io.groups import Request, draw_groups
from pp_bounded._io.inference_data import assemble
from pp_bounded.models import MLP, GaussianPrior, as_model, fit_priors
from pp_bounded.models._prior_sets.numpyro_problem import NumPyroProblem
from pp_bounded.models._prior_sets.site_scores import site_scores

LEVEL = 0.05
SCALES = ("sigma", "tau")
GROUPS = 12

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


def fitter(case: Case) -> Callable[..., Any]:
    """What gives one member, from a key, priors and observations."""

    @jax.jit
    def chain(key: jax.Array, priors: Priors, y: jax.Array) -> Any:
        mcmc = MCMC(BoundedMALA(case.model), num_warmup=500, num_samples=1000, progress_bar=False)
        mcmc.run(key, priors, case.x, y)
        return mcmc.get_samples()

    shared = NumPyroProblem.of(case.model, (), {})

    def fit(key: jax.Array, priors: Priors, y: jax.Array) -> Any:
        chains = [chain(one, priors, y) for one in jax.random.split(key, 4)]
        draws = jax.tree.map(lambda *parts: np.stack(parts), *chains)
        problem = replace(shared, args=(priors, case.x, y))
        request = Request(constant_data={"x": case.x}, prior_predictive=True, key=key)
        labels = request.labels(host := problem.host())
        groups = draw_groups(host, draws, labels, request)
        return assemble(groups | {"site_scores": site_scores(problem, groups, labels)})

    return fit


def measure(case: Case, count: int, rng: np.random.Generator, *, plain: bool) -> dict[str, int]:
    def by_fit_priors(key: jax.Array, priors: Priors, y: jax.Array) -> Any:
        return fit_priors({"": case.model}, priors, case.x, y, key=key, progress_bar=False)[""]

    fit = by_fit_priors if plain else fitter(case)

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


def measure_net(count: int, modes: int | None, rng: np.random.Generator) -> dict[str, int]:
    """Each data set comes from a net that is drawn from the prior."""
    prior, x = GaussianPrior(1.0, fan_in=True), rng.normal(size=(100, 2)).astype("f4")
    net = MLP([2, 16, 1], key=jax.random.key(0))
    model = as_model(net, likelihood="gaussian", sigma=0.2, prior=prior)
    options = {} if modes is None else {"modes": modes}
    alarms = 0
    for _ in trange(count, leave=False, mininterval=20):
        data_key, key = jax.random.split(jax.random.key(rng.integers(2**31)))
        y = handlers.trace(handlers.seed(model, data_key)).get_trace(x)["y"]["value"]
        credal = fit_priors(
            {"": model}, x, y, key=key, options=options, posterior_predictive=False,
            progress_bar=False,
        )  # fmt: skip
        alarms += ev.prior_conflict(credal[""]).p_value <= LEVEL
    return {"false alarms": alarms}


def main() -> None:
    names = ["regression", "logistic", "hierarchy", "net"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--net-modes", type=int, help="in place of the default")
    parser.add_argument("--through-fit-priors", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in args.models:
        rng, start = np.random.default_rng([args.seed, names.index(name)]), time.process_time()
        if name == "net":
            found = measure_net(args.sets, args.net_modes, rng)
        else:
            found = measure(cases(rng)[name], args.sets, rng, plain=args.through_fit_priors)
        shares = ", ".join(f"{what} {number / args.sets:.1%}" for what, number in found.items())
        print(f"{name}: {shares} ({time.process_time() - start:.0f} CPU s)", flush=True)


if __name__ == "__main__":
    main()
