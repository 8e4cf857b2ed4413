"""Posteriors with a neck or long correlations: effective draws for each gradient, against NUTS.

``sample`` and NUTS have their defaults. The ESS is the smallest, in bulk or tails, of any
parameter. The last column is the share of draws below a scale's exact 5% quantile, if it is known.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro.infer import MCMC, NUTS
from scipy.stats import norm

from pp_bounded import sample
from pp_bounded.evaluation._convergence import diagnostics

CHAINS, WARMUP, DRAWS = 4, 1000, 1000


class Hard(NamedTuple):
    """``neck`` is the exact 5% quantile of the site ``scale``."""

    model: Callable[[], None]
    neck: float | None = None


def funnel() -> Hard:
    def model() -> None:
        scale = numpyro.sample("scale", dist.LogNormal(0, 1.5))
        numpyro.sample("x", dist.Normal(0, scale).expand([9]))

    return Hard(model, np.exp(1.5 * norm.ppf(0.05)))


def centred_schools() -> Hard:
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model() -> None:
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        scale = numpyro.sample("scale", dist.HalfCauchy(5))
        true = numpyro.sample("true", dist.Normal(mean, scale).expand([8]))
        numpyro.sample("y", dist.Normal(true, errors), obs=effects)

    mean, scale = np.linspace(-20, 30, 200)[:, None], np.arange(0.005, 60, 0.01)
    fit = norm(mean, np.hypot(scale, errors[:, None, None])).pdf(effects[:, None, None]).prod(0)
    mass = np.cumsum((fit * norm(0, 5).pdf(mean)).sum(axis=0) / (25 + scale**2))
    return Hard(model, float(np.interp(0.05, mass / mass[-1], scale + 0.005)))


def horseshoe() -> Hard:
    """30 slopes on 100 rows, of which three are not zero."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 30))
    y = x[:, :3] @ [3.0, -2, 1] + rng.normal(size=100)

    def model() -> None:
        scale = numpyro.sample("scale", dist.HalfCauchy(0.1))
        local = numpyro.sample("local", dist.HalfCauchy(1).expand([30]))
        slopes = scale * local * numpyro.sample("z", dist.Normal().expand([30]))
        noise = numpyro.sample("noise", dist.HalfNormal(2))
        numpyro.sample("y", dist.Normal(x @ slopes, noise), obs=y)

    return Hard(model)


def random_walk() -> Hard:
    """1,200 steps, of which every hundredth is observed."""
    y = np.random.default_rng(0).normal(size=1200).cumsum()[99::100]

    def model() -> None:
        level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, 1200))
        numpyro.sample("y", dist.Normal(level[99::100], 1), obs=jnp.asarray(y))

    return Hard(model)


def raw_ages() -> Hard:
    """Counts on age and its square, whose rate overflows at nearly every start."""
    rng = np.random.default_rng(0)
    x = rng.uniform(18, 80, (200, 1)) ** np.arange(3)
    y = rng.poisson(np.exp(x @ [-1, 0.08, -0.0007]))

    def model() -> None:
        slopes = numpyro.sample("slopes", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Poisson(jnp.exp(x @ slopes)), obs=y)

    return Hard(model)


def hare_and_lynx() -> Hard:
    """Lotka and Volterra's equations, on the Hudson's Bay Company's pelts of 1900 to 1920."""
    hares = [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1, 40.3, 57, 76.6, 52.3]
    lynxes = [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4, 8, 12.3, 19.5, 45.7]
    hares += [19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
    lynxes += [51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
    usual, spread = np.array([[1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]])

    def change(z: jax.Array, _: float, rates: jax.Array) -> jax.Array:
        return z * jnp.stack([rates[0] - rates[1] * z[1], rates[3] * z[0] - rates[2]])

    def model() -> None:
        first = numpyro.sample("first", dist.LogNormal(np.log(10), 1).expand([2]))
        rates = numpyro.sample("rates", dist.TruncatedNormal(usual, spread, low=0))
        z = odeint(change, first, jnp.arange(21.0), rates, rtol=1e-6, atol=1e-5, mxstep=1000)
        noise = numpyro.sample("noise", dist.LogNormal(-1, 1).expand([2]))
        numpyro.sample("y", dist.LogNormal(jnp.log(z), noise), obs=np.c_[hares, lynxes])

    return Hard(model)


HARD = {
    make.__name__: make
    for make in (funnel, centred_schools, horseshoe, random_walk, raw_ages, hare_and_lynx)
}


def by_sample(hard: Hard, seed: int) -> tuple[Any, int, int]:
    """The draws by site, their gradients and their divergences."""
    with warnings.catch_warnings(action="ignore"):
        idata = sample(hard.model, seed=seed, progress_bar=False)
    stats = idata.sample_stats
    return (
        idata.posterior.data_vars,
        int(stats["num_gradients"].sum()),
        int(stats["diverging"].sum()),
    )


def by_nuts(hard: Hard, seed: int) -> tuple[Any, int, int]:
    mcmc = MCMC(
        NUTS(hard.model), num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS,
        chain_method="sequential", progress_bar=False,
    )  # fmt: skip
    mcmc.run(jax.random.key(seed), extra_fields=("num_steps",))
    draws, fields = mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()
    return draws, int(fields["num_steps"].sum()), int(fields["diverging"].sum())


SAMPLERS = {"sample": by_sample, "NUTS": by_nuts}


def row(hard: Hard, sampler: str, seed: int) -> str:
    begin = time.process_time()
    draws, gradients, divergences = SAMPLERS[sampler](hard, seed)
    seconds = time.process_time() - begin
    columns = [np.reshape(np.asarray(v), (*v.shape[:2], -1)) for v in draws.values()]
    found = diagnostics(np.concatenate(columns, axis=-1))
    ess = found[1:].min()
    neck = "" if hard.neck is None else f"{np.mean(np.asarray(draws['scale']) < hard.neck):.1%}"
    return (
        f"{seconds:.1f} | {found[0].max():.3f} | {ess:.0f} | {1000 * ess / gradients:.2f} | "
        f"{divergences} | {neck}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriors", nargs="+", choices=HARD, default=list(HARD))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print(
        "| Posterior | Sampler | Seconds | R-hat | ESS | For 1,000 gradients | Divergences | Neck |"
    )
    for name, sampler in itertools.product(args.posteriors, args.samplers):
        for seed in range(args.seeds):
            print(f"| {name} | {sampler} | {row(HARD[name](), sampler, seed)} |", flush=True)


if __name__ == "__main__":
    main()
