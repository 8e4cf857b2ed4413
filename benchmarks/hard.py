"""Posteriors with a neck or long correlations: effective draws for each gradient, against NUTS.

Both kernels have their defaults. The ESS is the smallest, in bulk or tails, of any parameter. The
last column is the share of draws below the exact 5% quantile of a scale, where that is known.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy.stats import norm

from pp_bounded import BoundedMALA
from pp_bounded.evaluation._convergence import diagnostics

CHAINS, WARMUP, DRAWS = 4, 1000, 2000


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


def row(hard: Hard, kernel: Any, gradients: str) -> str:
    mcmc = MCMC(
        kernel(hard.model), num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS,
        chain_method="sequential", progress_bar=False,
    )  # fmt: skip
    mcmc.run(jax.random.key(0), extra_fields=(gradients,))
    draws, fields = mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()
    columns = np.concatenate([np.reshape(v, (CHAINS, DRAWS, -1)) for v in draws.values()], axis=-1)
    found = diagnostics(columns)
    ess = found[1:].min()
    neck = "" if hard.neck is None else f"{np.mean(draws['scale'] < hard.neck):.1%}"
    return (
        f"{found[0].max():.3f} | {ess:.0f} | {1000 * ess / fields[gradients].sum():.2f} | "
        f"{fields['diverging'].sum()} | {neck}"
    )


def main() -> None:
    print("| Posterior | Kernel | R-hat | ESS | For 1,000 gradients | Divergences | In the neck |")
    for make in (funnel, centred_schools, horseshoe, random_walk):
        for kernel, gradients in ((BoundedMALA, "num_gradients"), (NUTS, "num_steps")):
            found = row(make(), kernel, gradients)
            print(f"| {make.__name__} | {kernel.__name__} | {found} |", flush=True)


if __name__ == "__main__":
    main()
