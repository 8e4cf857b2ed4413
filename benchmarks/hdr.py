"""Endpoint error and speed of `hdr` beside ArviZ's multimodal HDI, and the speed of other regions.

Usage: python benchmarks/hdr.py [--inputs 1000] [--draws 4000] [--seed 0]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import arviz
import numpy as np
import xarray as xr
from scipy import stats
from scipy.special import softmax

from pp_bounded import evaluation as ev

# Weights, means, sds, and the exact 95% region.
MIXTURES = {
    "0.5 N(-3, 1) + 0.5 N(3, 1)": (
        [0.5, 0.5],
        [-3.0, 3.0],
        [1.0, 1.0],
        [[-4.959238, -1.039767], [1.039767, 4.959238]],
    ),
    "0.7 N(0, 1) + 0.3 N(5, 0.5)": (
        [0.7, 0.3],
        [0.0, 5.0],
        [1.0, 0.5],
        [[-1.984721, 1.984721], [4.046742, 5.952735]],
    ),
}


def ours(draws: xr.DataArray) -> np.ndarray:
    return ev.hdr(draws, 0.95).intervals.values


def theirs(draws: xr.DataArray) -> np.ndarray:
    if arviz.__version__.startswith("0."):
        found = arviz.hdi(draws.to_dataset(), hdi_prob=0.95, multimodal=True)["y"]
        mode = "mode"
    else:
        found = arviz.hdi(draws, prob=0.95, method="multimodal")
        mode = "y_mode"
    return found.transpose("input", mode, ...).values


def oracle(values: np.ndarray, part: np.ndarray) -> np.ndarray:
    """The floor for any method: fit two Gaussians, knowing which one each draw came from."""
    fits = [np.ma.array(values[0], mask=part[0] != number) for number in range(2)]
    count, mean, sd = (
        np.array([getattr(fit, figure)(axis=0) for fit in fits]).T
        for figure in ("count", "mean", "std")
    )
    regions = [ev.hdr(m, sigma=s, weights=n) for n, m, s in zip(count, mean, sd, strict=True)]
    return np.array([region.intervals for region in regions])


def worst_errors(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """For each input, the furthest that an exact endpoint lies from the nearest one found.

    A spurious extra interval costs nothing here; those are counted apart.
    """
    distance = np.abs(found[:, :, None, :] - exact)
    return np.nanmin(distance, axis=1).max(axis=(1, 2))


def best_time(method: Callable[[Any], Any], draws: Any) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        method(draws)
        times.append(time.process_time() - start)
    return min(times)


def time_mixtures(rng: np.random.Generator, inputs: int) -> None:
    print(f"A Gaussian mixture at each of {inputs} inputs, in CPU ms an input")
    for components in (50, 200, 1000):
        mu = rng.normal(0, 0.5, (1, components, inputs))
        sd = rng.lognormal(0, 0.1, mu.shape)
        seconds = best_time(partial(ev.hdr, sigma=sd), mu)
        print(f"  {components:5} components {1000 * seconds / inputs:.2f}")


def time_label_sets(rng: np.random.Generator, inputs: int) -> None:
    print(f"credal_label_set for 5 members and 100 classes at {inputs} inputs")
    for name, apart in {"alike members": 0.3, "unrelated members": 10}.items():
        logits = rng.normal(size=(inputs, 100)) + apart * rng.normal(size=(5, 1, 1, inputs, 100))
        members = list(softmax(2 * logits / np.hypot(1, apart), axis=-1))
        seconds, proved = best_time(ev.credal_label_set, members), ev.credal_label_set(members)
        print(
            f"  {name:18} {1000 * seconds / inputs:.2f} CPU ms an input, "
            f"{float(proved.smallest.mean()):.0%} proved the smallest"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)

    print("Worst endpoint error from a density")
    for name, (weights, mu, sd, exact) in MIXTURES.items():
        error = np.abs(ev.hdr(mu, sigma=sd, weights=weights).intervals - exact).max()
        print(f"  {name:30} {error:.1e}")
    error = np.abs(ev.hdr(stats.expon()).intervals - [0, -np.log(0.05)]).max()
    print(f"  {'Exponential(1)':30} {error:.1e}")

    print(f"From {args.draws} draws at each of {args.inputs} inputs; ArviZ {arviz.__version__}")
    for name, (weights, mu, sd, exact) in MIXTURES.items():
        part = rng.choice(2, (1, args.draws, args.inputs), p=weights)
        values = rng.normal(np.take(mu, part), np.take(sd, part))
        draws = xr.DataArray(values, dims=["chain", "draw", "input"], name="y")
        print(f"  {name}")
        figures = []
        for label, method in (("hdr", ours), ("ArviZ", theirs)):
            found = method(draws)
            error = np.median(worst_errors(found, np.array(exact)))
            right = np.mean(np.isfinite(found[..., 0]).sum(1) == len(exact))
            seconds = best_time(method, draws)
            figures.append((error, seconds))
            print(
                f"    {label:6} median worst endpoint error {error:.3f}, "
                f"two intervals at {right:.1%} of inputs, {seconds:.3f} CPU s"
            )
        floor = np.median(worst_errors(oracle(values, part), np.array(exact)))
        print(f"    oracle median worst endpoint error {floor:.3f}")
        (our_error, our_time), (their_error, their_time) = figures
        print(
            f"    error ratio {our_error / their_error:.2f}, speed-up {their_time / our_time:.1f}"
        )
    time_mixtures(rng, args.inputs)
    time_label_sets(rng, args.inputs)


if __name__ == "__main__":
    main()
