"""Whole calls as users make them, with compiling and the progress bar: against NUTS and nutpie.

Each sampler meets each posterior in a fresh process. Times are that process's processor seconds
after its imports, so pin this to one core. Each finished process is added to the CSV, and a second
call goes on from there. An ESS is the smallest, in bulk or tails, of any parameter. On the two
large posteriors only first calls are timed.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from real_posteriors import POSTERIORS, Posterior, in_numpyro, in_pymc, in_pyro

from pp_bounded.evaluation._convergence import diagnostics

FIRST_ESS, SECOND_ESS, FURTHER = 400, 10_000, 20_000
CHAINS = 4
LARGE = ("pixels", "visits")

Timings = Iterator[tuple[str, float, float]]
"""Each call's name, seconds and ESS."""


def seconds() -> float:
    """With those of compilers that run in other processes."""
    return sum(os.times()[2:4]) + time.process_time()


def timed(call: Callable[[], Any]) -> tuple[float, float]:
    """``call`` gives site → (chain, draw, …)."""
    begin = seconds()
    draws = [np.asarray(values) for values in call().values()]
    spent = seconds() - begin
    columns = np.concatenate([values.reshape(*values.shape[:2], -1) for values in draws], axis=-1)
    return spent, float(diagnostics(columns)[1:].min())


def _to_goals(first: float, again: float, per_draw: float, worth: float) -> Timings:
    """A peer is told for nothing how many draws each goal takes, and pays for no diagnosis.

    ``first`` and ``again`` are its times for four chains of 1,000 draws, compiling or not.
    A further draw takes ``per_draw`` seconds, and is ``worth`` so much of an effective one.
    """
    lacking = [ess / worth - CHAINS * 1000 for ess in (FIRST_ESS, SECOND_ESS)]
    yield "first call", first + per_draw * max(lacking[0], 0), FIRST_ESS
    yield "second call", again + per_draw * lacking[1], SECOND_ESS


def _to_first_goal(spent: float, ess: float) -> float:
    """The seconds of a run that goes on, if it must. Half of it was its warm-up."""
    return spent * max(1, (1 + FIRST_ESS / ess) / 2)


def under_mcmc(posterior: Posterior, seed: int, large: bool, ours: bool) -> Timings:
    import jax
    from numpyro.infer import MCMC, NUTS

    from pp_bounded import BoundedMALA

    if large and ours:
        return
    kernel = (BoundedMALA if ours else NUTS)(in_numpyro(posterior))
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=CHAINS if large else 1)

    def run(number: int) -> Any:
        mcmc.run(jax.random.key(3 * seed + number), *posterior.data)
        return mcmc.get_samples(group_by_chain=True)

    first = timed(partial(run, 0))
    if large:
        yield "first call", _to_first_goal(*first), FIRST_ESS
        return
    again = timed(partial(run, 1))
    mcmc.post_warmup_state, mcmc.num_samples = mcmc.last_state, FURTHER
    further = timed(partial(run, 2))
    yield "MCMC, first", first[0], (first[1] + again[1]) / 2
    yield "MCMC, further", *further
    if not ours:
        # By default NumPyro runs four chains one after another.
        per_draw, others = min(further[0] / FURTHER, again[0] / 2000), (CHAINS - 1) * again[0]
        yield from _to_goals(first[0] + others, again[0] + others, per_draw, further[1] / FURTHER)


def sample(posterior: Posterior, seed: int, large: bool) -> Timings:
    import arviz  # noqa: F401

    from pp_bounded import sample

    model = in_numpyro(posterior)

    def call(ess: int) -> Any:
        return sample(model, *posterior.data, seed=ess + seed, ess=ess).posterior.data_vars

    yield "first call", *timed(partial(call, FIRST_ESS))
    if not large:
        yield "second call", *timed(partial(call, SECOND_ESS))


def nutpie(posterior: Posterior, seed: int, large: bool) -> Timings:
    """With a diagonal and with a low-rank metric. The better of the two is taken."""
    import nutpie
    import pymc  # noqa: F401

    begin = seconds()
    model = in_pymc(posterior)
    compiled = nutpie.compile_pymc_model(model)
    compiling = seconds() - begin

    def call(metric: str, count: int) -> Any:
        idata = nutpie.sample(
            compiled, draws=count, chains=CHAINS, seed=count + seed, adaptation=metric
        )
        return {site.name: idata.posterior[site.name] for site in model.free_RVs}

    # The low-rank warm-up takes minutes on hundreds of parameters, and so is never the better.
    size = sum(value.size for value in model.initial_point().values())
    for metric in ("diag", "low_rank") if size < 200 else ("diag",):
        if large:
            spent = _to_first_goal(*timed(partial(call, metric, 1000)))
            yield "first call", compiling + spent, FIRST_ESS
            continue
        (short, _), (long, ess) = (timed(partial(call, metric, count)) for count in (1000, 2500))
        per_draw = max(long - short, 0) / (CHAINS * 1500)
        yield from _to_goals(compiling + short, short, per_draw, ess / (CHAINS * 2500))


def under_pyro(posterior: Posterior, seed: int, large: bool, ours: bool) -> Timings:
    """The peer is Pyro's NUTS with ``jit_compile``, whose four chains are reckoned from one."""
    import arviz  # noqa: F401
    import pyro
    from pyro.infer import MCMC, NUTS

    from pp_bounded.pyro import sample

    model, data = in_pyro(posterior)
    if ours:
        yield "Pyro", *timed(lambda: sample(model, *data, seed=seed).posterior.data_vars)
        return
    pyro.set_rng_seed(seed)
    mcmc = MCMC(NUTS(model, jit_compile=True, ignore_jit_warnings=True), 1000, 1000)
    spent, ess = timed(lambda: mcmc.run(*data) or mcmc.get_samples(group_by_chain=True))
    yield "Pyro", _to_first_goal(CHAINS * spent, CHAINS * ess), FIRST_ESS


SAMPLERS: dict[str, Callable[[Posterior, int, bool], Timings]] = {
    "BoundedMALA": partial(under_mcmc, ours=True),
    "NUTS": partial(under_mcmc, ours=False),
    "sample": sample,
    "nutpie": nutpie,
    "pyro.sample": partial(under_pyro, ours=True),
    "Pyro's NUTS": partial(under_pyro, ours=False),
}


def in_fresh_process(posterior: str, sampler: str, seed: int) -> pd.DataFrame:
    # NumPyro drops its bar if CI is set. No library may find code that it compiled earlier.
    unset = ("CI", "JAX_COMPILATION_CACHE_DIR")
    with tempfile.TemporaryDirectory() as empty:
        env = {name: value for name, value in os.environ.items() if name not in unset}
        env |= {"PYTENSOR_FLAGS": f"base_compiledir={empty}", "NUMBA_CACHE_DIR": empty}
        command = [sys.executable, __file__, "--one", posterior, sampler, str(seed)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{sampler} failed on {posterior}:\n{done.stderr[-3000:]}")
    rows = pd.DataFrame(
        json.loads(done.stdout.splitlines()[-1]), columns=["call", "seconds", "ess"]
    )
    numbers = rows.astype({"seconds": float, "ess": float})
    return numbers.assign(posterior=posterior, sampler=sampler, seed=seed)


def ratios(table: pd.DataFrame) -> pd.DataFrame:
    """Ours over each peer: in ESS a second under ``MCMC``, and otherwise in time to the goal."""
    under = table["call"].str.startswith("MCMC")
    table = table.assign(speed=np.where(under, table["ess"], 1) / table["seconds"])
    table["sampler"] = table["sampler"].replace(["sample", "pyro.sample"], "BoundedMALA")
    runs = table.groupby(["posterior", "sampler", "call", "seed"], sort=False)["speed"].max()
    logs = np.log(runs).reset_index()
    speed = np.exp(logs.pivot_table("speed", "posterior", ["sampler", "call"], sort=False))
    peers = speed.drop(columns="BoundedMALA", level="sampler")
    found = peers.apply(lambda column: speed["BoundedMALA", column.name[1]] / column)
    found.loc["geometric mean"] = np.log(found).mean().map(math.exp)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("as-called.csv"))
    parser.add_argument("--posteriors", nargs="+", choices=POSTERIORS, default=list(POSTERIORS))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        name, sampler, seed = args.one
        found = SAMPLERS[sampler](POSTERIORS[name](), int(seed), name in LARGE)
        print("\n" + json.dumps(list(found)))
        return
    parts = [pd.read_csv(args.out)] if args.out.exists() else []
    done = {tuple(row) for part in parts for row in part[["seed", "posterior", "sampler"]].values}
    for seed, name, sampler in itertools.product(args.seeds, args.posteriors, args.samplers):
        if (seed, name, sampler) not in done:
            parts.append(in_fresh_process(name, sampler, seed))
            pd.concat(parts).to_csv(args.out, index=False, float_format="%.4g")
            print(parts[-1].to_string(header=False, index=False, float_format="%.4g"), flush=True)
    if {"sample", "NUTS", "BoundedMALA"} <= set(pd.concat(parts)["sampler"]):
        print(ratios(pd.concat(parts)).to_string(float_format="%.2f"))


if __name__ == "__main__":
    main()
