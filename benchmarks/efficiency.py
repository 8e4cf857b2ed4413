"""Effective draws per second: BoundedMALA with its defaults against NumPyro and BlackJAX.

Every sampler runs each target in this one process, on the same seeds. Pin it to one core: times are
the process's processor seconds. Each finished target is added to the CSV, and a second call goes on
from there.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import efficiency_samplers as samplers
import jax
import numpy as np
import pandas as pd
from efficiency_samplers import BLOCK, Draws, Problem, Sampler, Wall, Whitening
from efficiency_targets import TARGETS, Target
from numpyro.infer import MCMC, NUTS

from pp_bounded import BoundedMALA

SEEDS, BLOCKS = (0, 1, 2), 2
DATA_SEED, PILOT_SEED, REFERENCE_SEED, REFERENCE_BLOCKS = 0, 10, 11, 4
BETA = 0.5
LARGEST_DENSE = 1000
WRONG = 5.0
"""A peer whose worst moment is off by more standard errors than this is not ranked."""

OURS = "BoundedMALA"


def measure(sampler: Sampler) -> list[Draws]:
    return [sampler.run(seed, BLOCKS) for seed in SEEDS]


def worst_size(draws: Draws, mean: np.ndarray) -> float:
    return float(samplers.effective_sizes(samplers.moments(draws.quantities, mean)).min())


def speed(runs: list[Draws]) -> float:
    sizes = [worst_size(run, run.quantities.mean(axis=0)) for run in runs]
    return sum(sizes) / sum(run.sampling for run in runs)


def errors(runs: list[Draws], reference: Draws) -> dict[str, float]:
    """The worst moment's error, in the reference's standard deviations and in standard errors."""
    mean = reference.quantities.mean(axis=0)
    truth, *chains = (samplers.moments(run.quantities, mean) for run in (reference, *runs))
    error = np.abs(np.mean(chains, axis=(0, 1)) - truth.mean(axis=0)) / truth.std(axis=0)
    size = sum(map(samplers.effective_sizes, chains))
    spread = np.std(chains, axis=(0, 1)) / truth.std(axis=0)
    standard_error = np.sqrt(spread**2 / size + 1 / samplers.effective_sizes(truth))
    return {"error_sd": error.max(), "error_z": (error / standard_error).max()}


def rows(results: dict[str, list[Draws]], reference: Draws) -> Iterator[dict[str, Any]]:
    for name, runs in results.items():
        wrong = errors(runs, reference)
        for seed, run in zip(SEEDS, runs, strict=True):
            yield {
                "sampler": name,
                "seed": seed,
                "ess": worst_size(run, reference.quantities.mean(axis=0)),
                "gradients": run.gradients,
                "compile_s": run.compiling,
                "warmup_s": run.warming,
                "sampling_s": run.sampling,
                **wrong,
            }


def first_run(kernel: Any) -> float:
    """Seconds for a user's whole ``MCMC`` call, with nothing compiled beforehand."""
    jax.clear_caches()
    begin = time.process_time()
    mcmc = MCMC(kernel, num_warmup=BLOCK, num_samples=BLOCK, progress_bar=False)
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples())
    return time.process_time() - begin


def whitening(reference: Draws, *, dense: bool) -> Whitening:
    x = reference.positions
    factor = np.linalg.cholesky(np.cov(x.T)) if dense else x.std(axis=0)
    return Whitening(*(jax.numpy.asarray(part, float) for part in (x.mean(axis=0), factor)))


def unbounded(target: Target) -> tuple[pd.DataFrame, bool]:
    """The results, and whether NUTS did better with a dense mass matrix."""
    problem = Problem(target)
    nuts = {"NUTS": samplers.nuts(problem, dense_mass=False)}
    if problem.size <= LARGEST_DENSE:
        nuts["NUTS, dense"] = samplers.nuts(problem, dense_mass=True)
    results = {name: measure(sampler) for name, sampler in nuts.items()}
    better = max(results, key=lambda name: speed(results[name]))
    reference, dense = nuts[better].run(REFERENCE_SEED, REFERENCE_BLOCKS), better != "NUTS"
    white = whitening(reference, dense=dense)
    results["MALA"] = measure(samplers.mala(problem, white))
    results["microcanonical"] = measure(samplers.microcanonical(problem, white, PILOT_SEED))
    results[OURS] = measure(samplers.bounded_mala(problem))
    table = pd.DataFrame(rows(results, reference))
    kernels = {"NUTS": NUTS(target.model), OURS: BoundedMALA(target.model)}
    table["first_run_s"] = table["sampler"].map({n: first_run(k) for n, k in kernels.items()})
    return table.assign(wall=False, size=problem.size), dense


def bounded(target: Target, *, dense: bool) -> pd.DataFrame:
    region = BoundedMALA(target.model, beta=BETA).init(jax.random.key(PILOT_SEED), 0).region
    problem = Problem(target, Wall(region.center, float(region.radius)))
    nuts = samplers.nuts(problem, dense_mass=dense)
    results = {
        "NUTS on a map": measure(nuts),
        "reject": measure(samplers.bounded_mala(problem, boundary="reject")),
        OURS: measure(samplers.bounded_mala(problem)),
    }
    reference = nuts.run(REFERENCE_SEED, REFERENCE_BLOCKS)
    return pd.DataFrame(rows(results, reference)).assign(wall=True, size=problem.size)


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each sampler on each target, with the seeds pooled."""
    keys = ["wall", "target", "size", "sampler"]
    mean = table.drop(columns="seed").groupby(keys, sort=False).mean()
    mean["ess_per_gradient"] = mean["ess"] / mean["gradients"]
    mean["ess_per_s"] = mean["ess"] / mean["sampling_s"]
    mean["first_run_ess_per_s"] = mean["ess"] / BLOCKS / mean["first_run_s"]
    return mean.drop(columns=["gradients", "sampling_s"])


def ratios(summary: pd.DataFrame) -> pd.DataFrame:
    """Ours over NUTS, and over the best peer whose moments are right."""
    ours = summary.xs(OURS, level="sampler")
    peers = summary.drop(OURS, level="sampler")
    nuts = peers.xs("NUTS", level="sampler")
    best = peers[peers["error_z"] <= WRONG].sort_values("ess_per_s").reset_index("sampler")
    best = best.groupby(ours.index.names).last()
    return pd.DataFrame(
        {
            "over_nuts": ours["ess_per_s"] / nuts["ess_per_s"],
            "first_run": ours["first_run_ess_per_s"] / nuts["first_run_ess_per_s"],
            "over_best": ours["ess_per_s"] / best["ess_per_s"],
            "best": best["sampler"],
            "our_error_z": ours["error_z"],
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("efficiency.csv"))
    parser.add_argument("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    args = parser.parse_args()
    table = pd.read_csv(args.out) if args.out.exists() else pd.DataFrame({"target": []})
    for name in args.targets:
        if name in set(table["target"]):
            continue
        print(f"{name}, under JAX {jax.__version__} …", flush=True)
        target = TARGETS[name](np.random.default_rng(DATA_SEED))
        free, dense = unbounded(target)
        new = pd.concat([free, bounded(target, dense=dense)]).assign(target=name)
        table = new if table.empty else pd.concat([table, new])
        table.to_csv(args.out, index=False, float_format="%.4g")
        print(summarise(new).to_string(float_format="%.3g"), flush=True)

    found = ratios(summarise(table))
    print(found.to_string(float_format="%.3g"))
    means = np.exp(np.log(found[["over_nuts", "first_run", "over_best"]]).groupby("wall").mean())
    print("Geometric means:", means.to_string(float_format="%.3g"), sep="\n")


if __name__ == "__main__":
    main()
